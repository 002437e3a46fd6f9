"""`data_path`: a mount, an output or a data asset, as this process and every node can reach it."""

from __future__ import annotations

import asyncio
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from amldask.backends import Backend, open_backend
from amldask.concurrency import in_thread
from amldask.errors import AmlDaskError
from amldask.node.dask_internals import run_on_scheduler
from amldask.session import RUN_VARIABLE, places
from amldask.session.lookup import Lookup
from amldask.session.places import Root
from amldask.settings import Settings, Workspace, load_settings, resolve_workspace
from amldask.settings.layers import pool_sections, read_settings
from amldask.store import record
from amldask.store.record import Record

if TYPE_CHECKING:
    from amldask.session.handle import Handle

#: This process's open AMLClusters, oldest first.
OPEN: list[Handle] = []
PLACE_KEYS = ("mounts", "outputs")
#: Seconds that a task waits for the scheduler, which may have to ask Azure.
SCHEDULER_TIMEOUT = 90
#: What the scheduler has told this worker.
_TOLD: list[Root] = []


@dataclass(frozen=True)
class WorkspacePools:
    """Pools of one workspace, by name, each with its `mounts` and `outputs`."""

    workspace: Workspace | None
    credential: str
    settings: Mapping[str, Mapping[str, Any]]

    def mapped(self) -> Iterator[MappedPlace]:
        for pool, values in self.settings.items():
            for key in PLACE_KEYS:
                for place, source in (values.get(key) or {}).items():
                    yield MappedPlace(places.tidy(place), source, pool, key == "outputs")


@dataclass(frozen=True)
class MappedPlace:
    name: str
    source: str
    pool: str
    is_output: bool


def data_path(path: str | os.PathLike[str]) -> str:
    """A URL for a place from `mounts` or `outputs`, a datastore URI or a data asset, or for a path below one.

    pandas, Dask and xarray use it here and on every node, with no key and no `storage_options`. On the local
    backend it is the source folder's path, and in a submitted script a place is its own path.
    """
    text = places.checked(path)
    root = _in_task(text) if places.SPEC_VARIABLE in os.environ else _find(text, _callers_pools())
    return root.locate(text)


def _find(text: str, candidates: Iterator[WorkspacePools]) -> Root:
    """The root of `text` among the first candidates that have it. Later ones are never read."""
    reference = places.reference_in(text)
    known: list[str] = []
    for pools in candidates:
        if reference and pools.workspace is None:
            raise places.needs_workspace(reference)
        if reference:
            return Root(reference, _backend(pools.workspace, pools.credential).data_storage(reference))
        if matches := [place for place in pools.mapped() if places.lies_in(text, place.name)]:
            place = _agreed(text, matches)
            target = _backend(pools.workspace, pools.credential).data_storage(place.source)
            return Root(place.name, target, any(match.is_output for match in matches))
        known += [place.name for place in pools.mapped()]
    raise places.unknown(text, known)


def _agreed(text: str, matches: list[MappedPlace]) -> MappedPlace:
    by_source = {place.source.rstrip("/") + text.removeprefix(place.name): place for place in matches}
    if len(by_source) > 1:
        meanings = " and ".join(f"{source} in pool {place.pool}" for source, place in by_source.items())
        raise AmlDaskError(
            f"data_path: {text} is {meanings}. Give data_path the source that you mean, or give each source "
            "a place of its own."
        )
    return matches[0]


@cache
def _backend(workspace: Workspace | None, credential: str) -> Backend:
    """One for the process, so that it asks Azure about each datastore once."""
    return open_backend(workspace, credential)


def _callers_pools() -> Iterator[WorkspacePools]:
    """Live pools come before the file, since a keyword or a flag may have overridden it."""
    for handle in OPEN[::-1]:
        yield from _recorded(record.read(handle.name))
        yield _configured(handle.settings)
    if run := os.environ.get(RUN_VARIABLE):
        yield from _recorded(record.read(run))
    settings = load_settings()
    sessions = Lookup(settings, creating=False).running(private=bool(settings.session))
    yield from _recorded(*(live.record for live in sessions if settings.session in (None, live.name)))
    yield _configured(settings)


def _recorded(*records: Record | None) -> Iterator[WorkspacePools]:
    """The pools of these sessions, together for each workspace."""
    found = [stored for stored in records if stored]
    for workspace, credential in {stored.workspace: stored.credential for stored in found}.items():
        settings = {
            f"{pool.name} of session {stored.session}": pool.wanted.settings.values
            for stored in found
            for pool in stored.pools.values()
            if pool.wanted.settings and stored.workspace == workspace
        }
        yield WorkspacePools(workspace, credential, settings)


def _configured(settings: Settings) -> WorkspacePools:
    """The chosen pool, and every other that the file has a section for."""
    origin = settings.origin
    path = origin.path if origin.path and origin.path.exists() else None
    given = {key: origin.given[key] for key in PLACE_KEYS if key in origin.given}
    pools = {name: read_settings(path, given | {"pool": name}) for name in pool_sections(path)}
    pools[settings.pool.lower()] = settings
    values = {name: {key: getattr(pool, key) for key in PLACE_KEYS} for name, pool in pools.items()}
    return WorkspacePools(resolve_workspace(settings), settings.credential, values)


def _in_task(text: str) -> Root:
    """Asks the scheduler, since a node knows no place's source and may have no role on the workspace."""
    from distributed import get_worker

    for root in _TOLD:
        if places.lies_in(text, root.name):
            return root
    try:
        worker = get_worker()
        answer = in_thread(lambda: asyncio.run(_ask(worker, text))).result()
    except (ValueError, OSError, asyncio.TimeoutError):
        answer = None
    if isinstance(answer, str):
        raise AmlDaskError(answer)
    if answer:
        _TOLD.append(answer)
        return answer
    if places.reference_in(text):
        raise AmlDaskError(
            f"data_path cannot look up {text} here, since no scheduler of this session answered. Call it in "
            "your own process, and pass the URL to the task."
        )
    return places.on_this_node(text)


async def _ask(worker: Any, text: str) -> Root | str | None:
    """On a connection of its own, since the caller may be blocking the worker's loop."""
    from distributed.core import rpc

    session = json.loads(os.environ[places.SPEC_VARIABLE])["session"]
    async with rpc(
        worker.scheduler.address, connection_args=worker.security.get_connection_args("worker")
    ) as scheduler:
        request = run_on_scheduler(scheduler, pickle.dumps(_answer), pickle.dumps((session, text)))
        return pickle.loads(await asyncio.wait_for(request, SCHEDULER_TIMEOUT))


async def _answer(session: str, text: str) -> bytes:
    """Runs on the scheduler. Gives the root, why there is none, or None for an unknown session."""

    def look_up() -> Root | str | None:
        stored = record.read(session)
        try:
            return _find(text, _recorded(stored)) if stored else None
        except AmlDaskError as error:
            return str(error)

    return pickle.dumps(await asyncio.to_thread(look_up))
