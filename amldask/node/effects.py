"""Notices when a `client.run` changes files that the nodes share. A repeat could destroy results."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from . import dask_internals

#: Python's audit events that change a file, each with the positions of the paths among its arguments.
CHANGES = {
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.truncate": (0,),
    "os.link": (1,),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}
#: Azure's libraries, and so adlfs, tell this logger of each request.
AZURE_LOGGER = "azure.core.pipeline.policies.http_logging_policy"
AZURE_WRITE = re.compile(r"Request URL: '(?P<url>[^'?]*).*Request method: '(PUT|DELETE|PATCH)'", re.DOTALL)


class Effects:
    """Adds the first shared path that a call changed to the worker's reply, as `wrote`."""

    def __init__(self, worker: Any, shared: Sequence[str], private: Sequence[str]) -> None:
        """`private` folders may lie within the `shared` ones."""
        self.worker = worker
        self.shared = tuple(os.path.join(os.path.realpath(folder), "") for folder in shared)
        self.private = tuple(os.path.join(os.path.realpath(folder), "") for folder in private)
        #: What each call that is under way has changed.
        self.calls: dict[object, list[str]] = {}
        self.current: ContextVar[object] = ContextVar("amldask_call")
        self.watching = False
        dask_internals.wrap_run(worker, self.run)

    async def run(self, usual: Callable[..., Any], **call: Any) -> dict[str, Any]:
        self.watch()
        name, changed = object(), []  # type: ignore[var-annotated]
        self.calls[name] = changed
        entered = self.current.set(name)
        try:
            reply = await usual(**call)
        finally:
            self.current.reset(entered)
            del self.calls[name]
        return {**reply, "wrote": changed[0]} if changed else reply

    def watch(self) -> None:
        if self.watching:
            return
        self.watching = True
        calls, audit = self.calls, self.audit

        def hook(
            event: str, arguments: tuple[Any, ...]
        ) -> None:  # A function is called faster than a method.
            if calls:
                audit(event, arguments)

        sys.addaudithook(hook)
        logger = logging.getLogger(AZURE_LOGGER)
        level = logger.getEffectiveLevel()
        logger.setLevel(min(level, logging.INFO))
        logger.addFilter(partial(self.read_request, level))

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for position in (0,) if writes else CHANGES.get(event, ()):
            with suppress(TypeError):  # A file descriptor.
                path = os.path.realpath(os.fsdecode(arguments[position]))
                if (
                    path.startswith(self.shared)
                    and not path.startswith(self.private)
                    and "__pycache__" not in path
                ):
                    self.note(path)

    def read_request(self, level: int, record: logging.LogRecord) -> bool:
        """A filter that lets through what the logger did before."""
        if self.calls and (request := AZURE_WRITE.match(record.getMessage())):
            self.note(request["url"])
        return record.levelno >= level

    def note(self, place: str) -> None:
        """A thread that a call starts does not say whose it is, so it is the call's while no task runs."""
        name = self.current.get(None)
        for call, changed in list(self.calls.items()):
            if not changed and (
                call is name or (name is None and not dask_internals.is_executing(self.worker))
            ):
                changed.append(place)
