"""Works out what is wanted of a pool, from what the caller asks and what was stored, and wishes for it."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

from amldask.backends.azure.vault import names_vault
from amldask.backends.base import Compute, Instance
from amldask.checks import preflight, registry, storage
from amldask.concurrency import in_thread
from amldask.errors import AmlDaskError
from amldask.jobs import actions, ceilings
from amldask.jobs.render import render_job
from amldask.model import cost
from amldask.model.job import ABSENT, Job, State
from amldask.model.pool import Fallback, Pool, Wanted
from amldask.model.session import SchedulerRecord
from amldask.model.spec import JobSpec, Software, dump_spec
from amldask.model.wishes import AddJob, Room, SetPool
from amldask.model.words import Say, setting
from amldask.node.messages import Shared
from amldask.session import builder, buying, once_each, project, start, stop, sync, undo
from amldask.session.lookup import Lookup
from amldask.session.session import Session
from amldask.session.sizing import Sizing
from amldask.session.undo import Added
from amldask.settings import Settings, set_aside
from amldask.settings.model import NODE_KEYS, POOL_KEYS, SIZE_KEYS, Ceilings
from amldask.settings.stored import Stored, remember
from amldask.settings.tags import ceilings_of
from amldask.software.code import bundling
from amldask.software.copy import copying, here
from amldask.software.copy.archive import Contents
from amldask.software.image import image
from amldask.software.image.versions import PYTHON, installed_versions
from amldask.software.sync.chain import Chain


class Scaling:
    """One request for a pool's size. `workers` gives nodes, min_nodes or max_nodes in workers instead.

    With `as_one_job`, the nodes are one more job with its own settings, whose software that function chooses.
    """

    def __init__(
        self,
        settings: Settings,
        say: Say,
        *,
        least: int = 1,
        workers: Mapping[str, int] | None = None,
        as_one_job: Callable[[Software], Software] | None = None,
    ) -> None:
        preflight.check_not_serverless(settings)
        self.settings, self.say = settings, once_each(say)
        self.least, self.workers, self.as_one_job = least, workers or {}, as_one_job
        self.added = Added(pool=settings.pool, anonymous=settings.session is None)
        self.bundles = [bundling.pack_folder(settings.code)] if settings.code else []
        self.session: Session
        #: What the ceilings leave, once they have been read.
        self._room: Room | None = None

    def open_session(self, lookup: Lookup, private: bool = False) -> Session:
        """Returns when the jobs are submitted and the scheduler, which it starts if need be, answers."""
        try:
            with start.opened(lookup, self.say, self._check, private, bool(self.as_one_job)) as session:
                self.added.started_scheduler = session.launched
                self._apply()
        except BaseException:
            if hasattr(self, "session") and self.session.launched and not self.session.process:
                self.added.session = ""  # The start has been undone.
            raise
        return session

    def apply(self, session: Session) -> None:
        """For a session that is open."""
        with session.lock():
            session.reload()
            if session.started_here and not session.process:
                raise AmlDaskError(
                    f"The scheduler of session {session.name} has ended. Make a new AMLCluster."
                )
            self._check(session)
            self._apply()

    def _check(self, session: Session) -> None:
        """Before anything is changed. Before a scheduler is started, it finds every mistake that it can."""
        self.session = session
        preflight.check_lifetime(self.settings)
        preflight.check_size(self._stored().over(self.settings), self.least)
        if session.start_settings:
            sizing, _ = self._size(0, live=False)
            self._check_job(self._spec(sizing, live=False), buys=True)

    def _apply(self) -> None:
        session = self.session
        self.added.session = session.name
        start.send_code(session, self.settings, self.bundles, self.say)
        if not session.starting:  # Else the search for stale jobs has just shown that it has none.
            import_module("distributed")  # Threads that import a package at once may deadlock.
            reading = in_thread(lambda: self._compute)
            session.observe()
            reading.result()
            if session.error or session.scheduler != "up":
                problem = session.error or session.scheduler_error or "The scheduler has ended."
                raise AmlDaskError(f"Nothing was submitted. {problem}")
        try:
            with self._team_lock():
                if self.as_one_job:
                    self._add_job()
                else:
                    self._set_pool()
        except AmlDaskError as error:
            if self.added.submitted:
                undo.take_back(session, self.added, self.say, "failure", str(error))
            raise

    @cached_property
    def instance(self) -> Instance | None:
        with suppress(AmlDaskError):
            return self.session.backend.this_instance()
        return None

    @cached_property
    def _compute(self) -> Compute:
        instance, shared = in_thread(lambda: self.instance), in_thread(lambda: self._shared)
        compute = self.session.backend.compute(self.settings.pool)
        instance.result(), shared.result()
        return compute

    @cached_property
    def _shared(self) -> Shared | None:
        with suppress(AmlDaskError):  # Then `shared_path` says why.
            return self.session.backend.shared_storage(self.session.owner)
        return None

    @cached_property
    def _contents(self) -> Contents:
        return Contents()

    @cached_property
    def _team(self) -> Ceilings:
        return ceilings_of(self._tags)

    @cached_property
    def _tags(self) -> dict[str, str]:
        return self.session.backend.tags()

    @property
    def _scheduler(self) -> SchedulerRecord:
        """The session's, or one like that which is about to be started."""
        session = self.session
        if session.start_settings and not session.launched:
            return SchedulerRecord(address="tcp://127.0.0.1:8786", tls=session.start_settings.values["tls"])
        joined = session.record and session.record.scheduler
        return joined or SchedulerRecord(address="tcp://127.0.0.1:8786", tls=self.settings.tls)

    def _check_vault_tag(self) -> None:
        """A scheduler that started while Azure did not answer has not seen it."""
        stored = self.session.start_settings or (self.session.record and self.session.record.settings)
        if (
            stored
            and "tls" not in stored.sources
            and self._scheduler.tls == "storage"
            and names_vault(self._tags)
        ):
            raise AmlDaskError(
                f"The workspace names a vault for keys, and session {self.session.name} began without it. "
                "Run `amldask down` and start again, with `--tls storage` if its key may go through storage."
            )

    def _team_lock(self) -> AbstractContextManager[None]:
        with suppress(AmlDaskError):  # A tag that cannot be read stops only a pool that is to grow.
            return ceilings.lock(self._team)
        return nullcontext()

    @cached_property
    def _fallback(self) -> Compute | None:
        name = self._stored().values.get("fallback")
        return self.session.backend.compute(name) if name else None

    @cached_property
    def _installed(self) -> dict[str, str]:
        return installed_versions()

    @property
    def _before(self) -> Pool:
        return self.session.pool(self.settings.pool)

    def _stored(self) -> Stored:
        return remember(self.settings, POOL_KEYS, None if self.as_one_job else self._before.wanted.settings)

    def _size(self, have: int, live: bool) -> tuple[Sizing, Stored]:
        """The pool's settings as they will be. It raises for what cannot work."""
        session, before, stored, compute = self.session, self._before, self._stored(), self._compute
        if live and before.wanted.settings:
            _refuse_changes(before.name, before.wanted.settings, stored)
        base, local = self.settings.model_copy(update={"pool": compute.name}), not session.backend.workspace
        sizing = Sizing(stored.over(base), compute, local, before.layout if live else None)
        if self.workers:
            stored.values |= sizing.in_nodes(self.workers)
            sizing = replace(sizing, settings=stored.over(base))
        if sizing.settings.max_nodes or sizing.settings.nodes > have:
            others = [
                pool for pool in session.pools.values() if pool.wanted.adaptive and pool.key != before.key
            ]
            fixed = [job for job in session.active() if not any(job.is_in(pool.name) for pool in others)]
            nodes = sum(job.nodes for job in fixed) + sum(pool.target.maximum for pool in others)
            preflight.check_ceiling(sizing.settings, nodes - have)
            self._check_vault_tag()
            sizing = replace(sizing, settings=self._within_team(sizing.settings, have, nodes))
        if problem := cost.unpriced(session.limits.budget, compute.name, compute.price):
            raise AmlDaskError(problem)
        by_vault = self._scheduler.tls == "vault"
        warnings = list(sizing.warnings(self.instance, have, by_vault))
        if other := self._fallback:
            warnings += sizing.fallback_warnings(other, self.instance, by_vault, session.limits.budget)
        for warning in warnings:
            self.say(f"Warning: {warning}")
        return sizing, stored

    def _within_team(self, settings: Settings, have: int, reserved: int) -> Settings:
        """`reserved` counts the session's other adaptive pools at their maximum."""
        session, present = self.session, sum(job.nodes for job in self.session.active())
        least = max(settings.min_nodes or 0, have) if settings.max_nodes else settings.nodes
        nodes, most = present - have + least, reserved - have + (settings.max_nodes or least)
        settings = settings.model_copy(update={"owner": session.owner})
        if not self.settings.given("lifetime"):  # A stored one is only cut to the ceiling.
            settings.model_fields_set.discard("lifetime")
        team = self._team
        others = ceilings.nodes_elsewhere(session.backend, session.owner, session.name) if team.nodes else {}
        self._room = Room(
            session=settings.limits.nodes, team=team.nodes and team.nodes - sum(others.values())
        )
        return ceilings.enforce(team, settings, others, nodes, most)

    def _spec(self, sizing: Sizing, live: bool) -> JobSpec:
        """For the session's scheduler, if it has one."""
        session, settings = self.session, sizing.for_nodes(self.session.owner)
        share = sizing.share if sizing.local else None
        machines = builder.Machines(sizing.gpu, sizing.compute, self._fallback, share)
        if live and self._before.wanted.spec:
            return builder.rebuild(self._before.job_spec, settings, self._scheduler, machines)
        python, versions = session.client.versions() if session.scheduler == "up" else (PYTHON, {})
        versions = self._installed | {k: v for k, v in versions.items() if k in image.PINNED}
        stack = builder.choose_stack(settings, sizing.gpu, python, versions)
        if self.as_one_job and session.scheduler == "up":
            stack = stack._replace(software=self.as_one_job(stack.software))
        if settings.environment == image.HERE and not sizing.local:
            self._contents  # noqa: B018  It raises for an environment that cannot be copied.
        can_retry = not self.as_one_job and self._scheduler.own
        mount = (
            None if sizing.local else project.described(settings.with_origin(self.settings.origin), can_retry)
        )
        folders = builder.Places(shared=self._shared, directory=os.getcwd(), project=mount)
        return builder.build(settings, session.name, self._scheduler, machines, stack, folders)

    def _check_job(self, spec: JobSpec, buys: bool) -> None:
        """A mistake in a template, or storage that nodes cannot use, shows before anything is bought."""
        render_job(spec)
        for compute in filter(None, (self._compute, self._fallback)) if buys else ():
            storage.check_job(self.session.backend, compute, spec)
            registry.check_pull(self.session.backend, compute, spec)

    def _with_copy(self, spec: JobSpec) -> JobSpec:
        """Local nodes need no copy, but `sync` needs to know what they started with."""
        if spec.settings.environment != image.HERE or (spec.share and here.obstacle()):
            return spec
        archive = None if spec.share else copying.uploaded(self._contents, self.session.backend, self.say)
        if not self.as_one_job:
            sync.follow_new_copy(self.session, self._contents, self.say)
            chain = Chain(self.session.name, spec.pool, archive["sha256"] if archive else "")
            if chain.contents() != self._contents.summary:
                chain.reset(self._contents.summary)
        return spec.with_uploads(archive=archive)

    def _prepare(self, have: int, live: bool) -> tuple[Sizing, Stored, JobSpec]:
        """Checks the request, and uploads what its nodes need."""
        sizing, stored = self._size(have, live)
        spec = self._spec(sizing, live)
        buys = (sizing.settings.max_nodes or sizing.settings.nodes) > have
        self._check_job(spec, buys)
        if buys:
            self._say_set_aside(sizing.settings)
        return sizing, stored, spec if live and self._before.wanted.spec else self._with_copy(spec)

    def _set_pool(self) -> None:
        session, added, before = self.session, self.added, self._before
        active = [job for job in session.active(before.name) if job.state is not State.DRAINING]
        have = sum(job.nodes for job in active)
        sizing, stored, spec = self._prepare(have, live=any(job.replaceable for job in active))
        settings = sizing.settings
        changed = stored.differences(before.wanted.settings) if before.wanted.settings else POOL_KEYS
        wish = SetPool(
            pool=settings.pool,
            wanted=self._wanted(sizing, stored, spec, have),
            room=self._room,
            keeps_added=not {*changed, *self.settings.origin.given}.intersection(SIZE_KEYS),
            seen=active,
            absent=[job.name for job in active if job.status == ABSENT and job.replaceable],
            timeout=stop.TIMEOUT,
        )
        fresh = remember(self.settings, POOL_KEYS)
        ending = f" `amldask down --pool {wish.pool}` forgets them."
        start.tell_reuse(f"Pool {wish.pool}", fresh, self._stored(), self.say, ending)
        self._note(wish)
        jobs = buying.set_pool(session, wish, self.say)
        pool = session.pool(wish.pool)
        added.nodes, added.at_least = pool.target.minimum, settings.at_least
        if message := sizing.announcement(pool, have):
            self.say(message)
        self._submit(spec, jobs)
        if set(wish.absent).intersection(session.snapshot.unsent):
            buying.stand_in(session)

    def _wanted(self, sizing: Sizing, stored: Stored, spec: JobSpec, have: int) -> Wanted:
        settings, other = sizing.settings, self._fallback
        lifetime = builder.lifetime(settings)
        return Wanted(
            version=uuid.uuid4().hex,
            settings=stored,
            spec=dump_spec(spec),
            target=sizing.target(have, self.say),
            adaptive=settings.max_nodes is not None,
            one_node_jobs=settings.max_nodes is not None or settings.at_least is not None,
            replace=settings.replace,
            deadline=lifetime and time.time() + lifetime,
            config_file=str(self.settings.origin.path or "") or self._before.wanted.config_file,
            layout=sizing.layout,
            offers=sizing.offers,
            price=self._compute.price,
            fallback=Fallback(other.name, other.price, settings.fallback_after) if other else None,
        )

    def _add_job(self) -> None:
        sizing, _, spec = self._prepare(have=0, live=False)
        wanted = Wanted(
            version=uuid.uuid4().hex, layout=sizing.layout, offers=sizing.offers, price=self._compute.price
        )
        deadline = spec.lifetime and time.time() + spec.lifetime
        alone = Pool(name=spec.pool, wanted=wanted, deadline=deadline)
        (job,) = actions.new_jobs(alone, spec, [(sizing.settings.nodes, None)], time.time())
        job.replaceable = False
        self.say(f"Pool {job.pool}: {sizing.offer(job.nodes, job.deadline)}")
        wish = AddJob(pool=job.pool, wanted=wanted, job=job, room=self._room)
        self._note(wish)
        self._submit(spec, buying.add_job(self.session, wish))

    def _note(self, wish: SetPool | AddJob) -> None:
        """Before the wish is stated, so that it can be taken back whatever happens next."""
        self.added.pool = wish.pool
        self.added.version = wish.wanted.version
        self.added.settings = self._before.wanted.settings
        self.added.kept = [job.lineage for job in self.session.active(wish.pool)]

    def _submit(self, spec: JobSpec, jobs: list[Job]) -> None:
        if not (jobs or self.session.pool(spec.pool).wanted.adaptive):
            self.added.version = ""  # There is nothing to take back.
        self.added.submitted += [job.name for job in jobs]
        self.added.brought += [job.lineage for job in jobs]
        self.session.submit(spec, jobs, self.session.client.read_key())

    def _say_set_aside(self, settings: Settings) -> None:
        """A scheduler that amldask did not start keeps its own settings."""
        honoured = () if self.session.started_here else (set_aside.IDLE, set_aside.NO_WORKERS)
        if notice := set_aside.notice(settings.env, settings.prologue, honoured):
            self.say(notice)


def _refuse_changes(pool: str, before: Stored, now: Stored) -> None:
    for key in before.differences(now):
        if key in NODE_KEYS:
            raise AmlDaskError(
                f"Pool {pool} is live with {setting(key, before.values[key])}, not "
                f"{_new_value(key, before.values[key], now.values[key])}, and all its nodes must be alike. "
                f"Leave out the new value ({now.sources.get(key, 'the file')}), or first end the pool with "
                f"`amldask down --pool {pool}`."
            )


def _new_value(key: str, old: Any, new: Any) -> str:
    """Of variables and a prologue only names and lengths are shown, which may not differ."""
    if key == "env" and (changed := [name for name in new if old.get(name) != new[name]]):
        return f"the value now given for {', '.join(changed)}"
    return "the lines now given" if key == "prologue" else setting(key, new).partition(": ")[2]
