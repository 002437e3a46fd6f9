"""Finds sessions: in this machine's records and processes, and in the labels of the workspace's jobs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from importlib import import_module

import psutil

from amldask.backends import open_backend
from amldask.backends.base import Backend
from amldask.concurrency import in_parallel, wait_until
from amldask.control import process, tls
from amldask.errors import AmlDaskError
from amldask.model.job import ABSENT, Job
from amldask.model.words import Say
from amldask.session.session import Session
from amldask.settings import Settings, Workspace, resolve_workspace
from amldask.settings.workspace import PARTS, workspace_parts
from amldask.store import record
from amldask.store.record import Record


class Lookup:
    """A session is known by its owner and its name. Its record remembers its workspace."""

    def __init__(self, settings: Settings, creating: bool = True) -> None:
        self.settings = settings
        try:
            self.workspace = resolve_workspace(settings)
        except AmlDaskError:
            # A ComputeInstance names no subscription, which may have come from a flag of an earlier command.
            parts = {key: value.lower() for key, value in workspace_parts(settings)[0].items()}
            kept = [stored.workspace for stored in self.records() if not stored.ended or stored.settings]
            agreeing = {each for each in kept if each and parts.items() <= _parts(each).items()}
            if len(agreeing) != 1 and (creating or not kept):
                raise
            self.workspace = agreeing.pop() if len(agreeing) == 1 else None
        #: Why the workspace's jobs could not be listed, if a search has needed that.
        self.error: AmlDaskError | None = None
        #: The `time.monotonic()` by which the command is to be over.
        self.deadline = math.inf
        self._backends: dict[Workspace | None, Backend] = {}

    def limit(self, deadline: float) -> None:
        self.deadline = deadline
        for backend in self._backends.values():
            backend.limit(deadline)

    @property
    def backend(self) -> Backend:
        return self._backend(self.workspace, self.settings.credential)

    def _backend(self, workspace: Workspace | None, credential: str) -> Backend:
        if workspace not in self._backends:
            self._backends[workspace] = open_backend(workspace, credential)
            self._backends[workspace].limit(self.deadline)
        return self._backends[workspace]

    def of_record(self, stored: Record) -> Session:
        credential = self.settings.credential if self.settings.given("credential") else stored.credential
        return Session(stored.session, stored.owner, self._backend(stored.workspace, credential), stored)

    def configured_for(self, stored: Record) -> bool:
        """Whether the settings name its workspace, or say nothing of one."""
        return stored.workspace == self.workspace or (
            self.workspace is None and self.settings.backend is None
        )

    def records(self) -> list[Record]:
        """The caller's records, oldest first."""
        settings = self.settings
        return [
            stored
            for stored in restored_records()
            if (not settings.given("owner") or stored.owner == settings.owner)
            and settings.backend in (None, "azure" if stored.workspace else "local")
        ]

    def named(self, name: str) -> Session:
        """A session of which nothing is known is simply one with no scheduler and no job."""
        stored = next((each for each in self.records() if each.session == name), None)
        if stored and (not stored.ended or self.configured_for(stored)):
            return self.of_record(stored)
        return Session(name, self.settings.owner, self.backend)

    def running(self, private: bool = True) -> list[Session]:
        """Those whose scheduler runs here, for the configured workspace. It asks Azure nothing."""
        alive = process.running()
        return [
            self.of_record(each)
            for each in (self.records() if alive else ())
            if each.scheduler
            and each.scheduler.own
            and each.scheduler.id in alive
            and self.configured_for(each)
            if private or not each.private
        ]

    def joined(self) -> list[Session]:
        """Those that have jobs on a scheduler which was not started here, as far as their records know."""
        alive, records = process.running(), [each for each in self.records() if not each.ended and each.jobs]
        guests = [
            each
            for each in records
            if each.scheduler and not (each.scheduler.own or each.scheduler.id in alive)
        ]
        return [self.of_record(each) for each in guests if self.configured_for(each)]

    def mine(
        self, timeout: float, but: Collection[tuple[str, str]] = ()
    ) -> tuple[list[Session], list[Session]]:
        """The caller's live sessions, and the others that were never taken down. All are observed."""
        sessions = [self.of_record(stored) for stored in self.records() if not stored.ended]
        try:
            listed = self.backend.find(dask_owner=self.settings.owner)
            sessions = self._joined(sessions, listed, self.settings.owner)
        except AmlDaskError as error:
            self.error = error
            for session in sessions:
                session.listed = error if session.backend is self.backend else None
        sessions = [each for each in sessions if (each.name, each.owner) not in but]
        live = _live(sessions, timeout)
        return live, [session for session in sessions if session not in live]

    def everyones(self, timeout: float) -> list[Session]:
        """Every live session of the workspace. This reads all the jobs that amldask ever made there."""
        records = [each for each in restored_records() if not each.ended and each.workspace == self.workspace]
        listed = self.backend.find(dask_role="worker")
        return _live(self._joined(list(map(self.of_record, records)), listed, None), timeout)

    def _joined(self, sessions: list[Session], listed: Iterable[Job], owner: str | None) -> list[Session]:
        groups: dict[tuple[str, str], list[Job]] = {}
        for job in listed:
            groups.setdefault((job.owner, job.session), []).append(job)
        for session in sessions:
            if session.backend is self.backend and owner in (None, session.owner):
                session.listed = groups.pop((session.owner, session.name), [])
        for (whose, name), group in groups.items():
            if whose and name and any(job.live for job in group):
                sessions.append(Session(name, whose, self.backend))
                sessions[-1].listed = group
        return sessions

    def explain_unknown(self, session: Session, say: Say, by_tag: bool) -> None:
        """For a named session with no job of the caller's: saying "nothing to end" would mislead."""
        backend, name = session.backend, session.name
        live = [
            job
            for job in (backend.find_tagged(name) if by_tag else backend.find(dask_session=name))
            if job.live
        ]
        if not session.record and (owners := sorted({job.owner for job in live} - {session.owner, ""})):
            raise AmlDaskError(
                f"You are {session.owner}, and session {name} belongs to {', '.join(owners)}. "
                f"If that is you too, add --owner {owners[0]} or set `owner`."
            )
        if unowned := [job.name for job in live if not job.owner]:
            raise AmlDaskError(
                f"Still running with the tag of session {name}, but with no owner label, as amlhpc makes "
                f"them: {', '.join(unowned)}. `dask-down --session {name}` ends them, whoever's they are."
            )
        if not session.record and (others := [each.session for each in self.records() if not each.ended]):
            say(f"Warning: you have no session {name}, but these are live: {', '.join(others)}.")


def _parts(workspace: Workspace) -> dict[str, str]:
    return dict(zip(PARTS, (value.lower() for value in astuple(workspace)), strict=True))


def restored_records() -> list[Record]:
    """Every record. A running scheduler whose record or key is gone or damaged first writes them again."""

    def whole(session: str, scheduler_id: str) -> bool:
        own = stored.scheduler if (stored := record.read(session)) and not stored.ended else None
        return bool(
            own and own.id == scheduler_id and (own.tls == "off" or tls.is_whole(tls.key_path(session)))
        )

    for scheduler_id, (session, running) in process.running().items():
        if not whole(session, scheduler_id):
            with suppress(psutil.Error):
                running.send_signal(process.RESTORE)
                wait_until(partial(whole, session, scheduler_id), 3)
    return record.read_all()


def _live(sessions: Sequence[Session], timeout: float) -> list[Session]:
    """Observes them. One that has only joined another's scheduler, as `dask-up` does, is part of that one."""
    if not all(session.standalone for session in sessions):
        import_module("distributed")  # Threads that import a package at once may deadlock.
    in_parallel(lambda session: session.observe(timeout), sessions)
    hosts = [each for each in sessions if each.hosts or each.started_here]

    def is_live(session: Session) -> bool:
        names = {job.name for job in session.live if job.status != ABSENT}
        if session not in hosts and names and any(names <= host.jobs.keys() for host in hosts):
            return False
        return bool(session.process or (session.hosts and session.started_here) or names or session.error)

    return list(filter(is_live, sessions))


def only(sessions: Sequence[Session], hint: str = "") -> Session | None:
    if len(sessions) > 1:
        names = ", ".join(session.name for session in sessions)
        raise AmlDaskError(f"You have several live sessions: {names}. Choose one with --session{hint}.")
    return sessions[0] if sessions else None
