"""The scheduler's kept files, and their room within the one `keep_limit` of all the user's sessions."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amldask.control import process
from amldask.model.words import size
from amldask.scheduler.state import SessionState
from amldask.store import checked, kept
from amldask.store.files import session_folder

#: Bytes of the disk that are left for the record and the logs.
RESERVE = 16 * 2**20


@dataclass(eq=False, slots=True)
class File:
    #: Its path from the session's folder.
    name: str
    nbytes: int
    #: The result's type, and whether `run --resume` may use it.
    type: str | None = None
    is_resumable: bool = False


def disk_problem(error: OSError) -> str:
    return f"they cannot be written ({error.strerror}; --keep-directory names another place)"


class Disk:
    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.session = state.record.session
        self.root = session_folder(self.session)
        self.nbytes = 0
        #: Of those, the ones that have yet to reach the disk.
        self.unwritten = 0
        #: The files that only save computing, each with the seconds that it saves, and their bytes.
        self.progress: dict[File, float] = {}
        self.progress_bytes = 0
        self._folders: dict[Path | None, Path] = {}
        self._written = 0
        self._told = kept.totals(self.session)
        #: One, so that a write comes after the deletions that have made room for it.
        self._thread = ThreadPoolExecutor(1, "amldask-disk")

    def path(self, file: File) -> Path:
        return self.root / file.name

    def room(self, for_progress: bool = False) -> tuple[float, str]:
        """The bytes that it can still take, and why no more. Progress makes way for any other result."""
        limits = self.state.limits
        try:
            free = kept.free_bytes(self.session, limits.keep_directory) - self.unwritten
        except OSError as error:
            return 0, disk_problem(error)
        others = self._others().values()
        used = self.nbytes + sum(totals.nbytes for totals in others)
        limit = (free + used) / 2 if limits.keep_limit is None else limits.keep_limit
        yielding = 0 if for_progress else self.progress_bytes + sum(totals.progress for totals in others)
        if free - RESERVE < limit - used:
            return (
                free - RESERVE + yielding,
                f"the disk has only {size(free)} free (--keep-directory names another)",
            )
        why = f"--keep-limit is {size(limit) if limit else 'off'}"
        if limit and (theirs := sum(totals.nbytes - totals.progress for totals in others)):
            why += f", of which your other sessions use {size(theirs)}"
        return limit - used + yielding, why

    def excess(self) -> float:
        """The bytes by which all that is kept passes the limit, or the disk's size."""
        return -self.room(for_progress=True)[0]

    def _others(self) -> dict[str, kept.Totals]:
        return {name: totals for name, totals in kept.all_totals().items() if name != self.session}

    def new_file(self, nbytes: int) -> File:
        """It counts from now on, before it is written. Raises OSError."""
        directory = self.state.limits.keep_directory
        if directory not in self._folders or not self._folders[directory].is_dir():
            self._folders[directory] = kept.new_folder(self.session, directory)
        self._written += 1
        return self.add(File(f"{self._folders[directory].name}/{self._written}", nbytes))

    def add(self, file: File) -> File:
        self.nbytes += file.nbytes
        return file

    def mark_as_progress(self, file: File, seconds: float) -> None:
        self.unmark(file)
        self.progress[file] = seconds
        self.progress_bytes += file.nbytes

    def unmark(self, file: File) -> None:
        if self.progress.pop(file, None) is not None:
            self.progress_bytes -= file.nbytes

    def worth(self, file: File) -> float:
        """Seconds of computing that each of its bytes saves."""
        return self.progress[file] / file.nbytes

    def delete(self, file: File) -> None:
        self.unmark(file)
        self.nbytes -= file.nbytes
        self._thread.submit(checked.remove, self.path(file))

    def after_deletions(self, action: Callable[[], Any] = lambda: None) -> asyncio.Future[Any]:
        """Runs it off the event loop."""
        return asyncio.wrap_future(self._thread.submit(action))

    def tell_others(self) -> None:
        totals = kept.Totals(self.nbytes, self.progress_bytes)
        if totals != self._told:
            self._told = totals
            kept.write_totals(self.session, totals)

    def take_from_ended_sessions(self, nbytes: float) -> None:
        """Deletes progress of sessions that have no scheduler. A live one sees the excess by itself."""
        live = {running.session for running in process.running().values()}
        for name, totals in self._others().items():
            if nbytes > 0 and totals.progress and name not in live:
                kept.tidy(name, nbytes)
                nbytes -= totals.nbytes - kept.totals(name).nbytes
