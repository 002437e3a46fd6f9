"""All that this machine has measured of one session."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from amldask.accounts import causes
from amldask.backends.azure.backend import AzureBackend
from amldask.backends.azure.clusters import read_clusters
from amldask.backends.base import Compute
from amldask.errors import AmlDaskError
from amldask.model.job import Job
from amldask.model.words import Say
from amldask.node.failure_list import FailedTask
from amldask.session.lookup import Lookup
from amldask.session.session import SHORT
from amldask.settings.values import Budget
from amldask.store import task_times, timeline
from amldask.store.record import Record
from amldask.store.task_times import Times, TracedTask
from amldask.store.timeline import Stretch

#: Seconds for reading the workspace's clusters.
CLUSTER_TIME = 30.0


@dataclass
class Measured:
    session: str
    jobs: list[Job]
    stretches: list[Stretch]
    workspace: str | None = None
    budget: Budget | None = None
    times: Times = field(default_factory=Times)
    trace: list[TracedTask] = field(default_factory=list)
    errors: list[FailedTask] = field(default_factory=list)
    #: The workspace's clusters, as they are now.
    computes: list[Compute] = field(default_factory=list)

    @classmethod
    def of(cls, lookup: Lookup, stored: Record, say: Say) -> Measured:
        session = lookup.of_record(stored)
        session.look(SHORT)
        stretches = timeline.read(stored.session, stored.created)
        last_budget = stretches[-1].budget if stretches and not stored.limits else None
        measured = cls(
            session=stored.session,
            # Only the usage log has the times of every job, and only the scheduler the present of live ones.
            jobs=[job for job in session.jobs.values() if job.live or job.submitted >= stored.created],
            stretches=stretches,
            workspace=stored.workspace.name if stored.workspace else None,
            budget=session.limits.budget or last_budget,
            times=task_times.read_times(stored.session),
            trace=task_times.read_trace(stored.session),
            errors=causes.of_session(stored.session, stored),
        )
        if measured.trace and isinstance(session.backend, AzureBackend):
            lookup.limit(time.monotonic() + CLUSTER_TIME)
            try:
                measured.computes = read_clusters(session.backend.access)
            except AmlDaskError as error:
                say(f"The advice leaves out the workspace's other clusters. {error}")
        return measured
