"""Keeps new work from being answered by what earlier code made under the same key."""

from __future__ import annotations

import pickle
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import cloudpickle
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from amldask.errors import AmlDaskError
from amldask.model.graphs import computes
from amldask.model.words import held_by_old_code
from amldask.scheduler import dask_internals
from amldask.software.code.reach import Reach

if TYPE_CHECKING:
    from amldask.scheduler.server import SessionScheduler


class OutdatedResults(SchedulerPlugin):
    name = "amldask-outdated"

    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler = scheduler
        #: The tasks that were known when the code last changed.
        self._keys: set[Any] = set()
        #: The modules through which a task may reach code that has changed.
        self._names: set[str] = set()
        #: For each client, keys of a refused graph. It would otherwise use the old results as new ones.
        self._refused: dict[str, set[Any]] = {}
        scheduler.add_plugin(self)
        scheduler.graph_checks.append(self.check)
        scheduler.handlers["amldask_unreadable"] = self.fail_waiters

    def mark(self, names: Collection[str], only_errors: bool) -> None:
        """A module that is only added changes no result, but may be what a failed task lacked."""
        tasks = self.scheduler.tasks
        self._names.update(names)
        self._keys.update(key for key, task in tasks.items() if task.state == "erred" or not only_errors)

    @contextmanager
    def reading_failed_tasks_again(self) -> Iterator[None]:
        """Around a change of the scheduler's modules, so that `retry` runs the new code."""
        pickled: dict[TaskState, bytes | None] = {}
        pending = [task for task in self.scheduler.tasks.values() if task.state == "erred"]
        while pending:
            task = pending.pop()
            if task not in pickled and task.state != "memory":
                pickled[task] = None
                pending += task.dependencies
                with suppress(Exception):
                    pickled[task] = cloudpickle.dumps(task.run_spec)
        yield
        for task, content in pickled.items():
            with suppress(Exception):  # Its function is gone, so it stays as it was.
                task.run_spec = pickle.loads(content) if content else task.run_spec

    def check(self, graph: dict[Any, Any], wanted: Collection[Any], client: str) -> None:
        """Raises for a graph that would get an old result or error. Tasks with neither are replaced."""
        if not self._keys:
            return
        tasks, refused = self.scheduler.tasks, self._refused.get(client, set())
        again = [key for key in self._keys.intersection(graph) if computes(graph, key)]
        held = [
            key for key in again if tasks[key].state != "released" or not _has_same_inputs(tasks[key], graph)
        ]
        reach = Reach(self._names)
        old = reach.among(held, graph, lambda key: (tasks[key].type or "") if key in tasks else "")
        old += [key for key in set(held).difference(old) if reach.of_value(tasks[key].run_spec)]
        if refused:
            old += (
                refused
                & self._keys
                & {*wanted, *(key for task in graph.values() for key in task.dependencies)}
            )
        if old:
            self._refused.setdefault(client, set()).update(self._keys.intersection(wanted))
            raise AmlDaskError(held_by_old_code(old))
        for key in set(again).difference(held):
            tasks[key].run_spec = graph[key]
            self._keys.discard(key)

    def fail_waiters(self, worker: str, key: Any, problem: str) -> None:
        """A worker's word that it cannot unpickle a result. Dask would leave its tasks waiting."""
        task, reader = self.scheduler.tasks.get(key), self.scheduler.workers.get(worker)
        if task and reader:
            message = (
                f"The held result {key} cannot be read by the code that the nodes now run: {problem}. "
                "Restore what it needs and reload, or compute it again."
            )
            waiters = reader.processing.intersection(task.waiters or ())
            dask_internals.fail(
                self.scheduler, waiters, pickle.dumps(AmlDaskError(message)), message, worker=worker
            )
            for waiter in waiters:
                stimulus = f"amldask-unreadable-{time.time()}"
                self.scheduler.worker_send(
                    worker, {"op": "free-keys", "keys": [waiter.key], "stimulus_id": stimulus}
                )

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "forgotten":
            self._keys.discard(key)
            for refused in self._refused.values():
                refused.discard(key)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._refused.pop(client, None)

    def restart(self, scheduler: Any) -> None:
        self._keys.clear()
        self._refused.clear()


def _has_same_inputs(task: TaskState, graph: dict[Any, Any]) -> bool:
    return {other.key for other in task.dependencies} == graph[task.key].dependencies
