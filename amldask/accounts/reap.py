"""Chooses the jobs that break a workspace's ceilings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from amldask.backends.azure.history import JobEntry
from amldask.model.words import count, duration
from amldask.settings.model import Ceilings
from amldask.settings.tags import LIFETIME_TAG, NODES_TAG


class Breach(NamedTuple):
    entry: JobEntry
    reason: str


class Excess(NamedTuple):
    """Nodes above the ceiling that are left alone, as their creator may stand for many people."""

    creator: str
    owner: str
    nodes: int


def choose(entries: Iterable[JobEntry], ceilings: Ceilings, now: float) -> tuple[list[Breach], list[Excess]]:
    """A lifetime counts from the job's submit. A user is a creator and an owner label together."""
    breaches, excess, users = list[Breach](), list[Excess](), dict[tuple[str, str, bool], list[JobEntry]]()
    for entry in {entry.name: entry for entry in entries if entry.active}.values():
        age = now - (entry.created or entry.started or now)
        if ceilings.lifetime and age > ceilings.lifetime:
            reason = f"It is {duration(age)} old, and {LIFETIME_TAG} is {duration(ceilings.lifetime)}."
            breaches.append(Breach(entry, reason))
        else:
            user = entry.creator, entry.label("dask_owner"), entry.by_person and bool(entry.creator)
            users.setdefault(user, []).append(entry)
    for (creator, owner, is_person), jobs in users.items():
        total = sum(entry.nodes for entry in jobs)
        over = total - (ceilings.nodes or total)
        if over > 0 and not is_person:
            excess.append(Excess(creator, owner, over))
            continue
        reason = f"Its user has {count(total, 'node')}, and {NODES_TAG} is {ceilings.nodes}."
        for entry in sorted(jobs, key=lambda entry: entry.created or 0, reverse=True):
            if over > 0:
                breaches.append(Breach(entry, reason))
                over -= entry.nodes
    return breaches, excess
