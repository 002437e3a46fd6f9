"""States a wish for nodes, and submits the jobs that the scheduler names for it.

The command submits them because it has the user's sign-in, so Azure's refusals reach the caller at once.
"""

from __future__ import annotations

from amldask.control.client import TIMEOUT
from amldask.errors import AmlDaskError
from amldask.jobs import actions, ceilings
from amldask.model.job import Job
from amldask.model.protocol import Change
from amldask.model.wishes import AddJob, SetPool, StandIn
from amldask.model.words import Say, count
from amldask.session import guest, stop
from amldask.session.session import Session


def set_pool(session: Session, wish: SetPool, say: Say) -> list[Job]:
    """Returns the jobs that are to be submitted. Those that have to leave are over by then."""
    staying = session.active(wish.pool)
    surplus = sum(job.nodes for job in staying) - wish.wanted.target.maximum
    shrinks = surplus > 0 and not (wish.wanted.adaptive or wish.keeps_added)
    if shrinks and any(session.snapshot.workers_of(job).count for job in staying):
        say(f"Pool {wish.pool} is to lose {count(surplus, 'node')}. Any results there move first.")
    deadline = stop.after(wish.timeout)
    kept_before = session.snapshot.kept_bytes
    if session.hosts:
        reply = session.wish(wish, TIMEOUT + wish.timeout * shrinks)
    else:
        reply = guest.set_pool(session, wish)
    if shrinks and session.snapshot.kept_bytes > kept_before:
        say(session.snapshot.kept)
    leaving = [session.jobs[name] for name in reply.ended]
    if complaint := leaving and stop.end_jobs(session, leaving, "user", "", deadline).complaint():
        raise AmlDaskError(complaint)
    return [session.jobs[job.name] for job in reply.submit]


def add_job(session: Session, wish: AddJob) -> list[Job]:
    reply = session.wish(wish) if session.hosts else guest.add_job(session, wish)
    return [session.jobs[job.name] for job in reply.submit]


def stand_in(session: Session) -> None:
    """Submits what the scheduler has bought and cannot submit. The caller holds the team's lock.

    A job that fails here stays the scheduler's, which goes on trying.
    """
    room = ceilings.room(session.backend, session.owner, session.name)
    reply = session.client.wish(StandIn(team_room=room))
    problems = [reply.refusal]
    for key in {job.pool.lower() for job in reply.submit}:
        jobs = [job for job in reply.submit if job.is_in(key)]
        spec = session.pools[key].job_spec
        errors = actions.submit(session.backend, spec, jobs, session.client.read_key())
        session.try_change(Change(jobs=[job for job in jobs if job.name not in errors]))
        problems += map(str, errors.values())
    session.look()
    if problem := next(filter(None, problems), None):
        raise AmlDaskError(problem)
