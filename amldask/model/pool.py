"""A pool: what a command has asked for, and the state that the scheduler keeps beside that.

Neither part changes in place. Each method gives the pool as it is after one event.
"""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum
from typing import Any, NamedTuple

from pydantic import ConfigDict

from amldask.model.job import NO_LOG, Job, Price
from amldask.model.policy import CRASH_LIMIT
from amldask.model.spec import JobSpec, load_spec
from amldask.node.layout import Layout
from amldask.settings.stored import Document, Stored

#: Jobs that may be evicted with no task finishing in between.
LOSS_LIMIT = 10
#: How many of those a job that fails counts for.
FAILURE_WEIGHT = 3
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


class Wanted(Document):
    """All that a command says of a pool."""

    model_config = ConfigDict(frozen=True)

    #: New with each wish, and the name by which that wish is taken back.
    version: str = ""
    #: None after `down`, and for a pool that only others' jobs have joined.
    settings: Stored | None = None
    #: A dumped `JobSpec`, from which each of its jobs is rendered. It is bound to one scheduler.
    spec: dict[str, Any] | None = None
    target: Target = Target(0, 0)
    #: Whether the work decides its size within the target.
    adaptive: bool = False
    #: Whether each node is a job of its own, so that none waits for another.
    one_node_jobs: bool = False
    replace: bool = True
    #: The end of its lifetime, if that begins with this wish.
    deadline: float | None = None
    #: The amldask.yaml whose ceilings apply.
    config_file: str | None = None
    #: What each node is expected to run and to offer. The layout is None where the VM size cannot be read.
    layout: Layout | None = None
    offers: dict[str, float] = {}
    price: Price | None = None
    fallback: Fallback | None = None


class Phase(str, Enum):
    #: It buys and ends jobs to meet its target.
    ACTIVE = "active"
    #: It buys nothing until a task needs it.
    ASLEEP = "asleep"
    #: Its nodes are on their way back.
    WAKING = "waking"
    #: It buys nothing while a command's wish moves data off its nodes.
    DRAINING = "draining"
    #: Its jobs keep failing, so it buys no more.
    STALLED = "stalled"
    #: It takes no more nodes until a command asks again.
    ENDED = "ended"


MOVES = {
    Phase.ACTIVE: {Phase.ASLEEP, Phase.DRAINING, Phase.STALLED, Phase.ENDED},
    Phase.ASLEEP: {Phase.ACTIVE, Phase.WAKING, Phase.DRAINING, Phase.ENDED},
    Phase.WAKING: {Phase.ACTIVE, Phase.ASLEEP, Phase.DRAINING, Phase.STALLED, Phase.ENDED},
    Phase.DRAINING: {Phase.ACTIVE, Phase.ASLEEP, Phase.WAKING, Phase.STALLED, Phase.ENDED},
    Phase.STALLED: {Phase.ACTIVE, Phase.ASLEEP, Phase.WAKING, Phase.DRAINING, Phase.ENDED},
    Phase.ENDED: {Phase.ACTIVE},
}


class Pool(Document):
    model_config = ConfigDict(frozen=True)

    name: str
    wanted: Wanted = Wanted.model_construct()
    phase: Phase = Phase.ACTIVE
    #: Why it has ended, if it has.
    end_detail: str = ""
    #: The wanted one, less the jobs that are not to be replaced and plus those that others have added.
    target: Target = Target(0, 0)
    deadline: float | None = None
    #: As a node has reported them, or else as they are expected.
    layout: Layout | None = None
    offers: dict[str, float] = {}
    #: Why its new nodes come from the fallback, while they do.
    fallen_back: str = ""
    #: Why its new jobs do not mount the user's project, once Azure ML has failed one for that.
    mount_problem: str = ""
    #: The nodes of each job that ended as it fell asleep, by lineage. The same jobs come back.
    slept: dict[str, int] = {}
    #: Lineages whose job stands in for another, yet is the first to try what a command has asked for.
    untried: list[str] = []
    #: Jobs in a row that never brought workers.
    crashes: int = 0
    #: The weight of the jobs that were lost since a task last finished.
    losses: int = 0
    last_fault: str = ""

    @classmethod
    def remembered(cls, name: str, settings: Stored | None) -> Pool:
        """One with no target, whose settings wait for the next command."""
        return cls(name=name, wanted=Wanted(settings=settings))

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def ended(self) -> bool:
        return self.phase is Phase.ENDED

    @property
    def job_spec(self) -> JobSpec:
        """Only for a pool that a command has described."""
        spec = load_spec(self.wanted.spec or {})
        return spec.without_project_mount(self.mount_problem) if self.mount_problem else spec

    @property
    def source(self) -> tuple[str | None, Price | None]:
        """A new job's `compute` and `price`."""
        fallback = self.wanted.fallback
        return fallback[:2] if fallback and self.fallen_back else (None, self.wanted.price)

    @property
    def given_up(self) -> str | None:
        """Why it is stalled, or would be if it were awake."""
        if self.crashes < CRASH_LIMIT and self.losses < LOSS_LIMIT:
            return None
        return f"Its jobs keep failing, so they are no longer replaced. {self.last_fault}"

    def changed(self, **changes: Any) -> Pool:
        """Every change passes here, so every move is one that `MOVES` allows."""
        pool = self.model_copy(update=changes)
        if pool.phase is not self.phase and pool.phase not in MOVES[self.phase]:
            raise ValueError(f"Pool {self.name} cannot go from {self.phase.value} to {pool.phase.value}.")
        if pool.phase in (Phase.ACTIVE, Phase.WAKING) and pool.given_up:
            return pool.changed(phase=Phase.STALLED)
        has_recovered = pool.phase is Phase.STALLED and not pool.given_up
        has_nothing_to_wake = pool.phase is Phase.WAKING and not pool.target.maximum
        if has_recovered or has_nothing_to_wake:
            return pool.changed(phase=Phase.ACTIVE, slept={})
        return pool

    def replaced_by(self, other: Pool) -> Pool:
        return self.changed(**dict(other))

    def renewed(self, name: str, wanted: Wanted, is_live: bool) -> Pool:
        """After a wish. `is_live` says that it has jobs from an earlier one."""
        slept = self._jobs_to_wake(wanted)
        stays_on_fallback = is_live and wanted.fallback == self.wanted.fallback
        fresh = Pool(
            name=name,
            wanted=wanted,
            phase=Phase.WAKING if slept else Phase.ACTIVE,
            target=wanted.target,
            deadline=self._deadline(wanted, is_live),
            layout=wanted.layout,
            offers=wanted.offers,
            fallen_back=self.fallen_back if stays_on_fallback else "",
            slept=slept,
            untried=list(slept),
        )
        return self.replaced_by(fresh)

    def _jobs_to_wake(self, wanted: Wanted) -> dict[str, int]:
        if wanted.adaptive or self.phase not in (Phase.ASLEEP, Phase.WAKING):
            return {}
        return {name: nodes for name, nodes in self.slept.items() if nodes == 1 or not wanted.one_node_jobs}

    def _deadline(self, wanted: Wanted, is_live: bool) -> float | None:
        """Asking again does not lengthen a lifetime that has begun. A pool with no nodes may get another."""
        if not wanted.target.maximum:
            return None
        before, now = self.wanted.settings, wanted.settings
        has_same_lifetime = bool(before and now and "lifetime" not in now.differences(before))
        is_resting = self.wanted.adaptive or self.phase is Phase.ASLEEP
        if not self.ended and (is_live or (is_resting and has_same_lifetime)):
            return min(filter(None, (self.deadline, wanted.deadline)), default=None)
        return wanted.deadline

    def fixed_at(self, nodes: int) -> Pool:
        settings = self.wanted.settings and self.wanted.settings.resized(nodes)
        target = Target(nodes, nodes)
        wanted = self.wanted.model_copy(update={"adaptive": False, "target": target, "settings": settings})
        return self.changed(wanted=wanted, target=target)

    def grown(self, nodes: int) -> Pool:
        """Only a fixed pool's target moves, and a negative number lowers it."""
        if self.wanted.adaptive:
            return self
        size = max(self.target.minimum + nodes, 0)
        return self.changed(target=Target(size, size))

    def holding(self, nodes: int) -> Pool:
        """With a target that has room for these nodes, since only a drain shrinks a fixed pool."""
        return self.grown(max(nodes - self.target.maximum, 0))

    def put_to_sleep(self, jobs: Collection[Job] = ()) -> Pool:
        """`jobs` end with it, and come back as they were."""
        slept = {} if self.wanted.adaptive else {job.lineage: job.nodes for job in jobs}
        return self.changed(phase=Phase.ASLEEP, slept=self.slept | slept)

    def finished(self, detail: str) -> Pool:
        """Its settings stay for the next command. The first reason stands."""
        return self.changed(phase=Phase.ENDED, target=Target(0, 0), end_detail=self.end_detail or detail)

    def cleared(self, detail: str, settings: Stored | None = None) -> Pool:
        """Ended, with nothing left of it but these settings."""
        return self.replaced_by(Pool.remembered(self.name, settings).finished(detail))

    def after_join(self, job: Job) -> Pool:
        return self.changed(crashes=0, untried=[name for name in self.untried if name != job.lineage])

    def after_end(self, job: Job, remaining: int) -> Pool:
        """Lowers the target by a job that is not to be replaced, and counts one that is against the pool.

        `remaining` is the nodes that the pool keeps, which a target that was set meanwhile may have bought.
        """
        if self.phase is Phase.ASLEEP and job.reason == "idle":
            return self
        if job.may_lack_its_mount and self.wanted.spec and not self.ended:
            return self._without_mount(job)
        is_lost = job.reason in ("failure", "eviction")
        # A first job that cannot start shows a mistake, which another try would only repeat.
        is_mistake = job.reason == "failure" and not job.joined and self._is_first(job)
        is_replaced = is_lost and self.wanted.replace and job.replaceable and not is_mistake
        pool = self._after_loss(job) if is_lost else self
        if not is_replaced:
            pool = pool.grown(-min(job.nodes, max(pool.target.minimum - remaining, 0)))
        if pool.wanted.adaptive and job.reason == "user":
            minimum = max(pool.target.minimum - job.nodes, 0)
            pool = pool.changed(target=Target(minimum, pool.target.maximum))
        return pool

    def _after_loss(self, job: Job) -> Pool:
        fault = f"Job {job.name}: {job.detail}"
        if job.reason == "failure" and not job.joined:
            return self.changed(last_fault=fault, crashes=self.crashes + 1)
        served = (job.ended or 0) - (job.joined or job.ended or 0)
        if served >= PROVEN:
            return self.changed(last_fault=fault)
        weight = FAILURE_WEIGHT if job.reason == "failure" else 1
        return self.changed(last_fault=fault, losses=self.losses + weight)

    def _is_first(self, job: Job) -> bool:
        return job.lineage in self.untried or not (job.replaces or self.phase is Phase.WAKING)

    def _without_mount(self, job: Job) -> Pool:
        """The target stays, so the job is bought once more."""
        said = job.detail.removesuffix(NO_LOG).strip().rstrip(".")
        untried = [*self.untried, job.lineage] if self._is_first(job) else self.untried
        return self.changed(mount_problem=f"Azure ML failed a job with that mount ({said})", untried=untried)
