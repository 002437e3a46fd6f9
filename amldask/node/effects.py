"""Notices the files that a task or a `client.run` changes.

To repeat such a call could destroy results, and to skip such a task could leave its files missing.
"""

from __future__ import annotations

import logging
import os
import re
import stat
import sys
import threading
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from os import stat as real_stat
from typing import Any, Callable, Iterator, NamedTuple  # noqa: UP035
from urllib.parse import unquote

from . import dask_internals
from .file_events import CHANGES
from .messages import WRITES, Writes

#: Azure's libraries, and so adlfs, tell this logger of each request.
AZURE_LOGGER = "azure.core.pipeline.policies.http_logging_policy"
AZURE_WRITE = re.compile(
    r"Request URL: '(?P<url>[^'?]*).*Request method: '(?P<method>PUT|DELETE|PATCH)'", re.DOTALL
)
NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm))/|.*/__pycache__(/|$)")
#: A task that changes more files is not followed further.
MAX_FILES = 1000
#: A task that writes more bytes than this, to no file that Python opened, has used a compiled library.
UNSEEN_BYTES = 1024


class Disks(NamedTuple):
    """Where a worker's files lead. Each is a folder."""

    #: Those that all nodes share, each with the path at which the scheduler's machine has it, if it has.
    shared: dict[str, str | None]
    #: The node's own, which may lie within those, and in it Dask's.
    scratch: str
    dasks: tuple[str, ...]
    #: Whether all the rest is the scheduler's machine's disk.
    is_local: bool
    #: The URL of `shared_path`'s folder, if it has one.
    storage: str


class Touch(NamedTuple):
    """How a call first changed a file."""

    existed: bool
    appended: bool = False
    is_folder: bool = False


class Touched:
    """By one call."""

    def __init__(self, is_task: bool) -> None:
        self.is_task = is_task
        self.paths: dict[str, Touch] = {}
        #: For each URL, whether it was last deleted.
        self.urls: dict[str, bool] = {}
        #: Whether Python opened any file for writing, a cache included.
        self.has_opened = False


class Effects:
    """Adds `wrote` to the reply to a `client.run`, and `WRITES` to a task's metadata."""

    def __init__(self, worker: Any, disks: Disks) -> None:
        self.worker = worker
        self.disks = disks
        self.shared = {_folder(folder): theirs for folder, theirs in disks.shared.items()}
        self.scratch = _folder(disks.scratch)
        self.calls: set[Touched] = set()
        self.current: ContextVar[Touched] = ContextVar("amldask_call")
        self._thread = threading.local()
        dask_internals.wrap_run(worker, self.run)
        dask_internals.wrap_tasks(worker, self.run_task)
        audit = self.audit

        def hook(event: str, arguments: tuple[Any, ...]) -> None:  # It is called faster than a method.
            if event in CHANGES:
                audit(event, arguments)

        sys.addaudithook(hook)
        logger = logging.getLogger(AZURE_LOGGER)
        level = logger.getEffectiveLevel()
        logger.setLevel(min(level, logging.INFO))
        logger.addFilter(partial(self.read_request, level))

    @contextmanager
    def watching(self, is_task: bool) -> Iterator[Touched]:
        touched = Touched(is_task)
        self.calls.add(touched)
        entered = self.current.set(touched)
        try:
            yield touched
        finally:
            self.current.reset(entered)
            self.calls.remove(touched)

    async def run(self, usual: Callable[..., Any], **call: Any) -> dict[str, Any]:
        with self.watching(is_task=False) as touched:
            reply = await usual(**call)
        files = [path for path, touch in list(touched.paths.items()) if not touch.is_folder]
        shared = [*filter(self._shared_folder, files), *touched.urls]
        return {**reply, "wrote": shared[0]} if shared else reply

    def run_task(self, run: Callable[[], Any], annotations: dict[str, Any]) -> Any:
        before = self._bytes_written()
        with self.watching(is_task=True) as touched:
            result = run()
        writes = self._writes(touched) if touched.paths or touched.urls else Writes()
        if not (touched.has_opened or touched.urls) and self._bytes_written() - before > UNSEEN_BYTES:
            writes["on_node"] = True
        dask_internals.set_task_metadata(self.worker, WRITES, writes)
        return result

    def _bytes_written(self) -> int:
        """By this thread, as Linux counts them. A kernel may be built without that count."""
        with suppress(OSError):
            if not hasattr(self._thread, "counters"):
                self._thread.counters = open("/proc/thread-self/io", "rb", buffering=0)  # noqa: SIM115
            return int(os.pread(self._thread.counters.fileno(), 64, 0).split()[3])
        return 0

    def _writes(self, touched: Touched) -> Writes:
        writes = Writes()
        files: list[tuple[str, int | None, bool]] = []
        for path, touch in list(touched.paths.items()):
            size = _size(path)
            if size is None and not touch.existed:
                continue
            folder = self._shared_folder(path)
            if folder and self.shared[folder]:
                files.append(
                    (os.path.join(self.shared[folder] or "", path[len(folder) :]), size, touch.appended)
                )
            elif folder:
                writes["unknown"] = True
            elif self.disks.is_local and not path.startswith(self.scratch):
                files.append((path, size, touch.appended))
            elif size is not None:
                writes["on_node"] = True
        for url, is_deleted in list(touched.urls.items()):
            if place := _in_storage(url, self.disks.storage):
                files.append((place, None if is_deleted else 0, False))
            else:
                writes["unknown"] = True
        if max(len(touched.paths), len(touched.urls)) >= MAX_FILES:
            writes["on_node"] = True
        elif files:
            writes["files"] = files
        return writes

    def _shared_folder(self, path: str) -> str | None:
        if path.startswith(self.scratch):
            return None
        return next((folder for folder in self.shared if path.startswith(folder)), None)

    # Python's calls

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_open = event == "open"
        if not self.calls or (is_open and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        callers = self._callers()
        for touched in callers if is_open else ():
            touched.has_opened = True
        for position in CHANGES[event]:
            # A file descriptor, or a path that the call refuses.
            with suppress(TypeError, ValueError, OSError):
                path = os.path.realpath(os.fsdecode(arguments[position]))
                if NO_DATA.match(path) or path.startswith(self.disks.dasks):
                    continue
                appends = is_open and bool(arguments[2] & os.O_APPEND)
                touch = Touch(_size(path) is not None, appends, event == "os.mkdir")
                if touch.is_folder and touch.existed:
                    continue
                for touched in callers:
                    if len(touched.paths) < MAX_FILES and not (touched.is_task and _is_importing()):
                        touched.paths.setdefault(path, touch)

    def read_request(self, level: int, record: logging.LogRecord) -> bool:
        """A filter that lets through what the logger did before."""
        if self.calls and (request := AZURE_WRITE.match(record.getMessage())):
            for touched in self._callers():
                if len(touched.urls) < MAX_FILES:
                    touched.urls[request["url"]] = request["method"] == "DELETE"
        return record.levelno >= level

    def _callers(self) -> list[Touched]:
        """A thread that a call starts does not say whose it is. It is the tasks', or with none the runs'."""
        calls = list(self.calls)
        if (current := self.current.get(None)) in calls and current:
            return [current]
        if threading.current_thread() is threading.main_thread():
            return [touched for touched in calls if not touched.is_task]
        return [touched for touched in calls if touched.is_task] or calls


def _folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")


def _size(path: str) -> int | None:
    """None if nothing is there."""
    with suppress(OSError):
        status = real_stat(path)
        return 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    return None


def _is_importing() -> bool:
    """What a library writes as it is imported is a cache, or its settings."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _in_storage(url: str, root: str) -> str | None:
    """As `shared_path` names it. `root` is az://CONTAINER@HOST/FOLDER, or the same with no host."""
    place, _, folder = root.partition("://")[2].partition("/")
    _, found, name = unquote(url).partition(f"/{place.partition('@')[0]}/{folder}/")
    return f"{root}/{name}" if root and found else None
