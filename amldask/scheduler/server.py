"""Dask's scheduler, changed only where a plugin hears too late: who joins, who left, and who has a result."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from amldask.model.graphs import computes
from amldask.model.job import Job, Reason, State
from amldask.model.protocol import PROTOCOL, About
from amldask.node.messages import FOLDER_ANNOTATION, Origin
from amldask.scheduler import dashboard, dask_internals, listener, memory
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.datasets import Datasets
from amldask.scheduler.failures import Failures
from amldask.scheduler.keeper import Keeper
from amldask.scheduler.progress import Progress
from amldask.scheduler.resume import Resume
from amldask.scheduler.set_up import SetUp
from amldask.scheduler.state import SessionState
from amldask.scheduler.task_times import TaskTimes

#: Seconds for an ended job's nodes to exit by themselves before it is cancelled.
EXIT_TIME = 30.0
#: Seconds that a woken worker waits for the others of its job.
JOIN_TIME = 60.0


class SessionScheduler(BaseScheduler):
    def __init__(self, session: SessionState, scheduler_id: str, **options: Any) -> None:
        #: Workers that are being removed together, and so need no news of each other.
        self.departing: set[str] = set()
        #: Workers of a waking pool that get no task until their job is whole, and since when.
        self.early: dict[WorkerState, float] = {}
        #: This process's working folder, once it has followed a client's.
        self._folder = ""
        super().__init__(session, dashboard=False, **options)
        self.id = scheduler_id
        record = session.record
        python = "{}.{}".format(*sys.version_info)
        self._about = About(session=record.session, owner=record.owner, python=python, protocol=PROTOCOL)
        self.keeper = Keeper(self, record.scheduler.address if record.scheduler else "")
        self.datasets = Datasets(self, self.keeper)
        self.resume = Resume(self, self.keeper)
        self.progress = Progress(self, self.keeper, self.resume)
        self.failures = Failures(self, self.keeper)
        self.task_times = TaskTimes(self)
        self.out_of_memory = memory.OutOfMemory(self)
        self.set_up = SetUp(self)
        dask_internals.LazyDashboard(self)
        dask_internals.check_http_callers(self, dashboard.admits)

    async def listen(self, address: Any = None, allow_offload: bool = True, **options: Any) -> None:  # type: ignore[override]
        if not self.security.require_encryption:
            return await super().listen(address, allow_offload, **options)
        place = address.partition("://")[2]
        opened = listener.Listener(place, self.handle_comm, self.deserialize, allow_offload, **options)
        self.listeners.append(await opened)

    def end_jobs(
        self, jobs: Iterable[Job], reason: Reason, detail: str, cancel_in: float = EXIT_TIME
    ) -> asyncio.Future[Any]:
        """Tells the nodes to exit, which needs no call to Azure. Await it to see their workers gone."""
        workers = []
        for job in [job for job in jobs if job.active]:
            workers += self.session.workers_of(job)
            self.pools.end_job(job, reason, detail, cancel_in)
            if reason in ("failure", "eviction"):
                self.warn(f"Job {job.name} of pool {job.pool} has ended ({reason}). {detail}")
        return self.spawn(self.drop_workers(workers))

    async def drop_workers(self, workers: list[WorkerState]) -> None:
        """Their launcher closes them. Told by both, they would wait on nannies that have already closed."""
        stimulus = f"amldask-end-{time.time()}"
        self.departing.update(worker.address for worker in workers if worker.address in self.workers)
        for worker in workers:  # First, so that no task is moved to one that is about to go.
            self.handle_worker_status_change("closing", worker.address, stimulus)
        for worker in workers:
            if self.workers.get(worker.address) is worker:
                await self.remove_worker(worker.address, stimulus_id=stimulus, expected=True, close=False)

    def identity(self, n_workers: int = -1) -> dict[str, Any]:
        return {**super().identity(n_workers), "type": "Scheduler", "amldask": dict(self._about)}

    async def add_worker(self, comm: Any, **worker: Any) -> None:
        origin: Origin | None = worker["extra"].get("amldask")
        nodes = self.session.nodes.get(origin["job"], {}) if origin else {}
        if listener.lacks_key(comm, self):  # It would itself be open to anyone.
            await comm.write({"status": "error", "message": listener.REFUSED_WORKER, "time": time.time()})
        elif origin and (origin["scheduler"] != self.id or origin["rank"] not in nodes):
            job = self.session.jobs.get(origin["job"])
            refusal = (job and job.detail) or "This worker was started for another scheduler."
            await comm.write({"status": "error", "message": refusal, "time": time.time()})
        else:
            await super().add_worker(comm, **worker)

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Any:
        """A task is not to blame for an evicted node, so that does not count toward KilledWorker."""
        worker, node = self.workers.get(address), self.session.node_of.get(address)
        if worker and node and worker.processing and not expected:
            self.handle_worker_status_change(Status.closing, worker, stimulus_id)
            kills = await self.ask_nanny(node, worker) if node.job.active else None
            if self.workers.get(address) is not worker:
                return "already-removed"
            if kills:
                running = memory.running_on(worker)
                for task in running:
                    self.failures.hold_inputs(task)
                self.failures.note_death(worker, running, self.out_of_memory.blame(worker, node, kills))
            expected = kills is None
        self.fenced.pop(address, None)
        self.departing.discard(address)
        if (
            worker and node and node.job.reason in (None, "failure", "eviction")
        ):  # A limit has said so itself.
            with self.checking("naming lost results"):
                self.keeper.name_losses(worker)
        outcome = await super().remove_worker(
            address, stimulus_id=stimulus_id, expected=expected, close=close
        )
        if worker:
            dask_internals.forget_stolen(self, worker)
        return outcome

    def handle_worker_status_change(self, status: Any, worker: Any, stimulus_id: str) -> None:
        address, wanted = getattr(worker, "address", worker), Status[getattr(status, "name", status)]
        if address in self.fenced and wanted in (Status.running, Status.paused):
            self.fenced[address] = wanted
        elif (
            wanted is Status.running and address in self.workers and self.set_up.holds(self.workers[address])
        ):
            return
        elif wanted is Status.running and self._is_early(address):
            self.early[self.workers[address]] = self.session.now()
        else:
            super().handle_worker_status_change(status, worker, stimulus_id)

    def _is_early(self, address: str) -> bool:
        worker, node = self.workers.get(address), self.session.node_of.get(address)
        waking = node and self.session.is_waking(node.job)
        return bool(worker and worker.status is Status.init and (waking or self.restarting))

    def start_early_workers(self) -> None:
        """Those of a job start together, or the first would take all the kept inputs and a whole shuffle."""
        ready = []
        for worker, since in [] if self.restarting else list(self.early.items()):
            node = self.session.node_of.get(worker.address)
            if not node or node.job.state is not State.STARTING or self.session.now() - since > JOIN_TIME:
                del self.early[worker]
                ready += [worker] if self.workers.get(worker.address) is worker else []
        dask_internals.start_together(self, [worker for worker in ready if not self.set_up.holds(worker)])

    def joined(self) -> list[WorkerState]:
        """The workers that have said that they are ready, whether or not they are given tasks yet."""
        waiting = (w for w in self.workers.values() if w.status is Status.init)
        ready = [worker for worker in waiting if worker in self.early or self.set_up.is_repeating(worker)]
        return ready + [worker for worker in self.workers.values() if worker.status is not Status.init]

    async def update_graph(self, folder: str = "", of_run: bool = False, **graph: Any) -> None:  # type: ignore[override]
        """Tasks start in their client's working folder. So does reading the graph, which may open files."""
        parent = self.tasks.get(graph.get("submitting_task"))  # type: ignore[arg-type]
        folder = folder or (parent and (parent.annotations or {}).get(FOLDER_ANNOTATION)) or ""
        if folder:
            graph["annotations"] = {**(graph.get("annotations") or {}), FOLDER_ANNOTATION: folder}
        specs = (pool.wanted.spec for pool in self.session.pools.values() if pool.wanted.spec)
        folder = folder or next(filter(None, (spec.get("directory") for spec in specs)), self._folder)
        if folder != self._folder:
            with suppress(OSError):
                os.chdir(folder)
                self._folder = folder
        async with self.resume.receiving(graph, of_run):
            await super().update_graph(**graph)

    def check_graph(self, graph: Any, keys: Any, client: str, has_actors: bool) -> None:
        stream = self.client_comms.get(client)
        if has_actors and stream and listener.lacks_key(stream.comm, self):
            raise RuntimeError(f"An actor {listener.NEEDS_CONNECT}")
        self.failures.release_inputs(graph)
        for check in self.graph_checks:
            check(graph, keys, client)
        self.keeper.forget_released(key for key in graph if computes(graph, key))
        self.resume.accept(graph, keys, client)

    def holder_of_kept(self, task: TaskState) -> WorkerState | None:
        if holder := self.keeper.take_over(task):
            self.resume.count_reuse(task.key)
        return holder

    def before_failure(self, task: TaskState) -> None:
        with self.checking("storing a failed task's inputs"):
            self.failures.hold_inputs(task)

    def stimulus_retry(self, keys: Any, client: str | None = None) -> Any:
        """The user may have mended a file, so inputs that Dask has released are computed again."""
        self.failures.release_inputs(self.tasks)
        self.keeper.forget_released(list(self.keeper.files))
        return super().stimulus_retry(keys, client)

    def refusal(self, task: TaskState) -> str | None:
        return self.set_up.failure(task.processing_on)

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        if worker not in self.departing:
            super().worker_send(worker, msg)

    def report(self, msg: dict[str, Any], ts: TaskState | None = None, client: str | None = None) -> None:
        super().report(self.keeper.explained(msg), ts, client)

    def send_all(self, client_msgs: Any, worker_msgs: Any) -> None:
        explained = {client: list(map(self.keeper.explained, msgs)) for client, msgs in client_msgs.items()}
        super().send_all(explained, worker_msgs)

    def update_data(self, **data: Any) -> None:
        super().update_data(**data)
        self.session.active_at = self.session.now()
        for key in data["who_has"]:  # A key may be scattered again with another value.
            self.keeper.forget(key)
        if (client := data.get("client")) and client not in self.client_comms:
            self.remove_client(
                client
            )  # It left while its scatter waited, and Dask would hold the data for ever.

    def add_replica(self, ts: TaskState, ws: WorkerState) -> None:
        """The keeper never shares a result with a worker, so Dask never weighs it as a place to drop from."""
        if ts in self.keeper.holder.has_what:
            super().remove_replica(ts, self.keeper.holder)
        super().add_replica(ts, ws)

    def remove_replica(self, ts: TaskState, ws: WorkerState) -> None:
        super().remove_replica(ts, ws)
        if not ts.who_has and (holder := self.keeper.take_over(ts)):
            super().add_replica(ts, holder)

    async def gather(self, keys: Collection[Any], serializers: list[str] | None = None) -> dict[Any, Any]:
        """Dask would fetch kept results from this very process, and so have each in memory twice."""
        kept = await self.keeper.read([key for key in keys if self.keeper.holds(key)])
        reply: dict[Any, Any] = await super().gather([key for key in keys if key not in kept], serializers)
        reply.get("data", {}).update(kept)
        return reply

    def subscribe_worker_status(self, comm: Any) -> dict[str, Any]:
        identity = super().subscribe_worker_status(comm)
        dask_internals.keep_status_subscriber(self)
        return dict(identity)
