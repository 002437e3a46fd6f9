"""Draws each workload's billed nodes over time, above every seed's cost and time against the oracle's."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from benchmarks.adaptive.results import TARGET, Comparison

COLOURS = {"amldask": "#0072b2", "stock": "#d55e00", "fixed": "#009e73", "oracle": "#222222"}
MARKERS = {"amldask": "o", "stock": "^", "fixed": "s"}


def draw(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure(figsize=(2.5 * len(comparisons), 6), layout="constrained")
    above, below = figure.subplots(2, len(comparisons), squeeze=False, sharey="none")
    for comparison, timeline, ratios in zip(comparisons, above, below, strict=True):
        _timeline(timeline, comparison)
        _ratios(ratios, comparison)
    above[0].set_ylabel("nodes billed (first seed)")
    below[0].set_ylabel("node-hours / oracle's (every seed)")
    lines, labels = above[0].get_legend_handles_labels()
    legend = [*lines, below[0].patches[0]], [*labels, f"within {TARGET}x the oracle"]
    figure.legend(*legend, loc="outside upper center", ncols=len(labels) + 1, frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _timeline(axes: Axes, comparison: Comparison) -> None:
    run = next(iter(comparison.runs.values()))
    for name, colour in COLOURS.items():
        changes = sorted(change for start, end in run[name].bills for change in ((start, 1), (end, -1)))
        minutes = [0.0, *(moment / 60 for moment, _ in changes)]
        nodes = [0, *accumulate(step for _, step in changes)]
        style = {"linewidth": 2.2, "zorder": 3} if name == "amldask" else {"linewidth": 1.0}
        axes.step(
            minutes, nodes, "--" if name == "oracle" else "-", where="post", color=colour, label=name, **style
        )
    axes.set(title=comparison.name, xlabel="minutes", ylim=(0, None))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _ratios(axes: Axes, comparison: Comparison) -> None:
    axes.add_patch(Rectangle((0.01, 0.01), TARGET - 0.01, TARGET - 0.01, color="#e6e6e6", zorder=0))
    for name in reversed(MARKERS):
        points = comparison.ratios(name, "completion"), comparison.ratios(name, "node_hours")
        axes.scatter(*points, s=12, color=COLOURS[name], marker=MARKERS[name], alpha=0.6, linewidths=0)
    axes.set(xlabel="time / oracle's", yscale="log", xlim=(0.3, 1.9), ylim=(0.5, 64))
    axes.set_yticks([2**power for power in range(7)], [str(2**power) for power in range(7)])
    axes.yaxis.set_minor_locator(NullLocator())
