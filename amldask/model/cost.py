"""Node-hours and money."""

from __future__ import annotations

from collections.abc import Collection

from amldask.model.job import Job, Price
from amldask.settings.values import NODE_HOURS, Budget


def weight(price: Price | None, unit: str) -> float:
    """What a node-hour counts in a budget's unit; 0 if that is not known."""
    if unit == NODE_HOURS:
        return 1.0
    return price.hourly if price and price.currency == unit else 0.0


def budget_left(budget: Budget, jobs: Collection[Job], now: float) -> float:
    return budget.amount - sum(job.hours(now) * weight(job.price, budget.unit) for job in jobs)


def seconds_to_budget(budget: Budget, jobs: Collection[Job], now: float) -> float | None:
    """How long the budget lasts at the present rate, or None while nothing bills."""
    rate = sum(job.nodes * weight(job.price, budget.unit) for job in jobs if job.started)
    return max(0.0, budget_left(budget, jobs, now) / rate * 3600) if rate else None


def unpriced(budget: Budget | None, pool: str, price: Price | None) -> str | None:
    """Why the budget cannot count this pool's nodes, if so."""
    if budget is None or weight(price, budget.unit):
        return None
    known = f"is in {price.currency}, so in {budget.unit} it is not known" if price else "is not known"
    return (
        f"The budget is in {budget.unit}, but the price of pool {pool} {known}. "
        "Give the budget in node-hours, such as --budget 40node-hours."
    )


def refusal(
    budget: Budget | None, jobs: Collection[Job], pool: str, price: Price | None, now: float
) -> str | None:
    """Why the budget allows this pool no new job, if so."""
    if budget and budget_left(budget, jobs, now) <= 0:
        return f"The session's budget of {budget} is spent. Raise it with `amldask scheduler-up --budget`."
    return unpriced(budget, pool, price)
