"""The loop that makes every pool what its target says: it decides, acts, and follows the jobs in Azure.

Azure is asked only about jobs that have yet to start, have ended or are lost, and never on the event loop.
"""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from functools import cached_property

from amldask.errors import AmlDaskError, BackendError
from amldask.jobs import actions
from amldask.jobs.poller import Poller
from amldask.model.decide import Allowance, Decision, decide
from amldask.model.job import ABSENT, ENDING_STATUSES, FINAL_STATUSES, Job, Reason, State
from amldask.model.policy import PoolView
from amldask.model.pool import Phase, Pool
from amldask.model.words import count
from amldask.scheduler.autoscaler import Autoscaler
from amldask.scheduler.drain import drain
from amldask.scheduler.server import SessionScheduler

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
SENDING_TIME = 3.0


class Reconciler:
    def __init__(self, scheduler: SessionScheduler, autoscaler: Autoscaler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.pools = scheduler.pools
        self.autoscaler = autoscaler
        #: At the last step, for each pool: why it could buy no node, and the reason for its decision.
        self.obstacles: dict[str, str] = {}
        self.decisions: dict[str, str] = {}
        #: Azure's last error, while it keeps failing, and since when it has.
        self.error: AmlDaskError | None = None
        self._failing_since = 0.0
        self._sending = asyncio.Lock()
        #: The jobs of the last look at Azure, each in the state that it had.
        self._looked_at: set[tuple[str, State]] = set()
        self._retry_at = 0.0

    @cached_property
    def poller(self) -> Poller:
        return Poller(self.state.backend, self.state.now)

    @property
    def cut_off(self) -> bool:
        """Whether Azure has failed for so long that no more jobs are to be expected of it."""
        return self.signed_out or (self.error is not None and self._failing_for > OUTAGE_TIME)

    @property
    def signed_out(self) -> bool:
        is_refused = isinstance(self.error, BackendError) and self.error.status in (401, 403)
        return is_refused and self._failing_for > SIGN_IN_TIME

    @property
    def _failing_for(self) -> float:
        return self.state.now() - self._failing_since

    def forget(self, pool: Pool) -> None:
        """What was decided before a command's wish no longer holds."""
        self.obstacles.pop(pool.key, None)
        self.decisions.pop(pool.key, None)

    def step(self) -> None:
        loads = self.autoscaler.measure()
        for pool in list(self.state.pools.values()):
            if decision := self._decide(pool, loads.get(pool.key)):
                self._tell(pool, decision)
                self._act(pool, decision)

    def _decide(self, pool: Pool, load: PoolView | None) -> Decision | None:
        """The ceilings are read only for a pool that would buy. None while Azure is being asked."""
        gate, jobs, now = self.pools.gate, self.state.jobs_of(pool), self.state.now()
        decision = decide(pool, jobs, now, Allowance(gate.allowance(pool).refusal), load)
        if not decision.submit:
            return decision
        if gate.ask_azure():
            return None
        gate.read_file(pool)
        return decide(pool, jobs, now, gate.allowance(pool), load)

    def _tell(self, pool: Pool, decision: Decision) -> None:
        before = self.obstacles.pop(pool.key, None)
        if decision.obstacle and not pool.ended:
            self.obstacles[pool.key] = decision.obstacle
            if decision.obstacle != before and (pool.given_up or decision.reason):
                self.scheduler.warn(f"Pool {pool.name}: {decision.obstacle}")
        if decision.reason and (decision.submit or decision.reason != self.decisions.get(pool.key)):
            self.decisions[pool.key] = decision.reason
            log.info("Pool %s: %s", pool.name, decision.reason)
            self.scheduler.log_event("amldask", {"pool": pool.name, "decision": decision.reason})
        elif not (decision.reason or pool.wanted.adaptive):  # A fixed pool's jobs show the rest.
            self.decisions.pop(pool.key, None)
        lost = sum(nodes for nodes, lineage in decision.submit if lineage)
        if lost and not (pool.wanted.adaptive or pool.phase is Phase.WAKING):
            self.scheduler.warn(f"Pool {pool.name}: replacing {count(lost, 'lost node')}.")

    def _act(self, pool: Pool, decision: Decision) -> None:
        jobs = self.state.jobs
        self.state.unsent |= {job.name for job in self.pools.buy(pool, decision)}
        if decision.cancel:
            self.scheduler.end_jobs([jobs[name] for name in decision.cancel], "idle", decision.reason, 0)
        for name in decision.drain:
            self.scheduler.spawn(self._shrink(jobs[name], decision.reason))

    async def _shrink(self, job: Job, why: str) -> None:
        if obstacle := await drain(self.scheduler, [job], "idle", why, DRAIN_TIME, cancel_in=0):
            self.autoscaler.undrainable[job.name] = self.state.now() + DRAIN_PAUSE
            log.info("Pool %s: keeping %s: %s.", job.pool, job.name, obstacle)

    async def follow(self) -> None:
        """Submits what `step` has bought, and reads the jobs that only Azure knows about."""
        due = [job for job in self.state.jobs.values() if self._is_due(job)]
        if not due:
            self.error = None
            return
        states = {(job.name, job.state) for job in due}
        if self.error and self.state.now() < self._retry_at:
            return
        if not self.error and states <= self._looked_at and not self.poller.is_due:
            return
        self._looked_at = states
        try:
            await self._submit()
            await self._look([job for job in due if job.name not in self.state.unsent])
            self.error = None
        except Exception as error:
            self._back_off(error, is_urgent=any(job.active for job in due))

    def _back_off(self, error: Exception, is_urgent: bool) -> None:
        if self.error is None:
            self._failing_since = self.state.now()
            if is_urgent:
                self.scheduler.warn(f"The scheduler will keep trying: {error}")
        self.error = error if isinstance(error, AmlDaskError) else AmlDaskError(repr(error))
        self._retry_at = self.state.now() + min(max(self._failing_for, 2), BACK_OFF)

    async def finish_sending(self) -> None:
        """Waits a moment for a submit that is under way, so that the cancels which follow find its job."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._sending.acquire(), SENDING_TIME)
            self._sending.release()

    def _is_due(self, job: Job) -> bool:
        if job.state is State.ENDING:
            return self.state.now() >= self.state.cancel_at.get(job.name, 0)
        if job.state is State.REQUESTED and (pool := self.state.pool_of(job)):
            has_no_command = pool.wanted.adaptive or pool.phase is Phase.WAKING or job.replaces
            is_late = self.state.now() - job.submitted > WATCH_AFTER
            return bool(job.name in self.state.unsent or has_no_command or pool.wanted.fallback or is_late)
        return job.state is State.LOST

    def _lost_at(self, job: Job) -> float | None:
        return max((max(node.changed, node.heard) for node in self.state.nodes_of(job)), default=None)

    async def _submit(self) -> None:
        state = self.state
        if not state.unsent_jobs():
            return
        if asking := self.pools.gate.ask_azure(retry=True):  # The decision may be long past.
            await asyncio.wrap_future(asking)
        self.pools.withdraw_refused()
        failure = None
        for pool in list(state.pools.values()):
            jobs = [job for job in state.unsent_jobs() if job.is_in(pool.name)]
            if not jobs or not pool.wanted.spec:
                continue
            async with self._sending:
                await state.save()  # Recorded first, so that `down` finds them whatever happens next.
                errors = await asyncio.to_thread(
                    actions.submit, state.backend, pool.job_spec, jobs, state.key
                )
            for job in jobs:
                error = errors.get(job.name)
                if isinstance(error, BackendError) and (not error.refused or error.status in (401, 403, 429)):
                    failure = error  # It is no fault of the job's.
                    continue
                state.unsent.discard(job.name)
                if error:
                    self.scheduler.end_jobs([job], "failure", str(error))
                elif not job.live:  # A `down` has given it up as never submitted.
                    await asyncio.to_thread(actions.cancel, state.backend, [job])
        if failure:
            raise failure

    async def _look(self, due: list[Job]) -> None:
        if not due:
            return
        told = self.poller.warnings
        since = max(job.ended or self._lost_at(job) or job.submitted for job in due)
        errors, ends = await asyncio.to_thread(self.poller.poll, due, since)
        read = [job for job in due if job.name not in errors]
        for job in read:
            self._follow_job(job, ends.get(job.name))
        for warning in [warning for warning in self.poller.warnings if warning not in told]:
            self.scheduler.warn(warning)
        ending = [job for job in read if job.state is State.ENDING and job.status not in ENDING_STATUSES]
        overdue = list(filter(self._is_due, ending))
        refusals = await asyncio.to_thread(actions.cancel, self.state.backend, overdue)
        for error in (*errors.values(), *refusals.values()):
            if isinstance(error, BackendError) and error.status != 400:  # That is a job already finishing.
                raise error

    def _follow_job(self, job: Job, end: tuple[Reason, str] | None) -> None:
        is_overdue = job.submitted < self.state.now() - SUBMIT_TIME
        if end and job.active:
            self.scheduler.end_jobs([job], *end)
            if job.reason == "user":
                self.scheduler.warn(f"Job {job.name} of pool {job.pool} is not replaced. {job.detail}")
        elif job.state is State.LOST:
            self._follow_lost(job)
        elif job.status == ABSENT and job.state is State.REQUESTED and is_overdue:
            self.scheduler.end_jobs([job], "failure", "It was never submitted.")
        if job.state is State.ENDING and job.status in (*FINAL_STATUSES, ABSENT):
            self.state.put(job, State.FINAL)

    def _follow_lost(self, job: Job) -> None:
        if job.status in ("NotStarted", "Starting", "Provisioning", "Preparing", "Queued"):
            log.info("Job %s was pre-empted, and is %s again.", job.name, job.status)
            self.state.nodes.pop(job.name, None)
            self.state.put(job, State.REQUESTED)
        elif self.state.now() - (self._lost_at(job) or 0) > RESTART_TIME:
            self.scheduler.end_jobs([job], "eviction" if job.joined else "failure", "Its nodes vanished.", 5)
