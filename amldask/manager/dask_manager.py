"""`DaskManager`: a map for evaluations that each need a whole worker, and that may hang or crash."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from types import BuiltinMethodType, MethodType
from typing import Any, TypeVar

from distributed import Client

from amldask.errors import AmlDaskError
from amldask.manager.binding import Loader
from amldask.manager.checkpoint import opened
from amldask.manager.here import run_here
from amldask.manager.nannies import keep_nannies
from amldask.manager.remote import Remote, pickled
from amldask.manager.report import ItemFailure, Report, logger
from amldask.node import evaluation
from amldask.settings.values import duration

__all__ = ["DaskManager"]

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Registration:
    loader: Callable[[], Any]
    token: str
    #: Pickled before it ran, so that a loader which caches its value does not carry that along.
    pickled: bytes
    value: Any
    #: What a checkpoint knows it by.
    known: Loader


class DaskManager:
    """Runs a function over items, one item at a time on each worker of any Dask cluster.

    With no client, or no workers, it runs them in this process. It waits for a session's nodes that are
    queued or asleep.

    >>> with DaskManager(client) as manager:
    ...     manager.register(load_data)
    ...     results = manager.map(evaluate, items, using=[load_data], item_timeout=60)
    """

    def __init__(self, client: Client | None = None) -> None:
        if client is not None and not isinstance(client, Client):
            raise AmlDaskError(
                f"DaskManager takes a Dask Client, not {type(client).__name__}. "
                "For a cluster, pass cluster.get_client()."
            )
        if client is not None and client.asynchronous:
            raise AmlDaskError("DaskManager blocks, so it needs a Client made without asynchronous=True.")
        self._remote = None if client is None else Remote(client)
        self._registered: dict[Hashable, _Registration] = {}
        self._registering = threading.RLock()
        self._closed = False
        self._failures: dict[int, ItemFailure] = {}

    @property
    def failures(self) -> dict[int, ItemFailure]:
        """For each index of the last map that has no result, its `reason`, `traceback` and `worker`."""
        return self._failures

    @property
    def worker_names(self) -> list[Any]:
        """The names of all the workers connected now."""
        return self._remote.worker_names() if self._remote else []

    @property
    def num_workers(self) -> int:
        """How many workers are connected now."""
        return len(self.worker_names)

    def register(self, loader: Callable[[], Result]) -> Result:
        """Calls `loader()` here and once in every worker process, and returns the value made here.

        The loader travels; its value never does. A worker that joins or restarts later calls it before its
        first item. Registering the same loader again only returns the value.
        """
        self._require_open()
        if not callable(loader):
            raise AmlDaskError(f"register takes a function that loads the data, not {type(loader).__name__}.")
        with self._registering:
            if _identity(loader) not in self._registered:
                self._registered[_identity(loader)] = self._load(loader)
            return self._registered[_identity(loader)].value

    def map(
        self,
        func: Callable[..., Result],
        items: Iterable[Item],
        *,
        using: Iterable[Callable[[], Any]] = (),
        timeout: float | str | timedelta | None = None,
        item_timeout: float | str | timedelta | None = None,
        describe: Callable[[Item], Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_version: str | None = None,
    ) -> list[Result | None]:
        """Returns `func(item, *values)` for each item, in the order given.

        An item that raises, kills its worker or runs out of time gives None, and is logged with its index on
        the `amldask.manager` logger. Workers that were stuck have been restarted by the time this returns.

        Parameters
        ----------
        using
            Registered loaders. Their values follow the item, in this order.
        timeout
            Seconds, or a duration such as "30m", for the whole batch.
        item_timeout
            The same for each item, counted from when it starts.
        describe
            Gives an item's name for the log. The default is a short repr.
        checkpoint
            A file that gets each result as it arrives. Items whose results it has do not run again. It is
            refused if the function, the values and code of yours that it uses, or the loaders have changed.
        checkpoint_version
            Names the version of all those, in place of comparing them, so that a fix keeps finished items.
        """
        self._require_open()
        if not callable(func):
            raise AmlDaskError(
                f"map takes the function first and then the items, but got {type(func).__name__}."
            )
        seconds, item_seconds = _seconds("timeout", timeout), _seconds("item_timeout", item_timeout)
        if checkpoint is None and checkpoint_version is not None:
            raise AmlDaskError("checkpoint_version needs a checkpoint. Give its path as checkpoint=.")
        used = self._registrations(using)
        self._failures = {}
        if not (batch := list(items)):
            return []
        deadline = None if seconds is None else time.monotonic() + seconds
        loaders = [(registration.known, registration.value) for registration in used]
        opening = opened(checkpoint, func, loaders, batch, checkpoint_version)
        with nullcontext() if checkpoint is None else opening as stored:
            report = Report(batch, describe, stored)
            try:
                if missing := [batch[index] for index in report.indices]:
                    with report.progress():
                        self._run(func, missing, used, report, deadline, item_seconds)
            finally:
                self._failures = report.failures()
                if stored:
                    stored.note_changes(report.ran_here)
        return report.conclude()

    def _run(
        self,
        func: Callable[..., Any],
        items: list[Any],
        used: list[_Registration],
        report: Report,
        deadline: float | None,
        item_timeout: float | None,
    ) -> None:
        if self._remote and self._remote.has_workers():
            loaders = [(each.token, each.pickled) for each in used]
            with keep_nannies(self._remote.client):
                self._remote.run(func, items, loaders, report, deadline, item_timeout)
        else:
            if self._remote:
                logger.warning("The cluster has no workers, so this map runs in this process.")
            run_here(func, items, [each.value for each in used], report, deadline, item_timeout)

    def close(self) -> None:
        """Frees the registered values, here and on the workers. The client and the cluster stay up."""
        with self._registering:
            self._closed = True
            tokens = [each.token for each in self._registered.values()]
            self._registered.clear()
        if tokens:
            self._forget(tokens)

    def __enter__(self) -> DaskManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, loader: Callable[[], Any]) -> _Registration:
        token, name = uuid.uuid4().hex, _name(loader)
        payload = pickled(loader, f"the loader {name}") if self._remote else b""
        known = Loader(loader)
        try:
            value = evaluation.load(token, loader)
            if self._remote and (failures := self._remote.load(token, payload)):
                address, traceback = next(iter(failures.items()))
                others = f" and {len(failures) - 1} more" if len(failures) > 1 else ""
                raise AmlDaskError(
                    f"The loader {name} ran here but failed on worker {address}{others}. "
                    f"Every worker needs the modules and files that it uses.\n{traceback}"
                )
        except Exception:
            self._forget([token])
            raise
        return _Registration(loader, token, payload, value, known)

    def _forget(self, tokens: list[str]) -> None:
        evaluation.forget(tokens)
        if self._remote:
            self._remote.forget(tokens)

    def _registrations(self, using: Iterable[Callable[[], Any]]) -> list[_Registration]:
        if callable(using):
            raise AmlDaskError(f"using takes a list of loaders: write using=[{_name(using)}].")
        found = []
        for loader in using:
            if _identity(loader) not in self._registered:
                raise AmlDaskError(
                    f"{_name(loader)} is not a registered loader. Call register(loader) first, "
                    "and put that same loader, not its value, in using."
                )
            found.append(self._registered[_identity(loader)])
        return found

    def _require_open(self) -> None:
        if self._closed:
            raise AmlDaskError("This DaskManager is closed. Make a new one.")


def _identity(loader: Callable[[], Any]) -> Hashable:
    """Each mention of a bound method makes a new object, so those are compared by what they bind."""
    return loader if isinstance(loader, MethodType | BuiltinMethodType) else id(loader)


def _name(loader: object) -> str:
    return getattr(loader, "__name__", type(loader).__name__)


def _seconds(name: str, value: object) -> float | None:
    try:
        return None if value is None else duration(value)
    except ValueError as error:
        raise AmlDaskError(f"{name}={value!r} is not a duration: {error}.") from None
