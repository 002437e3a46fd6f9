"""The list of a scheduler's failed tasks, with a line of JSON for each, in a session or a standalone job."""

from __future__ import annotations

import json
import re
import time
from collections import Counter
from typing import Any, Callable, TypedDict  # noqa: UP035

#: How many are listed of one cause and in all, and the characters of an error and of a traceback.
OF_ONE_CAUSE = 100
IN_ALL = 2000
ERROR_LENGTH = 2000
TRACEBACK_LENGTH = 8000
#: The frames above the task's own function, which are amldask's and Dask's.
CALLERS = re.compile(r'\A(  File "(<amldask_node|.*/dask/_task_spec\.py).*\n(    .*\n)*)+')


class FailedTask(TypedDict, total=False):
    key: str
    error: str
    traceback: str
    worker: str
    time: float
    #: What failures of one cause have in common.
    cause: str
    #: Whether later failures of this cause are not listed.
    is_last: bool
    #: The file that has the task and its inputs, unless it has made way for later ones.
    inputs: str


def cause_of(error: str, traceback: str) -> str:
    """The error's type and the line that raised it. With no traceback, its text without the numbers."""
    frames = re.findall(r'^  File "(?:.*/)?(.*)", line (\d+), in (.*)$', traceback, re.MULTILINE)
    if not frames:
        return re.sub(r"\w*\d\w*", "0", error)[:200]
    return "{} at {}, line {}, in {}".format(error.partition("(")[0][:100], *frames[-1])


class FailureList:
    def __init__(self, write: Callable[[str], None], clean: Callable[[str], str] = str) -> None:
        """`clean` takes secrets out of a text."""
        self._write = write
        self._clean = clean
        self._listed: Counter[str] = Counter()

    def add(self, key: Any, error: str, traceback: str, worker: str, inputs: str = "") -> bool:
        """Returns whether it is listed."""
        error = self._clean(error)
        traceback = self._clean(CALLERS.sub("", traceback))
        cause = cause_of(error, traceback)
        total = sum(self._listed.values())
        if self._listed[cause] >= OF_ONE_CAUSE or total >= IN_ALL:
            return False
        self._listed[cause] += 1
        entry = FailedTask(
            key=str(key),
            error=error[:ERROR_LENGTH],
            traceback=traceback[-TRACEBACK_LENGTH:],
            worker=worker,
            time=time.time(),
            cause=cause,
            is_last=self._listed[cause] == OF_ONE_CAUSE or total + 1 == IN_ALL,
            inputs=inputs,
        )
        self._write(json.dumps(entry))
        return True

    def add_erred(self, scheduler: Any, key: Any, details: dict[str, Any], inputs: str = "") -> bool:
        """From a plugin's `transition`. A task that fails only because its input did is passed over."""
        if details.get("cause") != key:
            return False
        address = details.get("worker") or ""
        name = str(scheduler.workers[address].name) if address in scheduler.workers else address
        error = details.get("exception_text") or "KilledWorker: every worker that ran this task died."
        return self.add(key, error, details.get("traceback_text") or "", name, inputs)


def plugin(scheduler: Any, failures: FailureList) -> Any:
    """For a standalone job."""
    from distributed.diagnostics.plugin import SchedulerPlugin

    class Listing(SchedulerPlugin):
        def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
            if finish == "erred":
                failures.add_erred(scheduler, key, details)

        def log_event(self, topic: str, msg: Any) -> None:
            if topic == "all" and msg.get("action") == "remove-worker" and not msg["expected"]:
                for key in msg["processing-tasks"]:
                    failures.add(
                        key, "Its worker died while the task was running or waiting there.", "", msg["worker"]
                    )

    return Listing()
