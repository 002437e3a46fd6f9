"""What commands ask of their scheduler. `control.client` is the other party."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from amldask.model import cost
from amldask.model.job import Job, State
from amldask.model.pool import Pool
from amldask.model.protocol import Change, Drain, Reply, Snapshot
from amldask.model.session import Limits
from amldask.node import shared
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


class Api:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        self.nodes, self.limits = Nodes(scheduler), LimitChecks(scheduler)
        self.hung = HungTasks(scheduler, self.limits)
        self.reconciler = Reconciler(scheduler, Autoscaler(scheduler, self.nodes))
        self.stalls = Stalls(scheduler, self.reconciler)
        self.fallbacks = Fallbacks(scheduler, self.reconciler)
        self.sleep = Sleep(scheduler, self.reconciler, self.stalls)
        listener.refuse_direct_scatter(scheduler)
        for operation in (self.snapshot, self.change, self.drain):
            scheduler.handlers[f"amldask_{operation.__name__}"] = operation

    def step(self) -> None:
        self.fallbacks.check()  # First, so that a pool that has one is never given up.
        self.reconciler.step()
        self.scheduler.out_of_memory.check()

    def snapshot(self) -> str:
        state, now, idle = self.state, time.time(), dict[str, float]()
        for job in state.active():
            for node in state.nodes_of(job):
                idle[job.pool.lower()] = min(now - node.last_busy, idle.get(job.pool.lower(), now))
        busy = state.busy_hours.items()
        measured = {name: state.jobs[name].model_copy(update={"busy_hours": hours}) for name, hours in busy}
        return Snapshot(
            jobs=state.jobs | measured,
            pools=state.pools,
            limits=state.limits,
            workers={job.name: state.summary(job) for job in state.active()},
            worker_count=len(self.scheduler.workers),
            idle=idle,
            countdown=self.limits.countdown,
            obstacles=self.reconciler.obstacles,
            backend_error=str(self.reconciler.error or "") or None,
            nodes_coming=bool(self.stalls.coming())
            or any(p.asleep and not p.ended for p in state.pools.values()),
            starved=self.stalls.starved,
            stalled=self.stalls.stalled or None,
            notes=[
                *self.stalls.messages.values(),
                *list(self.nodes.unreachable.values())[:3],
                *self.fallbacks.notes,
                *self.scheduler.set_up.notes(),
            ],
            out_of_memory=self.scheduler.out_of_memory.notes,
            kept_bytes=self.scheduler.keeper.nbytes,
            kept=self.scheduler.keeper.summary(),
        ).model_dump_json()

    async def change(self, change: str) -> str:
        request = Change.model_validate_json(change)
        if not self.state.is_own(request.session, request.owner):
            request.limits, request.code, request.pools = None, None, []
        reply = self._check(request)
        if reply.code == "done":
            self._apply(request)
            if request.stop or any(pool.ended for pool in request.pools):
                with suppress(asyncio.TimeoutError):  # So that the cancels that follow find every job.
                    await asyncio.wait_for(self._submitted(), 3)
            await self.state.save()
        return reply.model_dump_json()

    async def _submitted(self) -> None:
        async with self.reconciler.sending:
            return

    def _check(self, request: Change) -> Reply:
        state, counted = self.state, {job.name for job in request.jobs if job.active}
        for pool in request.pools if request.decided else ():
            jobs = [job for job in state.jobs.values() if job.is_in(pool.name) and state.pool_of(job)]
            ended = {job.name for job in request.jobs if not job.active}
            if any(job.active != (job.name in counted) for job in jobs if job.name not in ended):
                return Reply(code="outdated")
        budget = Limits.of(request.limits).budget if request.limits else state.limits.budget
        new = [job for job in request.jobs if job.name in counted - state.jobs.keys()]
        for job in new:  # One from a rendered file knows no price.
            job.price = job.price or next((pool.price for pool in request.pools), None)
        refusals = [
            cost.refusal(budget, state.jobs.values(), job.pool, job.price, time.time()) for job in new[:1]
        ]
        if request.limits:
            refusals += [cost.unpriced(budget, job.pool, job.price) for job in state.active()]
            refusals += [cost.unpriced(budget, *p.fallback[:2]) for p in state.pools.values() if p.fallback]
            refusals += [
                cost.unpriced(budget, p.name, p.price) for p in state.pools.values() if p.target.maximum
            ]
        refusal = next(filter(None, refusals), None)
        return Reply(code="refused", message=refusal) if refusal else Reply()

    def _apply(self, request: Change) -> None:
        state = self.state
        if request.limits:
            state.record.limits, state.limits = request.limits, Limits.of(request.limits)
        state.record.code = state.record.code if request.code is None else request.code
        if request.stop:
            own = state.is_own(request.session, request.owner)
            for pool in list(state.pools.values()) if own else ():
                state.put_pool(Pool(name=pool.name, ended=request.stop))
            theirs = [job for job in state.active() if job.owner in ("", request.owner)]
            stopped = [job for job in theirs if own or job.session == request.session]
            self.scheduler.end_jobs(stopped, "user", request.stop)
        for job in request.jobs:
            self._take(job)
        for pool in request.pools:
            state.put_pool(pool)
            if place := (pool.spec or {}).get("shared"):  # Some graphs open their files on the scheduler.
                shared.configure(place)
            if not pool.ended:  # Only a drain shrinks a fixed pool, so jobs that others added stay.
                pool.add(max(state.staying(pool) - pool.target.maximum, 0))
            self.reconciler.obstacles.pop(pool.key, None)
        if request.decided:
            state.active_at = time.time()

    def _take(self, told: Job) -> None:
        """A command that names a job has read it in Azure, or is about to submit it."""
        self.reconciler.unsent.discard(told.name)
        job = self.state.jobs.get(told.name)
        if job is None:
            self.state.put(told)
            if not told.active:  # The command is cancelling it, and Azure limits the rate of writes.
                self.state.cancel_at[told.name] = time.time() + EXIT_TIME
        elif told.active:  # A node may have come before the command's word.
            job.owner, job.price, job.replaceable = told.owner, told.price, told.replaceable
        else:
            self.scheduler.end_jobs([job], told.reason or "user", told.detail)
            self.state.put(job, None if told.live else State.FINAL)

    async def drain(self, drain: str) -> str:
        request = Drain.model_validate_json(drain)
        jobs = [job for job in self.state.active() if job.name in request.jobs]
        obstacle = await drain_jobs(
            self.scheduler, jobs, request.reason, request.detail, request.timeout, force=request.force
        )
        await self.state.save()
        return (Reply(code="refused", message=obstacle) if obstacle else Reply()).model_dump_json()
