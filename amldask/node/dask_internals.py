"""Every use that a node makes of a name that Dask does not document, except those in `evaluation.py`.

`tests/test_dask_internals.py` has a test for each, which fails when Dask moves it. Dask is imported inside
the functions, since the launcher loads this module before it has set Dask up, or even installed it.
"""

from __future__ import annotations

import asyncio
import base64
import importlib
import json
import logging
import os
import ssl
import sys
import threading
from functools import partial
from types import SimpleNamespace
from typing import Any, Awaitable, Callable  # noqa: UP035

#: What Dask calls the threads that it keeps running beside a client.
CLIENT_THREADS = ("IO loop", "Profile")
#: The reasons with which a nanny closes while it handles the error of its worker's start.
FAILED_START = ("nanny-instantiate-failed", "nanny-start-failed")


# Before there are workers


def pass_on_config(config: dict[str, Any]) -> None:
    """Has Dask take this configuration as it is imported, here and in every child process."""
    encoded = base64.urlsafe_b64encode(json.dumps(config).encode())
    os.environ["DASK_INTERNAL_INHERIT_CONFIG"] = encoded.decode()


def machine_size() -> tuple[int, int]:
    """The cores and bytes of memory that this process may use, within its container's limits."""
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    return CPU_COUNT, MEMORY_LIMIT


def usual_split(cores: int) -> tuple[int, int]:
    """The processes, and the threads of each, that a LocalCluster would start."""
    from distributed.deploy.utils import nprocesses_nthreads

    return nprocesses_nthreads(cores)


def keep_fork_server_modules() -> None:
    """Stops Dask from replacing the list of modules that Python's fork server imports."""
    import distributed.utils

    distributed.utils._forkserver_preload_set = True


# Nannies


def set_first_worker_ports(nanny: Any, ports: str) -> None:
    """Sets the range in which its worker listens, for a nanny that has not started."""
    nanny.worker_kwargs["port"] = ports


async def start_nanny(nanny: Any) -> None:
    """Raises as soon as its worker has failed to start.

    A nanny closes before it raises. In distributed 2026.1.1 that never ends if the worker has exited by then.
    """
    outcome = asyncio.get_running_loop().create_future()
    usual = nanny.close

    def close(*arguments: Any, **options: Any) -> Any:
        if options.get("reason") in FAILED_START and not outcome.done():
            outcome.set_exception(sys.exc_info()[1] or RuntimeError(options["reason"]))
        return usual(*arguments, **options)

    async def start() -> None:
        await nanny
        outcome.set_result(None)

    nanny.close = close
    await asyncio.gather(start(), outcome)


def set_later_worker_ports(nanny: Any, ports: list[int]) -> None:
    """Sets the ports that a running nanny's next workers try, in this order."""
    nanny.process.worker_kwargs["port"] = ports


def skip_own_measurements(nanny: Any) -> None:
    """For a nanny that has not started. Each would time its loop 50 times a second, which nothing reads."""
    for name in ("tick", "ticks", "monitor"):
        del nanny.periodic_callbacks[name]


def is_closed(nanny: Any) -> bool:
    return bool(nanny.status.name == "closed")


# Workers


def fail_start(worker: Any, error: Exception) -> None:
    """From a preload, has the worker fail with this error before it registers.

    Dask only logs what a preload raises, but it gives the nanny the error of a plugin.
    """
    from distributed import WorkerPlugin

    class FailStart(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            raise error

    worker._pending_plugins = (FailStart(),)


def ignore_silent_callers() -> None:
    """The scheduler connects and hangs up, to see that a port is open. Dask would log a failed handshake."""
    logging.getLogger("distributed.comm.tcp").addFilter(_is_more_than_a_hang_up)


def _is_more_than_a_hang_up(entry: logging.LogRecord) -> bool:
    is_handshake = "TLS handshake failed" in str(entry.msg)
    return not (is_handshake and any(isinstance(argument, ssl.SSLEOFError) for argument in entry.args or ()))


def close_http_server(worker: Any) -> None:
    """Closes the port that Dask opens even for a worker with no dashboard."""
    worker.http_server.stop()
    del worker.services["dashboard"]


def register_with(worker: Any, name: str, value: Any) -> None:
    """From a preload, adds to what the worker registers with. `registered_with` reads it."""
    worker.startup_information[name] = lambda _: value


def running_tasks(worker: Any) -> dict[int, Any]:
    """By thread id, the key of each task that runs."""
    return dict(worker.active_threads)


def own_folders(worker: Any) -> tuple[str, ...]:
    """How the paths begin to which Dask itself spills results and writes shuffles."""
    return tuple(
        os.path.join(os.path.realpath(worker.local_directory), name) for name in ("storage", "shuffle-")
    )


def set_task_metadata(worker: Any, name: str, value: Any) -> None:
    """For the task that this thread runs. The scheduler gets it with the result, unless it is empty."""
    state = worker.state.tasks.get(worker.active_threads.get(threading.get_ident()))
    if state and (value or name in state.metadata):
        state.metadata[name] = value


def wrap_tasks(worker: Any, wrapper: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """Has `wrapper(run, annotations)` run each task that is no coroutine, in the task's thread."""
    module: Any = importlib.import_module("distributed.worker")
    usual = module._run_task_simple

    def run_task(task: Any, data: Any) -> Any:
        state = worker.state.tasks.get(worker.active_threads.get(threading.get_ident()))
        annotations = state.annotations if state else None
        return wrapper(partial(task, data), annotations or {})

    module._run_task_simple = lambda task, *more: usual(partial(run_task, task), *more)


def wrap_run(worker: Any, wrapper: Callable[..., Awaitable[Any]]) -> None:
    """Has `wrapper(run, **call)` answer each `client.run`. `run(**call)` gives the reply that it replaces."""
    usual = worker.handlers["run"]

    async def handle(comm: Any, **call: Any) -> Any:
        return await wrapper(partial(usual, comm), **call)

    worker.handlers["run"] = handle


async def run_again(worker: Any, call: dict[str, bytes]) -> str:
    """Runs a call that `on_run_everywhere` gave. Returns its error as text, which is empty if it had none."""
    reply = await worker.handlers["run"](None, **call)
    return "" if reply["status"] == "OK" else str(reply["exception_text"])


def error_reply(error: Exception) -> Any:
    """The reply with which a `client.run` raises this error."""
    from distributed.core import error_message

    return error_message(error)


def rewrite_errors(module: Any, rewrite: Callable[[BaseException], BaseException]) -> None:
    """Has the errors that `distributed.worker` or `distributed.scheduler` sends pass through a function."""
    usual = module.error_message
    module.error_message = lambda error, *more, **options: usual(rewrite(error), *more, **options)


def is_unreadable_graph(error: BaseException) -> bool:
    """Whether a scheduler could not unpickle a graph. The error's cause then says why."""
    return isinstance(error, RuntimeError) and "deserialization of the task graph" in str(error)


def replace_tasks(worker: Any, choose: Callable[[Any], Callable[[], Any] | None]) -> None:
    """Has the worker run the function that `choose(task)` gives in place of a task, where it gives one."""
    from dask._task_spec import Task

    usual = worker.stream_handlers["compute-task"]

    def compute_task(run_spec: Any, **task: Any) -> None:
        function = choose(run_spec)
        usual(run_spec=Task(task["key"], function) if function else run_spec, **task)

    worker.stream_handlers["compute-task"] = compute_task


class Unreadable:
    """Stands for a task that could not be unpickled, and fails in its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def fail(self) -> None:
        raise self.error


def fail_unreadable_tasks(worker: Any) -> None:
    """Fails a task that cannot be unpickled.

    Dask unpickles it as it reads the scheduler's stream, where an error would end the worker.
    """
    from distributed.protocol import core

    pickle = core.pickle

    def loads(data: bytes, **options: Any) -> Any:
        try:
            return pickle.loads(data, **options)
        except Exception as error:
            if b"dask._task_spec" not in bytes(data[:64]):  # Whoever asked for it handles the error.
                raise
            return Unreadable(error)

    core.pickle = SimpleNamespace(**{**vars(pickle), "loads": loads})  # type: ignore[assignment]
    replace_tasks(worker, lambda task: task.fail if isinstance(task, Unreadable) else None)


def on_unreadable_result(report: Callable[[Any, Exception], Awaitable[Any]]) -> None:
    """Calls `report(key, error)` for a peer's result that cannot be unpickled, and fetches the others."""
    module: Any = importlib.import_module("distributed.worker")
    usual = module.get_data_from_worker

    async def fetch(rpc: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        def reuse(address: str, comm: Any) -> None:
            if sys.exc_info()[0]:  # Its peer would take the next request for the end of this one.
                comm.abort()
            rpc.reuse(address, comm)

        formats = {"serializers": rpc.serializers, "deserializers": rpc.deserializers}
        try:
            return await usual(
                SimpleNamespace(connect=rpc.connect, reuse=reuse, **formats), keys, *arguments, **options
            )
        except OSError:
            raise
        except Exception as error:
            if len(keys) == 1:
                await report(next(iter(keys)), error)
                return {"status": "OK", "data": {}}
        data = {}
        for key in keys:
            data.update((await fetch(rpc, [key], *arguments, **options)).get("data", {}))
        return {"status": "OK", "data": data}

    module.get_data_from_worker = fetch


def memory_limit(worker: Any) -> int | None:
    return worker.memory_manager.memory_limit


def serialised_size(worker: Any, key: Any) -> int | None:
    """In bytes, as the result would travel. None if the worker lacks it, or it cannot be serialised."""
    from distributed.protocol import serialize

    try:
        _, frames = serialize(worker.data[key], on_error="raise")
    except Exception:
        return None
    return sum(memoryview(frame).nbytes for frame in frames)


async def copy_from(worker: Any, source: str, keys: list[Any]) -> list[Any]:
    """Returns the keys that it now has. Dask's own `gather` tries a result that it cannot read for ever."""
    from distributed.comm import connect

    comm = await connect(source, **worker.connection_args)
    try:
        while True:
            await comm.write({"op": "get_data", "keys": keys, "who": worker.address, "reply": True})
            reply = await comm.read()
            if reply["status"] != "busy":
                break
            await asyncio.sleep(0.1)
        if reply["status"] != "OK":
            raise RuntimeError(reply.get("exception_text"))
        await comm.write("OK")
        await comm.close()
    finally:
        comm.abort()
    worker.update_data(reply["data"], stimulus_id="amldask-transfer")
    return list(reply["data"])


# Asking a scheduler


async def run_on_scheduler(connection: Any, function: bytes, args: bytes) -> Any:
    """The result of a pickled call, with no Client. Raises OSError with the text of the call's error."""
    reply = await connection.run_function(function=function, args=args)
    if reply["status"] != "OK":
        raise OSError(reply["exception_text"])
    return reply["result"]


# A standalone job's scheduler


def registered_with(worker_state: Any, name: str) -> Any:
    """What that worker gave `register_with` under this name, or None."""
    return worker_state.extra.get(name)


def ignore_shutdown(scheduler: Any) -> None:
    """Keeps the scheduler running after a `client.shutdown()`."""
    scheduler.handlers["terminate"] = lambda **_: None


def transitions(scheduler: Any) -> int:
    """A count that grows whenever a task comes, starts or finishes."""
    return int(scheduler.transition_counter)


def record_tasks(scheduler: Any) -> None:
    """Starts the recording that `performance_report` shows."""
    scheduler.get_task_stream(start=0, stop=0)


def import_report_modules() -> None:
    """Does the slow part of `performance_report`, which may then run on the scheduler's loop."""
    importlib.import_module("distributed.dashboard.components.scheduler")


async def performance_report(scheduler: Any, since: float) -> str:
    """Dask's report as one page, which needs no network."""
    return str(await scheduler.performance_report(start=since, last_count=0, mode="inline"))


def on_run_everywhere(scheduler: Any, note: Callable[[dict[str, bytes], list[Any]], None]) -> None:
    """Calls `note(call, replies)` after each `client.run` that every worker has run without an error."""

    async def broadcast(msg: dict[str, Any], **request: Any) -> Any:
        replies = await scheduler.broadcast(msg=msg, **request)
        is_run = msg.get("op") == "run" and request.get("on_error") == "return_pickle" and msg["wait"]
        everywhere = request.get("workers") is None and not request.get("nanny")
        if is_run and everywhere and all(map(_succeeded, replies.values())):
            note({name: msg[name] for name in ("function", "args", "kwargs")}, list(replies.values()))
        return replies

    scheduler.handlers["broadcast"] = broadcast


def _succeeded(reply: Any) -> bool:
    return isinstance(reply, dict) and reply["status"] == "OK"


def set_later_workers_plugin(scheduler: Any, name: str, plugin: bytes | None) -> None:
    """Gives a pickled plugin to the workers that join from now on, and not to those here. None ends that."""
    if plugin is None:
        scheduler.worker_plugins.pop(name, None)
    else:
        scheduler.worker_plugins[name] = plugin


# A script's clients


def around_submitting(client: Any, context: Callable[[], Any]) -> None:
    """Has the client submit each graph inside `with context():`."""
    usual = type(client)._graph_to_futures

    def submit(*arguments: Any, **options: Any) -> Any:
        with context():
            return usual(client, *arguments, **options)

    client._graph_to_futures = submit


def on_client_threads(client: Any, note: Callable[[list[int]], None]) -> None:
    """Calls `note` with the native ids of Dask's own threads, as a client that has not started does so."""
    usual = type(client)._start

    async def start(*arguments: Any, **options: Any) -> Any:
        note([thread.native_id or 0 for thread in threading.enumerate() if thread.name in CLIENT_THREADS])
        return await usual(client, *arguments, **options)

    client._start = start
