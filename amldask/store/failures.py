"""A session's failed tasks, and the inputs of the latest. They go when the session's record does."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path

from amldask.node.failure_list import FailedTask
from amldask.store.files import session_folder

#: Of stored tasks: how many there are, and the bytes of one's inputs and of all.
STORED_TASKS = 100
TASK_BYTES = 64 * 2**20
ALL_BYTES = 512 * 2**20


def folder(session: str) -> Path:
    return session_folder(session) / "errors"


def list_path(session: str) -> Path:
    return folder(session) / "errors.jsonl"


def read(path: Path) -> list[FailedTask]:
    """Oldest first. A line that is torn or is no entry is passed over."""
    found = []
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                texts = {name: str(entry[name]) for name in ("key", "error", "traceback", "worker", "cause")}
                found.append(FailedTask(**{**entry, **texts, "time": float(entry["time"])}))  # type: ignore[typeddict-item]
    return found


def forget_before(session: str, created: float) -> None:
    """For a name that is used again after `down`."""
    with suppress(OSError):
        if list_path(session).stat().st_mtime < created:
            shutil.rmtree(folder(session))


def make_room(session: str, nbytes: int) -> None:
    """For one more task, by deleting the oldest. Raises OSError."""
    stored = sorted(folder(session).glob("*.task"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    for number, path in enumerate(stored, 2):
        nbytes += path.stat().st_size
        if number > STORED_TASKS or nbytes > ALL_BYTES:
            path.unlink()
