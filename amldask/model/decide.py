"""The one decision that sizes every pool: its target and its jobs go in, and what to do comes out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from amldask.model import cost, policy
from amldask.model.job import Job, State
from amldask.model.pool import Phase, Pool
from amldask.model.words import count
from amldask.settings.values import Budget

LIFETIME_OVER = "The pool's lifetime is over."
OVER_CEILING = "More nodes would pass a ceiling: limits.nodes, or the tag amldask-max-nodes."


@dataclass(frozen=True)
class Allowance:
    """What the budget and the ceilings let a pool buy now."""

    #: Why it may buy nothing.
    refusal: str | None = None
    #: In nodes. None if there is no ceiling.
    room: int | None = None

    def refuses(self, nodes: int) -> str | None:
        is_over = self.room is not None and nodes > self.room
        return self.refusal or (OVER_CEILING if is_over else None)


@dataclass(frozen=True)
class Decision:
    #: For each new job, its nodes and the lineage of the lost job that it replaces.
    submit: tuple[tuple[int, str | None], ...] = ()
    #: Jobs to empty and then end, and jobs to end before they have joined.
    drain: tuple[str, ...] = ()
    cancel: tuple[str, ...] = ()
    reason: str = ""
    #: Why the pool cannot reach its target, or could buy no node if it had to.
    obstacle: str | None = None


def decide(
    pool: Pool,
    jobs: Sequence[Job],
    now: float,
    allowance: Allowance,
    load: policy.PoolView | None = None,
) -> Decision:
    """`jobs` are the pool's; those that were lost may get replacements of their shape.

    `load` is an adaptive pool's work, without which it gets only its minimum.
    """
    if pool.ended or (pool.deadline and now >= pool.deadline):
        return Decision(obstacle=pool.end_detail or LIFETIME_OVER)
    if pool.phase is Phase.DRAINING:
        return Decision()
    obstacle = allowance.refusal or pool.given_up
    active = [job for job in jobs if job.active]
    have = sum(job.nodes for job in active)
    if pool.wanted.adaptive and load:
        decision = _follow_load(pool, jobs, load, obstacle)
    elif have > pool.target.maximum and not pool.wanted.adaptive:
        return _shrink(pool, active)
    elif pool.phase is Phase.ASLEEP:
        return Decision(obstacle=obstacle)
    else:
        decision = _fill(pool, jobs, pool.target.minimum - have)
    allowed: list[tuple[int, str | None]] = []
    for job in () if obstacle else decision.submit:
        if obstacle := allowance.refuses(job[0] + sum(nodes for nodes, _ in allowed)):
            break
        allowed.append(job)
    reason = (
        f"Buying nothing: {obstacle}" if decision.submit and obstacle and not allowed else decision.reason
    )
    return replace(decision, submit=tuple(allowed), reason=reason, obstacle=obstacle)


def _follow_load(pool: Pool, jobs: Sequence[Job], load: policy.PoolView, obstacle: str | None) -> Decision:
    # Nodes in larger jobs, from before the pool was adaptive, stay.
    whole = sum(job.nodes for job in jobs if job.active and job.nodes > 1)
    minimum, maximum = (max(bound - whole, 0) for bound in pool.target)
    halted = (
        "the session is idle, so the pool waits for the next task" if pool.phase is Phase.ASLEEP else obstacle
    )
    step = policy.decide(replace(load, minimum=minimum, maximum=maximum, crashes=pool.crashes, halted=halted))
    # With no work, a node only keeps the minimum up, and so replaces one.
    lineage = None if load.work else next((job.lineage for job in lost_jobs(jobs)), None)
    return Decision(((1, lineage),) * step.buy, step.drain, step.cancel, step.reason)


def allowance_for(
    pool: Pool, budget: Budget | None, spending: Collection[Job], room: int | None, now: float
) -> Allowance:
    """`spending` are the jobs that the budget counts."""
    compute, price = pool.source
    return Allowance(cost.refusal(budget, spending, compute or pool.name, price, now), room)


def _fill(pool: Pool, jobs: Sequence[Job], missing: int) -> Decision:
    if missing <= 0:
        return Decision()
    reason = f"Buying {count(missing, 'node')}: the pool's target is {pool.target.minimum}."
    submit: list[tuple[int, str | None]] = []
    present = {job.lineage for job in jobs if job.active}
    for lineage, nodes in (pool.slept | {job.lineage: job.nodes for job in lost_jobs(jobs)}).items():
        if nodes <= missing and lineage not in present:
            submit.append((nodes, lineage))
            missing -= nodes
    if missing:
        submit += [(1, None)] * missing if pool.wanted.one_node_jobs else [(missing, None)]
    if pool.crashes and not any(job.state is State.RUNNING for job in jobs):  # One must join first.
        submit = [] if any(job.active for job in jobs) else submit[:1]
    return Decision(tuple(submit), reason=reason if submit else "")


def lost_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Those that have had no replacement, the latest first."""
    last = {job.lineage: job for job in sorted(jobs, key=lambda job: (job.active, job.submitted))}
    lost = [job for job in last.values() if job.reason in ("failure", "eviction") and job.replaceable]
    return sorted(lost, key=lambda job: -(job.ended or 0))


def _shrink(pool: Pool, active: Sequence[Job]) -> Decision:
    """Azure ML ends only whole jobs. Those with no workers go first, then the newest."""
    staying = [job for job in active if job.state is not State.DRAINING]
    have, wanted = sum(job.nodes for job in staying), pool.target.maximum
    staying.sort(key=lambda job: (job.state is State.RUNNING, -job.submitted))
    names = _adding_up({job.name: job.nodes for job in staying}, max(have - wanted, 0))
    if names is not None:
        return Decision(drain=tuple(names), reason=f"The pool was shrunk to {wanted}." if names else "")
    return Decision(
        obstacle=f"Pool {pool.name} cannot go from {have} to {count(wanted, 'node')}: Azure ML ends only "
        f"whole jobs, and it has {' + '.join(str(job.nodes) for job in staying)} nodes in "
        f"{count(len(staying), 'job')}. To keep its data, ask for {have + wanted} and then for {wanted}; "
        "or let it scale, with --min-nodes and --max-nodes."
    )


def _adding_up(nodes: Mapping[str, int], total: int) -> list[str] | None:
    """Jobs that hold exactly `total` nodes, preferring those listed first, or None if no choice does."""
    choices: dict[int, list[str]] = {0: []}
    for name, size in nodes.items():
        for reached, chosen in list(choices.items()):
            if reached + size <= total and reached + size not in choices:
                choices[reached + size] = [*chosen, name]
    return choices.get(total)
