"""The client's side of the dispatcher: sends it a batch, submits the tasks it asks for, reads its news."""

from __future__ import annotations

import asyncio
import json
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import cloudpickle

from amldask import client_internals
from amldask.errors import AmlDaskError, SchedulerError
from amldask.manager import dispatcher
from amldask.manager.report import Report
from amldask.node import evaluation

cloudpickle.register_pickle_by_value(evaluation)
cloudpickle.register_pickle_by_value(dispatcher)

#: Bytes of items in one message.
PARCEL = 32 * 2**20
#: Seconds past a batch's timeout for which a silent scheduler is awaited.
SCHEDULER_TIMEOUT = 120.0
#: Seconds for a request that only tidies up.
TIDYING_TIMEOUT = 10.0


def pickled(value: Any, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise AmlDaskError(
            f"Cannot send {what} to the workers: {error}. Make what cannot be pickled in a loader."
        ) from error


@cache
def _pickled_dispatcher() -> bytes:
    return cloudpickle.dumps(dispatcher.Dispatcher())


class Remote:
    """A cluster, as `DaskManager` uses it."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def worker_names(self) -> list[Any]:
        # `client.scheduler_info()` is a cached view of a few workers.
        return [worker["name"] for worker in self._call("identity", n_workers=-1)["workers"].values()]

    def has_workers(self) -> bool:
        """Those being restarted count, and so do a session's nodes that are queued or asleep."""
        self._send_code()
        if self._census()[1]:
            return True
        about = self._call("identity", n_workers=0).get("amldask") or {}
        return bool(about and json.loads(self._call("amldask_snapshot"))["nodes_coming"])

    def load(self, token: str, loader: bytes) -> dict[str, str]:
        """Runs a loader on the workers that are here now, and returns the tracebacks by address."""
        self._send_code()
        answers = self._everywhere(evaluation.preload, token, loader)
        return {address: answer for address, answer in answers.items() if answer}

    def forget(self, tokens: list[str]) -> None:
        with suppress(SchedulerError):
            self._everywhere(evaluation.forget, tokens, callback_timeout=TIDYING_TIMEOUT)

    def run(
        self,
        func: Callable[..., Any],
        items: Sequence[Any],
        loaders: list[tuple[str, bytes]],
        report: Report,
        deadline: float | None,
        item_timeout: float | None,
    ) -> None:
        batch, job = uuid.uuid4().hex, pickle.dumps((pickled(func, "func"), loaders))
        timeout = None if deadline is None else deadline - time.monotonic()
        reply_timeout = None if timeout is None else max(timeout, 0) + SCHEDULER_TIMEOUT
        consumers: dict[str, Any] = {}
        try:
            self._ask(
                "open",
                batch=batch,
                client=self.client.id,
                job=job,
                timeout=timeout,
                item_timeout=item_timeout,
            )
            for first, parcel in _parcels(items, report.indices):
                self._ask("add", batch=batch, first=first, items=parcel)
            while True:
                reply = self._ask("poll", batch=batch, callback_timeout=reply_timeout)
                for key, address in reply["invitations"]:
                    consumers[key] = self._submit_consumer(key, address)
                for key in reply["ended"]:
                    consumers.pop(key).release()
                report.deaths.update(reply["deaths"])
                report.cause = reply["cause"]
                for event, *details in reply["news"]:
                    getattr(report, event)(*details)
                if reply["done"]:
                    return
        except SchedulerError:
            report.stopped("disconnected")
        finally:
            with suppress(SchedulerError):
                self._ask("discard", batch=batch, callback_timeout=TIDYING_TIMEOUT)
            for consumer in consumers.values():
                consumer.release()

    def _send_code(self) -> None:
        """Functions and loaders go to the workers outside any graph."""
        if send := getattr(self.client, "send_code", None):
            send()

    def _submit_consumer(self, key: str, address: str) -> Any:
        serve = evaluation.serve
        # Dask would pickle `serve` itself by name. A lambda has none, and takes it along by value.
        return self.client.submit(lambda: serve(key), key=key, workers=[address], pure=False)

    def _everywhere(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, Any]:
        """A worker that does not answer is left out: its successor loads what it needs when it needs it."""
        if not (workers := list(self._census()[0])):
            return {}
        call = {"function": cloudpickle.dumps(function), "args": pickle.dumps(arguments)}
        return self._wait_for(client_internals.run_on_workers, workers=workers, **call, **options)

    def _census(self) -> tuple[list[str], int]:
        """The first request of every operation. The dispatcher is installed once, and stays."""
        plugin = _pickled_dispatcher()
        self._wait_for(
            client_internals.add_scheduler_plugin, name=evaluation.PROTOCOL, plugin=plugin, replace=False
        )
        return self._ask("census")

    def _ask(self, request: str, **message: Any) -> Any:
        return self._call(f"{evaluation.PROTOCOL}_{request}", **message)

    def _call(self, request: str, **message: Any) -> Any:
        async def send(connection: Any, **fields: Any) -> Any:
            return await getattr(connection, request)(**fields)

        return self._wait_for(send, **message)

    def _wait_for(self, request: Callable[..., Any], **message: Any) -> Any:
        """Runs a coroutine function, which takes the client's connection first, on the client's loop."""
        if self.client.status != "running":
            raise SchedulerError(f"The Dask client is {self.client.status}. Connect a new one.")
        try:
            return self.client.sync(request, self.client.scheduler, **message)
        except (OSError, RuntimeError, asyncio.TimeoutError) as error:
            raise SchedulerError(f"The scheduler did not answer: {error!r}. Check that it is up.") from error


def _parcels(items: Sequence[Any], names: Sequence[int]) -> Iterator[tuple[int, list[bytes]]]:
    """Runs of pickled items, each with the index of its first."""
    first, size = 0, 0
    parcel: list[bytes] = []
    for index, item in enumerate(items):
        parcel.append(pickled(item, f"item {names[index]}"))
        size += len(parcel[-1])
        if size >= PARCEL or index == len(items) - 1:
            yield first, parcel
            first, size, parcel = index + 1, 0, []
