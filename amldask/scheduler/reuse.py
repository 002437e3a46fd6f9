"""Decides which kept results a resumed run may use. An equal key is not always enough.

A key that the user chose may stand for another task this time, and the script may have deleted or made anew
what a task wrote. Such a task runs again, with all that comes after it.
"""

from __future__ import annotations

import logging
import os
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dask.tokenize import tokenize
from dask.utils import typename
from distributed.scheduler import TaskState

from amldask.concurrency import in_parallel
from amldask.errors import printable
from amldask.model.graphs import computes, is_chosen
from amldask.node.messages import WRITES, Writes

log = logging.getLogger("amldask")
#: Seconds for looking at the files that tasks wrote.
LOOKING_TIME = 600.0
#: What is stored of a task that is more than its key: its key, the token of its definition if the user chose
#: that key, and what it wrote.
Note = tuple[Any, str | None, Writes]


def writes_of(task: TaskState) -> Writes:
    """A task that returns nothing and was seen to write nothing has had some other effect."""
    writes = (task.metadata or {}).get(WRITES)
    if writes:
        return writes
    return Writes(unknown=True) if task.type == typename(type(None)) else Writes()


def note_on(key: Any, definition: Any, writes: Writes) -> Note:
    """It may take a while, since it pickles the definition."""
    return key, tokenize(definition) if is_chosen(key) else None, writes


class Stamp(NamedTuple):
    size: int
    #: What differs for another file of the same name, and for the same file after a change.
    identity: Any
    version: Any


def stamp(place: str) -> Stamp | None:
    """Of a path or URL. None if nothing is there."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if "://" in place:
            from fsspec.core import url_to_fs  # Only now, since it reads its settings as it loads.

            system, path = url_to_fs(place)
            about = system.info(path)
            return Stamp(about["size"], about["creation_time"], about["etag"])
        status = os.stat(place)
        if stat.S_ISDIR(status.st_mode):
            return Stamp(0, None, None)
        return Stamp(status.st_size, status.st_ino, status.st_mtime_ns)
    return None


def stamps(places: Iterable[str]) -> dict[str, Stamp | None]:
    """Leaves out those that cannot be looked at, and those that there is no time for."""
    found = {}
    deadline = time.monotonic() + LOOKING_TIME

    def look(place: str) -> None:
        try:
            if time.monotonic() < deadline:
                found[place] = stamp(place)
        except Exception as error:
            log.warning("The task that wrote %s runs again: %s", place, printable(repr(error)))

    in_parallel(look, places)
    return found


class Reuse:
    """Its methods read files, so they belong in a thread. It is made before the script starts again."""

    def __init__(self, notes: Iterable[Note]) -> None:
        self._notes: dict[Any, list[Note]] = defaultdict(list)
        for note in notes:
            self._notes[note[0]].append(note)
        self._before = stamps(self._places(self._notes))
        #: Of the graphs so far: the tasks that are not as they were, and the chosen keys of those that are.
        self._changed: set[Any] = set()
        self._same: set[Any] = set()

    def usable(self, graph: Mapping[Any, Any], wanted: Collection[Any], kept: Collection[Any]) -> set[Any]:
        """Those of the `kept` keys whose results this graph may take."""
        own = {key for key in graph if computes(graph, key)}
        now = stamps(self._places(own))
        changed = {key for key in own if not self._is_as_before(key, graph[key], now)}
        dependents = defaultdict(list)
        for key in own:
            for source in graph[key].dependencies:
                dependents[source].append(key)
        earlier = dependents.keys() - own
        changed |= {
            key for key in earlier if key in self._changed or (is_chosen(key) and key not in self._same)
        }
        pending = list(changed)
        while pending:
            following = set(dependents[pending.pop()]) - changed
            changed |= following
            pending += following
        self._changed |= changed
        self._same |= {key for key in own - changed if is_chosen(key)}
        # These are about to write again, so what a later graph does with them has to wait for that.
        self._changed |= {key for key in wanted if key not in kept and self._places([key])}
        return {key for key in own - changed if key in kept}

    def _places(self, keys: Iterable[Any]) -> set[str]:
        notes = (note for key in keys for note in self._notes.get(key, ()))
        return {place for _, _, writes in notes for place, _, _ in writes.get("files", ())}

    def _is_as_before(self, key: Any, definition: Any, now: Mapping[str, Stamp | None]) -> bool:
        notes = self._notes.get(key, ())
        if is_chosen(key) and {token for _, token, _ in notes} != {tokenize(definition)}:
            return False
        for _, _, writes in notes:
            if writes.get("on_node") or writes.get("unknown"):
                return False
            for place, size, appended in writes.get("files", ()):
                if place not in self._before or place not in now:
                    return False
                if not _is_intact(size, appended, self._before[place], now[place]):
                    return False
        return True


def _is_intact(size: int | None, appended: bool, before: Stamp | None, now: Stamp | None) -> bool:
    """`size` is the file's as its task ended, and None if the task had deleted it."""
    if size is None:
        return now is None
    if before is None or now is None or before.size < size:
        return False
    has_only_grown = appended and now.identity == before.identity and now.size > before.size
    return now == before or has_only_grown
