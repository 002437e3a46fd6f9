"""What every part of our scheduler may use: the session, its pools, tasks, warnings and failing checks."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from distributed.core import Status
from distributed.scheduler import WorkerState

from amldask.errors import printable
from amldask.model.pool import Pool
from amldask.model.protocol import Bundle
from amldask.scheduler import dask_internals
from amldask.scheduler.demand import Demand
from amldask.scheduler.pools import Pools
from amldask.scheduler.state import Node, SessionState

log = logging.getLogger("amldask")
#: Seconds for a nanny to show that its node has outlived one of its workers.
NANNY_TIMEOUT = 3.0
#: Tasks that are looked at before anything else gets a turn.
AT_A_TIME = 5000


class BaseScheduler(dask_internals.HookedScheduler):
    def __init__(self, session: SessionState, **options: Any) -> None:
        self.session = session
        self.pools = Pools(session)
        #: Whether workers are restarting on new code, so that none gets a task.
        self.restarting = False
        #: Scatters that are under way, or wait for a worker.
        self.scattering = 0
        #: For each check whose last try failed, the error.
        self.failing: dict[str, str] = {}
        #: Workers that get no new task, each with the status that it last gave for itself.
        self.fenced: dict[str, Status] = {}
        #: Each gets a graph, the keys that are wanted of it and its client, and raises to refuse it.
        self.graph_checks: list[Callable[[Any, Any, str], None]] = []
        #: Gives the user's code, as it was sent.
        self.bundles: Callable[[], Iterable[Bundle]] = tuple
        self._spawned: set[asyncio.Future[Any]] = set()
        super().__init__(**options)

    @cached_property
    def demand(self) -> Demand:
        """Made when it is first needed, since it costs a little for every task."""
        return Demand(self, self.session.now)

    def needed_pools(self) -> list[Pool]:
        """Whether there is work, and for whom. Sleeping, waking and the idle limit all ask this."""
        return self.demand.needed(self.session.pools_with_target())

    def is_staying(self, worker: WorkerState) -> bool:
        """Whether it is here, and nothing has begun to end it."""
        node = self.session.node_of.get(worker.address)
        is_here = self.workers.get(worker.address) is worker and worker.address not in self.fenced
        return is_here and (node is None or node.job.active)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        task = asyncio.ensure_future(coroutine)
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)
        return task

    def spawn_checking(self, name: str, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Future[None]:
        async def checked() -> None:
            with self.checking(name):
                await coroutine

        return self.spawn(checked())

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """An error in the block stops nothing else, and `status` shows it until the block succeeds."""
        try:
            yield
        except Exception as error:
            if self.failing.get(name) != repr(error):
                log.exception("The scheduler failed at %s.", name)
            self.failing[name] = repr(error)
        else:
            self.failing.pop(name, None)

    def warn(self, message: str) -> None:
        """Every client shows it as a Python warning: a notebook under any cell, so it says whose and when."""
        message = printable(message)
        log.warning("%s", message)
        when = time.strftime("%H:%M:%S %Z")
        self.log_event("warn", f"amldask, session {self.session.record.session} at {when}: {message}")

    async def has_outlived(self, node: Node, worker: WorkerState) -> bool:
        """Whether the worker's process ended by itself, and not with its node."""
        return node.job.active and not self.restarting and await self.ask_nanny(node, worker) is not None

    async def ask_nanny(self, node: Node, worker: WorkerState) -> dask_internals.Kills | None:
        """None unless the node has outlived its worker."""
        asking = asyncio.ensure_future(dask_internals.memory_kills(self, worker))
        deadline = time.monotonic() + NANNY_TIMEOUT
        while not asking.done() and not node.silent and time.monotonic() < deadline:
            await asyncio.wait([asking], timeout=0.05)
        return None if asking.cancel() else asking.result()
