"""Gives a command its session: the one that is live, one with a new scheduler, or one on another's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from amldask.backends.azure.access import on_compute_instance
from amldask.backends.azure.vault import names_vault
from amldask.control.client import SchedulerClient
from amldask.control.ports import host_and_port, plain_address
from amldask.errors import AmlDaskError, SchedulerError
from amldask.model.protocol import Bundle, Change
from amldask.model.session import SchedulerRecord
from amldask.model.spec import new_session_name
from amldask.model.words import Say, count, setting
from amldask.session import LOCAL_NOTICE, launch, stop
from amldask.session.lookup import Lookup, only
from amldask.session.session import LOCK_TIMEOUT, Session
from amldask.settings import Settings, values
from amldask.settings.layers import flag
from amldask.settings.model import LIMIT_KEYS, SCHEDULER_KEYS
from amldask.settings.stored import Stored, remember
from amldask.software.sync import sending
from amldask.store import files, record
from amldask.store.kept import check_directory


@contextmanager
def opened(
    lookup: Lookup,
    say: Say,
    check: Callable[[Session], None] = lambda session: None,
    private: bool = False,
    as_one_job: bool = False,
) -> Iterator[Session]:
    """Yields the session, locked, once `check` has passed. A new scheduler may still be `starting`.

    If the block fails and leaves such a scheduler with no pool, the scheduler is stopped again.
    """
    settings, timeout = lookup.settings, min(LOCK_TIMEOUT, max(lookup.deadline - time.monotonic(), 5))
    with ExitStack() as held:
        with ExitStack() as choosing:
            if settings.session is None:  # Two first commands at once must not make two sessions.
                choosing.enter_context(files.locked("choosing", timeout, "starting a session"))
            session, joining = _choose(lookup)
            if session.record:
                choosing.close()
            held.enter_context(session.lock(timeout))
            session.reload()
            _name_backend(session, say)
            if not joining and not session.process:
                held.enter_context(_undone_on_error(session, say))
                stored = _resume(session, settings, say)
                check(session)
                stop.end_stale(lookup, session, say)
                launch.start(session, settings, stored, say, private)
            else:
                check(session)
                if joining:
                    _join(session, joining, settings, as_one_job)
                else:
                    _change_limits(session, settings, say)
        yield session
        launch.wait_for_scheduler(session)


def become_scheduler(
    lookup: Lookup, host: str | None, say: Say, announce: Callable[[Session], None], tidy: bool = True
) -> NoReturn:
    """Replaces this process with the scheduler, so that its signals and its exit are the scheduler's."""
    settings = lookup.settings
    session = lookup.named(settings.session or new_session_name())
    with session.lock(), _undone_on_error(session, say):
        session.reload()
        if session.process:
            raise AmlDaskError(f"Session {session.name} is live already. Choose another --session.")
        _name_backend(session, say)
        stored = _resume(session, settings, say)
        if tidy:
            stop.end_stale(lookup, session, say)
        launch.become(session, settings, stored, host, say, announce)


def send_code(session: Session, settings: Settings, bundles: list[Bundle], say: Say) -> None:
    if bundles:
        launch.wait_for_scheduler(session)
        sending.send(session.client, {"bundles": bundles}, say)
        number = sum(len(bundle["files"]) for bundle in bundles)
        say(f"Sent {count(number, 'file')} of your code to the scheduler and the workers.")
    if settings.code:
        remember_code(session, settings.code)


def remember_code(session: Session, folder: Path) -> None:
    """So that `sync` sends it again, and a scheduler that is started again gets it too."""
    if session.record and str(folder) not in session.record.code:
        session.look()
        session.change(Change(code=[*session.record.code, str(folder)]))


def tell_reuse(subject: str, fresh: Stored, stored: Stored, say: Say, ending: str = "") -> None:
    """Says which stored values stand where the file and the defaults would give others."""
    if keys := [key for key in stored.differences(fresh) if key in stored.sources]:
        values = ", ".join(setting(key, stored.values[key]) for key in keys)
        say(f"{subject} reuses its stored settings ({values}).{ending}")


def _name_backend(session: Session, say: Say) -> None:
    if session.backend.workspace is None:
        say(LOCAL_NOTICE)


def _choose(lookup: Lookup) -> tuple[Session, SchedulerClient | None]:
    """The session, and the scheduler to join if that is not the session's own."""
    settings, client = lookup.settings, None
    name = settings.session
    if settings.scheduler:
        hosts = [
            each
            for each in lookup.running()
            if each.client.shown_address == plain_address(settings.scheduler)
        ]
        running = [host.name for host in hosts]
        client = hosts[0].client if hosts else SchedulerClient(settings.scheduler)
        try:
            client.about(10)
        except SchedulerError as error:
            raise AmlDaskError(f"{error} Check --scheduler, or leave it out to start one.") from None
        live = [each for each in lookup.records() if not each.ended]
        joined = [each.session for each in live if each.scheduler and each.scheduler.id == client.id]
        name = name or next(iter(running + joined), None)
        client = None if name in running else client
    elif name is None and (found := only(lookup.running(private=False))):
        name = found.name
    session = lookup.named(name or new_session_name())
    stored = record.read(session.name)
    if stored and not stored.ended and not (session.record and lookup.configured_for(stored)):
        where = f"workspace {stored.workspace.name}" if stored.workspace else "the local backend"
        raise AmlDaskError(
            f"Session {stored.session} of {stored.owner} is on {where}. Choose another --session, or "
            "end it first."
        )
    if stored and stored.ended and not stored.settings and stored.workspace != lookup.workspace:
        session = Session(session.name, settings.owner, lookup.backend)
    elif client is None and stored and not stored.ended and stored.scheduler and not stored.scheduler.own:
        with suppress(SchedulerError):  # A session that joined a scheduler stays with it while it lives.
            client = session.client.ask("") and session.client
    return session, client


def _resume(session: Session, settings: Settings, say: Say) -> tuple[Stored, Stored]:
    """The scheduler's settings and the limits: those that the session had, if it was never taken down."""
    before = session.record
    kept, limits = (before.settings, before.limits) if before else (None, None)
    if kept:  # Only a choice of the user's outlasts the scheduler, never a default that is less safe.
        kept.values["tls"] = values.tls(kept.values["tls"]) if "tls" in kept.sources else settings.tls
    fresh = remember(settings, (*SCHEDULER_KEYS, *LIMIT_KEYS))
    kept, limits = remember(settings, SCHEDULER_KEYS, kept), remember(settings, LIMIT_KEYS, limits)
    check_directory(limits.values["keep_directory"], on_compute_instance())
    both = Stored(values=kept.values | limits.values, sources=kept.sources | limits.sources)
    tell_reuse(f"Session {session.name}", fresh, both, say)
    if "tls" not in kept.sources:
        with suppress(AmlDaskError):  # Then `pool-up` reads the tag, and refuses if it is there.
            if names_vault(session.backend.tags()):
                kept.values["tls"] = both.values["tls"] = "vault"
    session.start_settings = both
    return kept, limits


@contextmanager
def _undone_on_error(session: Session, say: Say) -> Iterator[None]:
    """A start that comes to nothing leaves no process, and stores none of the settings that it was given."""
    before = session.record
    try:
        yield
    except BaseException:
        bought = session.active()
        failed = session.starting and session.starting.poll() is not None
        if session.launched and (failed or not bought) and (complaint := stop.undo_start(session, before)):
            say(complaint)
        raise


def _join(session: Session, client: SchedulerClient, settings: Settings, as_one_job: bool) -> None:
    if session.process:
        raise AmlDaskError(
            f"Session {session.name} has a scheduler of its own. Leave out --scheduler or --session."
        )
    if client.has_key() and not client.key:
        raise AmlDaskError(
            f"The scheduler at {client.shown_address} takes only nodes that have its key, which no session "
            "of yours here has. Use the AMLDASK_HOME and the workspace that it was started with."
        )
    if not client.key and settings.tls == "vault" and not as_one_job:
        raise AmlDaskError(f"The scheduler at {client.address} has no key. Leave out --scheduler or --tls.")
    if (settings.budget and not as_one_job) or settings.max_nodes:
        raise AmlDaskError(
            "--budget and --max-nodes need the session's own scheduler. Leave out --scheduler."
        )
    plain = SchedulerRecord(
        address=client.address, id=client.id, tls="off" if settings.tls == "off" else "storage"
    )
    hosts = (stored.scheduler for stored in record.read_all() if client.key and stored.scheduler)
    host = next((own for own in hosts if own.own and own.id == client.id), plain)
    launch.bind(session, host.model_copy(update={"own": False, "dashboard_port": None}), settings.credential)


def _change_limits(session: Session, settings: Settings, say: Say) -> None:
    session.look()
    if session.scheduler_error or not (session.record and (own := session.record.scheduler)):
        raise AmlDaskError(f"Nothing was changed. {session.scheduler_error or 'The scheduler has ended.'}")
    host, port = host_and_port(own.address)
    fixed = {"host": host, "port": port, "dashboard_port": own.dashboard_port, "tls": own.tls}
    started = session.record.settings or Stored(created=session.record.created)
    asked = remember(settings, fixed, started.model_copy(update={"values": fixed}))
    for key, value in fixed.items():
        if asked.values[key] != value:
            raise AmlDaskError(
                f"Session {session.name} is live with {flag(key)} {value}, which cannot change. "
                "End it with `amldask down`, or start another with --session."
            )
    before = session.record.limits or Stored(sources=dict.fromkeys(LIMIT_KEYS, ""), created=started.created)
    before = before.model_copy(update={"values": session.snapshot.limits.model_dump(mode="json")})
    limits = remember(settings, LIMIT_KEYS, before)
    if "keep_directory" in limits.differences(before):
        check_directory(limits.values["keep_directory"], on_compute_instance())
    if limits != session.record.limits:
        session.change(Change(limits=limits))
    for key in limits.differences(before):
        source = "" if limits.sources[key] == flag(key) else f" (from {limits.sources[key]})"
        say(f"Session {session.name} now has {setting(key, limits.values[key])}{source}.")
    tell_reuse(f"Session {session.name}", remember(settings, LIMIT_KEYS), limits, say)
    session.look()
