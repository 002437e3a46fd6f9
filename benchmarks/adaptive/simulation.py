"""A cluster in simulated time: nodes that boot, run tasks in the order submitted, linger and bill."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from benchmarks.adaptive.workloads import SLOTS, Stage, Workload

BOOT = (180.0, 480.0)
LINGER = 120.0
#: A strategy that has not finished after this many simulated seconds never will.
GIVE_UP = 2 * 86400.0


@dataclass(eq=False)
class Machine:
    name: str
    ordered: float
    joined: bool = False
    draining: bool = False
    released: float | None = None
    busy: int = 0
    #: When it last started or finished a task, or joined.
    active: float = 0.0


@dataclass(eq=False)
class Prefix:
    """What a scheduler knows about the tasks of one prefix."""

    ready: int = 0
    waiting: int = 0
    #: When each executing task started, oldest first.
    started: dict[int, float] = field(default_factory=dict)
    finished: int = 0
    total: float = 0.0
    log_total: float = 0.0
    #: Dask's own estimate, in which each new duration counts for half. Negative until there is one.
    recent: float = -1.0

    def longest(self, now: float) -> float:
        return now - next(iter(self.started.values()), now)


@dataclass(eq=False)
class Progress:
    """One stage on its way."""

    submission: int
    index: int
    prefix: Prefix
    left: int


class Pool:
    def __init__(self, name: str, workload: Workload) -> None:
        self.name, self.slots, self.maximum = name, SLOTS[name], workload.maximum[name]
        #: Queued, joined and draining nodes.
        self.machines: list[Machine] = []
        self.queue: deque[tuple[float, Progress]] = deque()
        self.prefixes: dict[str, Prefix] = {}
        self.waiting = 0
        self.arrivals: deque[float] = deque(maxlen=10)
        #: When a task last started or finished.
        self.moved = 0.0
        #: The nth node ordered takes as long to boot under every strategy.
        self.boots = Random(f"boot {workload.name} {workload.seed} {name}")


@dataclass(frozen=True)
class Outcome:
    node_hours: float
    #: Seconds from the first submission to the last result, pauses included.
    completion: float
    #: Mean seconds from a submission to its last result.
    wait: float
    #: When each node's bill began and ended.
    bills: tuple[tuple[float, float], ...]

    @property
    def product(self) -> float:
        return self.node_hours * self.completion


class Strategy:
    """Orders and releases nodes. It acts once a second in `tick` if it `polls`, else in the other hooks."""

    polls = False

    def tick(self, sim: Simulation) -> None:
        pass

    def submitted(self, sim: Simulation, index: int) -> None:
        pass

    def slackened(self, sim: Simulation, pool: Pool) -> None:
        """A node has gone idle, or the pool's last task has started."""


class Simulation:
    def __init__(self, workload: Workload, strategy: Strategy) -> None:
        self.workload, self.strategy = workload, strategy
        self.pools = {name: Pool(name, workload) for name in workload.maximum}
        self.now = 0.0
        self.unfinished = len(workload.submissions)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._ids = itertools.count()
        self._bills: list[tuple[float, float]] = []
        self._submitted: dict[int, float] = {}
        self._completion = self._waited = 0.0

    def run(self) -> Outcome:
        """Runs until the work is done and the strategy has released every node."""
        self.later(0.0, self._submit, 0)
        if self.strategy.polls:
            self.later(0.5, self._tick)
        while self._events and self.now < GIVE_UP:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        if self._unsettled():
            return Outcome(float("inf"), float("inf"), float("inf"), ())
        hours = sum(end - start for start, end in self._bills) / 3600
        return Outcome(hours, self._completion, self._waited / len(self._submitted), tuple(self._bills))

    def later(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._ids), action, arguments))

    def order(self, pool: Pool, count: int) -> None:
        assert len(pool.machines) + count <= pool.maximum
        for _ in range(count):
            pool.machines.append(machine := Machine(f"{pool.name}-{next(self._ids)}", self.now))
            self.later(pool.boots.uniform(*BOOT), self._join, pool, machine)

    def release(self, pool: Pool, machine: Machine) -> None:
        """Ends a node as soon as its executing tasks have finished. A queued node lingers like any other."""
        machine.draining = True
        if not machine.busy:
            machine.released = self.now
            pool.machines.remove(machine)
            self._bills.append((machine.ordered, self.now + LINGER))

    def _unsettled(self) -> bool:
        return bool(self.unfinished) or any(pool.machines for pool in self.pools.values())

    def _tick(self) -> None:
        self.strategy.tick(self)
        if self._unsettled():
            self.later(1.0, self._tick)

    def _join(self, pool: Pool, machine: Machine) -> None:
        if machine.released is None:
            machine.joined, machine.active = True, self.now
            pool.arrivals.append(self.now - machine.ordered)
            self._deal(pool)

    def _submit(self, index: int) -> None:
        submissions = self.workload.submissions
        self._submitted[index] = self.now
        for stage in submissions[index].stages:
            pool = self.pools[stage.pool]
            pool.prefixes.setdefault(stage.prefix, Prefix()).waiting += len(stage.durations)
            pool.waiting += len(stage.durations)
        self.strategy.submitted(self, index)
        self._unblock(index, 0, submissions[index].stages[0])
        if index + 1 < len(submissions) and submissions[index + 1].overlaps:
            self.later(submissions[index + 1].pause, self._submit, index + 1)

    def _unblock(self, submission: int, index: int, stage: Stage) -> None:
        pool, count = self.pools[stage.pool], len(stage.durations)
        progress = Progress(submission, index, pool.prefixes[stage.prefix], count)
        pool.waiting -= count
        progress.prefix.waiting -= count
        progress.prefix.ready += count
        pool.queue.extend((duration, progress) for duration in stage.durations)
        self._deal(pool)

    def _deal(self, pool: Pool) -> None:
        """Gives ready tasks to the least busy nodes in turn, as Dask does."""
        usable = [machine for machine in pool.machines if machine.joined and not machine.draining]
        usable.sort(key=lambda machine: machine.active)
        for level in range(pool.slots):
            for machine in usable:
                if pool.queue and machine.busy == level:
                    self._start(pool, machine)
        if not pool.queue:
            self.strategy.slackened(self, pool)

    def _start(self, pool: Pool, machine: Machine) -> None:
        duration, progress = pool.queue.popleft()
        task = next(self._ids)
        machine.busy += 1
        progress.prefix.ready -= 1
        progress.prefix.started[task] = machine.active = pool.moved = self.now
        self.later(duration, self._finish, pool, machine, progress, task)

    def _finish(self, pool: Pool, machine: Machine, progress: Progress, task: int) -> None:
        prefix = progress.prefix
        duration = self.now - prefix.started.pop(task)
        prefix.finished += 1
        prefix.total += duration
        prefix.log_total += math.log(duration)
        prefix.recent = duration if prefix.recent < 0 else (prefix.recent + duration) / 2
        machine.busy -= 1
        machine.active = pool.moved = self.now
        if machine.draining:
            self.release(pool, machine)
        elif pool.queue:
            self._start(pool, machine)
        progress.left -= 1
        if not progress.left:
            self._stage_done(progress)
        if not pool.queue:
            self.strategy.slackened(self, pool)

    def _stage_done(self, progress: Progress) -> None:
        submissions, index = self.workload.submissions, progress.submission
        stages = submissions[index].stages
        if progress.index + 1 < len(stages):
            self._unblock(index, progress.index + 1, stages[progress.index + 1])
            return
        self.unfinished -= 1
        self._completion = self.now
        self._waited += self.now - self._submitted[index]
        if index + 1 < len(submissions) and not submissions[index + 1].overlaps:
            self.later(submissions[index + 1].pause, self._submit, index + 1)
