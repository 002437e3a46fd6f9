"""Copies results to the scheduler's disk, and serves them from there while no worker has them.

The keeper is no worker. It is only named as the holder of a kept result that has no other, under the
scheduler's own address, so Dask finds the result there and places nothing on it. Results stay as their worker
serialised them, so none of the user's packages is needed.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from amldask.model.words import count, kept_until, size, some
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.store import kept

#: Bytes and results in one request, and bytes in memory at once, unless one result is larger.
BATCH_BYTES, BATCH_RESULTS, IN_MEMORY = 32 * 2**20, 256, 128 * 2**20
#: Requests at once.
COPIES = 4
#: Bytes a second, and seconds for each result, that a copy is expected to take at worst.
SLOW_RATE, PER_RESULT = 20e6, 0.002
#: Seconds that a request may take beyond ten times that, and after which a failed one is tried again.
TIMEOUT, RETRY = 60.0, 30.0
#: Bytes of the disk that are left for the record and the logs.
RESERVE = 16 * 2**20
GPU_MODULES = ("cupy", "cudf", "cuml", "cugraph", "dask_cuda", "rmm", "numba.cuda")

#: A task's prefix and the type of its result.
Kind = tuple[str, str | None]


class File(NamedTuple):
    path: Path
    #: Dask's, which says how to read the frames.
    header: dict[str, Any]
    lengths: tuple[int, ...]
    checksum: int


def total(tasks: Iterable[TaskState]) -> int:
    return sum(task.get_nbytes() for task in tasks)


def seconds_to_copy(nbytes: float, results: int) -> float:
    return nbytes / SLOW_RATE + results * PER_RESULT


class Keeper(SchedulerPlugin):
    name = "amldask-keeper"

    def __init__(self, scheduler: BaseScheduler, address: str) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        self.holder = dask_internals.unlisted_worker(scheduler, address)
        self.files: dict[Any, File] = {}
        self.nbytes = 0
        #: Results that are being fetched and are still wanted.
        self._copying: set[Any] = set()
        #: Why each result could not be kept, and when it may be tried again.
        self._refused: dict[Any, tuple[str, float]] = {}
        #: For each kind of result, the most by which Dask's estimate of a size has fallen short.
        self._hidden: dict[Kind, int] = {}
        #: What clients are told of the latest result that was lost for good.
        self._loss = ""
        self._folders: dict[Path | None, Path] = {}
        self._numbers, self._in_memory = itertools.count(), 0
        self._freed, self.busy = asyncio.Condition(), asyncio.Lock()
        scheduler.add_plugin(self)
        scheduler.handlers.update(get_data=self.get_data, who_has=self.who_has)

    # What can be kept

    def _room(self) -> tuple[float, str]:
        """The bytes that it can still take, and why no more."""
        limits = self.state.limits
        try:
            free = kept.free_bytes(self.state.record.session, limits.keep_directory)
        except OSError as error:
            return 0, _disk_problem(error)
        limit = (free + self.nbytes) / 2 if limits.keep_limit is None else limits.keep_limit
        if free - RESERVE < limit - self.nbytes:
            return free - RESERVE, f"the disk has only {size(free)} free (--keep-directory names another)"
        return limit - self.nbytes, f"--keep-limit is {size(limit) if limit else 'off'}"

    def sort(self, tasks: Iterable[TaskState]) -> tuple[list[TaskState], dict[str, list[TaskState]]]:
        """Of those not yet kept, the ones that can be, most precious first, and the others by the reason."""
        (room, full), largest, now = self._room(), psutil.virtual_memory().available / 3, self.state.now()
        taken, left = [], defaultdict[str, list[TaskState]](list)
        missing = (task for task in tasks if task.key not in self.files and task.state == "memory")
        for task in sorted(missing, key=lambda task: (task.run_spec is not None, not task.who_wants)):
            why, until = self._refused.get(task.key, ("", 0))
            if task.actor:
                why = "an actor cannot leave its node"
            elif f"{task.type}.".startswith(tuple(f"{module}." for module in GPU_MODULES)):
                why = "a GPU object cannot leave its node"
            elif task.get_nbytes() > room:
                why = full
            elif task.get_nbytes() > largest:
                why = "each would take over a third of the scheduler's free memory"
            elif until < now:
                room -= task.get_nbytes()
                taken.append(task)
                continue
            left[why].append(task)
        return taken, left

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
        stop = next(filter(None, (pool.wanted.idle_shutdown for pool in self.state.pools.values())), None)
        what = f"{count(len(self.files), 'result')} ({size(self.nbytes)})"
        return f"Kept on the scheduler's machine: {what}. {kept_until(stop)}"

    def summary_with_losses(self, leaving: Collection[TaskState]) -> str:
        """For clients, as a limit ends the nodes that alone have these results."""
        unkept = self.unkept(leaving)
        return f"{self.summary()} Not kept: {unkept}. {fate(leaving)}".strip() if unkept else self.summary()

    def name_losses(self, worker: WorkerState) -> None:
        """Of a worker that has died. Dask would tell only its own log."""
        alone = (task for task in worker.has_what if len(task.who_has or ()) == 1)
        if lost := [task for task in alone if task.key not in self.files and _is_unique(task)]:
            self.scheduler.warn(f"Worker {worker.name} is gone. {fate(lost)}")
            self._loss = (
                f"Data that no task can compute was lost with its node: {some([task.key for task in lost])}. "
                "Scatter it again, or load it in a task, which Dask then runs again by itself."
            )

    def explained(self, message: dict[str, Any]) -> dict[str, Any]:
        """Dask cancels what needed such a result with no word of why."""
        is_loss = message.get("reason") in (None, "already forgotten", "lost dependencies")
        if self._loss and message["op"] == "cancelled-keys" and is_loss and not message.get("msg"):
            return {**message, "msg": self._loss}
        return message

    # Copying

    async def keep(
        self, find: Callable[[], Iterable[TaskState]], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Copies what it can of the results that `find` gives. Their workers keep them, and go on working."""

        async def work_through(waiting: Iterator[tuple[str, list[TaskState]]]) -> None:
            for address, batch in waiting:
                if not go_on():
                    return
                await self._copy(address, batch)

        async with self.busy:
            for _ in range(2):  # A worker may have gone whose results another has too.
                waiting = batches(self.sort(find())[0], self._expected)
                await asyncio.gather(*(work_through(waiting) for _ in range(COPIES)))

    def _expected(self, task: TaskState) -> int:
        """Dask takes an object of the user's own class for 48 bytes, so the first of a kind travel alone."""
        return task.get_nbytes() + self._hidden.get(_kind(task), BATCH_BYTES)

    def _measure(self, task: TaskState, nbytes: int) -> None:
        hidden = nbytes - task.get_nbytes()
        self._hidden[_kind(task)] = max(hidden, self._hidden.get(_kind(task), 0))
        if hidden > 0 and task.state == "memory":  # Workers size their requests by this.
            task.set_nbytes(nbytes)

    async def _copy(self, address: str, batch: list[TaskState]) -> None:
        worker = self.scheduler.workers.get(address)
        if not (batch := [task for task in batch if worker and worker in (task.who_has or ())]):
            return
        keys, nbytes = [task.key for task in batch], sum(map(self._expected, batch))
        self._copying.update(keys)
        try:
            async with self._memory(nbytes):
                fetching = dask_internals.fetch(self.scheduler, address, keys)
                data = await asyncio.wait_for(fetching, TIMEOUT + 10 * seconds_to_copy(nbytes, len(keys)))
                await self._store(data)
                del data
        except Exception:  # The worker's own errors come through too.
            if self.scheduler.workers.get(address) is worker:
                self._refuse(keys, "their worker did not send them")
        finally:
            self._copying.difference_update(keys)

    async def _store(self, data: dict[Any, Serialized]) -> None:
        (room, full), taken = self._room(), {}
        for key, value in data.items():
            lengths = tuple(memoryview(frame).nbytes for frame in value.frames)
            if task := self.scheduler.tasks.get(key):
                self._measure(task, sum(lengths))
            if dask_internals.is_unserialisable(value.header):
                self._refuse([key], "they cannot be pickled")
            elif sum(lengths) > room:
                self._refuse([key], full)
            else:
                room -= sum(lengths)
                taken[key] = lengths
        reserved = sum(map(sum, taken.values()))
        written: dict[Any, File] = {}

        def write(folder: Path) -> None:
            for key, lengths in taken.items():
                path = folder / str(next(self._numbers))
                written[key] = File(path, data[key].header, lengths, kept.write(path, data[key].frames))

        self.nbytes += reserved
        try:
            await asyncio.to_thread(write, self._folder())
        except OSError as error:
            self._refuse(taken.keys() - written.keys(), _disk_problem(error))
        finally:
            self.nbytes -= reserved
        for key, file in written.items():
            self.files[key] = file
            self.nbytes += sum(file.lengths)
            if key not in self._copying:
                self.forget(key)

    def _folder(self) -> Path:
        directory = self.state.limits.keep_directory
        if directory not in self._folders or not self._folders[directory].is_dir():
            self._folders[directory] = kept.new_folder(self.state.record.session, directory)
        return self._folders[directory]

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
                    data[key] = Serialized(
                        dict(file.header), kept.read(file.path, file.lengths, file.checksum)
                    )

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
        nbytes = sum(sum(self.files[key].lengths) for key in keys if key in self.files)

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

    # Letting go

    def forget(self, key: Any) -> None:
        self._copying.discard(key)
        self._refused.pop(key, None)
        if file := self.files.pop(key, None):
            self.nbytes -= sum(file.lengths)
            self.scheduler.spawn(asyncio.to_thread(_unlink, file.path))

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "memory" != finish:
            self.forget(key)

    def restart(self, scheduler: Any) -> None:
        for key in [*self.files, *self._copying]:
            self.forget(key)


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


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _disk_problem(error: OSError) -> str:
    return f"they cannot be written ({error.strerror}; --keep-directory names another place)"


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
