"""Chooses the cached bytecode that goes into an archive, which halves the time that a node takes to import.

Python trusts a cache that records the size and time of its source, and an edit can keep both.
"""

from __future__ import annotations

import marshal
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

#: Linking or copying an environment touches every source in it, and compiling all would take minutes. So of
#: the installed ones only this many are compared with their caches, the latest first.
MOST_COMPARED = 100
HEADER_BYTES = 16


def caches(paths: Iterable[str], projects: list[str]) -> dict[str, str]:
    """By the path of its source, each cache that can be used."""
    found = {}
    touched = {}
    for path in paths:
        if not path.endswith(".py"):
            continue
        folder, name = os.path.split(path)
        cache = f"{folder}/__pycache__/{name[:-2]}{sys.implementation.cache_tag}.pyc"
        with suppress(OSError):
            cached = os.stat(cache).st_ctime_ns
            changed = os.stat(path).st_ctime_ns
            found[path] = cache
            if changed >= cached:
                touched[path] = changed
    own = tuple(folder + os.sep for folder in projects)
    for rank, path in enumerate(sorted(touched, key=touched.__getitem__, reverse=True)):
        if (rank < MOST_COMPARED or path.startswith(own)) and not _agree(path, found[path]):
            del found[path]
    return found


def _agree(source: str, cache: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError, EOFError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = compile(Path(source).read_bytes(), source, "exec", dont_inherit=True, optimize=0)
        return bool(compiled == marshal.loads(Path(cache).read_bytes()[HEADER_BYTES:]))
    return False
