"""The Dask client that `connect()` and AMLCluster give: before it submits, the nodes get its code.

It overrides private methods of Dask's, which `tests/test_dask_internals.py` holds to their signatures.
"""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dask._task_spec import convert_legacy_graph
from dask.utils import parse_timedelta, typename
from distributed import Client

from amldask.errors import AmlDaskError
from amldask.model.words import held_by_old_code
from amldask.session import RUN_VARIABLE
from amldask.software.code import classes, keys
from amldask.software.code.loaded import LoadedCode
from amldask.software.code.sender import Sender

if TYPE_CHECKING:
    from amldask.session.session import Session

keys.follow_code()
classes.keep_own_classes()


def _after_code(method: Callable[..., Any]) -> Any:
    """For a coroutine of Dask's that sends functions or objects outside a graph."""

    @wraps(method)
    async def with_code(self: SessionClient, /, *arguments: Any, **options: Any) -> Any:
        if self._forwarding:
            await asyncio.shield(self._forwarding)
        if now := self._sender.pending(self):
            await self._sender.send(self, now)
        return await method(self, *arguments, **options)

    return with_code


class SessionClient(Client):
    #: Dask would link to the dashboard at the scheduler's address, where it does not listen.
    _link: str | None = None
    _session: Session | None = None
    #: Whether this process belongs to a `run`.
    _in_run = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._set_up()
        super().__init__(*arguments, **options)

    def _set_up(self) -> None:
        self._sender = Sender()
        #: On its own loop a client cannot wait, so code and the messages that follow it are queued.
        self._queued: deque[LoadedCode | dict[str, Any]] = deque()
        self._forwarding: asyncio.Future[None] | None = None

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        """A cluster's `scheduler_address` is for clients with no key. Its key comes when it starts."""
        if self.cluster is not None:
            await self.cluster
            self.security = self.cluster.security
            self.connection_args = self.rpc.connection_args = self.security.get_connection_args("client")
            self.scheduler = self.rpc(self.cluster.scheduler_comm.address)
        return await super()._start(*arguments, **options)

    @property
    def dashboard_link(self) -> str:
        return self._link or super().dashboard_link

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Under `run` nobody is there to add a pool, so a wait that cannot end raises."""
        from amldask.session import wait

        if (session := self._session) and not self.asynchronous:
            session.look()
            if self._in_run and timeout is None:
                wait.wait_for_workers(
                    session, n_workers, None, lambda _: None, threading.Event(), set(session.jobs)
                )
            elif session.snapshot.worker_count < n_workers:
                wait.wake(session, parse_timedelta(timeout))
        return super().wait_for_workers(n_workers, timeout)

    # Submitting

    def send_code(self) -> None:
        """Returns when the nodes run what this process has loaded, or what follows will wait for that."""
        if not (now := self._sender.pending(self)) or self.status in ("closing", "closed"):
            return
        if not self.asynchronous:
            self.sync(self._sender.send, self, now)
        elif (
            next((entry for entry in reversed(self._queued) if not isinstance(entry, dict)), None) is not now
        ):
            self._queued.append(now)
            self._forwarding = self._forwarding or asyncio.ensure_future(self._forward())

    @wraps(Client.submit)
    def submit(self, func: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.send_code()
        if self._sender.outdated and (held := self._still_outdated([options.get("key")])):
            raise AmlDaskError(held_by_old_code(held))
        if getattr(func, "__name__", "") == "_joblib_probe_task" and not self.asynchronous:
            self.sync(self.scheduler.ncores_running)  # It waits for nodes; joblib would give them 10 s.
        keys.KEYS.submitting = True
        try:
            return super().submit(func, *arguments, **options)
        finally:
            keys.KEYS.submitting = False

    @wraps(Client.map)
    def map(self, func: Any, *iterables: Any, **options: Any) -> Any:  # type: ignore[override]
        self.send_code()
        keys.KEYS.submitting = True
        try:
            return super().map(func, *iterables, **options)
        finally:
            keys.KEYS.submitting = False

    def _graph_to_futures(self, expr: Any, keys: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.send_code()
        if self._sender.outdated:
            self._refuse_outdated(expr, keys)
        return super()._graph_to_futures(expr, keys, *arguments, **options)

    @_after_code
    async def _run(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Dask's own, with this process's working folder added to the one request that it makes."""
        folder = {"folder": _working_folder()} if self._sender.is_ours else {}
        scheduler = SimpleNamespace(broadcast=partial(self.scheduler.broadcast, **folder))  # type: ignore[union-attr]
        return await Client._run(SimpleNamespace(scheduler=scheduler), function, *arguments, **options)  # type: ignore[arg-type]

    _run_on_scheduler = _after_code(Client._run_on_scheduler)
    _scatter = _after_code(Client._scatter)
    _retry = _after_code(Client._retry)
    _register_worker_plugin = _after_code(Client._register_worker_plugin)
    _register_scheduler_plugin = _after_code(Client._register_scheduler_plugin)

    def _refuse_outdated(self, expr: Any, wanted: Collection[Any]) -> None:
        """The scheduler could not: a future that this client has already would be finished at once."""
        if held := self._still_outdated(wanted):
            graph = convert_legacy_graph(dict(expr.__dask_graph__()))
            if reaching := keys.reach().among(held, graph, self._type_of):
                raise AmlDaskError(held_by_old_code(reaching))

    def _type_of(self, key: Any) -> str:
        kind = getattr(self.futures.get(key), "type", None)
        return typename(kind) if kind else ""

    def _still_outdated(self, wanted: Collection[Any]) -> list[Any]:
        outdated = self._sender.outdated
        if (held := [key for key in wanted if key in outdated]) and not self.asynchronous:
            self.sync(asyncio.sleep, 0)  # A future that was just deleted is released on the loop.
        return [key for key in held if self.futures.get(key) is outdated[key]]

    # The stream to the scheduler

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        before = self.scheduler_comm
        self._stream_handlers["amldask-code"] = partial(self._sender.hear, weakref.proxy(self))
        await super()._ensure_connected(timeout)
        if self.scheduler_comm is not before:
            self._sender.connected(self)

    def _send_to_scheduler(self, msg: dict[str, Any]) -> None:
        if msg["op"] == "update-graph" and self._sender.is_ours:
            msg.setdefault("folder", _working_folder())
            msg["of_run"] = RUN_VARIABLE in os.environ
        if not (self._forwarding and self.status == "running"):
            super()._send_to_scheduler(msg)
        elif self.asynchronous:
            self._queued.append(msg)
        else:
            self.loop.add_callback(self._send_to_scheduler, msg)  # type: ignore[union-attr]

    async def _forward(self) -> None:
        """Graphs whose code could not be sent fail with the reason."""
        error: Exception | None = None
        try:
            while self._queued:
                entry = self._queued[0]
                if not isinstance(entry, dict):
                    error = await self._try_to_send(entry)
                elif error and entry["op"] == "update-graph":
                    for key in entry["keys"]:
                        if key in self.futures and self.futures[key].status == "pending":
                            self._handle_task_erred(key, error)
                else:
                    self._send_to_scheduler_safe(entry)
                self._queued.popleft()
        finally:
            self._forwarding = None

    async def _try_to_send(self, now: LoadedCode) -> Exception | None:
        try:
            await self._sender.send(self, now)
        except Exception as error:
            return error
        return None


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return ""


def adopt(client: Client) -> None:
    """Makes one of these from a `Client` whose `__init__` is about to run."""
    if not isinstance(client, SessionClient):
        client.__class__ = _with_session(client.__class__)  # type: ignore[arg-type]
        client._set_up()  # type: ignore[attr-defined]


def adopt_clients_of(kind: type) -> None:
    """Dask tells a cluster nothing of its clients, and `Client(cluster)` is the usual way to get one."""
    usual = Client.__init__

    @wraps(usual)
    def start(client: Client, address: Any = None, *arguments: Any, **options: Any) -> None:
        if isinstance(address, kind):
            adopt(client)
        usual(client, address, *arguments, **options)

    Client.__init__ = start  # type: ignore[method-assign, assignment]


@cache
def _with_session(kind: Any) -> Any:
    return SessionClient if kind is Client else type(kind.__name__, (kind, SessionClient), {})
