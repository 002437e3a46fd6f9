"""Releases idle nodes once their results are kept, and wakes the pools that new work needs."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed.core import Status

from amldask.errors import AmlDaskError
from amldask.model import policy
from amldask.model.job import State
from amldask.model.pool import Phase, Pool
from amldask.model.words import duration
from amldask.scheduler import dask_internals, demand
from amldask.scheduler.drain import only_on
from amldask.scheduler.keeper import RETRY
from amldask.scheduler.reconcile import Reconciler
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.stalls import Stalls

#: Seconds that a scatter or a `client.run` waits for the nodes that it has woken.
SCATTER_TIME = 1800.0
AT_WORK = (Status.running, Status.paused)


class Sleep:
    def __init__(self, scheduler: SessionScheduler, reconciler: Reconciler, stalls: Stalls) -> None:
        self.scheduler, self.state, self.keeper = scheduler, scheduler.session, scheduler.keeper
        self.pools = scheduler.pools
        self.reconciler, self.autoscaler, self.stalls = reconciler, reconciler.autoscaler, stalls
        self._attempt: asyncio.Future[None] | None = None
        #: When each pool that could not release all its nodes may try again, and what it was told of that.
        self._retry_at: dict[str, float] = {}
        self._told = ""
        #: Why the last wake failed, and when.
        self._failure = "", 0.0
        for name in ("scatter", "ncores_running"):  # A client that scatters directly asks only the second.
            scheduler.handlers[name] = waiting = partial(self._on_workers, scheduler.handlers[name])
            vars(waiting)["__name__"] = name
        scheduler.handlers["broadcast"] = self._broadcast
        #: Calls of `client.run` that wait for the pools.
        self._runs = 0

    # Going to sleep

    def check(self) -> None:
        if (self._attempt and not self._attempt.done()) or self._must_stay():
            return
        pools = [pool for pool in self.state.pools_with_target() if self._may_try(pool)]
        for pool in pools if self.keeper.files else ():
            if self._has_shrunk_to_nothing(pool):  # It then wakes like any other.
                self.pools.sleep(pool)
        has_nodes = any(job.started and job.replaceable for job in self.state.active())
        if has_nodes and self._is_idle():
            why = f"No task ran for {duration(self.state.limits.sleep_after or 0)} (--sleep-after)."
            self._try(pools, self._is_idle, why)
        elif spare := next(filter(self._holds_only_data, pools), None):
            self._try([spare], partial(self._holds_only_data, spare), f"Pool {spare.name} had no task left.")

    def _try(self, pools: list[Pool], is_idle: Callable[[], bool], why: str) -> None:
        self._attempt = self.scheduler.spawn_checking("going to sleep", self._sleep(pools, is_idle, why))

    def _may_try(self, pool: Pool) -> bool:
        is_due = self._retry_at.get(pool.key, 0) <= self.state.now()
        return is_due and bool(pool.wanted.spec) and pool.phase is not Phase.DRAINING

    def _is_idle(self) -> bool:
        limit = self.state.limits.sleep_after
        since = max(self.state.active_at, self.scheduler.set_up.ended_at)
        return bool(limit and self.state.now() - since >= limit)

    def _must_stay(self) -> bool:
        scheduler = self.scheduler
        return bool(scheduler.set_up.busy or scheduler.set_up.overflow or scheduler.restarting)

    def _has_shrunk_to_nothing(self, pool: Pool) -> bool:
        load = self.autoscaler.loads.get(pool.key)
        may_shrink = pool.wanted.adaptive and pool.phase is Phase.ACTIVE and not pool.target.minimum
        return bool(may_shrink and load and not (load.work or self.state.staying(pool)))

    def _holds_only_data(self, pool: Pool) -> bool:
        load = self.autoscaler.loads.get(pool.key)
        return bool(pool.wanted.adaptive and load and policy.holds_only_data(load))

    async def _sleep(self, pools: list[Pool], is_idle: Callable[[], bool], why: str) -> None:
        """The nodes stay at work while their results are copied, so a new task simply calls it off."""
        state, scheduler = self.state, self.scheduler
        needed = {pool.key for pool in scheduler.needed_pools()} if pools else set()
        pools = [self.pools.current(pool.name) for pool in pools if pool.key not in needed]
        jobs = [job for pool in pools for job in state.jobs_of(pool) if job.active and job.replaceable]
        if not jobs:
            return
        await self.keeper.keep(lambda: only_on(scheduler, jobs), is_idle)
        busy = any(worker.processing for job in jobs for worker in state.workers_of(job))
        changed = any(self._has_changed(pool) for pool in pools)
        left = only_on(scheduler, jobs)
        if busy or changed or scheduler.scattering or self._must_stay():
            return
        if not is_idle() or self.keeper.sort(left)[0]:
            return
        holding = {worker.address for task in left for worker in task.who_has or ()}
        holding |= dask_internals.shuffle_participants(scheduler)
        staying = [job for job in jobs if any(each.address in holding for each in state.workers_of(job))]
        leaving = [job for job in jobs if job not in staying]
        for pool in pools:
            if stays := any(job.is_in(pool.name) for job in staying):
                self._retry_at[pool.key] = self.state.now() + min(RETRY, state.limits.sleep_after or RETRY)
            if not stays or any(job.is_in(pool.name) for job in leaving):
                self.pools.sleep(pool, leaving)
        for job in leaving:
            job.slept = True
        scheduler.end_jobs(leaving, "idle", why)
        if leaving:
            names = ", ".join(sorted({job.pool for job in leaving}))
            scheduler.warn(f"{why} Asleep until the next task: {names}. {self.keeper.summary()}".strip())
        told, self._told = self._told, self.keeper.unkept(left)
        if self._told and told.partition(":")[0] != self._told.partition(":")[0]:
            scheduler.warn(
                f"{why} Nodes of {', '.join(sorted({job.pool for job in staying}))} stay and bill until "
                f"--held-timeout, for what cannot be kept. {self._told}."
            )

    def _has_changed(self, pool: Pool) -> bool:
        now = self.pools.current(pool.name)
        return now.wanted is not pool.wanted or now.phase in (Phase.DRAINING, Phase.ENDED)

    # Waking

    def wake(self) -> None:
        state = self.state
        pools = state.pools_with_target()
        if any(pool.phase is Phase.ASLEEP for pool in pools):
            for_runs = [pool for pool in pools if pool.target.minimum] if self._runs else []
            for pool in self.pools.wake(self.scheduler.needed_pools() + for_runs):
                self.reconciler.error = None  # The user may have signed in since.
                self.scheduler.warn(f"Waking pool {pool.name}. Work waits until its nodes have started.")
        for pool in [pool for pool in state.pools.values() if pool.phase is Phase.WAKING]:
            jobs = [job for job in state.jobs_of(pool) if job.active]
            if jobs and all(job.state is State.RUNNING for job in jobs):
                self.pools.finish_waking(pool)
            elif jobs and self.reconciler.signed_out and {job.name for job in jobs} <= state.unsent:
                self._give_up(pool)
        self.scheduler.start_early_workers()

    def _give_up(self, pool: Pool) -> None:
        """The pool sleeps on, and what waited for it alone fails. Nothing that is kept is touched."""
        state, scheduler = self.state, self.scheduler
        message = (
            f"Pool {pool.name} cannot wake, since the scheduler is not signed in to Azure. "
            f"{self.reconciler.error} Sign in and try again, or wake it with your own sign-in: "
            f"`amldask pool-up --session {state.record.session} --pool {pool.name}`."
        )
        self.pools.sleep(pool)
        self._failure = message, self.state.now()
        unsent = [job for job in state.jobs_of(pool) if job.active]
        scheduler.end_jobs(unsent, "idle", "The scheduler was not signed in, and could not submit it.")
        scheduler.warn(message)
        others = [each for job in state.active() if (each := state.pool_of(job))]
        waiting = {task: demand.needs_of(task) for task in (*scheduler.unrunnable, *scheduler.queued)}
        hopeless = [
            task
            for task, needs in waiting.items()
            if demand.can_run(pool.offers, needs) and not any(demand.can_run(p.offers, needs) for p in others)
        ]
        dask_internals.fail(scheduler, hopeless, pickle.dumps(AmlDaskError(message)), message)
        if not others:
            demand.stop_maps(scheduler, message)

    async def _on_workers(self, handler: Callable[..., Any], **request: Any) -> Any:
        """Dask would give a scatter half a minute to find a worker."""
        self.scheduler.scattering += 1
        try:
            if request.get("workers") is None:
                await self._wait_while(self._is_coming)
            reply = handler(**request)
            return await reply if asyncio.iscoroutine(reply) else reply
        finally:
            self.scheduler.scattering -= 1
            self.state.active_at = self.state.now()

    async def _broadcast(self, msg: dict[str, Any], folder: str = "", **request: Any) -> Any:
        """With no worker Dask would answer a `client.run` at once, with nothing done."""
        scheduler = self.scheduler
        broadcast = partial(scheduler.broadcast, msg=msg, **request)
        is_run = msg.get("op") == "run" and request.get("on_error") == "return_pickle"
        if not is_run:
            return await broadcast()
        on_workers = not request.get("nanny")
        if folder and on_workers and scheduler.workers.keys() <= self.state.node_of.keys():
            msg["folder"] = folder  # Only our own workers would understand it.
        all_workers = on_workers and request.get("workers") is None
        if all_workers and self._is_coming():
            self._runs += 1
            try:
                await self._on_workers(lambda: self._wait_while(self._is_waking))
            finally:
                self._runs -= 1
        return await scheduler.set_up.run(msg, broadcast, all_workers) if msg["wait"] else await broadcast()

    async def _wait_while(self, is_coming: Callable[[], bool]) -> None:
        began = hopeful = self.state.now()
        while is_coming():
            if self._failure[1] > began:
                raise AmlDaskError(self._failure[0])
            hopeful = hopeful if self.stalls.stalled else self.state.now()
            if self.state.now() - hopeful > 1:  # The checks take turns, and `wake` may know more.
                raise AmlDaskError(self.stalls.stalled)
            if self.state.now() - began > SCATTER_TIME:
                raise AmlDaskError(f"No node came in {duration(SCATTER_TIME)}. `amldask status` says why.")
            await asyncio.sleep(0.1)

    def _is_waking(self) -> bool:
        return any(pool.phase is Phase.WAKING for pool in self.state.pools.values())

    def _is_coming(self) -> bool:
        """Whether it is worth waiting for workers. A job's first worker alone would get all the data."""
        if self.scheduler.restarting:
            return True
        if not self.state.pools_with_target():
            return False
        workers = [worker for worker in self.scheduler.workers.values() if worker.status in AT_WORK]
        nodes = (self.state.node_of.get(worker.address) for worker in workers)
        return all(node and node.job.state is State.STARTING for node in nodes)
