"""Every use that the scheduler makes of a name that Dask does not document.

`tests/test_dask_internals.py` has a test for each, which fails when Dask moves it.
"""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
from dask._task_spec import Task
from dask.utils import stringify
from distributed.comm.tcp import TLSListener
from distributed.core import Status
from distributed.protocol import deserialize, dumps, loads
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import Scheduler, TaskState, WorkerState, WorkerStatusPlugin, _materialize_graph
from distributed.shuffle._core import P2PBarrierTask
from distributed.worker import get_data_from_worker


class HookedScheduler(Scheduler):
    """Calls four methods at moments of which a plugin hears too late."""

    def check_graph(self, graph: Any, keys: Any, client: str, has_actors: bool) -> None:
        """Raises to refuse a graph, before any of its tasks exists."""

    def refusal(self, task: TaskState) -> str | None:
        """Why the task is to fail on the worker that it is about to be sent to."""
        return None

    def holder_of_kept(self, task: TaskState) -> WorkerState | None:
        """Who has the result of a task that is about to be computed, so that it need not be."""
        return None

    def before_failure(self, task: TaskState) -> None:
        """The task is about to fail, and Dask to release its inputs."""

    def handle_task_erred(self, key: Any, stimulus_id: str, **message: Any) -> None:
        task = self.tasks.get(key)
        if task and task.state == "processing" and task.run_id == message["run_id"] and not task.retries:
            self.before_failure(task)
        super().handle_task_erred(key, stimulus_id, **message)

    def _released_to_waiting(self, key: Any, stimulus_id: str) -> Any:
        task = self.tasks[key]
        waiters = {other for other in task.dependents if other.state == "waiting"}
        holder = self.holder_of_kept(task) if waiters or task.who_wants else None
        if holder is None:
            return self._transition_released_waiting(key, stimulus_id)
        self.add_replica(task, holder)
        task.state = "memory"
        task.waiters = waiters
        ready: dict[Any, str] = {}
        for waiter in waiters:
            if waiter.waiting_on and task in waiter.waiting_on:
                waiter.waiting_on.remove(task)
                ready |= {} if waiter.waiting_on else {waiter.key: "processing"}
        news = [{"op": "key-in-memory", "key": key}]
        return ready, {client.client_key: list(news) for client in task.who_wants or ()}, {}

    _TRANSITIONS_TABLE = {**Scheduler._TRANSITIONS_TABLE, ("released", "waiting"): _released_to_waiting}  # type: ignore[dict-item]

    def _create_taskstate_from_graph(self, **graph: Any) -> Any:  # type: ignore[override]
        self.check_graph(graph["dsk"], graph["keys"], graph["client"], bool(graph.get("actors")))
        return super()._create_taskstate_from_graph(**graph)

    async def _handle_comm(self, comm: Any) -> None:
        """After a failed write, Dask's finaliser holds the error, and so for ever the connection itself."""
        try:
            await super()._handle_comm(comm)
        finally:
            comm._finalizer.detach()

    def _task_to_msg(self, ts: TaskState) -> dict[str, Any]:
        message = super()._task_to_msg(ts)
        if refusal := self.refusal(ts):
            message["run_spec"] = failing_task(ts.key, refusal)
        return message


class RawListener(TLSListener):
    """Hands each new connection to `accept` before any TLS handshake."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context = self.server_args.pop("ssl_options")

    async def accept(self, stream: Any, address: Any) -> None:
        await self.serve_secure(await stream.start_tls(True, self.context), address)

    async def serve_secure(self, stream: Any, address: Any) -> None:
        await super()._handle_stream(stream, address)

    async def _handle_stream(self, stream: Any, address: Any) -> None:
        await self.accept(stream, address)


def put_plugin_first(scheduler: Scheduler, name: str, plugin: bytes) -> None:
    """For the workers that join from now on. Those that are here are not told."""
    others = {other: pickled for other, pickled in scheduler.worker_plugins.items() if other != name}
    scheduler.worker_plugins = {name: plugin, **others}


def unlisted_worker(scheduler: Scheduler, address: str) -> WorkerState:
    """One that can hold results, but is not among the scheduler's workers."""
    nothing: dict[str, Any] = {"pid": 0, "memory_limit": 0, "local_directory": "", "nanny": None}
    worker = WorkerState(
        address=address, status=Status.paused, name="kept", server_id="kept", scheduler=scheduler, **nothing
    )
    worker.metrics["memory"] = 0  # The dashboard's page for a task reads it.
    return worker


async def fetch(scheduler: Scheduler, address: str, keys: Collection[Any]) -> dict[Any, Any]:
    """A worker's results, still serialised. It waits for as long as the worker is busy."""
    while (reply := await get_data_from_worker(scheduler.rpc, keys, address))["status"] != "OK":
        await asyncio.sleep(0.1)
    return reply["data"]


def add_result(scheduler: Scheduler, key: Any, holder: WorkerState, nbytes: int) -> TaskState:
    """Tells Dask of a result that no task of this scheduler's has computed."""
    task = scheduler.new_task(key, None, "memory")
    task.set_nbytes(nbytes)
    scheduler.add_replica(task, holder)
    return task


def stands_for_its_task(task: TaskState) -> bool:
    """Whether having the result is as good as running it. A shuffle's first tasks fill workers' buffers."""
    return not any(isinstance(near.run_spec, P2PBarrierTask) for near in (task, *task.dependents))


def read_graph(message: dict[str, Any]) -> dict[Any, Any]:
    """The tasks in a client's `update-graph` message."""
    expression = deserialize(message["expr_ser"].header, message["expr_ser"].frames)
    return _materialize_graph(expression, validate=False)[0]


def published(scheduler: Scheduler) -> dict[Any, Any]:
    """By name, each dataset's serialised `data` and its `keys`."""
    return scheduler.extensions["publish"].datasets


def publish(scheduler: Scheduler, name: Any, data: Any, keys: tuple[Any, ...]) -> None:
    published(scheduler)[name] = {"data": data, "keys": keys}
    scheduler.client_desires_keys(keys, f"published-{stringify(name)}")


def drop_client(scheduler: Scheduler, client: str) -> None:
    """For one that is only a name under which results are held."""
    if client in scheduler.clients:
        scheduler.client_releases_keys([task.key for task in scheduler.clients[client].wants_what], client)
        del scheduler.clients[client]


def seconds_taken(details: dict[str, Any], actions: tuple[str, ...] = ("compute",)) -> float:
    """`details` are what a plugin is told of a task that has finished."""
    return sum(span["stop"] - span["start"] for span in details["startstops"] if span["action"] in actions)


def started_at(details: dict[str, Any]) -> float:
    return max((span["start"] for span in details["startstops"] if span["action"] == "compute"), default=0.0)


def is_unserialisable(header: dict[str, Any]) -> bool:
    """Dask sends the text of the error in place of such a value, or of such an item in a list."""
    return header.get("serializer") == "error" or any(map(is_unserialisable, header.get("sub-headers", ())))


def fail(scheduler: Scheduler, tasks: Collection[TaskState], error: bytes, text: str, **where: str) -> None:
    """Ends tasks that wait for a worker, or that run on the `worker` given, with this pickled error."""
    details = {"exception": error, "exception_text": text, **where}
    for task in tasks:
        if task.state in ("no-worker", "queued", "processing"):
            following = scheduler.transition(task.key, "erred", "amldask-fail", cause=task.key, **details)
            scheduler.transitions(following, "amldask-fail")


async def run_on(
    scheduler: Scheduler, worker: WorkerState, call: dict[str, Any], seconds: float
) -> dict[str, Any]:
    """A worker's reply to a pickled call. Its status is "silent" if the worker went, or time ran out."""
    asking = asyncio.ensure_future(scheduler.rpc(worker.address).run(**call))
    deadline = time.monotonic() + seconds
    while scheduler.workers.get(worker.address) is worker and time.monotonic() < deadline:
        await asyncio.wait([asking], timeout=0.5)
        if asking.done() and not asking.exception():
            return asking.result()
        if asking.done():  # The scheduler hears of a worker's death a moment later.
            deadline = min(deadline, time.monotonic() + 5)
            await asyncio.sleep(0.05)
    problem = "no answer" if asking.cancel() else repr(asking.exception())
    return {"status": "silent", "exception_text": problem}


def result_of(reply: dict[str, Any]) -> Any:
    """A scheduler gets replies still serialised."""
    return loads(dumps(reply))["result"]


def graphs_arriving(scheduler: Scheduler) -> bool:
    return bool(scheduler._active_graph_updates)


def failing_task(key: Any, message: str) -> Any:
    """What a worker is sent in place of a task that it must not run."""

    def refuse() -> None:  # It travels by value.
        raise RuntimeError(message)

    return ToPickle(Task(key, refuse))


class Kills(NamedTuple):
    #: Whether the nanny ended this worker for its memory, and how many processes the node's kernel has.
    by_nanny: bool
    by_kernel: int


async def memory_kills(scheduler: Scheduler, worker: WorkerState) -> Kills | None:
    """None if the worker's nanny does not answer."""

    def read(dask_worker: Any) -> tuple[int, int]:  # It travels by value.
        counters = {}
        with suppress(OSError), open("/proc/vmstat") as file:
            counters = dict(line.split() for line in file)
        return dask_worker.memory_manager._last_terminated_pid, int(counters.get("oom_kill", 0))

    with suppress(OSError):
        if worker.nanny:
            reply = await scheduler.rpc(worker.nanny).run(function=cloudpickle.dumps(read))
            with suppress(Exception):  # It has answered, whatever it said.
                pid, by_kernel = result_of(reply)
                return Kills(pid == worker.pid, by_kernel)
            return Kills(False, 0)
    return None


def forgive(task: TaskState) -> None:
    """Undoes the count toward KilledWorker that Dask is about to give each task of a dead worker."""
    task.suspicious -= 1


def restrict(task: TaskState, dead: WorkerState, resources: dict[str, float]) -> None:
    """Gives a task of a dead worker other needs for its next run."""
    task.resource_restrictions = resources
    task.worker_restrictions, task.host_restrictions, task.loose_restrictions = None, None, False
    dead.used_resources |= resources  # Dask is about to release them there.


def unrestrict(scheduler: Scheduler, task: TaskState, resource: str) -> None:
    """For a task that waits for a worker with this resource."""
    needs = {name: amount for name, amount in (task.resource_restrictions or {}).items() if name != resource}
    task.resource_restrictions = needs or None
    scheduler.transitions({task.key: "released"}, "amldask-unrestrict")


def start_together(scheduler: Scheduler, workers: Collection[WorkerState]) -> None:
    """Marks new workers as running. Told of one at a time, Dask gives the first every task that waits."""
    workers = [worker for worker in workers if worker.status is Status.init]
    for worker in workers:
        worker.status = Status.running
        scheduler.running.add(worker)
        scheduler.check_idle_saturated(worker)
    for worker in workers:
        worker.status = Status.init
        Scheduler.handle_worker_status_change(scheduler, Status.running, worker, "amldask-start")


def shuffle_participants(scheduler: Scheduler) -> set[str]:
    """Workers whose removal would restart a shuffle."""
    shuffles = scheduler.extensions["shuffle"].active_shuffles.values()
    return {
        address
        for each in shuffles
        for address in (*each.participating_workers, *each.run_spec.worker_for.values())
    }


def forget_stolen(scheduler: Scheduler, worker: WorkerState) -> None:
    """Work stealing would keep every worker that it ever saw, which adds up in an adaptive pool."""
    if stealing := scheduler.extensions.get("stealing"):
        stealing.in_flight_tasks.pop(worker, None)
        stealing.in_flight_occupancy.pop(worker, None)


def keep_status_subscriber(scheduler: Scheduler) -> None:
    """Dask keeps only the latest, but a session may have several AMLClusters, and dask-ctl too."""
    latest: Any = scheduler.plugins.pop(WorkerStatusPlugin.name)
    for name, plugin in list(scheduler.plugins.items()):
        if isinstance(plugin, WorkerStatusPlugin) and plugin.bcomm.closed():
            del scheduler.plugins[name]
    latest.name = f"{latest.name}-{uuid.uuid4()}"
    scheduler.add_plugin(latest)


def on_close(comm: Any, callback: Callable[[], None]) -> None:
    """Calls back the moment that the other side hangs up, also while a handler is waiting."""
    stream, dasks = comm.stream, comm.stream._close_callback

    def closed() -> None:
        dasks()
        callback()

    stream.set_close_callback(closed)


def check_http_callers(scheduler: Scheduler, admits: Callable[[Any], Awaitable[bool]]) -> None:
    """The scheduler's HTTP server reads nothing from a new stream unless `admits(stream)`."""
    server: Any = scheduler.http_server
    serve = server.handle_stream

    async def handle_stream(stream: Any, address: Any) -> None:
        if await admits(stream):
            serve(stream, address)

    server.handle_stream = handle_stream


class LazyDashboard:
    """Stands in for the dashboard until someone opens it, since importing Bokeh takes a second or two."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        scheduler.http_application.add_application(self)  # type: ignore[arg-type]

    def find_handler(self, request: Any, **options: Any) -> Any:
        from distributed.dashboard.scheduler import connect

        application = self.scheduler.http_application
        application.applications.remove(self)
        connect(application, self.scheduler.http_server, self.scheduler, prefix="/")
        return application.find_handler(request, **options)
