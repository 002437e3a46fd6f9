"""Puts the scheduler's parts together, and answers commands. `control.client` is the other party."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from pydantic import TypeAdapter

from amldask.model import cost
from amldask.model.job import Job, State
from amldask.model.pool import Phase
from amldask.model.protocol import Change, Drain, Reply, Snapshot
from amldask.model.session import Limits
from amldask.model.wishes import AnyWish, Wish
from amldask.scheduler import listener
from amldask.scheduler.autoscaler import Autoscaler
from amldask.scheduler.drain import drain as drain_jobs
from amldask.scheduler.fallback import Fallbacks
from amldask.scheduler.hung import HungTasks
from amldask.scheduler.limits import LimitChecks
from amldask.scheduler.nodes import Nodes
from amldask.scheduler.reconcile import Reconciler
from amldask.scheduler.server import EXIT_TIME, SessionScheduler
from amldask.scheduler.sleep import Sleep
from amldask.scheduler.stalls import Stalls
from amldask.scheduler.wishes import Wishes

#: Seconds that the nodes stay for the copies that are under way: as a session ends, and after a failed run.
LAST_COPIES = 1.5
COPIES_OF_A_RUN = 30.0


class Api:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.nodes = Nodes(scheduler)
        self.limits = LimitChecks(scheduler)
        self.hung = HungTasks(scheduler, self.limits)
        self.reconciler = Reconciler(scheduler, Autoscaler(scheduler, self.nodes))
        self.stalls = Stalls(scheduler, self.reconciler)
        self.fallbacks = Fallbacks(scheduler)
        self.sleep = Sleep(scheduler, self.reconciler, self.stalls)
        self.wishes = Wishes(scheduler, self.reconciler)
        self._wish_type: TypeAdapter[Wish] = TypeAdapter(AnyWish)
        scheduler.datasets.restore()
        scheduler.resume.restore()
        listener.refuse_direct_scatter(scheduler)
        for operation in (self.snapshot, self.wish, self.change, self.drain, self.begin_run, self.end_run):
            scheduler.handlers[f"amldask_{operation.__name__}"] = operation

    def check(self) -> None:
        """Twice a second."""
        self._run(
            {
                "checking lifetimes": self.limits.lifetime,
                "checking the budget": self.limits.budget,
                "checking the idle limit": self.limits.idle,
                "checking whether to sleep": self.sleep.check,
                "waking pools": self.sleep.wake,
                "checking for hung tasks": self.hung.check,
                "checking for jobs with no worker": self.nodes.check_workerless,
                "checking for jobs that lack a worker": self.nodes.check_incomplete,
                "checking for tasks that cannot run": self.stalls.check,
                "checking whether to keep progress": self.scheduler.progress.check,
                "checking the datasets": self.scheduler.datasets.check,
                "saving the record": self.state.tidy,
            }
        )

    def step(self) -> None:
        """Once a second. Fallbacks come first, so that a pool that has one is never given up."""
        self._run(
            {
                "checking fallbacks": self.fallbacks.check,
                "sizing pools": self.reconciler.step,
                "checking tasks that ran out of memory": self.scheduler.out_of_memory.check,
            }
        )

    def _run(self, checks: dict[str, Callable[[], None]]) -> None:
        for name, check in checks.items():
            with self.scheduler.checking(name):
                check()

    def snapshot(self) -> str:
        state = self.state
        busy = state.busy_hours.items()
        measured = {name: state.jobs[name].model_copy(update={"busy_hours": hours}) for name, hours in busy}
        is_asleep = any(pool.phase is Phase.ASLEEP for pool in state.pools.values())
        kept = ""
        with self.scheduler.checking("describing what is kept"):
            kept = self.scheduler.keeper.summary()
        return Snapshot(
            jobs=state.jobs | measured,
            pools=state.pools,
            limits=state.limits,
            workers={job.name: state.summary(job) for job in state.active()},
            worker_count=len(self.scheduler.workers),
            idle=self._idle_times(),
            countdown=self.limits.countdown,
            obstacles=self.reconciler.obstacles,
            decisions=self.reconciler.decisions,
            unsent=[job.name for job in state.unsent_jobs()],
            backend_error=str(self.reconciler.error or "") or None,
            nodes_coming=bool(self.stalls.coming()) or is_asleep,
            starved=self.stalls.starved,
            stalled=self.stalls.stalled or None,
            notes=self._notes(),
            out_of_memory=self.scheduler.out_of_memory.notes,
            kept_bytes=self.scheduler.keeper.disk.nbytes,
            kept=kept,
            has_earlier_datasets=self.scheduler.datasets.has_earlier,
        ).model_dump_json()

    def _idle_times(self) -> dict[str, float]:
        now = self.state.now()
        idle: dict[str, float] = {}
        for job in self.state.active():
            for node in self.state.nodes_of(job):
                idle[job.pool.lower()] = min(now - node.last_busy, idle.get(job.pool.lower(), now))
        return idle

    def _notes(self) -> list[str]:
        failing = [
            f"The scheduler fails at {name}, with {error}. `amldask logs` has the traceback."
            for name, error in self.scheduler.failing.items()
        ]
        return [
            *failing,
            *self.stalls.messages.values(),
            *list(self.nodes.unreachable.values())[:3],
            *self.fallbacks.notes,
            *self.scheduler.datasets.notes(),
            *self.scheduler.set_up.notes(),
        ]

    async def wish(self, wish: str) -> str:
        reply = await self.wishes.grant(self._wish_type.validate_json(wish))
        await self.state.save()  # A job is recorded before the command submits it.
        return reply.model_dump_json()

    async def change(self, change: str) -> str:
        request = Change.model_validate_json(change)
        if not self.state.is_own(request.session, request.owner):
            request.limits = request.code = None
        if refusal := self._refusal(request):
            return Reply(refusal=refusal).model_dump_json()
        if request.limits:
            self.state.record.limits = request.limits
            self.state.limits = Limits.of(request.limits)
        if request.code is not None:
            self.state.record.code = request.code
        for job in request.jobs:
            self._take(job)
        if request.stop:
            await self._stop(request, request.stop)
        await self.state.save()
        return Reply().model_dump_json()

    def _refusal(self, request: Change) -> str | None:
        """The budget holds for a guest's new jobs too, and a new one must be able to count every node."""
        state = self.state
        budget = Limits.of(request.limits).budget if request.limits else state.limits.budget
        new = [job for job in request.jobs if job.active and job.name not in state.jobs]
        refusals = [
            cost.refusal(budget, state.jobs.values(), job.pool, job.price, state.now()) for job in new
        ]
        if request.limits:
            refusals += [cost.unpriced(budget, job.pool, job.price) for job in state.active()]
            for pool in state.pools_with_target():
                refusals.append(cost.unpriced(budget, pool.name, pool.wanted.price))
                if fallback := pool.wanted.fallback:
                    refusals.append(cost.unpriced(budget, fallback.compute, fallback.price))
        return next(filter(None, refusals), None)

    def _take(self, told: Job) -> None:
        self.state.unsent.discard(told.name)
        job = self.state.jobs.get(told.name)
        if told.active:
            self.state.take(told)
        elif job is None:
            self.state.put(told)
            # The command is cancelling it, and Azure limits the rate of writes.
            self.state.cancel_at[told.name] = self.state.now() + EXIT_TIME
        else:
            self.scheduler.end_jobs([job], told.reason or "user", told.detail)
            self.state.put(job, None if told.live else State.FINAL)

    async def _stop(self, request: Change, detail: str) -> None:
        """A guest stops only its own jobs."""
        state = self.state
        is_own = state.is_own(request.session, request.owner)
        if is_own:
            await self.scheduler.failures.finish(LAST_COPIES)
        for pool in list(state.pools.values()) if is_own else ():
            self.scheduler.pools.replace(pool.cleared(detail))
        owners = [job for job in state.active() if job.owner in ("", request.owner)]
        stopped = [job for job in owners if is_own or job.session == request.session]
        self.scheduler.end_jobs(stopped, "user", detail)
        await self.reconciler.finish_sending()

    async def begin_run(self, run: str, script: str, is_resumed: bool) -> int:
        """Before the script starts. Returns how many kept results it may reuse."""
        self.scheduler.datasets.begin_run(script, is_resumed)
        return await self.scheduler.resume.begin(run, is_resumed)

    async def end_run(self, has_succeeded: bool) -> int:
        """Returns how many kept results it has reused."""
        scheduler = self.scheduler
        if not has_succeeded:
            await asyncio.gather(
                scheduler.failures.finish(COPIES_OF_A_RUN), scheduler.datasets.finish(COPIES_OF_A_RUN)
            )
        scheduler.datasets.end_run()
        reused = scheduler.resume.end(has_succeeded)
        scheduler.keeper.disk.tell_others()
        return reused

    async def drain(self, drain: str) -> str:
        """For a guest's jobs, which are in no pool of this scheduler's."""
        request = Drain.model_validate_json(drain)
        jobs = [job for job in self.state.active() if job.name in request.jobs]
        obstacle = await drain_jobs(
            self.scheduler, jobs, request.reason, request.detail, request.timeout, force=request.force
        )
        await self.state.save()
        return Reply(refusal=obstacle or "").model_dump_json()
