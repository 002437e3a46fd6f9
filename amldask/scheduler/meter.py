"""Measures how busy the workers are: for each job's account, and for the session's timeline."""

from __future__ import annotations

import time

from distributed.scheduler import WorkerState

from amldask.scheduler.demand import Maps, any_task, dispatcher
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.state import Node
from amldask.store import timeline
from amldask.store.timeline import Load, Stretch

#: Seconds between readings, and the workers that are read in a second at most.
INTERVAL, WORKERS_A_SECOND = 0.2, 1000
#: While no task runs, only the workers' memory can change, so fewer are read.
IDLE_WORKERS_A_SECOND = 50
#: A stretch lasts this share of the session's age, from 1 to 60 seconds, so that the timeline stays small.
STRETCH = 1 / 500


def busy_share(worker: WorkerState) -> float:
    """Of its threads, those that have a task; or of a resource, the part that is in use."""
    if not worker.processing:
        return 0.0
    resources = (used / (worker.resources.get(name) or 1) for name, used in worker.used_resources.items())
    return min(max(len(worker.processing) / worker.nthreads, *resources, 0), 1.0)


class Meter:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler, self.state = scheduler, (state := scheduler.session)
        self._stretch = Stretch(start=time.time(), end=time.time())
        #: The last reading, if no task ran at it, and until when it stands for the next ones.
        self._idle: dict[str, Load] = {}
        self._idle_until = 0.0
        timeline.forget_before(state.record.session, state.record.created)

    def measure(self) -> None:
        state, stretch, now = self.state, self._stretch, time.time()
        if (seconds := now - stretch.end) <= len(state.node_of) / WORKERS_A_SECOND:
            return
        is_idle = not any_task(self.scheduler, "processing")
        pools = self._idle if is_idle and now < self._idle_until else self._read(seconds)
        if not is_idle:
            self._idle_until = 0.0
        elif pools is not self._idle:
            self._idle = pools
            self._idle_until = now + len(state.node_of) / IDLE_WORKERS_A_SECOND
        for name, load in pools.items():
            kept = stretch.pools.setdefault(name, Load())
            thread_seconds = kept.busy_threads + load.busy_threads * seconds
            vars(kept).update({key: max(value, getattr(kept, key)) for key, value in vars(load).items()})
            kept.busy_threads = thread_seconds  # Until the stretch is over.
        stretch.end = now
        if now - stretch.start >= min(max((now - state.record.created) * STRETCH, 1), 60):
            self.finish()

    def _read(self, seconds: float) -> dict[str, Load]:
        """Each pool's load. Each job's account gets these seconds, as far as its nodes are busy."""
        state = self.state
        pools: dict[str, Load] = {}
        maps = dispatcher(self.scheduler)
        for job in state.active():
            for node in state.nodes_of(job):
                share = _add(pools.setdefault(job.pool.lower(), Load()), node, maps)
                state.busy_hours[job.name] = state.busy_hours.get(job.name, 0) + share * seconds / 3600
        return pools

    def finish(self) -> None:
        """Has the stretch written, before anything that the state saves later."""
        stretch, session = self._stretch, self.state.record.session
        self._stretch, stretch.budget = Stretch(start=stretch.end, end=stretch.end), self.state.limits.budget
        for load in stretch.pools.values():
            load.busy_threads /= stretch.end - stretch.start
            vars(load).update({key: round(value, 3) for key, value in vars(load).items()})
        if stretch.pools:
            self.state.writer.submit(timeline.append, session, stretch)


def _add(load: Load, node: Node, maps: Maps | None) -> float:
    """Adds the node to its pool's load, and returns the share of it that is busy."""
    busy = 0.0
    load.nodes += 1
    for worker in node.workers:
        share = 1.0 if maps and maps.occupies(worker.address) else busy_share(worker)
        memory = worker.metrics.get("memory", 0)
        cores = worker.metrics.get("cpu", 0) / 100 if share else 0
        full = memory / worker.memory_limit if worker.memory_limit else 0
        busy += share / node.layout.processes
        load.threads += worker.nthreads
        load.busy_threads += share * worker.nthreads
        load.work_nodes += min(max(share, cores / worker.nthreads), 1) / node.layout.processes
        load.memory_nodes += full / node.layout.processes
        load.memory, load.memory_share = max(load.memory, memory), max(load.memory_share, full)
    return busy
