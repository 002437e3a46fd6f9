"""What a session's record and its scheduler both hold: the limits, and where the scheduler is."""

from __future__ import annotations

from pathlib import Path

from amldask.settings.model import LIMIT_KEYS
from amldask.settings.stored import Document, Stored
from amldask.settings.values import Budget, Tls


class Limits(Document):
    idle_timeout: float | None = None
    held_timeout: float | None = None
    budget: Budget | None = None
    sleep_after: float | None = None
    keep_every: float | None = None
    #: Bytes. None is half the free disk.
    keep_limit: int | None = None
    keep_directory: Path | None = None
    repeat_run: bool = True

    @classmethod
    def of(cls, stored: Stored | None) -> Limits:
        return cls(
            **{key: stored.values[key] for key in LIMIT_KEYS if key in stored.values} if stored else {}
        )


class SchedulerRecord(Document):
    address: str
    id: str | None = None
    #: False for one that was only joined, with --scheduler, and so is never stopped.
    own: bool = True
    dashboard_port: int | None = None
    key_url: str | None = None
    #: How its jobs get their key and their private file.
    tls: Tls = "off"
