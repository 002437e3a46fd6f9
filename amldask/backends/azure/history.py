"""Everyone's Dask jobs as Azure has recorded them, and what their nodes cost.

They are read as plain JSON, a page at a time: the SDK's objects take far longer to make than to fetch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from typing import NamedTuple

from amldask.backends.azure.arm import Arm, Json, visible
from amldask.backends.azure.compute import list_price
from amldask.backends.base import labelled
from amldask.model.job import ENDING_STATUSES, FINAL_STATUSES, Job, Price

TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.\d+)?(?:Z|([+-]\d\d:\d\d))?")


class JobEntry(NamedTuple):
    """One job. Anyone may have written its texts."""

    name: str
    status: str
    nodes: int
    #: Whom Azure recorded: a person's display name, which is not unique, or an application's id.
    creator: str
    by_person: bool
    #: Its tags, and over them its properties, which nobody can edit.
    labels: dict[str, str]
    #: Its compute, or else the VM size of its serverless nodes.
    compute: str
    size: str
    created: float | None
    #: Azure does not document these two, and may leave them out.
    started: float | None
    ended: float | None

    @property
    def active(self) -> bool:
        return self.status not in (*FINAL_STATUSES, *ENDING_STATUSES)

    def label(self, key: str) -> str:
        return self.labels.get(key, "")


def entries(arm: Arm) -> Iterator[JobEntry]:
    """The command jobs that have the tag `dask_session`, archived ones too, from one listing."""
    before: set[str] = set()
    for page in arm.pages(arm.access.workspace.resource_id, "jobs", tag="dask_session", listViewType="All"):
        for job in page:
            fields = job.get("properties") or {}
            ours = fields.get("jobType") == "Command" and "dask_session" in (fields.get("tags") or {})
            if ours and job["name"] not in before:  # A new job pushes older ones on to the next page.
                yield _entry(job["name"], fields, job.get("systemData") or {})
        before = {job["name"] for job in page}


def job_of(resource: Json) -> Job:
    """One job, as a backend gives it."""
    fields = dict(resource.get("properties") or {})
    fields["tags"] = fields.get("tags") or {}
    entry = _entry(resource["name"], fields, resource.get("systemData") or {})
    return labelled(entry.name, entry.status, entry.nodes, entry.labels, entry.created)


def _entry(name: str, fields: Json, system: Json) -> JobEntry:
    properties, resources = fields.get("properties") or {}, fields.get("resources") or {}
    nodes = str(resources.get("instanceCount"))
    return JobEntry(
        name=name,
        status=fields.get("status") or "Unknown",
        nodes=int(nodes) if nodes.isdecimal() else 1,
        creator=system.get("createdBy") or "",
        by_person=system.get("createdByType") == "User",
        labels={key: str(value or "") for key, value in (fields["tags"] | properties).items()},
        compute=(fields.get("computeId") or "").rpartition("/")[2],
        size=resources.get("instanceType") or "",
        created=_time(system.get("createdAt")),
        started=_time(properties.get("StartTimeUtc")),
        ended=_time(properties.get("EndTimeUtc")),
    )


def _time(text: object) -> float | None:
    """A time with no zone is in UTC. .NET writes the year 1 for none."""
    if found := TIME.fullmatch(str(text)):
        with suppress(ValueError):
            moment = datetime.fromisoformat(f"{found[1]}T{found[2]}{found[4] or '+00:00'}")
            if moment > datetime(2000, 1, 1, tzinfo=timezone.utc):
                return moment.timestamp() + float(found[3] or 0)
    return None


class Prices:
    """Today's list prices, of the sizes that the computes have today."""

    def __init__(self, arm: Arm) -> None:
        self.arm, self.workspace = arm, arm.access.workspace

    def of(self, entry: JobEntry) -> Price | None:
        size = self._sizes.get(entry.compute.lower(), "") if entry.compute else entry.size
        return self._prices.get(size.lower())

    @cached_property
    def _sizes(self) -> dict[str, str]:
        computes = visible(lambda: self.arm.items(self.workspace.resource_id, "computes")) or []
        return {
            each["name"].lower(): (each["properties"].get("properties") or {}).get("vmSize") or ""
            for each in computes
        }

    @cached_property
    def _prices(self) -> dict[str, Price | None]:
        """They belong to the subscription, which a resource-group role may not read."""
        provider = f"/subscriptions/{self.workspace.subscription}/providers/Microsoft.MachineLearningServices"
        region = f"{provider}/locations/{self.arm.get(self.workspace.resource_id)['location']}"
        sizes = visible(lambda: self.arm.items(region, "vmSizes")) or []
        return {each["name"].lower(): list_price(each.get("estimatedVMPrices")) for each in sizes}
