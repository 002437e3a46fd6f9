"""The scheduler's decide-and-act step, as a command takes it with the user's sign-in.

A command that sets a target takes the first step itself. So it needs nothing of the scheduler, which may be
a plain one, signed out or still starting, and Azure's refusals reach the caller at once.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from amldask.errors import AmlDaskError
from amldask.jobs import actions
from amldask.model import cost
from amldask.model.decide import decide
from amldask.model.job import ABSENT, Job, State
from amldask.model.pool import Pool, Target
from amldask.model.protocol import Change
from amldask.model.spec import JobSpec, load_spec
from amldask.model.words import Say, count
from amldask.session import stop
from amldask.session.session import Session


class Outdated(AmlDaskError):
    """The scheduler has changed the pool's jobs since the session looked."""


def step(session: Session, pool: Pool, ceiling: int | None, submitted: list[str], say: Say) -> None:
    """Stores the pool and brings it to its target. `submitted` gets each job's name before it can exist."""
    spec, now, active = load_spec(pool.spec or {}), time.time(), session.active(pool.name)
    staying = [job for job in active if job.state is not State.DRAINING]
    room = None if ceiling is None else ceiling - sum(job.nodes for job in session.active())
    refusal = cost.refusal(session.limits.budget, session.spending, pool.name, pool.price, now)
    decision = decide(pool, staying, now, room=room, refusal=refusal)
    if decision.obstacle and pool.target.maximum:
        raise AmlDaskError(f"{decision.obstacle} Nothing was changed.")
    if leaving := [job for job in staying if job.name in decision.drain]:
        _shrink(session, pool, leaving, decision.reason, say)
        return
    new = actions.new_jobs(pool, spec, decision)
    # Those of a command that was killed, or of a scheduler with no sign-in, keep their names.
    unsent = [job for job in staying if job.status == ABSENT and job.replaceable]
    submit(session, pool, spec, unsent + new, submitted)


def submit(session: Session, pool: Pool, spec: JobSpec, jobs: Sequence[Job], submitted: list[str]) -> None:
    """Records the pool and these jobs, then submits them."""
    key = session.client.read_key()
    counted = {job.name: job for job in (*session.active(pool.name), *jobs)}
    if session.change(Change(pools=[pool], jobs=list(counted.values()), decided=True)).code == "outdated":
        raise Outdated(f"Pool {pool.name} keeps changing size. Try again.")
    submitted += [job.name for job in jobs]
    session.submit(spec, jobs, key)


def _shrink(session: Session, pool: Pool, leaving: list[Job], detail: str, say: Say) -> None:
    """The pool holds its size until the data has moved, so that a failure changes nothing."""
    before, have = session.pools.get(pool.key), sum(job.nodes for job in session.active(pool.name))
    holding = pool.model_copy(update={"target": Target(have, have)})
    submit(session, holding, load_spec(pool.spec or {}), [], [])
    deadline, nodes = stop.after(stop.TIMEOUT), count(sum(job.nodes for job in leaving), "node")
    try:
        stop.move_data(session, leaving, nodes, say, deadline, "user", detail)
    except BaseException:
        session.try_change(Change(pools=[before or holding]))
        raise
    session.end(leaving, "user", detail)
    session.change(Change(pools=[pool]))
    if complaint := stop.end_jobs(session, leaving, "user", detail, deadline).complaint():
        raise AmlDaskError(complaint)
