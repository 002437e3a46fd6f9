"""Azure ML ends only whole jobs, so a pool can shrink only to a size that some of its jobs add up to."""

from __future__ import annotations

from collections.abc import Mapping


def jobs_to_drop(nodes: Mapping[str, int], excess: int) -> list[str] | None:
    """Jobs that hold exactly `excess` nodes, preferring those listed first, or None if no choice does."""
    choices: dict[int, list[str]] = {0: []}
    for name, size in nodes.items():
        for total, chosen in list(choices.items()):
            if total + size <= excess and total + size not in choices:
                choices[total + size] = [*chosen, name]
    return choices.get(excess)
