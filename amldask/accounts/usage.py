"""Adds up node-hours and cost over a period. It keeps one sum for each row, and no job."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from amldask.backends.azure.history import JobEntry
from amldask.errors import AmlDaskError, excerpt, printable
from amldask.model.job import FINAL_STATUSES, Price
from amldask.model.words import count

DAY = 86400
#: A job in one of these that has no start time has simply had no node.
WAITING = ("NotStarted", "Starting", "Provisioning", "Preparing", "Queued")
NO_KEY = "(none)"
BESIDES = (
    "Cost is today's list price of a dedicated node. Azure also bills for nodes as they boot and until their "
    "cluster releases them, and for ComputeInstances, image builds, disks, storage, the registry and the "
    "network. Steps inside pipelines are not covered."
)


class Period(NamedTuple):
    start: float
    end: float

    @classmethod
    def of(cls, since: str | None, until: str | None) -> Period:
        """Both days belong to it, in UTC."""
        period = cls(
            -math.inf if since is None else _day("--since", since),
            math.inf if until is None else _day("--until", until) + DAY,
        )
        if period.start >= period.end:
            raise AmlDaskError(f"--since {since} is after --until {until}. Swap them.")
        return period


def _day(flag: str, text: str) -> float:
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp()
    raise AmlDaskError(f"{flag}: cannot use the value {excerpt(text)}: give a date as YYYY-MM-DD.")


def grouping(by: str) -> Callable[[JobEntry], str]:
    if by == "user":
        return lambda entry: entry.creator
    if by == "pool":  # Azure ignores the case of a compute's name.
        return lambda entry: (entry.label("dask_pool") or entry.compute).lower()
    if by == "session":
        return lambda entry: entry.label("dask_session")
    if by.startswith("tag:") and by[4:]:
        return lambda entry: entry.label(by[4:])
    raise AmlDaskError(f"--by: cannot use the value {excerpt(by)}: give user, pool, session or tag:KEY.")


@dataclass(slots=True)
class Sum:
    jobs: int = 0
    #: Of those, the ones that lack a start or an end, and so add no node-hours.
    jobs_without_times: int = 0
    node_hours: float = 0
    #: Of those, the ones that `cost` leaves out.
    unpriced_node_hours: float = 0
    cost: float = 0
    currency: str | None = None
    owners: set[str] = field(default_factory=set)

    def add(self, hours: float | None, price: Price | None) -> None:
        self.jobs += 1
        self.jobs_without_times += hours is None
        self.node_hours += hours or 0
        if price and self.currency in (None, price.currency):
            self.cost, self.currency = self.cost + (hours or 0) * price.hourly, price.currency
        else:
            self.unpriced_node_hours += hours or 0

    def plain(self) -> dict[str, Any]:
        return {
            "jobs": self.jobs,
            "node_hours": round(self.node_hours, 6),
            "cost": self.currency and {"amount": round(self.cost, 6), "currency": self.currency},
            "jobs_without_times": self.jobs_without_times,
            "unpriced_node_hours": round(self.unpriced_node_hours, 6),
        }


def add_up(
    entries: Iterable[JobEntry],
    key_of: Callable[[JobEntry], str],
    price_of: Callable[[JobEntry], Price | None],
    period: Period,
    now: float,
) -> dict[str, Any]:
    """What `usage --json` prints. The dearest row comes first."""
    sums, total = dict[str, Sum](), Sum()
    for entry in entries:
        hours: float | None
        if span := _span(entry, now):
            seconds = min(span[1], period.end) - max(span[0], period.start)
            inside, hours = seconds > 0 or period.start <= span[0] < period.end, entry.nodes * seconds / 3600
        else:
            first = entry.started or entry.created or entry.ended or now
            last = max(entry.ended or first, first) if entry.status in FINAL_STATUSES else now
            inside = first < period.end and last >= period.start
            hours = 0.0 if entry.status in WAITING else None
        if inside:
            row, price = sums.setdefault(key_of(entry) or NO_KEY, Sum()), price_of(entry)
            row.owners.update(filter(None, [entry.label("dask_owner")]))
            row.add(hours, price)
            total.add(hours, price)
    ordered = sorted(sums.items(), key=lambda item: (-item[1].cost, -item[1].node_hours, item[0]))
    rows = [{"key": key, "owners": sorted(row.owners), **row.plain()} for key, row in ordered]
    return {"rows": rows, "total": total.plain(), "notes": list(_notes(total))}


def _span(entry: JobEntry, now: float) -> tuple[float, float] | None:
    """From when to when it had nodes, if Azure says."""
    if not entry.started:
        return None
    if entry.status not in FINAL_STATUSES:  # An end that it has is that of an attempt before a pre-emption.
        return min(entry.started, now), now
    return (entry.started, entry.ended) if entry.ended and entry.ended >= entry.started else None


def _notes(total: Sum) -> Iterator[str]:
    if total.jobs_without_times:
        yield (
            f"Azure gives no start or no end time for {count(total.jobs_without_times, 'job')}, counted here "
            "with no node-hours. A job that ended while it was queued has no start."
        )
    if total.unpriced_node_hours:
        yield (
            f"The cost leaves out {total.unpriced_node_hours:,.2f} node-hours whose price is unknown: their "
            "compute is gone, or you lack Reader on the subscription."
        )
    yield BESIDES


def as_csv(rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    # Every text is quoted, since a spreadsheet may split at semicolons or tabs too.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    numbers = ("jobs_without_times", "unpriced_node_hours")
    text.write(",".join(("key", "owners", "jobs", "node_hours", "cost", "currency", *numbers)) + "\n")
    for row in rows:
        cost = row["cost"] or {"amount": "", "currency": ""}
        texts = map(_inert, (row["key"], " ".join(row["owners"])))
        sums = (row["jobs"], row["node_hours"], cost["amount"], _inert(cost["currency"]))
        writer.writerow([*texts, *sums, *(row[key] for key in numbers)])
    return text.getvalue()


def _inert(text: str) -> str:
    """An apostrophe goes before whatever a spreadsheet could take for the start of a formula."""
    return re.sub(r"(^|[;,])(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", " ".join(printable(text).split()))
