"""Takes back what a command or an AMLCluster added to a session, and nothing that was there before."""

from __future__ import annotations

import time
from collections.abc import Sequence

from pydantic import Field

from amldask.jobs.actions import Outcome
from amldask.model.decide import lost_jobs
from amldask.model.job import Job, Reason
from amldask.model.pool import Pool
from amldask.model.words import Say, count
from amldask.session import stop
from amldask.session.session import SHORT, Session
from amldask.settings.stored import Document


class Added(Document):
    """It is filled in before each step, so that any of them can be undone."""

    session: str = ""
    started_scheduler: bool = False
    #: Whether nobody named the session, so that all of it ends with whoever started it.
    anonymous: bool = False
    pool: str
    #: The pool as it was, once its target is about to change, and the lineages of the jobs that it had.
    before: Pool | None = None
    kept: list[str] = []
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
    before, now = added.before, session.pools.get(added.pool.lower())
    if before is None or now is None or not (added.submitted or now.adaptive):
        return Outcome()
    was_adaptive = before.adaptive and not before.ended

    def is_added(job: Job) -> bool:
        adapted = now.adaptive and not was_adaptive and job.replaceable and job.lineage not in added.kept
        return adapted or job.lineage in added.submitted

    def restored(pool: Pool) -> Pool:
        nodes = sum(job.nodes for job in session.active(pool.name) if not is_added(job))
        if not (before.ended or before.asleep or pool.ended):  # Lost nodes are still to be replaced.
            own = [job for job in session.jobs.values() if job.is_in(pool.name) and not is_added(job)]
            lost = sum(job.nodes for job in lost_jobs(own)) if before.replace else 0
            nodes = max(nodes, min(nodes + lost, before.target.minimum))
        if (was_adaptive or (before.waking and not before.ended)) and not pool.ended:
            return before
        if before.asleep and not (nodes or before.ended or pool.ended):
            return before
        if slept := {name: size for name, size in _slept(pool).items() if name not in added.submitted}:
            return pool.fixed_at(nodes + sum(slept.values())).model_copy(update={"slept": slept})
        return pool.fixed_at(nodes) if nodes else Pool(name=pool.name, settings=before.settings, ended=detail)

    deadline = stop.after(timeout)
    outcome = stop.end_pool(
        session, now.name, say, deadline, reason, detail, True, chosen=is_added, then=restored
    )
    if reason == "failure" and outcome.remaining:
        say(f"These may exist all the same, and `amldask down` ends them: {', '.join(outcome.remaining)}.")
    return outcome


def undo(session: Session, additions: Sequence[Added], say: Say, detail: str = stop.BY_USER) -> Outcome:
    """The scheduler ends too if one of these started it, unless others have pools on a named session."""
    session.reload()
    session.look(SHORT)
    started = any(added.started_scheduler for added in additions)
    if started and (additions[0].anonymous or not _has_others(session, additions)):
        return end_session(session, say, detail)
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


def end_session(session: Session, say: Say, detail: str = stop.BY_USER) -> Outcome:
    outcome = stop.down(session, say, stop.after(stop.TIMEOUT), detail=detail)
    if line := session.closing_line():
        say(line)
    return outcome


def _has_others(session: Session, additions: Sequence[Added]) -> bool:
    names, pools = {n for added in additions for n in added.submitted}, {a.pool.lower() for a in additions}
    adaptive = {key for key, pool in session.pools.items() if pool.adaptive and not pool.ended}
    fixed = [job for job in session.live if job.active and job.pool.lower() not in adaptive]
    lineages = {job.lineage for job in fixed}.union(*map(_slept, session.pools.values()))
    return bool(adaptive - pools or lineages - names)


def _slept(pool: Pool) -> dict[str, int]:
    return pool.slept if pool.asleep and not pool.ended else {}
