"""Empties workers without losing a result or running a task twice. No result leaves a node any other way.

Dask's own retirement does not wait for running tasks, goes by its estimates of sizes, and reports success in
cases where the only other copy of a result is on a worker that is leaving too.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from amldask.model.job import Job, Reason, State
from amldask.model.words import count
from amldask.scheduler import dask_internals
from amldask.scheduler.server import EXIT_TIME, SessionScheduler
from amldask.scheduler.transfer import Transfer

STIMULUS = "amldask-drain"
KEEPING = "keeping results"
IN_SHUFFLE = "its workers are taking part in a shuffle"
#: Of a forced drain's time, the share for running tasks; and of what is left, the share for other workers.
TASK_SHARE = 0.25
TRANSFER_SHARE = 0.5


def only_on(scheduler: SessionScheduler, jobs: Iterable[Job]) -> set[TaskState]:
    """The results of these jobs that are neither kept nor held by a worker that stays."""
    workers = [worker for job in jobs for worker in scheduler.session.workers_of(job)]
    going = {*scheduler.fenced, *(worker.address for worker in workers)}
    held = (task for worker in workers for task in worker.has_what if task.key not in scheduler.keeper.files)
    return {task for task in held if all(holder.address in going for holder in task.who_has or ())}


def fence(scheduler: SessionScheduler, workers: Iterable[WorkerState]) -> None:
    """Only the scheduler is told. A worker that knew would start none of the tasks that it has."""
    for worker in workers:
        if worker.address not in scheduler.fenced and worker.status in (Status.running, Status.paused):
            scheduler.fenced[worker.address] = worker.status
            scheduler.handle_worker_status_change(Status.closing_gracefully, worker, STIMULUS)


def release(scheduler: SessionScheduler, workers: Iterable[WorkerState]) -> None:
    for worker in workers:
        if status := scheduler.fenced.pop(worker.address, None):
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
    task_time: float | None = None,
) -> str | None:
    """Ends the jobs once their workers are empty, or leaves them as they were and says why.

    With `force` they end regardless, and running tasks get `task_time`, or else a quarter of the time.
    """
    jobs = [job for job in jobs if job.active]
    before = {job.name: job.state for job in jobs}
    for job in jobs:
        scheduler.session.put(job, State.DRAINING)
    seconds = math.inf if seconds is None else seconds
    task_time = seconds * TASK_SHARE if task_time is None else task_time
    leaving = _Leaving(scheduler, jobs, seconds, task_time if force else None)
    obstacle: str | None = "the scheduler met an error; see its log"
    with scheduler.checking("moving results off nodes"):
        obstacle = await leaving.empty()
    if obstacle and not force:
        release(scheduler, leaving.workers)
        for job in [job for job in jobs if job.state is State.DRAINING]:
            has_booted = before[job.name] is State.REQUESTED and scheduler.session.nodes_of(job)
            scheduler.session.put(job, State.STARTING if has_booted else before[job.name])
        return obstacle
    if reason == "lifetime":
        with scheduler.checking("saying what is kept"):
            if news := scheduler.keeper.summary_with_losses(only_on(scheduler, jobs)):
                scheduler.warn(f"{detail} {news}")
    if obstacle:
        detail += f" Its results could not be kept: {obstacle}."
    await scheduler.end_jobs(jobs, reason, detail, cancel_in)
    return None


class _Leaving:
    def __init__(
        self, scheduler: SessionScheduler, jobs: Sequence[Job], seconds: float, task_time: float | None
    ) -> None:
        """After `task_time`, if that is given, running tasks are no longer waited for."""
        self.scheduler = scheduler
        self.jobs = jobs
        self.force = task_time is not None
        self.deadline = time.monotonic() + seconds
        self.task_deadline = math.inf if task_time is None else time.monotonic() + task_time

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for job in self.jobs for worker in self.scheduler.session.workers_of(job)]

    async def empty(self) -> str | None:
        """Returns what stands in the way, if anything does."""
        while True:
            if not self.force and any(worker.actors for worker in self.workers):
                return "it holds an actor, which cannot move"
            obstacle = self._work()
            if obstacle is None or time.monotonic() >= self.task_deadline:
                fence(self.scheduler, self.workers)
                await self._save()
                left = self._left()
                if not left and (self.force or not self._work()):
                    return None
                can_be_kept, _ = self.scheduler.keeper.sort(left)
                if left and not can_be_kept:
                    return f"no other worker can take {self.scheduler.keeper.unkept(left)}"
                obstacle = f"{count(len(left), 'result')} did not move in time"
            if time.monotonic() >= self.deadline:
                return obstacle
            await asyncio.sleep(0.1)

    def _work(self) -> str | None:
        """What the workers have yet to finish. They get no further task."""
        addresses = (worker.address for worker in self.workers)
        if not dask_internals.shuffle_participants(self.scheduler).isdisjoint(addresses):
            release(self.scheduler, self.workers)  # The shuffle's last tasks can run nowhere else.
            return IN_SHUFFLE
        fence(self.scheduler, self.workers)
        tasks = sum(len(worker.processing) for worker in self.workers)
        if self.scheduler.set_up.busy and not tasks:
            return "a client.run did not finish in time"
        return f"{count(tasks, 'task')} did not finish in time" if tasks else None

    def _left(self) -> set[TaskState]:
        return only_on(self.scheduler, self.jobs)

    async def _save(self) -> None:
        """Workers that stay take what they safely can, and the keeper takes the rest."""
        scheduler = self.scheduler
        if left := self._left():
            moving = scheduler.spawn_checking("moving results", Transfer(scheduler).move(left))
            await asyncio.wait([moving], timeout=self._seconds_left() * TRANSFER_SHARE)
            moving.cancel()
        if self._left():
            keeping = scheduler.spawn_checking(KEEPING, scheduler.keeper.keep(self._left))
            await asyncio.wait([keeping], timeout=self._seconds_left())
            if KEEPING in scheduler.failing:
                raise RuntimeError(scheduler.failing[KEEPING])

    def _seconds_left(self) -> float:
        return min(max(self.deadline - time.monotonic(), 1), 3600)
