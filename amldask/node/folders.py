"""Starts each task in the working folder of the client that submitted it, and has `watch.py` check it."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from typing import Any, Callable  # noqa: UP035

from . import dask_internals
from .file_events import EVENTS, paths_of
from .messages import FOLDER_ANNOTATION
from .watch import Watch


class Folders:
    """A process has one working folder, so it changes only while no task runs in another."""

    def __init__(self, worker: Any, usual: str, watch: Watch | None) -> None:
        """`usual` is the folder from which the pool was started. Local workers need no watch."""
        self.worker, self.usual, self.watch = worker, usual, watch
        self._lock = threading.Lock()
        self._folder: str | None = None
        #: The tasks that run in it.
        self._running = 0
        #: With no watch: why the current thread's task may use no relative path, once any had to be refused.
        self._refusal: threading.local | None = None
        self._enter(usual)
        self._leave()

    def install(self) -> None:
        dask_internals.wrap_tasks(self.worker, self._run_task)
        dask_internals.wrap_run(self.worker, self._run)
        self.worker.amldask_checked = self.watch and self.watch.run  # For DaskManager's items.
        if self.watch:
            self.watch.install()

    def _run_task(self, run: Callable[[], Any], annotations: dict[str, Any]) -> Any:
        entered = self._enter(annotations.get(FOLDER_ANNOTATION) or self.usual)
        try:
            return self.watch.run(run) if self.watch else run()
        finally:
            self._leave(entered)

    async def _run(self, run: Callable[..., Any], folder: str = "", **call: Any) -> Any:
        """Answers a `client.run`."""
        entered = self._enter(folder or self.usual)
        use = self.watch and self.watch.begin()
        try:
            reply = await run(**call)
        finally:
            failure = self.watch and use and self.watch.end(use)
            self._leave(entered)
        return dask_internals.error_reply(RuntimeError(failure)) if failure else reply

    def _enter(self, folder: str) -> bool:
        """Returns whether the process is in that folder."""
        with self._lock:
            if folder != self._folder and not self._running:
                self._folder = folder
                with suppress(OSError):
                    os.chdir(self.watch.prepare(folder) if self.watch else folder)
            if folder == self._folder:
                self._running += 1
                return True
        if self.watch:
            self.watch.prepare(folder)
        self._refuse_relative_paths(
            f"A task from a client in {folder} used a relative path, while its worker ran tasks from a "
            f"client in {self._folder}. Use absolute paths, or give each client a session of its own."
        )
        return False

    def _refuse_relative_paths(self, reason: str) -> None:
        """For the current task. An empty reason allows them again."""
        if self.watch:
            return self.watch.refuse_relative_paths(reason)
        with self._lock:
            if self._refusal is None:
                self._refusal = threading.local()
                sys.addaudithook(self._check_path)
        self._refusal.reason = reason
        return None

    def _check_path(self, event: str, arguments: tuple[Any, ...]) -> None:
        reason = getattr(self._refusal, "reason", "") if event in EVENTS else ""
        if reason and not all(map(os.path.isabs, paths_of(event, arguments, sys._getframe(1)))):
            raise RuntimeError(reason)

    def _leave(self, entered: bool = True) -> None:
        if entered:
            with self._lock:
                self._running -= 1
        else:
            self._refuse_relative_paths("")
