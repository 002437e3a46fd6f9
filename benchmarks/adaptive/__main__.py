"""`python -m benchmarks.adaptive`: prints how each strategy compares with the oracle, and plots it."""

from __future__ import annotations

import argparse
from pathlib import Path

from tests import guard

#: The policy's constants were chosen on seeds below this one. Keep it so.
FIRST_REPORTED_SEED = 2000
PLOT = Path(__file__).parents[2] / "docs" / "images" / "adaptive.png"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adaptive", description=__doc__)
    parser.add_argument("--seeds", type=int, default=60, help="seeds for each workload (default: 60)")
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED, help="use 0 when tuning")
    parser.add_argument("--plot", type=Path, default=PLOT, help="where to write the plot")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    guard.install()
    from benchmarks.adaptive.plot import draw
    from benchmarks.adaptive.results import STRATEGIES, compare
    from benchmarks.adaptive.workloads import WORKLOADS

    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(f"Node-hours, time and their product as multiples of the oracle's; seeds {seeds[0]}-{seeds[-1]}.\n")
    print("| Workload |", " | ".join(STRATEGIES), "| amldask's product / stock's | Target |")
    print("|-" * (len(STRATEGIES) + 3) + "|")
    comparisons = []
    for name in WORKLOADS:
        comparisons.append(comparison := compare(name, seeds))
        cells = [
            "{:.2f} x {:.2f} = {:.2f}".format(
                *(comparison.ratio(strategy, measure) for measure in ("node_hours", "completion", "product"))
            )
            for strategy in STRATEGIES
        ]
        against = comparison.ratio("amldask", "product") / comparison.ratio("stock", "product")
        verdict = "missed: " + "; ".join(comparison.misses()) if comparison.misses() else "met"
        print(f"| {name} | {' | '.join(cells)} | {against:.2f} | {verdict} |", flush=True)
    draw(comparisons, options.plot)
    print(f"\nWrote {options.plot}")


if __name__ == "__main__":
    main()
