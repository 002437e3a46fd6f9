"""Every use that a user's process makes of a name that Dask or cloudpickle does not document.

The exceptions are the two subclasses, `SessionClient` and `AMLCluster`, which override private methods.
`tests/test_dask_internals.py` has a test for each, which fails when Dask moves it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import wraps
from typing import Any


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
    from distributed.protocol import Serialized, dumps, loads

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
