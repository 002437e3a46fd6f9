"""Moves a pool to its fallback compute when its own gives no node, or keeps taking them back."""

from __future__ import annotations

from amldask.model import cost
from amldask.model.job import Job, State
from amldask.model.pool import LOSS_LIMIT, Fallback, Phase, Pool
from amldask.model.words import duration
from amldask.scheduler.server import SessionScheduler


class Fallbacks:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        #: Since when each job has been queued. Building its image is no fault of the compute's.
        self._queued: dict[str, float] = {}

    @property
    def notes(self) -> list[str]:
        return [pool.fallen_back for pool in self.state.pools.values() if pool.fallen_back and not pool.ended]

    def check(self) -> None:
        state, now = self.state, self.state.now()
        waiting = [job for job in state.active() if job.state is State.REQUESTED and job.status == "Queued"]
        self._queued = {job.name: self._queued.get(job.name, now) for job in waiting}
        for pool in list(state.pools.values()):
            if (fallback := pool.wanted.fallback) and pool.phase not in (Phase.ENDED, Phase.DRAINING):
                self._check(pool, fallback, now)

    def _check(self, pool: Pool, fallback: Fallback, now: float) -> None:
        state, jobs = self.state, self.state.jobs_of(pool)
        if cost.refusal(state.limits.budget, state.jobs.values(), fallback.compute, fallback.price, now):
            return
        own = [job for job in jobs if job.name in self._queued and job.replaceable and not job.compute]
        last = max(jobs, key=lambda job: job.ended or 0).reason if jobs else None
        if fallback.after and (
            late := [job for job in own if now - self._queued[job.name] >= fallback.after]
        ):
            self._switch(pool, fallback, late, f"gave no node within {duration(fallback.after)}")
        elif pool.losses >= LOSS_LIMIT and last == "eviction" and not pool.fallen_back:
            self._switch(pool, fallback, [], "keeps taking its nodes back")
        elif pool.fallen_back and last == "idle" and not any(job.active for job in jobs):
            self.scheduler.pools.leave_fallback(pool)  # The next nodes are asked of its own compute again.

    def _switch(self, pool: Pool, fallback: Fallback, late: list[Job], problem: str) -> None:
        """The pool's target stays, so the next decision buys each late job again, on the fallback."""
        compute, price, _ = fallback
        why = f"The compute {pool.name} {problem}."
        rate = f", at about {price.hourly:.2f} {price.currency} a node-hour" if price else ""
        news = f"{why} Pool {pool.name} takes its nodes from {compute}{rate}."
        for job in late:
            self.scheduler.pools.withdraw(job, "eviction", why)
        self.scheduler.pools.fall_back(pool, news)
        if not pool.fallen_back:
            self.scheduler.warn(news)
