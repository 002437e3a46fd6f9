"""The files of kept results. A session's folder holds their folders, or links to those that are elsewhere.

With no scheduler, a session keeps only the results of its datasets and of a run that can be resumed.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from amldask.errors import AmlDaskError
from amldask.model.words import size, some
from amldask.store import checked, datasets, runs
from amldask.store.files import home, session_folder, write_atomically

PREFIX = "amldask-kept-"
TOTALS = "kept-bytes"
#: Memory, and so emptied on any machine.
IN_MEMORY = ("/dev/shm", "/run")
#: A ComputeInstance's temporary disk, and the file share, which is mounted below it.
TEMPORARY_DISK = "/mnt"
FILE_SHARE = "/mnt/batch/tasks/shared"


class Totals(NamedTuple):
    """A session's share of `keep_limit`, in bytes."""

    nbytes: int = 0
    #: Of those, the ones that only save computing, and so make way for any other result.
    progress: int = 0


def _nearest(place: Path) -> Path:
    """The folder need not exist yet."""
    return next(folder for folder in (place, *place.parents) if os.path.lexists(folder))


def check_directory(directory: str | None, on_instance: bool) -> None:
    """So that a mistake shows now, and not when the nodes are about to go."""
    if not directory:
        return
    real = Path(directory).resolve()
    is_temporary = on_instance and real.is_relative_to(TEMPORARY_DISK) and not real.is_relative_to(FILE_SHARE)
    if is_temporary or any(map(real.is_relative_to, IN_MEMORY)):
        raise AmlDaskError(
            f"Results cannot be kept in {directory}, which is emptied when this machine stops. Give "
            "--keep-directory a folder on a disk that lasts, such as ~/kept."
        )
    try:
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
    return own


def totals(session: str) -> Totals:
    with suppress(OSError, ValueError, TypeError):
        return Totals(*map(int, (session_folder(session) / TOTALS).read_text().split()))
    return Totals()


def all_totals() -> dict[str, Totals]:
    """Of the sessions that keep anything."""
    return {path.parent.name: totals(path.parent.name) for path in (home() / "sessions").glob(f"*/{TOTALS}")}


def write_totals(session: str, new: Totals) -> None:
    with suppress(OSError):  # A full disk stops other sessions' copying too.
        if new.nbytes:
            write_atomically(session_folder(session) / TOTALS, f"{new.nbytes} {new.progress}")
        else:
            (session_folder(session) / TOTALS).unlink()


def _files(session: str) -> Iterator[tuple[str, int]]:
    """Each file's path from the session's folder, and its size."""
    for folder in session_folder(session).glob(f"{PREFIX}*"):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    yield f"{folder.name}/{entry.name}", entry.stat().st_size


def _of_datasets(session: str) -> set[str]:
    return {name for dataset in datasets.read_all(session) for name in dataset.files.values()}


def resumable(session: str) -> Iterator[tuple[str, int, checked.About]]:
    """For a session with no scheduler: the files of its last run. It deletes those that nothing can use."""
    of_datasets = _of_datasets(session)
    if (run := runs.read(session)) is None:
        runs.remove(session)
    for name, nbytes in _files(session):
        if name not in of_datasets:
            about: checked.About = {}
            with suppress(OSError):
                about = checked.read_about(session_folder(session) / name) if run else {}
            if run and about.get("run") == run.id:
                yield name, nbytes, about
            else:
                checked.remove(session_folder(session) / name)


def tidy(session: str, to_free: float = 0) -> None:
    """For a session with no scheduler. Deletes what nothing can use, and `to_free` bytes of progress."""
    progress = 0
    for name, nbytes, _ in resumable(session):
        if to_free > 0:
            to_free -= nbytes
            checked.remove(session_folder(session) / name)
        else:
            progress += nbytes
    write_totals(session, Totals(sum(nbytes for _, nbytes in _files(session)), progress))
    if not holds_anything(session):
        _remove_folders(session)


def holds_anything(session: str) -> bool:
    return bool(totals(session).nbytes or datasets.paths(session))


def summary(session: str) -> str:
    """Such as "kept results (2 GiB) and the dataset 'frame'". Empty if it holds nothing."""
    if not holds_anything(session):
        return ""
    results = f"kept results ({size(totals(session).nbytes)})"
    names = [repr(dataset.name) for dataset in datasets.read_all(session)]
    return f"{results} and the dataset{'s' * (len(names) > 1)} {some(names)}" if names else results


def remove(session: str) -> None:
    """All of it. The datasets go first, so that none is left with a part of its results."""
    datasets.remove_all(session)
    runs.remove(session)
    _remove_folders(session)
    write_totals(session, Totals())


def _remove_folders(session: str) -> None:
    for own in session_folder(session).glob(f"{PREFIX}*"):
        shutil.rmtree(own.resolve(), ignore_errors=True)
        checked.remove(own)
