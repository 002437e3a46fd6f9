"""Remembers each `client.run` that succeeded on all workers, and repeats it on later ones before any task."""

from __future__ import annotations

import asyncio
import hashlib
import pickle
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.utils import funcname
from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from amldask.model.words import duration, size
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler

#: The most that the list holds.
MAX_CALLS, MAX_BYTES = 1000, 64 * 2**20
#: Seconds that a repeat may take, besides ten times what the call took at first.
REPEAT_TIME = 600.0
WAY_OUT = (
    "`client.restart()` forgets all such calls and discards all results; `amldask scheduler-up "
    "--no-repeat-run` stops repeating them."
)


@dataclass(eq=False)
class Call:
    #: The pickled function, args and kwargs.
    message: dict[str, bytes]
    seconds: float
    #: The client's working folder, if it has said.
    folder: str
    made: float = field(default_factory=time.time)
    #: Why no other worker is given it: it ended or froze one.
    fatal: str = ""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.message.values()))

    def __str__(self) -> str:
        name = "..."
        with suppress(Exception):
            name = funcname(pickle.loads(self.message["function"]))
        return f"client.run({name}) of {time.strftime('%H:%M:%S', time.localtime(self.made))}"


@dataclass
class WorkerSetUp:
    """Of one worker."""

    done: set[Call] = field(default_factory=set)
    failures: dict[Call, str] = field(default_factory=dict)
    #: Whether it joined after calls had been left out of the list.
    incomplete: bool = False


class SetUp(SchedulerPlugin):
    name = "amldask-set-up"

    def __init__(self, scheduler: BaseScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        #: In the order in which they are repeated, by a digest of their message.
        self._calls: dict[bytes, Call] = {}
        self._overflowed = False
        self._workers: dict[WorkerState, WorkerSetUp] = {}
        #: For each worker that is repeating calls, the end of that.
        self._repeats: dict[WorkerState, asyncio.Future[None]] = {}
        #: Calls that clients await, and when the last one ended.
        self._awaited = 0
        self.ended_at = 0.0
        scheduler.add_plugin(self)

    @property
    def busy(self) -> bool:
        return bool(self._awaited or self._repeats)

    @property
    def overflow(self) -> str:
        """Why later workers cannot be set up as the present ones are. Empty if they can."""
        if not (self._overflowed and self.state.limits.repeat_run):
            return ""
        return (
            f"More was sent with client.run than is remembered for later workers ({MAX_CALLS:,} different "
            f"calls, or {size(MAX_BYTES)}). {WAY_OUT}"
        )

    def notes(self) -> list[str]:
        """For `status`."""
        failures = (self.failure(worker) for worker in self._workers)
        sleepless = self.overflow and f"The session does not sleep. {self.overflow}"
        return [note for note in (sleepless, next(filter(None, failures), "")) if note]

    # The first time

    async def run(
        self, message: dict[str, Any], broadcast: Callable[..., Awaitable[Any]], all_workers: bool
    ) -> Any:
        """Serves a `client.run`. `broadcast` sends it to the workers."""
        self._awaited += 1
        try:
            while self._repeats:  # Earlier calls come first.
                await asyncio.wait(self._repeats.values())
            workers, began = list(self._workers), time.monotonic()
            replies = await broadcast()
            succeeded = all(isinstance(reply, dict) and reply["status"] == "OK" for reply in replies.values())
            if all_workers and succeeded and self.state.limits.repeat_run:
                fields = {name: message[name] for name in ("function", "args", "kwargs")}
                await self._remember(
                    Call(fields, time.monotonic() - began, message.get("folder", "")), workers, replies
                )
            return replies
        finally:
            self._awaited -= 1
            self.ended_at = self.state.now()

    async def _remember(self, call: Call, workers: list[WorkerState], replies: dict[str, Any]) -> None:
        digest = hashlib.sha256(b"".join(call.message.values())).digest()
        earlier = self._calls.pop(digest, None)
        for progress in self._workers.values() if earlier else ():
            progress.done.discard(earlier)
            progress.failures.pop(earlier, None)  # type: ignore[arg-type]
        if written := next(filter(None, (reply.get("wrote") for reply in replies.values())), None):
            return self.scheduler.warn(
                f"{call} changed {written}, which all nodes share, so later workers will not repeat it. If "
                "it also sets workers up, do that in a call of its own."
            )
        if len(self._calls) >= MAX_CALLS or sum(c.nbytes for c in (call, *self._calls.values())) > MAX_BYTES:
            if not self._overflowed:
                self._overflowed = True
                self.scheduler.warn(
                    f"The session will not sleep, and tasks fail on new workers. {self.overflow}"
                )
            return None
        self._calls[digest] = call
        for worker, progress in self._workers.items():
            if worker in workers:
                progress.done.add(call)
            elif worker.status is not Status.init:  # It has joined meanwhile.
                self._start(worker)
        if self._repeats:
            await asyncio.wait(self._repeats.values())
        return None

    # Later workers

    def holds(self, worker: WorkerState) -> bool:
        """Whether a worker that is ready for tasks must wait. It is then started when its calls are done."""
        if worker.status is Status.init and self._next(worker):
            self._start(worker)
        return worker.status is Status.init and worker in self._repeats

    def is_repeating(self, worker: WorkerState) -> bool:
        return worker in self._repeats

    def failure(self, worker: WorkerState | None) -> str:
        """Why its tasks must fail. Empty for a worker that is set up as the others are."""
        progress = self._workers.get(worker)  # type: ignore[arg-type]
        if not (progress and self.state.limits.repeat_run):
            return ""
        return next(iter(progress.failures.values()), self.overflow if progress.incomplete else "")

    def _start(self, worker: WorkerState) -> None:
        if worker not in self._repeats:
            self._repeats[worker] = self.scheduler.spawn(self._repeat_all(worker, self._workers[worker]))

    def _next(self, worker: WorkerState) -> Call | None:
        if worker not in self._workers or not self.state.limits.repeat_run:
            return None
        return next((call for call in self._calls.values() if call not in self._workers[worker].done), None)

    async def _repeat_all(self, worker: WorkerState, progress: WorkerSetUp) -> None:
        try:
            while call := self._next(worker):
                if problem := call.fatal or await self._repeat(worker, call):
                    progress.failures[call] = (
                        f"Worker {worker.name} is not set up as the earlier ones were, so it runs no task: "
                        f"{call} failed when it was repeated there, with {problem}. Remove the cause and "
                        f"make the same call again. {WAY_OUT}"
                    )
                progress.done.add(call)
        finally:
            self._repeats.pop(worker, None)
            self.ended_at = self.state.now()
            if worker in self._workers and worker.status is Status.init:
                self.scheduler.handle_worker_status_change(Status.running, worker, "amldask-set-up")

    async def _repeat(self, worker: WorkerState, call: Call) -> str:
        """Returns the error, if there is one."""
        seconds, began = REPEAT_TIME + 10 * call.seconds, time.monotonic()
        node = self.state.node_of.get(worker.address)
        message = {**call.message, "folder": call.folder} if call.folder and node else call.message
        reply = await dask_internals.run_on(self.scheduler, worker, message, seconds)
        if reply["status"] == "OK":
            return ""
        if reply["status"] == "silent" and time.monotonic() - began >= seconds:
            call.fatal = f"no answer in {duration(seconds)}"
            self.scheduler.spawn(self._replace(worker))
        elif reply["status"] == "silent" and node and await self.scheduler.has_outlived(node, worker):
            call.fatal = "the death of the worker's process"
        return call.fatal or str(reply["exception_text"])

    async def _replace(self, worker: WorkerState) -> None:
        await self.scheduler.restart_workers(
            [worker.address], wait_for_workers=False, on_error="return", stimulus_id="amldask-set-up"
        )

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._workers[scheduler.workers[worker]] = WorkerSetUp(incomplete=self._overflowed)

    def remove_worker(self, scheduler: Any, worker: str, **details: Any) -> None:
        for gone in [known for known in self._workers if known.address == worker]:
            del self._workers[gone]
            self._repeats.pop(gone, None)

    def restart(self, scheduler: Any) -> None:
        self._calls.clear()
        self._overflowed = False
