"""Reads jobs in Azure, for the scheduler and for every command that waits."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from amldask.backends.base import Backend
from amldask.concurrency import in_parallel
from amldask.errors import AmlDaskError, BackendError
from amldask.jobs import causes
from amldask.model.job import ABSENT, SERVERLESS, Job, Reason

#: Up to this many jobs are read one by one; for more, one listing is cheaper.
FEW = 8
#: The pause between readings, in the backend's `poll_interval`: at first, and at most.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 5.0
#: Seconds of waiting for which the pause grows by one `poll_interval`.
SLOWING = 30.0


class Reading(NamedTuple):
    #: Why some jobs could not be read.
    errors: dict[str, AmlDaskError]
    #: Why each job has ended that nothing of ours has ended.
    ends: dict[str, tuple[Reason, str]]


class Poller:
    """Asks often about what has just begun, and seldom about what has long been waited for."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.time) -> None:
        self.backend = backend
        self.clock = clock
        self.next_at = 0.0
        #: What each compute with a queued job last said about the nodes that it cannot give.
        self.compute_errors: dict[str, list[str]] = {}

    @property
    def is_due(self) -> bool:
        return self.clock() >= self.next_at

    @property
    def warnings(self) -> list[str]:
        return warnings(self.compute_errors)

    def poll(self, jobs: Collection[Job], since: float) -> Reading:
        """Brings the jobs' statuses up to date. `since` is when the wait for them began."""
        errors = read(self.backend, jobs)
        known = [job for job in jobs if job.name not in errors]
        ends = causes.explain(self.backend, known)
        self.compute_errors = compute_errors(self.backend, known)
        now = self.clock()
        pause = min(FIRST_PAUSE + (now - since) / SLOWING, LONGEST_PAUSE)
        self.next_at = now + self.backend.poll_interval * pause
        return Reading(errors, ends)


def read(backend: Backend, jobs: Collection[Job], may_list: bool = True) -> dict[str, AmlDaskError]:
    """Brings each job's status up to date. Returns why some could not be read."""
    listed: dict[str, Job] = {}
    if may_list and len(jobs) > FEW:
        try:
            listed = {job.name: job for job in backend.find(dask_session=next(iter(jobs)).session)}
        except BackendError as error:
            return {job.name: error for job in jobs}
    missing = [job.name for job in jobs if job.name not in listed]  # A listing may lack the newest.
    found = listed | dict(zip(missing, in_parallel(backend.get, missing, cost=0.4), strict=True))
    for job in jobs:
        if isinstance(seen := found[job.name], Job):
            job.learn(seen)
        elif seen is None:
            job.status = ABSENT
    return {name: error for name, error in found.items() if isinstance(error, AmlDaskError)}


def compute_errors(backend: Backend, jobs: Collection[Job]) -> dict[str, list[str]]:
    """A quota, say, that keeps a job queued shows only on its compute. Serverless nodes have none."""
    queued = {job.compute or job.pool for job in jobs if job.active and job.status == "Queued"}
    found = {}
    for compute in sorted(queued - {SERVERLESS}):
        with suppress(BackendError):
            found[compute] = backend.compute_errors(compute)
    return found


def warnings(by_compute: dict[str, list[str]]) -> list[str]:
    return [f"The compute {name} reports: {error}" for name, errors in by_compute.items() for error in errors]
