"""Node-hours and money."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from amldask.settings.values import NODE_HOURS, Budget


class Price(NamedTuple):
    """The list price of one node for an hour."""

    hourly: float
    currency: str


class Usage(NamedTuple):
    node_hours: float
    #: Nodes that are billing now.
    nodes: int
    price: Price | None

    def weight(self, unit: str) -> float:
        """What one of its node-hours counts in a budget's unit."""
        if unit == NODE_HOURS:
            return 1.0
        return self.price.hourly if self.price and self.price.currency == unit else 0.0


def budget_left(budget: Budget, usages: Iterable[Usage]) -> float:
    return budget.amount - sum(usage.node_hours * usage.weight(budget.unit) for usage in usages)


def seconds_to_budget(budget: Budget, usages: list[Usage]) -> float | None:
    """How long the budget lasts at the present rate, or None while nothing bills."""
    rate = sum(usage.nodes * usage.weight(budget.unit) for usage in usages)
    return max(0.0, budget_left(budget, usages) / rate * 3600) if rate else None
