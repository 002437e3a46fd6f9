"""Ends the pools under tasks that have shown no sign of life for `held_timeout`."""

from __future__ import annotations

import asyncio
import pickle

from amldask.model.words import count, duration
from amldask.node import hung
from amldask.scheduler import dask_internals, demand
from amldask.scheduler.limits import NOTICE, LimitChecks
from amldask.scheduler.server import SessionScheduler

#: Seconds between two rounds of asking the nodes, at the least and at the most.
PAUSES = 1.0, 60.0
#: The states of a task that would run if it had a worker.
READY = ("queued", "no-worker", "processing")


class HungTasks:
    def __init__(self, scheduler: SessionScheduler, limits: LimitChecks) -> None:
        self.scheduler, self.state, self.limits = scheduler, scheduler.session, limits
        #: The latest time at which no task ran, or a node is known to have shown life.
        self._alive_at = self.state.now()
        self._next_round = 0.0
        self._round: asyncio.Future[None] | None = None
        self._warned_at = 0.0

    def check(self) -> None:
        limit = self.state.limits.held_timeout
        if not demand.any_task(self.scheduler, "processing"):
            self._alive_at = self.state.now()
        is_due = self.state.now() >= self._next_round and not (self._round and not self._round.done())
        if limit and is_due and self._quiet() >= limit - _notice(limit):
            self._round = self.scheduler.spawn_checking("finding hung tasks", self._ask_nodes(limit))

    def _quiet(self) -> float:
        """Seconds with no sign of life, as far as is known."""
        items = [seconds for _, running, _ in demand.manager_backlog(self.scheduler) for seconds in running]
        return min([self.state.now() - max(self._alive_at, self.state.finished_at), *items])

    async def _ask_nodes(self, limit: float) -> None:
        scheduler, asked_at = self.scheduler, self.state.now()
        self._next_round = asked_at + min(max(limit / 100, PAUSES[0]), PAUSES[1])
        busy = [worker for worker in scheduler.workers.values() if worker.processing]
        self._alive_at = max(
            self._alive_at, asked_at - await hung.quiet(scheduler, busy) if busy else asked_at
        )
        quiet, notice = self._quiet() - (self.state.now() - asked_at), _notice(limit)
        if quiet < limit - notice:
            return
        if self._warned_at < asked_at - quiet:
            self._warned_at = self.state.now()
            scheduler.warn(
                f"The running tasks have shown no sign of life for {duration(quiet)}. In {duration(notice)} "
                f"they fail and the pools end. {self.limits.change} --held-timeout` changes this limit."
            )
        elif quiet >= limit and self.state.now() >= self._warned_at + notice:
            await self._end(limit)

    async def _end(self, limit: float) -> None:
        finished_at = self.state.finished_at

        def is_still_hung() -> bool:
            return self.state.finished_at == finished_at and demand.any_task(self.scheduler, "processing")

        stacks = await hung.stacks(self.scheduler)
        await self.limits.keep_all(is_still_hung)
        if is_still_hung():
            why = f"showed no sign of life for {duration(limit)} (--held-timeout)"
            self._fail(stacks, why)
            self.limits.end_pools("idle", f"{count(len(stacks), 'running task')} {why}.")

    def _fail(self, stacks: dict[object, str], why: str) -> None:
        """Those that wait for a thread fail too, or they would wake a pool, and might hang in turn."""
        fix = "If it was meant to wait so long, raise that limit."
        example = next(iter(stacks.values()), hung.NO_STACK)
        behind = f"The task waited behind tasks that {why}, so the nodes were ended. One stood at:\n{example}"
        demand.stop_maps(self.scheduler, f"Its items {why}. {fix} One stood at:\n{example}")
        for task in [task for task in self.scheduler.tasks.values() if task.state in READY]:
            own = f"The task {why}, so its nodes were ended. {fix} It stood at:\n{stacks.get(task.key)}"
            error = TimeoutError(own if task.key in stacks else behind)
            where = {"worker": task.processing_on.address} if task.processing_on else {}
            dask_internals.fail(self.scheduler, [task], pickle.dumps(error), repr(error), **where)


def _notice(limit: float) -> float:
    return min(NOTICE, limit / 5)
