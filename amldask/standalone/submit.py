"""Submits a standalone job, follows its script, and ends it if the caller says so."""

from __future__ import annotations

import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from amldask.backends.azure import results
from amldask.backends.azure.backend import AzureBackend
from amldask.backends.azure.vault import names_vault
from amldask.backends.base import BUILD_LOG, Compute
from amldask.checks import registry, storage
from amldask.control import tls
from amldask.errors import AmlDaskError, BackendError, require_linux
from amldask.jobs import ceilings
from amldask.jobs.poller import Poller
from amldask.jobs.render import render_job
from amldask.model import cost
from amldask.model.job import ABSENT, SERVERLESS, Job, Reason
from amldask.model.protocol import Change
from amldask.model.spec import JobSpec, new_session_name, secret_name
from amldask.model.words import Say, duration, size
from amldask.node.messages import STDERR_MARK, STDOUT_MARK
from amldask.session import LOCAL_NOTICE, builder, logs, stop
from amldask.session.lookup import Lookup
from amldask.session.session import SHORT, Session
from amldask.session.sizing import Sizing
from amldask.settings import Settings
from amldask.settings.tags import ceilings_of
from amldask.software import project_files
from amldask.software.copy import copying
from amldask.software.copy.archive import Contents
from amldask.software.image import image
from amldask.standalone import download, rendering, stack
from amldask.standalone.snapshot import CodeSnapshot
from amldask.store import record

MARKS = re.compile(f"{re.escape(STDOUT_MARK)}|{re.escape(STDERR_MARK)}")
#: Seconds for which a job is followed while Azure does not answer.
SILENCE = 600.0
#: What a job that is submitted again has of the first.
RESUBMITTED = ("session", "owner", "pool", "nodes", "script", "scheduler_id", "private", "price", "deadline")


class Submission:
    def __init__(self, lookup: Lookup, script: Path, arguments: list[str], say: Say) -> None:
        self.lookup, self.say, self.settings = lookup, say, rendering.chosen(lookup.settings)
        self.snapshot = CodeSnapshot(script, arguments, self.settings.code)
        self.session = Session(
            self.settings.session or new_session_name(), self.settings.owner, lookup.backend
        )
        self.local = lookup.workspace is None
        if self.local:
            require_linux("A job with no workspace", "Name a workspace with `amldask init`.")
        self.settings = stack.under_header(self.settings, self.snapshot.header, "submit", self.local, say)
        #: The job's name, from the moment that it may exist.
        self.name: str | None = None
        #: Its description, once it is uploaded.
        self.spec: JobSpec | None = None
        self.key: str | None = None
        self.poller = Poller(lookup.backend)

    @property
    def job(self) -> Job:
        return self.session.jobs[self.name or ""]

    def send(self, will_follow: bool) -> None:
        """Whatever can be checked is checked before anything is uploaded or bought."""
        session, backend = self.session, self.session.backend
        self._make_way()
        with session.lock():
            tags = backend.tags()
            team = ceilings_of(tags)
            if names_vault(tags) and not self.settings.given("tls"):
                self.settings = self.settings.model_copy(update={"tls": "vault"})
            with ceilings.lock(team):
                nodes = self.settings.nodes
                others = ceilings.nodes_elsewhere(backend, session.owner, session.name) if team.nodes else {}
                self.settings = ceilings.enforce(team, self.settings, others, nodes)
                sizing = self._size()
                name = Job().name
                spec = self._uploaded(self._build(sizing, name, will_follow))
                job = Job(
                    name=name,
                    session=session.name,
                    owner=session.owner,
                    pool=spec.pool,
                    nodes=nodes,
                    script=self.snapshot.script["path"],
                    scheduler_id=spec.scheduler_id,
                    private=spec.private,
                    price=sizing.compute.price,
                    deadline=spec.lifetime and time.time() + spec.lifetime,
                )
                self._record(job)
            self.key = tls.new_key(spec.scheduler_id) if spec.scheduler_id else None
            if spec.tls == "vault":
                key_url = backend.put_secret(secret_name(str(spec.scheduler_id)), str(self.key))
                spec = spec.with_uploads(key_url=key_url)
            self.say(f"Job {job.name} of session {session.name}: {sizing.offer(nodes, job.deadline)}")
            self._submit(spec, job)

    def _submit(self, spec: JobSpec, job: Job) -> None:
        self.spec = spec
        self.session.submit(spec, [job], self.key)
        if job.link:
            self.say(f"In the studio: {job.link}")

    def _make_way(self) -> None:
        """Also closes the sessions of earlier jobs that were not waited for, and deletes their keys."""
        name = self.session.name
        if self.lookup.settings.session:
            known = self.lookup.named(name)
            known.observe(SHORT)
            stored = record.read(name)
            if (
                known.live
                or known.process
                or (stored and (stored.settings or not (known.record or stored.ended)))
            ):
                raise AmlDaskError(
                    f"Session {name} is in use. Choose another --session, or first run `amldask down "
                    f"--session {name}`."
                )
        stop.end_stale(self.lookup, Session("", "", self.session.backend), self.say)

    def _size(self) -> Sizing:
        settings, backend = self.settings, self.session.backend
        if settings.serverless and not self.local:
            compute = backend.serverless(SERVERLESS, settings.vm_size, settings.spot)
        else:
            compute = backend.compute(settings.pool)
        if problem := cost.unpriced(settings.budget, compute.name, compute.price):
            raise AmlDaskError(problem)
        settings = settings.model_copy(update={"pool": compute.name})
        weight = cost.weight(compute.price, settings.budget.unit) if settings.budget else 1
        settings = rendering.within_budget(settings, weight, compute.low_priority)
        sizing = Sizing(settings, compute, self.local, standalone=True)
        for warning in list(sizing.warnings(None, 0, settings.tls == "vault")):
            self.say(f"Warning: {warning}")
        if self.local:
            self.say(LOCAL_NOTICE)
        if settings.tls == "off":
            self.say(rendering.UNENCRYPTED)
        return sizing

    def _build(self, sizing: Sizing, name: str, will_follow: bool) -> JobSpec:
        session, compute = self.session, sizing.compute
        settings = sizing.for_nodes(session.owner)
        scheduler_id = None if settings.tls == "off" else f"Scheduler-{uuid.uuid4()}"
        machines = builder.Machines(sizing.gpu, compute, share=sizing.share if self.local else None)
        is_spread = settings.nodes > 1 and not self.local
        problem = self._results_problem(compute, will_follow) if is_spread else ""
        standalone = builder.Standalone(
            script=self.snapshot.script,
            code=".",
            results_mount=results.mount_of(name) if is_spread and not problem else None,
            results_problem=problem,
        )
        folders = self._folders(settings, compute)
        spec = rendering.built(
            settings, session.name, scheduler_id, self.snapshot, machines, folders, standalone, self.say
        )
        if not self.local:
            rendering.warn_of_imports(spec, self.snapshot, self.say)
        render_job(spec)  # A mistake in a template shows before anything is uploaded.
        storage.check_job(session.backend, compute, spec)
        registry.check_pull(session.backend, compute, spec)
        return spec

    def _folders(self, settings: Settings, compute: Compute) -> builder.Places:
        backend = self.session.backend
        mounted = rendering.mounted_share(settings, self.snapshot)
        lacks_role = bool(mounted.shared_mount and storage.shared_path_problem(backend, compute))
        if self.local or (compute.has_identity and not lacks_role):
            with suppress(AmlDaskError):
                shared = backend.shared_storage(self.session.owner)
                return builder.Places(shared=shared, directory=os.getcwd() if self.local else None)
        problem = storage.nodes_problem(backend, compute)  # For which a mount would fail the job.
        if problem and project_files.uses_shared_path(self.snapshot.files.values()):
            raise AmlDaskError(f"Nodes could not use the script's shared_path. {problem}")
        return builder.Places() if problem else mounted

    def _results_problem(self, compute: Compute, will_follow: bool) -> str:
        """A mount that Azure ML refuses fails the job, so a doubtful one needs someone to submit again."""
        backend = self.session.backend
        try:
            is_doubtful = (
                isinstance(backend, AzureBackend) and results.Results(backend.access).mount_needs_identity()
            )
        except BackendError as error:
            return str(error).rstrip(".")
        if is_doubtful and not compute.has_identity:
            return "the workspace's storage takes only nodes with an identity"
        if is_doubtful and not will_follow:
            return "in this workspace it is not mounted with --no-wait"
        return ""

    def _uploaded(self, spec: JobSpec) -> JobSpec:
        backend = self.session.backend
        if spec.settings.environment == image.HERE and not self.local:
            spec = spec.with_uploads(archive=copying.uploaded(Contents(), backend, self.say))
        with tempfile.TemporaryDirectory(prefix="amldask-") as scratch:
            self.snapshot.save(folder := Path(scratch, "code"))
            return spec.with_uploads(code=backend.upload_code(folder))

    def _record(self, job: Job) -> None:
        """Before the key and the job exist, so that `down` can always end both."""
        session = self.session
        fresh = record.Record(session=session.name, owner=session.owner, workspace=session.backend.workspace)
        fresh.credential, fresh.private, fresh.created = self.settings.credential, True, job.submitted
        session.record = record.edit(session.name, lambda stored: vars(stored).update(vars(fresh)), fresh)
        self.name = job.name
        session.change(Change(jobs=[job]))

    def follow(self, deadline: float, progress: Say, stdout: Say, stderr: Say) -> None:
        """Until the job has ended. It raises if the script has not begun by this `time.monotonic()`."""
        self._follow(deadline, progress, stdout, stderr)
        failed = self.job
        if not (self.spec and self.spec.results_mount and self._ran_no_node()):
            return
        job = Job(**failed.model_dump(include=set(RESUBMITTED)))
        self.say(
            f"Job {failed.name} failed before any node ran, perhaps for its mount of outputs/, so job "
            f"{job.name} goes without. {failed.detail}"
        )
        problem = "Azure ML did not start a job with that mount"
        with self.session.lock():
            self.name = job.name
            self.session.change(Change(jobs=[job]))
            self._submit(self.spec.without_results_mount(problem), job)
        self._follow(deadline, progress, stdout, stderr)

    def _ran_no_node(self) -> bool:
        """Only if Azure says so, since the script must not run twice. A failed build would fail again."""
        job = self.job
        if job.status != "Failed" or job.reason != "failure" or re.search("(?i)build failed", job.detail):
            return False
        with suppress(BackendError):
            return self.session.backend.log_files(job.name).keys() <= {BUILD_LOG}
        return False

    def _follow(self, deadline: float, progress: Say, stdout: Say, stderr: Say) -> None:
        session, backend, name = self.session, self.session.backend, self.job.name
        relay, status, answered = Relay(stdout, stderr), "", time.monotonic()
        self.lookup.limit(math.inf)
        while True:
            session.error = None
            session.reload()  # `down` may have ended it.
            session.learn(self.poller.poll([self.job], since=time.time()))
            over, now = not self.job.active, time.monotonic()
            if self.job.started and self.job.node_hours is None:  # It was queued until about now.
                self.job.started, self.job.node_hours = time.time(), 0.0
                session.try_change(Change(jobs=[self.job]))
            try:
                if session.error:
                    raise session.error
                logging = over or relay.begun or self.job.status in ("Running", "Finalizing")
                if logging and (place := backend.log_files(name).get("0")):
                    relay.read(partial(backend.read_log, place), over)
                answered = now
            except AmlDaskError as error:
                if now - answered > (30 if over else SILENCE):
                    if over:
                        return self.say(f"Warning: the end of the script's output is missing. {error}")
                    raise Unfollowed(f"{error} Job {name} goes on. {self.how_to_follow}") from None
                over = False
            if over:
                return None
            if self.job.status == ABSENT:
                raise AmlDaskError(f"Azure ML no longer has the job {name}. Someone may have deleted it.")
            if status != self.job.status and (not relay.begun or self.job.status == "Queued"):
                progress(self._explained(self.job.status))
            status = self.job.status
            if now > deadline and not relay.begun:
                raise AmlDaskError(
                    f"The script had not started after {duration(time.time() - self.job.submitted)} "
                    f"(--timeout), so the job was cancelled. It was {self._explained(status)}."
                )
            time.sleep(max(backend.poll_interval, 0.1))

    def _explained(self, status: str) -> str:
        errors = self.poller.compute_errors.get(self.job.pool, [])
        words = {
            "Preparing": "preparing its image",
            "Queued": "waiting for nodes",
            "Running": "starting workers",
        }
        return words.get(status, status.lower()) + "".join(
            f"; the compute reports: {each}" for each in errors
        )

    def bring_files(self) -> str:
        """Brings what the ended job has kept, as far as that is done unasked. Returns what went wrong."""
        backend = self.session.backend
        if not isinstance(backend, AzureBackend):
            return ""
        command = f"`amldask download --session {self.session.name}`"
        self.lookup.limit(math.inf)
        try:
            outcome = download.Download(backend, self.job, self.say).run(None, download.UNASKED)
        except AmlDaskError as error:
            return f"The job's files were not brought; {command} tries again. {error}"
        except KeyboardInterrupt:
            self.say(f"The job has ended. {command} brings the rest of its files.")
            raise
        if outcome.files:
            self.say(outcome.summary)
        if outcome.left:
            self.say(f"Another {size(outcome.left)} is kept in the workspace. To bring it, run {command}.")
        if outcome.complaint:
            return f"{outcome.complaint}\nTo try again, run {command}."
        if self.job.exit_code == 0 and not outcome.is_listed:
            return f"Azure ML has not stored the list of the job's files, so some may be lost. Try {command}."
        return ""

    @property
    def how_to_follow(self) -> str:
        which = f"--session {self.session.name}"
        return f"Follow it with `amldask logs {which} --follow`, or end it with `amldask down {which}`."

    def end(self, reason: Reason, detail: str) -> None:
        """Cancels the job if it is live, deletes its key and closes the session. Raises if it may bill."""
        if self.name:
            self.lookup.limit(deadline := stop.after(stop.TIMEOUT))
            self.session.error = None
            outcome = stop.end_jobs(self.session, self.session.live, reason, detail, deadline)
            stop.close(self.session, outcome)
            if self.job.status != ABSENT and (line := self.session.closing_line()):
                self.say(line)
            if complaint := outcome.complaint():
                raise AmlDaskError(complaint)


class Unfollowed(AmlDaskError):
    """The job can no longer be followed, and is left to run."""


class Relay:
    """Picks the script's lines out of the first node's log."""

    def __init__(self, stdout: Say, stderr: Say) -> None:
        self.streams: dict[str, Callable[[str], None]] = {STDOUT_MARK: stdout, STDERR_MARK: stderr}
        self.reader, self.pieces, self.begun = logs.Reader(), list[str](), False

    def read(self, source: logs.Source, last: bool) -> None:
        for text in self.reader.read(source, last):
            self.pieces.append(text)
            if "\n" in text:
                *lines, rest = "".join(self.pieces).split("\n")
                self.pieces = [rest]
                for found in filter(None, map(MARKS.search, lines)):
                    self.begun = True
                    self.streams[found[0]](found.string[found.end() :])
