"""Works out a pool's nodes from its settings and its compute, and checks that they can be had."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from amldask.backends.base import Compute, Instance
from amldask.checks import preflight
from amldask.errors import AmlDaskError
from amldask.model import cost
from amldask.model.pool import Pool, Target
from amldask.model.words import Say, count, duration, shape
from amldask.node.layout import Layout, split_node
from amldask.session import builder
from amldask.settings import Settings
from amldask.settings.values import Budget


@dataclass(frozen=True)
class Sizing:
    settings: Settings
    compute: Compute
    local: bool
    #: That of the nodes that the pool has.
    known: Layout | None = None
    #: Whether the scheduler is in the job.
    standalone: bool = False

    @property
    def gpu(self) -> bool:
        if self.local or self.settings.gpu is not None:
            return builder.guess_gpu(self.settings)
        if self.compute.cores:
            return bool(self.compute.gpus)
        return self.compute.size.upper().startswith("STANDARD_N")

    @property
    def share(self) -> int:
        """How many nodes share one machine."""
        return (self.settings.max_nodes or self.settings.nodes or 1) if self.local else 1

    @property
    def node(self) -> tuple[int, int] | None:
        """A node's cores and memory, where they can be read."""
        cores, memory = self.compute.cores, self.compute.memory
        return (max(cores // self.share, 1), memory // self.share) if cores and memory else None

    @property
    def layout(self) -> Layout | None:
        settings = self.settings
        if self.known and not self.local:
            return self.known
        if self.node is None or (self.local and self.gpu):
            return None
        gpus = (self.compute.gpus or 0) if self.gpu else 0
        processes = self.known.processes if self.known else settings.nworkers
        return split_node(*self.node, gpus, processes, settings.nthreads, settings.memory_limit)

    @property
    def offers(self) -> dict[str, float]:
        """The Dask resources that each worker will offer."""
        own = {f"pool-{self.compute.name}": self.layout.threads if self.layout else 2**20}
        return {**own, **({"GPU": 1} if self.gpu else {}), **self.settings.resources}

    def in_nodes(self, workers: Mapping[str, int]) -> dict[str, int]:
        """The settings that give these sizes in workers. A maximum is rounded down, the others up."""
        settings, values = self.settings, {}
        each = self.layout.processes if self.layout else settings.nworkers
        if self.local and not self.known and not settings.nworkers and not self.gpu:
            values["nworkers"] = each = 1  # The machine is shared out, so a node has no natural size.
        if not each and any(workers.values()):
            raise AmlDaskError(
                f"How many workers a node of pool {settings.pool} runs is not known until one boots. "
                "Give the size in nodes, or set nworkers."
            )
        for key, number in workers.items():
            values[key] = number // (each or 1) if key == "max_nodes" else -(-number // (each or 1))
        if settings.max_nodes is not None:
            bounds = {"min_nodes": settings.min_nodes or 0, "max_nodes": settings.max_nodes} | values
            values["max_nodes"] = max(bounds["min_nodes"], bounds["max_nodes"], 1)
        return values

    def warnings(self, instance: Instance | None, have: int, by_vault: bool) -> Iterator[str]:
        """Raises for what cannot work, given the nodes that the pool has."""
        settings, compute, layout = self.settings, self.compute, self.layout
        needed = settings.nodes if settings.max_nodes is None else settings.min_nodes or 0
        if settings.at_least and (compute.quota_nodes or 0) >= settings.at_least:
            compute = replace(compute, quota_nodes=None)  # The jobs beyond it will queue or fail.
        if self.local:
            yield from preflight.check_local(settings, layout or Layout(1, 1, 0), self.share)
        else:
            if not self.standalone:
                preflight.check_network(compute)
                preflight.check_packages(settings)
            yield from preflight.check_cluster(settings, compute, instance, needed, needed - have, by_vault)
        if layout and self.node and layout is not self.known:
            yield from preflight.check_layout(settings, layout, *self.node)

    def fallback_warnings(
        self, other: Compute, instance: Instance | None, by_vault: bool, budget: Budget | None
    ) -> list[str]:
        """Raises for a fallback that could not stand in, so that this shows now and not when it is needed."""
        name, theirs = self.compute.name, replace(self, compute=other, known=None)
        if other.name.lower() == name.lower():
            raise AmlDaskError(f"Pool {name} cannot be its own fallback. Name another compute.")
        if theirs.gpu != self.gpu:
            raise AmlDaskError(
                f"Only one of pool {name} and its fallback {other.name} has GPUs. Name another."
            )
        if problem := cost.unpriced(budget, other.name, other.price):
            raise AmlDaskError(problem)
        try:
            return [f"fallback {other.name}: {warning}" for warning in theirs.warnings(instance, 0, by_vault)]
        except AmlDaskError as error:
            raise AmlDaskError(
                f"The fallback {other.name} could not stand in for pool {name}. {error}"
            ) from None

    def target(self, have: int, say: Say) -> Target:
        """An adaptive pool's maximum is capped by what the compute can give."""
        compute, minimum, maximum = self.compute, self.settings.min_nodes or 0, self.settings.max_nodes
        if maximum is None:
            return Target(self.settings.nodes, self.settings.nodes)
        caps, free = (
            {"the cluster's maximum": compute.max_nodes, "the quota": compute.quota_nodes},
            compute.free_quota_nodes,
        )
        caps["the unused quota"] = None if free is None else max(free + have, minimum, 1)
        for what, cap in caps.items():
            if cap == 0:
                raise AmlDaskError(f"Pool {compute.name} can have no node within {what}. Have that raised.")
            if cap is not None and cap < maximum:
                maximum = cap
                say(f"Pool {compute.name} will stay within {what}, {count(cap, 'node')}.")
        return Target(minimum, maximum)

    def for_nodes(self, owner: str) -> Settings:
        """Local nodes share a machine, so they cannot each work out their own layout."""
        processes = self.layout.processes if self.layout else self.settings.nworkers
        local = {"gpu": self.gpu, "nworkers": processes} if self.local else {}
        return self.settings.model_copy(update={"owner": owner, **local})

    def announcement(self, pool: Pool, have: int) -> str | None:
        (low, high), title = pool.target, f"Pool {pool.name}"
        if pool.wanted.adaptive:
            return f"{title} scales with the work, from {low} up to {self.offer(high, pool.deadline)}"
        if low > have:
            lead = f" has {count(have, 'node')}; adding" if have else ":"
            return f"{title}{lead} {self.offer(low - have, pool.deadline)}"
        return f"{title} has {count(have, 'node')} already." if low == have > 0 else None

    def offer(self, nodes: int, deadline: float | None) -> str:
        """What is being bought."""
        size = "" if self.local else f", on {self.compute.size or 'a size that Azure ML chooses'}"
        layout = None if self.standalone else self.layout  # Its first node has less room.
        text = shape(nodes, layout, self.settings.nworkers) + size
        if price := self.compute.price:
            text += f", about {nodes * price.hourly:.2f} {price.currency} an hour"
        return text + (f", for {duration(deadline - time.time())}." if deadline else ".")
