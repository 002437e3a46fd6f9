"""A job: the one type that the backends, the record, the usage log, the scheduler and `decide` share."""

from __future__ import annotations

import secrets
import time
from enum import Enum
from typing import Literal, NamedTuple

from pydantic import Field

from amldask.settings.stored import Document

Reason = Literal["idle", "lifetime", "budget", "user", "failure", "eviction"]

#: Azure ML's other statuses, NotResponding and CancelRequested among them, can still bill.
FINAL_STATUSES = ("Completed", "Failed", "Canceled")
#: Statuses of a job that is on its way out and will run no more workers.
ENDING_STATUSES = ("Finalizing", "CancelRequested")
#: Two statuses of ours: the backend has not been asked, or could not be; it has no such job.
UNKNOWN, ABSENT = "unknown", "absent"
#: The pool of a job on serverless compute.
SERVERLESS = "serverless"
#: Ends the detail of a job that failed before any node ran its command.
NO_LOG = "It left no log."


class State(str, Enum):
    #: Named and recorded. It may have been submitted, and no node has called.
    REQUESTED = "requested"
    #: A node has called, and not every worker is ready.
    STARTING = "starting"
    RUNNING = "running"
    #: Its tasks are finishing and its data is moving.
    DRAINING = "draining"
    #: Its nodes have fallen silent, and Azure has yet to say why.
    LOST = "lost"
    #: It has its reason and its nodes were told to exit, but it may still bill.
    ENDING = "ending"
    FINAL = "final"


MOVES = {
    State.REQUESTED: {State.STARTING, State.DRAINING, State.ENDING},
    State.STARTING: {State.RUNNING, State.DRAINING, State.LOST, State.ENDING},
    State.RUNNING: {State.STARTING, State.DRAINING, State.LOST, State.ENDING},
    State.DRAINING: {State.REQUESTED, State.STARTING, State.RUNNING, State.LOST, State.ENDING},
    State.LOST: {State.REQUESTED, State.STARTING, State.DRAINING, State.ENDING},
    State.ENDING: {State.FINAL},
    State.FINAL: set(),
}


class Price(NamedTuple):
    """The list price of one node for an hour."""

    hourly: float
    currency: str


class Job(Document):
    name: str = Field(default_factory=lambda: f"job-{secrets.token_hex(6)}")
    session: str = ""
    owner: str = ""
    pool: str = ""
    nodes: int = 1
    #: The scheduler that it was made for. A job that was rendered offline has no id.
    scheduler: str | None = None
    scheduler_id: str | None = None
    #: Of a standalone job, whose scheduler is its own: what it runs, and how that ended.
    script: str | None = None
    exit_code: int | None = None
    #: `storage` if it has a private file there, and `vault` if its session also has its key in the vault.
    private: str = ""
    state: State = State.REQUESTED
    #: Azure's word and link, and its private file, as this process last read them. They are never stored.
    private_file: str = Field(default="", exclude=True)
    status: str = Field(default=UNKNOWN, exclude=True)
    link: str | None = Field(default=None, exclude=True)
    submitted: float = Field(default_factory=time.time)
    deadline: float | None = None
    #: False for one that was not made from its pool's spec, such as `dask-up`'s.
    replaceable: bool = False
    #: The first of the lost jobs that it stands in for.
    replaces: str | None = None
    #: Whether it asks Azure ML to mount the user's project.
    mounts_project: bool = False
    #: Its pool's fallback compute, if it is on that.
    compute: str | None = None
    price: Price | None = None
    #: Since when its nodes bill, if they do, and what they billed before that.
    started: float | None = None
    node_hours: float | None = None
    #: The part of that in which its threads had tasks, if a scheduler has measured it.
    busy_hours: float | None = None
    #: When all its workers had first joined and proved reachable.
    joined: float | None = None
    #: The rank that fell silent first.
    first_lost: int | None = None
    ended: float | None = None
    reason: Reason | None = None
    detail: str = ""
    #: Whether it ended because its pool went to sleep.
    slept: bool = False

    @property
    def live(self) -> bool:
        """Whether it may bill."""
        return self.state is not State.FINAL

    @property
    def active(self) -> bool:
        """Whether it has workers or may yet have."""
        return self.state not in (State.ENDING, State.FINAL)

    @property
    def lineage(self) -> str:
        return self.replaces or self.name

    @property
    def has_vault_key(self) -> bool:
        """Jobs that do not say so are from before `tls: storage`, when the vault was the only way."""
        is_encrypted = bool(self.scheduler_id and (self.script or str(self.scheduler).startswith("tls")))
        return self.private == "vault" if self.private else is_encrypted

    def is_in(self, pool: str) -> bool:
        return self.pool.lower() == pool.lower()

    @property
    def may_lack_its_mount(self) -> bool:
        """Azure ML fails a job whose mount it refuses before the command starts, and so with no log."""
        return self.mounts_project and self.reason == "failure" and not self.joined and NO_LOG in self.detail

    def hours(self, now: float) -> float:
        return (self.node_hours or 0) + self.nodes * max(now - (self.started or now), 0) / 3600

    def move(self, state: State) -> None:
        if state is not self.state and state not in MOVES[self.state]:
            raise ValueError(f"Job {self.name} cannot go from {self.state.value} to {state.value}.")
        self.state = state

    def stop_billing(self, now: float) -> None:
        self.node_hours, self.started = self.hours(now), None

    def end(self, reason: Reason, detail: str, now: float) -> None:
        self.move(State.ENDING)
        self.stop_billing(now)
        self.ended, self.reason, self.detail = now, reason, detail

    def learn(self, seen: Job) -> None:
        """Takes the backend's word on what only it knows."""
        self.status, self.link, self.owner = seen.status, seen.link, seen.owner
        self.scheduler, self.scheduler_id = seen.scheduler, seen.scheduler_id
        self.script = self.script or seen.script
        self.private, self.private_file = seen.private or self.private, seen.private_file
        self.session, self.pool = seen.session or self.session, seen.pool or self.pool


def merged(old: Job | None, new: Job) -> Job:
    """Two processes' copies of one job. An end is never undone, and the first reason stands."""
    if old is None:
        return new
    job = min((each for each in (new, old) if each.ended), key=lambda each: each.ended or 0, default=new)
    known: tuple[str, ...] = ("link", "owner", "scheduler", "scheduler_id", "compute", "price", "script")
    known += ("private", "private_file")
    job = job.model_copy(update={key: getattr(new, key) or getattr(old, key) for key in known})
    job.status = old.status if new.status == UNKNOWN else new.status
    if job.ended and (old.node_hours or new.node_hours):
        job.node_hours = max(old.node_hours or 0, new.node_hours or 0)
    job.busy_hours = old.busy_hours if new.busy_hours is None else max(new.busy_hours, old.busy_hours or 0)
    if not (old.live and new.live):
        job.state = State.FINAL
    return job
