"""What the scheduler knows: the nodes that are connected, and its copy of the record, which it saves."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from amldask import backends
from amldask.errors import AmlDaskError
from amldask.model.job import Job, Reason, State
from amldask.model.pool import Phase, Pool
from amldask.model.protocol import Workers
from amldask.model.session import Limits
from amldask.node.layout import Layout
from amldask.store import record as records
from amldask.store import usage
from amldask.store.record import KEPT_JOBS, Record

if TYPE_CHECKING:
    from distributed.scheduler import WorkerState

log = logging.getLogger("amldask")
#: A node that is alive calls far more often than this.
SILENCE = 45.0


@dataclass(eq=False)
class Node:
    job: Job
    rank: int
    layout: Layout
    #: The Dask resources of each of its workers.
    offers: dict[str, float]
    death_timeout: float | None
    warning: str
    now: Callable[[], float]
    workers: set[WorkerState] = field(default_factory=set)
    #: The launcher's own word: its workers have started; they have all closed.
    ready: bool = False
    empty: bool = False
    had_workers: bool = False
    #: When it last called, had a task, and gained or lost a worker.
    heard: float = 0.0
    last_busy: float = 0.0
    changed: float = 0.0
    #: The launcher's connection, on which it waits for `wake`.
    comm: Any = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    #: Dials from the scheduler to its workers that are under way.
    probes: int = 0
    #: Whether it has yet to dial another node, and whether it is doing so now.
    must_dial: bool = True
    dialling: bool = False
    #: Processes that its kernel has killed for memory, as far as they are accounted for.
    kernel_kills: int | None = None

    def __post_init__(self) -> None:
        self.heard = self.last_busy = self.changed = self.now()

    @property
    def silent(self) -> bool:
        return bool(self.comm and self.comm.closed()) or self.now() - self.heard > SILENCE

    @property
    def whole(self) -> bool:
        return len(self.workers) >= self.layout.processes


class SessionState:
    def __init__(self, record: Record, clock: Callable[[], float] = time.time) -> None:
        self.record = record
        #: Every limit and every decision takes the time from here.
        self.now = clock
        #: Only `scheduler.pools` changes them.
        self.pools = record.pools
        self.limits = Limits.of(record.limits)
        every = records.all_jobs(record).values()
        self.jobs = {job.name: job for job in every if job.live or job.submitted >= record.created}
        #: By job and rank, and by worker address.
        self.nodes: dict[str, dict[int, Node]] = {}
        self.node_of: dict[str, Node] = {}
        #: When the session last did something that starts the idle timer again.
        self.active_at = self.now()
        #: When a task last ended, well or badly.
        self.finished_at = 0.0
        #: The session's key, for the private files of the jobs that the scheduler submits.
        self.key: str | None = None
        #: Jobs that the scheduler has yet to submit. Each keeps its name, so no retry makes a second.
        self.unsent: set[str] = set()
        #: When to make sure of each ended job by cancelling it.
        self.cancel_at: dict[str, float] = {}
        #: Of each job that has not ended. It is stored only then, so that a crash leaves no false share.
        self.busy_hours: dict[str, float] = {}
        #: Writes the session's files off the event loop. It has one thread, so that they keep their order.
        self.writer = ThreadPoolExecutor(1)
        self._unsaved_jobs: set[str] = set()
        self._unsaved_pools: set[str] = set()
        self._billing_until, self._save_error = 0.0, ""

    @cached_property
    def backend(self) -> backends.Backend:
        return backends.open_backend(self.record.workspace, self.record.credential)

    def is_own(self, session: str, owner: str) -> bool:
        """Other sessions may join the scheduler. Its limits hold for their jobs, and its targets do not."""
        return session == self.record.session and owner in ("", self.record.owner)

    def pool_of(self, job: Job) -> Pool | None:
        return self.pools.get(job.pool.lower()) if self.is_own(job.session, job.owner) else None

    def jobs_of(self, pool: Pool) -> list[Job]:
        named = (job for job in self.jobs.values() if job.is_in(pool.name))
        return [job for job in named if self.is_own(job.session, job.owner)]

    def pools_with_target(self) -> list[Pool]:
        """Those that have nodes or may get some."""
        return [pool for pool in self.pools.values() if pool.target.maximum and not pool.ended]

    def unsent_jobs(self) -> list[Job]:
        return [job for job in self.active() if job.name in self.unsent and job.state is State.REQUESTED]

    def is_waking(self, job: Job) -> bool:
        return bool((pool := self.pool_of(job)) and pool.phase is Phase.WAKING)

    def is_replacement(self, job: Job) -> bool:
        """Whether it comes only for a lost job, and not because somebody needs it."""
        return bool(job.replaces) and not self.is_waking(job)

    def staying(self, pool: Pool) -> int:
        """Its nodes that are not on their way out."""
        return sum(job.nodes for job in self.jobs_of(pool) if job.active and job.state is not State.DRAINING)

    def active(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.active]

    def nodes_of(self, job: Job) -> list[Node]:
        return list(self.nodes.get(job.name, {}).values())

    def workers_of(self, job: Job) -> list[WorkerState]:
        return [worker for node in self.nodes_of(job) for worker in node.workers]

    def summary(self, job: Job) -> Workers:
        nodes = self.nodes_of(job)
        empty = [n for n in nodes if n.had_workers and not n.workers and (n.empty or n.silent)]
        serving = [node for node in nodes if node not in empty]
        origins = (worker.extra["amldask"] for node in nodes for worker in node.workers)
        sharings = [origin["sharing"] for origin in origins if "sharing" in origin]
        worst = min(sharings, key=lambda sharing: (sharing["writable"], bool(sharing["mount"])), default=None)
        return Workers(
            folder=worst
            and ("read and write" if worst["writable"] else "read" if worst["mount"] else "none"),
            folder_problem=worst["problem"] if worst else "",
            count=sum(len(node.workers) for node in nodes),
            nodes=sum(bool(node.workers) for node in nodes),
            processes=next((node.layout.processes for node in nodes), None),
            ready=job.state is State.RUNNING and bool(serving) and all(node.whole for node in serving),
            empty=sorted(node.rank for node in empty),
            warning=next((node.warning for node in nodes if node.warning), ""),
        )

    def put(self, job: Job, state: State | None = None) -> None:
        """Adds the job or notes that it has changed, and moves it."""
        job.move(state or job.state)
        self.jobs[job.name] = job
        self._unsaved_jobs.add(job.name)

    def take(self, told: Job) -> None:
        """A job that a command has seen and that has not ended. A node may have come before the command."""
        if (job := self.jobs.get(told.name)) is None:
            self.put(told)
        else:
            job.owner = told.owner
            job.price = told.price
            job.replaceable = told.replaceable

    def put_pool(self, pool: Pool) -> None:
        self.pools[pool.key] = pool
        self._unsaved_pools.add(pool.key)

    def end(self, job: Job, reason: Reason, detail: str, cancel_in: float) -> None:
        nodes = self.nodes.pop(job.name, {}).values()
        job.end(reason, detail, self.now())
        job.busy_hours = self.busy_hours.pop(job.name, 0.0 if nodes else None)
        self.put(job)
        # A job that has no node cannot end itself, though a command that ends one also cancels it.
        self.cancel_at[job.name] = self.now() + (cancel_in if nodes or reason == "user" else 0)
        self.unsent.discard(job.name)
        for node in nodes:
            node.wake.set()

    def tidy(self) -> None:
        """Saves what has changed, notes until when the nodes bill, and folds the oldest jobs into sums."""
        now, starts = self.now(), [job.started for job in self.jobs.values() if job.started]
        if (
            starts and now + 1 >= self._billing_until
        ):  # A crash overcounts by 2 s or 1%, and a minute at most.
            self._billing_until = now + min(max((now - min(starts)) / 100, 2), 60)
            self.save(billing_until=self._billing_until)
        elif self._unsaved_jobs or self._unsaved_pools or self._save_error:
            self.save()
        final = [job for job in self.jobs.values() if not job.live and job.reason]
        for job in final[:-KEPT_JOBS]:
            blank = Job(name=f"{job.pool} {job.price}", pool=job.pool, price=job.price, state=State.FINAL)
            earlier = self.jobs.setdefault(blank.name, blank)
            earlier.busy_hours = (earlier.busy_hours or 0) + (job.busy_hours or 0)
            earlier.node_hours = earlier.hours(now) + self.jobs.pop(job.name).hours(now)
            self.cancel_at.pop(job.name, None)

    def save(self, billing_until: float | None = None) -> asyncio.Future[None]:
        """Off the event loop. A record or a log that was deleted is written again whole."""
        session = self.record.session
        if self._save_error:  # Whatever that write held is written again. Sums stand only for a lost log.
            self._unsaved_jobs |= {name for name, job in self.jobs.items() if job.session}
            self._unsaved_pools |= self.pools.keys()
        names = self._unsaved_jobs if usage.path(session).exists() else self.jobs.keys()
        jobs = [self.jobs[name].model_copy() for name in names if name in self.jobs]
        pools = [self.pools[key] for key in self._unsaved_pools]
        self._unsaved_jobs, self._unsaved_pools = set(), set()
        changes_record = bool(pools or jobs or not billing_until)
        live = {name: job.model_copy() for name, job in self.jobs.items() if changes_record and job.live}
        whole = self.record.model_copy(update={"jobs": live, "pools": dict(self.pools)})

        def change(stored: Record) -> None:
            records.put(stored, pools, jobs)
            stored.ended, stored.limits, stored.code = None, whole.limits, whole.code

        def write() -> None:
            try:
                if changes_record:
                    usage.path(session).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                    records.edit(session, change, whole)
                usage.append(session, [], billing_until)
                self._save_error = ""
            except (AmlDaskError, OSError) as error:
                if str(error) != self._save_error:
                    log.warning("%s", error)
                self._save_error = str(error)

        return asyncio.wrap_future(self.writer.submit(write))
