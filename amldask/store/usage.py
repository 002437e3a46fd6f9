"""The usage log: what a session's jobs spent and why they ended. While the session lasts, it only grows.

A line is a job as it was when its nodes started or stopped billing. While any bills, the scheduler also
writes lines that say until when they are to count as billing, so that a crash loses no spend.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from amldask.model.job import Job, merged
from amldask.settings.stored import Document
from amldask.store.files import append_lines, session_folder


class Line(Document):
    job: Job | None = None
    billing_until: float | None = None


def path(session: str) -> Path:
    return session_folder(session) / "usage.jsonl"


def append(session: str, jobs: Iterable[Job], billing_until: float | None = None) -> None:
    """Raises OSError."""
    lines = [Line(job=job) for job in jobs] + [Line(billing_until=billing_until)] * bool(billing_until)
    append_lines(path(session), (line.model_dump_json(exclude_none=True) for line in lines))


def keep_last(session: str, number: int) -> None:
    """For a name that is used again after `down`, whose earlier jobs are only history."""
    if len(jobs := list(read(session).values())) > number:
        path(session).unlink()
        append(session, jobs[-number:])


def read(session: str) -> dict[str, Job]:
    """Each job as last logged. Those that were still billing are counted until the last such line."""
    jobs: dict[str, Job] = {}
    until = 0.0
    with suppress(OSError), open(path(session), "rb") as file:
        for text in file:
            with suppress(ValueError):
                line = Line.model_validate_json(text)
                until = line.billing_until or until
                if line.job:
                    jobs[line.job.name] = merged(jobs.get(line.job.name), line.job)
    for job in jobs.values():
        if job.started:
            job.stop_billing(min(until, time.time()))
    return jobs
