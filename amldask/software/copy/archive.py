"""Lists an environment's contents by hash, and packs any part of them with tar and zstd."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
import tarfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from amldask.errors import AmlDaskError
from amldask.model.words import size
from amldask.node.manifest import HASH_DIGITS, digest_of, file_hash
from amldask.node.messages import LINK, MANIFEST, Archive, Manifest
from amldask.software.copy import bytecode
from amldask.software.copy.here import INSTEAD, Environment
from amldask.store import files

MAX_BYTES = 20 * 2**30
#: Of the archives that this environment has had, so many are remembered.
KEPT = 20
#: A file's times move in steps, so a second edit within these seconds may leave the same stamp.
SETTLING = 2


class Contents:
    """The caller's environment now. A file is read only if it has changed since the last time."""

    def __init__(self) -> None:
        self.environment = Environment()
        name = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:16]
        self._memo = files.home() / "environments" / f"{name}.json"
        #: By path: a link's target after LINK, or a file's hash, and after a space what shows that it
        #: changed.
        self.files: dict[str, str] = {}
        #: By `digest`, the hash and size of the archive that was made of those contents.
        self.archives: dict[str, tuple[str, int]] = {}
        known: dict[str, str] = {}
        with suppress(OSError, ValueError):
            known, self.archives = json.loads(self._memo.read_bytes())
        with _reading():
            self.files, self.bytes = _list(self.environment)
            unknown = [path for path, stamp in self.files.items() if not known.get(path, "").endswith(stamp)]
            for path, stamp in self.files.items():
                self.files[path] = stamp if stamp.startswith(LINK) else known.pop(path, stamp)
            for path in unknown:
                if not self.files[path].startswith(LINK):
                    self.files[path] = _entry(path)
        if unknown:
            self.remember()

    def remember(self) -> None:
        with suppress(OSError):
            archives = dict(list(self.archives.items())[-KEPT:])
            files.write_atomically(self._memo, json.dumps([self.files, archives]))

    def identity(self, path: str) -> str:
        return _identity(self.files[path])

    @cached_property
    def digest(self) -> str:
        """Changes with anything that an archive of these contents holds, but for times and bytecode."""
        manifest = _manifest(self.environment, self.files, [])
        return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `sync` compares with. A layer can change `files`, and nothing else of it."""
        own = self.environment
        variables = own.activation.variables
        return {
            "prefix": own.prefix,
            "python": _python_version(own),
            "python_path": own.python_path,
            "variables": {
                name: digest_of([(name, value)])[:HASH_DIGITS] for name, value in variables.items()
            },
            "files": {path: self.identity(path) for path in self.files},
        }

    def described(self, path: str, sha256: str) -> Archive:
        own = self.environment
        return Archive(
            path=path,
            sha256=sha256,
            roots=own.roots,
            python=own.python,
            home=own.home,
            variables=own.variables,
        )

    def pack(self, target: Path, progress: Callable[[int], None]) -> tuple[str, int]:
        """Packs all of it, with the bytecode that there is."""
        caches = bytecode.caches(self.files, self.environment.projects)
        manifest = _manifest(self.environment, self.files, self.files)
        packed = _write(self.files, manifest, caches, target, progress)
        self.archives[self.digest] = packed
        self.remember()
        return packed

    def pack_layer(self, paths: Collection[str], target: Path) -> tuple[str, int]:
        """Packs these paths, with the digest of all that nodes must have once they are applied."""
        manifest = _manifest(self.environment, self.files, paths)
        return _write(self.files, manifest, {}, target, lambda done: None)


def can_be_copied() -> bool:
    with suppress(AmlDaskError, OSError):
        return bool(_list(Environment()))
    return False


def _list(environment: Environment) -> tuple[dict[str, str], int]:
    """Each path's link or stamp, and the bytes of all. It reads no file."""
    entries: dict[str, str] = {}
    sizes, total = dict[str, int](), 0
    for path, target in environment.entries():
        if target:
            entries[path] = LINK + target
        elif path not in entries:
            entries[path] = _stamp(found := os.stat(path))
            total += found.st_size
            if found.st_size > 2**20:
                sizes[path] = found.st_size
            if total > MAX_BYTES:
                largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
                named = ", ".join(f"{path} ({size(sizes[path])})" for path in largest)
                raise AmlDaskError(
                    f"This environment is larger than {size(MAX_BYTES)}, the most that is copied to nodes. "
                    f"Its large files include {named}. Work in a smaller one, or list a project's "
                    f"data in its .amlignore. {INSTEAD}"
                )
    return entries, total


def _manifest(own: Environment, entries: dict[str, str], paths: Collection[str]) -> Manifest:
    """What a node must find, for an archive that holds these paths of the entries."""
    return Manifest(
        files={path: (_identity(entries[path]), _size(entries[path])) for path in paths},
        digest=digest_of((path, _identity(entry)) for path, entry in entries.items()),
        modules=own.survey["modules"],
        left_out=list(_left_out(own, entries)),
        projects=own.projects,
        python_path=own.python_path,
        programs=own.programs,
        variables=own.activation.variables,
    )


def _left_out(own: Environment, entries: dict[str, str]) -> Iterator[str]:
    """The top-level modules that the copy lacks on purpose, and the folders that hold nothing of it."""
    folders = {path.rpartition("/")[0] + "/" for path in entries}
    for name, location in own.survey["modules"].items():
        file = location["file"]
        if file:  # It may lie in a zip file, or behind a link.
            is_copied = file in entries or any(str(folder) in entries for folder in Path(file).parents)
            if not is_copied and own.may_leave_out(file):
                yield name
        else:
            parts = tuple(folder + "/" for folder in location["folders"])
            if not any(folder.startswith(parts) for folder in folders):
                yield name


def _write(
    entries: dict[str, str],
    manifest: Manifest,
    caches: dict[str, str],
    target: Path,
    progress: Callable[[int], None],
) -> tuple[str, int]:
    """Packs the manifest and its files. `progress` gets the bytes read. The same files pack the same."""
    import zstandard

    done = 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (
            open(target, "wb") as file,
            zstandard.ZstdCompressor(level=3, threads=2).stream_writer(file) as stream,
        ):
            _add_text(stream, MANIFEST, json.dumps(manifest).encode())
            for path in manifest["files"]:
                link = entries[path].removeprefix(LINK) if entries[path].startswith(LINK) else None
                done += _add(stream, path, link)
                if not link and not _is_current(path, entries[path]):
                    raise OSError(f"{path} changed meanwhile")
                if not link and path in caches:
                    with suppress(FileNotFoundError, PermissionError):
                        _add(stream, caches[path], None)
                progress(done)
            stream.write(bytes(2 * tarfile.BLOCKSIZE))
    except OSError as error:
        raise AmlDaskError(
            f"Cannot pack the environment: {error}. If the disk is full, free some space or set "
            "AMLDASK_HOME; if something is being installed, let it finish."
        ) from None
    return file_hash(str(target)), target.stat().st_size


def packages(paths: Collection[str]) -> dict[str, tuple[str, str]]:
    """By name, the version of each package among these paths, and its folder of metadata."""
    found = (re.fullmatch(r"(.*-packages/([^/-]+)-([^/-]+)\.dist-info)/METADATA", path) for path in paths)
    return {each[2].lower().replace("_", "-"): (each[3], each[1]) for each in found if each}


def _add(stream: IO[bytes], path: str, link: str | None) -> int:
    """Not through TarFile, which keeps every member in memory and looks each owner up."""
    member = tarfile.TarInfo(path.lstrip("/"))
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
        stream.write(member.tobuf(tarfile.GNU_FORMAT))
        return 0
    with open(path, "rb", buffering=0) as file:
        found = os.fstat(file.fileno())
        member.size, member.mtime = found.st_size, max(int(found.st_mtime), 0)  # Bytecode names that time.
        member.mode = 0o755 if found.st_mode & 0o100 else 0o644
        stream.write(member.tobuf(tarfile.GNU_FORMAT))
        tarfile.copyfileobj(file, stream, member.size, OSError, 2**20)  # type: ignore[attr-defined]
    stream.write(bytes(-member.size % tarfile.BLOCKSIZE))
    return member.size


def _add_text(stream: IO[bytes], path: str, text: bytes) -> None:
    member = tarfile.TarInfo(path.lstrip("/"))
    member.size = len(text)
    stream.write(member.tobuf(tarfile.GNU_FORMAT) + text + bytes(-len(text) % tarfile.BLOCKSIZE))


def _python_version(own: Environment) -> str:
    """Its file too, since this process may have been started before an upgrade."""
    return f"{sys.version.split()[0]} ({os.path.realpath(own.python)})"


def _stamp(found: os.stat_result) -> str:
    """The mode, and what shows that a file has changed. No program can set its ctime back."""
    mode = "x" if found.st_mode & 0o100 else "-"
    return f"{mode} {found.st_size:x}:{found.st_mtime_ns:x}:{found.st_ctime_ns:x}:{found.st_ino:x}"


def _entry(path: str) -> str:
    """The file's hash and stamp. That of a file which has just changed matches no later stamp."""
    found = os.stat(path)
    mark = "?" if abs(time.time() - found.st_ctime) < SETTLING else ""
    return file_hash(path)[:HASH_DIGITS] + _stamp(found) + mark


def _is_current(path: str, entry: str) -> bool:
    return entry.endswith(_stamp(os.stat(path))) or _identity(_entry(path)) == _identity(entry)


def _identity(entry: str) -> str:
    """The same for the same content and mode, whenever and however the file was written."""
    return entry if entry.startswith(LINK) else entry.rpartition(" ")[0]


def _size(entry: str) -> int:
    return 0 if entry.startswith(LINK) else int(entry.rpartition(" ")[2].partition(":")[0], 16)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AmlDaskError(
            f"Cannot read {error.filename}, which is part of this environment: {error.strerror}. Make it "
            f"readable, or if something is being installed, let it finish. {INSTEAD}"
        ) from None
