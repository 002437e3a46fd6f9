"""What is wanted of a pool, and how the end of a job changes that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from amldask.model.job import NO_LOG, Job, Price
from amldask.model.policy import CRASH_LIMIT
from amldask.node.layout import Layout
from amldask.settings.stored import Document, Stored

#: Jobs that may be evicted with no task finishing in between. One that fails counts for three.
LOSS_LIMIT = 10
#: A job that served this long was no sign that its pool is broken.
PROVEN = 600.0


class Target(NamedTuple):
    """In nodes. A fixed pool's are equal."""

    minimum: int
    maximum: int


class Fallback(NamedTuple):
    compute: str
    price: Price | None
    #: Seconds for which a job may be queued on the pool's own compute. With None, only evictions count.
    after: float | None


class Pool(Document):
    name: str
    #: What the user asked for. None after `down`, and for a pool that only others' jobs have joined.
    settings: Stored | None = None
    #: A `JobSpec`, from which each of its jobs is rendered. It is bound to one scheduler.
    spec: dict[str, Any] | None = None
    target: Target = Target(0, 0)
    #: Whether the work decides its size within the target.
    adaptive: bool = False
    #: Whether each node is a job of its own, so that none waits for another.
    one_node_jobs: bool = False
    replace: bool = True
    deadline: float | None = None
    #: The amldask.yaml whose ceilings apply.
    config_file: str | None = None
    #: None until a node has joined, where the VM size cannot be read.
    layout: Layout | None = None
    #: The Dask resources that one of its workers offers, or will.
    offers: dict[str, float] = {}
    price: Price | None = None
    fallback: Fallback | None = None
    #: Why its new nodes come from the fallback, while they do.
    fallen_back: str = ""
    #: Why it takes no more nodes.
    ended: str | None = None
    #: Whether it buys nothing until a task needs it, and whether one has and its nodes are on their way.
    asleep: bool = False
    waking: bool = False
    #: The nodes of each job that ended as it fell asleep, by lineage. The same jobs come back.
    slept: dict[str, int] = {}
    #: Seconds after which Azure stops the scheduler's machine if nobody uses it.
    idle_shutdown: float | None = None
    #: Jobs in a row that never brought workers, and the weight of those lost since a task last finished.
    crashes: int = 0
    losses: int = 0
    last_fault: str = ""
    #: First jobs that failed with the project's mount, and whose try without it has yet to succeed.
    unmounted: list[str] = []
    #: The reason for the latest decision.
    decision: str = ""

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def source(self) -> tuple[str | None, Price | None]:
        """A new job's `compute` and `price`."""
        return self.fallback[:2] if self.fallback and self.fallen_back else (None, self.price)

    @property
    def given_up(self) -> str | None:
        if self.crashes < CRASH_LIMIT and self.losses < LOSS_LIMIT:
            return None
        return f"Its jobs keep failing, so they are no longer replaced. {self.last_fault}"

    def end(self, detail: str) -> None:
        self.target, self.ended = Target(0, 0), self.ended or detail

    def sleep(self, jobs: Iterable[Job] = ()) -> None:
        self.asleep, self.waking = True, False
        if not self.adaptive:
            self.slept = self.slept | {job.lineage: job.nodes for job in jobs if job.is_in(self.name)}

    def fixed_at(self, nodes: int) -> Pool:
        settings = self.settings and self.settings.resized(nodes)
        return self.model_copy(
            update={"adaptive": False, "target": Target(nodes, nodes), "settings": settings}
        )

    def add(self, nodes: int) -> None:
        """Moves a fixed pool's target."""
        if not self.adaptive:
            self.target = Target(*(max(bound + nodes, 0) for bound in self.target))

    def follow_end(self, job: Job, remaining: int) -> None:
        """Lowers the target by a job that is not to be replaced, and counts one that is against the pool.

        `remaining` is the nodes that the pool keeps, which a target that was set meanwhile may have bought.
        """
        if self.asleep and job.reason == "idle":
            return
        if job.may_lack_its_mount and self.spec and not self.ended:
            return self._drop_mount(job)
        lost, failed = job.reason in ("failure", "eviction"), job.reason == "failure"
        if lost:
            self.last_fault = f"Job {job.name}: {job.detail}"
        if failed and not job.joined:
            self.crashes += 1
        elif lost and (job.ended or 0) - (job.joined or job.ended or 0) < PROVEN:
            self.losses += 3 if failed else 1
        # A pool's first job that cannot start shows a mistake, which another try would only repeat.
        mistake = failed and not job.joined and self._is_first(job)
        if job.joined and job.lineage in self.unmounted:
            self.unmounted = [lineage for lineage in self.unmounted if lineage != job.lineage]
        if not (lost and self.replace and job.replaceable) or mistake:
            self.add(-min(job.nodes, max(self.target.minimum - remaining, 0)))
        if self.adaptive and job.reason == "user":
            self.target = self.target._replace(minimum=max(self.target.minimum - job.nodes, 0))

    def _is_first(self, job: Job) -> bool:
        return job.lineage in self.unmounted or not (job.replaces or self.waking)

    def _drop_mount(self, job: Job) -> None:
        """The target stays, so the job is bought once more. No later job of the pool asks for the mount."""
        spec = self.spec or {}
        said = job.detail.removesuffix(NO_LOG).strip().rstrip(".")
        problem = f"Azure ML failed a job with that mount ({said})"
        self.spec = spec | {"project": spec["project"] | {"mount": None, "problem": problem}}
        if self._is_first(job):
            self.unmounted = [*self.unmounted, job.lineage]
