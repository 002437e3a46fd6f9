"""Measures each adaptive pool's load, which `decide` hands to the scaling policy."""

from __future__ import annotations

from dataclasses import replace

from distributed.scheduler import WorkerState

from amldask.model import cost, policy
from amldask.model.job import Job, State
from amldask.model.pool import Pool
from amldask.scheduler import dask_internals, demand
from amldask.scheduler.demand import Needs
from amldask.scheduler.nodes import Nodes
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.transfer import room

Assigned = dict[Needs, list[policy.Work]]


class Autoscaler:
    def __init__(self, scheduler: SessionScheduler, nodes: Nodes) -> None:
        self.scheduler, self.state, self._arrivals = scheduler, scheduler.session, nodes.arrivals
        #: The last that were measured, by pool.
        self.loads: dict[str, policy.PoolView] = {}
        #: Until when each job that would not empty is left alone.
        self.undrainable: dict[str, float] = {}
        self._measured = self.state.now()

    def measure(self) -> dict[str, policy.PoolView]:
        now = self.state.now()
        pools = [pool for pool in self.state.pools.values() if pool.wanted.adaptive and not pool.ended]
        if not pools:
            return {}
        self.undrainable = {name: until for name, until in self.undrainable.items() if until > now}
        assigned = self._assign(
            self.scheduler.demand.work(self.scheduler.task_times.history.durations), pools
        )
        pinned = dask_internals.shuffle_participants(self.scheduler)
        loads = {p.key: self._load(p, assigned.get(p.key, {}), pinned, now) for p in pools}
        finishes = {key: policy.seconds_left(load) for key, load in loads.items() if load.work}
        for key, load in loads.items():
            others = [seconds for other, seconds in finishes.items() if other != key and seconds is not None]
            loads[key] = replace(load, upstream=max(others, default=None))
        self.loads, self._measured = loads, now
        return loads

    def _assign(self, work: Assigned, adaptive: list[Pool]) -> dict[str, Assigned]:
        """Gives each kind of work to one pool, so two never buy for it. GPUs are bought only for need."""
        running = [next(iter(nodes.values())).offers for nodes in self.state.nodes.values() if nodes]
        present = running + [pool.offers for pool in self.state.pools_with_target()]
        assigned: dict[str, Assigned] = {}
        for needs, items in work.items():
            plain = any("GPU" not in offers and demand.can_run(offers, needs) for offers in present)
            able = [
                p for p in adaptive if demand.can_run(p.offers, needs) and not (plain and "GPU" in p.offers)
            ]
            if able:
                chosen = min(able, key=demand.preference)
                assigned.setdefault(chosen.key, {})[needs] = items
        return assigned

    def _load(self, pool: Pool, assigned: Assigned, pinned: set[str], now: float) -> policy.PoolView:
        work = tuple(item for items in assigned.values() for item in items)
        own = [job for job in self.state.jobs_of(pool) if job.active and job.nodes == 1]
        outside = self._outside(own)
        needs = max(assigned, key=lambda each: sum(w.ready + w.running for w in assigned[each]), default=())
        asked = pool.wanted.settings and pool.wanted.settings.values.get("nworkers")
        processes, threads, memory = pool.layout or (asked or 1, 1, 0)
        last, budget = self.loads.get(pool.key), self.state.limits.budget
        rate = cost.weight(pool.source[1], budget.unit) / 3600 if budget else 0
        return policy.PoolView(
            *pool.target,
            slots=processes * demand.slots(pool.offers, threads, needs),
            memory=processes * memory,
            nodes=tuple(self._node(job, pinned, now) for job in own),
            work=work,
            arrivals=tuple(self._arrivals[pool.key]),
            other_slots=sum(demand.slots(worker.resources, worker.nthreads, needs) for worker in outside),
            other_room=int(sum(map(room, outside))),
            affordable_seconds=cost.budget_left(budget, self.state.jobs.values(), now) / rate
            if budget and rate
            else None,
            load=policy.smooth_load(last, now - self._measured) if last else None,
            stalled_for=now - max((self.scheduler.demand.moved[each] for each in assigned), default=now),
            pauses=self.scheduler.task_times.pauses,
        )

    def _outside(self, own: list[Job]) -> list[WorkerState]:
        """The running workers of other jobs, or of none."""
        inside = {node for job in own for node in self.state.nodes_of(job)}
        if sum(len(node.workers) for node in inside) == len(self.scheduler.workers):
            return []
        return [each for each in self.scheduler.running if self.state.node_of.get(each.address) not in inside]

    def _node(self, job: Job, pinned: set[str], now: float) -> policy.NodeView:
        nodes = self.state.nodes_of(job)
        workers = self.state.workers_of(job) if self.scheduler.tasks else []  # Else all are idle and empty.
        return policy.NodeView(
            job=job.name,
            age=now - job.submitted,
            joined=job.state is State.RUNNING or any(node.workers for node in nodes),
            draining=job.state is State.DRAINING,
            busy=sum(len(worker.processing) for worker in workers),
            idle_for=now - max((node.last_busy for node in nodes), default=now),
            stored=sum(worker.nbytes for worker in workers),
            pinned=job.name in self.undrainable or any(w.actors or w.address in pinned for w in workers),
        )
