"""The errors that users see. Each message names the cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


class AmlDaskError(Exception):
    """Something that amldask could not do, with the reason and the remedy."""


class BackendError(AmlDaskError):
    """A request to the place where jobs run failed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        #: The HTTP status, or None when no answer came.
        self.status = status
        #: True when a submit is known to have made no job.
        self.absent = False

    @property
    def refused(self) -> bool:
        """Whether the request is known to have had no effect."""
        return self.status is not None and 400 <= self.status < 500 and self.status not in (408, 409)


class SchedulerError(AmlDaskError):
    """A scheduler did not answer."""

    def __init__(self, message: str, gone: bool = False) -> None:
        super().__init__(message)
        #: True when it is known to have ended, as opposed to busy, frozen or out of reach.
        self.gone = gone


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing when none is near."""
    near = get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
