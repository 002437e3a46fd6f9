"""A file of a map's results, to which each is added as it arrives.

Records are only ever appended, which also works on a network share. They follow `MAGIC`, and each holds an
item's digest and its pickled result, or `BINDING` and whose results these are. The last binding counts.

Format 1 has no binding: its first record holds a digest of the function's source, and its name. Such a file
becomes format 2 by one more record, so a crash at any point leaves it whole.
"""

from __future__ import annotations

import logging
import os
import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle

from amldask.errors import AmlDaskError, printable
from amldask.manager import identity
from amldask.manager.binding import Binding, Claim, Loader
from amldask.node.evaluation import attempt
from amldask.store.files import try_lock

logger = logging.getLogger("amldask.manager")

MAGIC_START = b"amldask checkpoint "
MAGIC = MAGIC_START + b"2\n"
MAGIC_1 = MAGIC_START + b"1\n"
#: Stands in a record in place of an item's digest.
BINDING = b"binding".ljust(32, b".")
#: A record's digest, and the length and CRC of what follows.
HEAD = struct.Struct("<32sQI")


@contextmanager
def opened(
    path: Any, func: Any, loaders: Sequence[tuple[Loader, Any]], items: Sequence[Any], version: Any
) -> Iterator[Checkpoint]:
    """Yields the checkpoint, locked and read. `loaders` pairs each loader with its value."""
    if not isinstance(path, str | os.PathLike):
        raise AmlDaskError(f"checkpoint takes the path of a file, not {type(path).__name__}.")
    if "://" in str(path):  # As `shared_path` gives on Azure.
        raise AmlDaskError(
            f"A checkpoint is a file, and {printable(str(path))} is a URL. Give a path on a disk."
        )
    path = Path(path).expanduser()
    digests = identity.of_items(items)
    claim = Claim(func, loaders, items, version)
    with ExitStack() as held:
        try:
            if path.exists() and not path.is_file():
                raise AmlDaskError(f"The checkpoint {path} is not a file. Give another path.")
            file = held.enter_context(open(path, "a+b", buffering=0))
            with suppress(OSError):  # Not every file system has locks.
                if not try_lock(file.fileno()):
                    raise AmlDaskError(f"Another map is using the checkpoint {path}. Let it end first.")
            checkpoint = Checkpoint(path, file, digests, claim)
            checkpoint.load()
        except OSError as error:
            raise AmlDaskError(
                f"Cannot use the checkpoint {path}: {error.strerror}. Give another path."
            ) from None
        yield checkpoint


class Checkpoint:
    def __init__(self, path: Path, file: BinaryIO, digests: list[bytes], claim: Claim) -> None:
        self.path = path
        self._file = file
        self._digests = digests
        self._claim = claim
        self._binding = claim.binding
        #: What it held of these items when it was opened, by index.
        self.results: dict[int, Any] = {}
        self._end, self._complained = 0, False

    def load(self) -> None:
        """Reads the results, once the map is known to be theirs. Until then the file is not changed."""
        first = MAGIC + _record(BINDING, self._binding.dump())
        with open(self.path, "rb") as file:
            start = file.read(len(first))
            is_cut = start != first and start.startswith(MAGIC) and first.startswith(start)
            if not start or is_cut:  # New, or killed as it was made.
                self._append(first)
                return
            is_format_1 = start.startswith(MAGIC_1)
            file.seek(len(MAGIC))
            records = self._read(file) if is_format_1 or start.startswith(MAGIC) else {}
        stored = Binding.load(records[BINDING]) if BINDING in records else None
        if stored:
            self._binding = self._claim.accept(self.path, stored)
        elif is_format_1 and records:
            self._check_format_1(*next(iter(records.items())))
        else:
            problem = "is no checkpoint"
            if start.startswith(MAGIC_START) and not start.startswith((MAGIC, MAGIC_1)):
                problem = "is no checkpoint that this release of amldask can read"
            raise AmlDaskError(
                f"{self.path} {problem}, and is left as it is. Give another path, or delete it."
            )
        if self._binding != stored:
            self._append(_record(BINDING, self._binding.dump()))
        if is_format_1:
            self._mark_format_2()
        for index, digest in enumerate(self._digests):
            if digest in records:
                readable, result = attempt(pickle.loads, records.pop(digest))
                if readable:  # Else it runs again.
                    self.results[index] = result

    def note_changes(self, ran_here: bool) -> None:
        """To be called when the map has ended, however it did."""
        self._claim.note_changes(self.path, self._binding, ran_here)

    def _read(self, file: BinaryIO) -> dict[bytes, bytes]:
        """The first record, the last binding, and the last result of each of these items."""
        wanted = {BINDING, *self._digests}
        records: dict[bytes, bytes] = {}
        for digest, content in _records(file):
            self._end = file.tell()
            if digest in wanted or not records:
                records[digest] = content
        return records

    def _check_format_1(self, function: bytes, name: bytes) -> None:
        if self._binding.version is None and function != identity.of_function(self._claim.func)[1]:
            raise self._claim.refusal(self.path, name.decode(errors="replace"))

    def _mark_format_2(self) -> None:
        """Makes releases that would ignore the binding refuse the file. The binding holds without it."""
        with suppress(OSError), open(self.path, "r+b", buffering=0) as file:  # A share may only append.
            os.fsync(self._file.fileno())
            file.write(MAGIC)

    def store(self, index: int, result: Any) -> None:
        """A failure costs only the chance to resume, so the map goes on."""
        try:
            # By name where that works: by value, a script's own classes would come back as other classes.
            plain, content = attempt(pickle.dumps, result)
            self._append(_record(self._digests[index], content if plain else cloudpickle.dumps(result)))
        except Exception as error:
            if not self._complained:
                logger.warning(
                    "The checkpoint %s lacks item %d, and maybe later ones: %s", self.path, index, error
                )
            self._complained = True

    def _append(self, record: bytes) -> None:
        if self._file.seek(0, os.SEEK_END) != self._end:  # The last write was cut short.
            self._file.truncate(self._end)
        rest = memoryview(record)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._end += len(record)


def _record(digest: bytes, content: bytes) -> bytes:
    return HEAD.pack(digest, len(content), zlib.crc32(content, zlib.crc32(digest))) + content


def _records(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Those that are whole."""
    size = os.fstat(file.fileno()).st_size
    while len(head := file.read(HEAD.size)) == HEAD.size:
        digest, length, check = HEAD.unpack(head)
        if length > size - file.tell():
            return
        if zlib.crc32(content := file.read(length), zlib.crc32(digest)) == check:
            yield digest, content
