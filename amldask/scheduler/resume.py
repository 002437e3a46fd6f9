"""Marks the results that a `run` keeps, and gives them to the same script when it is resumed."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from amldask.model.graphs import computes, is_chosen
from amldask.scheduler import dask_internals, reuse
from amldask.scheduler.base import AT_A_TIME, BaseScheduler
from amldask.scheduler.disk import File
from amldask.scheduler.keeper import Keeper
from amldask.store import checked, files, kept, runs

#: The size of the table of keys that a run has had. Two keys that share a bit only cost a reuse.
SEEN_BITS = 2**27


@dataclass
class LiveRun:
    id: str
    #: A script may use a key again for other work, so only a key's first use is ever reused.
    seen: bytearray = field(default_factory=lambda: bytearray(SEEN_BITS // 8))
    first: set[Any] = field(default_factory=set)
    #: The tasks that the stored notes cover.
    noted: set[Any] = field(default_factory=set)
    modules: dict[str, str] = field(default_factory=dict)
    #: Of a resumed run: the earlier results that no graph has had yet, those taken, and how many were used.
    earlier: set[Any] = field(default_factory=set)
    taken: set[Any] = field(default_factory=set)
    reused: int = 0
    checks: reuse.Reuse | None = None
    #: By client, what the graph that it is sending may reuse.
    usable: dict[str, set[Any]] = field(default_factory=dict)

    def is_new(self, key: Any) -> bool:
        """It is not afterwards."""
        index, bit = divmod(hash(key) * 0x9E3779B1 % SEEN_BITS, 8)
        was_seen = self.seen[index] >> bit & 1
        self.seen[index] |= 1 << bit
        return not was_seen


class Resume(SchedulerPlugin):
    name = "amldask-resume"

    def __init__(self, scheduler: BaseScheduler, keeper: Keeper) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.keeper = keeper
        self.session = self.state.record.session
        self.run: LiveRun | None = None
        #: How many files of notes the kept results rest on.
        self._notes = 0
        self._noting = asyncio.Lock()
        #: What had been set aside at the last look, and when a task had last finished then.
        self._aside: dict[Any, File] = {}
        self._finished_at = 0.0
        keeper.describe = self._describe
        scheduler.add_plugin(self)

    def restore(self) -> None:
        """Takes up what the session's last run kept."""
        disk = self.keeper.disk
        for name, nbytes, about in kept.resumable(self.session):
            self.keeper.forget_resumable(about["key"])
            file = self.keeper.resumable[about["key"]] = disk.add(File(name, nbytes, about["type"], True))
            disk.mark_as_progress(file, 0)
            self._notes = max(self._notes, about["notes"])

    # What `run` says

    async def begin(self, run: str, is_resumed: bool) -> int:
        """Before the script starts. Returns how many results it may reuse."""
        self.run = None
        new = LiveRun(run)
        if is_resumed:
            with suppress(OSError):
                new.checks = await asyncio.to_thread(self._read_notes)
        if new.checks is None:
            self._forget_all()
        new.earlier = set(self.keeper.resumable)
        self.run = new
        return len(new.earlier)

    def end(self, has_succeeded: bool) -> int:
        """Returns how many results it has reused."""
        reused = self.run.reused if self.run else 0
        self.run = None
        if has_succeeded:
            self._forget_all()
        return reused

    def _forget_all(self) -> None:
        for file in self.keeper.files.values():
            file.is_resumable = False
        for key in list(self.keeper.resumable):
            self.keeper.forget_resumable(key)
        self._notes = 0

    def _read_notes(self) -> reuse.Reuse:
        """Raises OSError."""
        paths = (runs.notes_path(self.session, number) for number in range(self._notes))
        return reuse.Reuse(note for path in paths for note in checked.read_about(path)["notes"])

    def forget_stale(self) -> None:
        """What the script has let go of is deleted once the script is seen to have gone on."""
        resumable = self.keeper.resumable
        if self.run is None:
            if resumable and runs.read(self.session) is None:
                self._forget_all()
            return
        runs.touch(self.session)
        if self.state.finished_at > self._finished_at:
            for key in [key for key, file in self._aside.items() if resumable.get(key) is file]:
                self.keeper.forget_resumable(key)
        self._aside = {key: file for key, file in resumable.items() if key not in self.run.earlier}
        self._finished_at = self.state.finished_at

    # Graphs

    @asynccontextmanager
    async def receiving(self, message: dict[str, Any], of_run: bool) -> AsyncIterator[None]:
        """Around a graph's arrival. While it may reuse results, it is first read once for that alone."""
        run = self.run
        client = message["client"]
        if run and of_run:
            run.usable[client] = set()
            if run.checks and run.earlier:
                with suppress(Exception):  # Dask reads the graph again, and tells the client what is wrong.
                    graph = await asyncio.to_thread(dask_internals.read_graph, message)
                    choose = partial(run.checks.usable, graph, message["keys"], run.earlier)
                    run.usable[client] = await asyncio.to_thread(choose)
        try:
            yield
        finally:
            if run:
                run.usable.pop(client, None)

    def accept(self, graph: Any, wanted: Collection[Any], client: str) -> None:
        """Just before Dask takes the graph."""
        if (run := self.run) is None:
            return
        tasks = self.scheduler.tasks
        usable = run.usable.get(client)
        for key in graph:
            if not computes(graph, key) or (key in tasks and tasks[key].state != "released"):
                continue
            is_first = run.is_new(key) and usable is not None
            if is_first:
                run.first.add(key)
            else:
                run.first.discard(key)
            if key in run.earlier:
                run.earlier.remove(key)
                if is_first and key in (usable or ()) and key in self.keeper.resumable:
                    self.keeper.files[key] = self.keeper.resumable.pop(key)
                    run.taken.add(key)
                else:
                    self.keeper.forget_resumable(key)

    def count_reuse(self, key: Any) -> None:
        if self.run and key in self.run.taken:
            self.run.taken.remove(key)
            self.run.reused += 1

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if self.run and finish in ("processing", "forgotten"):
            self.run.noted.discard(key)
            self.run.taken.discard(key)
            if finish == "forgotten":
                self.run.first.discard(key)

    # Keeping

    async def _describe(self, tasks: list[TaskState]) -> dict[Any, checked.About]:
        """A result is marked only once the notes on all that it came from are on the disk."""
        if (run := self.run) is None:
            return {}
        tasks = [task for task in tasks if task.key in run.first and dask_internals.stands_for_its_task(task)]
        async with self._noting:
            found = await _unnoted(tasks, run.noted)
            try:
                await self._write_notes(run, found)
            except OSError:
                run.noted.clear()
                return {}
        return {task.key: {"run": run.id, "notes": self._notes} for task in tasks}

    async def _write_notes(self, run: LiveRun, tasks: list[TaskState]) -> None:
        facts = ((task.key, task.run_spec, reuse.writes_of(task)) for task in tasks if task.run_spec)
        unusual = [(key, definition, writes) for key, definition, writes in facts if writes or is_chosen(key)]
        modules = {
            os.path.join(bundle["root"], path): bundle["files"][path]
            for bundle in self.scheduler.bundles()
            for path in bundle["loaded"]
        }

        def write() -> None:
            if modules != run.modules:
                files.write_atomically(runs.modules_path(self.session), json.dumps(modules))
            if unusual:
                notes = [reuse.note_on(*fact) for fact in unusual]
                checked.Content({"notes": notes}).replace(runs.notes_path(self.session, self._notes))

        await asyncio.to_thread(write)
        run.modules = modules
        self._notes += bool(unusual)


async def _unnoted(tasks: list[TaskState], noted: set[Any]) -> list[TaskState]:
    """These and all that they came from, but for those that are `noted`, which it adds to."""
    found = []
    pending = list(tasks)
    while pending:
        task = pending.pop()
        if task.key not in noted:
            noted.add(task.key)
            found.append(task)
            pending += task.dependencies
            if len(found) % AT_A_TIME == 0:
                await asyncio.sleep(0)
    return found
