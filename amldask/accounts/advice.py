"""What a session's own figures suggest for the next one. Each sentence gives the figure that it rests on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from amldask.accounts.forecast import PAUSE, Choice, Usage, cheapest
from amldask.accounts.measured import Measured
from amldask.backends.base import Compute
from amldask.model.account import Account
from amldask.model.words import amount, count, duration
from amldask.store.timeline import Stretch

#: Shares of a pool's node-hours that are worth a remark: with no task at all, and with every thread busy.
IDLE, FULL = 0.5, 0.8
#: Seconds with no task that no setting could have saved, as a node takes about that long to come back.
BRIEF = 300.0


def advise(measured: Measured, now: float) -> list[str]:
    jobs = measured.jobs
    stretches = measured.stretches
    advice = []
    for pool in dict.fromkeys(name for stretch in stretches for name in stretch.pools):
        if choice := choose(measured, pool, now):
            advice.append(_for_choice(measured, pool, choice, now))
        advice += _for_pool(pool, stretches, any(task.pool == pool for task in measured.trace))
    if evicted := [job for job in jobs if job.reason == "eviction"]:
        advice.append(
            f"Evictions ended {count(len(evicted), 'job')}, and with that any work in progress there. "
            "Dedicated nodes are not evicted."
        )
    if not stretches:
        return [*advice, "No load was measured, so there is no advice on sizes."]
    return advice or ["These figures suggest no change."]


def choose(measured: Measured, pool: str, now: float) -> Choice | None:
    """None for a pool that ran no task."""
    names = {name for stretch in measured.stretches for name in stretch.pools}
    usages = {name: Usage.of(name, measured.stretches) for name in names}
    if not (usages[pool].threads and any(step.pool == pool for step in measured.trace)):
        return None
    price = next((job.price for job in measured.jobs if job.is_in(pool)), None)
    unread = Compute(pool, "", price=price)
    own = next((compute for compute in measured.computes if compute.name.lower() == pool), unread)
    traced = sum(step.seconds for step in measured.trace)
    scale = max(sum(kind.computing for kind in measured.times.kinds.values()) / (traced or 1), 1)
    seconds = _billed_seconds(measured, pool, now)
    return cheapest(pool, own, measured.computes, usages, measured.trace, scale, seconds)


def _billed_seconds(measured: Measured, pool: str, now: float) -> float:
    """How long the pool had nodes."""
    hours = sum(job.hours(now) for job in measured.jobs if job.is_in(pool))
    seen = sum(stretch.end - stretch.start for stretch in measured.stretches if pool in stretch.pools)
    return max(seen, hours * 3600 / Usage.of(pool, measured.stretches).nodes)


def _for_choice(measured: Measured, pool: str, choice: Choice, now: float) -> str:
    compute = choice.compute
    seconds = Account.of(measured.jobs, now).seconds
    had = Account.of([job for job in measured.jobs if job.is_in(pool)], now)
    hours = choice.nodes * (_billed_seconds(measured, pool, now) + choice.extra_seconds) / 3600
    cost, spent = f"{amount(hours)} node-hours", f"{amount(had.node_hours)} node-hours"
    if compute.price and had.costs:
        cost = f"{amount(hours * compute.price.hourly)} {compute.price.currency}"
        spent = had.cost()
    size = f" ({compute.size})" if compute.size else ""
    return (
        f"For the work of pool {pool}, the cheapest choice that is about as fast is "
        f"{count(choice.nodes, 'node')} of {compute.name}{size}. If cores are equally fast, expect "
        f"{duration(seconds + choice.extra_seconds)} and {cost}. This run took {duration(seconds)} and "
        f"{spent}, on up to {count(Usage.of(pool, measured.stretches).nodes, 'node')}."
    )


def _for_pool(pool: str, stretches: Sequence[Stretch], ran_tasks: bool) -> Iterator[str]:
    """The stretches are samples, which miss brief tasks."""
    loads = [(each.end - each.start, each.pools[pool]) for each in stretches if pool in each.pools]
    total = sum(seconds * load.nodes for seconds, load in loads)
    work = max(load.work_nodes for _, load in loads)
    fullest = max(load.memory_share for _, load in loads)
    idle = [(seconds, load) for seconds, load in loads if not load.work_nodes]
    idle_share = sum(seconds * load.nodes for seconds, load in idle) / total
    full = sum(s * load.nodes for s, load in loads if load.busy_threads > 0.95 * load.threads) / total
    if not work and not ran_tasks:
        yield f"No task was seen on pool {pool}, so it may not have been needed."
    if work and idle_share > IDLE and (seconds := sum(seconds for seconds, _ in idle)) > BRIEF:
        yield (
            f"Pool {pool} had no task for {duration(seconds)}, {idle_share:.0%} of its node-hours. With "
            "--sleep-after it would keep its results and release its nodes; with --max-nodes it would "
            "scale with the work."
        )
    if full > FULL:
        yield f"Pool {pool} had every thread busy for {full:.0%} of its node-hours. More nodes may be faster."
    if fullest >= PAUSE:
        yield (
            f"A worker of pool {pool} reached {fullest:.0%} of its memory limit, and Dask pauses one at "
            f"{PAUSE:.0%}. Use smaller chunks, fewer workers on each node (--nworkers), or a larger VM size."
        )
