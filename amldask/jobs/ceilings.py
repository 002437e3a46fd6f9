"""The team's ceilings, which stand in the workspace's tags where no file or flag can raise them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from amldask.backends.base import Backend
from amldask.errors import AmlDaskError
from amldask.model.job import ENDING_STATUSES
from amldask.model.words import count, duration
from amldask.settings import Settings
from amldask.settings.model import Ceilings
from amldask.settings.tags import LIFETIME_TAG, NODES_TAG, ceilings_of
from amldask.store import files, record

#: Seconds for which a job that this machine has recorded may be missing from Azure's listings.
LISTING_LAG = 600.0


def read(backend: Backend) -> Ceilings:
    return ceilings_of(backend.tags())


def room(backend: Backend, owner: str, session: str) -> int | None:
    """The nodes that the team's ceiling leaves this session. None if there is no ceiling."""
    ceiling = read(backend).nodes
    return ceiling - sum(nodes_elsewhere(backend, owner, session).values()) if ceiling else None


def enforce(
    team: Ceilings, settings: Settings, others: Mapping[str, int], nodes: int, most: int = 0
) -> Settings:
    """The settings, with the team's lifetime among their limits. It raises for what passes a ceiling.

    The session is to have `nodes` in all its pools, and may grow to `most`. `others` is `nodes_elsewhere`.
    To keep two commands from taking the same room, hold `lock` until the jobs are recorded or submitted.
    """
    if team.lifetime and settings.given("lifetime") and (settings.lifetime or float("inf")) > team.lifetime:
        raise AmlDaskError(
            f"The lifetime ({settings.origin.sources.get('lifetime', '--lifetime')}) is above the ceiling of "
            f"{duration(team.lifetime)} that the workspace's tag {LIFETIME_TAG} sets. Ask for less."
        )
    if team.nodes:
        ceiling = f"the ceiling of {team.nodes} for each user that the workspace's tag {NODES_TAG} sets"
        if max(nodes, most) > team.nodes:
            raise AmlDaskError(
                f"{count(max(nodes, most), 'node')} in this session would pass {ceiling}. Ask for fewer."
            )
        if nodes and nodes + sum(others.values()) > team.nodes:
            listed = ", ".join(f"{number} in session {name}" for name, number in others.items())
            raise AmlDaskError(
                f"{count(nodes, 'node')}, beside your {listed}, would pass {ceiling}. Ask for fewer, or "
                f"first run `amldask down --session {next(iter(others))}`."
            )
    lifetime = min(filter(None, (settings.limits.lifetime, team.lifetime)), default=None)
    limits = Ceilings.model_construct(nodes=settings.limits.nodes, lifetime=lifetime)
    return settings.model_copy(update={"limits": limits})


def check(tags: Mapping[str, str], nodes: int) -> str:
    """For `doctor`."""
    team = ceilings_of(tags)
    if team.nodes and nodes > team.nodes:
        raise AmlDaskError(
            f"{count(nodes, 'node')} would pass {NODES_TAG}, which is {team.nodes}. Ask for fewer."
        )
    nodes_each, lifetime = (
        team.nodes or "no ceiling",
        duration(team.lifetime) if team.lifetime else "no ceiling",
    )
    return f"Nodes for each user: {nodes_each}. Lifetime: {lifetime}."


def lock(team: Ceilings) -> AbstractContextManager[None]:
    return files.locked("ceiling", 300, "counting your nodes") if team.nodes else nullcontext()


def nodes_elsewhere(backend: Backend, owner: str, session: str) -> dict[str, int]:
    """By session, the nodes that the owner has or waits for outside this one."""
    listed = backend.find(dask_owner=owner)
    jobs = {
        job.name: job
        for stored in record.read_all()
        if not stored.ended and stored.workspace == backend.workspace
        for job in stored.jobs.values()
        if job.owner == owner and job.submitted > time.time() - LISTING_LAG
    }
    nodes: dict[str, int] = {}
    for job in (jobs | {job.name: job for job in listed}).values():
        if job.active and job.status not in ENDING_STATUSES and job.session != session:
            nodes[job.session] = nodes.get(job.session, 0) + job.nodes
    return nodes
