"""The oracle: it knows every duration, pause and boot, and picks the plan with the least node-hours x time.

It is a scaler, not a scheduler, so tasks run in the same order as under the other strategies. It cannot order
a node before the work is submitted, and it pays for boot and linger. It knows the future by replaying the
whole run under one plan after another until no change helps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.adaptive.simulation import Outcome, Pool, Simulation, Strategy
from benchmarks.adaptive.workloads import Workload

SIZES = (0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64)


class Step(NamedTuple):
    """What one pool does in one phase."""

    #: Order up to this many nodes,
    nodes: int
    #: this many seconds after the phase's first submission,
    delay: float
    #: and keep this many through the pauses. The others go the moment that nothing is left for them.
    keep: int


#: A step for each pool and phase.
Plan = dict[tuple[str, int], Step]


class Planned(Strategy):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.phase = -1
        self.last = False

    def submitted(self, sim: Simulation, index: int) -> None:
        self.last = index == len(sim.workload.submissions) - 1
        if (phase := sim.workload.submissions[index].phase) != self.phase:
            self.phase = phase
            for pool in sim.pools.values():
                step = self.plan[pool.name, phase]
                sim.later(step.delay, self._order, sim, pool, step.nodes)

    def _order(self, sim: Simulation, pool: Pool, nodes: int) -> None:
        if pool.queue or pool.waiting or not self.last:
            sim.order(pool, max(nodes - len(pool.machines), 0))

    def slackened(self, sim: Simulation, pool: Pool) -> None:
        surplus = len(pool.machines) - (0 if self.last else self.plan[pool.name, self.phase].keep)
        if surplus > 0 and not pool.waiting:
            idle = [machine for machine in reversed(pool.machines) if not machine.busy]
            for machine in sorted(idle, key=lambda machine: machine.joined)[:surplus]:
                sim.release(pool, machine)


def best_plan(workload: Workload) -> tuple[Plan, Outcome]:
    """Descends from two starts, keeping every node through the pauses and keeping none."""
    phases = sorted({submission.phase for submission in workload.submissions})
    tried: dict[tuple[Step, ...], Outcome] = {}

    def outcome(plan: Plan) -> Outcome:
        if (key := tuple(plan.values())) not in tried:
            tried[key] = Simulation(workload, Planned(plan)).run()
        return tried[key]

    finalists = []
    for keep in (4, 0) if len(phases) > 1 else (0,):
        plan = {(pool, phase): Step(4, 0.0, keep) for pool in workload.maximum for phase in phases}
        before = None
        while plan != before:
            before = plan
            for pool, phase in before:
                options = [plan, *_changes(workload, plan, pool, phase, outcome(plan).completion)]
                plan = min(options, key=lambda option: outcome(option).product)
        finalists.append(plan)
    plan = min(finalists, key=lambda option: outcome(option).product)
    return plan, outcome(plan)


def _changes(workload: Workload, plan: Plan, pool: str, phase: int, span: float) -> Iterator[Plan]:
    """Plans that differ from this one in one step, or in the size held from that step on."""
    step = plan[pool, phase]
    later = [key for key in plan if key[0] == pool and key[1] > phase]
    near = {size + change for size in (step.nodes, step.keep) for change in (-2, -1, 1, 2)}
    for size in sorted({*SIZES, *near}):
        if 0 <= size <= workload.maximum[pool]:
            yield {**plan, (pool, phase): step._replace(nodes=size)}
            if later:
                held = step._replace(nodes=size, keep=size)
                yield {**plan, (pool, phase): step._replace(keep=size)}
                yield {**plan, (pool, phase): held}
                yield {**plan, (pool, phase): held, later[0]: held}
                yield {**plan, (pool, phase): held, **dict.fromkeys(later, held)}
    if len(workload.maximum) > 1 and span < float("inf"):
        for delay in {*(round(span * part / 20) for part in range(20)), step.delay + 15, step.delay - 15}:
            yield {**plan, (pool, phase): step._replace(delay=max(delay, 0.0))}
