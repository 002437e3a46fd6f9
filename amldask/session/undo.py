"""Takes back what a command or an AMLCluster added to a session, and nothing that was there before."""

from __future__ import annotations

import time
from collections.abc import Sequence

from pydantic import Field

from amldask.jobs.actions import Outcome
from amldask.model.job import Job, Reason
from amldask.model.pool import Phase, Pool
from amldask.model.wishes import TakeBack
from amldask.model.words import Say, count
from amldask.session import stop
from amldask.session.session import SHORT, Session
from amldask.settings.stored import Document, Stored


class Added(Document):
    """It is filled in before each step, so that any of them can be undone."""

    session: str = ""
    started_scheduler: bool = False
    #: Whether nobody named the session, so that all of it ends with whoever started it.
    anonymous: bool = False
    pool: str
    #: Once its wish may have been stated: that wish's `Wanted.version`, and the settings before it.
    version: str = ""
    settings: Stored | None = None
    #: The lineages of the jobs that the pool had, and of those that the wish has brought.
    kept: list[str] = []
    brought: list[str] = []
    #: The nodes to wait for, and the fewest that will do.
    nodes: int = 0
    at_least: int | None = None
    submitted: list[str] = []
    began: float = Field(default_factory=time.time)

    def has(self, job: Job) -> bool:
        """Whether the job came to the pool since, and replaced none that it had before."""
        return job.is_in(self.pool) and job.submitted >= self.began and job.lineage not in self.kept


def take_back(
    session: Session, added: Added, say: Say, reason: Reason, detail: str, timeout: float = 15
) -> Outcome:
    """Ends its jobs and their replacements, and puts the pool's settings back. The caller holds the lock."""
    if not added.version:
        return Outcome()
    wish = TakeBack(
        pool=added.pool,
        version=added.version,
        settings=added.settings,
        reason=reason,
        detail=detail,
        timeout=min(timeout, 30),
    )
    outcome = stop.end_jobs_of(
        session, wish, lambda job: job.lineage in added.brought, say, stop.after(timeout)
    )
    if reason == "failure" and outcome.remaining:
        say(f"These may exist all the same, and `amldask down` ends them: {', '.join(outcome.remaining)}.")
    return outcome


def undo(
    session: Session,
    additions: Sequence[Added],
    say: Say,
    detail: str = stop.BY_USER,
    has_failed: bool = False,
) -> Outcome:
    """The scheduler ends too if one of these started it, unless others have pools on a named session.

    What it has kept then stays if a run `has_failed`, or if some of it is from an earlier scheduler.
    """
    session.reload()
    session.look(SHORT)
    started = any(added.started_scheduler for added in additions)
    if started and (additions[0].anonymous or not _has_others(session, additions)):
        is_inherited = session.snapshot.has_earlier_datasets or session.scheduler != "up"
        outcome = end_session(session, say, detail, discard=not (has_failed or is_inherited))
        if not has_failed and (stays := stop.what_stays(session.name)):
            say(stays)
        return outcome
    outcome = Outcome()
    if started:
        session.note(lambda stored: setattr(stored, "private", False))
    with session.lock():
        for added in reversed(additions):
            outcome.add(take_back(session, added, say, "user", detail, stop.TIMEOUT))
    jobs, ending = (
        [job for job in session.live if job.active],
        f"`amldask down --session {session.name}` ends it.",
    )
    if jobs:
        nodes, pools = (
            count(sum(job.nodes for job in jobs), "node"),
            ", ".join(sorted({j.pool for j in jobs})),
        )
        say(f"Session {session.name} still runs {nodes} (pool {pools}), which this did not start. {ending}")
    elif session.process:
        say(f"Session {session.name} still has its scheduler, which this did not start. {ending}")
    if line := session.closing_line(lambda job: not job.active and any(each.has(job) for each in additions)):
        say(line)
    return outcome


def end_session(session: Session, say: Say, detail: str = stop.BY_USER, discard: bool = True) -> Outcome:
    outcome = stop.down(session, say, stop.after(stop.TIMEOUT), detail=detail, discard=discard)
    if line := session.closing_line():
        say(line)
    return outcome


def _has_others(session: Session, additions: Sequence[Added]) -> bool:
    names, pools = {n for added in additions for n in added.brought}, {a.pool.lower() for a in additions}
    adaptive = {key for key, pool in session.pools.items() if pool.wanted.adaptive and not pool.ended}
    fixed = [job for job in session.live if job.active and job.pool.lower() not in adaptive]
    lineages = {job.lineage for job in fixed}.union(*map(_slept, session.pools.values()))
    return bool(adaptive - pools or lineages - names)


def _slept(pool: Pool) -> dict[str, int]:
    return pool.slept if pool.phase is Phase.ASLEEP else {}
