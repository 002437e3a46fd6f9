"""Tells clients why their tasks wait, when no worker that is here or coming can run them."""

from __future__ import annotations

from collections import Counter
from itertools import chain, islice

from amldask.model.job import State
from amldask.model.words import count
from amldask.scheduler.demand import Needs, can_run, manager_backlog, needs_of
from amldask.scheduler.reconcile import Reconciler
from amldask.scheduler.server import SessionScheduler

#: Waiting tasks that are looked at.
SAMPLE = 500


class Stalls:
    def __init__(self, scheduler: SessionScheduler, reconciler: Reconciler) -> None:
        self.scheduler, self.state, self.reconciler = scheduler, scheduler.session, reconciler
        #: For each kind of task that cannot run, why.
        self.messages: dict[Needs, str] = {}
        #: Whether tasks wait while there is no worker, and if so why none of them will ever run.
        self.starved, self.stalled = False, ""
        self._told: dict[Needs, set[str]] = {}
        self._clients: set[str] = set()

    def check(self) -> None:
        scheduler, bare = self.scheduler, not self.scheduler.workers
        waiting = Counter(
            map(needs_of, islice(chain(scheduler.unrunnable, scheduler.queued if bare else ()), SAMPLE))
        )
        if bare:
            waiting += Counter(
                {(): sum(each[0] for each in manager_backlog(scheduler)) + scheduler.scattering}
            )
        coming = self.coming() if waiting else []
        before, self.messages = self.messages, {}
        for needs, number in waiting.items():
            if needs is None or not any(not offers or can_run(offers, needs) for offers in coming):
                tasks = count(number, "task") + " or more" * (waiting.total() >= SAMPLE)
                self.messages[needs] = f"{tasks} cannot run: {self._why(needs, bool(coming))}"
        self.starved = bare and bool(waiting)
        hopeless = self.starved and self.messages.keys() == waiting.keys()
        on_the_way = any(job.state is not State.LOST for job in self.state.active()) and bool(coming)
        self.stalled = " ".join(self.messages.values()) if hopeless and not on_the_way else ""
        # Not at first sight: their pool may be only a moment behind, and a new client not yet listening.
        self._told = {needs: self._told.get(needs, set()) for needs in self.messages.keys() & before.keys()}
        for needs, told in self._told.items():
            if self._clients - told:
                told |= self._clients
                scheduler.warn(f"{self.messages[needs]} Such tasks do not hold off the idle limit.")
        self._clients = set(scheduler.clients)

    def coming(self) -> list[dict[str, float]]:
        """What the workers that are here or may come offer; nothing where that is not known."""
        state, loop, found = self.state, self.reconciler, []
        for job in state.active():
            if not (loop.cut_off and (job.state is State.LOST or job.name in state.unsent)):
                known = next(iter(state.nodes_of(job)), None) or state.pool_of(job)
                found.append(known.offers if known else {})
        buying = [pool for pool in state.pools_with_target() if pool.key not in loop.obstacles]
        return found + [pool.offers for pool in buying if not loop.cut_off]

    def _why(self, needs: Needs, coming: bool) -> str:
        if needs is None and coming:
            return "the workers or hosts that they are tied to are not here."
        for able in self.state.pools.values() if needs and coming else ():
            if can_run(able.offers, needs) and (
                why := able.end_detail or self.reconciler.obstacles.get(able.key)
            ):
                return (
                    f"pool {able.name} gets no nodes. {why} `amldask pool-up --pool {able.name}` tries again."
                )
        if needs and (coming or not self.state.jobs):
            wanted = ", ".join(f"{name}={amount:g}" for name, amount in needs)
            return f"no pool offers {wanted}. Add one that does with `amldask pool-up`."
        loop, ended = self.reconciler, [job for job in self.state.jobs.values() if job.ended]
        last = max(ended, key=lambda job: job.ended or 0, default=None)
        pool = self.state.pool_of(last) if last else None
        causes = (
            loop.cut_off and f"The scheduler cannot replace its nodes. {loop.error}",
            next(iter(loop.obstacles.values()), None),
            pool and pool.end_detail,
            last and f"Job {last.name} of pool {last.pool} ended ({last.reason}): {last.detail}",
        )
        cause = next((f" {cause}" for cause in causes if cause), "")
        unreplaced = "The pool has --no-replace. " if pool and not pool.wanted.replace else ""
        fix = "On a live session, `amldask pool-up` buys nodes again."
        return f"the session has no live pool.{cause}\n{unreplaced}{fix}"
