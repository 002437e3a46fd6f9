"""Grants or refuses what commands ask of pools. A wish that is refused leaves its pool as it was.

A wish runs to its end here, so a command that is killed leaves nothing half done.
"""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from amldask.model.decide import decide, lost_jobs
from amldask.model.job import Job, State
from amldask.model.pool import Phase, Pool
from amldask.model.protocol import Reply
from amldask.model.wishes import AddJob, EndPool, FixSize, SetPool, StandIn, TakeBack, Wake, Wish
from amldask.model.words import count, not_moved
from amldask.node import shared
from amldask.scheduler.drain import drain
from amldask.scheduler.reconcile import Reconciler
from amldask.scheduler.server import SessionScheduler

log = logging.getLogger("amldask")
#: Seconds for which a wish waits for an earlier one on its pool.
TURN_TIME = 10.0
#: How many of the latest wishes can be taken back.
UNDOS = 1000


class Undo(NamedTuple):
    before: Pool
    #: The lineages of the jobs that the pool had, and of those that the wish has brought.
    had: set[str]
    brought: set[str]


class Wishes:
    def __init__(self, scheduler: SessionScheduler, reconciler: Reconciler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.pools = scheduler.pools
        self.reconciler = reconciler
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        #: By `Wanted.version`.
        self._undos: dict[str, Undo] = {}

    async def grant(self, wish: Wish) -> Reply:
        if isinstance(wish, Wake):
            self.pools.wake(pool for pool in self.state.pools_with_target() if pool.target.minimum)
            return Reply()
        if isinstance(wish, StandIn):
            self.pools.gate.learn_team_room(wish.team_room)
            return Reply(refusal=self.pools.withdraw_refused(), submit=self.state.unsent_jobs())
        turn = self._turns[wish.pool.lower()]
        try:
            await asyncio.wait_for(turn.acquire(), TURN_TIME)
        except asyncio.TimeoutError:
            busy = f"Pool {wish.pool} is still moving its data for an earlier command."
            return Reply(refusal=f"{busy} Try again when `amldask status` no longer shows it ending.")
        try:
            return await self._change_pool(wish)
        finally:
            turn.release()

    async def _change_pool(self, wish: SetPool | AddJob | EndPool | TakeBack | FixSize) -> Reply:
        if isinstance(wish, SetPool):
            return await self._set(wish)
        if isinstance(wish, AddJob):
            return self._add(wish)
        if isinstance(wish, EndPool):
            return await self._end(wish)
        if isinstance(wish, TakeBack):
            return await self._take_back(wish)
        pool = self.pools.current(wish.pool)
        if pool.wanted.adaptive and not pool.ended:
            self.pools.replace(pool.fixed_at(self.state.staying(pool)))
        return Reply()

    async def _set(self, wish: SetPool) -> Reply:
        state, wanted = self.state, wish.wanted
        for job in wish.seen:
            job.price = job.price or wanted.price  # One from a rendered file knows none.
            state.take(job)
        self.pools.gate.learn(wanted.config_file, wish.room)
        if place := (wanted.spec or {}).get("shared"):  # Some graphs open their files on the scheduler.
            shared.configure(place)
        if wish.bought is not None:
            return self._set_after_start(wish, wish.bought)
        before = self.pools.current(wish.pool)
        jobs = [job for job in self._active(wish.pool) if job.state is not State.DRAINING]
        pool = wish.applied_to(before, jobs)
        decision = decide(pool, jobs, state.now(), self.pools.gate.allowance(pool))
        if decision.obstacle and pool.target.maximum:
            return Reply(refusal=f"{decision.obstacle} Nothing was changed.")
        if decision.reason:
            log.info("Pool %s: %s", pool.name, decision.reason)
        leaving = [job for job in jobs if job.name in decision.drain]
        if leaving:
            with self.pools.draining(wish.pool):
                obstacle = await drain(self.scheduler, leaving, "user", decision.reason, wish.timeout)
                if obstacle:
                    what = count(sum(job.nodes for job in leaving), "node")
                    return Reply(refusal=not_moved(what, obstacle))
                if not self.pools.current(wish.pool).ended:  # A limit or `down` may have come meanwhile.
                    self._put(pool.holding(state.staying(pool)))
            return Reply(ended=[job.name for job in leaving])
        self._put(pool)
        unsubmitted = [job for job in jobs if job.name in wish.absent and job.name not in state.unsent]
        submit = unsubmitted + self.pools.buy(pool, decision)
        self._remember(wanted.version, before, submit)
        return Reply(submit=submit)

    def _set_after_start(self, wish: SetPool, bought: list[str]) -> Reply:
        """The command has made the first decision itself, so that the nodes booted beside the scheduler."""
        before = Pool(name=wish.pool)
        pool = before.renewed(wish.pool, wish.wanted, is_live=False)
        jobs = [self.state.jobs[name] for name in bought if name in self.state.jobs]
        for job in [job for job in jobs if not job.active]:
            pool = pool.after_end(job, self.state.staying(pool))
        self._put(pool.holding(self.state.staying(pool)))
        self._remember(wish.wanted.version, before, jobs)
        return Reply()

    def _add(self, wish: AddJob) -> Reply:
        before = self.pools.current(wish.pool)
        pool = wish.applied_to(before)
        self.pools.gate.learn(pool.wanted.config_file, wish.room)
        if refusal := self.pools.gate.allowance(pool).refuses(wish.job.nodes):
            return Reply(refusal=refusal)
        self._put(pool)
        self.pools.add_job(wish.job)
        self._remember(wish.wanted.version, before, [wish.job])
        return Reply(submit=[wish.job])

    async def _end(self, wish: EndPool) -> Reply:
        if wish.pool.lower() not in self.state.pools:
            return Reply()
        with self.pools.draining(wish.pool):
            reply = await self._drain(wish, lambda job: True)
            if not reply.refusal:
                self.pools.replace(self.pools.current(wish.pool).cleared(wish.detail))
        return reply

    async def _take_back(self, wish: TakeBack) -> Reply:
        undo, pool = self._undos.pop(wish.version, None), self.pools.current(wish.pool)
        if undo is None or not (undo.brought or pool.wanted.adaptive):
            return Reply()
        became_adaptive = pool.wanted.adaptive and not _adapts(undo.before)

        def is_brought(job: Job) -> bool:
            was_adapted = became_adaptive and job.replaceable and job.lineage not in undo.had
            return was_adapted or job.lineage in undo.brought

        with self.pools.draining(wish.pool):
            reply = await self._drain(wish, is_brought)
            others = [job for job in self.state.jobs_of(pool) if not is_brought(job)]
            pool = self.pools.current(wish.pool) if self.pools.current(wish.pool).ended else pool
            self._put(_restored(pool, undo, others, wish))
        return reply

    async def _drain(self, wish: EndPool | TakeBack, is_chosen: Callable[[Job], bool]) -> Reply:
        ended: list[str] = []
        while jobs := list(filter(is_chosen, self._active(wish.pool))):  # A rendered job may join meanwhile.
            obstacle = await drain(
                self.scheduler, jobs, wish.reason, wish.detail, wish.timeout, force=wish.force
            )
            if obstacle:
                return Reply(refusal=not_moved(f"pool {wish.pool}", obstacle))
            ended += [job.name for job in jobs]
        await self.reconciler.finish_sending()
        return Reply(ended=ended)

    def _active(self, name: str) -> list[Job]:
        return [job for job in self.state.jobs_of(self.pools.current(name)) if job.active]

    def _put(self, pool: Pool) -> None:
        self.pools.replace(pool)
        self.reconciler.forget(pool)
        self.state.active_at = self.state.now()

    def _remember(self, version: str, before: Pool, jobs: list[Job]) -> None:
        brought = {job.lineage for job in jobs}
        had = {job.lineage for job in self._active(before.name)} - brought
        self._undos[version] = Undo(before, had, brought)
        if len(self._undos) > UNDOS:
            del self._undos[next(iter(self._undos))]


def _adapts(pool: Pool) -> bool:
    return pool.wanted.adaptive and not pool.ended


def _restored(pool: Pool, undo: Undo, others: list[Job], wish: TakeBack) -> Pool:
    """The pool without what the wish has brought. `others` are the rest of its jobs, ended ones too."""
    before = undo.before
    nodes = sum(job.nodes for job in others if job.active)
    if pool.ended:
        return pool.cleared(pool.end_detail, wish.settings)
    if _adapts(before) or before.phase is Phase.WAKING:
        return before
    if before.phase is Phase.ASLEEP and not nodes:
        return before
    if before.phase is Phase.ACTIVE and before.wanted.replace:  # Lost nodes are still to be replaced.
        lost = sum(job.nodes for job in lost_jobs(others))
        nodes = max(nodes, min(nodes + lost, before.target.minimum))
    asleep = pool.slept if pool.phase is Phase.ASLEEP else {}
    slept = {lineage: size for lineage, size in asleep.items() if lineage not in undo.brought}
    if not (nodes or slept):
        return pool.cleared(wish.detail, wish.settings)
    return pool.fixed_at(nodes + sum(slept.values())).changed(slept=slept)
