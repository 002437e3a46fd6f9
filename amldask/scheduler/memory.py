"""Names the tasks that a worker ran out of memory on, and sends them to a pool whose workers have more."""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

import cloudpickle
from distributed.scheduler import KilledWorker, TaskState, WorkerState

from amldask.model.pool import Pool
from amldask.model.words import size
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.demand import Needs, can_run, needs_of, runs_map
from amldask.scheduler.state import Node

FIX = (
    "Give each worker more with fewer --nworkers or a higher --memory-limit, add a pool whose workers have "
    "more, or make the task smaller."
)
#: Tasks that `status` names.
NOTES = 3


class OutOfMemory:
    def __init__(self, scheduler: BaseScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        self.notes: list[str] = []
        #: The resource that ties each task to the pool that it was sent to.
        self._sent: WeakKeyDictionary[TaskState, str] = WeakKeyDictionary()

    async def count_kills(self, node: Node, worker: WorkerState) -> None:
        """Those from before the node's first worker explain no death."""
        if report := await dask_internals.memory_kills(self.scheduler, worker):
            node.kernel_kills = report.by_kernel

    def blame(self, worker: WorkerState, node: Node, kills: dask_internals.Kills) -> bool:
        """For a worker that has died, before Dask removes it. Returns whether it ran out of memory."""
        by_kernel = node.kernel_kills is not None and kills.by_kernel > node.kernel_kills
        if not (kills.by_nanny or by_kernel):
            return False
        if not kills.by_nanny and node.kernel_kills is not None:
            node.kernel_kills += 1
        limit = f"whose limit is {size(worker.memory_limit)}" if worker.memory_limit else "which has no limit"
        what = f"ran out of memory on worker {worker.name}, {limit}."
        suspects = running_on(worker)
        for task in worker.processing.difference(suspects):
            dask_internals.forgive(task)
        for task in suspects:
            mapping, needs = runs_map(self.scheduler, task), needs_of(task)
            own = needs and tuple(need for need in needs if need[0] != self._sent.get(task))
            pool = self._larger(() if mapping else own, worker, node)
            then = pool and f"It runs again on pool {pool.name}, whose workers have {size(_memory(pool))}."
            subject = "An item of a map" if mapping else f"Task {task.key!r}"
            message = f"{subject}{', or one beside it,' * (len(suspects) > 1)} {what} {then or FIX}"
            if mapping:  # The dispatcher reads these.
                worker.extra |= {"out_of_memory": f"It {what} {then or FIX}", "larger": pool and _whole(pool)}
            elif pool:
                self._send(task, worker, pool)
                dask_internals.forgive(task)
            elif task.suspicious >= self.scheduler.allowed_failures:
                error = _killed(message)(task.key, worker.clean(), self.scheduler.allowed_failures)
                dask_internals.fail(
                    self.scheduler, [task], cloudpickle.dumps(error), message, worker=worker.address
                )
            elif len(suspects) > 1 and (here := self.state.pool_of(node.job)) and _can_run(here, own):
                self._send(task, worker, here)  # Apart, they may fit; if not, only the culprit fails.
            self.notes = [*self.notes, message][-NOTES:] if message not in self.notes else self.notes
            self.scheduler.warn(message)
        return True

    def _larger(self, needs: Needs, worker: WorkerState, node: Node) -> Pool | None:
        """The next in size that a task's own restrictions allow."""
        pools = [
            pool
            for pool in self.state.pools_with_target()
            if not (pool.given_up or node.job.is_in(pool.name))
            if _memory(pool) > worker.memory_limit > 0 and "GPU" not in pool.offers
            if _can_run(pool, needs)
        ]
        return min(pools, key=_memory, default=None)

    def _send(self, task: TaskState, worker: WorkerState, pool: Pool) -> None:
        (name, whole), earlier = _whole(pool), self._sent.get(task)
        needs = {key: amount for key, amount in (task.resource_restrictions or {}).items() if key != earlier}
        dask_internals.restrict(task, worker, needs | {name: whole})
        self._sent[task] = name

    def check(self) -> None:
        """A task that was sent to a pool does not wait for it once that has ended."""
        live = {f"pool-{pool.name}" for pool in self.state.pools_with_target()}
        for task, name in [(task, name) for task, name in self._sent.items() if name not in live]:
            if task.state == "no-worker":
                del self._sent[task]
                dask_internals.unrestrict(self.scheduler, task, name)


def running_on(worker: WorkerState) -> list[TaskState]:
    """The last heartbeat may be older than a task, so the others are taken in the order that they start."""
    running, free = list[TaskState](), Counter(worker.resources)
    for task in sorted(
        worker.processing, key=lambda each: (each not in worker.executing, each.priority or ())
    ):
        needs = task.resource_restrictions or {}
        if len(running) < worker.nthreads + len(worker.long_running) and can_run(free, tuple(needs.items())):
            running.append(task)
            free.subtract(needs)  # type: ignore[arg-type]
    return running


def _can_run(pool: Pool, needs: Needs) -> bool:
    return needs is not None and can_run(pool.offers, (*needs, (f"pool-{pool.name}", 1)))


def _whole(pool: Pool) -> tuple[str, float]:
    """All of a worker's share of the pool's resource, so that two tasks that need it never meet."""
    return (name := f"pool-{pool.name}"), pool.offers[name]


def _memory(pool: Pool) -> int:
    return pool.layout.memory if pool.layout else 0


def _killed(message: str) -> type[KilledWorker]:
    """Still a KilledWorker to those who catch it. It travels by value, since a client may lack amldask."""
    return type("KilledWorker", (KilledWorker,), {"__str__": lambda _: message, "__module__": "distributed"})
