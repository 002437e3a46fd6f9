"""What a command may ask of a pool. It states the wish, and the scheduler makes the change."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field

from amldask.model.job import Job, Reason
from amldask.model.pool import Pool, Wanted
from amldask.settings.stored import Document, Stored


class Room(Document):
    """What the command has just read of the ceilings. None means that there is none."""

    #: `limits.nodes`, for all of the session's pools.
    session: int | None = None
    #: The team's ceiling, less the owner's nodes in other sessions.
    team: int | None = None

    def left(self, nodes: int) -> int | None:
        """How many more may be bought by a session that has these."""
        ceilings = [ceiling for ceiling in (self.session, self.team) if ceiling is not None]
        return min(ceilings) - nodes if ceilings else None


class SetPool(Document):
    """Gives the pool this target. The reply names the jobs that the command is to submit."""

    kind: Literal["set"] = "set"
    pool: str
    wanted: Wanted
    #: None if the pool is not to grow, and so the ceilings were not read.
    room: Room | None = None
    #: Whether the user named no size, so that jobs which others have added stay.
    keeps_added: bool = False
    #: The pool's jobs in the record and in Azure, some of which the scheduler may not have heard of.
    seen: list[Job] = []
    #: Those that Azure does not have, as a command was killed before it could submit them.
    absent: list[str] = []
    #: The jobs that the command has submitted already, while the scheduler was starting.
    bought: list[str] | None = None
    #: Seconds for the data of the jobs that leave to move.
    timeout: float = 600.0

    def applied_to(self, before: Pool, jobs: Collection[Job]) -> Pool:
        """`jobs` are those of the pool's that are not on their way out."""
        pool = before.renewed(self.pool, self.wanted, is_live=any(job.replaceable for job in jobs))
        return pool.holding(sum(job.nodes for job in jobs)) if self.keeps_added else pool


class AddJob(Document):
    """One job with settings of its own. It counts toward the target while it lasts, and is never replaced."""

    kind: Literal["add"] = "add"
    pool: str
    #: For a pool that has no target yet.
    wanted: Wanted
    job: Job
    room: Room | None = None

    def applied_to(self, before: Pool) -> Pool:
        """The pool that the job is to join. Its target has yet to grow."""
        if before.target.maximum:
            return before
        wanted = self.wanted.model_copy(update={"settings": before.wanted.settings})
        return before.renewed(self.pool, wanted, is_live=False)


class EndPool(Document):
    """Moves the pool's data and ends it. If the data cannot move, nothing changes, unless it is forced."""

    kind: Literal["end"] = "end"
    pool: str
    detail: str
    timeout: float
    force: bool = False
    reason: Reason = "user"


class TakeBack(Document):
    """Ends the jobs that one wish has brought, with their replacements, and puts back what was wanted."""

    kind: Literal["take back"] = "take back"
    pool: str
    #: That wish's `Wanted.version`, and the settings that the pool had before it.
    version: str
    settings: Stored | None
    reason: Reason
    detail: str
    timeout: float
    force: Literal[True] = True


class FixSize(Document):
    """An adaptive pool keeps the nodes that it has."""

    kind: Literal["fix"] = "fix"
    pool: str


class Wake(Document):
    """Someone waits for workers, so every pool gets its minimum."""

    kind: Literal["wake"] = "wake"


class StandIn(Document):
    """Offers the user's sign-in. The reply names the jobs that the scheduler has not been able to submit."""

    kind: Literal["stand in"] = "stand in"
    #: As in `Room`.
    team_room: int | None


Wish = SetPool | AddJob | EndPool | TakeBack | FixSize | Wake | StandIn
AnyWish = Annotated[Wish, Field(discriminator="kind")]
