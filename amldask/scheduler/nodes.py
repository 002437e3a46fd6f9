"""Lets nodes in and follows their workers. The launcher on each node is the other party."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import Scheduler, WorkerState

from amldask.control.ports import blocked_flow, probe
from amldask.model import cost
from amldask.model.job import Job, State
from amldask.model.words import duration
from amldask.node.layout import Layout
from amldask.node.messages import JoinRequest, WatchReply
from amldask.scheduler import dask_internals
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.state import Node

log = logging.getLogger("amldask")
DIAL_TIMEOUT = 5.0
#: Seconds that nodes may take to start their workers.
START_TIME = 300.0
#: Seconds for a nanny to replace a worker.
RETURN_TIME = 120.0


class Nodes(SchedulerPlugin):
    name = "amldask"

    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        #: Workers, ours or not, that cannot be dialled.
        self.unreachable: dict[str, str] = {}
        #: For each pool, recent times from submit to join.
        self.arrivals: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=15))
        scheduler.add_plugin(self)
        scheduler.handlers.update(amldask_join=self.join, amldask_watch=self.watch)

    async def join(self, job: str, rank: int, about: JoinRequest) -> WatchReply:
        if about["scheduler_id"] != self.scheduler.id:
            return {"stop": "Another scheduler now has this address; not joining it."}
        joining = self.state.jobs.get(job) or self._adopt(job, about)
        if earlier := self.state.nodes.get(job, {}).get(rank):  # Azure restarted the job unnoticed.
            await self.scheduler.drop_workers(list(earlier.workers))
        if not joining.active:
            log.info("Turned away node %s of job %s: %s", rank, job, joining.detail)
            return {"stop": joining.detail}
        layout, offers = Layout(*about["layout"]), dict(about["resources"])
        node = Node(joining, rank, layout, offers, about["death_timeout"], about["warning"], self.state.now)
        self.state.nodes.setdefault(job, {})[rank] = node
        self._start(joining, self.state.now() - about["uptime"])
        self.scheduler.pools.node_joined(joining, layout, offers)
        if about["warning"] and rank == 0:
            self.scheduler.warn(f"Pool {joining.pool}: {about['warning']}")
        return {}

    def _adopt(self, name: str, about: JoinRequest) -> Job:
        """A job from a rendered file. It counts toward its pool's target for as long as it lasts."""
        state, known = self.state, self.state.pools.get(about["pool"].lower())
        job = Job(
            name=name,
            session=about["session"],
            pool=about["pool"],
            nodes=about["nodes"],
            scheduler=self.scheduler.address,
            submitted=state.now(),
            deadline=about["deadline"],
            price=known.wanted.price if known else None,
        )
        self.scheduler.pools.add_job(job)
        pool = state.pool_of(job)
        spent = cost.refusal(state.limits.budget, state.jobs.values(), job.pool, job.price, state.now())
        if refusal := (pool and pool.end_detail) or spent:
            self.scheduler.end_jobs([job], "user", f"It came after its pool had ended. {refusal}")
        return job

    def _start(self, job: Job, booted: float) -> None:
        if job.state is not State.STARTING:
            job.started, job.first_lost = job.started or booted, None
            self.state.put(job, None if job.state is State.DRAINING else State.STARTING)

    async def watch(
        self,
        comm: Any,
        job: str,
        rank: int,
        scheduler_id: str,
        ready: bool,
        empty: bool,
        dialled: tuple[str, bool] | None,
        wait: float,
    ) -> WatchReply:
        """A node's long poll: the answer comes after `wait`, or as soon as there is something to do."""
        node, known = self.state.nodes.get(job, {}).get(rank), self.state.jobs.get(job)
        if scheduler_id != self.scheduler.id or not node:
            return {"stop": (known and known.detail) or "The scheduler does not know this node."}
        if comm is not node.comm and not comm.closed():
            dask_internals.on_close(comm, partial(self._hung_up, node, comm))
            node.job.first_lost = None if node.job.first_lost == rank else node.job.first_lost
        node.comm, node.heard, node.empty, node.dialling = comm, self.state.now(), empty, False
        if node.job.state is State.LOST:
            self._start(node.job, self.state.now())
        if ready and not node.ready:
            node.ready = True
            for other in filter(lambda other: other.must_dial, self._all()):
                other.wake.set()
        if dialled and not dialled[1] and dialled[0] in self.scheduler.workers:
            self._blocked(node.job, blocked_flow("one node", "a worker on another", dialled[0], "no answer"))
        for last_chance in (False, True):
            node.wake.clear()
            if not node.job.active:
                return {"stop": node.job.detail}
            if node.ready and node.must_dial and (peer := self._peer(node)):
                node.must_dial, node.dialling = False, True
                return {"dial": peer}
            self._run_if_ready(node.job)
            if not last_chance:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(node.wake.wait(), wait)
        return {"carry_on": True}

    def _hung_up(self, node: Node, comm: Any) -> None:
        """When one node dies Azure ends the others, and its own account does not say which it was."""
        if node.comm is comm and node.job.first_lost is None:
            node.job.first_lost = node.rank

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        added, node = scheduler.workers[worker], None
        if origin := added.extra.get("amldask"):
            if not (
                node := self.state.nodes.get(origin["job"], {}).get(origin["rank"])
            ):  # It has just ended.
                self.scheduler.spawn(self.scheduler.drop_workers([added]))
                return
            self.state.node_of[worker] = node
            node.workers.add(added)
            if not node.had_workers:
                self.scheduler.spawn(self.scheduler.out_of_memory.count_kills(node, added))
            node.had_workers, node.last_busy, node.probes = True, self.state.now(), node.probes + 1
        self.scheduler.spawn(self._dial_back(added, node))

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self.unreachable.pop(worker, None)
        if node := self.state.node_of.pop(worker, None):
            node.workers, node.changed = (
                {each for each in node.workers if each.address != worker},
                self.state.now(),
            )

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "processing" and finish in ("memory", "erred") and (worker := details.get("worker")):
            self.state.active_at = self.state.finished_at = self.state.now()
            if node := self.state.node_of.get(worker):
                node.last_busy = self.state.active_at
                self.scheduler.pools.task_finished(node.job)

    def check_workerless(self) -> None:
        """A job with no worker is lost if its nodes are silent too, and is otherwise billing for nothing."""
        for job in self.state.active():
            nodes = self.state.nodes_of(job)
            if job.state not in (State.STARTING, State.RUNNING) or any(node.workers for node in nodes):
                continue
            seconds = self.state.now() - max((node.changed for node in nodes), default=0)
            if all(node.silent for node in nodes):
                job.stop_billing(self.state.now())
                self.state.put(job, State.LOST)
            elif len(nodes) >= job.nodes and all(node.empty or node.silent for node in nodes):
                self.scheduler.end_jobs([job], "failure", "It had no worker left.")
            elif seconds > max(nodes[0].death_timeout or 0, START_TIME):
                self.scheduler.end_jobs([job], "failure", f"It had no worker for {duration(seconds)}.")

    def check_incomplete(self) -> None:
        """A worker that closes while its job starts does not come back, and the job would never be ready."""
        for job in [job for job in self.state.active() if job.state is State.STARTING and not job.joined]:
            for node in self.state.nodes_of(job):
                if node.ready and not node.whole and self.state.now() - node.changed > RETURN_TIME:
                    detail = f"A worker of node {node.rank} closed while the job was starting."
                    self.scheduler.end_jobs([job], "failure", detail)

    def _all(self) -> list[Node]:
        return [node for nodes in self.state.nodes.values() for node in nodes.values()]

    def _peer(self, node: Node) -> str | None:
        """A worker on another node, in another pool if there is one, since that may be another subnet."""
        others = [other for other in self._all() if other is not node and other.ready and other.workers]
        best = max(others, key=lambda other: other.job.pool != node.job.pool, default=None)
        return next(iter(best.workers)).address if best else None

    async def _dial_back(self, worker: WorkerState, node: Node | None) -> None:
        """Joining proves only the flow from the worker. Gathering and restarting need the other way."""
        for target, address in (("a worker", worker.address), ("a nanny", worker.nanny)):
            if address and address.startswith(("tcp", "tls")) and await probe(address, DIAL_TIMEOUT):
                await asyncio.sleep(1)
                symptom = await probe(address, DIAL_TIMEOUT)
                if symptom and self.scheduler.workers.get(worker.address) is worker:
                    message = blocked_flow("the scheduler", target, address, symptom)
                    self.unreachable[worker.address] = message
                    self._blocked(node.job if node else None, message)
                    break
        if node:
            node.probes -= 1
            self._run_if_ready(node.job)

    def _blocked(self, job: Job | None, message: str) -> None:
        if job and job.state is State.STARTING:  # Its tasks would hang, and so keep its nodes billing.
            self.scheduler.end_jobs([job], "failure", message)
        elif job is None or job.active:
            self.scheduler.warn(message)

    def _run_if_ready(self, job: Job) -> None:
        nodes = self.state.nodes_of(job)
        if job.state is not State.STARTING or len(nodes) < job.nodes or not all(n.whole for n in nodes):
            return
        if any(not n.ready or n.probes or n.dialling or (n.must_dial and self._peer(n)) for n in nodes):
            return
        if not job.joined:
            job.joined = self.state.now()
            self.arrivals[job.pool.lower()].append(job.joined - job.submitted)
            self.state.active_at = self.state.active_at if self.state.is_replacement(job) else job.joined
        self.state.put(job, State.RUNNING)
        self.scheduler.pools.job_joined(job)
        log.info("Job %s of pool %s is ready.", job.name, job.pool)
