"""Numbers and settings as messages give them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from amldask.node.layout import Layout
from amldask.settings.layers import flag
from amldask.settings.values import Budget

#: Tells the user something that is not a result.
Say = Callable[[str], None]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    """In the units that settings take: 45s, 30m, 1h30m, 2d4h."""
    whole = max(round(seconds), 0)
    for size, unit, lesser_size, lesser in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if whole >= size:
            rest = whole % size // lesser_size
            return f"{whole // size}{unit}" + (f"{rest}{lesser}" if rest else "")
    return f"{whole}s"


def amount(number: float) -> str:
    """Hours or money: two decimals, and more where those would show nothing."""
    return f"{number:,.{4 if 0 < number < 0.01 else 2}f}"


def size(number: float) -> str:
    unit, scale = next(
        pair
        for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("bytes", 1))
        if max(number, 1) >= pair[1]
    )
    return f"{round(number / scale, 1):g} {unit}"


def setting(key: str, value: Any) -> str:
    """A stored value, such as "--lifetime: 8h". Of variables and a prologue it shows no more than names."""
    if value in ([], {}):
        text = "none"
    elif key == "prologue":
        text = count(len(value), "line")
    elif value is None:
        text = "off" if key.endswith(("lifetime", "budget", "timeout", "_after", "_every")) else "auto"
    elif key.endswith(("lifetime", "timeout", "_after", "_every")):
        text = duration(value)
    elif key == "keep_limit":
        text = size(value) if value else "off"
    elif key == "budget":
        text = str(Budget(*value))
    elif isinstance(value, dict) and key != "env":
        text = " ".join(f"{name}={item}" for name, item in value.items())
    else:
        text = " ".join(map(str, value)) if isinstance(value, list | dict) else str(value)
    return f"{flag(key)}: {text}"


def some(names: Collection[Any]) -> str:
    """The first few, and how many more there are."""
    ordered = sorted(map(str, names))
    more = f" and {len(ordered) - 3:,} more" if len(ordered) > 3 else ""
    return ", ".join(ordered[:3]) + more


def held_by_old_code(keys: Collection[Any]) -> str:
    return (
        "Your code has changed, and what the earlier code made is still held under the same key: "
        f"{some(keys)}. Release the old futures or collection first (`del` them, or unpublish the dataset), "
        "or give the work a new key: another `key=`, or build the collection again with a client from "
        "amldask.connect()."
    )


def shape(nodes: int, layout: Layout | None, processes: int | None = None) -> str:
    """Such as "2 nodes x 8 processes x 4 threads = 16 workers, 15 GiB each".

    `processes` is what the user asked of each node, for when the rest of the layout is not known.
    """
    if layout is None and processes:
        return f"{count(nodes, 'node')} x {count(processes, 'process')}"
    if layout is None:
        return f"{count(nodes, 'node')}, each to be split into processes when it boots"
    parts = count(nodes, "node"), count(layout.processes, "process"), count(layout.threads, "thread")
    memory = f"{size(layout.memory)} each" if layout.memory else "no memory limit"
    return f"{' x '.join(parts)} = {count(nodes * layout.processes, 'worker')}, {memory}"


def not_moved(what: str, obstacle: str) -> str:
    return (
        f"Nothing was ended, since the data of {what} could not be moved: {obstacle.rstrip('.')}. "
        "Release the results or add another pool first; `amldask down --keep-scheduler` ends all pools "
        "regardless."
    )
