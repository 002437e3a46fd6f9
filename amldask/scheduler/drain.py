"""Empties workers without losing a result or running a task twice.

Dask's own retirement does not wait for running tasks, and reports success in cases where the only other
copy of a result is on a worker that is leaving too.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from distributed.core import Status

from amldask.model.job import Job, Reason, State
from amldask.model.words import count, size
from amldask.scheduler import dask_internals
from amldask.scheduler.keeper import total
from amldask.scheduler.server import EXIT_TIME, SessionScheduler

#: The share of a worker's memory that moved data may fill; at 0.8 Dask pauses it.
FILL = 0.7
STIMULUS = "amldask-drain"
IN_SHUFFLE = "its workers are taking part in a shuffle"


def room(worker: Any) -> float:
    return max(FILL * worker.memory_limit - worker.nbytes, 0) if worker.memory_limit else 2.0**50


def stranded(scheduler: SessionScheduler, jobs: Iterable[Job]) -> set[Any]:
    """The results of these jobs that are neither kept nor held by a worker that stays."""
    workers = [worker for job in jobs for worker in scheduler.session.workers_of(job)]
    going = {*scheduler.fenced, *(worker.address for worker in workers)}
    held = (task for worker in workers for task in worker.has_what if task.key not in scheduler.keeper.files)
    return {task for task in held if all(holder.address in going for holder in task.who_has or ())}


def fence(scheduler: SessionScheduler, workers: Iterable[Any]) -> None:
    """Only the scheduler is told. A worker that knew would start none of the tasks that it has."""
    for worker in workers:
        if worker.address not in scheduler.fenced and worker.status in (Status.running, Status.paused):
            scheduler.fenced[worker.address] = worker.status
            scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)


def release(scheduler: SessionScheduler, workers: Iterable[Any]) -> None:
    for worker in workers:
        if status := scheduler.fenced.pop(worker.address, None):
            message = {"op": "worker-status-change", "status": status.name, "stimulus_id": STIMULUS}
            scheduler.worker_send(worker.address, message)
            scheduler.handle_worker_status_change(status, worker, STIMULUS)


async def drain(
    scheduler: SessionScheduler,
    jobs: Sequence[Job],
    reason: Reason,
    detail: str,
    seconds: float | None,
    *,
    force: bool = False,
    cancel_in: float = EXIT_TIME,
    keep_until: float = 0.0,
) -> str | None:
    """Ends the jobs once their workers are empty, or leaves them as they were and says why.

    With `force` they end regardless: running tasks get a quarter of the time, and data the rest.
    Until `keep_until`, a `time.time()`, the keeper takes what the other workers have no room for.
    """
    before = {job.name: job.state for job in jobs if job.active}
    jobs = [job for job in jobs if job.active]
    for job in jobs:
        scheduler.session.put(job, State.DRAINING)
    leaving = _Leaving(scheduler, jobs, float("inf") if seconds is None else seconds, force, keep_until)
    obstacle: str | None = "the scheduler met an error; see its log"
    try:
        obstacle = await leaving.empty()
    finally:
        if obstacle and not force:
            release(scheduler, leaving.workers)
            for job in [job for job in jobs if job.state is State.DRAINING]:
                booted = before[job.name] is State.REQUESTED and scheduler.session.nodes_of(job)
                scheduler.session.put(job, State.STARTING if booted else before[job.name])
    if obstacle and not force:
        return obstacle
    if keep_until and (news := scheduler.keeper.parting(stranded(scheduler, jobs))):
        scheduler.warn(f"{detail} {news}")
    if obstacle:
        detail += f" Its results could not be kept: {obstacle}."
    await scheduler.end_jobs(jobs, reason, detail, cancel_in)
    return None


class _Leaving:
    def __init__(
        self, scheduler: SessionScheduler, jobs: Sequence[Job], seconds: float, force: bool, keep_until: float
    ) -> None:
        self.scheduler, self.jobs, self.force, self.keep_until = scheduler, jobs, force, keep_until
        self.deadline = time.monotonic() + seconds
        for_tasks = min(seconds, keep_until - time.time()) if keep_until else seconds
        self.task_deadline = time.monotonic() + for_tasks / 4 if force else self.deadline

    @property
    def workers(self) -> list[Any]:
        return [worker for job in self.jobs for worker in self.scheduler.session.workers_of(job)]

    async def empty(self) -> str | None:
        while True:
            obstacle = self._busy()
            if obstacle is None or (self.force and time.monotonic() >= self.task_deadline):
                fence(self.scheduler, self.workers)
                await self._keep()
                if not (left := self._stranded()):
                    return None
                if hopeless := self._hopeless(left):
                    return hopeless
                obstacle = f"{count(len(left), 'result')} did not move in time"
                await self._move()
                if not self._stranded() and (self.force or not self._busy()):
                    return None
            elif not self.force and (hopeless := self._hopeless(self._stranded())):
                return hopeless
            if time.monotonic() >= self.deadline:
                return obstacle
            await asyncio.sleep(0.1)

    def _busy(self) -> str | None:
        if not dask_internals.shuffle_participants(self.scheduler).isdisjoint(
            worker.address for worker in self.workers
        ):
            release(self.scheduler, self.workers)  # The shuffle's last tasks can run nowhere else.
            return IN_SHUFFLE
        fence(self.scheduler, self.workers)
        tasks = sum(len(worker.processing) for worker in self.workers)
        if self.scheduler.set_up.busy and not tasks:
            return "a client.run did not finish in time"
        return f"{count(tasks, 'task')} did not finish in time" if tasks else None

    def _stranded(self) -> set[Any]:
        return stranded(self.scheduler, self.jobs)

    async def _keep(self) -> None:
        seconds = self.keep_until - time.time()
        if seconds > 0 and total(self._stranded()) > sum(map(room, self.scheduler.running)):
            await asyncio.wait(
                [self.scheduler.spawn(self.scheduler.keeper.keep(self._stranded))], timeout=seconds
            )

    def _hopeless(self, stranded: set[Any]) -> str | None:
        if not stranded:
            return None
        staying = self.scheduler.running - set(self.workers)
        needed = total(stranded)
        held = f"{count(len(stranded), 'result')} ({size(needed)})"
        if not staying:
            return f"no other worker can take its {held}"
        if self.force:
            return None
        if any(worker.actors for worker in self.workers):
            return "it holds an actor, which cannot move"
        if needed > (free := sum(map(room, staying))):
            return f"its {held} would not fit in the {size(free)} that the other workers have free"
        return None

    async def _move(self) -> None:
        addresses = [worker.address for worker in self.workers]
        left = min(max(self.deadline - time.monotonic(), 1), 3600)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(
                self.scheduler.retire_workers(addresses, remove=False, stimulus_id=STIMULUS), left
            )
        dask_internals.stop_retiring(self.scheduler, addresses)
