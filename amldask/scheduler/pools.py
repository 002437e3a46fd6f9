"""The only writer of pools, and the only place where the scheduler buys a job."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from amldask.jobs import actions
from amldask.model.decide import Decision
from amldask.model.job import Job, Reason
from amldask.model.pool import Phase, Pool
from amldask.node.layout import Layout
from amldask.scheduler.gate import Gate
from amldask.scheduler.state import SessionState

log = logging.getLogger("amldask")


class Pools:
    """Each method takes a pool only for its name, and changes the pool as it is by then."""

    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.gate = Gate(state)

    def current(self, name: str) -> Pool:
        return self.state.pools.get(name.lower()) or Pool(name=name)

    # Commands' wishes

    def replace(self, pool: Pool) -> None:
        self.state.put_pool(self.current(pool.name).replaced_by(pool))

    @contextmanager
    def draining(self, name: str) -> Iterator[None]:
        """The pool buys nothing meanwhile. Unless something has moved it on, it is then as it was."""
        before = self.current(name)
        if not before.ended:
            self.state.put_pool(before.changed(phase=Phase.DRAINING))
        try:
            yield
        finally:
            if (pool := self.current(name)).phase is Phase.DRAINING:
                self.state.put_pool(pool.changed(phase=before.phase))

    # Buying

    def buy(self, pool: Pool, decision: Decision) -> list[Job]:
        """Names and records the jobs of a decision that was made with the gate's allowance."""
        if not (decision.submit and pool.wanted.spec):
            return []
        jobs = actions.new_jobs(pool, pool.job_spec, decision.submit, self.state.now())
        for job in jobs:
            self.state.put(job)
        return jobs

    def add_job(self, job: Job) -> None:
        """One that was bought elsewhere. It counts toward its pool's target for as long as it lasts."""
        self.state.put(job)
        if self.state.is_own(job.session, job.owner):
            self.state.put_pool(self.current(job.pool).grown(job.nodes))

    def withdraw_refused(self) -> str:
        """Ends the unsent jobs that the gate no longer lets through, the latest first. Returns why."""
        refusal = ""
        for job in reversed(self.state.unsent_jobs()):
            if why := self.gate.allowance(self.current(job.pool), but=job).refuses(job.nodes):
                self.withdraw(job, "idle", f"It was never submitted. {why}")
                refusal = f"Pool {job.pool}: {why}"
        return refusal

    def fall_back(self, pool: Pool, why: str) -> None:
        pool = self.current(pool.name)
        self.state.put_pool(pool.changed(fallen_back=pool.fallen_back or why, losses=0))

    def leave_fallback(self, pool: Pool) -> None:
        self.state.put_pool(self.current(pool.name).changed(fallen_back=""))

    # What jobs do

    def node_joined(self, job: Job, layout: Layout, offers: dict[str, float]) -> None:
        if pool := self.state.pool_of(job):
            self.state.put_pool(pool.changed(layout=layout, offers=offers))

    def job_joined(self, job: Job) -> None:
        if pool := self.state.pool_of(job):
            self.state.put_pool(pool.after_join(job))

    def task_finished(self, job: Job) -> None:
        if (pool := self.state.pool_of(job)) and pool.losses:
            self.state.put_pool(pool.changed(losses=0))

    def end_job(self, job: Job, reason: Reason, detail: str, cancel_in: float) -> None:
        self.withdraw(job, reason, detail, cancel_in)
        if pool := self.state.pool_of(job):
            self.state.put_pool(pool.after_end(job, self.state.staying(pool)))

    def withdraw(self, job: Job, reason: Reason, detail: str, cancel_in: float = 0) -> None:
        """Ends the job and leaves its pool's target alone."""
        self.state.end(job, reason, detail, cancel_in)
        log.info("Job %s of pool %s ends (%s): %s", job.name, job.pool, reason, detail)

    # Phases

    def sleep(self, pool: Pool, jobs: Collection[Job] = ()) -> None:
        """Of these jobs, its own come back as they were when it wakes."""
        own = [job for job in jobs if job.is_in(pool.name)]
        self.state.put_pool(self.current(pool.name).put_to_sleep(own))

    def wake(self, pools: Iterable[Pool]) -> list[Pool]:
        """Returns those of them that were asleep."""
        asleep = {pool.key: pool for pool in pools if pool.phase is Phase.ASLEEP}
        for pool in asleep.values():
            self.state.put_pool(self.current(pool.name).changed(phase=Phase.WAKING))
            self.state.active_at = self.state.now()
        return list(asleep.values())

    def finish_waking(self, pool: Pool) -> None:
        self.state.put_pool(self.current(pool.name).changed(phase=Phase.ACTIVE, slept={}))

    def end(self, pool: Pool, detail: str) -> None:
        self.state.put_pool(self.current(pool.name).finished(detail))
