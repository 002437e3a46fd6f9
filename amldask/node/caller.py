"""Looks at the caller's disk from a node. The scheduler runs on that machine, so any scheduler can be asked.

The functions travel by value. They run in a thread there, since a file share may be slow.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import sys
import threading
from contextlib import suppress
from typing import Any, Callable, NamedTuple  # noqa: UP035

from . import dask_internals

#: Seconds for an answer.
TIMEOUT = 120.0
#: One of these lies at the top of a Zarr store and of each array in it.
ZARR_FILES = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")


class FileEntry(NamedTuple):
    is_folder: bool
    size: int
    #: In whole seconds, as an archive keeps it.
    changed: int


class Caller:
    """It has a thread of its own, so a worker's loop may wait for it, and so may a task's forked child."""

    def __init__(self, address: str, security: Any) -> None:
        self.address, self.security = address, security
        self._starting = threading.Lock()
        self._process = 0
        self._scheduler: Any = None

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs one of this module's functions, or of `probe`'s, on the caller's machine."""
        import cloudpickle

        for module in {__name__, function.__module__}:
            cloudpickle.register_pickle_by_value(sys.modules[module])
        call = {
            "function": cloudpickle.dumps(amldask_look),
            "args": cloudpickle.dumps((function, *arguments)),
        }
        return asyncio.run_coroutine_threadsafe(self._ask(call), self._loop()).result(TIMEOUT + 1)

    def entries(self, paths: list[str]) -> list[FileEntry | None]:
        return [found and FileEntry(*found) for found in self.ask(describe, paths)]

    def entry(self, path: str) -> FileEntry | None:
        return self.entries([path])[0]

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = 0
            asyncio.run_coroutine_threadsafe(self._stop(), self._running)

    async def _stop(self) -> None:
        try:
            await (self._scheduler.close_rpc() if self._scheduler else asyncio.sleep(0))
        finally:
            self._running.call_soon(self._running.stop)

    async def _ask(self, call: dict[str, bytes]) -> Any:
        from distributed.core import rpc

        options = self.security.get_connection_args("worker")
        self._scheduler = self._scheduler or rpc(self.address, connection_args=options)
        return await asyncio.wait_for(dask_internals.run_on_scheduler(self._scheduler, **call), TIMEOUT)

    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._process != os.getpid():
                self._process = os.getpid()
                self._running: asyncio.AbstractEventLoop = asyncio.new_event_loop()
                self._scheduler = None
                threading.Thread(target=self._running.run_forever, name="amldask-caller", daemon=True).start()
        return self._running


async def amldask_look(function: Callable[..., Any], *arguments: Any) -> Any:
    """Dask logs each call by this name."""
    return await asyncio.to_thread(function, *arguments)


def describe(paths: list[str]) -> list[tuple[bool, int, int] | None]:
    found: list[tuple[bool, int, int] | None] = []
    for path in paths:
        found.append(None)
        with suppress(OSError, ValueError):
            status = os.stat(path)
            found[-1] = os.path.isdir(path), status.st_size, int(status.st_mtime)
    return found


def one_beyond(folder: str, known: list[str]) -> str:
    """A name in the folder that is not among those known, and is no cache or hidden file. Empty if none."""
    with suppress(OSError), os.scandir(folder) as listing:
        others = {*known, "__pycache__"}
        return next((item.name for item in listing if item.name not in others and item.name[0] != "."), "")
    return ""


def digest(path: str) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(2**20):
            total.update(piece)
    return total.hexdigest()


def store_of(path: str) -> str:
    """The Zarr store that the path lies in or is. Empty if there is none."""
    store = ""
    while path != os.sep:
        if any(os.path.exists(os.path.join(path, name)) for name in ZARR_FILES):
            store = path
        elif store:
            break
        path = os.path.dirname(path)
    return store
