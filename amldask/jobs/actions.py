"""Submits and ends jobs, so that a fault leaves no duplicate, no lost job and no false "done"."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from amldask.backends.base import Backend
from amldask.concurrency import in_parallel
from amldask.errors import AmlDaskError, BackendError
from amldask.jobs import poller, private
from amldask.model.job import ABSENT, ENDING_STATUSES, FINAL_STATUSES, Job
from amldask.model.pool import Pool
from amldask.model.spec import JobSpec

log = logging.getLogger(__name__)

#: Seconds for which `end` goes on asking an Azure that does not answer.
SILENCE = 20.0


def new_jobs(pool: Pool, spec: JobSpec, shapes: Iterable[tuple[int, str | None]], now: float) -> list[Job]:
    """Named but not submitted. A shape is a job's nodes, and the lineage that it stands in for."""
    compute, price = pool.source
    return [
        Job(
            session=spec.session,
            owner=spec.settings.owner,
            pool=pool.name,
            nodes=nodes,
            scheduler=spec.scheduler,
            scheduler_id=spec.scheduler_id,
            private=spec.private,
            submitted=now,
            deadline=pool.deadline,
            replaceable=True,
            replaces=lineage,
            mounts_project=bool(spec.project_mount),
            compute=compute,
            price=price,
        )
        for nodes, lineage in shapes
    ]


def submit(backend: Backend, spec: JobSpec, jobs: Sequence[Job], key: str | None) -> dict[str, AmlDaskError]:
    """Returns the errors. The status of a job that is known not to exist becomes ABSENT."""
    try:
        if jobs and spec.private:
            content = private.content(spec, key)
            spec = spec.with_uploads(
                private_file=backend.store_private_file(private.name(spec, content), content)
            )
    except BackendError as error:
        for job in jobs:
            job.status = ABSENT
        return {job.name: error for job in jobs}

    def send(job: Job) -> None:
        if not job.active:  # It was ended while it waited for its place in the rate limit.
            return
        try:
            job.learn(_submit_one(backend, job.name, spec.for_job(job)))
        except BackendError as error:
            with suppress(BackendError):  # If the reply was lost, the job may exist all the same.
                if seen := backend.get(job.name):
                    return job.learn(seen)
                job.status = ABSENT if error.refused else job.status
            raise

    results = in_parallel(send, jobs[:1])  # Alone, as a mistake would be in all.
    if results and results[0]:
        for job in jobs[1:]:
            job.status = ABSENT
        results *= len(jobs)
    else:
        results += in_parallel(send, jobs[1:], cost=2)
    return {job.name: error for job, error in zip(jobs, results, strict=True) if error}


def _submit_one(backend: Backend, name: str, spec: JobSpec) -> Job:
    """A job that Azure ML rejects may name a file share that the workspace lacks, so it goes once without."""
    from amldask.jobs.render import render_job

    try:
        return backend.submit(name, render_job(spec))
    except BackendError as error:
        if not (spec.project_mount and error.status in (400, 404)):
            raise
    unmounted = spec.without_project_mount("Azure ML rejected a job with that mount")
    return backend.submit(name, render_job(unmounted))


def cancel(backend: Backend, jobs: Sequence[Job]) -> dict[str, AmlDaskError | None]:
    """Each job's error, or None where the cancel was accepted."""
    names = [job.name for job in jobs]
    return dict(zip(names, in_parallel(backend.cancel, names, cost=1), strict=True))


@dataclass
class Outcome:
    ended: list[str] = field(default_factory=list)
    #: Each job that may still bill, with its status or the error that hides it.
    remaining: dict[str, str] = field(default_factory=dict)
    #: Those of them that have not accepted a cancel.
    refused: set[str] = field(default_factory=set)
    #: What else keeps this from being a success.
    problems: list[str] = field(default_factory=list)

    def add(self, other: Outcome) -> None:
        self.ended += other.ended
        self.remaining |= other.remaining
        self.refused |= other.refused
        self.problems += other.problems

    def complaint(self, waited: bool = True, again: str = "down") -> str:
        """Empty if all is well. Without waiting, a job that has accepted its cancel is as good as can be."""
        left = {name: why for name, why in self.remaining.items() if waited or name in self.refused}
        lines = [f"Job {name} may still bill: {why}" for name, why in left.items()] + self.problems
        return "\n".join([*lines, f"Run `amldask {again}` again, or cancel in the studio."]) if lines else ""


def end(backend: Backend, jobs: Sequence[Job], deadline: float, accepted: Collection[str] = ()) -> Outcome:
    """Cancels those not yet `accepted`, and waits until all are final, unless `deadline` is 0.

    One failure stops no other.
    """
    began, left, accepted = time.monotonic(), list(jobs), set(accepted)
    outcome, pause, tries = Outcome(), min(0.15, backend.poll_interval), 0
    while left:
        # Cancelling a job that is finishing is an error too, so only its status tells what a failure means.
        accepted |= _leaving(left)
        errors = cancel(backend, [job for job in left if job.name not in accepted])
        accepted |= {name for name, error in errors.items() if error is None}
        errors = {name: error for name, error in errors.items() if error}
        if deadline or errors:
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            errors = {**poller.read(backend, left), **errors}
        outcome.ended += [job.name for job in left if job.status in FINAL_STATUSES]
        # A killed command's request may still be on its way, so a new job that is missing is not given up.
        recent = time.time() - 5 * backend.poll_interval
        left = [job for job in left if job.status not in FINAL_STATUSES]
        left = [job for job in left if job.status != ABSENT or job.submitted > recent]
        outcome.refused = {job.name for job in left} - accepted - _leaving(left)
        outcome.remaining = {job.name: str(errors.get(job.name) or job.status) for job in left}
        seconds, tries = time.monotonic() - began, tries + 1
        if time.monotonic() >= deadline or all(
            _hopeless(errors.get(job.name), tries, seconds) for job in left
        ):
            break
        if tries == 2 and (error := next(iter(errors.values()), None)):
            log.warning("Trying again until --timeout. %s", error)
        pause = min(pause * 1.5, 3 * backend.poll_interval)
    return outcome


def _leaving(jobs: Sequence[Job]) -> set[str]:
    return {job.name for job in jobs if job.status in (*ENDING_STATUSES, *FINAL_STATUSES)}


def _hopeless(error: AmlDaskError | None, tries: int, seconds: float) -> bool:
    return isinstance(error, BackendError) and (
        (tries > 2 and error.status in (401, 403)) or (error.late and seconds > SILENCE)
    )
