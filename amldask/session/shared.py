"""`shared_path`: a place that this process and every node can write to."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from functools import cache

from amldask.backends import open_backend
from amldask.backends.azure.backend import AzureBackend
from amldask.checks import storage
from amldask.errors import AmlDaskError
from amldask.node import shared
from amldask.node.messages import Shared
from amldask.settings import Settings, Workspace, load_settings, resolve_workspace
from amldask.store import record

#: The settings of this process's open AMLClusters, whose keywords may name another workspace than the file.
OPEN: list[Settings] = []


def shared_path(name: str | os.PathLike[str]) -> str:
    """A URL for `name` in the workspace's storage, or on the local backend a path. It outlasts the session.

    pandas, Dask and xarray read and write it here and on every node, with no key and no `storage_options`.
    """
    if given := os.environ.get(shared.VARIABLE):
        place = json.loads(given)
    else:
        settings = OPEN[-1] if OPEN else load_settings()
        workspace = resolve_workspace(settings)
        look_up = _look_up if workspace else _look_up.__wrapped__
        place = look_up(workspace, settings.credential, settings.owner)
    try:
        return shared.locate(place, name)
    except (ValueError, OSError) as error:
        raise AmlDaskError(str(error)) from None


@cache
def _look_up(workspace: Workspace | None, credential: str, owner: str) -> Shared:
    place = open_backend(workspace, credential).shared_storage(owner)
    if workspace:
        sessions = [stored for stored in record.read_all() if not stored.ended]
        ours = [stored for stored in sessions if (stored.workspace, stored.owner) == (workspace, owner)]
        check_roles(workspace, credential, {pool.name for stored in ours for pool in stored.pools.values()})
    return place


def check_roles(workspace: Workspace, credential: str, pools: Collection[str]) -> None:
    """Raises, with the role to ask for, if the caller or all these pools could not use a `shared_path`."""
    backend = AzureBackend(workspace, credential)
    storage.check_caller_uses_urls(backend.access)
    problems = []
    for pool in sorted(pools):
        try:
            problems.append(storage.shared_path_problem(backend, backend.compute(pool)))
        except AmlDaskError:  # Whoever buys its nodes says why it cannot be read.
            return
    if problems and all(problems):
        raise AmlDaskError(problems[0])
