"""A session's record: what is wanted, and the jobs that may still bill.

Records outlive releases. A key may be added with a default; any other change needs a new `FORMAT` and a
step in `migrations`.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from pydantic import Field

from amldask.errors import AmlDaskError
from amldask.model.job import Job, merged
from amldask.model.pool import Pool
from amldask.model.session import SchedulerRecord
from amldask.settings import Workspace
from amldask.settings.stored import Document, Stored
from amldask.store import files, kept, migrations, runs, usage

FORMAT = 3
#: Ended jobs that a session shows, and ended sessions on this machine that are kept.
KEPT_JOBS, KEPT_SESSIONS = 200, 20


class RunRecord(Document):
    script: str
    #: The process that carries the run out, and when it started.
    pid: int | None = None
    started: float | None = None
    exit_code: int | None = None
    #: Whether the session was started for it.
    owns_session: bool = False


class Record(Document):
    format: int = FORMAT
    session: str
    owner: str
    #: None for the local backend.
    workspace: Workspace | None = None
    credential: str = "auto"
    #: Spend counts from here. A restart after a crash keeps it.
    created: float = Field(default_factory=time.time)
    ended: float | None = None
    #: Whether a `run` or an unnamed AMLCluster will end it, so that it is never picked for new pools.
    private: bool = False
    scheduler: SchedulerRecord | None = None
    #: What the scheduler is started with, and its limits. `down` clears both.
    settings: Stored | None = None
    limits: Stored | None = None
    #: Folders that --code sent to the scheduler.
    code: list[str] = []
    #: By `Pool.key`.
    pools: dict[str, Pool] = {}
    jobs: dict[str, Job] = {}
    run: RunRecord | None = None


class NewerFormat(AmlDaskError):
    """The record belongs to a later release."""


def read(session: str) -> Record | None:
    """None if the record is missing, damaged or of a later release."""
    with suppress(OSError, ValueError, NewerFormat):
        return _parse(session)
    return None


def read_all() -> list[Record]:
    """Oldest first."""
    found = (read(path.parent.name) for path in (files.home() / "sessions").glob("*/record.json"))
    return sorted(filter(None, found), key=lambda record: record.created)


def all_jobs(record: Record) -> dict[str, Job]:
    """Those of the record and of the usage log."""
    jobs = usage.read(record.session)
    return jobs | {
        name: merged(job, jobs[name]) if name in jobs else job for name, job in record.jobs.items()
    }


def edit(session: str, change: Callable[[Record], object], blank: Record | None = None) -> Record | None:
    """Changes the record, starting from `blank` if there is none. With neither, it does nothing."""
    path = files.session_folder(session) / "record.json"
    try:
        with files.locked(f"record-{session}", 5, f"writing {path}"):  # It is only ever held for a moment.
            try:
                record: Record | None = _parse(session)
            except FileNotFoundError:
                record = blank
            except ValueError:
                if record := blank:
                    path.replace(path.with_suffix(".damaged"))
            if record is not None:
                change(record)
                files.write_atomically(path, json.dumps(record.model_dump(mode="json"), indent=1))
            return record
    except OSError as error:
        raise AmlDaskError(
            f"Cannot write {path}: {error.strerror}. Free some space, or point AMLDASK_HOME elsewhere."
        ) from None


def put(record: Record, pools: Iterable[Pool], jobs: Collection[Job]) -> None:
    """An edit: these pools, and these jobs. A job is logged once it bills or ends, and leaves when final."""
    record.pools |= {pool.key: pool for pool in pools}
    usage.append(record.session, [job for job in jobs if job.started or job.ended or job.node_hours])
    for job in jobs:
        record.jobs[job.name] = merged(record.jobs.get(job.name), job).model_copy(update={"started": None})
        if not job.live:
            del record.jobs[job.name]


def prune() -> None:
    """Sessions that can be resumed are counted apart, and those that keep results are not counted at all."""
    ended = sorted((record for record in read_all() if record.ended), key=lambda record: record.ended or 0)
    for record in ended:
        if runs.folder(record.session).exists() and runs.read(record.session) is None:
            kept.tidy(record.session)
    ended = [record for record in ended if not kept.holds_anything(record.session)]
    for resumable in (True, False):
        for record in [each for each in ended if bool(each.settings) == resumable][:-KEPT_SESSIONS]:
            shutil.rmtree(files.session_folder(record.session), ignore_errors=True)


def _parse(session: str) -> Record:
    path = files.session_folder(session) / "record.json"
    document = json.loads(path.read_bytes())
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormat(f"{path} is from a later amldask. Upgrade, or choose another --session.")
    record = Record.model_validate(migrations.upgraded(document))
    if record.session != session:
        raise ValueError("another session's record")
    return record
