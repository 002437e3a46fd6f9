"""What a pool may buy: the budget, the session's ceiling and the team's. Every purchase is put to it."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from amldask.concurrency import in_thread
from amldask.errors import AmlDaskError
from amldask.jobs import ceilings
from amldask.model.decide import Allowance, allowance_for
from amldask.model.job import Job
from amldask.model.pool import Pool
from amldask.model.wishes import Room
from amldask.scheduler.state import SessionState
from amldask.settings.layers import read_ceilings

log = logging.getLogger("amldask")
#: Seconds for which the team's ceiling stands as it was read: where there is one, and where there is none.
FRESH = 5.0
FRESH_WITHOUT = 60.0


class Gate:
    """A ceiling that cannot be read stands as the scheduler or a command last read it."""

    def __init__(self, state: SessionState) -> None:
        self.state = state
        #: `limits.nodes`, by the file that sets it.
        self._session_ceilings: dict[str | None, int | None] = {}
        #: The team's ceiling, less the owner's nodes in other sessions.
        self._team_room: int | None = None
        self._fresh_until = 0.0
        self._has_failed = False
        self._asking: Future[None] | None = None

    def allowance(self, pool: Pool, but: Job | None = None) -> Allowance:
        """`but` is a job that is bought and not yet submitted, to be put to the gate again."""
        state = self.state
        ceilings = Room(session=self._session_ceilings.get(pool.wanted.config_file), team=self._team_room)
        own = [job for job in state.active() if state.is_own(job.session, job.owner) and job is not but]
        room = ceilings.left(sum(job.nodes for job in own))
        return allowance_for(pool, state.limits.budget, state.jobs.values(), room, state.now())

    def learn(self, config_file: str | None, room: Room | None) -> None:
        if room:
            self._session_ceilings[config_file] = room.session
            self.learn_team_room(room.team)

    def learn_team_room(self, nodes: int | None) -> None:
        """It holds for the command that has read it. For a purchase of its own the scheduler asks again."""
        self._team_room = nodes

    def read_file(self, pool: Pool) -> None:
        file = pool.wanted.config_file
        with suppress(AmlDaskError):
            self._session_ceilings[file] = read_ceilings(Path(file) if file else None).nodes

    def ask_azure(self, retry: bool = False) -> Future[None] | None:
        """Reads the team's ceiling in a thread. None if it was read lately, or without `retry`, tried."""
        is_fresh = self.state.now() < self._fresh_until and not (retry and self._has_failed)
        if self.state.record.workspace is None or is_fresh:
            return None
        if self._asking is None or self._asking.done():
            self._asking = in_thread(self._ask)
        return self._asking

    def _ask(self) -> None:
        record = self.state.record
        seconds = FRESH
        try:
            self._team_room = ceilings.room(self.state.backend, record.owner, record.session)
            seconds = FRESH_WITHOUT if self._team_room is None else FRESH
            self._has_failed = False
        except AmlDaskError as error:
            log.warning("The team's ceiling stays as it was last read. %s", error)
            self._has_failed = True
        finally:
            self._fresh_until = self.state.now() + seconds
