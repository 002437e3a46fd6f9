"""The folder that a download fills. Nothing is written outside it, and no file in it is replaced."""

from __future__ import annotations

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from amldask.backends.azure.results import Blob
from amldask.errors import AmlDaskError
from amldask.software.project_files import RESULTS

#: Gives a blob's bytes from an offset on.
Read = Callable[[Blob, int], Iterator[bytes]]
#: Besides `/`, what a system takes for a separator, a drive or the end of a name.
SPECIAL = "\\\0:" if os.name == "nt" else "\\\0"


class Refused(Exception):
    """One file is not written. Its text has the cause and the fix."""


def job_of(folder: Path) -> str | None:
    """The job whose files the folder is marked to hold."""
    with suppress(OSError):
        return (folder / RESULTS).read_text(errors="replace").strip()
    return None


class Folder:
    def __init__(self, path: Path, job: str) -> None:
        """Marks a new or empty folder. One with the user's own files must still travel as code."""
        self.job = job
        holder = job_of(path)
        if holder not in (None, job):
            raise AmlDaskError(f"{path} holds the files of job {holder}, not {job}. Choose another --output.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not any(path.iterdir()):
                (path / RESULTS).write_text(f"{job}\n")
        except OSError as error:
            raise AmlDaskError(
                f"Cannot write in {path}: {error.strerror}. Run `amldask download` with another --output."
            ) from None
        self.path = path.resolve()

    def receive(self, name: str, blob: Blob, read: Read, progress: Callable[[int], None]) -> None:
        """A file gets its name once it is whole, and a time by which the next download knows it unread."""
        path = self._place(name)
        version = hashlib.sha256(ascii((self.job, name, blob)).encode()).hexdigest()[:16]
        stamp = int(blob.modified) * 10**9 + int(version, 16) % 10**6 * 1000
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._place(posixpath.join(posixpath.dirname(name), f".amldask-part-{version}"))
            _fill(partial, blob, read, progress)
            os.utime(partial, ns=(stamp, stamp))
            if not os.path.lexists(path):
                partial.rename(path)
                return
            partial.unlink()
        status = path.stat()
        is_alike = path.is_file() and status.st_size == blob.size
        if not is_alike or (status.st_mtime_ns != stamp and not _has_content(path, read(blob, 0))):
            raise Refused("A different one is there, and stays. Move it away, or choose another --output.")
        progress(blob.size)

    def _place(self, name: str) -> Path:
        """Anyone who can write to the workspace's storage may have chosen the name."""
        parts = name.split("/")
        if any(part in ("", ".", "..") for part in parts) or any(sign in name for sign in SPECIAL):
            raise Refused("Its name is no plain path inside the folder. Fetch it in the studio.")
        path = self.path.joinpath(*parts)
        if Path(os.path.realpath(path)) != path:
            raise Refused("A symbolic link is in its way. Remove the link, or choose another --output.")
        return path


def _fill(partial: Path, blob: Blob, read: Read, progress: Callable[[int], None]) -> None:
    """Goes on from what is there. It seeks and does not append, so two downloads at once agree."""
    partial.touch()
    with open(partial, "r+b") as file:
        start = file.seek(0, os.SEEK_END)
        progress(start)
        for piece in read(blob, start):
            file.write(piece)
            progress(len(piece))
        if file.tell() != blob.size:
            file.truncate(0)
            raise Refused("Storage sent another size than it had listed. Download again.")


def _has_content(path: Path, pieces: Iterator[bytes]) -> bool:
    with open(path, "rb") as file:
        return all(file.read(len(piece)) == piece for piece in pieces)
