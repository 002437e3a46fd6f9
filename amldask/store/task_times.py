"""How long a session's tasks took, and how long a project's kinds of task take."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from amldask.settings.stored import Document
from amldask.store import files

#: Kinds of task that a session or a project keeps figures for, and pauses that a project keeps.
KINDS = 1000
PAUSES = 100


class KindOfTask(Document):
    tasks: int = 0
    #: Seconds of computing, and of fetching and reading inputs.
    computing: float = 0
    moving: float = 0
    #: The sum of the logarithms of the seconds of computing.
    log_computing: float = 0


class SlowTask(NamedTuple):
    seconds: float
    key: str
    worker: str


class Times(Document):
    """Of one session."""

    #: By Dask's prefix.
    kinds: dict[str, KindOfTask] = {}
    slowest: list[SlowTask] = []


class TracedTask(NamedTuple):
    """One task of a session's trace, which has them in the order in which they ended."""

    pool: str
    start: float
    seconds: float
    #: Where its inputs stand in the trace.
    inputs: list[int]
    #: Counts how often the session had run out of tasks before it.
    burst: int


class History(Document):
    """Of one project, from its earlier sessions."""

    #: The geometric mean for each prefix, in seconds. The plain mean would order nodes for a few long
    #: tasks, which more nodes do not shorten.
    durations: dict[str, float] = {}
    #: Seconds from running out of tasks to the next one. None where the session ended instead.
    pauses: list[float | None] = []


def _times_path(session: str) -> Path:
    return files.session_folder(session) / "task-times.json"


def _trace_path(session: str) -> Path:
    return files.session_folder(session) / "trace.jsonl"


def _history_path(project: str) -> Path:
    return files.home() / "projects" / f"{hashlib.sha256(os.fsencode(project)).hexdigest()[:32]}.json"


def write(session: str, times: str, steps: list[TracedTask], first: int) -> None:
    """`times` is a `Times` as JSON, and `first` the place of the first step. A full disk leaves a gap."""
    with suppress(OSError):
        files.write_atomically(_times_path(session), times)
        files.append_lines(_trace_path(session), [json.dumps([first, steps])] if steps else [])


def read_times(session: str) -> Times:
    with suppress(OSError, ValueError):
        return Times.model_validate_json(_times_path(session).read_bytes())
    return Times()


def read_trace(session: str) -> list[TracedTask]:
    """Up to its first gap."""
    steps: list[TracedTask] = []
    with suppress(OSError, ValueError, TypeError), open(_trace_path(session), "rb") as file:
        for line in filter(bytes.strip, file):
            first, more = json.loads(line)
            if first != len(steps):
                break
            steps += [TracedTask(*step) for step in more]
    return steps


def forget_before(session: str, created: float) -> None:
    """For a name that is used again after `down`."""
    with suppress(OSError):
        if _times_path(session).stat().st_mtime < created:
            _times_path(session).unlink()
            _trace_path(session).unlink()


def read_history(project: str) -> History:
    with suppress(OSError, ValueError):
        return History.model_validate_json(_history_path(project).read_bytes())
    return History()


def write_history(project: str, history: History) -> None:
    """It keeps the latest."""
    durations = dict(list(history.durations.items())[-KINDS:])
    latest = History(durations=durations, pauses=history.pauses[-PAUSES:])
    with suppress(OSError):
        files.write_atomically(_history_path(project), latest.model_dump_json())
