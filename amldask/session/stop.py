"""Ends a session, a pool or some jobs, and says what may still bill."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module

import psutil

from amldask.backends.azure.access import on_compute_instance
from amldask.concurrency import in_parallel, wait_until
from amldask.control import process
from amldask.control.ports import is_this_machine
from amldask.errors import AmlDaskError, SchedulerError
from amldask.jobs import actions
from amldask.jobs.actions import Outcome
from amldask.model.job import ABSENT, Job, Reason
from amldask.model.protocol import Change, Drain, Reply
from amldask.model.wishes import EndPool, TakeBack
from amldask.model.words import Say, count
from amldask.session import guest, private_files
from amldask.session.lookup import Lookup
from amldask.session.session import SHORT, Session, client_of
from amldask.store import kept, record, runs
from amldask.store.files import Busy
from amldask.store.record import Record

log = logging.getLogger(__name__)
TIMEOUT = 600.0
#: Seconds that the scheduler may take to answer a wish, beyond the time for moving data.
ANSWER_TIME = 20.0
BY_USER = "`down` or close() ended it."


def after(seconds: float) -> float:
    """A deadline, as these functions take it."""
    return time.monotonic() + seconds


def _left(deadline: float, most: float, least: float = 1.0) -> float:
    return min(max(deadline - time.monotonic(), least), most)


def down_all(
    sessions: Sequence[Session], say: Say, deadline: float, keep_scheduler: bool, wait: bool, discard: bool
) -> Outcome:
    """Side by side, so that one which is slow to end keeps no other's nodes running."""
    if not all(session.standalone for session in sessions):
        import_module("distributed")  # Threads that import a package at once may deadlock.
    outcome = Outcome()
    for each in in_parallel(
        lambda session: down(session, say, deadline, keep_scheduler, wait=wait, discard=discard), sessions
    ):
        outcome.add(Outcome(problems=[str(each)]) if isinstance(each, AmlDaskError) else each)
    return outcome


def down(
    session: Session,
    say: Say,
    deadline: float,
    keep_scheduler: bool = False,
    detail: str = BY_USER,
    wait: bool = True,
    discard: bool = True,
) -> Outcome:
    """Ends every pool and then the scheduler. The nodes are told first, which needs no lock and no Azure.

    Without `discard`, its datasets stay, and what a failed run has kept.
    """
    outcome = Outcome()
    with ExitStack() as held:
        if unrecorded := session.record is None:  # Only its jobs lead to its scheduler.
            session.observe(SHORT)
        stopped: set[str] = set()
        try:
            held.enter_context(session.lock(0))
        except Busy:
            stopped, session.listed, unrecorded = _stop_nodes(session, detail, deadline), None, False
            try:
                held.enter_context(session.lock(_left(deadline, 60)))
            except Busy as busy:
                outcome.problems.append(f"It may be submitting a job. {busy}")
        stopped |= _stop_nodes(session, detail, deadline)
        if silent := session.scheduler == "unknown" and session.known_client is not None:
            if keep_scheduler:
                outcome.problems.append("The scheduler does not answer, so it may buy nodes again.")
            else:
                _stop_scheduler(session, 0)  # It is frozen, and must not wake up to buy nodes.
        if known := [job for job in session.live if job.owner == session.owner]:
            say(f"Ending {count(len(known), 'job')} of session {session.name}.")
        # Before any listing, which may be long or fail.
        accepted = {name for name, error in actions.cancel(session.backend, known).items() if not error}
        session.end([job for job in known if job.active and job.name in accepted], "user", detail)
        if not unrecorded:
            session.observe(1 if silent else SHORT)
        outcome.ended = [name for name in stopped | accepted if _is_final(session.jobs.get(name))]
        outcome.add(end_jobs(session, session.live, "user", detail, deadline if wait else 0, accepted))
        if session.error:
            outcome.problems.append(f"Session {session.name} may have other jobs. {session.error}")
        if not keep_scheduler:
            held_before = kept.summary(session.name) if session.record else ""
            _stop_run(session)
            if not _stop_scheduler(session, _left(deadline, 10, 3)):
                outcome.problems.append(f"The scheduler of session {session.name} would not stop.")
            if discard and session.record:
                kept.remove(session.name)
                if held_before:
                    say(f"The {held_before} of session {session.name} are discarded.")
            session.note(lambda stored: vars(stored).update(settings=None, limits=None, code=[], pools={}))
            close(session, outcome)
    return outcome


def _is_final(job: Job | None) -> bool:
    return job is not None and not job.live and job.status != ABSENT


def _stop_nodes(session: Session, detail: str, deadline: float) -> set[str]:
    """Returns the jobs that the scheduler has ended."""
    session.reload()
    session.look(SHORT)
    names = {job.name for job in session.live if job.active} if session.scheduler == "up" else set()
    if names and not session.hosts:  # That scheduler has other work, which may need these results.
        with suppress(SchedulerError):
            timeout = _left(deadline, 30, 5)
            session.client.drain(
                Drain(jobs=list(names), reason="user", detail=detail, timeout=timeout, force=True)
            )
    if session.try_change(Change(stop=detail)) and session.about:
        session.look(SHORT)
    session.end([job for job in session.live if job.active and job.name in names], "user", detail)
    return names


def end_pool(session: Session, name: str, say: Say, deadline: float, wait: bool = True) -> Outcome:
    """Moves the pool's data and ends it; if the data cannot move, nothing. The caller holds the lock."""
    wish = EndPool(pool=name, detail=BY_USER, timeout=_left(deadline, 86400))
    had_target = bool(session.pool(name).target.maximum)
    outcome = end_jobs_of(session, wish, lambda job: True, say, deadline if wait else 0)
    if had_target and not (outcome.ended or outcome.remaining):
        say(f"Pool {name} had no nodes, and now gets none.")
    if name.lower() not in session.pools and not (outcome.ended or outcome.remaining):
        others = ", ".join(sorted({job.pool for job in session.live})) or "none"
        say(f"Session {session.name} has no live pool {name}; it has: {others}.")
    return outcome


def end_jobs_of(
    session: Session, wish: EndPool | TakeBack, is_chosen: Callable[[Job], bool], say: Say, deadline: float
) -> Outcome:
    """States the wish, then cancels the jobs that it has ended, and chosen ones that only Azure knows."""
    session.look(SHORT)
    if not session.hosts:  # Else the scheduler knows the jobs that have nodes.
        session.observe(SHORT)
    chosen = [job for job in session.live if job.is_in(wish.pool) and is_chosen(job)]
    if any(session.snapshot.workers_of(job).count for job in chosen):
        say(f"Nodes of pool {wish.pool} are to end. Any results there move first.")
    kept_before = session.snapshot.kept_bytes
    reply = _ask_to_end(session, wish) or guest.end(session, wish, is_chosen)
    if session.snapshot.kept_bytes > kept_before:
        say(session.snapshot.kept)
    if session.hosts:
        session.observe(SHORT)
    jobs = [
        job for job in session.live if job.is_in(wish.pool) and (is_chosen(job) or job.name in reply.ended)
    ]
    outcome = Outcome(ended=[name for name in reply.ended if _is_final(session.jobs.get(name))])
    outcome.add(end_jobs(session, jobs, wish.reason, wish.detail, deadline))
    if session.error:
        outcome.problems.append(f"Pool {wish.pool} may have other jobs. {session.error}")
    return outcome


def _ask_to_end(session: Session, wish: EndPool | TakeBack) -> Reply | None:
    """None if the session has no scheduler of its own that answers."""
    if not session.hosts:
        return None
    try:
        return session.wish(wish, wish.timeout + ANSWER_TIME)
    except SchedulerError as error:
        session.scheduler = "gone" if error.gone else "unknown"
        session.scheduler_error, session.about = error, None
        return None
    except AmlDaskError:
        if isinstance(wish, TakeBack):  # Its jobs must end whatever the scheduler says.
            return Reply()
        raise


def end_jobs(
    session: Session,
    jobs: Sequence[Job],
    reason: Reason,
    detail: str,
    deadline: float,
    accepted: Collection[str] = (),
) -> Outcome:
    """Stops the nodes, cancels the jobs, waits and records why. It moves no data."""
    session.end([job for job in jobs if job.active], reason, detail)
    recent = {job.name for job in jobs if session.backend.workspace and job.submitted > time.time() - 600}
    outcome = actions.end(session.backend, jobs, deadline, accepted)
    if session.error:  # A wrong workspace has no job either.
        outcome.remaining |= {job.name: str(session.error) for job in jobs if job.status == ABSENT}
    elif unsent := [job.name for job in jobs if job.name in recent and job.status == ABSENT]:
        again = f"Should it take one after all, `amldask down --session {session.name}` ends that."
        log.warning("Azure ML does not have %s, whose submit was cut short. %s", ", ".join(unsent), again)
    session.end([job for job in jobs if job.name not in outcome.remaining], reason, detail, final=True)
    return outcome


def end_tagged(session: Session) -> tuple[list[Job], Outcome]:
    """As amlhpc does: cancels every job with the session's tag, whoever started it, and does not wait."""
    session.listed = tagged = session.backend.find_tagged(session.name)
    session.observe(SHORT)
    if session.error:
        raise session.error
    mine = [job for job in session.live if job.session == session.name and job.status != ABSENT]
    others = [job for job in tagged if job.live and job.name not in session.jobs]
    for job in others if session.scheduler == "gone" and not session.record else ():
        session.known_client = client_of(job) if job.scheduler else session.known_client
    session.look(SHORT)
    if (jobs := mine + others) and session.scheduler == "up":
        for pool in list(session.pools.values()):
            wish = EndPool(pool=pool.name, detail=BY_USER, timeout=10, force=True)
            with suppress(AmlDaskError):
                _ask_to_end(session, wish) or guest.end(session, wish, lambda job: False)
        with suppress(SchedulerError):
            names = [job.name for job in jobs]
            session.client.drain(Drain(jobs=names, reason="user", detail=BY_USER, timeout=10, force=True))
    jobs = [session.jobs.get(job.name, job) for job in jobs]
    outcome = end_jobs(session, jobs, "user", BY_USER, 0)
    if mine and not (session.started_here or session.hosts or outcome.refused):  # Its jobs were all it had.
        outcome.problems += private_files.delete(session)
    return jobs, outcome


def end_stale(lookup: Lookup, current: Session, say: Say) -> None:
    """Ends the caller's jobs whose scheduler has died. The caller holds the lock of `current`."""
    live, over = lookup.mine(SHORT)
    if lookup.error:
        say(f"Warning: could not look for stale pools. {lookup.error}")
    for session in live + over:
        same = (session.name, session.owner) == (current.name, current.owner)
        if same and session.script:
            raise AmlDaskError(f"Session {session.name} is a submitted job. Choose another --session.")
        if same and session.hosts:
            raise AmlDaskError(
                f"Session {session.name} is live at {session.client.shown_address}, but was not started from "
                "here. Choose another --session, or end it with `amldask down`."
            )
        with suppress(Busy), ExitStack() as held:
            if not same:
                held.enter_context(session.lock(0))
                if (
                    session.record
                    and (now := record.read(session.name))
                    and now.scheduler != session.record.scheduler
                ):
                    continue  # Another command has started it again meanwhile.
            gone = (same and session.started_here) or (session.scheduler == "gone" and not session.process)
            if stale := [job for job in session.live if _is_stale(job, session, gone)]:
                jobs = count(len(stale), "stale job")
                say(f"Ending {jobs} of session {session.name}, whose scheduler is gone.")
            outcome = end_jobs(
                session, stale, "failure", "Its scheduler was gone.", min(after(30), lookup.deadline)
            )
            if gone and not same:
                if session.record and session.record.settings and not session.record.private:
                    say(f"`amldask scheduler-up --session {session.name}` resumes that one, with its limits.")
                close(session, outcome)
            if complaint := outcome.complaint():
                say(complaint)
    current.reload()


def _is_stale(job: Job, session: Session, gone: bool) -> bool:
    if job.scheduler and not job.scheduler_id and job.node_hours is None:
        return False  # It was rendered offline, perhaps for the scheduler now starting.
    if session.serves(job) or not job.scheduler:
        return gone
    try:
        client_of(job).ask("", SHORT)
    except SchedulerError as error:
        return error.gone and (is_this_machine(job.scheduler) or on_compute_instance())
    return False


def undo_start(session: Session, before: Record | None) -> str:
    """Stops a scheduler that was started in vain, and puts back what was stored. Returns any complaint."""
    session.starting = None
    session.reload()
    if session.process:
        with suppress(psutil.Error):
            for child in session.process.children(recursive=True):  # Its prologue's.
                child.kill()
    _stop_scheduler(session, 0)
    session.look()
    outcome = end_jobs(session, session.active(), "failure", "Its scheduler did not start.", after(15))
    old = before or Record(session=session.name, owner=session.owner)
    session.note(
        lambda stored: vars(stored).update(settings=old.settings, limits=old.limits, pools=old.pools)
    )
    close(session, outcome)
    return outcome.complaint()


def close_finished(sessions: Collection[Session]) -> None:
    """Of these observed sessions, closes each standalone one that nobody waited for. It may fail."""
    for session in sessions:
        is_open = session.record and not session.record.ended
        if is_open and session.standalone and not (session.live or session.error):
            with suppress(Busy), session.lock(0):
                session.reload()
                if session.standalone and not session.live:
                    close(session, Outcome())


def close(session: Session, outcome: Outcome) -> None:
    outcome.problems += private_files.delete(session)
    if session.record and not session.process:
        kept.tidy(session.name)
    if not outcome.problems and not session.live and not session.error:
        session.note(lambda stored: setattr(stored, "ended", stored.ended or time.time()))
        record.prune()


def what_stays(session: str) -> str:
    """Of a session with no scheduler. Empty if it keeps nothing."""
    if not (held := kept.summary(session)):
        return ""
    is_run = runs.read(session) is not None
    use = f"run --resume --session {session}" if is_run else f"scheduler-up --session {session}"
    return (
        f"Session {session} still has its {held}. `amldask {use}` takes them up, and `amldask down --session "
        f"{session}` discards them."
    )


def _stop_scheduler(session: Session, timeout: float) -> bool:
    if session.process:
        stopped = process.stop(session.process, timeout)
        session.reload()
        return stopped
    if session.hosts:  # On another machine.
        with suppress(SchedulerError):
            session.client.ask("terminate", SHORT)
        return wait_until(lambda: not session.client.listening(), timeout)
    return True


def _stop_run(session: Session) -> None:
    if session.record and (runner := process.of_run(session.record)) and runner.pid != os.getpid():
        with suppress(psutil.Error):
            runner.terminate()
