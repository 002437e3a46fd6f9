"""A file that describes itself and shows any damage: some plain values, then frames of bytes.

Such files outlive releases, so a change to this layout needs a new `MARK`, and a reader for the old one.
"""

from __future__ import annotations

import os
import pickle
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedReader
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

MARK = b"amldask1"
#: The mark, the length and checksum of the description, and the checksum of the frames.
PREFIX = struct.Struct("<8sQII")

About = dict[str, Any]


class Content:
    """What is to be written. `about` may hold only Python's own types."""

    def __init__(self, about: About, frames: Sequence[Any] = ()) -> None:
        lengths = [memoryview(frame).nbytes for frame in frames]
        self._description = pickle.dumps((about, lengths), protocol=5)
        self._frames = frames
        self.nbytes = PREFIX.size + len(self._description) + sum(lengths)

    def write(self, path: str | Path) -> None:
        """Only the user can read the file. It raises OSError, and then leaves no part behind."""
        checksum = 0
        for frame in self._frames:
            checksum = zlib.crc32(frame, checksum)
        try:
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(PREFIX.pack(MARK, len(self._description), zlib.crc32(self._description), checksum))
                file.writelines([self._description, *self._frames])
        except OSError:
            remove(path)
            raise

    def replace(self, path: Path) -> None:
        """After a crash or a power cut, the file is the old one or this."""
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        unfinished = path.with_name(f".{path.name}")
        self.write(unfinished)
        flush(unfinished)
        unfinished.replace(path)
        flush(path.parent)


def read_about(path: str | Path) -> About:
    """Raises OSError. Of the frames it checks only the length."""
    with open(path, "rb") as file:
        return _read_description(file)[0]


def read(path: str | Path) -> tuple[About, list[memoryview]]:
    """Raises OSError."""
    with open(path, "rb") as file:
        about, lengths, checksum = _read_description(file)
        content = memoryview(file.read(sum(lengths)))
    if zlib.crc32(content) != checksum:
        raise OSError(f"{path} is damaged")
    return about, [content[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _read_description(file: BufferedReader) -> tuple[About, list[int], int]:
    damaged = OSError(f"{file.name} is damaged")
    size = os.fstat(file.fileno()).st_size - PREFIX.size
    if size < 0:
        raise damaged
    mark, length, of_description, of_frames = PREFIX.unpack(file.read(PREFIX.size))
    description = file.read(min(length, size))
    if mark != MARK or len(description) != length or zlib.crc32(description) != of_description:
        raise damaged
    about, lengths = pickle.loads(description)
    if length + sum(lengths) != size:
        raise damaged
    return about, lengths, of_frames


def flush(path: str | Path) -> None:
    """Returns once the file or folder is on the disk itself. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)
