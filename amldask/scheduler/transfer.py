"""Copies results to workers that stay, by their real sizes. `node/transfer.py` is the workers' part."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from distributed.scheduler import TaskState, WorkerState

from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.keeper import BATCH_RESULTS, batches, seconds_to_copy, total

#: The share of a worker's memory that moved data may fill; at 0.8 Dask pauses it.
FILL = 0.7
#: Workers that are emptied at once.
SOURCES = 64
#: Seconds for a worker to answer, beside the time for the bytes. One whose task holds the GIL never does.
ANSWER_TIME = 5.0


def room(worker: WorkerState) -> float:
    return max(FILL * worker.memory_limit - worker.nbytes, 0) if worker.memory_limit else 2.0**50


class Transfer:
    """One try. A result that no worker takes just stays where it is."""

    def __init__(self, scheduler: BaseScheduler) -> None:
        self.scheduler = scheduler
        ours = [worker for worker in scheduler.running if worker.address in scheduler.session.node_of]
        #: The bytes that each receiver can still be sent.
        self._room = {worker: room(worker) for worker in ours}
        #: Each gets one batch at a time, since a batch takes twice its size while it is unpickled.
        self._turns: dict[WorkerState, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._sources = asyncio.Semaphore(SOURCES)

    async def move(self, tasks: Iterable[TaskState]) -> None:
        by_source = defaultdict[WorkerState, list[TaskState]](list)
        for task in tasks:
            if task.who_has and not task.actor:
                by_source[next(iter(task.who_has))].append(task)
        await asyncio.gather(*(self._empty(source, held) for source, held in by_source.items()))

    async def _empty(self, source: WorkerState, tasks: list[TaskState]) -> None:
        async with self._sources:
            for start in range(0, len(tasks), BATCH_RESULTS):
                if not any(self._room.values()):
                    return
                measured = await self._measure(source, tasks[start : start + BATCH_RESULTS])
                for _, batch in batches(measured, TaskState.get_nbytes):
                    await self._send(source, batch)

    async def _measure(self, source: WorkerState, tasks: list[TaskState]) -> list[TaskState]:
        """Those that can be serialised. Dask takes an object of the user's own class for 48 bytes."""
        keys = [task.key for task in tasks]
        sizes = await self._ask(source, "amldask_measure", tasks, keys=keys) or [None] * len(tasks)
        measured = []
        for task, nbytes in zip(tasks, sizes, strict=True):
            if nbytes is not None and task.state == "memory":
                task.set_nbytes(max(nbytes, task.get_nbytes()))
                measured.append(task)
        return measured

    async def _send(self, source: WorkerState, batch: list[TaskState]) -> None:
        nbytes = total(batch)
        receiver = max(self._room, key=self._room.__getitem__)
        if nbytes > self._room[receiver]:
            return
        self._room[receiver] -= nbytes
        request = {"source": source.address, "keys": [task.key for task in batch], "nbytes": nbytes}
        async with self._turns[receiver]:
            taken = await self._ask(receiver, "amldask_receive", batch, **request)
        if taken is None:
            self._room[receiver] = 0
        elif receiver.address in self.scheduler.workers:
            self.scheduler.add_keys(receiver.address, taken, "amldask-transfer")

    async def _ask(self, worker: WorkerState, operation: str, tasks: list[TaskState], **request: Any) -> Any:
        """None if the worker fails or is late."""
        seconds = ANSWER_TIME + seconds_to_copy(total(tasks), len(tasks))
        try:
            asking = getattr(self.scheduler.rpc(worker.address), operation)(**request)
            return await asyncio.wait_for(asking, seconds)
        except Exception:
            return None
