"""The files of kept results. A session's folder holds their folders, or links to those that are elsewhere."""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.store.files import session_folder

PREFIX = "amldask-kept-"


def _nearest(place: Path) -> Path:
    """The folder need not exist yet."""
    return next(each for each in (place, *place.parents) if os.path.lexists(each))


def check_directory(directory: str | None) -> None:
    """So that a mistake shows now, and not when the nodes are about to go."""
    try:
        if directory:
            os.rmdir(tempfile.mkdtemp(prefix=PREFIX, dir=_nearest(Path(directory))))
    except OSError as error:
        raise AmlDaskError(
            f"Results cannot be kept in {directory}: {error.strerror}. Give --keep-directory a folder "
            "that you can write to."
        ) from None


def free_bytes(session: str, directory: Path | None) -> int:
    """Raises OSError."""
    return shutil.disk_usage(_nearest(directory or session_folder(session))).free


def new_folder(session: str, directory: Path | None) -> Path:
    """Raises OSError. The link comes first, so that a crash leaves no folder that `remove` cannot find."""
    own = session_folder(session) / f"{PREFIX}{os.urandom(6).hex()}"
    own.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    folder = (directory or own.parent) / own.name
    if folder.resolve() != own.resolve():
        own.symlink_to(folder)
    folder.mkdir(parents=True, mode=0o700)
    return folder


def remove(session: str) -> None:
    for own in session_folder(session).glob(f"{PREFIX}*"):
        shutil.rmtree(own.resolve(), ignore_errors=True)
        with suppress(OSError):
            own.unlink()


def write(path: Path, frames: Sequence[Any]) -> int:
    """Returns the file's checksum. Raises OSError, and then leaves no part behind."""
    checksum = 0
    try:
        with open(path, "wb") as file:
            for frame in frames:
                file.write(frame)
                checksum = zlib.crc32(frame, checksum)
    except OSError:
        with suppress(OSError):
            path.unlink()
        raise
    return checksum


def read(path: Path, lengths: Sequence[int], checksum: int) -> list[memoryview]:
    """Raises OSError."""
    content = memoryview(path.read_bytes())
    if len(content) != sum(lengths) or zlib.crc32(content) != checksum:
        raise OSError(f"{path} has been changed")
    return [content[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
