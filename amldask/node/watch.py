"""Holds a worker's tasks to `rules.py`: an audit hook sees Python's calls, and a task fails at its end too.

Libraries swallow errors, and take a missing file for an empty result, so raising once would not do.
"""

from __future__ import annotations

import os
import pathlib
import re
import sys
import threading
import time
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from types import FrameType
from typing import Any, Callable, Iterator  # noqa: UP035

from .caller import describe
from .file_events import EVENTS, paths_of
from .rules import Rules, exists
from .strays import Strays

#: Seconds for the caller to see what a task wrote on the share.
VISIBLE_TIME = 120.0
#: How a compiled library says that a file is missing or cannot be written, and what may be a path in that.
NOT_THERE = re.compile(
    r"(?i)no such file|not found|not exist|(unable to|cannot|can't|failed to) (open|create)|read-only"
)
PATH_LIKE = re.compile(r"(?<=')[^']+(?=')|(?<=\")[^\"]+(?=\")|[^\s'\":,]*[/.][^\s'\":,]*\w")


class Use:
    """Of files, by one task or one `client.run`."""

    __slots__ = ("failure", "written")

    def __init__(self) -> None:
        self.failure = ""
        #: On the share: each path as the task gave it, by the caller's.
        self.written: dict[str, str] = {}


class Watch:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.strays = rules, Strays()
        self._current: ContextVar[Use | None] = ContextVar("amldask_use", default=None)
        self._running: set[Use] = set()
        #: Set in a thread while a check runs, whose own calls must pass.
        self._checking = threading.local()
        self._looking = threading.Lock()

    def install(self) -> None:
        rules, audit, modules = self.rules, self._audit, sys.modules

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in EVENTS:
                path = arguments[0]
                is_elsewhere = (
                    type(path) is str and path[:1] == "/" and not (path + "/").startswith(rules.watched)
                )
                if not (is_elsewhere and event == "open" and "zarr" not in modules):
                    audit(event, arguments, sys._getframe(1))

        sys.addaudithook(hook)
        for name in ("stat", "lstat"):  # They have no event, and libraries ask them before they list or open.
            self._wrap_stat(name)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has bound the name already.
            accessor.stat = staticmethod(os.stat)
        if mount := rules.sharing["mount"]:
            usual, place = os.getcwd, rules.sharing["places"][0]

            def getcwd() -> str:
                """The mount's own path means nothing to the caller, or to another job's nodes."""
                folder = usual()
                return place + folder[len(mount) :] if (folder + "/").startswith(mount + "/") else folder

            os.getcwd = wraps(usual)(getcwd)
            os.getcwd.__module__ = "os"

    def prepare(self, folder: str) -> str:
        """Returns where the tasks of a client that works in this folder start."""
        rules = self.rules
        rules.add_folder(folder)
        start = rules.start_of(folder)
        with self._unchecked(), self._looking:
            if start != folder:
                for made in (start, folder):  # Libraries look at the folder of a function's file.
                    self.strays.expect(made or os.sep)
                    with suppress(OSError):
                        os.makedirs(made, exist_ok=True)
            for watched in [] if rules.is_scratch else [start, *rules.folders]:
                if watched and (place := rules.place(watched)) and not place.is_shared:
                    self.strays.watch(watched)
        return start

    def run(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        use = self.begin()
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            self.explain(error, use)
            raise
        finally:
            if failure := self.end(use):
                raise RuntimeError(failure) from None

    def begin(self) -> Use:
        use = Use()
        self._current.set(use)
        self._running.add(use)
        return use

    def end(self, use: Use) -> str:
        """Returns why it must fail, once the caller can see what it wrote."""
        self._checking.on = True
        try:
            with self._looking:
                stray = self.strays.latest()
                if stray and (place := self.rules.place(stray)):
                    self._fail(self.rules.loses(place.on_caller), list(self._running))
            if use.written and not use.failure:
                use.failure = self._unseen(use.written)
        finally:
            self._checking.on = False
            self._running.discard(use)
        return use.failure

    def refuse_relative_paths(self, reason: str) -> None:
        """For the current task, until it ends."""
        self._checking.no_relative = reason

    # Python's calls

    def _audit(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        check = EVENTS[event][0]
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            check = "write"
        for path in paths_of(event, arguments, caller):
            self._check(check, path, event)

    def _check(self, check: str, path: str, event: str) -> None:
        if getattr(self._checking, "on", False) or not path:
            return
        is_relative = path[0] != "/"
        with self._unchecked():
            if event == "os.mkdir" and os.path.isdir(path):
                return
            if event in ("os.remove", "os.rmdir", "shutil.rmtree") and not exists(path):
                check = "read"
            refusal = getattr(self._checking, "no_relative", "") if is_relative else ""
            failure = refusal or getattr(self.rules, check)(path)
            place = self.rules.place(path) if check == "write" and not failure else None
        uses = [use] if (use := self._current.get()) in self._running and use else list(self._running)
        if failure:
            self._fail(failure, uses)
            raise RuntimeError(failure)
        for use in uses if place and place.is_shared else ():
            use.written[place.on_caller] = os.path.abspath(path)  # type: ignore[union-attr]

    def _wrap_stat(self, name: str) -> None:
        usual, check = getattr(os, name), self._check

        @wraps(usual)
        def stat(path: Any, **options: Any) -> Any:
            try:
                return usual(path, **options)
            except FileNotFoundError:
                if options.get("dir_fd") is None and not _is_resolving(sys._getframe(1)):
                    check("read", os.fsdecode(path), "stat")
                raise

        stat.__module__ = "os"  # So that it is pickled by name.
        setattr(os, name, stat)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if usual in able:
                able.add(stat)

    @contextmanager
    def _unchecked(self) -> Iterator[None]:
        before = getattr(self._checking, "on", False)
        self._checking.on = True
        try:
            yield
        finally:
            self._checking.on = before

    def _fail(self, failure: str, uses: list[Use]) -> None:
        """A thread that a library has started does not say whose it is, so all that run then fail."""
        for use in uses:
            use.failure = use.failure or failure

    # The end of a task

    def _unseen(self, written: dict[str, str]) -> str:
        """Waits until the caller has each file at its size here, and lacks those that were removed."""
        deadline, pause = time.monotonic() + VISIBLE_TIME, 0.01
        while True:
            ours, theirs = describe(list(written.values())), self.rules.caller.entries(list(written))
            views = zip(written.items(), ours, theirs)  # noqa: B905
            written = {
                name: path for (name, path), a, b in views if _size(a) != _size(b) and not _is_open(path)
            }
            if not written:
                return ""
            if time.monotonic() > deadline:
                return (
                    f"A task wrote {next(iter(written))!r}, and your machine did not see that on the file "
                    f"share within {VISIBLE_TIME:.0f} s. Use amldask.shared_path(NAME) instead."
                )
            time.sleep(pause := min(pause * 2, 1))

    def explain(self, error: Exception, use: Use) -> None:
        """Adds the fix to the error of a compiled library, or of a path outside the caller's folder."""
        if use.failure or not (isinstance(error, OSError) or NOT_THERE.search(str(error))):
            return
        named = (
            [os.fsdecode(name)] if isinstance(name := getattr(error, "filename", None), (str, bytes)) else []
        )
        with self._unchecked(), suppress(OSError, ValueError):
            reasons = (self._why_not(path, str(error)) for path in named or PATH_LIKE.findall(str(error))[:5])
            if not (reason := next(filter(None, reasons), "")):
                return
            if isinstance(error, OSError) and error.strerror:
                error.strerror = f"{error.strerror}. {reason} The path"
                error.args = (error.errno, error.strerror)
            else:
                error.args = (f"{error} {reason}",)

    def _why_not(self, path: str, said: str) -> str:
        rules, place = self.rules, self.rules.place(path)
        if place and place.is_shared:
            is_refusal = re.search("(?i)read-only|permission denied", said) and not rules.sharing["writable"]
            return rules.loses(place.on_caller) if is_refusal else ""
        on_caller = place.on_caller if place else os.path.abspath(path)
        theirs, their_folder = rules.caller.entries([on_caller, os.path.dirname(on_caller)])
        if theirs and not exists(path):
            return rules.lacks(on_caller)
        if place and their_folder and not exists(os.path.dirname(os.path.abspath(path))):
            return rules.lacks(os.path.dirname(on_caller))
        return ""


def _is_resolving(frame: Any) -> bool:
    """Whether a `stat` only serves to make a path absolute, which works as well for a missing one."""
    names = (frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name)
    return names[0] in ("realpath", "_joinrealpath") or names == ("stat", "resolve")


def _size(entry: tuple[bool, int, int] | None) -> int | None:
    return entry and (-1 if entry[0] else entry[1])  # type: ignore[return-value]


def _is_open(path: str) -> bool:
    """A mount may show a file, such as a log, only once it is closed."""
    real = os.path.realpath(path)
    return any(os.path.realpath(f"/proc/self/fd/{number}") == real for number in os.listdir("/proc/self/fd"))
