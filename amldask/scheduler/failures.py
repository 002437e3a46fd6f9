"""Lists the tasks that fail, and stores each with its inputs so that `replay` can run it again."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.protocol import Serialized
from distributed.scheduler import TaskState, WorkerState

from amldask.errors import printable
from amldask.model.words import size
from amldask.node.failure_list import FailureList
from amldask.node.messages import FOLDER_ANNOTATION
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.keeper import Keeper, batches, total
from amldask.store import checked, failures, files

#: Seconds for a failed task's inputs to arrive. Those of a worker that died are first computed again.
INPUT_TIME = 60.0
#: How often they are asked for, and the seconds between, in which the scheduler hears of a worker's death.
TRIES = 2
PAUSE = 1.0
#: Bytes of inputs that workers hold for this at once.
HELD_BYTES = 4 * failures.TASK_BYTES


class NotStored(Exception):
    """Says why a task's inputs are not stored."""


@dataclass(eq=False)
class HeldInputs:
    """Those of one task, which Dask would release the moment that it has failed."""

    task: TaskState
    keys: list[Any]
    nbytes: int
    #: Names its file, and the client that holds the inputs.
    name: str
    is_listed: bool = False


class Failures(SchedulerPlugin):
    name = "amldask-failures"

    def __init__(self, scheduler: BaseScheduler, keeper: Keeper) -> None:
        self.scheduler = scheduler
        self.keeper = keeper
        self.session = scheduler.session.record.session
        self._list = FailureList(self._append, printable)
        self._held: dict[Any, HeldInputs] = {}
        self._storing: set[asyncio.Future[Any]] = set()
        self._turn = asyncio.Lock()
        failures.forget_before(self.session, scheduler.session.record.created)
        scheduler.add_plugin(self)

    def _append(self, line: str) -> None:
        with suppress(OSError):  # On a full disk the list just has a gap.
            failures.folder(self.session).mkdir(parents=True, exist_ok=True, mode=0o700)
            files.append_lines(failures.list_path(self.session), [line])

    # The list

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "erred" and details.get("cause") == key:
            self._listed(key, self._list.add_erred(self.scheduler, key, details, self._file_of(key)))

    def note_death(self, worker: WorkerState, running: Iterable[TaskState], out_of_memory: bool) -> None:
        how = "ran out of memory" if out_of_memory else "died"
        error = f"Its worker {how} while the task was running."
        for task in running:
            self._listed(
                task.key, self._list.add(task.key, error, "", str(worker.name), self._file_of(task.key))
            )

    def _file_of(self, key: Any) -> str:
        return self._held[key].name if key in self._held else ""

    def _listed(self, key: Any, is_listed: bool) -> None:
        if is_listed and key in self._held:
            self._held[key].is_listed = True

    # The inputs

    def hold_inputs(self, task: TaskState) -> None:
        """Before the task fails."""
        if task.key in self._held or len(self._held) >= failures.STORED_TASKS:
            return
        nbytes = total(task.dependencies)
        if nbytes > failures.TASK_BYTES:
            keys = []
        elif sum(held.nbytes for held in self._held.values() if held.keys) + nbytes > HELD_BYTES:
            return
        else:
            keys = [source.key for source in task.dependencies]
        held = self._held[task.key] = HeldInputs(task, keys, nbytes, f"{os.urandom(8).hex()}.task")
        if keys:
            self.scheduler.client_desires_keys(keys, _client(held))
        storing = self.scheduler.spawn_checking("storing a failed task's inputs", self._store(held))
        self._storing.add(storing)
        storing.add_done_callback(self._storing.discard)

    def release_inputs(self, keys: Container[Any]) -> None:
        """For work that is asked for again. It must not be answered by results that only this still holds."""
        for held in list(self._held.values()):
            if held.task.key in keys or any(key in keys for key in held.keys):
                self._release(held)

    def _release(self, held: HeldInputs) -> None:
        if self._held.get(held.task.key) is held:
            del self._held[held.task.key]
            if held.keys:
                dask_internals.drop_client(self.scheduler, _client(held))

    def restart(self, scheduler: Any) -> None:
        for held in list(self._held.values()):
            self._release(held)

    async def finish(self, seconds: float) -> None:
        """Before the nodes end."""
        if self._storing:
            await asyncio.wait(self._storing, timeout=seconds)

    async def _store(self, held: HeldInputs) -> None:
        try:
            if not held.is_listed:
                return
            try:
                content = await self._collect(held)
            except NotStored as why:
                content = checked.Content({"problem": str(why)})
            with suppress(OSError):
                await asyncio.to_thread(self._write, content, held.name)
        finally:
            self._release(held)

    async def _collect(self, held: HeldInputs) -> checked.Content:
        """A worker may die as it sends the inputs. Dask then computes them again."""
        for _ in range(TRIES):
            await self._wait_for_inputs(held)
            async with self._turn:
                data = await self._fetch(held)
                if len(data) == len(held.keys):
                    return await self._content(held, data)
            await asyncio.sleep(PAUSE)
        raise NotStored("their worker did not send them")

    async def _wait_for_inputs(self, held: HeldInputs) -> None:
        if self.scheduler.session.limits.keep_limit == 0:
            raise NotStored("--keep-limit is off")
        _check_size(held.nbytes)
        deadline = time.monotonic() + INPUT_TIME
        while any(source.state != "memory" for source in self._inputs(held)):
            if time.monotonic() > deadline or not self.scheduler.session.active():
                raise NotStored("they were lost with the task's worker")
            await asyncio.sleep(0.1)

    def _inputs(self, held: HeldInputs) -> list[TaskState]:
        if held.keys and self._held.get(held.task.key) is not held:
            raise NotStored("the same work was asked for again before they had been copied")
        if not all(key in self.scheduler.tasks for key in held.keys):
            raise NotStored("they were lost with the task's worker")
        return [self.scheduler.tasks[key] for key in held.keys]

    async def _content(self, held: HeldInputs, data: dict[Any, Serialized]) -> checked.Content:
        task = held.task
        try:
            definition = await asyncio.to_thread(cloudpickle.dumps, task.run_spec)
        except Exception:
            raise NotStored("the task cannot be pickled") from None
        specs = (pool.wanted.spec or {} for pool in self.scheduler.session.pools.values())
        about = {
            "folder": (task.annotations or {}).get(FOLDER_ANNOTATION),
            "imports": list(dict.fromkeys(bundle["root"] for bundle in self.scheduler.bundles())),
            "shared": next(filter(None, (spec.get("shared") for spec in specs)), None),
            "inputs": [(key, value.header, len(value.frames)) for key, value in data.items()],
        }
        content = checked.Content(about, [definition, *(f for value in data.values() for f in value.frames)])
        _check_size(content.nbytes)
        return content

    async def _fetch(self, held: HeldInputs) -> dict[Any, Serialized]:
        data = await self.keeper.read(held.keys)
        missing = [source for source in self._inputs(held) if source.key not in data]
        for address, batch in batches(missing, self.keeper.expected_size):
            fetching = dask_internals.fetch(self.scheduler, address, [source.key for source in batch])
            with suppress(Exception):  # The worker's own errors come through too.
                data |= await asyncio.wait_for(fetching, INPUT_TIME)
            _check_size(sum(memoryview(frame).nbytes for value in data.values() for frame in value.frames))
        if any(dask_internals.is_unserialisable(value.header) for value in data.values()):
            raise NotStored("they cannot be pickled")
        return data

    def _write(self, content: checked.Content, name: str) -> None:
        failures.make_room(self.session, content.nbytes)
        content.write(failures.folder(self.session) / name)


def _client(held: HeldInputs) -> str:
    return f"amldask-{held.name}"


def _check_size(nbytes: int) -> None:
    if nbytes > failures.TASK_BYTES:
        raise NotStored(
            f"they are too large, at {size(nbytes)} where the limit is {size(failures.TASK_BYTES)}"
        )
