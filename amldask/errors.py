"""The errors that users see. Each message names the cause and the fix."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches

#: A signature or token in a URL's query, and what stands before the host: a password, or a lone token.
SECRETS = re.compile(
    r"(?i)((?:\b|(?<=%26)|(?<=%3f))(?:sig|secret|token|password)(?:=|%3d))[^&\s\"']+|(://)(?!git@)[^/\s]+(?=@)"
)
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
#: What a terminal would act on: control characters but tab and newline, and those that reorder text.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
#: The secrets among sessions' variables that this process has read, each with its name.
_GIVEN: dict[str, str] = {}


def printable(text: str) -> str:
    """Text from anywhere, made safe to show: it drives no terminal and holds no credential."""
    text = COLOURS.sub("", re.sub(r"\r+\n?", "\n", text))
    text = without_credentials(text)
    for value, name in list(_GIVEN.items()):
        text = text.replace(value, f"[the value of {name}]")
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def without_credentials(text: str) -> str:
    return SECRETS.sub(_hidden, text)


def never_show(name: str, value: str) -> None:
    """Has `printable` hide a secret that the user gave. A short one would match ordinary words."""
    if len(value) >= 6:
        _GIVEN[value] = name


def require_linux(what: str, instead: str = "") -> None:
    if sys.platform != "linux":
        instead = instead or (
            "Use `amldask submit SCRIPT`, which runs the script and its cluster as one job, or work on a "
            "ComputeInstance."
        )
        raise AmlDaskError(f"{what} needs Linux, since it runs a scheduler on this machine. {instead}")


def excerpt(value: object) -> str:
    """A refused value, cut short only after its credentials are hidden."""
    return printable(repr(value))[:80]


def _hidden(found: re.Match[str]) -> str:
    names_a_container = re.search(
        r"(?i)(abfs|wasb)s?$", found.string[max(found.start() - 5, 0) : found.start()]
    )
    return found[0] if found[2] and names_a_container else (found[1] or found[2]) + "..."


class AmlDaskError(Exception):
    """Something that amldask could not do, with the reason and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in args))


class BackendError(AmlDaskError):
    """A request to the place where jobs run failed."""

    def __init__(self, message: str, status: int | None = None, late: bool = False) -> None:
        super().__init__(message)
        #: True when its time ran out, so that another request now would only wait as long again.
        self.late = late
        #: The HTTP status, or None when no answer came.
        self.status = status

    @property
    def refused(self) -> bool:
        """Whether the request is known to have had no effect."""
        return self.status is not None and 400 <= self.status < 500 and self.status not in (408, 409)


class Late(AmlDaskError):
    """A request's time ran out. Whoever knows what the request was for makes a BackendError of it."""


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
