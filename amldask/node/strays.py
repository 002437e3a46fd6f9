"""Finds what compiled libraries have written in the node's stand-in for the caller's folder, by looking."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from os import stat as real_stat

#: Caches, hidden files and modules, which `sync` may add.
NOT_LOST = re.compile(r"__pycache__|\..*|.*\.(py|so)")


class Strays:
    """Only the top of each folder is looked at, which costs a task one `stat` for each."""

    def __init__(self) -> None:
        self._stamps: dict[str, int] = {}
        self._known: set[str] = set()
        #: What was found, each with a summary of all that it holds. A later task may write in it too.
        self._found: dict[str, object] = {}

    def watch(self, folder: str) -> None:
        if folder not in self._stamps:
            self._stamps[folder] = _stamp(folder)
            self._known |= _entries(folder)

    def expect(self, path: str) -> None:
        """For a folder that is about to be made, and those above it."""
        while path != os.sep:
            self._known.add(path)
            path = os.path.dirname(path)

    def latest(self) -> str:
        """A path that was written since the last look. Empty if there is none."""
        for folder, stamp in list(self._stamps.items()):
            if (now := _stamp(folder)) != stamp:
                self._stamps[folder] = now
                self._found |= dict.fromkeys(_entries(folder) - self._known - self._found.keys())
        written = ""
        for path, before in list(self._found.items()):
            self._found[path] = now = _summary(path)  # type: ignore[assignment]
            written = written or (path if now and now != before else "")
        return written


def _stamp(folder: str) -> int:
    try:
        return real_stat(folder).st_mtime_ns
    except OSError:
        return 0


def _entries(folder: str) -> set[str]:
    """Without packages and links, which `sync` and mounts put there."""
    with suppress(OSError):
        paths = [os.path.join(folder, name) for name in os.listdir(folder) if not NOT_LOST.fullmatch(name)]
        return {
            p for p in paths if not os.path.islink(p) and not os.path.exists(os.path.join(p, "__init__.py"))
        }
    return set()


def _summary(top: str) -> list[tuple[str, int]]:
    paths = [
        top,
        *(os.path.join(at, name) for at, folders, files in os.walk(top) for name in folders + files),
    ]
    return [(path, stamp) for path in sorted(paths) if (stamp := _stamp(path))]
