"""A session's published datasets: for each, the client's own object and the files of its results."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amldask.store import checked
from amldask.store.files import session_folder


@dataclass
class Dataset:
    name: Any
    keys: tuple[Any, ...]
    #: The published object, as its client serialised it.
    header: dict[str, Any]
    frames: Sequence[Any]
    #: The script whose `run` published it, if one did.
    script: str | None = None
    #: By key, each kept result's path from the session's folder.
    files: dict[Any, str] = field(default_factory=dict)


def _folder(session: str) -> Path:
    return session_folder(session) / "datasets"


def path(session: str, name: Any) -> Path:
    return _folder(session) / hashlib.sha256(repr(name).encode()).hexdigest()


def paths(session: str) -> list[Path]:
    """Damaged ones too."""
    return sorted(_folder(session).glob("[!.]*"))


def write(session: str, dataset: Dataset) -> None:
    """Raises OSError."""
    about = {name: value for name, value in vars(dataset).items() if name != "frames"}
    checked.Content(about, dataset.frames).replace(path(session, dataset.name))


def read_all(session: str) -> list[Dataset]:
    found = []
    for file in paths(session):
        with suppress(OSError):
            about, frames = checked.read(file)
            found.append(Dataset(**about, frames=frames))
    return found


def remove_all(session: str) -> None:
    shutil.rmtree(_folder(session), ignore_errors=True)
