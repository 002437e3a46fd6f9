"""A session as one Python object drives it: the blocking operations behind AMLCluster."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from amldask.errors import AmlDaskError
from amldask.jobs import ceilings
from amldask.model.job import Job
from amldask.model.spec import JobSpec
from amldask.model.wishes import FixSize
from amldask.model.words import Say
from amldask.session import rendering, start, sync, undo, wait
from amldask.session.connect import live_session
from amldask.session.lookup import Lookup, restored_records
from amldask.session.scale import Scaling
from amldask.session.session import Session
from amldask.session.undo import Added
from amldask.settings import Settings, load_settings
from amldask.settings.layers import read_ceilings, read_settings
from amldask.settings.model import LIMIT_KEYS, SIZE_KEYS, PoolSettings, SettingsOrigin

#: A value given for the first pool holds for further ones too, except these: those that describe its
#: machines, and those that are used once, when the session is opened.
NOT_SHARED = (
    *(*SIZE_KEYS, "nworkers", "nthreads", "memory_limit", "resources", "gpu", "fallback"),
    *(*LIMIT_KEYS, "host", "port", "dashboard_port", "code"),
)


class Handle:
    def __init__(self, given: dict[str, Any], say: Say) -> None:
        """It reads and checks the settings, and creates nothing until `open` or `attach`."""
        self.say, self.settings = say, load_settings(**given)
        self.anonymous, self.pool = self.settings.session is None, self.settings.pool
        self.name = self.settings.session or start.new_session_name()
        self.additions: list[Added] = []
        self._ceilings = self.settings.limits
        #: Each pool's settings as they were read, so that `scale` and `adapt` read nothing again.
        self._pools = {self.pool.lower(): self.settings}
        self._session: Session | None = None
        self._reported: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def session(self) -> Session:
        """A view of its own for each operation, since they may run in several threads."""
        if (known := self._session) is None:
            raise AmlDaskError("This AMLCluster has not started.")
        session = Session(
            known.name, known.owner, known.backend, known.record and known.record.model_copy(deep=True)
        )
        session.known_client = known.known_client
        return session

    def open(self, private: bool) -> None:
        settings = self.settings
        lookup = Lookup(settings.model_copy(update={"session": self.name}))
        sized = (settings.given("nodes") and settings.nodes) or any(
            getattr(settings, key) is not None for key in SIZE_KEYS[1:]
        )
        known = None if self.anonymous else lookup.named(self.name)
        scaling = Scaling(settings if sized else _resized(settings, nodes=0), self.say, least=0)
        try:
            # A new pool with no size is still checked, so that mistakes show now and not at `scale`.
            if sized or not (known and (known.process or known.pools)):
                self._session = scaling.open_session(lookup, private and self.anonymous)
                self._applied(scaling)
            else:
                with start.opened(lookup, self.say) as self._session:
                    scaling.added.session, scaling.added.started_scheduler = self.name, self._session.launched
                    start.send_code(self._session, settings, scaling.bundles, self.say)
                self.additions.append(scaling.added)
        except BaseException:
            if scaling.added.session:
                undo.undo(lookup.named(self.name), [scaling.added], self.say)
            raise
        self._reported = {name for name, job in self._session.jobs.items() if job.ended}

    def attach(self) -> None:
        self._session = live_session(Lookup(self.settings, creating=False))
        self._session.look()
        self._reported = {name for name, job in self._session.jobs.items() if job.ended}
        names = [pool.name for pool in self._session.pools.values() if pool.wanted.settings]
        self.pool = self.pool if self.pool in names else next(iter(names), self.pool)

    def add_pool(self, pool: str, given: dict[str, Any]) -> None:
        if wrong := sorted(given.keys() - PoolSettings.model_fields.keys()):
            read_settings(None, given)  # For its suggestion, if that is no setting at all.
            raise AmlDaskError(
                f"{wrong[0]} is set for the whole session. Give it to AMLCluster(), not to add_pool()."
            )
        self._apply(self._read(pool, given))

    def scale(self, pool: str | None, workers: int | None, nodes: int | None) -> None:
        self._apply(self._kept(pool, nodes=nodes or 0), None if workers is None else {"nodes": workers})

    def adapt(self, pool: str | None, workers: dict[str, int], nodes: dict[str, int]) -> None:
        """Each holds min_nodes or max_nodes in its own unit. With no maximum, the compute's applies."""
        bounds = {"min_nodes": 0, **nodes}
        if "max_nodes" in workers:
            bounds["max_nodes"] = max(bounds["min_nodes"], 1)
        elif "max_nodes" not in nodes:
            compute = (backend := self.session().backend).compute(pool or self.pool)
            most = (self._kept(pool).limits.nodes, ceilings.read(backend).nodes)
            bounds["max_nodes"] = min(filter(None, [compute.max_nodes or compute.cores or 1, *most]))
        self._apply(self._kept(pool, **bounds), workers)

    def stop_adapting(self, name: str | None) -> None:
        session = self.session()
        with session.lock():
            session.look()
            if session.hosts:
                session.wish(FixSize(pool=name or self.pool))

    def sync(self, folder: Any) -> list[str]:
        return sync.sync(self.session(), self.say, folder and read_settings(None, {"code": folder}).code)

    def job(self, name: str | None) -> JobSpec:
        session = self.session()
        session.reload()
        pool = session.pool(name or self.pool)
        if pool.wanted.spec:
            nodes = 1 if pool.wanted.one_node_jobs else max(pool.target.maximum, 1)
            spec = pool.job_spec.for_job(Job(nodes=nodes, deadline=pool.deadline))
        else:
            spec = rendering.with_copy(
                rendering.for_session(self._kept(name, nodes=1), session), None, self.say
            )
        return rendering.with_private_file(spec, self.say)

    def wait_for_workers(self, wanted: int, timeout: float | None, stopped: threading.Event) -> int:
        return wait.wait_for_workers(self.session(), wanted, timeout, self.say, stopped, self._reported)

    def close(self, everything: bool) -> None:
        restored_records()
        if everything:
            outcome = undo.end_session(self.session(), self.say)
        else:
            outcome = undo.undo(self.session(), self.additions, self.say)
        if complaint := outcome.complaint():
            raise AmlDaskError(complaint)

    def _read(self, pool: str, given: dict[str, Any]) -> Settings:
        """A further pool reads the file that the first one did, wherever the process has moved since."""
        origin = self.settings.origin
        shared = {key: value for key, value in origin.given.items() if key not in NOT_SHARED}
        path = origin.path if origin.path and origin.path.exists() else None
        return read_settings(path, {**shared, **given, "pool": pool}).model_copy(update={"code": None})

    def _kept(self, pool: str | None, **size: int) -> Settings:
        """The pool's settings at this size, with the ceilings read afresh unless their file is broken."""
        settings = self._pools.get((pool or self.pool).lower()) or self._read(pool or self.pool, {})
        with suppress(AmlDaskError):
            origin = self.settings.origin
            self._ceilings = read_ceilings(origin.path, origin.given.get("limits"))
        return _resized(settings, **size).model_copy(update={"limits": self._ceilings, "code": None})

    def _apply(self, settings: Settings, workers: dict[str, int] | None = None) -> None:
        restored_records()
        scaling = Scaling(settings, self.say, least=0, workers=workers)
        try:
            scaling.apply(self.session())
        except KeyboardInterrupt:
            if scaling.added.submitted:
                self.additions.append(scaling.added)
                self.say(f"Interrupted. Until close(), these may bill: {', '.join(scaling.added.submitted)}.")
            raise
        self._applied(scaling)

    def _applied(self, scaling: Scaling) -> None:
        self.additions.append(scaling.added)
        self._pools[scaling.settings.pool.lower()] = scaling.settings.with_origin(SettingsOrigin())
        if scaling.added.at_least:
            wait.wait_for_pool(scaling.session, scaling.added, wait.TIMEOUT, self.say, self.say)


def _resized(settings: Settings, **size: int) -> Settings:
    """As if this size, and no other, had been given."""
    others = {key: Settings.model_fields[key].default for key in SIZE_KEYS if key not in size}
    resized = settings.model_copy(update=others | size)
    resized.model_fields_set.difference_update(others)
    given = {key: value for key, value in settings.origin.given.items() if key not in others}
    return resized.with_origin(replace(settings.origin, given=given | size))
