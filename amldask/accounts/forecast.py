"""The cheapest compute and number of nodes for a run, from replaying its trace on fewer or other threads."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from amldask.backends.base import Compute
from amldask.store.task_times import TracedTask
from amldask.store.timeline import Stretch

#: Shares of a worker's memory limit: at which Dask starts to spill to disk, and at which it pauses.
SPILL, PAUSE = 0.6, 0.8
#: A choice counts as about as fast if its tasks take at most so many times as long.
AS_FAST = 1.1


class Usage(NamedTuple):
    """The peaks of one pool."""

    nodes: int
    threads: int
    #: The nodes that its memory filled, and the memory of its fullest worker, in bytes and of its limit.
    memory_nodes: float
    worker_memory: int
    worker_share: float

    @classmethod
    def of(cls, pool: str, stretches: Sequence[Stretch]) -> Usage:
        loads = [stretch.pools[pool] for stretch in stretches if pool in stretch.pools]
        fields = ("nodes", "threads", "memory_nodes", "memory", "memory_share")
        return cls(*(max(getattr(load, field) for load in loads) for field in fields))


class Choice(NamedTuple):
    compute: Compute
    nodes: int
    #: How much longer than the measured run it should take.
    extra_seconds: float


def seconds_on(trace: Sequence[TracedTask], threads: Mapping[str, int]) -> float:
    """How long the tasks would take with so many threads in each pool, started in the same order."""
    bursts = groupby(enumerate(trace), key=lambda pair: pair[1].burst)
    return sum(_burst_seconds(dict(steps), threads) for _, steps in bursts)


def _burst_seconds(steps: dict[int, TracedTask], threads: Mapping[str, int]) -> float:
    followers: dict[int, list[int]] = {place: [] for place in steps}
    lacking = dict.fromkeys(steps, 0)
    for place, step in steps.items():
        for source in filter(steps.__contains__, step.inputs):
            followers[source].append(place)
            lacking[place] += 1
    ready: dict[str, list[tuple[float, int]]] = {step.pool: [] for step in steps.values()}
    free = {pool: threads.get(pool) or math.inf for pool in ready}
    for place in [place for place, number in lacking.items() if not number]:
        heapq.heappush(ready[steps[place].pool], (steps[place].start, place))
    running: list[tuple[float, int]] = []
    now = 0.0
    while True:
        for pool, queue in ready.items():
            while queue and free[pool]:
                _, place = heapq.heappop(queue)
                free[pool] -= 1
                heapq.heappush(running, (now + steps[place].seconds, place))
        if not running:
            return now
        now, place = heapq.heappop(running)
        free[steps[place].pool] += 1
        for follower in followers[place]:
            lacking[follower] -= 1
            if not lacking[follower]:
                heapq.heappush(ready[steps[follower].pool], (steps[follower].start, follower))


def cheapest(
    pool: str,
    own: Compute,
    others: Collection[Compute],
    usages: Mapping[str, Usage],
    trace: Sequence[TracedTask],
    scale: float,
    billed_seconds: float,
) -> Choice | None:
    """Of those that are about as fast, hold its memory and fit the quota. None if there is none.

    `scale` is the session's seconds of computing for each that the trace has. `billed_seconds` is how long
    the pool had nodes.
    """
    usage = usages[pool]

    @cache
    def seconds(threads: int) -> float:
        return scale * seconds_on(
            trace, {name: used.threads for name, used in usages.items()} | {pool: threads}
        )

    measured = seconds(usage.threads)
    enough = 1 + bisect_left(range(1, usage.threads), True, key=lambda n: seconds(n) <= AS_FAST * measured)
    choices = []
    for compute in [own, *(other for other in others if _is_alike(own, other, usage))]:
        threads = max(round(usage.threads / usage.nodes * _size_beside(own, compute)), 1)
        memory = usage.memory_nodes * (own.memory or 1) / (compute.memory or 1)
        nodes = max(math.ceil(enough / threads), math.ceil(memory / SPILL))
        if nodes <= min(n for n in (compute.max_nodes, compute.quota_nodes, math.inf) if n is not None):
            choices.append(Choice(compute, nodes, seconds(nodes * threads) - measured))

    def cost(choice: Choice) -> float:
        hourly = choice.compute.price.hourly if choice.compute.price else 1
        return choice.nodes * hourly * (billed_seconds + choice.extra_seconds)

    return min(choices, key=cost, default=None)


def _size_beside(own: Compute, other: Compute) -> float:
    if own.gpus:
        return (other.gpus or 0) / own.gpus
    return (other.cores or 1) / (own.cores or 1)


def _is_alike(own: Compute, other: Compute, usage: Usage) -> bool:
    """Whether it could stand in: its price is known, it is evicted no more often, and a worker would fit."""
    if not (own.price and other.price and own.memory and other.memory and own.cores and other.cores):
        return False
    if bool(own.gpus) != bool(other.gpus) or other.low_priority > own.low_priority:
        return False
    memory_for_a_thread = other.memory / own.memory / _size_beside(own, other)
    return usage.worker_share < PAUSE * memory_for_a_thread and usage.worker_memory < PAUSE * other.memory
