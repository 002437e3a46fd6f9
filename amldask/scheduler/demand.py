"""Counts unfinished tasks by prefix and by what they need, as they change, so no step scans them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from distributed.diagnostics.plugin import SchedulerPlugin

from amldask.model.policy import Work, starting_estimate
from amldask.model.pool import Phase, Pool
from amldask.node.evaluation import PROTOCOL

#: The resources that a task needs, or None if it is tied to workers or hosts, which no new node can be.
Needs = tuple[tuple[str, float], ...] | None
Kind = tuple[str, Needs]
#: What an item of a DaskManager needs. Every worker has one of it.
WORKER = "a whole worker"
UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})


def any_task(scheduler: Any, state: str) -> bool:
    return any(group.states[state] for group in scheduler.task_groups.values())


class Maps(Protocol):
    """What the scheduler uses of a DaskManager's dispatcher, which the first client to map has sent it."""

    def backlog(self) -> list[tuple[int, list[float], float | None]]:
        """Of each map: the items that wait, how long those running have, and the mean."""

    def moved(self) -> list[tuple[tuple[str, float], int]]:
        """How many items wait for a larger worker, by the resource that such a worker has."""

    def runs(self, key: Any) -> bool: ...

    def occupies(self, address: str) -> bool: ...

    def give_up(self, why: str) -> None: ...


def dispatcher(scheduler: Any) -> Maps | None:
    return scheduler.plugins.get(PROTOCOL)


def manager_backlog(scheduler: Any) -> list[tuple[int, list[float], float | None]]:
    maps = dispatcher(scheduler)
    return maps.backlog() if maps else []


def runs_map(scheduler: Any, task: Any) -> bool:
    maps = dispatcher(scheduler)
    return bool(maps and maps.runs(task.key))


def stop_maps(scheduler: Any, why: str) -> None:
    if maps := dispatcher(scheduler):
        maps.give_up(why)


def needs_of(task: Any) -> Needs:
    if (task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions:
        return None
    return tuple(sorted(task.resource_restrictions.items())) if task.resource_restrictions else ()


def _offered(offers: Mapping[str, float], name: str) -> float:
    return 1 if name == WORKER else offers.get(name, -1)


def can_run(offers: Mapping[str, float], needs: Needs) -> bool:
    return needs is not None and all(_offered(offers, name) >= amount for name, amount in needs)


def slots(offers: Mapping[str, float], threads: int, needs: Needs) -> int:
    """Such tasks that one worker runs at once."""
    if not can_run(offers, needs):
        return 0
    return int(min([threads, *(_offered(offers, name) / amount for name, amount in needs or () if amount)]))


class Demand(SchedulerPlugin):
    name = "amldask-demand"

    def __init__(self, scheduler: Any, clock: Callable[[], float]) -> None:
        self.scheduler = scheduler
        self.now = clock
        #: When a task with these needs last started or finished.
        self.moved: dict[Needs, float] = {}
        self._tasks: dict[Any, tuple[Kind, bool]] = {}
        self._counts: Counter[tuple[Kind, bool]] = Counter()
        for key, task in scheduler.tasks.items():
            self.transition(key, task.state, task.state)
        scheduler.add_plugin(self)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if old := self._tasks.pop(key, None):
            self._counts[old] -= 1
            if not self._counts[old]:
                del self._counts[old]
            if "processing" in (start, finish):
                self.moved[old[0][1]] = self.now()
        if finish in UNFINISHED:
            task = self.scheduler.tasks[key]
            new = self._tasks[key] = (task.prefix.name, needs_of(task)), finish == "waiting"
            self._counts[new] += 1

    def work(self, earlier: Mapping[str, float] | None = None) -> dict[Needs, list[Work]]:
        """What is executing is known from heartbeats, so the shortest tasks only ever show as ready.

        `earlier` has the typical durations of the project's earlier sessions, by prefix.
        """
        now = self.now()
        running: dict[Kind, list[float]] = {}
        for worker in self.scheduler.workers.values() if self._tasks else ():
            for task, seconds in worker.executing.items():
                if task.processing_on is worker and task.key in self._tasks:
                    since_heartbeat = time.time() - worker.last_seen
                    running.setdefault(self._tasks[task.key][0], []).append(seconds + since_heartbeat)
        found: dict[Needs, list[Work]] = {}
        for kind in {kind for kind, _ in self._counts}:
            prefix, times = self.scheduler.task_prefixes[kind[0]], running.get(kind, [])
            longest = max(times, default=0.0)
            mean: float | None = prefix.duration_average
            if prefix.duration_average < 0:
                mean = starting_estimate((earlier or {}).get(kind[0]), max(longest, prefix.max_exec_time))
            ready = self._counts[kind, False] - len(times)
            work = Work(ready, self._counts[kind, True], len(times), mean, longest)
            found.setdefault(kind[1], []).append(work)
        for ready, times, mean in manager_backlog(self.scheduler):
            found.setdefault(((WORKER, 1),), []).append(
                Work(ready, 0, len(times), mean, max(times, default=0.0))
            )
            self.moved[((WORKER, 1),)] = now - min(times, default=0.0)
        maps = dispatcher(self.scheduler)
        for need, items in maps.moved() if maps else ():
            found.setdefault((need,), []).append(Work(items, 0, 0, None, 0.0))
        if self.scheduler.scattering and not self.scheduler.running:
            found.setdefault((), []).append(Work(1, 0, 0, None, 0.0))
        self.moved = {needs: self.moved.get(needs, now) for needs in found}
        return found

    def needed(self, pools: Iterable[Pool]) -> list[Pool]:
        """For each kind of task, as few pools as run all that are ready at once. GPUs come only for need."""
        pools = sorted(pools, key=preference)
        needed = []
        for needs, work in self.work().items():
            able = [pool for pool in pools if can_run(pool.offers, needs)]
            tasks = sum(kind.ready + kind.running for kind in work)
            for pool in [pool for pool in able if "GPU" not in pool.offers] or able:
                if tasks > 0:
                    needed.append(pool)
                    processes, threads, _ = pool.layout or (1, 1, 0)
                    tasks -= pool.target.maximum * processes * slots(pool.offers, threads, needs)
        return needed


def preference(pool: Pool) -> tuple[Any, ...]:
    """First a pool that works, then one that is awake, one of a fixed size, and the cheapest."""
    return bool(pool.given_up), pool.phase is Phase.ASLEEP, pool.wanted.adaptive, pool.wanted.price or (0,)
