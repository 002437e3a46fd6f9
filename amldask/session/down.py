"""Ends a session, a pool or some jobs, and says what may still bill."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from amldask import state
from amldask.backends.base import Job
from amldask.errors import AmlDaskError, SchedulerError
from amldask.planning.job import secret_name
from amldask.planning.words import count
from amldask.pools import jobs, keys, record
from amldask.pools.link import is_nearby
from amldask.pools.record import JobRecord, Reason, Record
from amldask.scheduler import process
from amldask.session import Say
from amldask.session.finding import Finder
from amldask.session.session import Session, Survey, link_of, turn

TIMEOUT = 600.0
#: Seconds for a scheduler to answer before a session is ended without its help.
SHORT = 5.0
BY_USER = "It was ended by its owner."


@dataclass
class Outcome(jobs.Ending):
    #: What else keeps this from being a success.
    problems: list[str] = field(default_factory=list)

    def add(self, other: jobs.Ending) -> None:
        self.ended += other.ended
        self.remaining |= other.remaining
        self.refused |= other.refused
        self.problems += getattr(other, "problems", [])

    def complaint(self, waited: bool = True) -> str:
        """Empty if all is well. Without waiting, a job that has accepted its cancel is as good as can be."""
        left = {name: why for name, why in self.remaining.items() if waited or name in self.refused}
        lines = [f"Job {name} may still bill: {why}" for name, why in left.items()] + self.problems
        return "\n".join([*lines, "Run `amldask down` again, or cancel in the studio."]) if lines else ""


def down(
    session: Session, say: Say, *, timeout: float | None = TIMEOUT, keep_scheduler: bool = False
) -> Outcome:
    """Ends every pool and then the scheduler. A `timeout` of 0 does not wait for the jobs to be final."""
    with turn(session.name, patience=60) as alone:
        before = session.record
        session.reload()
        if before != session.record:
            session.listed = None
        if (
            not tell(session, "amldask_close", session=session.name, pool=None, detail=BY_USER)
            and not keep_scheduler
        ):
            _stop_scheduler(session, patience=0)  # It is frozen, and must not wake up to buy nodes.
        survey = _sure_survey(session)
        names = [*(job.name for job in survey.live), *survey.unknown]
        if names:
            say(f"Ending {count(len(names), 'job')} of session {session.name}.")
        if session.link and survey.scheduler == "up" and not _owns_scheduler(session):
            with suppress(SchedulerError):  # That scheduler has other work, which may need these results.
                session.link.retire(names, "user", BY_USER, patience=30, force=True)
        outcome = end_jobs(session, names, "user", BY_USER, timeout, survey)
        if survey.error:
            outcome.problems.append(f"Session {session.name} may have other jobs. {survey.error}")
        if not alone:
            outcome.remaining |= dict.fromkeys(survey.absent, "another command may be submitting it")
        if not keep_scheduler:
            _stop_run(session)
            if not _stop_scheduler(session, patience=10, survey=survey):
                outcome.problems.append(f"The scheduler of session {session.name} would not stop.")
            over = not outcome.remaining and not outcome.problems
            outcome.problems += close_out(session, survey.jobs.values(), finished=over)
        return outcome


def down_pool(
    session: Session, pool: str, say: Say, *, timeout: float | None = TIMEOUT, force: bool = False
) -> Outcome:
    """Moves the pool's data to the others and ends it. If the data cannot move, nothing is ended."""
    with turn(session.name, patience=60):
        session.reload()
        survey = _sure_survey(session)
        reported = next(
            (
                p
                for p in survey.report.pools
                if (p.plan.session, p.plan.name.lower()) == (session.name, pool.lower())
            ),
            None,
        )
        if reported and not reported.ended:
            tell(session, "amldask_close", session=session.name, pool=pool, detail=BY_USER)
            survey = session.survey(SHORT) if reported.plan.adaptive else survey
        known = {name: job.pool for name, job in session.record.jobs.items()} if session.record else {}
        known |= {told.name: told.pool for told in survey.report.jobs if told.pool}
        known |= {job.name: job.pool for job in survey.live}
        live = [*(job.name for job in survey.live), *survey.unknown]
        names = [name for name in live if known.get(name, "").lower() == pool.lower()]
        try:
            move_data(session, survey, names, f"pool {pool}", say, timeout, force)
        except BaseException:
            if reported and not reported.ended:
                tell(session, "amldask_close", session=session.name, pool=pool, detail=None)
            raise
        if not names and not reported:
            others = ", ".join(sorted({known.get(name, "") for name in live})) or "none"
            say(f"Session {session.name} has no live pool {pool}; it has: {others}.")
        outcome = end_jobs(session, names, "user", BY_USER, timeout, survey)
        if survey.error:
            outcome.problems.append(f"Pool {pool} may have other jobs. {survey.error}")
        return outcome


def move_data(
    session: Session,
    survey: Survey,
    names: Sequence[str],
    what: str,
    say: Say,
    timeout: float | None,
    force: bool = False,
) -> None:
    """Retires these jobs' workers, or raises with the reason and leaves them working."""
    if not names or survey.scheduler == "gone" or not session.link:
        return
    say(f"Moving the data of {what} to the other workers.")
    try:
        obstacle = survey.scheduler_error or session.link.retire(
            names, "user", BY_USER, patience=TIMEOUT if timeout == 0 else timeout, force=force
        )
    except SchedulerError as error:
        obstacle = None if error.gone else str(error)
    if obstacle and not force:
        raise AmlDaskError(
            f"Nothing was ended, since the data of {what} could not be moved: {obstacle.rstrip('.')}. "
            "Release the "
            "results or add another pool first; `amldask down --keep-scheduler` ends all pools regardless."
        )


def end_jobs(
    session: Session,
    names: Sequence[str],
    reason: Reason,
    detail: str,
    timeout: float | None,
    survey: Survey | None = None,
) -> Outcome:
    """Stops the nodes, cancels the jobs, waits and records why. It moves no data."""
    outcome = Outcome()
    if names and (survey is None or survey.scheduler == "up"):
        tell(session, "amldask_end", jobs=list(names), reason=reason, detail=detail)
    found = survey.jobs if survey else {}

    def explain(stored: Record) -> None:
        for name in names:
            if name not in stored.jobs and name in found:
                stored.jobs[name] = JobRecord(pool=found[name].pool, nodes=found[name].nodes)
            if name in stored.jobs:
                stored.jobs[name].end(reason, detail)

    if names:
        _note(session, explain)
        outcome.add(jobs.end(session.backend, names, session.name, timeout))
    settle(session, survey or Survey(), also=set(names) - outcome.remaining.keys())
    return outcome


def settle(session: Session, survey: Survey, also: Collection[str] = ()) -> None:
    """Notes which jobs have stopped billing, and finds out why for those that nothing of ours ended."""
    session.reload()
    stored = session.record.open_jobs if session.record else {}
    final = [job for job in survey.jobs.values() if not job.live]
    waiting = {job.name for job in survey.report.jobs if job.open} | stored.keys()
    final = [job for job in final if job.name in waiting]
    reasons = {job.name: (job.reason, job.detail) for job in survey.report.jobs if job.reason}
    reasons |= {name: (job.reason, job.detail) for name, job in stored.items() if job.reason}
    unexplained = [job for job in final if job.name not in reasons]
    for job, why in zip(
        unexplained,
        jobs.side_by_side(lambda job: jobs.why_ended(session.backend, job), unexplained, 1),
        strict=True,
    ):
        reasons[job.name] = jobs.checked(why)
        if survey.scheduler == "up":
            tell(
                session,
                "amldask_end",
                jobs=[job.name],
                reason=reasons[job.name][0],
                detail=reasons[job.name][1],
                final=True,
            )

    def mark(stored: Record) -> None:
        for name in stored.jobs.keys() & {*also, *(job.name for job in final)}:
            stored.jobs[name].end(*reasons.get(name, ("user", BY_USER)))
            stored.jobs[name].final = True

    if final or also:
        _note(session, mark)
        session.reload()


def close_out(session: Session, known: Iterable[Job], finished: bool = True) -> list[str]:
    """Deletes the keys of a session whose scheduler has stopped. Returns what could not be deleted."""
    schedulers = {
        (job.labels.get("dask_scheduler", ""), job.labels.get("dask_scheduler_id"))
        for job in known
        if job.live or not session.record
    }
    if session.record and session.record.scheduler and session.started_here and not session.record.ended:
        schedulers.add((session.record.scheduler.address, session.record.scheduler.id))
    problems = []
    for address, scheduler_id in schedulers:
        if address.startswith("tls") and scheduler_id:
            try:
                session.backend.delete_secret(secret_name(scheduler_id))
            except AmlDaskError as error:
                problems.append(str(error))
    if session.record:
        with suppress(OSError):
            keys.key_path(session.name).unlink()
    if finished and not problems:
        _note(session, lambda stored: setattr(stored, "ended", stored.ended or time.time()))
        record.prune()
    return problems


def end_stale(finder: Finder, current: Session | None, say: Say) -> None:
    """Ends the caller's pools whose scheduler has died. They can never be reconnected."""
    live, over = finder.mine(SHORT)
    if finder.blind:
        say(f"Warning: could not look for stale pools. {finder.blind}")
    for session in live + over:
        survey, same = session.last_survey, current is not None and session.name == current.name
        assert survey
        with turn(session.name, patience=0) as alone:
            before = session.record
            session.reload()
            if not same and (not alone or session.record != before):
                continue
            stale = [job.name for job in survey.live if _is_stale(job, session, survey)]
            if stale:
                say(
                    f"Ending {count(len(stale), 'stale job')} of session {session.name}, whose "
                    "scheduler is gone."
                )
            outcome = end_jobs(session, stale, "failure", "Its scheduler was gone.", 30, survey)
            if survey.scheduler == "gone" and not session.process:
                over_now = len(outcome.ended) == len(survey.live) and not survey.error
                outcome.problems += close_out(session, survey.jobs.values(), finished=over_now)
            if complaint := outcome.complaint():
                say(complaint)


def _is_stale(job: Job, session: Session, survey: Survey) -> bool:
    if (
        "dask_scheduler_id" not in job.labels
    ):  # It was rendered offline, perhaps for the scheduler now starting.
        return False
    if session.serves(job):
        return survey.scheduler == "gone"
    try:
        return not link_of(job).identity
    except SchedulerError as error:
        return error.gone and is_nearby(job.labels["dask_scheduler"])


def _sure_survey(session: Session) -> Survey:
    """A killed command's request may still be on its way, so a missing job is looked for twice."""
    survey = session.survey(SHORT)
    stored = session.record.jobs if session.record else {}
    submitted = [stored[name].submitted for name in survey.absent if name in stored]
    if submitted and (left := max(submitted) + 5 * session.backend.poll_interval - time.time()) > 0:
        time.sleep(min(left, 5 * session.backend.poll_interval))
        survey = session.survey(SHORT)
    if survey.absent:
        forget(session, survey.absent, "It was never submitted.")
    return survey


def forget(session: Session, names: Collection[str], detail: str) -> None:
    """For jobs that were announced and do not exist."""
    tell(session, "amldask_end", jobs=list(names), reason="user", detail=detail, final=True)
    _note(session, lambda stored: [stored.jobs.pop(name, None) for name in names])


def stop_unused(session: Session) -> None:
    """Stops a scheduler that was started for a pool which then could not be submitted."""
    _stop_scheduler(session, patience=10)
    close_out(session, [], finished=not (session.record and session.record.open_jobs))


def tell(target: Session, operation: str, **arguments: object) -> bool:
    """False if the scheduler may be there and does not answer."""
    if target.link is None or (target.started_here and not target.process):
        return True
    try:
        if "identity" not in vars(target.link):
            target.link.ask("", SHORT)
        if target.link.managed:
            target.link.ask(operation, 3 * SHORT, **arguments)
    except SchedulerError as error:
        return error.gone and not target.process
    return True


def _note(session: Session, change: Callable[[Record], object]) -> None:
    if session.record:  # A record of that name may otherwise be another owner's.
        record.note(session.name, change)


def _owns_scheduler(session: Session) -> bool:
    about = session.link.identity.get("amldask", {}) if session.link else {}
    return (about.get("session"), about.get("owner")) == (session.name, session.owner)


def _stop_scheduler(session: Session, patience: float, survey: Survey | None = None) -> bool:
    if session.process:
        stopped = process.stop(session.process, patience)
        session.reload()
        return stopped
    if (
        session.link and survey and survey.scheduler == "up" and _owns_scheduler(session)
    ):  # Not on this machine.
        with suppress(SchedulerError):
            session.link.ask("terminate", SHORT)
        return state.wait_until(lambda link=session.link: not link.listening(), patience)  # type: ignore[misc]
    return True


def run_process(stored: Record) -> psutil.Process | None:
    """The process that is seeing the session's `run` through."""
    with suppress(psutil.Error):
        if stored.run and stored.run.pid and stored.run.exit_code is None:
            found = psutil.Process(stored.run.pid)
            if abs(found.create_time() - (stored.run.started or 0)) < 2 and process.is_alive(found):
                return found
    return None


def _stop_run(session: Session) -> None:
    if session.record and (runner := run_process(session.record)) and runner.pid != os.getpid():
        with suppress(psutil.Error):
            runner.terminate()
