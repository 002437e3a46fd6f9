"""What a `run` leaves so that it can be resumed: how it was started, and notes on its tasks."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from amldask.settings.stored import Document
from amldask.store.files import session_folder, write_atomically

#: Seconds for which a failed run can be resumed.
LIFETIME = 7 * 86400


class Start(Document):
    """All that a resumed run must have in common with the first."""

    format: int = 1
    #: Every kept result that may be reused carries it.
    id: str
    script: str
    folder: str
    arguments: list[str]
    #: Those of the command, between `run` and the script's arguments.
    words: list[str]
    #: Digests: of the script and its modules by path, and of the nodes' variables by name.
    modules: dict[str, str]
    env: dict[str, str]
    #: Versions by name, Python's too.
    packages: dict[str, str]


def folder(session: str) -> Path:
    return session_folder(session) / "resume"


def notes_path(session: str, number: int) -> Path:
    return folder(session) / f"notes-{number}"


def modules_path(session: str) -> Path:
    """The digests of the modules that the script had loaded, by path."""
    return folder(session) / "modules.json"


def write(session: str, start: Start) -> None:
    """Raises OSError."""
    write_atomically(folder(session) / "start.json", start.model_dump_json())


def read(session: str) -> Start | None:
    """None if there is none, it is damaged, or its time is up. A live scheduler keeps its time fresh."""
    with suppress(OSError, ValueError):
        if time.time() - folder(session).stat().st_mtime < LIFETIME:
            return Start.model_validate_json((folder(session) / "start.json").read_bytes())
    return None


def touch(session: str) -> None:
    with suppress(OSError):
        os.utime(folder(session))


def remove(session: str) -> None:
    shutil.rmtree(folder(session), ignore_errors=True)
