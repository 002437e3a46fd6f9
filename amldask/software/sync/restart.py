"""Restarts workers on their nodes. First work finishes, and the keeper takes their results."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager

from distributed.scheduler import TaskState, WorkerState

from amldask.errors import AmlDaskError
from amldask.model.words import count, duration, some
from amldask.scheduler import dask_internals, demand
from amldask.scheduler.drain import fence, release
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.stalls import Stalls

#: Seconds for a worker to close, and for its successor to join.
CLOSE_TIME, RETURN_TIME = 30.0, 180.0


class Restarts:
    def __init__(self, scheduler: SessionScheduler, stalls: Stalls) -> None:
        self.scheduler, self.state, self.stalls = scheduler, scheduler.session, stalls

    def unfinished(self) -> str:
        """The work that is under way, in words. Empty if there is none."""
        scheduler = self.scheduler
        groups = scheduler.task_groups.values()
        numbers = [
            (group.prefix.name, sum(n for state, n in group.states.items() if state in demand.UNFINISHED))
            for group in groups
        ]
        if total := sum(number for _, number in numbers):
            return f"{count(total, 'task')} of {some({name for name, number in numbers if number})}"
        if demand.manager_backlog(scheduler):
            return "a DaskManager map"
        if scheduler.set_up.busy:
            return "a client.run"
        if scheduler.scattering or dask_internals.graphs_arriving(scheduler):
            return "work that is being submitted"
        return ""

    def check(self, workers: Collection[WorkerState]) -> None:
        """Raises for what a restart of these would lose, however long it waited."""
        scheduler, leaving = self.scheduler, set(workers)
        if actors := [task.key for worker in workers for task in worker.actors]:
            raise AmlDaskError(
                f"They hold an actor, which cannot be kept: {some(actors)}. Release it (`del` it and its "
                "future), or call `client.restart()`, which discards all results."
            )
        if alone := [worker.name for worker in workers if not worker.nanny]:
            raise AmlDaskError(f"No nanny would start these again: {some(alone)}. Restart them yourself.")
        if workers and scheduler.set_up.overflow:
            raise AmlDaskError(scheduler.set_up.overflow)
        held = {task for worker in workers for task in worker.has_what if leaving >= (task.who_has or set())}
        _, unkept = scheduler.keeper.sort(held)
        if unkept:
            keys = [task.key for tasks in unkept.values() for task in tasks]
            raise AmlDaskError(
                f"They hold what cannot be kept ({some(keys)}). {scheduler.keeper.unkept(held, True)}. "
                "Release those results, or call `client.restart()`, which discards all results."
            )

    async def prepare(self, find: Callable[[], Awaitable[Collection[WorkerState]]], seconds: float) -> None:
        """Returns at a moment when nothing runs and the workers that `find` gives can restart.

        Every result is kept, wherever it is: one that was computed again later would come from the new code.
        """
        keeper, deadline = self.scheduler.keeper, time.monotonic() + seconds
        while True:
            self.state.active_at = self.state.now()
            work = self.unfinished()
            if not work:
                await keeper.keep(self._held, lambda: not self.unfinished())
                self.check(await find())
                work = self.unfinished()
                if not (work or keeper.sort(self._held())[0]):
                    return
            if work and self.stalls.stalled:
                raise AmlDaskError(f"Earlier work must finish first. {self.stalls.stalled} Or cancel it.")
            if work and time.monotonic() > deadline:
                raise AmlDaskError(
                    f"Earlier work must finish first, and {work} did not in {duration(seconds)}. Wait for it "
                    "with `distributed.wait`, or cancel it with `client.cancel`, and try again."
                )
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """No task starts meanwhile, and afterwards all workers get tasks together."""
        scheduler = self.scheduler
        workers = [worker for worker in scheduler.workers.values() if worker.address not in scheduler.fenced]
        fence(scheduler, workers)
        scheduler.restarting = True
        try:
            yield
        finally:
            scheduler.restarting = False
            self.state.active_at = self.state.now()
            scheduler.start_early_workers()
            release(
                scheduler, [worker for worker in workers if scheduler.workers.get(worker.address) is worker]
            )

    async def restart(self, workers: Collection[WorkerState]) -> None:
        scheduler = self.scheduler
        nodes = {worker.nanny: self.state.node_of.get(worker.address) for worker in workers}
        await scheduler.restart_workers(
            [worker.address for worker in workers],
            timeout=CLOSE_TIME,
            wait_for_workers=False,
            on_error="return",
            stimulus_id=f"amldask-restart-{time.time()}",
        )
        deadline = time.monotonic() + RETURN_TIME
        while True:
            back = {worker.nanny for worker in scheduler.joined() if worker not in workers}
            awaited = (
                nanny for nanny, node in nodes.items() if not node or (node.job.active and not node.silent)
            )
            if not (missing := set(awaited) - back):
                return
            if time.monotonic() > deadline:
                raise AmlDaskError(
                    f"{count(len(missing), 'worker')} did not come back in {duration(RETURN_TIME)}. No "
                    "result is lost. `amldask logs` says why."
                )
            await asyncio.sleep(0.01)

    def _held(self) -> set[TaskState]:
        return {task for worker in self.scheduler.workers.values() for task in worker.has_what}
