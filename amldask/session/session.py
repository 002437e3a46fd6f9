"""One session as a command sees it: its record, its scheduler's snapshot and its jobs in Azure."""

from __future__ import annotations

import logging
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from importlib import import_module
from typing import Literal

import psutil

from amldask.backends.azure.access import on_compute_instance
from amldask.backends.base import Backend
from amldask.concurrency import in_thread
from amldask.control import process, tls
from amldask.control.client import TIMEOUT, SchedulerClient
from amldask.control.ports import is_this_machine
from amldask.errors import AmlDaskError, SchedulerError
from amldask.jobs import actions, causes, poller
from amldask.model.account import closing_line
from amldask.model.job import ABSENT, FINAL_STATUSES, UNKNOWN, Job, Reason, State, merged
from amldask.model.pool import Pool
from amldask.model.protocol import About, Change, Reply, Snapshot
from amldask.model.session import Limits
from amldask.model.spec import JobSpec
from amldask.model.wishes import SetPool, Wish
from amldask.settings.stored import Stored
from amldask.store import files
from amldask.store import record as records
from amldask.store.record import Record

log = logging.getLogger(__name__)
#: Seconds for which a command waits for another on the same session.
LOCK_TIMEOUT = 300.0
#: Seconds for a scheduler to answer before a command goes on without its help.
SHORT = 5.0


class Session:
    def __init__(self, name: str, owner: str, backend: Backend, record: Record | None = None) -> None:
        self.name, self.owner, self.backend = name, owner, backend
        self.record: Record | None = None
        #: Final ones too.
        self.jobs: dict[str, Job] = {}
        self.pools: dict[str, Pool] = {}
        #: What a wider listing has just found of its jobs, or why that failed. `observe` uses it up.
        self.listed: list[Job] | AmlDaskError | None = None
        #: Why the backend could not be asked, at the last try.
        self.error: AmlDaskError | None = None
        self.scheduler: Literal["up", "gone", "unknown"] = "gone"
        self.scheduler_error: SchedulerError | None = None
        self.snapshot = Snapshot()
        #: None for a plain scheduler, and until one has answered.
        self.about: About | None = None
        #: A scheduler that this command has started and not yet waited for.
        self.starting: subprocess.Popen[bytes] | None = None
        #: What it has granted itself meanwhile, and has yet to tell that scheduler.
        self.early_wishes: list[SetPool] = []
        #: What this command is to start a scheduler with, its limits included, and whether it has.
        self.start_settings: Stored | None = None
        self.launched = False
        self.known_client: SchedulerClient | None = None
        if record:
            self._load(record)

    @property
    def client(self) -> SchedulerClient:
        if self.known_client is None:
            raise SchedulerError(f"Session {self.name} has no scheduler.", gone=True)
        return self.known_client

    @cached_property
    def process(self) -> psutil.Process | None:
        """Its scheduler, if that runs on this machine."""
        found = self.known_client and process.running().get(self.client.id or "")
        return found.process if found and found.session == self.name else None

    @property
    def started_here(self) -> bool:
        return bool(self.record and self.record.scheduler and self.record.scheduler.own)

    @property
    def hosts(self) -> bool:
        """Whether the scheduler that answered is the session's own, and not one that it has joined."""
        return bool(self.about and (self.about.session, self.about.owner) == (self.name, self.owner))

    @property
    def live(self) -> list[Job]:
        return sorted((job for job in self.jobs.values() if job.live), key=lambda job: job.submitted)

    def pool(self, name: str) -> Pool:
        return self.pools.get(name.lower()) or Pool(name=name)

    def active(self, pool: str | None = None) -> list[Job]:
        """The jobs that count toward its targets."""
        own = [job for job in self.live if job.active and job.session == self.name and self.serves(job)]
        return [job for job in own if pool is None or job.is_in(pool)]

    @property
    def script(self) -> str | None:
        """What it runs, if it is a standalone job that is live."""
        return next((job.script for job in self.live if job.script), None)

    @property
    def standalone(self) -> bool:
        """Whether all that is known of it are standalone jobs, so that there is no scheduler to ask."""
        jobs = [*self.jobs.values(), *(self.listed if isinstance(self.listed, list) else ())]
        return bool(jobs) and not self.known_client and all(job.script for job in jobs)

    @property
    def limits(self) -> Limits:
        if self.about:
            return self.snapshot.limits
        stored = self.start_settings or (self.record.limits if self.record else None)
        return Limits.of(stored)

    @property
    def spending(self) -> list[Job]:
        """The jobs that its budget counts."""
        since = self.record.created if self.record else 0
        own = (job for job in self.jobs.values() if job.live or job.submitted >= since)
        return list(self.snapshot.jobs.values() if self.hosts else own)

    def closing_line(self, chosen: Callable[[Job], bool] | None = None) -> str | None:
        """What its jobs, or the chosen ones, took and cost. None if there are none."""
        jobs = [self.jobs.get(job.name, job) for job in self.spending if not chosen or chosen(job)]
        pools = ", ".join(dict.fromkeys(job.pool for job in jobs))
        subject = f"Pool {pools} of session {self.name}" if chosen else f"Session {self.name}"
        return closing_line(subject, jobs, time.time(), not self.backend.workspace) if jobs else None

    def serves(self, job: Job) -> bool:
        """Whether the job was made for the session's present scheduler, and not an earlier one."""
        client = self.known_client
        return bool(
            client and job.scheduler in (None, client.address) and job.scheduler_id in (None, client.id)
        )

    def lock(self, timeout: float = LOCK_TIMEOUT) -> AbstractContextManager[None]:
        """Keeps two commands from changing one session at once."""
        return files.locked(f"session-{self.name}", timeout, f"changing session {self.name}")

    def reload(self) -> None:
        """Another command may have changed the session while this one waited for the lock."""
        stored = records.read(self.name)
        if stored and (stored.owner, stored.workspace) == (self.owner, self.backend.workspace):
            self._load(stored)
        self.__dict__.pop("process", None)

    def _load(self, record: Record) -> None:
        if (own := record.scheduler) and (not self.record or own != self.record.scheduler):
            key = tls.key_path(self.name) if own.own else tls.find_key(self.name, own.id)
            self.known_client = SchedulerClient(own.address, own.id, key)
        self.record, self.pools = record, record.pools
        for name, job in records.all_jobs(record).items():
            if job.owner in ("", self.owner):  # A colleague may have joined the scheduler.
                self.jobs[name] = merged(job, self.jobs.get(name, job))

    def look(self, timeout: float = TIMEOUT) -> None:
        """Takes the scheduler's snapshot."""
        self.snapshot, self.about, self.scheduler, self.scheduler_error = Snapshot(), None, "gone", None
        if self.known_client is None or self.starting:
            return
        here = is_this_machine(self.client.address)
        if self.started_here and here and not self.process:
            return
        try:
            self.snapshot, self.about = self.client.snapshot(timeout), self.client.about()
        except SchedulerError as error:
            # Private addresses repeat elsewhere, so a refusal counts only where the machine meant gave it.
            certain = error.gone and not self.process and (here or on_compute_instance())
            self.scheduler, self.scheduler_error = "gone" if certain else "unknown", error
            return
        self.scheduler = "up"
        for name, job in self.snapshot.jobs.items():
            if job.session and job.owner in ("", self.owner) and (self.hosts or job.session == self.name):
                self.jobs[name] = merged(self.jobs.get(name), job)
        if self.hosts:
            self.pools = self.pools | self.snapshot.pools

    def observe(self, timeout: float = TIMEOUT) -> None:
        """Asks the scheduler and the backend side by side."""
        if self.known_client:
            import_module("distributed")  # Threads that import a package at once may deadlock.
        listing = in_thread(self._list)
        self.look(timeout)
        listed = listing.result()
        for seen in listed:
            self.jobs.setdefault(seen.name, seen).learn(seen)
        if self.known_client is None and self.live:  # With no record, the jobs' labels name the scheduler.
            bound = [job for job in self.live if job.scheduler]
            self.known_client = client_of(bound[-1]) if bound else None
            self.__dict__.pop("process", None)
            self.look(timeout)
            if not bound:
                self.scheduler = "unknown"
                inside = f"The scheduler is inside the job; `amldask logs --session {self.name}` has its log."
                self.scheduler_error = SchedulerError(
                    inside if self.script else "Its jobs name no scheduler."
                )
        log.debug(
            "Session %s: the scheduler is %s, and %d jobs are listed.", self.name, self.scheduler, len(listed)
        )
        names = {job.name for job in listed}
        missing = [job for job in self.live if job.name not in names]  # A listing may lack the newest.
        unread = [] if self.error and len(missing) > poller.FEW else missing
        errors = poller.read(self.backend, unread, may_list=False)
        own = [job for job in self.live if job.owner in ("", self.owner)]
        self.learn(poller.Reading(errors, causes.explain(self.backend, own)))

    def _list(self) -> list[Job]:
        listed, self.listed = self.listed, None
        try:
            if listed is None:
                listed = self.backend.find(dask_session=self.name, dask_owner=self.owner)
        except AmlDaskError as error:
            listed = error
        self.error = listed if isinstance(listed, AmlDaskError) else None
        return [] if isinstance(listed, AmlDaskError) else listed

    def learn(self, reading: poller.Reading) -> None:
        """Records every end that the backend has shown."""
        errors, explained = reading
        for job in self.live:
            if self.error and job.status == ABSENT:  # A wrong workspace has no job either.
                job.status = UNKNOWN
            elif job.owner not in ("", self.owner):
                del self.jobs[job.name]
            elif job.active and job.status == "Running" and not self.about and job.node_hours is None:
                job.started = job.submitted  # No scheduler of ours saw it boot, so time in the queue counts.
        self.error = self.error or next(iter(errors.values()), None)
        for job in [job for job in self.live if job.active and job.name in explained]:
            job.end(*explained[job.name], time.time())
        self._note_ends([job for job in self.live if job.name in explained or job.status in FINAL_STATUSES])

    def submit(self, spec: JobSpec, jobs: Sequence[Job], key: str | None) -> None:
        """Raises the first error. Jobs that Azure refused are closed, since there is nothing to cancel."""
        for error in actions.submit(self.backend, spec, jobs, key).values():
            self.end([job for job in jobs if job.status == ABSENT], "failure", str(error), final=True)
            raise error

    def end(self, jobs: Collection[Job], reason: Reason, detail: str, final: bool = False) -> None:
        """Tells their nodes to exit and records why. It cancels nothing. `final` says that none bills."""
        for job in jobs:
            if job.active:
                job.end(reason, detail, time.time())
            if final:
                job.move(State.FINAL)
        self._note_ends(jobs)

    def _note_ends(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            if not job.active and job.status in FINAL_STATUSES:
                job.move(State.FINAL)
        if jobs:
            self.try_change(Change(jobs=list(jobs)))

    def change(self, change: Change, timeout: float = TIMEOUT) -> None:
        """Changes the record: through the scheduler where that writes it, and otherwise here too."""
        change.session, change.owner = self.name, self.owner
        log.debug("Session %s: %s", self.name, _summary(change))
        reply = self.client.change(change, timeout) if self.scheduler == "up" else Reply()
        if reply.refusal:
            raise AmlDaskError(reply.refusal)
        self.jobs |= {job.name: job for job in change.jobs}
        if self.record and not self.hosts:
            records.edit(self.name, lambda stored: _store(stored, change), self.record)

    def wish(self, wish: Wish, timeout: float = TIMEOUT) -> Reply:
        """Only where it `hosts`. It raises a refusal, and otherwise takes a new look."""
        log.debug("Session %s: wishing to %s.", self.name, wish.kind)
        reply = self.client.wish(wish, timeout)
        if reply.refusal:
            raise AmlDaskError(reply.refusal)
        self.look()
        self.jobs = {job.name: job for job in reply.submit} | self.jobs
        return reply

    def try_change(self, change: Change) -> bool:
        """Neither a silent scheduler nor a full disk may keep a job from ending."""
        try:
            self.change(change, SHORT)
            return True
        except SchedulerError as error:
            self.scheduler, self.scheduler_error, self.about = "unknown", error, None
            self.note(lambda stored: _store(stored, change))
        except AmlDaskError as error:
            log.debug("%s", error)
        return False

    def note(self, change: Callable[[Record], object]) -> None:
        """An edit of the record that may fail."""
        if self.record:  # A record of that name may otherwise be another owner's.
            with suppress(AmlDaskError):
                records.edit(self.name, change)


def client_of(job: Job) -> SchedulerClient:
    return SchedulerClient(job.scheduler or "", job.scheduler_id, tls.find_key(job.session, job.scheduler_id))


def _store(record: Record, change: Change) -> None:
    record.limits = change.limits or record.limits
    record.code = record.code if change.code is None else change.code
    record.pools = {} if change.stop else record.pools
    records.put(record, [], change.jobs)


def _summary(change: Change) -> str:
    parts = [f"job {job.name}: {job.state.value}" for job in change.jobs]
    return "; ".join(parts + ["new limits"] * bool(change.limits) + ["stop"] * bool(change.stop)) or "code"
