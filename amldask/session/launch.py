"""Starts a session's scheduler: its address, record, key and process."""

from __future__ import annotations

import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from amldask.concurrency import wait_until
from amldask.control import process, tls
from amldask.control.ports import host_and_port
from amldask.errors import AmlDaskError, SchedulerError
from amldask.model.pool import Pool
from amldask.model.session import SchedulerRecord
from amldask.model.spec import secret_name
from amldask.model.words import Say
from amldask.session import addresses, private_files
from amldask.session.session import Session
from amldask.settings import Settings, set_aside
from amldask.settings.dask_config import shared_dask_config
from amldask.settings.stored import Stored
from amldask.software.code import bundling
from amldask.software.sync import chain, sending
from amldask.store import files, record, usage
from amldask.store.record import KEPT_JOBS, Record

START_TIME = 180.0


def bind(session: Session, scheduler: SchedulerRecord, credential: str, **values: object) -> None:
    """Writes the record for this scheduler. Pools keep their settings, and have no target until asked."""
    fresh = Record(session=session.name, owner=session.owner, workspace=session.backend.workspace)

    def renew(stored: Record) -> None:
        if (stored.owner, stored.workspace) != (fresh.owner, fresh.workspace):
            usage.path(session.name).unlink(missing_ok=True)
            vars(stored).update(vars(fresh))
        if not stored.scheduler or stored.scheduler.id != scheduler.id or stored.ended:
            if not stored.settings:  # It was taken down.
                stored.created = time.time()
                usage.keep_last(session.name, KEPT_JOBS)
            stored.run = None
            record.put(stored, [], [job for job in stored.jobs.values() if not job.live])
            kept = [pool for pool in stored.pools.values() if pool.wanted.settings]
            stored.pools = {pool.key: Pool.remembered(pool.name, pool.wanted.settings) for pool in kept}
        vars(stored).update(values, scheduler=scheduler, ended=None, credential=credential)

    record.edit(session.name, renew, fresh.model_copy())
    session.reload()


def start(
    session: Session, settings: Settings, stored: tuple[Stored, Stored], say: Say, private: bool
) -> None:
    """Returns while it is starting, so that the first nodes can boot meanwhile."""
    settings, folders = stored[0].over(settings), list(session.record.code) if session.record else []
    host = addresses.choose_host(settings, session.backend)
    try:
        with files.locked("ports", START_TIME, "starting a scheduler"):
            command, variables = _prepare(session, settings, stored, host, say, private)
            session.starting = files.start_detached(
                command, _log(session), env=variables, cwd=files.runtime_folder()
            )
    except OSError as error:
        raise AmlDaskError(
            f"Cannot start the scheduler: {error}. Free some space, or set AMLDASK_HOME."
        ) from None
    if folders or settings.prologue:  # A prologue may fail, or change the versions that nodes must match.
        wait_for_scheduler(session)
    for folder in folders:
        try:
            sending.send(session.client, {"bundles": [bundling.pack_folder(Path(folder))]}, say)
        except AmlDaskError as error:
            say(f"Warning: the session's code is not sent again. {error}")


def become(
    session: Session,
    settings: Settings,
    stored: tuple[Stored, Stored],
    host: str | None,
    say: Say,
    announce: Callable[[Session], None],
) -> NoReturn:
    settings = stored[0].over(settings)
    host = host or addresses.choose_host(settings, session.backend)
    with files.locked("ports", START_TIME, "starting a scheduler"):
        command, variables = _prepare(session, settings, stored, host, say, private=False, foreground=True)
        announce(session)
        os.chdir(files.runtime_folder())
        os.execve(command[0], command, variables)


def wait_for_scheduler(session: Session) -> None:
    """If it is starting, waits until it answers, and tells it what has been bought meanwhile."""
    if (child := session.starting) is None:
        return

    def answers() -> bool:
        with suppress(SchedulerError):
            return session.client.listening() and bool(session.client.about())
        return False

    import_module("distributed")  # While the scheduler does the same.
    if not wait_until(lambda: child.poll() is not None or answers(), START_TIME) or child.poll() is not None:
        lines = b"".join(files.read_from(_log(session), -8000)).decode(errors="replace").strip().splitlines()
        prologue = session.record and session.record.settings and session.record.settings.values["prologue"]
        raise AmlDaskError(
            f"The scheduler did not start (exit status {child.returncode})."
            + " Check the prologue." * bool(prologue)
            + "\n  ".join([f" {_log(session)} ends:", *lines[-8:]])
        )
    session.starting = None
    session.reload()
    session.look()
    while session.early_wishes:
        session.wish(session.early_wishes.pop(0))


def _log(session: Session) -> Path:
    return files.session_folder(session.name) / process.LOG


def _prepare(
    session: Session,
    settings: Settings,
    stored: tuple[Stored, Stored],
    host: str,
    say: Say,
    private: bool,
    foreground: bool = False,
) -> tuple[list[str], dict[str, str]]:
    """Picks the ports, writes the record and makes the key. Returns the command and its variables."""
    local, alive = session.backend.workspace is None, process.running()
    others = [each.scheduler for each in record.read_all() if each.scheduler and each.scheduler.id in alive]
    taken = {
        port for each in others for port in (host_and_port(each.address)[1], each.dashboard_port) if port
    }
    port, dashboard_port = addresses.choose_ports(settings, host, local, taken)
    private_files.delete(session)  # Of the session's dead scheduler.
    chain.clear(session.name)
    scheduler_id, scheme = f"Scheduler-{uuid.uuid4()}", "tcp" if settings.tls == "off" else "tls"
    own = SchedulerRecord(
        address=f"{scheme}://{host}:{port}", id=scheduler_id, dashboard_port=dashboard_port, tls=settings.tls
    )
    session.launched = True
    # Before the key exists, so that `down` can always delete it.
    bind(session, own, settings.credential, settings=stored[0], limits=stored[1], private=private)
    if settings.tls == "off":
        say(
            f"With `tls: off`, anyone who can reach {host}:{port} can run code as you and as this machine's "
            "identity: other logins here, and other jobs in the workers' subnets. Every reader of the "
            "workspace can see the jobs' variables."
        )
    else:
        files.write_atomically(tls.key_path(session.name), key := tls.new_key(scheduler_id))
        if settings.tls == "vault":
            own.key_url = session.backend.put_secret(secret_name(scheduler_id), key)
            bind(session, own, settings.credential)
    if not local and port not in addresses.SCHEDULER_PORTS:
        say(f"Warning: the usual network rules do not open port {port}; `amldask doctor` checks yours.")
    if notice := set_aside.notice(settings.env, settings.prologue):
        say(notice)
    debug = logging.getLogger("amldask").isEnabledFor(logging.DEBUG)
    launch = process.Launch(session=session.name, foreground=foreground, debug=debug)
    variables = process.environment(launch, settings.env, settings.prologue, shared_dask_config())
    return process.command_line(session.name, scheduler_id), variables
