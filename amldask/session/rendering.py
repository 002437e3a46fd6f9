"""The job that `pool-up` would submit, worked out without Azure and without asking any scheduler."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from amldask.checks import preflight
from amldask.environment import software
from amldask.environment.archive import Contents
from amldask.errors import AmlDaskError
from amldask.jobs import describe
from amldask.jobs.spec import JobSpec
from amldask.session import Say, copying
from amldask.settings import Settings
from amldask.settings.model import POOL_KEYS
from amldask.settings.stored import remember
from amldask.store import files

#: The session of a job that is rendered offline and given no name.
OFFLINE = "rendered"

if TYPE_CHECKING:
    from amldask.session.session import Session


def with_copy(job: JobSpec, output: str | None, say: Say) -> JobSpec:
    """Saves the archive that `environment: here` needs: beside the job's file, or in the state folder."""
    if job.settings.environment != software.HERE:
        return job
    folder = files.home() / "environments" if output in (None, "-") else Path(str(output)).parent
    archive = copying.saved(Contents(), folder, say)
    say(f"The job's input is {archive['path']}, which `az ml job create` uploads.")
    if output not in (None, "-"):
        archive["path"] = f"./{Path(archive['path']).name}"
    return replace(job, archive=archive)


def job_for(settings: Settings) -> JobSpec:
    preflight.check_not_serverless(settings)
    preflight.check_lifetime(settings)
    if settings.scheduler:
        if settings.tls == "vault" or settings.scheduler.startswith("tls"):
            raise AmlDaskError(
                "A job with TLS needs its session's key. Leave out --scheduler, to use the live session."
            )
        return _described(settings, settings.session or OFFLINE, settings.scheduler)
    from amldask.session.lookup import Lookup, only

    running = Lookup(settings).running(private=settings.session is not None)
    if not (session := only([each for each in running if settings.session in (None, each.name)])):
        raise AmlDaskError(
            "No such session is live, so there is no scheduler to render the job for. Start one with "
            "`amldask scheduler-up`, or give its address: --scheduler tcp://10.0.1.4:8786."
        )
    return for_session(settings, session)


def for_session(settings: Settings, session: Session) -> JobSpec:
    """With the pool's stored settings, as far as the caller has not changed them."""
    pool, own = session.pools.get(settings.pool.lower()), session.record and session.record.scheduler
    settings = remember(settings, POOL_KEYS, pool.settings if pool else None).over(settings)
    job = _described(
        settings.model_copy(update={"owner": session.owner}), session.name, session.client.address
    )
    job = replace(job, scheduler_id=session.client.id, key_url=own.key_url if own else None)
    job = replace(
        job, shared=next(filter(None, ((p.spec or {}).get("shared") for p in session.pools.values())), None)
    )
    return replace(job, deadline=job.lifetime and time.time() + job.lifetime)


def _described(settings: Settings, session: str, scheduler: str) -> JobSpec:
    preflight.check_size(settings)
    job = describe.describe(settings, session, scheduler, gpu=describe.guess_gpu(settings))
    return replace(job, nodes=1 if settings.max_nodes or settings.at_least else job.nodes)
