"""Runs every strategy on a workload and compares each with the oracle."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.adaptive import workloads
from benchmarks.adaptive.oracle import best_plan
from benchmarks.adaptive.simulation import Outcome, Simulation
from benchmarks.adaptive.strategies import Fixed, Policy, Stock

STRATEGIES = ("amldask", "second run", "stock", "fixed")
#: The most that amldask's node-hours and completion time may be, as multiples of the oracle's.
TARGET = 1.3


@dataclass(frozen=True)
class Comparison:
    """One workload's outcomes: for each seed, by strategy."""

    name: str
    runs: dict[int, dict[str, Outcome]]

    def ratios(self, strategy: str, measure: str) -> list[float]:
        return [
            getattr(run[strategy], measure) / getattr(run["oracle"], measure) for run in self.runs.values()
        ]

    def ratio(self, strategy: str, measure: str) -> float:
        return geometric_mean(self.ratios(strategy, measure))

    def misses(self) -> list[str]:
        """The targets that amldask misses, each with its figure."""
        missed = [
            f"{label} {self.ratio('amldask', measure):.2f}x the oracle's"
            for label, measure in (("node-hours", "node_hours"), ("time", "completion"))
            if self.ratio("amldask", measure) > TARGET
        ]
        if (again := self.ratio("second run", "node_hours")) > TARGET:
            missed.append(f"a second run's node-hours {again:.2f}x the oracle's")
        if (against := self.ratio("amldask", "product") / self.ratio("stock", "product")) >= 1:
            missed.append(f"product {against:.2f}x stock's")
        return missed


def compare(name: str, seeds: range) -> Comparison:
    runs = {}
    for seed in seeds:
        workload = workloads.make(name, seed)
        plan, best = best_plan(workload)
        # The fixed pool is no straw man: it has the largest size that the oracle orders.
        sizes = {pool: max(plan[key].nodes for key in plan if key[0] == pool) for pool in workload.maximum}
        Simulation(workloads.earlier_run(workload), earlier := Policy()).run()
        rivals = {"amldask": Policy(), "second run": Policy(earlier), "stock": Stock(), "fixed": Fixed(sizes)}
        runs[seed] = {"oracle": best} | {key: Simulation(workload, rivals[key]).run() for key in STRATEGIES}
    return Comparison(name, runs)
