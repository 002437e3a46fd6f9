"""Tells which files git tracks, by reading its index.

The program may be missing, and it refuses a repository of another owner, such as one on a mounted share.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

#: In an entry of the index: the bytes of times, owner and size, and the flag for two more bytes of flags.
STAT_BYTES = 40
EXTENDED = 0x4000


class Index(NamedTuple):
    """A repository's tracked paths, and the folders that lead to them."""

    files: set[str]
    folders: set[str]


class Tracked:
    """Reads each repository's index once, when it is first asked about."""

    def __init__(self) -> None:
        self._indexes: dict[Path, Index] = {}

    def has(self, path: Path) -> bool:
        """Whether git tracks this file, link or submodule."""
        folder = path.parent.resolve()
        return str(folder / path.name) in self._index(folder).files

    def has_below(self, path: Path) -> bool:
        """Whether git tracks anything in this folder."""
        folder = path.parent.resolve()
        return str(folder / path.name) in self._index(folder).folders

    def _index(self, folder: Path) -> Index:
        if folder not in self._indexes:
            if os.path.exists(folder / ".git") or folder == folder.parent:
                self._indexes[folder] = _read(folder)
            else:
                self._indexes[folder] = self._index(folder.parent)
        return self._indexes[folder]


def _read(top: Path) -> Index:
    """An index that is absent or damaged tracks nothing."""
    index = Index(set(), set())
    with suppress(OSError, ValueError, IndexError, struct.error):
        store = top / ".git"
        if store.is_file():  # A worktree or a submodule.
            store = top / os.fsdecode(store.read_bytes()).removeprefix("gitdir:").strip()
        for file in (store / "index", *store.glob("sharedindex.*")):
            names = _names(file.read_bytes(), _hash_bytes(store))
            index.files.update(os.path.join(top, os.fsdecode(name)) for name in names)
    for path in index.files:
        folder = os.path.dirname(path)
        while folder not in index.folders:
            index.folders.add(folder)
            folder = os.path.dirname(folder)
    return index


def _hash_bytes(store: Path) -> int:
    with suppress(OSError):
        store = store / (store / "commondir").read_text().strip()
    with suppress(OSError):
        if re.search(rb"(?i)objectformat\s*=\s*sha256", (store / "config").read_bytes()):
            return 32
    return 20


def _names(data: bytes, hash_bytes: int) -> Iterator[bytes]:
    """The paths in an index of version 2, 3 or 4, as gitformat-index(5) lays them out."""
    version, entries = struct.unpack_from(">II", data, 4)
    start = 12
    name = b""
    for _ in range(entries):
        position = start + STAT_BYTES + hash_bytes
        (flags,) = struct.unpack_from(">H", data, position)
        position += 4 if flags & EXTENDED else 2
        if version == 4:  # Each name says how much of the one before it to drop.
            dropped, position = _number(data, position)
            end = data.index(0, position)
            name = name[: len(name) - dropped] + data[position:end]
            start = end + 1
        else:
            end = data.index(0, position)
            name = data[position:end]
            start += (end - start + 8) // 8 * 8
        yield name


def _number(data: bytes, position: int) -> tuple[int, int]:
    """A number of variable width, and the position after it."""
    value = data[position] & 0x7F
    while data[position] & 0x80:
        position += 1
        value = (value + 1) << 7 | data[position] & 0x7F
    return value, position + 1
