"""Copies results to the scheduler's disk, and serves them from there while no worker has them.

The keeper is no worker. It is only named as the holder of a kept result that has no other, under the
scheduler's own address, so Dask finds the result there and places nothing on it. Results stay as their worker
serialised them, so none of the user's packages is needed.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import psutil
from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from amldask.model.words import count, size, some
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.disk import Disk, File, disk_problem
from amldask.store import checked

#: Bytes and results in one request, and bytes in memory at once, unless one result is larger.
BATCH_BYTES, BATCH_RESULTS, IN_MEMORY = 32 * 2**20, 256, 128 * 2**20
#: Requests at once.
COPIES = 4
#: Bytes a second, and seconds for each result, that a copy is expected to take at worst.
SLOW_RATE, PER_RESULT = 20e6, 0.002
#: Seconds that a request may take beyond ten times that, and after which a failed one is tried again.
TIMEOUT, RETRY = 60.0, 30.0
GPU_PREFIXES = ("cupy.", "cudf.", "cuml.", "cugraph.", "dask_cuda.", "rmm.", "numba.cuda.")

#: A task's prefix and the type of its result.
Kind = tuple[str, str | None]
#: For each result that is copied only to save computing, the seconds that it saves.
Savings = Mapping[Any, float]


def total(tasks: Iterable[TaskState]) -> int:
    return sum(task.get_nbytes() for task in tasks)


def largest_result() -> float:
    """In bytes, since each passes through the scheduler's memory whole."""
    return psutil.virtual_memory().available / 3


def seconds_to_copy(nbytes: float, results: int) -> float:
    return nbytes / SLOW_RATE + results * PER_RESULT


class Keeper(SchedulerPlugin):
    name = "amldask-keeper"

    def __init__(self, scheduler: BaseScheduler, address: str) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        self.holder = dask_internals.unlisted_worker(scheduler, address)
        self.disk = Disk(self.state)
        #: Of tasks that Dask knows. One that is released keeps its file while later results rest on it.
        self.files: dict[Any, File] = {}
        #: Of tasks that Dask has forgotten or has yet to hear of, for `run --resume`.
        self.resumable: dict[Any, File] = {}
        #: Gives what is to be stored with each of these results, before they are fetched.
        self.describe: Callable[[list[TaskState]], Awaitable[dict[Any, checked.About]]] | None = None
        #: Results that are being fetched and are still wanted.
        self._copying: set[Any] = set()
        #: Why each result could not be kept, and when it may be tried again.
        self._refused: dict[Any, tuple[str, float]] = {}
        #: For each kind of result, the most by which Dask's estimate of a size has fallen short.
        self._hidden: dict[Kind, int] = {}
        #: What clients are told of the latest result that was lost for good.
        self.loss = ""
        self._in_memory = 0
        self._freed = asyncio.Condition()
        self._busy = asyncio.Lock()
        #: Calls of `keep` that are under way. Progress gives way to them.
        self._urgent = 0
        scheduler.add_plugin(self)
        scheduler.handlers.update(get_data=self.get_data, who_has=self.who_has)

    # What can be kept

    def sort(self, tasks: Iterable[TaskState]) -> tuple[list[TaskState], dict[str, list[TaskState]]]:
        """Of those not yet kept, the ones that can be, most precious first, and the others by the reason."""
        room, full = self.disk.room()
        largest = largest_result()
        taken, left = [], defaultdict[str, list[TaskState]](list)
        missing = (task for task in tasks if task.key not in self.files and task.state == "memory")
        for task in sorted(missing, key=lambda task: (task.run_spec is not None, not task.who_wants)):
            if why := self.obstacle(task, full if task.get_nbytes() > room else "", largest):
                left[why].append(task)
            else:
                room -= task.get_nbytes()
                taken.append(task)
        return taken, left

    def obstacle(self, task: TaskState, full: str, largest: float) -> str:
        """Why the result cannot be kept now. `full` says why there is no room for it, if there is none."""
        if task.actor:
            return "an actor cannot leave its node"
        if f"{task.type}.".startswith(GPU_PREFIXES):
            return "a GPU object cannot leave its node"
        if full:
            return full
        if task.get_nbytes() > largest:
            return "each would take over a third of the scheduler's free memory"
        why, until = self._refused.get(task.key, ("", 0))
        return why if until >= self.state.now() else ""

    def unkept(self, tasks: Iterable[TaskState], in_future: bool = False) -> str:
        """How many of these are not kept and why, or with `in_future` could not be. Empty if none."""
        taken, left = self.sort(tasks)
        if taken and not in_future:
            left["time ran out"] = taken
        return "; ".join(
            f"{count(len(each), 'result')} ({size(total(each))}): {why}" for why, each in left.items()
        )

    def summary(self) -> str:
        if not self.files:
            return ""
        return (
            f"Kept on the scheduler's machine: {count(len(self.files), 'result')} ({size(self.disk.nbytes)})."
        )

    def summary_with_losses(self, leaving: Collection[TaskState]) -> str:
        """For clients, as a limit ends the nodes that alone have these results."""
        unkept = self.unkept(leaving)
        return f"{self.summary()} Not kept: {unkept}. {fate(leaving)}".strip() if unkept else self.summary()

    def name_losses(self, worker: WorkerState) -> None:
        """Of a worker that has died. Dask would tell only its own log."""
        alone = (task for task in worker.has_what if len(task.who_has or ()) == 1)
        if lost := [task for task in alone if task.key not in self.files and _is_unique(task)]:
            self.scheduler.warn(f"Worker {worker.name} is gone. {fate(lost)}")
            self.loss = (
                f"Data that no task can compute was lost with its node: {some([task.key for task in lost])}. "
                "Scatter it again, or load it in a task, which Dask then runs again by itself."
            )

    def explained(self, message: dict[str, Any]) -> dict[str, Any]:
        """Dask cancels what needed such a result with no word of why."""
        is_loss = message.get("reason") in (None, "already forgotten", "lost dependencies")
        if self.loss and message["op"] == "cancelled-keys" and is_loss and not message.get("msg"):
            return {**message, "msg": self.loss}
        return message

    # Copying

    async def keep(
        self, find: Callable[[], Iterable[TaskState]], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Copies what it can of the results that `find` gives. Their workers keep them, and go on working."""

        self._urgent += 1
        try:
            async with self._busy:
                for _ in range(2):  # A worker may have gone whose results another has too.
                    tasks = list(find())
                    self.hold_on_to(tasks)
                    await self._copy_all(self.sort(tasks)[0], go_on, None)
        finally:
            self._urgent -= 1

    def hold_on_to(self, tasks: Iterable[TaskState]) -> None:
        """The copies that these have as progress no longer make way for anything."""
        for file in filter(None, (self.files.get(task.key) for task in tasks)):
            self.disk.unmark(file)

    async def keep_progress(self, tasks: list[TaskState], savings: Savings) -> bool:
        """Copies them in this order. Returns False if it has given way to `keep`."""
        async with self._busy:
            await self._copy_all(tasks, lambda: not self._urgent, savings)
            return not self._urgent

    async def _copy_all(
        self, tasks: list[TaskState], go_on: Callable[[], bool], savings: Savings | None
    ) -> None:
        waiting = batches(tasks, self.expected_size)

        async def work_through() -> None:
            for address, batch in waiting:
                if not go_on():
                    return
                await self._copy(address, batch, savings)

        await asyncio.gather(*(work_through() for _ in range(COPIES if savings is None else 1)))

    def expected_size(self, task: TaskState) -> int:
        """Dask takes an object of the user's own class for 48 bytes, so the first of a kind travel alone."""
        return task.get_nbytes() + self._hidden.get(_kind(task), BATCH_BYTES)

    def _measure(self, task: TaskState, nbytes: int) -> None:
        hidden = nbytes - task.get_nbytes()
        self._hidden[_kind(task)] = max(hidden, self._hidden.get(_kind(task), 0))
        if hidden > 0 and task.state == "memory":  # Workers size their requests by this.
            task.set_nbytes(nbytes)

    async def _copy(self, address: str, batch: list[TaskState], savings: Savings | None) -> None:
        worker = self.scheduler.workers.get(address)
        batch = [task for task in batch if worker in (task.who_has or ()) and task.key not in self.files]
        if not batch:
            return
        keys, nbytes = [task.key for task in batch], sum(map(self.expected_size, batch))
        self._copying.update(keys)
        try:
            abouts = await self.describe(batch) if self.describe else {}
            async with self._memory(nbytes):
                fetching = dask_internals.fetch(self.scheduler, address, keys)
                data = await asyncio.wait_for(fetching, TIMEOUT + 10 * seconds_to_copy(nbytes, len(keys)))
                await self._store(data, abouts, savings)
                del data
        except Exception:  # The worker's own errors come through too.
            if self.scheduler.workers.get(address) is worker:
                self._refuse(keys, "their worker did not send them")
        finally:
            self._copying.difference_update(keys)

    async def _store(
        self, data: dict[Any, Serialized], abouts: Mapping[Any, checked.About], savings: Savings | None
    ) -> None:
        contents = self._admit(data, abouts, is_progress=savings is not None)
        if not contents:
            return
        files: dict[Any, File] = {}
        written: set[Any] = set()

        def write() -> None:
            for key, file in files.items():
                contents[key].write(self.disk.path(file))
                written.add(key)

        nbytes = sum(content.nbytes for content in contents.values())
        self.disk.unwritten += nbytes
        try:
            for key, content in contents.items():
                files[key] = self.disk.new_file(content.nbytes)
                if savings is not None:
                    self.disk.mark_as_progress(files[key], savings[key])
            await self.make_room(is_urgent=savings is None)
            await self.disk.after_deletions(write)
        except OSError as error:
            self._refuse(contents.keys() - written, disk_problem(error))
        finally:
            self.disk.unwritten -= nbytes
            for key, file in files.items():
                if key in written and key in self._copying:
                    self._add(key, file, is_resumable="run" in abouts.get(key, ()))
                else:
                    self.disk.delete(file)

    def _admit(
        self, data: dict[Any, Serialized], abouts: Mapping[Any, checked.About], is_progress: bool
    ) -> dict[Any, checked.Content]:
        """The files of those that are still wanted and that fit."""
        room, full = self.disk.room(is_progress)
        contents = {}
        for key in self._copying.intersection(data):
            value, task = data[key], self.scheduler.tasks[key]
            self._measure(task, sum(memoryview(frame).nbytes for frame in value.frames))
            about = {"key": key, "header": value.header, "type": task.type, **abouts.get(key, {})}
            content = checked.Content(about, value.frames)
            if dask_internals.is_unserialisable(value.header):
                self._refuse([key], "they cannot be pickled")
            elif content.nbytes <= room:
                room -= content.nbytes
                contents[key] = content
            elif not is_progress:
                self._refuse([key], full)
        return contents

    def _add(self, key: Any, file: File, is_resumable: bool) -> None:
        task = self.scheduler.tasks[key]
        file.type = task.type
        file.is_resumable = is_resumable
        self.files[key] = file
        if task.state == "released":
            self._release(task)

    async def make_room(self, is_urgent: bool = False) -> None:
        """Deletes progress until all that is kept fits, that which saves the least for its size first.

        Where it `is_urgent`, ended sessions' progress goes too.
        """
        disk = self.disk
        if disk.excess() > 0:
            await disk.after_deletions()
        excess = disk.excess()
        for file, delete in sorted(self.spare(), key=lambda pair: disk.worth(pair[0])) if excess > 0 else ():
            if excess > 0:
                excess -= file.nbytes
                delete()
        disk.tell_others()
        if excess > 0 and is_urgent:
            await disk.after_deletions(partial(disk.take_from_ended_sessions, excess))

    def spare(self) -> list[tuple[File, Callable[[], None]]]:
        """The files that only save computing, each with the function that deletes it."""
        aside = [(file, partial(self.forget_resumable, key)) for key, file in self.resumable.items()]
        known = [(file, partial(self.forget, key)) for key, file in self.files.items() if self._is_spare(key)]
        return [*aside, *known]

    def _is_spare(self, key: Any) -> bool:
        """Not if its node is leaving, since the file is about to be the only copy."""
        task = self.scheduler.tasks.get(key)
        if self.files[key] not in self.disk.progress:
            return False
        return not (task and task.who_has) or any(map(self.scheduler.is_staying, task.who_has))

    def _refuse(self, keys: Iterable[Any], why: str) -> None:
        self._refused |= {key: (why, self.state.now() + RETRY) for key in keys if key in self._copying}

    @asynccontextmanager
    async def _memory(self, nbytes: int) -> AsyncIterator[None]:
        async with self._freed:
            await self._freed.wait_for(lambda: not self._in_memory or self._in_memory + nbytes <= IN_MEMORY)
            self._in_memory += nbytes
        try:
            yield
        finally:
            self._in_memory -= nbytes
            async with self._freed:
                self._freed.notify_all()

    # Serving

    async def read(self, keys: Collection[Any]) -> dict[Any, Serialized]:
        """Those that it has. One whose file is gone or damaged is lost, as if its worker had died."""
        files = {key: self.files[key] for key in keys if key in self.files}
        data: dict[Any, Serialized] = {}

        def read_all() -> None:
            for key, file in files.items():
                with suppress(OSError):
                    about, frames = checked.read(self.disk.path(file))
                    data[key] = Serialized(about["header"], frames)

        if files:
            await asyncio.to_thread(read_all)
        broken = [key for key, file in files.items() if key not in data and self.files.get(key) is file]
        lost = [self.scheduler.tasks[key] for key in broken if self.holds(key)]
        for key in broken:
            self.forget(key)
        if lost:
            self.scheduler.warn(
                f"The files of {count(len(lost), 'kept result')} cannot be read. {fate(lost)}"
            )
            recommendations = {task.key: "released" if task.run_spec else "forgotten" for task in lost}
            self.scheduler.transitions(recommendations, "amldask-keeper")  # type: ignore[arg-type]
        return data

    async def get_data(
        self, comm: Any, keys: Collection[Any], who: str | None = None, serializers: Any = None
    ) -> Status:
        """Answers as a worker would."""
        nbytes = sum(self.files[key].nbytes for key in keys if key in self.files)

        async def send() -> None:
            await comm.write({"status": "OK", "data": await self.read(keys)})
            await comm.read()

        async with self._memory(nbytes):
            try:
                await asyncio.wait_for(send(), TIMEOUT + 10 * seconds_to_copy(nbytes, len(keys)))
            except (OSError, asyncio.TimeoutError):
                comm.abort()
        return Status.dont_reply

    def who_has(self, keys: Iterable[Any] | None = None) -> dict[Any, list[str]]:
        """For clients, which take each address for a worker's. Given none, they gather from the scheduler."""
        found = self.scheduler.get_who_has(keys)
        return {key: [] if self.holds(key) else addresses for key, addresses in found.items()}

    def holds(self, key: Any) -> bool:
        """Whether it is the one that has the result."""
        return self.scheduler.tasks.get(key) in self.holder.has_what

    def take_over(self, task: TaskState) -> WorkerState | None:
        """The holder for a result that no worker has, if it is kept."""
        if file := self.files.get(task.key):
            self.disk.unmark(file)
            task.type = file.type
            if task.nbytes < 0:
                task.set_nbytes(file.nbytes)
        return self.holder if file else None

    # Letting go

    def forget(self, key: Any) -> None:
        self._copying.discard(key)
        self._refused.pop(key, None)
        if file := self.files.pop(key, None):
            self.disk.delete(file)

    def forget_resumable(self, key: Any) -> None:
        if file := self.resumable.pop(key, None):
            self.disk.delete(file)

    def forget_released(self, keys: Iterable[Any]) -> None:
        """For tasks that a client asks for again. In one process they would run again, on today's files."""
        for key in [key for key in keys if key in self.files or key in self._copying]:
            task = self.scheduler.tasks.get(key)
            if task is None or task.state == "released":
                self.forget(key)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "memory":
            return
        if key not in self.files and key not in self._copying:
            self._refused.pop(key, None)
        elif finish == "released":
            self._release(self.scheduler.tasks[key])
        elif finish == "forgotten":
            self.set_aside(key)
        else:
            self.forget(key)

    def _release(self, task: TaskState) -> None:
        """A result that is released while it is still needed is meant to be computed again."""
        is_needed = task.waiters or task.who_wants
        if is_needed or not self.state.limits.keep_every or not dask_internals.stands_for_its_task(task):
            self.set_aside(task.key)
        elif (file := self.files.get(task.key)) and file not in self.disk.progress:
            self.disk.mark_as_progress(file, 0)

    def set_aside(self, key: Any) -> None:
        """A script that fails lets go of its results first, so those that a resumed run could use stay."""
        file = self.files.get(key)
        if file and file.is_resumable:
            self.forget_resumable(key)
            self.resumable[key] = self.files.pop(key)
            self.disk.mark_as_progress(file, self.disk.progress.get(file, 0))
        self.forget(key)

    def restart(self, scheduler: Any) -> None:
        for key in [*self.files, *self._copying]:
            self.set_aside(key)


def fate(lost: Collection[TaskState]) -> str:
    """What becomes of results that have lost their last copy."""
    gone = sorted(str(task.key) for task in lost if _is_unique(task))
    named = ", ".join(gone[:5]) + (f" and {len(gone) - 5:,} more" if len(gone) > 5 else "")
    again = "They will be computed again if a node comes."
    return (
        f"Lost for good: {named}.{' The rest can be computed again.' * (len(gone) < len(lost))}"
        if gone
        else again
    )


def _is_unique(task: TaskState) -> bool:
    """Whether it cannot be computed again."""
    return task.actor or not task.run_spec or task.has_lost_dependencies


def _kind(task: TaskState) -> Kind:
    return task.prefix.name if task.run_spec else "", task.type


def batches(
    tasks: Iterable[TaskState], size_of: Callable[[TaskState], int]
) -> Iterator[tuple[str, list[TaskState]]]:
    """Each is one worker's. They are made as they are needed, so a result may have gone meanwhile."""
    open_batches, sizes = defaultdict[str, list[TaskState]](list), defaultdict[str, float](float)
    for task in tasks:
        if worker := next(iter(task.who_has or ()), None):
            batch = open_batches[worker.address]
            if batch and (sizes[worker.address] + size_of(task) > BATCH_BYTES or len(batch) >= BATCH_RESULTS):
                yield worker.address, open_batches.pop(worker.address)
                del sizes[worker.address]
            open_batches[worker.address].append(task)
            sizes[worker.address] += size_of(task)
    yield from open_batches.items()
