"""Ends what would otherwise bill for nothing.

Limits fail closed. None needs Azure or another limit's check, and keeping results is best effort: it can put
an end off for a bounded time, and never prevent one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from distributed.core import Status
from distributed.scheduler import WorkerState

from amldask.model import cost
from amldask.model.decide import LIFETIME_OVER
from amldask.model.job import Job, Reason
from amldask.model.pool import Phase, Pool
from amldask.model.words import duration
from amldask.scheduler.demand import any_task
from amldask.scheduler.drain import KEEPING, TASK_SHARE, drain, fence, only_on, release
from amldask.scheduler.keeper import seconds_to_copy
from amldask.scheduler.nodes import START_TIME
from amldask.scheduler.server import SessionScheduler

#: Clients are warned this long before a limit, or a fifth of the limit if that is less.
NOTICE = 300.0
#: Workers start to hand over this long before their deadline, or a tenth of the lifetime if that is less.
HANDOVER = 60.0
#: A hand-over may run this far past the deadline; the nodes wait little longer.
OVERTIME = 20.0
#: While results are held, no task starts in the budget's last seconds, or its last tenth if that is less.
LAST_CALL = 10.0
#: An idle limit waits for the keeper for at most this many times what the copy should take.
KEEPING_MARGIN = 10


class LimitChecks:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        #: Seconds until each of the session's limits, if nothing changes.
        self.countdown: dict[str, float] = {}
        self.change = f"`amldask scheduler-up --session {self.state.record.session}"
        self._checked = self.state.now()
        self._keeping: asyncio.Future[None] | None = None
        #: Workers that take no task, because the budget is almost spent.
        self._fenced: set[WorkerState] = set()
        self._idle_warning: float | None = None
        self._warned: set[object] = set()
        self._expiring: set[float] = set()

    # The idle and held timeouts

    def idle(self) -> None:
        now, limits = self.state.now(), self.state.limits
        is_holding = False
        with self.scheduler.checking("looking for work"):
            self._note_activity(now)
            is_holding = any_task(self.scheduler, "memory") and self._workers_hold_results()
        self._checked = now
        for name in ("held", "idle", "sleep"):
            self.countdown.pop(name, None)
        if not any(job.started for job in self.state.active()):
            return
        since = self.state.active_at
        if limits.sleep_after and since + limits.sleep_after > now:
            self.countdown["sleep"] = since + limits.sleep_after - now
        set_up = self.scheduler.set_up
        name = "held" if is_holding or set_up.busy or set_up.overflow else "idle"
        limit = limits.held_timeout if name == "held" else limits.idle_timeout
        if limit is None:
            return
        notice = min(NOTICE, limit / 5)
        if now < since + limit - notice:
            self._idle_warning = None
        elif self._idle_warning is None or self._idle_warning < since:
            self._idle_warning = now
            self._warn_of_idleness(name, now - since, notice, is_holding)
        self.countdown[name] = max(since + limit - now, (self._idle_warning or 0) + notice - now, 0)
        if self.countdown[name]:
            return
        may_wait = now < since + limit + notice + KEEPING_MARGIN * self._keeping_time()
        if may_wait and self._keep(self.state.active(), lambda: self.state.active_at == since):
            return
        holding = ", while results were held" if is_holding else ""
        self.end_pools("idle", f"No task ran for {duration(limit)}{holding} (--{name}-timeout).")

    def _workers_hold_results(self) -> bool:
        return any(worker.has_what for worker in self.scheduler.workers.values())

    def _warn_of_idleness(self, name: str, seconds: float, notice: float, is_holding: bool) -> None:
        keeping = ""
        with self.scheduler.checking("saying what is kept"):
            if is_holding:
                lost = self.scheduler.keeper.unkept(only_on(self.scheduler, self.state.active()), True)
                keeping = " Their results move to the scheduler's disk" + (
                    f", except {lost}." if lost else "."
                )
        self.scheduler.warn(
            f"No task has run for {duration(seconds)}. In {duration(notice)} the pools end, "
            f"unless one runs.{keeping} {self.change} --{name}-timeout` changes this limit."
        )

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
        is_starting = any(now - (job.started or 0) < START_TIME for job in new)
        is_awaited = not scheduler.workers and (scheduler.queued or scheduler.unrunnable)
        if is_starting or is_awaited or scheduler.scattering:
            state.active_at = now

    # The budget

    def budget(self) -> None:
        budget, jobs, now = self.state.limits.budget, self.state.jobs.values(), self.state.now()
        self.countdown.pop("budget", None)
        is_last_call = False
        if budget and (left := cost.budget_left(budget, jobs, now)) <= 0:
            self.end_pools("budget", f"The session's budget of {budget} is spent.")
        elif budget and (seconds := cost.seconds_to_budget(budget, jobs, now)) is not None:
            self.countdown["budget"] = seconds
            if seconds <= self._keeping_time():
                self._keep(self.state.active())
            is_near = seconds <= LAST_CALL and left <= budget.amount / 10
            is_last_call = is_near and any_task(self.scheduler, "memory")
            if seconds <= NOTICE and left <= budget.amount / 5:
                spent = f"In {duration(seconds)} the budget of {budget} is spent and the pools end."
                self._warn_once(budget, f"{spent} {self.change} --budget` raises it.")
        if is_last_call:  # A result that came at the last moment would be lost, and its inputs released.
            self._fenced |= self.scheduler.running
            fence(self.scheduler, self._fenced)
        else:
            release(self.scheduler, self._fenced)
            self._fenced.clear()

    # Lifetimes

    def lifetime(self) -> None:
        now = self.state.now()
        by_deadline: dict[float, list[Job]] = {}
        for job in self.state.active():
            if job.deadline and now >= job.deadline and not self.state.workers_of(job):
                self.scheduler.end_jobs([job], "lifetime", LIFETIME_OVER)
            elif job.deadline and job.deadline not in self._expiring:
                by_deadline.setdefault(job.deadline, []).append(job)
        for deadline, jobs in by_deadline.items():
            self._approach(deadline, jobs)
        for pool in [pool for pool in self.state.pools.values() if not pool.ended]:
            if pool.deadline and (pool.deadline in self._expiring or now >= pool.deadline):
                self.scheduler.pools.end(pool, LIFETIME_OVER)

    def _approach(self, deadline: float, jobs: list[Job]) -> None:
        """Results are kept early, since other workers may turn out unable to take them."""
        left = deadline - self.state.now()
        whole = deadline - min(job.submitted for job in self.state.jobs.values() if job.deadline == deadline)
        if left <= self._keeping_time():
            self._keep(jobs)
        if left <= min(HANDOVER, whole / 10):
            self._expiring.add(deadline)
            seconds = max(left, 0) + OVERTIME
            ending = drain(
                self.scheduler,
                jobs,
                "lifetime",
                LIFETIME_OVER,
                seconds,
                force=True,
                task_time=left * TASK_SHARE,
            )
            self.scheduler.spawn(ending)
        if left <= min(NOTICE, whole / 5):
            self._warn_once(deadline, f"In {duration(left)} pool {jobs[0].pool} reaches its lifetime.")

    # Ending

    def end_pools(self, reason: Reason, detail: str) -> None:
        resting = self._may_rest() if reason == "idle" else []
        for pool in [pool for pool in self.state.pools.values() if not pool.ended]:
            if pool.key in resting:
                self.scheduler.pools.sleep(pool)
            else:
                self.scheduler.pools.end(pool, detail)
        if jobs := self.state.active():
            news = ""
            with self.scheduler.checking("saying what is kept"):
                news = self.scheduler.keeper.summary_with_losses(only_on(self.scheduler, jobs))
            self._fenced.clear()
            self.scheduler.end_jobs(jobs, reason, detail)
            self.scheduler.warn(f"The pools have ended. {detail} {news}".strip())

    def _may_rest(self) -> list[str]:
        """The pools that an idle limit leaves asleep: those that are, and adaptive ones.

        Work that waited beside an adaptive pool's own workers all this time cannot run there. That pool ends,
        or the same work would buy it again.
        """
        pools = self.state.pools_with_target()
        resting = [pool.key for pool in pools if pool.phase is Phase.ASLEEP and not self._has_workers(pool)]
        adaptive = [pool for pool in pools if pool.wanted.adaptive]
        with self.scheduler.checking("looking for work"):
            needed = {pool.key for pool in self.scheduler.needed_pools()} if adaptive else set()
            resting += [pool.key for pool in adaptive if not (pool.key in needed and self._has_workers(pool))]
        return resting

    def _has_workers(self, pool: Pool) -> bool:
        return any(self.state.workers_of(job) for job in self.state.jobs_of(pool))

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self.scheduler.warn(message)

    # Keeping

    def _keep(self, jobs: list[Job], go_on: Callable[[], bool] = lambda: True) -> bool:
        """Has the keeper copy what only these jobs hold. Returns whether that is worth waiting for."""
        scheduler = self.scheduler
        if self._keeping and not self._keeping.done():
            return KEEPING not in scheduler.failing
        with scheduler.checking("choosing what to keep"):
            can_be_kept, _ = scheduler.keeper.sort(only_on(scheduler, jobs))
            if can_be_kept:
                copying = scheduler.keeper.keep(lambda: only_on(scheduler, jobs), go_on)
                self._keeping = scheduler.spawn_checking(KEEPING, copying)
                return KEEPING not in scheduler.failing
        return False

    async def keep_all(self, go_on: Callable[[], bool]) -> None:
        """Copies what only the nodes hold, for as long as a limit can wait."""
        copying = self.scheduler.keeper.keep(lambda: only_on(self.scheduler, self.state.active()), go_on)
        with self.scheduler.checking(KEEPING), suppress(asyncio.TimeoutError):
            await asyncio.wait_for(copying, KEEPING_MARGIN * self._keeping_time())

    def _keeping_time(self) -> float:
        """How long before a limit the copying starts. It stops no task, so an early start costs little."""
        copying = 0.0
        with self.scheduler.checking("measuring what is held"):
            if any_task(self.scheduler, "memory"):
                workers = self.scheduler.workers.values()
                nbytes = sum(worker.nbytes for worker in workers)
                copying = seconds_to_copy(nbytes, sum(len(worker.has_what) for worker in workers))
        return 2 * HANDOVER + copying
