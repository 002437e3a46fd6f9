"""Grants a command's wishes in the command itself, where the session has no scheduler of its own to ask.

That is a guest on a plain `dask scheduler` or on another session's, and a session whose scheduler is still
starting or is gone. Nothing here replaces a job or puts a pool to sleep.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence

from amldask.errors import AmlDaskError, SchedulerError
from amldask.jobs import actions
from amldask.model.decide import Allowance, allowance_for, decide
from amldask.model.job import Job, Reason, State
from amldask.model.pool import Pool
from amldask.model.protocol import Change, Drain, Reply
from amldask.model.wishes import AddJob, EndPool, Room, SetPool, TakeBack
from amldask.model.words import count, not_moved
from amldask.session.session import Session
from amldask.store import record

log = logging.getLogger(__name__)


def set_pool(session: Session, wish: SetPool) -> Reply:
    jobs = [job for job in session.active(wish.pool) if job.state is not State.DRAINING]
    pool = wish.applied_to(session.pool(wish.pool), jobs)
    decision = decide(pool, jobs, time.time(), _allowance(session, pool, wish.room))
    log.debug("Pool %s: %s", pool.name, decision.reason or "Nothing is to change.")
    if decision.obstacle and pool.target.maximum:
        raise AmlDaskError(f"{decision.obstacle} Nothing was changed.")
    leaving = [job for job in jobs if job.name in decision.drain]
    nodes = count(sum(job.nodes for job in leaving), "node")
    _drain(session, leaving, nodes, "user", decision.reason, wish.timeout, force=False)
    new = actions.new_jobs(pool, pool.job_spec, decision.submit, time.time())
    session.change(Change(jobs=new))
    _store(session, pool)
    unsubmitted = [job for job in jobs if job.name in wish.absent]
    if session.starting:
        bought = {"bought": [job.name for job in unsubmitted + new], "seen": session.active(wish.pool)}
        session.early_wishes.append(wish.model_copy(update=bought))
    return Reply(submit=unsubmitted + new, ended=[job.name for job in leaving])


def add_job(session: Session, wish: AddJob) -> Reply:
    pool = wish.applied_to(session.pool(wish.pool))
    if refusal := _allowance(session, pool, wish.room).refuses(wish.job.nodes):
        raise AmlDaskError(refusal)
    session.change(Change(jobs=[wish.job]))
    _store(session, pool.grown(wish.job.nodes))
    return Reply(submit=[wish.job])


def end(session: Session, wish: EndPool | TakeBack, is_chosen: Callable[[Job], bool]) -> Reply:
    """Ends the pool's chosen jobs. If that is all of them, the pool ends too."""
    jobs = [job for job in session.live if job.active and job.is_in(wish.pool) and is_chosen(job)]
    _drain(session, jobs, f"pool {wish.pool}", wish.reason, wish.detail, wish.timeout, wish.force)
    pool = session.pool(wish.pool)
    nodes = sum(job.nodes for job in session.active(wish.pool))
    if isinstance(wish, TakeBack) and nodes:
        _store(session, pool.fixed_at(nodes), may_fail=True)
    elif pool.key in session.pools:
        settings = wish.settings if isinstance(wish, TakeBack) else None
        _store(session, pool.cleared(wish.detail, settings), may_fail=True)
    return Reply(ended=[job.name for job in jobs])


def _allowance(session: Session, pool: Pool, room: Room | None) -> Allowance:
    left = room.left(sum(job.nodes for job in session.active())) if room else None
    return allowance_for(pool, session.limits.budget, session.spending, left, time.time())


def _drain(
    session: Session, jobs: Sequence[Job], what: str, reason: Reason, detail: str, seconds: float, force: bool
) -> None:
    """Moves the jobs' data and ends them, or raises and leaves them working."""
    obstacle = ""
    if jobs and session.scheduler != "gone" and session.known_client:
        request = Drain(
            jobs=[job.name for job in jobs], reason=reason, detail=detail, timeout=seconds, force=force
        )
        try:
            obstacle = str(session.scheduler_error or session.client.drain(request).refusal)
        except SchedulerError as error:
            obstacle = "" if error.gone else str(error)
    if obstacle and not force:
        raise AmlDaskError(not_moved(what, obstacle))
    session.end(jobs, reason, detail)


def _store(session: Session, pool: Pool, may_fail: bool = False) -> None:
    """`may_fail` is for an end, which no full disk may prevent."""
    session.pools = session.pools | {pool.key: pool}
    if may_fail:
        session.note(lambda stored: record.put(stored, [pool], []))
    elif session.record:
        record.edit(session.name, lambda stored: record.put(stored, [pool], []), session.record)
