"""Decides how an adaptive pool should change size. Pure: a view of the pool goes in, a decision comes out.

Every delay is a multiple of the *arrival time*, which is how long this pool's nodes take from submit to
join, so one set of rules serves nodes that take seconds and nodes that take minutes.
`docs/concepts/adaptive.md` explains the rules and measures them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import median

from amldask.model.words import count

#: The arrival time in seconds until a node has been seen to join.
PRIOR_ARRIVAL = 300.0
#: Jobs in a row that may crash before the pool stops replacing them.
CRASH_LIMIT = 3
#: No node is given up after fewer idle seconds than this, however quickly nodes arrive.
LEAST_IDLE = 6.0

# In arrival times.
HORIZON = 2.4  # Enough nodes are bought to finish the known work within this.
IDLE = 0.05  # Any node may idle this long.
LAST_IDLE = 1.0  # The last node may idle this long, the last but one a quarter as long, then a ninth.
BLOCKED_IDLE = 1.0  # Any node may idle this long while tasks have yet to start.
LOAD_WINDOW = 2.0  # Load is averaged over this.
RETURN_COST = 1.5  # To give up the last node and buy it again is as bad as to let it idle this long.

#: Tasks of unknown length that could fill `n` nodes get `HEDGE * n ** HEDGE_POWER` of them.
HEDGE, HEDGE_POWER = 0.11, 0.75
#: The same for tasks that wait on another pool. A stage that needs a pool of its own is seldom a light one.
BLOCKED_HEDGE = 1.0
#: Slots kept for each one that the average load fills.
HEADROOM = 1.5
#: Shares of its memory: a pool grows above the first, and shrinks only if that leaves it below the second.
MEMORY_HIGH, MEMORY_LOW = 0.7, 0.6


@dataclass(frozen=True)
class Work:
    """One task prefix that the pool can run."""

    #: Tasks that could run but are not executing.
    ready: int
    #: Tasks blocked on their dependencies.
    waiting: int
    #: Tasks executing.
    running: int
    #: The mean duration of those that have finished, or else `starting_estimate`.
    seconds: float | None
    #: How long the longest one still executing has run.
    longest: float


@dataclass(frozen=True)
class NodeView:
    """One one-node job."""

    job: str
    #: Seconds since it was submitted.
    age: float
    #: Whether its workers have joined. Until then it is *queued*.
    joined: bool
    draining: bool = False
    #: Tasks assigned to it.
    busy: int = 0
    #: Seconds since it last had a task, or joined.
    idle_for: float = 0.0
    #: Bytes that it holds, spilled ones too.
    stored: int = 0
    #: Whether it is in a shuffle or holds an actor.
    pinned: bool = False


@dataclass(frozen=True)
class PoolView:
    """All that the policy knows about one pool at one moment."""

    minimum: int
    #: Already capped by the cluster's maximum and the quota. It wins over `minimum`.
    maximum: int
    #: Tasks that one node runs at once.
    slots: int
    #: Bytes of memory on one node, or 0 if not known yet.
    memory: int
    nodes: tuple[NodeView, ...]
    work: tuple[Work, ...]
    #: Recent times from submit to join.
    arrivals: tuple[float, ...] = ()
    #: Slots outside this pool's nodes that also run this work.
    other_slots: int = 0
    #: Free bytes on workers outside this pool.
    other_room: int = 0
    #: Jobs in a row that crashed.
    crashes: int = 0
    #: Why a limit (idle, lifetime, budget) forbids buying, even the minimum.
    halted: str | None = None
    #: Node-seconds left in the budget.
    affordable_seconds: float | None = None
    #: The recent mean of tasks executing, which is `smooth_load` of the previous view. Without it, a
    #: trickle of tasks that Dask deals out in turn keeps every node from ever looking idle.
    load: float | None = None
    #: The largest `seconds_left` among the other pools that have work. With it, a pool at zero orders nodes
    #: for its blocked tasks so that they arrive as those tasks become ready.
    upstream: float | None = None
    #: Seconds since a task of this work last started or finished. With it, slots that are all held by tasks
    #: far slower than their prefix's mean are not expected to come free at any moment.
    stalled_for: float = 0.0
    #: Seconds from running out of tasks to the next one, in the project's earlier sessions and this one. None
    #: where a session ended instead. They replace `LAST_IDLE`.
    pauses: tuple[float | None, ...] = ()


@dataclass(frozen=True)
class Adjustment:
    """What to do now. A reason with no action says why the policy is holding back."""

    buy: int = 0
    #: Joined nodes to empty and then end.
    drain: tuple[str, ...] = ()
    #: Queued nodes to end.
    cancel: tuple[str, ...] = ()
    reason: str = ""


def decide(view: PoolView) -> Adjustment:
    """The next step for one pool. It never buys and gives up nodes in the same decision."""
    pool = _Pool(view)
    if len(pool.live) > view.maximum:
        return _trim(pool)
    wanted, why = _wanted(pool)
    if wanted > len(pool.live):
        growth = _grow(pool, wanted, why)
        if growth.buy:
            return growth
        shrinkage = _shrink(pool, pool.floor)  # A pool that may not grow can still have nodes to spare.
        return shrinkage if shrinkage.drain or shrinkage.cancel else growth
    return _shrink(pool, pool.floor)


def seconds_left(view: PoolView) -> float | None:
    """When the pool's present and queued nodes should have done its work, or None if that cannot be told."""
    pool = _Pool(view)
    if not pool.unfinished:
        return 0.0
    if not pool.measured or not (supply := sorted(pool.supply())):
        return None
    backlog, slots, committed = pool.backlog(), 0.0, 0.0
    finish = math.inf
    for start, free in supply:
        if start >= finish:
            break
        slots += free
        committed += start * free
        finish = (backlog + committed) / slots
    return max([finish, *(pool.hold(work) for work in view.work if work.running)])


def holds_only_data(view: PoolView) -> bool:
    """Whether the pool would drop to zero, but for results that no other pool has room for."""
    pool = _Pool(view)
    if pool.floor or pool.unfinished or pool.stored <= view.other_room:
        return False
    return all(
        node.joined and not (node.draining or node.busy) and _spare(pool, node, 1) for node in view.nodes
    )


def smooth_load(view: PoolView, elapsed: float) -> float:
    """The `load` for the next view, which is taken `elapsed` seconds after this one."""
    pool = _Pool(view)
    if view.load is None:
        return float(pool.running)
    return pool.running + (view.load - pool.running) * math.exp(-elapsed / pool.window)


class _Pool:
    """A view, with the sums and estimates that the rules share."""

    def __init__(self, view: PoolView) -> None:
        self.view = view
        self.slots = max(view.slots, 1)
        self.live = [node for node in view.nodes if not node.draining]
        self.joined = [node for node in self.live if node.joined]
        self.queued = [node for node in self.live if not node.joined]
        self.ready = sum(work.ready for work in view.work)
        self.waiting = sum(work.waiting for work in view.work)
        self.running = sum(work.running for work in view.work)
        self.unstarted = self.ready + self.waiting
        self.unfinished = self.unstarted + self.running
        self.stored = sum(node.stored for node in view.nodes)
        self.floor = 0 if view.halted else min(view.minimum, view.maximum)
        #: Whether any of the work still to do has shown how long it takes.
        self.measured = any(
            work.running or (work.seconds is not None and work.ready + work.waiting) for work in view.work
        )
        self.arrival = self._arrival()
        self.window = max(LOAD_WINDOW * self.arrival, 5 * LEAST_IDLE)

    def _arrival(self) -> float:
        if not self.view.arrivals:
            return PRIOR_ARRIVAL
        seen = median(self.view.arrivals)
        # The quickest nodes of an order report first, so those still out count too. The cap keeps a job that
        # is stuck in the queue from stretching every delay without end.
        late = [min(node.age * 1.5, 2 * seen) for node in self.queued if node.age > seen]
        return max(median([*self.view.arrivals, *late]), 1.0)

    def duration(self, work: Work) -> float:
        """Seconds that a task not yet started should take. One never seen to run counts for almost none."""
        return max(2 * work.longest if work.seconds is None else work.seconds, 1e-3)

    def hold(self, work: Work) -> float:
        """Seconds for which an executing task should keep its slot."""
        duration = self.duration(work)
        return max(duration - min(work.longest, duration) / 2, self.view.stalled_for)

    def backlog(self) -> float:
        """Slot-seconds of work not yet started."""
        return sum((work.ready + work.waiting) * self.duration(work) for work in self.view.work)

    def supply(self) -> list[tuple[float, float]]:
        """Pairs of a time from now and the number of slots that should come free then."""
        present = len(self.joined) * self.slots + self.view.other_slots
        share = min(1.0, present / self.running) if self.running else 0.0  # Draining nodes run the rest.
        supply = [(self.hold(work), work.running * share) for work in self.view.work]
        supply.append((0.0, present - self.running))
        supply += [(max(self.arrival - node.age, 0.0), self.slots) for node in self.queued]
        return [(start, free) for start, free in supply if free > 0]

    def nodes_for(self, tasks: float) -> int:
        """The nodes needed, beside the slots elsewhere, to run this many tasks at once."""
        return max(math.ceil((tasks - self.view.other_slots) / self.slots), 0)

    def fits_without(self, leaving: list[NodeView], share: float) -> bool:
        """Whether the data of these nodes, and of those already draining, has somewhere to go."""
        staying = len(self.joined) - len(leaving)
        moving = sum(node.stored for node in self.view.nodes if node.draining or node in leaving)
        kept = self.stored - min(moving, self.view.other_room)
        if not self.view.memory:
            return staying > 0 or kept == 0
        return kept <= share * self.view.memory * staying


def _wanted(pool: _Pool) -> tuple[int, str]:
    """The most nodes that any rule calls for, and that rule's reason."""
    view = pool.view
    calls = [(min(view.minimum, view.maximum), f"the pool's minimum is {view.minimum}")]
    if view.memory and pool.stored:
        needed = math.ceil(pool.stored / (MEMORY_HIGH * view.memory))
        calls.append((needed, f"its data fills {pool.stored / view.memory:.1f} nodes' memory"))
    if not pool.joined and not view.other_slots:
        if pool.ready:
            why = f"no worker can run {count(pool.ready, 'ready task')}"
            calls.append((1 if pool.measured else _hedge(pool, pool.ready, HEDGE), why))
        elif pool.waiting and view.upstream is not None and view.upstream <= pool.arrival:
            why = f"{count(pool.waiting, 'blocked task')} should be ready in {_time(view.upstream)}"
            calls.append((_hedge(pool, pool.waiting, BLOCKED_HEDGE), why))
    if extra := _extra_for_backlog(pool):
        why = (
            f"{count(pool.unstarted, 'task')}, {_time(pool.backlog())} of work, would outlast "
            f"the {_time(pool.arrival)} that a node takes to come"
        )
        calls.append((len(pool.live) + extra, why))
    return max(calls, key=lambda call: call[0])


def _hedge(pool: _Pool, tasks: int, boldness: float) -> int:
    """Nodes for tasks of unknown length: a hedge, since learning their length takes a whole arrival time."""
    return max(int(boldness * (tasks / pool.slots) ** HEDGE_POWER), 1)


def _extra_for_backlog(pool: _Pool) -> int:
    """Further nodes that would finish the work within the horizon, and that would each find some left."""
    # Blocked tasks add to the work but not to its width: they may be one long chain.
    width = pool.nodes_for(pool.ready + pool.running) - len(pool.live)
    if not pool.ready or width <= 0:
        return 0
    if any(not node.busy and node.idle_for >= LEAST_IDLE for node in pool.joined):
        return 0  # The ready tasks are tied to other workers, or this node would have been given some.
    backlog, supply, horizon = pool.backlog(), pool.supply(), HORIZON * pool.arrival
    undone = backlog - sum(free * max(horizon - start, 0.0) for start, free in supply)
    for_horizon = math.ceil(undone / (pool.slots * (horizon - pool.arrival)))
    each = backlog / pool.unstarted
    begun = sum(free * math.ceil(max(pool.arrival - start, 0.0) / each) for start, free in supply)
    return max(min(width, for_horizon, math.ceil((pool.unstarted - begun) / pool.slots)), 0)


def _grow(pool: _Pool, wanted: int, why: str) -> Adjustment:
    """Buys towards `wanted` as far as the limits allow."""
    view, have = pool.view, len(pool.live)
    if view.halted:
        return Adjustment(reason=f"Buying nothing: {view.halted.rstrip('.')}.")
    if view.crashes >= CRASH_LIMIT:
        return Adjustment(reason=f"Buying nothing: the last {view.crashes} jobs crashed; see their logs.")
    limits = [(view.maximum - len(view.nodes), f"the pool may have at most {count(view.maximum, 'node')}")]
    if view.crashes and not pool.joined:
        limits.append((1 - len(pool.queued), "a job crashed, so one node must join before more are tried"))
    if view.affordable_seconds is not None:
        # A node that the budget would end soon after it joins is all cost. The first, or the minimum, is the
        # only way to get anything done, so it is bought while any budget is left.
        essential = max(pool.floor, 1) if view.affordable_seconds > 0 else 0
        affordable = int(view.affordable_seconds / (HORIZON * pool.arrival))
        limits.append((max(affordable, essential) - have, "the budget would not cover more"))
    room, limit = min(limits, key=lambda pair: pair[0])
    if room <= 0:
        return Adjustment(reason=f"Buying nothing: {limit}.")
    if room < wanted - have:
        return Adjustment(buy=room, reason=f"Buying {count(room, 'node')}: {why}, and {limit}.")
    return Adjustment(buy=wanted - have, reason=f"Buying {count(wanted - have, 'node')}: {why}.")


def _trim(pool: _Pool) -> Adjustment:
    """Comes down to a maximum that has been lowered: queued nodes first, then the least busy."""
    excess = len(pool.live) - pool.view.maximum
    cancel = sorted(pool.queued, key=lambda node: node.age)[:excess]
    drain: list[NodeView] = []
    for node in sorted(pool.joined, key=lambda node: (node.busy, node.stored)):
        if len(cancel) + len(drain) < excess and not node.pinned and pool.fits_without([*drain, node], 1.0):
            drain.append(node)
    above = f"above the maximum of {pool.view.maximum}"
    if not cancel and not drain:
        return Adjustment(reason=f"Staying {above}: the nodes are pinned or their data fits nowhere else.")
    reason = f"Giving up {count(len(cancel) + len(drain), 'node')}: the pool is {above}."
    return Adjustment(drain=_jobs(drain), cancel=_jobs(cancel), reason=reason)


def _shrink(pool: _Pool, floor: int) -> Adjustment:
    """Gives up what the pool can spare: queued nodes that no task awaits, else idle ones."""
    if cancel := _unwanted_queued(pool, floor):
        reason = f"Cancelling {count(len(cancel), 'queued node')}: no task is left to start."
        return Adjustment(cancel=_jobs(cancel), reason=reason)
    keep = max(floor, 1 if pool.unfinished else 0)
    idle = sorted((node for node in pool.joined if not node.busy), key=lambda n: (n.stored, -n.idle_for))
    # While tasks are ready, one idle node stays as the evidence that buying more would not help them.
    most = min(len(pool.joined) - keep, len(idle) - 1 if pool.ready else len(idle))
    drain: list[NodeView] = []
    why = held = ""
    for node in idle:
        if len(drain) >= most:
            break
        if not (spare := _spare(pool, node, rank=len(pool.joined) - len(drain))):
            continue
        if node.pinned:
            held = f"Keeping {node.job}: it is in a shuffle or holds an actor."
        elif not pool.fits_without([*drain, node], MEMORY_LOW):
            held = f"Keeping {node.job}: the pool's data would not fit without it."
        else:
            drain.append(node)
            why = why or spare
    if drain:
        return Adjustment(drain=_jobs(drain), reason=f"Draining {count(len(drain), 'node')}: {why}.")
    return Adjustment(reason=held)


def _unwanted_queued(pool: _Pool, floor: int) -> list[NodeView]:
    """Queued nodes to cancel, newest first. None while a task has yet to start, nor just after the order."""
    delay = max(IDLE * pool.arrival, LEAST_IDLE)
    if pool.unstarted or (pool.joined and all(n.busy or n.idle_for < delay for n in pool.joined)):
        return []
    for_memory = math.ceil(pool.stored / (MEMORY_LOW * pool.view.memory)) if pool.view.memory else 0
    surplus = len(pool.live) - max(floor, for_memory, 1 if pool.unfinished else 0)
    overdue = sorted((node for node in pool.queued if node.age >= delay), key=lambda node: node.age)
    return overdue[: max(surplus, 0)]


def _spare(pool: _Pool, node: NodeView, rank: int) -> str:
    """Why this idle node could go when it is one of `rank` that remain, or nothing if it should stay."""
    view = pool.view
    last_idle = _best_wait(view.pauses, round(pool.arrival)) / pool.arrival if view.pauses else LAST_IDLE
    arrivals = max(IDLE, last_idle / rank**2, BLOCKED_IDLE if pool.unstarted else 0.0)
    if node.idle_for >= max(0.0 if view.halted else arrivals * pool.arrival, LEAST_IDLE):
        return f"idle for {_time(node.idle_for)}"
    if view.load is not None and not pool.unstarted and node.age >= pool.arrival + pool.window:
        needed = max(pool.nodes_for(HEADROOM * max(view.load, pool.running)), 1)
        if rank > needed:
            return f"{view.load:.1f} tasks have been executing on average, which {needed} can carry"
    return ""


@lru_cache(8)
def _best_wait(pauses: tuple[float | None, ...], arrival: float) -> float:
    """The seconds of idling that would have cost the least over these pauses."""

    def cost(wait: float) -> float:
        idled = sum(wait if pause is None else min(pause, wait) for pause in pauses)
        return idled + RETURN_COST * arrival * sum(pause is not None and pause > wait for pause in pauses)

    return min([0.0, *(pause for pause in pauses if pause is not None)], key=cost)


def starting_estimate(earlier: float | None, longest: float) -> float | None:
    """For tasks of which none has finished: what was typical earlier, until one has run twice as long."""
    return earlier if earlier is not None and longest <= 2 * earlier else None


def _jobs(nodes: list[NodeView]) -> tuple[str, ...]:
    return tuple(node.job for node in nodes)


def _time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
