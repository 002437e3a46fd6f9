"""Every use that a user's process makes of a name that Dask or cloudpickle does not document.

`tests/test_dask_internals.py` has a test for each, which fails when Dask moves it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from dask._task_spec import convert_legacy_graph
from distributed import Client
from distributed.deploy import Cluster
from distributed.protocol import Serialized, dumps, loads
from distributed.utils import Logs


def _hooked_call(method: Callable[..., Any]) -> Any:
    @wraps(method)
    async def call(self: HookedClient, /, *arguments: Any, **options: Any) -> Any:
        await self._before_call()
        return await method(self, *arguments, **options)

    return call


class HookedClient(Client):
    """Dask has no plugin for a client. The hooks start with `_`, since users see this object."""

    # Hooks

    async def _before_start(self) -> None:
        pass

    def _on_connection(self) -> None:
        """The stream to the scheduler has been opened, or opened again."""

    def _message_handlers(self) -> dict[str, Callable[..., None]]:
        """For further messages on that stream, by their `op`."""
        return {}

    def _before_graph(self, graph: Callable[[], Any], wanted: Collection[Any]) -> None:
        """It may raise to refuse the graph, which `graph()` builds."""

    async def _before_call(self) -> None:
        """Before functions or objects are sent outside a graph."""

    def _run_options(self) -> dict[str, Any]:
        """What `run` adds to the one request that it makes."""
        return {}

    def _holds_back(self, message: dict[str, Any]) -> bool:
        """Sees each message for the stream, and may change it. One that it holds back is not sent."""
        return False

    # For subclasses

    def _offer(self, message: dict[str, Any]) -> None:
        """Sends a message unless it is held back."""
        if not self._holds_back(message):
            super()._send_to_scheduler(message)

    def _fail_future(self, key: Any, error: Exception) -> None:
        self._handle_task_erred(key, error)

    # Dask's

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        await self._before_start()
        return await super()._start(*arguments, **options)

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        before = self.scheduler_comm
        self._stream_handlers.update(self._message_handlers())
        await super()._ensure_connected(timeout)
        if self.scheduler_comm is not before:
            self._on_connection()

    def _graph_to_futures(self, expr: Any, keys: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self._before_graph(lambda: convert_legacy_graph(dict(expr.__dask_graph__())), keys)
        return super()._graph_to_futures(expr, keys, *arguments, **options)

    def _send_to_scheduler(self, msg: dict[str, Any]) -> None:
        self._offer(msg)

    @_hooked_call
    async def _run(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        broadcast = partial(self.scheduler.broadcast, **self._run_options())  # type: ignore[union-attr]
        client: Any = SimpleNamespace(scheduler=SimpleNamespace(broadcast=broadcast))
        return await Client._run(client, function, *arguments, **options)

    _run_on_scheduler = _hooked_call(Client._run_on_scheduler)
    _scatter = _hooked_call(Client._scatter)
    _retry = _hooked_call(Client._retry)
    _register_worker_plugin = _hooked_call(Client._register_worker_plugin)
    _register_scheduler_plugin = _hooked_call(Client._register_scheduler_plugin)


class HookedCluster(Cluster):
    """The parts of Dask's `Cluster` that a subclass needs, though Dask does not document them."""

    def __init__(self, asynchronous: bool, **options: Any) -> None:
        self._asynchronous = asynchronous  # Dask's `asynchronous` falls back on it while no loop runs.
        super().__init__(asynchronous=asynchronous, **options)

    def _start_loop(self) -> None:
        self._loop_runner.start()

    def _stop_loop(self) -> None:
        self._loop_runner.stop()

    async def _follow_scheduler(self) -> None:
        """Keeps `scheduler_info` current through `scheduler_comm`, and sets the status to running."""
        await self._start()

    async def _leave_scheduler(self) -> None:
        """Closes `scheduler_comm`, and sets the status to closed."""
        await self._close()

    def _add_to_log(self, message: str) -> None:
        self._cluster_manager_logs.append((None, message))

    def _has_logged(self, message: str) -> bool:
        return (None, message) in self._cluster_manager_logs

    async def _live_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Logs:
        return await self._get_logs(cluster, scheduler, workers)

    def _widget_status(self) -> str:
        """A hook: the HTML above the controls of Jupyter's widget."""
        return ""

    def _scaling_status(self) -> str:
        return self._widget_status()


def wrap_pickle_tokens(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Replaces the function that gives functions, classes and instances their tokens by `wrap(function)`."""
    module: Any = importlib.import_module("dask.tokenize")
    module._normalize_pickle = wrap(module._normalize_pickle)


def watch_classes(on_send: Callable[[type], None], may_fill: Callable[[type], bool]) -> None:
    """Calls `on_send` as a class is pickled by value, and `may_fill` before unpickling sets its methods."""
    module: Any = importlib.import_module("cloudpickle.cloudpickle")
    track = module._get_or_create_tracker_id
    set_state = module._class_setstate

    @wraps(track)
    def send(kind: type) -> Any:
        on_send(kind)
        return track(kind)

    @wraps(set_state)
    def fill(kind: type, state: Any) -> Any:
        return set_state(kind, state) if may_fill(kind) else kind

    module._get_or_create_tracker_id = send
    module._class_setstate = fill


def deserialise(header: dict[str, Any], frames: list[Any]) -> Any:
    """A result as a worker sent it to the scheduler."""
    return loads(dumps({"result": Serialized(header, frames)}))["result"]


def scheduler_identity(client: Any) -> dict[str, Any]:
    """What the scheduler last said of itself. Unlike `scheduler_info`, it never asks."""
    return dict(client._scheduler_identity)


def send_on_stream(client: Any, message: dict[str, Any]) -> None:
    """From the client's loop, sends the scheduler a message in order with its graphs."""
    client._send_to_scheduler_safe(message)


async def run_on_workers(
    connection: Any, function: bytes, args: bytes, workers: list[str] | None = None
) -> dict[str, Any]:
    """By address, the results of a pickled call, with None where it raised. A silent worker is left out."""
    call = {"op": "run", "function": function, "args": args}
    replies = await connection.broadcast(msg=call, workers=workers, on_error="ignore")
    return {address: reply.get("result") for address, reply in replies.items()}


async def add_scheduler_plugin(connection: Any, name: str, plugin: bytes, replace: bool) -> None:
    """Registers a plugin that is pickled already. Dask would pickle it by name, which needs amldask there."""
    await connection.register_scheduler_plugin(plugin=plugin, name=name, idempotent=not replace)


async def add_worker_plugin(connection: Any, name: str, plugin: bytes) -> dict[str, str]:
    """Registers or replaces a plugin that is pickled already. Returns its errors, by worker's address."""
    replies = await connection.register_worker_plugin(plugin=plugin, name=name, idempotent=False)
    return {
        address: reply["exception_text"] for address, reply in replies.items() if reply["status"] == "error"
    }
