"""AMLCluster: a session as a Dask cluster object."""

from __future__ import annotations

import asyncio
import atexit
import math
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any

from dask.utils import parse_timedelta
from distributed.core import Status, rpc
from distributed.exceptions import WorkerStartTimeoutError
from distributed.utils import Log, Logs, NoOpAwaitable

from amldask.client_internals import HookedCluster
from amldask.control import tls
from amldask.control.ports import plain_address
from amldask.errors import AmlDaskError, printable, require_linux
from amldask.jobs.render import render_job
from amldask.model.words import shape
from amldask.session import LOCAL_NOTICE, client, data, logs, shared, status, wait
from amldask.session.handle import Handle
from amldask.session.session import Session

#: `get_logs` reads the nodes' logs of this many of the latest jobs.
LOGGED_JOBS = 20


@dataclass
class Adapting:
    """What `adapt` returns. The bounds are in workers, or in nodes if they were given so."""

    minimum: float
    maximum: float
    #: Leaves the pool at its present size.
    stop: Callable[[], Any] = field(repr=False)


class AMLCluster(HookedCluster):
    """A Dask cluster whose pools are Azure ML jobs, or local processes where no workspace is configured.

    Keywords are the settings' keys, such as `pool`, `nodes`, `nworkers` and `idle_timeout`; `nodes` is 0
    unless set. It returns once the job is submitted; `wait_for_workers` waits for the nodes.

    `close()` ends what this object created, and so does the interpreter's exit unless `session` was named.
    `shutdown_on_close=False` leaves everything running in both cases, and True ends it in both.
    """

    def __init__(
        self,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        quiet: bool = False,
        shutdown_on_close: bool | None = None,
        **settings: Any,
    ) -> None:
        self._set_up(settings, False, asynchronous, loop, quiet, shutdown_on_close)

    @classmethod
    def from_name(
        cls,
        name: str,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        quiet: bool = False,
        shutdown_on_close: bool | None = None,
    ) -> AMLCluster:
        """Takes up a live session, whether a task or another AMLCluster started it.

        Calling `close()` ends that whole session, as dask-ctl expects. The end of a `with` block ends only
        what this object added, and the interpreter's exit ends nothing.
        """
        cluster = cls.__new__(cls)
        cluster._set_up({"session": name}, True, asynchronous, loop, quiet, shutdown_on_close)
        return cluster

    def _set_up(
        self,
        settings: dict[str, Any],
        attach: bool,
        asynchronous: bool,
        loop: Any,
        quiet: bool,
        shutdown_on_close: bool | None,
    ) -> None:
        require_linux("AMLCluster")
        if "n_workers" in settings:
            raise AmlDaskError(
                "n_workers is ambiguous here. Give nodes= and nworkers= for each, or call scale(n)."
            )
        self._handle = Handle(settings, self._say)
        self._attached = attach
        self._is_asynchronous = asynchronous
        self.shutdown_on_close = shutdown_on_close
        self._operations = ThreadPoolExecutor(1)  # One, so that calls that are not awaited keep their order.
        self._pending: list[Future[Any]] = []
        self._starting: asyncio.Future[None] | None = None
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=quiet, name=self._handle.name)
        if not asynchronous:
            self.status: Any = Status.closed  # Until there is something to close.
            self._open()
            self._start_loop()
            self.sync(self._connect)

    def _open(self) -> None:
        self._handle.attach() if self._attached else self._handle.open(
            private=self.shutdown_on_close is not False
        )
        atexit.register(self._at_exit)
        shared.OPEN.append(self._handle.settings)
        data.OPEN.append(self._handle)

    @property
    def scheduler_address(self) -> str:
        """Where a plain `Client` of this user's gets in, on this machine. `Client(cluster)` has the key."""
        return plain_address(self.scheduler_comm.address) if self.scheduler_comm else "<Not Connected>"

    async def _connect(self) -> None:
        control = self._handle.session().client
        self.security = tls.security(control.key)
        self.scheduler_comm = rpc(
            control.address, connection_args=self.security.get_connection_args("client")
        )
        await self._follow_scheduler()
        self.name = self._handle.name  # Dask has taken the name of whichever cluster came first.

    async def _open_and_connect(self) -> None:
        self.status = Status.starting
        try:
            await self._off_loop(self._open)
        except Exception:
            self.status = Status.closed
            raise
        await self._connect()

    def __await__(self) -> Generator[Any, None, AMLCluster]:
        async def started() -> AMLCluster:
            if self.status == Status.created:
                self.status = Status.starting
                self._starting = asyncio.ensure_future(self._open_and_connect())
            if self._starting:
                await self._starting
            return self

        return started().__await__()

    def _say(self, message: str) -> None:
        if message == LOCAL_NOTICE and self._has_logged(message):
            return
        self._add_to_log(message)
        if not self.quiet:
            print(printable(message), file=sys.stderr)

    def _off_loop(self, action: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        self._pending = [future for future in self._pending if not future.done()]
        self._pending.append(self._operations.submit(action, *arguments))
        return asyncio.wrap_future(self._pending[-1])

    def _do(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Blocks, or in asynchronous mode starts the action and returns what may be awaited."""
        if self.status != Status.running:
            state = (
                "not started: await it first"
                if self.status in (Status.created, Status.starting)
                else "closed"
            )
            raise AmlDaskError(f"This AMLCluster is {state}.")
        return self._off_loop(action, *arguments) if self.asynchronous else action(*arguments)

    def scale(self, n: int | None = None, *, nodes: int | None = None, pool: str | None = None) -> Any:
        """Brings a pool to `n` workers, rounded up to whole nodes, or to `nodes`, and stops it adapting.

        Nodes that are added come in one job. Shrinking moves data first, and raises where it cannot, or
        where no choice of whole jobs gives that size.
        """
        if (n is None) == (nodes is None):
            raise AmlDaskError("Give either scale(n), in workers, or scale(nodes=n).")
        return self._do(self._handle.scale, pool, _whole(n, "n"), _whole(nodes, "nodes"))

    def add_pool(self, pool: str, **settings: Any) -> Any:
        """Adds another AmlCompute cluster's workers. Keywords are a pool's settings, such as `nodes`."""
        return self._do(self._handle.add_pool, pool, settings)

    def adapt(  # type: ignore[override]
        self,
        *,
        minimum: float | None = None,
        maximum: float | None = None,
        minimum_nodes: int | None = None,
        maximum_nodes: int | None = None,
        pool: str | None = None,
    ) -> Adapting:
        """Lets the scheduler grow and shrink a pool with the work, by one-node jobs, until `scale` is called.

        `minimum` and `maximum` are in workers. With no maximum, the AmlCompute cluster's applies.
        """
        workers = _bounds(minimum, maximum, "")
        nodes = _bounds(minimum_nodes, maximum_nodes, "_nodes")
        if workers.keys() & nodes.keys():
            raise AmlDaskError("Give each bound once: in workers or in nodes.")
        self._do(self._handle.adapt, pool, workers, nodes)
        given = nodes | workers
        stop = partial(self._do, self._handle.stop_adapting, pool)
        return Adapting(given.get("min_nodes", 0), given.get("max_nodes", math.inf), stop)

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Returns when so many have joined. If a job fails meanwhile, it raises with the reason."""
        if not isinstance(n_workers, int) or n_workers < 1:
            raise ValueError(f"`n_workers` must be a positive integer. Instead got {n_workers}.")
        seconds, stopped = parse_timedelta(timeout), threading.Event()

        def block() -> None:
            if (
                have := self._handle.wait_for_workers(n_workers, seconds, stopped)
            ) < n_workers and not stopped.is_set():
                raise WorkerStartTimeoutError(have, n_workers, seconds or 0)

        async def wait_off_loop() -> None:
            try:
                await asyncio.gather(
                    *(asyncio.wrap_future(future) for future in self._pending if not future.done())
                )
                await asyncio.to_thread(block)
            finally:
                stopped.set()
            await self._list_new_workers()

        if self.asynchronous:
            return wait_off_loop()
        self._do(block)
        return self.sync(self._list_new_workers)

    async def _list_new_workers(self) -> None:
        """Adds to `scheduler_info` the workers of which the scheduler's news is still on its way.

        It removes none, since Dask stops reading that news when a worker that it does not list leaves.
        """
        identity = await self.scheduler_comm.identity(n_workers=-1)
        self.scheduler_info["workers"].update(identity["workers"])

    def sync(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """Brings the session's packages and code up to what is on disk, and returns what changed.

        `code=FOLDER` adds a folder, as that setting does. No node is bought and no result is lost. Given a
        coroutine function, it runs that, as Dask's does.
        """
        if arguments and callable(arguments[0]):
            return super().sync(*arguments, **options)
        if arguments or options.keys() - {"code"}:
            raise AmlDaskError("sync takes only code=FOLDER. Give other settings to AMLCluster().")
        return self._do(self._handle.sync, options.get("code"))

    def job_yaml(self, pool: str | None = None) -> str:
        """The job that gives a pool its nodes, as `amldask render` prints it."""
        return render_job(self._handle.job(pool))

    async def _all_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Logs:
        session, found = self._handle.session(), Logs()

        def stored() -> dict[str, str]:
            own = logs.own_logs(session)
            sources = {"Scheduler": own["scheduler"]} if scheduler and "scheduler" in own else {}
            if workers is True:
                session.observe()
                with suppress(AmlDaskError):  # It has had no job.
                    sources |= logs.node_logs(
                        session, logs.choose_nodes(session, None, None)[0][-LOGGED_JOBS:], None
                    )
            return logs.whole(sources)

        with suppress(OSError):
            if self.status == Status.running and await asyncio.to_thread(session.client.listening):
                found = await self._live_logs(cluster, scheduler, workers)
        found.update({name: Log(text) for name, text in (await asyncio.to_thread(stored)).items()})
        return found

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The scheduler's log, live workers' by address, and nodes' by JOB:RANK, which outlast them."""
        if self.status == Status.closed and not self._is_asynchronous:  # Its loop has stopped.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, self._all_logs(cluster, scheduler, workers)).result()
        return self.sync(self._all_logs, cluster, scheduler, workers)

    @property
    def dashboard_link(self) -> str:
        """Dask's dashboard. On a ComputeInstance the link goes through the instance's own proxy."""
        session = self._handle.session() if self._handle.is_open else None
        return status.links(session)["dashboard"] or str(super().dashboard_link)

    def close(self, timeout: float | None = None) -> Any:
        """Ends what this object created, or after `from_name` the whole session, and says what it cost."""
        return self._finish(everything=self._attached, timeout=timeout)

    def __exit__(self, *error: Any) -> None:
        self._finish(everything=self._attached and bool(self.shutdown_on_close))

    async def __aexit__(self, *error: Any) -> None:
        await self._finish(everything=self._attached and bool(self.shutdown_on_close))

    def _finish(self, everything: bool, timeout: float | None = None) -> Any:
        if self.status in (Status.closed, Status.closing):
            return NoOpAwaitable() if self.asynchronous else None
        if self.asynchronous:
            return asyncio.wait_for(self._leave_and_end(everything), timeout)
        self.sync(self._leave_scheduler, callback_timeout=timeout)
        self._stop_loop()
        self._end(everything)
        return None

    async def _leave_and_end(self, everything: bool) -> None:
        with suppress(Exception):
            await (self._starting or NoOpAwaitable())
        await self._leave_scheduler()
        await self._off_loop(self._end, everything)

    def _end(self, everything: bool) -> None:
        atexit.unregister(self._at_exit)
        shared.OPEN[:] = [each for each in shared.OPEN if each is not self._handle.settings]
        data.OPEN[:] = [handle for handle in data.OPEN if handle is not self._handle]
        if self.shutdown_on_close is not False and self._handle.is_open:
            self._handle.close(everything)

    def _at_exit(self) -> None:
        self.status = Status.closed
        if self.shutdown_on_close or self._handle.anonymous:
            try:
                self._end(everything=self._attached)
            except AmlDaskError as error:
                print(error, file=sys.stderr)

    def _look(self) -> Session | None:
        """The session as its scheduler alone sees it, which is quick enough to redraw often."""
        if self.status != Status.running:
            return None
        session = self._handle.session()
        session.look(timeout=2)
        return session if session.scheduler == "up" else None

    def __repr__(self) -> str:
        start = f"AMLCluster({self.name!r}, {self.scheduler_address!r}"
        if (session := self._look()) is None:
            return f"{start}, {'not answering' if self.status == Status.running else self.status.name})"
        parts = []
        for pool in [
            pool for pool in session.pools.values() if pool.wanted.spec or session.active(pool.name)
        ]:
            size = wait.size_of(session, session.active(pool.name))
            bounds = (
                ", adapting from {} to {} nodes".format(*pool.target)
                if pool.wanted.adaptive and not pool.ended
                else ""
            )
            parts.append(f"{pool.name}: {shape(size.nodes, pool.layout)}, {size.workers:,} joined{bounds}")
        return f"{start}, {'; '.join(parts) or 'no pool'})"

    def _widget_status(self) -> str:
        return escape(repr(self))

    def _repr_html_(self, cluster_status: Any = None) -> str:
        if (session := self._look()) is None:
            return f"<p>{escape(repr(self))}</p>"

        def row(tag: str, cells: Any) -> str:
            style = "text-align: left; padding: 2px 16px 2px 0"
            return (
                "<tr>" + "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"
            )

        pools, workspace = status.pools(session, asked_azure=False), session.backend.workspace
        rows = [row("th", status.POOL_HEADINGS), *(row("td", status.pool_row(pool)) for pool in pools)]
        where = f"workspace {workspace.name}" if workspace else "this machine (local backend)"
        link = escape(self.dashboard_link)
        return (
            f'<div><h3 style="margin-bottom: 4px">AMLCluster {escape(self.name)}</h3>'
            f"<p>Scheduler {escape(self.scheduler_address)}, pools on {escape(where)}.<br>"
            f'Dashboard: <a href="{link}" target="_blank">{link}</a></p>'
            + (
                f"<table>{''.join(rows)}</table>"
                if pools
                else "<p>No pool has nodes; call <code>scale</code>.</p>"
            )
            + "".join(f"<p>{escape(note)}</p>" for note in session.snapshot.notes)
            + "</div>"
        )


client.adopt_clients_of(AMLCluster)


def _whole(number: Any, name: str) -> int | None:
    if number is not None and (isinstance(number, bool | str) or number < 0 or number % 1):
        raise AmlDaskError(f"{name} must be a whole number, 0 or more, not {number!r}.")
    return None if number is None else int(number)


def _bounds(minimum: Any, maximum: Any, unit: str) -> dict[str, int]:
    low, high = (
        _whole(minimum, f"minimum{unit}"),
        _whole(None if maximum == math.inf else maximum, f"maximum{unit}"),
    )
    if high is not None and high < max(low or 0, 1):
        raise AmlDaskError(f"maximum{unit} must be at least 1, and at least minimum{unit}.")
    return {key: value for key, value in (("min_nodes", low), ("max_nodes", high)) if value is not None}
