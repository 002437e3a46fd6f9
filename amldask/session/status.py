"""What a session runs, what it costs and why things ended, as the plain data that `status --json` prints."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from amldask.control import process
from amldask.control.dashboard import dashboard_link, tunnel_command
from amldask.jobs import poller
from amldask.model.job import ABSENT, ENDING_STATUSES, UNKNOWN, Job, State
from amldask.model.pool import Phase, Pool
from amldask.model.protocol import Workers
from amldask.model.words import count, duration
from amldask.session import stop
from amldask.session.session import Session
from amldask.store import kept
from amldask.store.record import KEPT_JOBS, Record

#: Seconds that `status` waits for a scheduler.
TIMEOUT = 10.0
#: A pool is pointed out once it has idled for this share of the idle limit while others work.
IDLING = 0.2


def describe(session: Session) -> dict[str, Any]:
    """As it was last observed."""
    gone, limits = session.scheduler == "gone" or not session.known_client, session.limits
    live = session.process or _shown(session) or session.scheduler == "up"
    return {
        "session": session.name,
        "owner": session.owner,
        "scheduler": None if gone else session.client.shown_address,
        "scheduler_state": session.scheduler,
        **links(None if gone else session),
        "state": UNKNOWN if session.error else "live" if live else "ended",
        "pools": pools(session),
        "limits": {
            **limits.model_dump(include={"idle_timeout", "held_timeout"}),
            "budget": limits.budget and str(limits.budget),
        },
        "node_hours": round(sum(job.hours(time.time()) for job in session.spending), 6),
        "kept_bytes": _kept_bytes(session),
        "notes": list(_notes(session)),
        **past(session.record, session.jobs.values()),
    }


def _kept_bytes(session: Session) -> int | None:
    if session.scheduler == "gone" and session.record:
        return kept.totals(session.name).nbytes
    return None if session.scheduler == UNKNOWN else session.snapshot.kept_bytes


def _shown(session: Session) -> list[Job]:
    return [job for job in session.live if job.status != ABSENT]


def pools(session: Session, asked_azure: bool = True) -> list[dict[str, Any]]:
    """Those with jobs or a target. Without Azure's word, those that the scheduler has ended are left out."""
    jobs = [job for job in _shown(session) if asked_azure or job.active]
    wanted = [pool.name for pool in session.pools.values() if pool.target.maximum and session.hosts]
    names = {name.lower(): name for name in (*(job.pool for job in jobs), *wanted)}
    return [
        _pool(session, session.pool(name), [j for j in jobs if j.is_in(key)], asked_azure)
        for key, name in names.items()
    ]


def links(session: Session | None) -> dict[str, str | None]:
    own = session and session.record and session.record.scheduler
    if not session or not own or not own.dashboard_port:
        return {"dashboard": None, "tunnel": None}
    port = own.dashboard_port
    return {"dashboard": dashboard_link(port), "tunnel": tunnel_command(port, session.client.host)}


def past(stored: Record | None, jobs: Collection[Job]) -> dict[str, Any]:
    """Why each job ended, and how the session's script did."""
    ended = sorted((job for job in jobs if job.reason), key=lambda job: job.ended or 0)[-KEPT_JOBS:]
    fields = ("name", "pool", "nodes", "ended", "node_hours", "reason", "detail")
    run = None
    if stored and stored.run:
        state = "running" if process.of_run(stored) else "lost" if stored.run.exit_code is None else "ended"
        run = {"script": stored.run.script, "state": state, "exit_code": stored.run.exit_code}
    elif last := max((job for job in jobs if job.script), key=lambda job: job.submitted, default=None):
        state = "running" if last.active else "lost" if last.exit_code is None else "ended"
        run = {"script": last.script, "state": state, "exit_code": last.exit_code}
    return {"history": [{key: getattr(job, key) for key in fields} for job in ended], "run": run}


def _pool(session: Session, pool: Pool, jobs: Sequence[Job], asked_azure: bool) -> dict[str, Any]:
    now, snapshot, counted = time.time(), session.snapshot, session.scheduler != UNKNOWN
    spent = [job for job in session.spending if job.is_in(pool.name)]
    hours, price = (
        sum(job.hours(now) for job in spent),
        pool.wanted.price or next((j.price for j in jobs), None),
    )
    limits = {} if pool.phase is Phase.ASLEEP and not jobs else dict(snapshot.countdown)
    if deadlines := list(filter(None, (pool.deadline, *(job.deadline for job in jobs)))):
        limits["lifetime"] = max(min(deadlines) - now, 0)
    nearest = min(limits, key=limits.__getitem__, default=None)
    states = dict.fromkeys(_state(session, job, asked_azure) for job in jobs)
    if pool.phase is Phase.ASLEEP and not any(job.active for job in jobs):
        states = {"asleep": None}
    empty = (
        "waiting for work"
        if pool.wanted.adaptive
        else "stalled"
        if pool.key in snapshot.obstacles
        else "replacing"
    )
    staying = [job for job in jobs if job.active and job.state is not State.DRAINING]
    target = sum(job.nodes for job in staying if session.serves(job) and session.scheduler != "gone")
    if session.hosts and pool.phase is not Phase.ASLEEP:
        target = max(target, pool.target.minimum + sum(j.nodes for j in staying if j.session != session.name))
    return {
        "pool": pool.name,
        "state": ", ".join(states) or empty,
        "nodes": sum(job.nodes for job in jobs),
        "target_nodes": target,
        "nodes_joined": sum(snapshot.workers_of(job).nodes for job in jobs) if counted else None,
        "workers": sum(snapshot.workers_of(job).count for job in jobs) if counted else None,
        "processes": pool.layout and pool.layout.processes,
        "threads": pool.layout and pool.layout.threads,
        "min_nodes": pool.target.minimum if pool.wanted.adaptive else None,
        "max_nodes": pool.target.maximum if pool.wanted.adaptive else None,
        "decision": snapshot.decisions.get(pool.key),
        "working_folder": _working_folder([snapshot.workers_of(job) for job in jobs]),
        "age": round(now - min((job.submitted for job in jobs), default=now)),
        "node_hours": round(hours, 4),
        "cost": price
        and {
            "amount": round(sum(j.hours(now) * (j.price or price).hourly for j in spent), 4),
            "currency": price.currency,
        },
        "next_limit": nearest and {"limit": nearest, "seconds": round(limits[nearest])},
        "jobs": [{"name": j.name, "status": j.status, "nodes": j.nodes, "link": j.link} for j in jobs],
    }


def _working_folder(jobs: Sequence[Workers]) -> dict[str, str | None] | None:
    """What the worst placed node can do with the caller's folder. None until a node has said."""
    for access in ("none", "read", "read and write"):
        for workers in [workers for workers in jobs if workers.folder == access]:
            return {"access": access, "problem": workers.folder_problem or None}
    return None


def _state(session: Session, job: Job, asked_azure: bool) -> str:
    workers = session.snapshot.workers_of(job)
    if job.status == UNKNOWN and asked_azure:
        return UNKNOWN
    if not job.active or job.state is State.DRAINING or job.status in ENDING_STATUSES:
        return "ending"
    if session.scheduler == "gone" or (session.known_client and not session.serves(job)):
        return "stale"
    if workers.empty:
        return "degraded"
    if workers.ready or (session.scheduler == UNKNOWN and job.status == "Running"):
        return "running"
    if job.status == UNKNOWN:
        return job.state.value
    return "starting" if job.status == "Running" else job.status.lower()


def _notes(session: Session) -> Iterator[str]:
    snapshot, name = session.snapshot, session.name
    if session.error:
        yield f"The state of its jobs is unknown. {session.error}"
    if session.scheduler == UNKNOWN:
        yield f"The workers cannot be counted. {session.scheduler_error}"
    if stale := [job for job in _shown(session) if _state(session, job, True) == "stale"]:
        jobs = count(len(stale), "job")
        yield f"The scheduler of {jobs} is gone. `amldask down --session {name}` ends what is left."
    if session.scheduler == "gone" and session.record:
        if stays := stop.what_stays(name):
            yield stays
        elif session.record.settings:
            yield f"`amldask scheduler-up --session {name}` resumes it, with its limits and its spend."
    for job in session.active():
        workers = snapshot.workers_of(job)
        if workers.empty and job.state is not State.LOST:
            which = f"node{'s' * (len(workers.empty) > 1)} {', '.join(map(str, workers.empty))}"
            yield (
                f"Job {job.name} of pool {job.pool} is billing without workers on {which}; see `amldask "
                f"logs --node {job.name}`."
            )
        if workers.warning:
            yield f"Pool {job.pool}: {workers.warning}"
    yield from poller.warnings(poller.compute_errors(session.backend, session.active()))
    idle, enough = snapshot.idle, min(600, IDLING * (snapshot.limits.idle_timeout or float("inf")))
    for pool, seconds in idle.items():
        if seconds - min(idle.values()) >= enough or (min(idle.values()) < 1 and seconds >= min(enough, 5)):
            yield (
                f"Pool {pool} has been idle for {duration(seconds)} while others work. `amldask down --pool "
                f"{pool}` ends it."
            )
    if session.hosts:
        yield from (
            f"Pool {key}: {why}" for key, why in snapshot.obstacles.items() if session.pools[key].target[1]
        )
    if snapshot.backend_error:
        yield f"The scheduler can replace no node while it cannot ask Azure. {snapshot.backend_error}"
    yield from snapshot.notes
    yield from snapshot.out_of_memory
    yield from filter(None, [snapshot.kept])


POOL_HEADINGS = ("Pool", "State", "Nodes", "Workers", "Age", "Node-hours", "Cost", "Next limit")


def pool_row(pool: dict[str, Any]) -> list[str]:
    """A pool's line in a table, in a terminal or a notebook."""
    cost, limit = pool["cost"], pool["next_limit"]
    bounds = f" ({pool['min_nodes']}-{pool['max_nodes']})" if pool["max_nodes"] else ""
    joined, unseen = pool["nodes_joined"], UNKNOWN if pool["workers"] is None else "-"
    conditions = {"idle": "if idle, ", "sleep": "if idle, ", "held": "if idle with results, "}
    what = conditions.get(limit["limit"]) if limit else ""
    when = limit and f"{'sleeps' if limit['limit'] == 'sleep' else 'ends'} in {duration(limit['seconds'])}"
    wanted = max(pool["nodes"], pool["target_nodes"])
    nodes = f"{UNKNOWN if joined is None else joined} of {wanted}" if wanted else "0"
    return [
        pool["pool"],
        pool["state"],
        f"{nodes}{bounds}",
        UNKNOWN if joined is None else f"{pool['workers']:,}",
        duration(pool["age"]),
        f"{pool['node_hours']:.2f}",
        f"{cost['amount']:.2f} {cost['currency']}" if cost else unseen,
        (f"{what}{when}" if what else f"{when} ({limit['limit']})") if limit else unseen,
    ]
