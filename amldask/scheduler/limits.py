"""Ends what would otherwise bill for nothing. No limit needs Azure, or another limit's check to work."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from distributed.core import Status
from distributed.scheduler import WorkerState

from amldask.model import cost
from amldask.model.decide import LIFETIME_OVER
from amldask.model.job import Job, Reason
from amldask.model.words import duration
from amldask.scheduler.demand import any_task
from amldask.scheduler.drain import drain, fence, release, room, stranded
from amldask.scheduler.keeper import seconds_to_copy
from amldask.scheduler.nodes import START_TIME
from amldask.scheduler.server import SessionScheduler

#: Clients are warned this long before a limit, or a fifth of the limit if that is less.
NOTICE = 300.0
#: Workers start to hand over this long before their deadline, or a tenth of the lifetime if that is less.
HANDOVER = 60.0
#: A hand-over may run this far past the deadline; the nodes wait no longer.
OVERTIME = 20.0
#: While results are held, no task starts in the budget's last seconds, or its last tenth if that is less.
LAST_CALL = 10.0


class LimitChecks:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        #: Seconds until each of the session's limits, if nothing changes.
        self.countdown: dict[str, float] = {}
        self.change = f"`amldask scheduler-up --session {self.state.record.session}"
        self._checked = time.time()
        self._keeping: asyncio.Future[None] | None = None
        #: Workers that take no task, because the budget is almost spent.
        self._fenced: set[WorkerState] = set()
        self._idle_warning: float | None = None
        self._warned: set[object] = set()
        self._expiring: set[float] = set()

    def idle(self) -> None:
        now, limits = time.time(), self.state.limits
        self._note_activity(now)
        held = any(worker.has_what for worker in self.scheduler.workers.values())
        set_up = self.scheduler.set_up.busy or self.scheduler.set_up.overflow
        name, limit = ("held", limits.held_timeout) if held or set_up else ("idle", limits.idle_timeout)
        for each in ("held", "idle", "sleep"):
            self.countdown.pop(each, None)
        if not any(job.started for job in self.state.active()):
            return
        if limits.sleep_after and (seconds := self.state.active_at + limits.sleep_after - now) > 0:
            self.countdown["sleep"] = seconds
        if limit is None:
            return
        since, notice = self.state.active_at, min(NOTICE, limit / 5)
        if now < since + limit - notice:
            self._idle_warning = None
        elif self._idle_warning is None or self._idle_warning < since:
            self._idle_warning = now
            lost = self.scheduler.keeper.unkept(stranded(self.scheduler, self.state.active()), in_future=True)
            keeping = " Their results move to the scheduler's disk" + (f", except {lost}." if lost else ".")
            self.scheduler.warn(
                f"No task has run for {duration(now - since)}. In {duration(notice)} the pools end, "
                f"unless one runs.{keeping * held} {self.change} --{name}-timeout` changes this limit."
            )
        self.countdown[name] = max(since + limit - now, (self._idle_warning or 0) + notice - now, 0)
        if not self.countdown[name]:
            in_time = now < since + limit + notice + 10 * self._keeping_time()
            if in_time and self._keep(self.state.active(), lambda: self.state.active_at == since):
                return
            holding = ", while results were held" if held else ""
            self.end_pools("idle", f"No task ran for {duration(limit)}{holding} (--{name}-timeout).")

    def _keep(self, jobs: list[Job], go_on: Callable[[], bool] = lambda: True) -> bool:
        """Has the keeper copy what only these jobs hold. Returns whether there is still some to copy."""
        scheduler = self.scheduler
        if self._keeping and not self._keeping.done():
            return True
        if not scheduler.keeper.sort(stranded(scheduler, jobs))[0]:
            return False
        self._keeping = scheduler.spawn(scheduler.keeper.keep(lambda: stranded(scheduler, jobs), go_on))
        return True

    async def keep_all(self, go_on: Callable[[], bool]) -> None:
        """Copies what only the nodes hold, for as long as a limit can wait."""
        copying = self.scheduler.keeper.keep(lambda: stranded(self.scheduler, self.state.active()), go_on)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(copying, 10 * self._keeping_time())

    def _keeping_time(self) -> float:
        """How long before a limit the copying starts. It stops no task, so an early start costs little."""
        workers = self.scheduler.workers.values()
        held = sum(worker.nbytes for worker in workers), sum(len(worker.has_what) for worker in workers)
        return 2 * HANDOVER + seconds_to_copy(*held)

    def _note_activity(self, now: float) -> None:
        state, scheduler = self.state, self.scheduler
        for address, worker in scheduler.workers.items() if any_task(scheduler, "processing") else ():
            if worker.processing and (worker.status != Status.paused or worker.executing):
                state.active_at = now
                if node := state.node_of.get(address):
                    node.last_busy = now
        billing = [job for job in state.active() if job.started]
        if not billing:  # The timer only pauses, so that replacing the nodes of an idle pool ends too.
            state.active_at = min(state.active_at + now - self._checked, now)
        new = (job for job in billing if not (job.joined or state.is_replacement(job)))
        starting = (now - (job.started or 0) < START_TIME for job in new)
        waiting = not scheduler.workers and (scheduler.queued or scheduler.unrunnable)
        if any(starting) or waiting or scheduler.scattering:
            state.active_at = now
        self._checked = now

    def budget(self) -> None:
        budget, jobs, now = self.state.limits.budget, self.state.jobs.values(), time.time()
        self.countdown.pop("budget", None)
        last_call = False
        if budget and (left := cost.budget_left(budget, jobs, now)) <= 0:
            self.end_pools("budget", f"The session's budget of {budget} is spent.")
        elif budget and (seconds := cost.seconds_to_budget(budget, jobs, now)) is not None:
            self.countdown["budget"] = seconds
            if seconds <= self._keeping_time():
                self._keep(self.state.active())
            last_call = (
                seconds <= LAST_CALL and left <= budget.amount / 10 and any_task(self.scheduler, "memory")
            )
            if seconds <= NOTICE and left <= budget.amount / 5:
                spent = f"In {duration(seconds)} the budget of {budget} is spent and the pools end."
                self._warn_once(budget, f"{spent} {self.change} --budget` raises it.")
        if last_call:  # A result that came at the last moment would be lost, and its inputs already released.
            self._fenced |= self.scheduler.running
            fence(self.scheduler, self._fenced)
        else:
            release(self.scheduler, self._fenced)
            self._fenced.clear()

    def end_pools(self, reason: Reason, detail: str) -> None:
        for pool in [pool for pool in self.state.pools.values() if not pool.ended]:
            if reason == "idle" and pool.adaptive:
                pool.sleep()
            else:
                pool.end(detail)
            self.state.put_pool(pool)
        if jobs := self.state.active():
            news = self.scheduler.keeper.parting(stranded(self.scheduler, jobs))
            self._fenced.clear()
            self.scheduler.end_jobs(jobs, reason, detail)
            self.scheduler.warn(f"The pools have ended. {detail} {news}".strip())

    def lifetime(self) -> None:
        now, groups = time.time(), dict[float, list[Job]]()
        for job in self.state.active():
            if job.deadline and now >= job.deadline and not self.state.workers_of(job):
                self.scheduler.end_jobs([job], "lifetime", LIFETIME_OVER)
            elif job.deadline and job.deadline not in self._expiring:
                groups.setdefault(job.deadline, []).append(job)
        for deadline, jobs in groups.items():
            first = min(job.submitted for job in self.state.jobs.values() if job.deadline == deadline)
            if deadline - now <= (early := self._keeping_time()):
                later = [
                    job for job in self.state.active() if not job.deadline or job.deadline > deadline + early
                ]
                free = sum(room(worker) for job in later for worker in self.state.workers_of(job))
                if sum(worker.nbytes for job in jobs for worker in self.state.workers_of(job)) > free:
                    self._keep(jobs)
            if deadline - now <= min(HANDOVER, (deadline - first) / 10):
                self._expiring.add(deadline)
                seconds = deadline - now + OVERTIME
                self.scheduler.spawn(
                    drain(
                        self.scheduler,
                        jobs,
                        "lifetime",
                        LIFETIME_OVER,
                        seconds,
                        force=True,
                        keep_until=deadline,
                    )
                )
            if deadline - now <= min(NOTICE, (deadline - first) / 5):
                pool = jobs[0].pool
                self._warn_once(deadline, f"In {duration(deadline - now)} pool {pool} reaches its lifetime.")
        for each in [pool for pool in self.state.pools.values() if not pool.ended]:
            if each.deadline and (each.deadline in self._expiring or now >= each.deadline):
                each.end(LIFETIME_OVER)
                self.state.put_pool(each)

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self.scheduler.warn(message)
