"""The loop that makes every pool what its target says: it decides, acts, and follows the jobs in Azure.

Azure is asked only about jobs that have yet to start, have ended or are lost, and never on the event loop.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from amldask import backends
from amldask.errors import AmlDaskError, BackendError
from amldask.jobs import actions, causes
from amldask.model import cost
from amldask.model.decide import Decision, decide
from amldask.model.job import ABSENT, ENDING_STATUSES, FINAL_STATUSES, Job, State
from amldask.model.pool import Pool
from amldask.model.spec import load_spec
from amldask.model.words import count
from amldask.scheduler.autoscaler import Autoscaler
from amldask.scheduler.drain import drain
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.team import TeamCeiling
from amldask.settings.layers import read_ceilings

log = logging.getLogger("amldask")
#: Seconds after which a node that will not empty is given work again, and then left alone.
DRAIN_TIME, DRAIN_PAUSE = 600.0, 30.0
#: The longest pause before Azure is asked again after it has failed.
BACK_OFF = 30.0
#: Seconds of failing after which no job is expected of Azure: for a refused sign-in, and for other faults.
SIGN_IN_TIME, OUTAGE_TIME = 20.0, 120.0
#: A command's job that the backend still does not have after this long was never submitted.
SUBMIT_TIME = 600.0
#: A fixed pool's first job is left to the command that waits for it, until it is this late.
WATCH_AFTER = 20.0
#: Seconds for Azure ML to say what became of a job whose nodes have vanished.
RESTART_TIME = 60.0


class Reconciler:
    def __init__(self, scheduler: SessionScheduler, autoscaler: Autoscaler) -> None:
        self.scheduler, self.state, self.autoscaler = scheduler, scheduler.session, autoscaler
        #: Why each pool could buy no node, at the last step.
        self.obstacles: dict[str, str] = {}
        #: Jobs that it has yet to submit. Each keeps its name, so that no retry makes a second job.
        self.unsent: set[str] = set()
        #: Held while it submits.
        self.sending = asyncio.Lock()
        #: Azure's last error, while it keeps failing, and since when it has.
        self.error: AmlDaskError | None = None
        self._failing_since = 0.0
        self._compute_errors: set[str] = set()
        self._ceilings: dict[str | None, int | None] = {}
        self._team = TeamCeiling(self.state.record)

    @cached_property
    def backend(self) -> backends.Backend:
        return backends.open_backend(self.state.record.workspace, self.state.record.credential)

    @property
    def cut_off(self) -> bool:
        """Whether Azure has failed for so long that no more jobs are to be expected of it."""
        return self.signed_out or (self.error is not None and time.time() - self._failing_since > OUTAGE_TIME)

    @property
    def signed_out(self) -> bool:
        refused = isinstance(self.error, BackendError) and self.error.status in (401, 403)
        return refused and time.time() - self._failing_since > SIGN_IN_TIME

    def step(self) -> None:
        state, loads = self.state, self.autoscaler.measure()
        for pool in list(state.pools.values()):
            refusal = cost.refusal(
                state.limits.budget, state.jobs.values(), pool.name, pool.price, time.time()
            )
            deciding = partial(decide, pool, state.jobs_of(pool), time.time(), load=loads.get(pool.key))
            decision = deciding(refusal=refusal)
            if decision.submit:
                if not self._team.is_fresh(self.backend):
                    continue
                decision = deciding(room=self._room(pool))
            self._tell(pool, decision)
            self._act(pool, decision)

    def _room(self, pool: Pool) -> int | None:
        """The ceiling is read afresh. While its file is broken, the last one stands."""
        with suppress(AmlDaskError):
            path = Path(pool.config_file) if pool.config_file else None
            self._ceilings[pool.config_file] = read_ceilings(path).nodes
        both = (self._ceilings.get(pool.config_file), self._team.nodes)
        ceiling = min((each for each in both if each is not None), default=None)
        own = (job for job in self.state.active() if self.state.is_own(job.session, job.owner))
        return None if ceiling is None else ceiling - sum(job.nodes for job in own)

    def _tell(self, pool: Pool, decision: Decision) -> None:
        before = self.obstacles.pop(pool.key, None)
        if decision.obstacle and not pool.ended:
            self.obstacles[pool.key] = decision.obstacle
            if decision.obstacle != before and (pool.given_up or decision.reason):
                self.scheduler.warn(f"Pool {pool.name}: {decision.obstacle}")
        if decision.reason and (decision.submit or decision.reason != pool.decision):
            pool.decision = decision.reason
            log.info("Pool %s: %s", pool.name, decision.reason)
            self.scheduler.log_event("amldask", {"pool": pool.name, "decision": decision.reason})
        elif not (decision.reason or pool.adaptive):  # A fixed pool's jobs show the rest.
            pool.decision = ""
        if (lost := sum(nodes for nodes, lineage in decision.submit if lineage)) and not (
            pool.adaptive or pool.waking
        ):
            self.scheduler.warn(f"Pool {pool.name}: replacing {count(lost, 'lost node')}.")

    def _act(self, pool: Pool, decision: Decision) -> None:
        jobs = self.state.jobs
        if decision.submit and pool.spec:
            for job in actions.new_jobs(pool, load_spec(pool.spec), decision):
                self.state.put(job)
                self.unsent.add(job.name)
        if decision.cancel:
            self.scheduler.end_jobs([jobs[name] for name in decision.cancel], "idle", decision.reason, 0)
        for name in decision.drain:
            self.scheduler.spawn(self._shrink(jobs[name], decision.reason))

    async def _shrink(self, job: Job, why: str) -> None:
        if obstacle := await drain(self.scheduler, [job], "idle", why, DRAIN_TIME, cancel_in=0):
            self.autoscaler.undrainable[job.name] = time.time() + DRAIN_PAUSE
            log.info("Pool %s: keeping %s: %s.", job.pool, job.name, obstacle)

    async def follow(self) -> None:
        """Submits what `step` has bought, and reads the jobs that only Azure knows about."""
        known: set[tuple[str, State]] = set()
        next_look = 0.0
        while True:
            await asyncio.sleep(0.1)
            due = [job for job in self.state.jobs.values() if self._is_due(job)]
            fresh = {(job.name, job.state) for job in due} - known
            self.error = self.error if due else None
            if not due or (time.time() < next_look and (self.error or not fresh)):
                continue
            known = {(job.name, job.state) for job in due}
            try:
                await self._submit([job for job in due if job.name in self.unsent])
                await self._look([job for job in due if job.name not in self.unsent])
                age = time.time() - max(job.ended or self._lost_at(job) or job.submitted for job in due)
                self.error, next_look = (
                    None,
                    time.time() + self.backend.poll_interval * min(0.5 + age / 30, 10),
                )
            except Exception as error:
                if self.error is None:
                    self._failing_since = time.time()
                    if any(job.active for job in due):
                        self.scheduler.warn(f"The scheduler will keep trying: {error}")
                self.error = error if isinstance(error, AmlDaskError) else AmlDaskError(repr(error))
                next_look = time.time() + min(max(time.time() - self._failing_since, 2), BACK_OFF)

    def _is_due(self, job: Job) -> bool:
        if job.state is State.ENDING:
            return time.time() >= self.state.cancel_at.get(job.name, 0)
        if job.state is State.REQUESTED and (pool := self.state.pool_of(job)):
            mine = job.name in self.unsent or pool.adaptive or pool.waking or pool.fallback or job.replaces
            return bool(mine) or time.time() - job.submitted > WATCH_AFTER
        return job.state is State.LOST

    def _lost_at(self, job: Job) -> float | None:
        return max((max(node.changed, node.heard) for node in self.state.nodes_of(job)), default=None)

    async def _submit(self, due: list[Job]) -> None:
        self.unsent &= {job.name for job in due if job.state is State.REQUESTED}
        failure = None
        for pool in list(self.state.pools.values()):
            jobs = [job for job in due if job.name in self.unsent and job.is_in(pool.name)]
            if not jobs or not pool.spec:
                continue
            async with self.sending:
                await self.state.save()  # Recorded first, so that `down` finds them whatever happens next.
                spec = load_spec(pool.spec)
                errors = await asyncio.to_thread(actions.submit, self.backend, spec, jobs, self.state.key)
            for job in jobs:
                error = errors.get(job.name)
                if isinstance(error, BackendError) and (not error.refused or error.status in (401, 403, 429)):
                    failure = error  # It is no fault of the job's.
                    continue
                self.unsent.discard(job.name)
                if error:
                    self.scheduler.end_jobs([job], "failure", str(error))
                elif not job.live:  # A `down` has given it up as never submitted.
                    await asyncio.to_thread(actions.cancel, self.backend, [job])
        if failure:
            raise failure

    async def _look(self, due: list[Job]) -> None:
        errors = await asyncio.to_thread(actions.read, self.backend, due)
        read = [job for job in due if job.name not in errors]
        explained = await asyncio.to_thread(causes.explain, self.backend, read)
        long_ago = time.time() - SUBMIT_TIME
        for job in read:
            if job.name in explained and job.active:
                self.scheduler.end_jobs([job], *explained[job.name])
                if job.reason == "user":
                    self.scheduler.warn(f"Job {job.name} of pool {job.pool} is not replaced. {job.detail}")
            elif job.state is State.LOST:
                self._follow_lost(job)
            elif job.status == ABSENT and job.state is State.REQUESTED and job.submitted < long_ago:
                self.scheduler.end_jobs([job], "failure", "It was never submitted.")
            if job.state is State.ENDING and job.status in (*FINAL_STATUSES, ABSENT):
                self.state.put(job, State.FINAL)
        await self._tell_compute_errors(
            {job.compute or job.pool for job in read if job.active and job.status == "Queued"}
        )
        overdue = [job for job in read if job.state is State.ENDING and job.status not in ENDING_STATUSES]
        refusals = await asyncio.to_thread(actions.cancel, self.backend, list(filter(self._is_due, overdue)))
        for error in (*errors.values(), *refusals.values()):
            if isinstance(error, BackendError) and error.status != 400:  # That is a job already finishing.
                raise error

    async def _tell_compute_errors(self, pools: set[str]) -> None:
        """A quota, say, that keeps a job queued shows only on its compute."""
        told, self._compute_errors = self._compute_errors, set()
        for pool in pools:
            with suppress(BackendError):
                errors = await asyncio.to_thread(self.backend.compute_errors, pool)
                self._compute_errors |= {f"The compute {pool} reports: {error}" for error in errors}
        for message in sorted(self._compute_errors - told):
            self.scheduler.warn(message)

    def _follow_lost(self, job: Job) -> None:
        if job.status in ("NotStarted", "Starting", "Provisioning", "Preparing", "Queued"):
            log.info("Job %s was pre-empted, and is %s again.", job.name, job.status)
            self.state.nodes.pop(job.name, None)
            self.state.put(job, State.REQUESTED)
        elif time.time() - (self._lost_at(job) or 0) > RESTART_TIME:
            self.scheduler.end_jobs([job], "eviction" if job.joined else "failure", "Its nodes vanished.", 5)
