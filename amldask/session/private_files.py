"""Deletes the keys and the private files of a session that is over."""

from __future__ import annotations

from contextlib import suppress

from amldask.control import tls
from amldask.errors import AmlDaskError
from amldask.jobs import private
from amldask.model.job import ABSENT
from amldask.model.spec import secret_name
from amldask.session.session import Session
from amldask.store import files


def delete(session: Session) -> list[str]:
    """Returns what could not be deleted."""
    if session.record and session.record.ended:
        return []
    problems = _delete_from_vault(session) + _delete_from_storage(session)
    if session.record:
        for path in (tls.key_path(session.name), *files.private_folder(session.name).glob("rendered/*/*")):
            with suppress(OSError):
                path.unlink()
    return problems


def _delete_from_vault(session: Session) -> list[str]:
    jobs = [job for job in session.jobs.values() if job.live or job.script or not session.record]
    schedulers = {job.scheduler_id for job in jobs if job.has_vault_key and job.session == session.name}
    own = session.record and session.record.scheduler
    if own and own.own and own.tls == "vault":
        schedulers.add(own.id)
    problems = []
    for scheduler_id in filter(None, schedulers):
        try:
            session.backend.delete_secret(secret_name(scheduler_id))
        except AmlDaskError as error:
            problems.append(str(error))
    return problems


def _delete_from_storage(session: Session) -> list[str]:
    """Also those that other sessions have for its scheduler, which are of no use without it."""
    jobs = [job for job in session.jobs.values() if job.private]
    prefixes = {
        private.folder(session.owner, job.session) + f"{job.scheduler_id}-" * (job.session != session.name)
        for job in jobs
    }
    # A standalone job's rendered file may be submitted again, as by a schedule.
    rendered = {job.private_file for job in jobs if not job.script}
    try:
        if jobs:
            session.backend.delete_private_files(prefixes, rendered)
    except AmlDaskError as error:
        # Storage that refused the upload refuses this too, and holds nothing.
        return [str(error)] if any(job.status != ABSENT for job in jobs) else []
    return []
