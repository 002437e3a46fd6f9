"""What some jobs took and cost: the line with which a run or a session ends."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from amldask.model.job import Job
from amldask.model.words import amount, duration


class Account(NamedTuple):
    #: From the first submit to the last end.
    seconds: float
    node_hours: float
    #: By currency, at list prices, and the node-hours that this leaves out.
    costs: dict[str, float]
    unpriced: float
    #: The share of the node-hours in which threads had tasks. None where too few of them were measured.
    busy: float | None

    @classmethod
    def of(cls, jobs: Collection[Job], now: float) -> Account:
        named = [job for job in jobs if job.session] or jobs  # The others are sums of earlier jobs.
        first = min((job.submitted for job in named), default=now)
        last = max((job.ended or now for job in named), default=now)
        hours, costs = sum(job.hours(now) for job in jobs), dict[str, float]()
        for job in jobs:
            if price := job.price:
                costs[price.currency] = costs.get(price.currency, 0) + job.hours(now) * price.hourly
        unpriced = sum(job.hours(now) for job in jobs if not job.price)
        measured = sum(job.hours(now) for job in jobs if job.busy_hours is not None)
        busy = sum(job.busy_hours or 0 for job in jobs) / measured if measured > 0.9 * hours else None
        return cls(max(last - first, 0), hours, costs, unpriced, busy and min(busy, 1))

    def cost(self, local: bool = False) -> str:
        money = " and ".join(f"{amount(value)} {currency}" for currency, value in self.costs.items())
        if money:
            return f"{'over' if self.unpriced else 'about'} {money}"
        return "no cost" if local or not self.node_hours else "cost unknown"


def closing_line(subject: str, jobs: Collection[Job], now: float, local: bool = False) -> str:
    """Such as "Session s: 12m4s, 0.40 node-hours, about 0.04 USD, workers busy for 63% of it."."""
    account = Account.of(jobs, now)
    parts = [duration(account.seconds), f"{amount(account.node_hours)} node-hours", account.cost(local)]
    if account.busy is not None:
        parts.append(f"workers busy for {account.busy:.0%} of it")
    elif account.node_hours:
        parts.append("busy share unknown")
    return f"{subject}: {', '.join(parts)}."
