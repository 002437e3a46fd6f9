"""Every `keep_every`, copies results to the scheduler's disk, so that an eviction costs only the work since.

A copy stays after Dask has released its result, until the results that rest on it have copies of their own.
"""

from __future__ import annotations

import asyncio
import math
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from amldask.node.messages import WRITES
from amldask.scheduler import dask_internals
from amldask.scheduler.base import AT_A_TIME, BaseScheduler
from amldask.scheduler.demand import any_task
from amldask.scheduler.keeper import Keeper, largest_result
from amldask.scheduler.resume import Resume

#: What a copy usually costs, in bytes a second and in seconds for each result. While tasks run, a result
#: that is quicker to compute again is not copied.
COPY_RATE = 100e6
PER_RESULT = 0.0005


class Progress(SchedulerPlugin):
    name = "amldask-progress"

    def __init__(self, scheduler: BaseScheduler, keeper: Keeper, resume: Resume) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.keeper = keeper
        self.resume = resume
        #: For each task that has finished, the seconds to compute it again, with its share of its inputs'.
        self._seconds: dict[Any, float] = {}
        #: Tasks that wrote to their node's own disk, and those after them. Their results may name the files.
        self._tied_to_node: set[Any] = set()
        self._round: asyncio.Future[None] | None = None
        self._began = self.state.now()
        scheduler.add_plugin(self)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "forgotten":
            self._seconds.pop(key, None)
            self._tied_to_node.discard(key)
        elif finish == "memory" and start == "processing":
            task = self.scheduler.tasks[key]
            seconds = dask_internals.seconds_taken(details)
            is_tied = details["metadata"].get(WRITES, {}).get("on_node")
            for source in task.dependencies:
                is_tied = is_tied or source.key in self._tied_to_node
                if source.key not in self.keeper.files:
                    seconds += self._seconds.get(source.key, 0) / len(source.dependents)
            self._seconds[key] = seconds
            if is_tied:
                self._tied_to_node.add(key)

    def restart(self, scheduler: Any) -> None:
        self._seconds.clear()
        self._tied_to_node.clear()

    def check(self) -> None:
        if self._round and not self._round.done():
            return
        period = self.state.limits.keep_every
        self.keeper.disk.tell_others()
        if period and self.state.now() - self._began >= period:
            self._began = self.state.now()
            self._round = self.scheduler.spawn_checking("keeping progress", self._keep())
        elif self.keeper.disk.progress:  # Another session may need the room.
            self._round = self.scheduler.spawn_checking("making room", self.keeper.make_room())

    async def _keep(self) -> None:
        self.resume.forget_stale()
        await self._forget_covered()
        tasks = await self._choose()
        if not tasks:
            return
        if await self.keeper.keep_progress(tasks, {task.key: self._saves(task) for task in tasks}):
            await self._forget_covered()
        else:
            self._began = -math.inf  # It goes on at the next check.

    def _saves(self, task: TaskState) -> float:
        """In seconds. Scattered data cannot be computed again at all."""
        return self._seconds.get(task.key, 0) if task.run_spec else math.inf

    async def _choose(self) -> list[TaskState]:
        """What saves the most for each byte comes first, and takes the place of copies that save less."""
        keeper = self.keeper
        held = list({task for worker in self.scheduler.workers.values() for task in worker.has_what})
        is_busy = any_task(self.scheduler, "processing")
        largest = largest_result()
        ranked: list[tuple[float, int, Any]] = []
        for start in range(0, len(held), AT_A_TIME):
            for task in held[start : start + AT_A_TIME]:
                nbytes = max(task.get_nbytes(), 1)
                is_cheap = is_busy and self._saves(task) < nbytes / COPY_RATE + PER_RESULT
                if not is_cheap and self._may_copy(task, largest):
                    ranked.append((self._saves(task) / nbytes, nbytes, task))
            await asyncio.sleep(0)
        room = keeper.disk.room(for_progress=True)[0]
        if sum(nbytes for _, nbytes, _ in ranked) > room:
            spare = [(keeper.disk.worth(file), file.nbytes, delete) for file, delete in keeper.spare()]
            room += sum(nbytes for _, nbytes, _ in spare)
            ranked = spare + ranked
        chosen = []
        for _, nbytes, item in sorted(ranked, key=lambda entry: -entry[0]):
            if nbytes <= room:
                room -= nbytes
                chosen += [item] if isinstance(item, TaskState) else []
            elif not isinstance(item, TaskState):
                item()
        return chosen

    def _may_copy(self, task: TaskState, largest: float) -> bool:
        if task.key in self.keeper.files or task.key in self._tied_to_node:
            return False
        return dask_internals.stands_for_its_task(task) and not self.keeper.obstacle(task, "", largest)

    async def _forget_covered(self) -> None:
        """Deletes the copies of released results that no loss could make Dask ask for."""
        tasks = self.scheduler.tasks
        files = self.keeper.files
        released = {key: file for key, file in files.items() if self._is_released(key)}
        if not released:
            return
        at_risk = [task for task in tasks.values() if task.state != "released" and task.key not in files]
        needed: set[Any] = set()
        while at_risk:
            for _ in range(min(len(at_risk), AT_A_TIME)):
                for source in at_risk.pop().dependencies:
                    if source.state == "released" and source.key not in needed:
                        needed.add(source.key)
                        at_risk += [] if source.key in files else [source]
            await asyncio.sleep(0)
        for key, file in released.items():
            if files.get(key) is not file or not self._is_released(key):
                continue
            if key in needed:
                self.keeper.disk.mark_as_progress(file, self._saves(tasks[key]))
            else:
                self.keeper.forget(key)

    def _is_released(self, key: Any) -> bool:
        task = self.scheduler.tasks.get(key)
        return task is None or task.state == "released"
