"""The nodes that the team's ceiling leaves the session. Azure is asked only when a pool wants to buy."""

from __future__ import annotations

import logging
import time
from concurrent.futures import Future

from amldask.backends.base import Backend
from amldask.concurrency import in_thread
from amldask.errors import AmlDaskError
from amldask.jobs import ceilings
from amldask.store.record import Record

log = logging.getLogger("amldask")
#: Seconds for which an answer stands where there is a ceiling, and where there is none.
FRESH, FRESH_WITHOUT = 5.0, 60.0


class TeamCeiling:
    def __init__(self, record: Record) -> None:
        self.record = record
        #: The ceiling less the owner's nodes in other sessions. While Azure fails, the last answer stands.
        self.nodes: int | None = None
        self._until = 0.0
        self._asking: Future[None] | None = None

    def is_fresh(self, backend: Backend) -> bool:
        """If it is not, Azure is asked in a thread, for a later call to find."""
        if backend.workspace is None or time.monotonic() < self._until:
            return True
        if self._asking is None or self._asking.done():
            self._asking = in_thread(lambda: self._ask(backend))
        return False

    def _ask(self, backend: Backend) -> None:
        seconds = FRESH
        try:
            if ceiling := ceilings.read(backend).nodes:
                others = ceilings.nodes_elsewhere(backend, self.record.owner, self.record.session)
                self.nodes = ceiling - sum(others.values())
            else:
                self.nodes, seconds = None, FRESH_WITHOUT
        except AmlDaskError as error:
            log.warning("The team's ceiling stays as it was last read. %s", error)
        finally:
            self._until = time.monotonic() + seconds
