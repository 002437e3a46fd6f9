"""What `DaskManager` runs on workers and nannies. It travels by value, since nodes lack amldask.

Travelling by value copies this module's globals for every call, so nothing that must last is kept in them.
It cannot import `dask_internals`, so `tests/test_dask_internals.py` tests its undocumented names one by one.
"""

from __future__ import annotations

import asyncio
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from types import ModuleType
from typing import Any

import cloudpickle
import psutil
from distributed import get_worker, utils

#: Begins every name that is added to a scheduler or a worker. Both outlive their clients, which may be of
#: other versions, so change it whenever a message changes.
PROTOCOL = "amldask_map3"


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loaded = False
        self.value: Any = None


def _slots() -> dict[str, _Slot]:
    return vars(sys.modules.setdefault(f"_{PROTOCOL}", ModuleType(PROTOCOL))).setdefault("slots", {})


def load(token: str, loader: Callable[[], Any]) -> Any:
    """This process's value for a token. A loader that raised is tried again the next time."""
    slot = _slots().setdefault(token, _Slot())
    with slot.lock:
        if not slot.loaded:
            slot.value, slot.loaded = loader(), True
        return slot.value


def _load_pickled(token: str, loader: bytes) -> Any:
    return load(token, lambda: pickle.loads(loader)())


async def preload(token: str, loader: bytes, dask_worker: Any) -> str:
    """Loads a value, off the worker's event loop. Returns the traceback if that fails."""
    # So that `get_worker()` answers, as it does when a late worker loads inside a task.
    context = copy_context()
    if current_worker := getattr(sys.modules["distributed.worker"], "_worker_cvar", None):
        context.run(current_worker.set, dask_worker)
    runner = context.run(Runner, execution_state=dask_worker.execution_state)
    try:
        outcome = runner.submit(attempt, _load_pickled, token, loader)
        succeeded, value = await asyncio.wrap_future(outcome)
        return "" if succeeded else value
    finally:
        runner.stop()


def forget(tokens: Iterable[str]) -> None:
    for token in tokens:
        _slots().pop(token, None)


def attempt(function: Callable[..., Any], *arguments: Any) -> tuple[bool, Any]:
    """True and the result, or False and the traceback, as text because not every exception pickles."""
    try:
        return True, function(*arguments)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") == __name__:
            frames = frames.tb_next
        return False, "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class Runner:
    """A thread that can be left behind: unlike an executor's, it is never joined, not even at exit."""

    def __init__(self, **task_state: Any) -> None:
        """It inherits the state through which `get_worker()` and `get_client()` find their answers."""
        self._calls: SimpleQueue[Any] = SimpleQueue()
        arguments = self._run, vars(utils.thread_state) | task_state
        threading.Thread(target=copy_context().run, args=arguments, name="amldask-item", daemon=True).start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """`function` must not raise."""
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put((outcome, function, arguments))
        return outcome

    def stop(self) -> None:
        """The thread ends when its present call does."""
        self._calls.put(None)

    def _run(self, task_state: dict[str, Any]) -> None:
        vars(utils.thread_state).update(task_state)
        for outcome, function, arguments in iter(self._calls.get, None):
            outcome.set_result(function(*arguments))


class _Abandonments:
    """Receives the scheduler's word to stop waiting for an item, which may overtake the item itself."""

    def __init__(self) -> None:
        self.signals: dict[tuple[str, int], Future[None]] = {}

    def signal(self, consumer: str, index: int) -> Future[None]:
        return self.signals.setdefault((consumer, index), Future())

    def __call__(self, consumer: str, index: int) -> None:
        self.signal(consumer, index).set_result(None)


async def _let_nanny_catch_up(worker: Any) -> None:
    """A worker joins just before its nanny hears so. If it dies or freezes in between, the nanny can hang."""

    async def has_heard(dask_worker: Any) -> None:
        await dask_worker.process.running.wait()

    with suppress(OSError, asyncio.TimeoutError):
        await utils.wait_for(worker.rpc(worker.nanny).run(function=cloudpickle.dumps(has_heard)), 10)


def serve(consumer: str) -> None:
    """The task that works through a batch on one worker, taking items from the scheduler one by one.

    One request hands in a result and takes the next item. So no item starts until the one before is safe,
    and the scheduler knows what is running even when native code has frozen this whole process.
    """
    worker: Any = get_worker()  # Its declared types leave out the loop's and the handlers' attributes.
    if worker.nanny and f"{PROTOCOL}_abandon" not in worker.stream_handlers:  # This is its first consumer.
        asyncio.run_coroutine_threadsafe(_let_nanny_catch_up(worker), worker.loop.asyncio_loop).result()
    abandonments = worker.stream_handlers.setdefault(f"{PROTOCOL}_abandon", _Abandonments())

    def ask(request: str, **message: Any) -> Any:
        call = getattr(worker.scheduler, f"{PROTOCOL}_{request}")(consumer=consumer, **message)
        return asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop).result()

    if not (job := ask("join")):
        return
    pickled, loaders = pickle.loads(job)
    function = pickle.loads(pickled)
    values = [_load_pickled(token, loader) for token, loader in loaders]

    # On a pool, each item's use of files is checked as a task's is.
    checked = getattr(worker, "amldask_checked", None) or (lambda call, *arguments: call(*arguments))

    def evaluate(item: bytes) -> bytes:
        return cloudpickle.dumps(checked(function, pickle.loads(item), *values))

    runner, outcome = Runner(), None
    try:
        while assignment := ask("exchange", outcome=outcome):
            index, item = assignment
            running = runner.submit(attempt, evaluate, item)
            wait([running, abandonments.signal(consumer, index)], return_when=FIRST_COMPLETED)
            del abandonments.signals[consumer, index]
            if running.done():
                outcome = running.result()
            else:
                runner.stop()
                runner, outcome = Runner(), None
    finally:
        runner.stop()


def kill_worker(address: str, dask_worker: Any) -> None:
    """Kills a nanny's worker, and any program that its item started. The nanny starts another.

    Dask's own restart gives a frozen worker four seconds to close, and leaves those programs running.
    """
    nanny = dask_worker
    if nanny.worker_address == address and nanny.pid:
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(nanny.pid)
            for process in [worker, *worker.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
