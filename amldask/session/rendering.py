"""The job that `pool-up` would submit, worked out without Azure and without asking any scheduler."""

from __future__ import annotations

import hashlib
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

from amldask.backends.base import RENDERED_FILE
from amldask.checks import preflight
from amldask.control import process, tls
from amldask.control.client import SchedulerClient
from amldask.control.ports import plain_address
from amldask.errors import AmlDaskError
from amldask.jobs import private
from amldask.model.session import SchedulerRecord
from amldask.model.spec import JobSpec
from amldask.model.words import Say
from amldask.session import builder
from amldask.settings import Settings
from amldask.settings.model import POOL_KEYS
from amldask.settings.stored import remember
from amldask.software.copy import copying
from amldask.software.copy.archive import Contents
from amldask.software.image import image
from amldask.store import files, record

#: The session of a job that is rendered offline and given no name.
OFFLINE = "rendered"

if TYPE_CHECKING:
    from amldask.session.session import Session


def with_copy(job: JobSpec, output: str | None, say: Say) -> JobSpec:
    """Saves the archive that `environment: here` needs: beside the job's file, or in the state folder."""
    if job.settings.environment != image.HERE:
        return job
    folder = files.home() / "environments" if output in (None, "-") else Path(str(output)).parent
    archive = copying.saved(Contents(), folder, say)
    say(f"The job's input is {archive['path']}, which `az ml job create` uploads.")
    if output not in (None, "-"):
        archive["path"] = f"./{Path(archive['path']).name}"
    return job.with_uploads(archive=archive)


def job_for(settings: Settings) -> JobSpec:
    preflight.check_not_serverless(settings)
    preflight.check_lifetime(settings)
    if settings.scheduler:
        return _for_address(settings, settings.scheduler)
    from amldask.session.lookup import Lookup, only

    running = Lookup(settings).running(private=settings.session is not None)
    if not (session := only([each for each in running if settings.session in (None, each.name)])):
        raise AmlDaskError(
            "No such session is live, so there is no scheduler to render the job for. Start one with "
            "`amldask scheduler-up`, or give its address: --scheduler tcp://10.0.1.4:8786."
        )
    return for_session(settings, session)


def _for_address(settings: Settings, address: str) -> JobSpec:
    """With the key of the session that has this address on this machine, if one has."""
    session = settings.session or OFFLINE
    running = process.running()
    for stored in record.read_all() if running else ():
        own = stored.scheduler
        is_live = own and own.own and own.id in running
        if own and is_live and own.tls != "off" and plain_address(own.address) == plain_address(address):
            return _built(settings, session, own.model_copy(update={"own": stored.session == session}))
    job = _built(settings, session, SchedulerRecord(address=address, tls=settings.tls))
    if settings.tls == "vault" or address.startswith("tls"):
        raise AmlDaskError(
            f"A job with TLS needs its session's key, and no session of yours is at {address} on this "
            "machine. Render it where the session is live, or give `--tls storage` for a scheduler that has "
            "no key."
        )
    return job


def with_private_file(job: JobSpec, say: Say) -> JobSpec:
    """Saves it where only this user can read it. That of a live session is deleted when the session ends."""
    if job.tls == "off":
        return job
    host = process.running().get(job.scheduler_id or "") if job.scheduler.startswith("tls") else None
    key = SchedulerClient(job.scheduler, key=tls.key_path(host.session)).read_key() if host else None
    if not job.scheduler_id:
        say(
            f"No session of yours with a key is at {job.scheduler} here, so the job has none. It can join a "
            "plain `dask scheduler`, or a session with `tls: off`."
        )
    content = private.content(job, key)
    parent = files.private_folder(host.session) / "rendered" if host else files.rendered_folder()
    return save_private_file(job, content, parent / hashlib.sha256(content).hexdigest()[:16], say)


def save_private_file(job: JobSpec, content: bytes, folder: Path, say: Say) -> JobSpec:
    path = folder / RENDERED_FILE
    try:
        files.write_atomically(path, content)
    except OSError as error:
        raise AmlDaskError(
            f"Cannot write {path}: {error.strerror}. Free some space, or set AMLDASK_HOME."
        ) from None
    if job.component:
        line = f"private_file: {{type: uri_file, mode: download, path: {json.dumps(str(path))}}}"
        say(f"Put this line among the inputs of the component's step:\n{line}")
    else:
        say(f"The job's private file is {path}, which `az ml job create` uploads.")
    return job.with_uploads(private_file=str(path))


def for_session(settings: Settings, session: Session) -> JobSpec:
    """With the pool's stored settings, as far as the caller has not changed them."""
    settings = remember(settings, POOL_KEYS, session.pool(settings.pool).wanted.settings).over(settings)
    settings = settings.model_copy(update={"owner": session.owner})
    unrecorded = SchedulerRecord(address=session.client.address, id=session.client.id, tls=settings.tls)
    scheduler = (session.record and session.record.scheduler) or unrecorded
    places = ((pool.wanted.spec or {}).get("shared") for pool in session.pools.values())
    folders = builder.Places(shared=next(filter(None, places), None))
    lifetime = builder.lifetime(settings)
    return _built(settings, session.name, scheduler, folders, lifetime and time.time() + lifetime)


def _built(
    settings: Settings,
    session: str,
    scheduler: SchedulerRecord,
    folders: builder.Places | None = None,
    deadline: float | None = None,
) -> JobSpec:
    preflight.check_size(settings)
    machines = builder.Machines(gpu=builder.guess_gpu(settings))
    return builder.build(settings, session, scheduler, machines, folders=folders, deadline=deadline)
