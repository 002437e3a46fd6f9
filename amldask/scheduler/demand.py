"""Counts unfinished tasks by prefix and by what they need, as they change, so no step scans them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from amldask.model.policy import Work
from amldask.node.evaluation import PROTOCOL

#: The resources that a task needs, or None if it is tied to workers or hosts, which no new node can be.
Needs = tuple[tuple[str, float], ...] | None
Kind = tuple[str, Needs]
#: What an item of a DaskManager needs. Every worker has one of it.
WORKER = "a whole worker"
UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})


def any_task(scheduler: Any, state: str) -> bool:
    return any(group.states[state] for group in scheduler.task_groups.values())


def manager_backlog(scheduler: Any) -> list[tuple[int, list[float], float | None]]:
    """Of each DaskManager map: the items that wait, how long those running have, and the mean."""
    manager = scheduler.plugins.get(PROTOCOL)
    return manager.backlog() if manager else []


def runs_map(scheduler: Any, task: Any) -> bool:
    return task.key in getattr(scheduler.plugins.get(PROTOCOL), "lanes", ())


def stop_maps(scheduler: Any, why: str) -> None:
    """The dispatcher is that of the first client to map, which may be of an earlier release."""
    if give_up := getattr(scheduler.plugins.get(PROTOCOL), "give_up", None):
        give_up(why)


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

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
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
                self.moved[old[0][1]] = time.time()
        if finish in UNFINISHED:
            task = self.scheduler.tasks[key]
            new = self._tasks[key] = (task.prefix.name, needs_of(task)), finish == "waiting"
            self._counts[new] += 1

    def work(self) -> dict[Needs, list[Work]]:
        """What is executing is known from heartbeats, so the shortest tasks only ever show as ready."""
        now = time.time()
        running: dict[Kind, list[float]] = {}
        for worker in self.scheduler.workers.values() if self._tasks else ():
            for task, seconds in worker.executing.items():
                if task.processing_on is worker and task.key in self._tasks:
                    running.setdefault(self._tasks[task.key][0], []).append(seconds + now - worker.last_seen)
        found: dict[Needs, list[Work]] = {}
        for kind in {kind for kind, _ in self._counts}:
            prefix, times = self.scheduler.task_prefixes[kind[0]], running.get(kind, [])
            mean = prefix.duration_average if prefix.duration_average >= 0 else None
            ready = self._counts[kind, False] - len(times)
            work = Work(ready, self._counts[kind, True], len(times), mean, max(times, default=0.0))
            found.setdefault(kind[1], []).append(work)
        for ready, times, mean in manager_backlog(self.scheduler):
            found.setdefault(((WORKER, 1),), []).append(
                Work(ready, 0, len(times), mean, max(times, default=0.0))
            )
            self.moved[((WORKER, 1),)] = now - min(times, default=0.0)
        for need, items in getattr(self.scheduler.plugins.get(PROTOCOL), "moved", list)():
            found.setdefault((need,), []).append(Work(items, 0, 0, None, 0.0))
        if self.scheduler.scattering and not self.scheduler.running:
            found.setdefault((), []).append(Work(1, 0, 0, None, 0.0))
        self.moved = {needs: self.moved.get(needs, now) for needs in found}
        return found
