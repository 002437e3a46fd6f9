"""The Dask client that `connect()` and AMLCluster give: before it submits, the nodes get its code."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

from dask.utils import parse_timedelta, typename
from distributed import Client

from amldask.client_internals import HookedClient, send_on_stream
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


class SessionClient(HookedClient):
    #: Dask would link to the dashboard at the scheduler's address, where it does not listen.
    _link: str | None = None
    _session: Session | None = None
    #: Whether that session is the one that `run` has started for this process.
    _is_runs_session = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._set_up()
        super().__init__(*arguments, **options)

    def _set_up(self) -> None:
        self._sender = Sender()
        #: Whether this process belongs to a `run`, whichever session it has connected to.
        self._is_runs_process = RUN_VARIABLE in os.environ
        #: On its own loop a client cannot wait, so code and the messages that follow it are queued.
        self._queued: deque[LoadedCode | dict[str, Any]] = deque()
        self._forwarding: asyncio.Future[None] | None = None

    async def _before_start(self) -> None:
        """A cluster's `scheduler_address` is for clients with no key. Its key comes when it starts."""
        if self.cluster is not None:
            await self.cluster
            self.security = self.cluster.security
            self.connection_args = self.rpc.connection_args = self.security.get_connection_args("client")
            self.scheduler = self.rpc(self.cluster.scheduler_comm.address)

    @property
    def dashboard_link(self) -> str:
        return self._link or super().dashboard_link

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Under `run` nobody is there to add a pool, so a wait that cannot end raises."""
        from amldask.session import wait

        if (session := self._session) and not self.asynchronous:
            session.look()
            if self._is_runs_session and timeout is None:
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

    def _before_graph(self, graph: Callable[[], Any], wanted: Collection[Any]) -> None:
        """The scheduler could not refuse: a future that this client has already would be finished at once."""
        self.send_code()
        held = self._sender.outdated and self._still_outdated(wanted)
        if held and (reaching := keys.reach().among(held, graph(), self._type_of)):
            raise AmlDaskError(held_by_old_code(reaching))

    async def _before_call(self) -> None:
        if self._forwarding:
            await asyncio.shield(self._forwarding)
        if now := self._sender.pending(self):
            await self._sender.send(self, now)

    def _run_options(self) -> dict[str, Any]:
        return {"folder": _working_folder()} if self._sender.is_ours else {}

    def _type_of(self, key: Any) -> str:
        kind = getattr(self.futures.get(key), "type", None)
        return typename(kind) if kind else ""

    def _still_outdated(self, wanted: Collection[Any]) -> list[Any]:
        outdated = self._sender.outdated
        if (held := [key for key in wanted if key in outdated]) and not self.asynchronous:
            self.sync(asyncio.sleep, 0)  # A future that was just deleted is released on the loop.
        return [key for key in held if self.futures.get(key) is outdated[key]]

    # The stream to the scheduler

    def _message_handlers(self) -> dict[str, Callable[..., None]]:
        return {"amldask-code": partial(self._sender.hear, weakref.proxy(self))}

    def _on_connection(self) -> None:
        self._sender.connected(self)

    def _holds_back(self, message: dict[str, Any]) -> bool:
        """Messages queue behind code that is on its way."""
        if message["op"] == "update-graph" and self._sender.is_ours:
            message.setdefault("folder", _working_folder())
            message["of_run"] = self._is_runs_process
        if not (self._forwarding and self.status == "running"):
            return False
        if self.asynchronous:
            self._queued.append(message)
        else:
            self.loop.add_callback(self._offer, message)  # type: ignore[union-attr]
        return True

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
                            self._fail_future(key, error)
                else:
                    send_on_stream(self, entry)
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
