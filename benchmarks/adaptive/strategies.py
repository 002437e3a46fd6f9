"""The strategies that do not know the future: amldask's policy, Dask's `Adaptive` and a fixed pool."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from distributed import Scheduler
from distributed.deploy.adaptive_core import AdaptiveCore

from amldask.model.policy import (
    LEAST_IDLE,
    NodeView,
    PoolView,
    Work,
    decide,
    seconds_left,
    smooth_load,
    starting_estimate,
)
from benchmarks.adaptive.simulation import Pool, Prefix, Simulation, Strategy


class Policy(Strategy):
    """amldask's policy, shown only what a scheduler can see, and what the `earlier` run's has measured."""

    polls = True

    def __init__(self, earlier: Policy | None = None) -> None:
        self.loads: dict[str, float] = {}
        self.earlier_durations = earlier.durations if earlier else {}
        self.earlier_pauses = (*earlier.pauses, None) if earlier else ()
        self.durations: dict[str, float] = {}
        self.pauses: list[float] = []
        self._idle_for = 0.0

    def _measure(self, sim: Simulation, has_work: bool) -> None:
        for pool in sim.pools.values():
            for name, prefix in pool.prefixes.items():
                if prefix.finished:
                    self.durations[name] = math.exp(prefix.log_total / prefix.finished)
        if has_work and self._idle_for > LEAST_IDLE:
            self.pauses.append(self._idle_for)
        self._idle_for = 0.0 if has_work else self._idle_for + 1

    def tick(self, sim: Simulation) -> None:
        views = {pool: self._view(pool, sim.now) for pool in sim.pools.values()}
        self._measure(sim, any(view.work for view in views.values()))
        for pool, view in views.items():
            others = [seconds_left(other) for other in views.values() if other is not view and other.work]
            if others and None not in others:
                view = replace(view, upstream=max(left or 0.0 for left in others))
            decision = decide(view)
            self.loads[pool.name] = smooth_load(view, 1.0)
            for machine in [m for m in pool.machines if m.name in decision.drain + decision.cancel]:
                sim.release(pool, machine)
            sim.order(pool, decision.buy)

    def _view(self, pool: Pool, now: float) -> PoolView:
        nodes = tuple(
            NodeView(m.name, now - m.ordered, m.joined, m.draining, m.busy, 0.0 if m.busy else now - m.active)
            for m in pool.machines
        )
        work = tuple(
            Work(
                p.ready,
                p.waiting,
                len(p.started),
                p.total / p.finished
                if p.finished
                else starting_estimate(self.earlier_durations.get(name), p.longest(now)),
                p.longest(now),
            )
            for name, p in pool.prefixes.items()
            if p.ready or p.waiting or p.started
        )
        return PoolView(
            minimum=0,
            maximum=pool.maximum,
            slots=pool.slots,
            memory=0,
            nodes=nodes,
            work=work,
            arrivals=tuple(pool.arrivals),
            load=self.loads.get(pool.name),
            stalled_for=now - pool.moved,
            pauses=(*self.earlier_pauses, *self.pauses) if self.earlier_pauses else (),
        )


class Stock(Strategy):
    """Dask's `Adaptive` with its default settings, one for each pool.

    It is given two advantages that it lacks on a real cluster: a node is one worker, and it sees only the
    tasks that its pool can run.
    """

    polls = True

    def __init__(self) -> None:
        self.adaptives: dict[str, _Adaptive] = {}

    def tick(self, sim: Simulation) -> None:
        for pool in sim.pools.values():
            if pool.name not in self.adaptives:
                self.adaptives[pool.name] = _Adaptive(sim, pool)
            with contextlib.suppress(StopIteration):  # Nothing in it waits, so one step runs it to its end.
                self.adaptives[pool.name].adapt().send(None)


class _SchedulerState:
    """One pool's state under the names that the scheduler's own scaling methods read."""

    adaptive_target = Scheduler.adaptive_target
    workers_to_close = Scheduler.workers_to_close
    UNKNOWN_TASK_DURATION = 0.5

    def __init__(self, pool: Pool, now: float) -> None:
        self.plugins: dict[str, Any] = {}
        self.unrunnable: dict[Any, Any] = {}
        self.queued: list[SimpleNamespace] = []
        self.total_occupancy = 0.0
        for prefix in pool.prefixes.values():
            task = SimpleNamespace(prefix=self._seconds(prefix, now))
            self.queued += [task] * prefix.ready
            self.total_occupancy += task.prefix * len(prefix.started)
        self.workers = {
            machine.name: SimpleNamespace(
                address=machine.name,
                processing=range(machine.busy),
                long_running=(),
                nthreads=pool.slots,
                memory_limit=1,
                nbytes=0,
            )
            for machine in pool.machines
            if machine.joined and not machine.draining
        }

    def _seconds(self, prefix: Prefix, now: float) -> float:
        known = SimpleNamespace(duration_average=prefix.recent, max_exec_time=prefix.longest(now))
        return Scheduler._get_prefix_duration(self, known)

    def _get_prefix_duration(self, seconds: float) -> float:
        return seconds


class _Adaptive(AdaptiveCore):
    def __init__(self, sim: Simulation, pool: Pool) -> None:
        super().__init__(minimum=0, maximum=pool.maximum, wait_count=3)
        self.sim, self.pool = sim, pool

    @property
    def plan(self) -> set[str]:
        return {machine.name for machine in self.pool.machines if not machine.draining}

    @property
    def requested(self) -> set[str]:
        return self.plan

    @property
    def observed(self) -> set[str]:
        return {machine.name for machine in self.pool.machines if machine.joined and not machine.draining}

    async def target(self) -> int:
        return _SchedulerState(self.pool, self.sim.now).adaptive_target(5.0)

    async def workers_to_close(self, target: int) -> list[str]:
        return _SchedulerState(self.pool, self.sim.now).workers_to_close(target=target)

    async def scale_up(self, n: int) -> None:
        self.sim.order(self.pool, max(n - len(self.pool.machines), 0))

    async def scale_down(self, workers: Iterable[str]) -> None:
        for machine in [machine for machine in self.pool.machines if machine.name in workers]:
            self.sim.release(self.pool, machine)


class Fixed(Strategy):
    """Pools of a given size, ordered with the first submission and ended at the last result."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes

    def submitted(self, sim: Simulation, index: int) -> None:
        if index == 0:
            for pool in sim.pools.values():
                sim.order(pool, self.sizes[pool.name])

    def slackened(self, sim: Simulation, pool: Pool) -> None:
        if not sim.unfinished:
            for each in sim.pools.values():
                for machine in list(each.machines):
                    sim.release(each, machine)
