"""Measures the tasks, for `report` and for the adaptive pools of the project's later sessions."""

from __future__ import annotations

import asyncio
import heapq
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from amldask.model.policy import LEAST_IDLE
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.demand import UNFINISHED
from amldask.store import task_times
from amldask.store.task_times import History, KindOfTask, SlowTask, TracedTask

SLOWEST = 10
#: The trace ends at so many tasks, or inputs of tasks.
TRACED_TASKS = 200_000
TRACED_INPUTS = 2_000_000
OTHERS = "(all others)"
#: Seconds between writes.
INTERVAL = 2.0


class TaskTimes(SchedulerPlugin):
    name = "amldask-task-times"

    def __init__(self, scheduler: BaseScheduler) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.session = self.state.record.session
        task_times.forget_before(self.session, self.state.record.created)
        self._times = task_times.read_times(self.session)
        trace = task_times.read_trace(self.session)
        self._traced = len(trace)
        self._inputs = sum(len(step.inputs) for step in trace)
        self._burst = trace[-1].burst if trace else 0
        #: Where each task that Dask knows stands in the trace.
        self._places: dict[Any, int] = {}
        self._unwritten: list[TracedTask] = []
        self._has_news = False
        self._unfinished = 0
        self._pauses: list[float | None] = []
        self._idle_since: float | None = None
        self._project: str | None = None
        self._history = History()
        self._thread = ThreadPoolExecutor(1)  # One, so that writes keep their order.
        scheduler.add_plugin(self)

    @property
    def history(self) -> History:
        """From the project's earlier sessions. That is the folder of amldask.yaml, or else of `pool-up`."""
        if self._project is None:
            for wanted in [pool.wanted for pool in self.state.pools.values() if pool.wanted.spec][:1]:
                folder = os.path.dirname(wanted.config_file or "") or (wanted.spec or {}).get("directory")
                self._project = folder or ""
                self._history = task_times.read_history(self._project)
        return self._history

    @property
    def pauses(self) -> tuple[float | None, ...]:
        """Those of earlier sessions, and then this one's. With no earlier session they say too little."""
        return (*self.history.pauses, *self._pauses) if self.history.pauses else ()

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "forgotten":
            self._places.pop(key, None)
        elif finish == "memory" and start == "processing":
            self._add(key, details)
        if change := (finish in UNFINISHED) - (start in UNFINISHED):
            self._count(change)

    def _count(self, change: int) -> None:
        if not self._unfinished:
            self._burst += 1
            if self._idle_since is not None and self.state.now() - self._idle_since > LEAST_IDLE:
                self._pauses = [*self._pauses, self.state.now() - self._idle_since][-task_times.PAUSES :]
        self._unfinished = max(self._unfinished + change, 0)
        if not self._unfinished:
            self._idle_since = self.state.now()

    def restart(self, scheduler: Any) -> None:
        self._places.clear()
        self._unfinished = 0

    def _add(self, key: Any, details: dict[str, Any]) -> None:
        task = self.scheduler.tasks[key]
        seconds = dask_internals.seconds_taken(details)
        kinds = self._times.kinds
        name = task.prefix.name if task.prefix.name in kinds or len(kinds) < task_times.KINDS else OTHERS
        kind = vars(kinds.get(name) or kinds.setdefault(name, KindOfTask()))
        kind["tasks"] += 1
        kind["computing"] += seconds
        kind["log_computing"] += math.log(max(seconds, 1e-6))
        kind["moving"] += dask_internals.seconds_taken(details, ("transfer", "disk-read"))
        slowest = self._times.slowest
        if len(slowest) < SLOWEST or seconds > slowest[0].seconds:
            slow = SlowTask(seconds, str(key)[:200], str(self.scheduler.workers[details["worker"]].name))
            (heapq.heappush if len(slowest) < SLOWEST else heapq.heapreplace)(slowest, slow)
        self._has_news = True
        node = self.state.node_of.get(details["worker"])
        if self._traced < TRACED_TASKS and self._inputs < TRACED_INPUTS:
            inputs = [self._places[source.key] for source in task.dependencies if source.key in self._places]
            pool = node.job.pool.lower() if node else ""
            start = round(dask_internals.started_at(details), 4)
            self._unwritten.append(TracedTask(pool, start, round(seconds, 5), inputs, self._burst))
            self._places[key] = self._traced
            self._traced += 1
            self._inputs += len(inputs)

    async def save(self) -> None:
        """Off the event loop."""
        if not self._has_news:
            return
        self._has_news = False
        steps, self._unwritten = self._unwritten, []
        first = self._traced - len(steps)
        times = self._times.model_dump_json()
        means = {name: math.exp(kind.log_computing / kind.tasks) for name, kind in self._times.kinds.items()}
        earlier = {name: seconds for name, seconds in self.history.durations.items() if name not in means}
        history = History(durations=earlier | means, pauses=[*self.history.pauses, *self._pauses, None])
        project = self._project

        def write() -> None:
            task_times.write(self.session, times, steps, first)
            if project:
                task_times.write_history(project, history)

        await asyncio.wrap_future(self._thread.submit(write))
