"""Finds a session's failed tasks, and groups them by cause."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from amldask.errors import AmlDaskError
from amldask.model.words import count, some
from amldask.node.failure_list import FailedTask
from amldask.node.messages import ERRORS, OUTPUTS
from amldask.store import failures, record
from amldask.store.record import Record

#: Tasks of one cause that are named.
NAMED = 5


def of_session(session: str, stored: Record | None) -> list[FailedTask]:
    """A standalone job of the local backend has left its list in the folder that it was submitted in."""
    jobs = [job for job in record.all_jobs(stored).values() if job.script] if stored else []
    if jobs and stored and not stored.workspace:
        job = max(jobs, key=lambda job: job.submitted)
        listed = failures.read(Path(OUTPUTS, ERRORS))
        return [entry for entry in listed if job.submitted <= entry["time"] <= (job.ended or time.time())]
    return failures.read(failures.list_path(session))


def by_cause(entries: Sequence[FailedTask]) -> list[list[FailedTask]]:
    """In the order in which the causes first appeared."""
    groups: dict[str, list[FailedTask]] = {}
    for entry in entries:
        groups.setdefault(entry["cause"], []).append(entry)
    return list(groups.values())


def how_many(group: Sequence[FailedTask]) -> str:
    tasks = count(len({entry["key"] for entry in group}), "task")
    return f"{tasks} or more" if group[-1].get("is_last") else tasks


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def lines(entries: Sequence[FailedTask]) -> Iterator[str]:
    for group in by_cause(entries):
        yield f"{how_many(group)}: {group[0]['error']}"
        yield from group[0]["traceback"].splitlines()
        for entry in group[:NAMED]:
            yield f"  {entry['key']}  on {entry['worker'] or 'no worker'}  at {clock(entry['time'])}"
        if len(group) > NAMED:
            yield f"  and {len(group) - NAMED:,} more, which --json lists"
        yield ""


def find(entries: Sequence[FailedTask], key: str) -> list[FailedTask]:
    """Every failure of the task with this key, or whose key begins so. The latest is first."""
    wanted = _plain(key)
    keys = {entry["key"] for entry in entries}
    exact = {known for known in keys if known == key} or {known for known in keys if _plain(known) == wanted}
    matches = exact or {known for known in keys if wanted and _plain(known).startswith(wanted)}
    if len(matches) > 1:
        raise AmlDaskError(f"Several failed tasks begin with {key!r}: {some(matches)}. Give more of the key.")
    return [entry for entry in reversed(entries) if entry["key"] in matches]


def _plain(key: str) -> str:
    """A shell takes the quotes out of a tuple."""
    return re.sub(r"[\s'\"()]", "", key)
