"""Files that several processes share: where they live, locks on them, and writes that never tear."""

from __future__ import annotations

import hashlib
import os
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from amldask.errors import AmlDaskError


class Busy(AmlDaskError):
    """A lock was not got in time."""


def home() -> Path:
    """Session records, logs and keys."""
    named = os.environ.get("AMLDASK_HOME")
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "amldask"
    return Path(named or default).expanduser().absolute()


def file_name(session: str) -> str:
    """A session's name may come from anyone's job label, and must lead to no other path."""
    return quote(session, safe="").replace(".", "%2E")[:200]


def session_folder(session: str) -> Path:
    return home() / "sessions" / file_name(session)


def private_folder(session: str) -> Path:
    """For keys: beside the record, unless that is on the share that every ComputeInstance mounts."""
    folder = session_folder(session)
    return runtime_folder() / "sessions" / folder.name if _is_shared(folder) else folder


def rendered_folder() -> Path:
    """For the private files of rendered jobs that belong to no live session."""
    return (runtime_folder() if _is_shared(home()) else home()) / "rendered"


def _is_shared(folder: Path) -> bool:
    paths = (folder, folder.resolve())
    return any("cloudfiles" in path.parts or path.is_relative_to("/mnt/batch/tasks/shared") for path in paths)


def runtime_folder() -> Path:
    """Locks and local jobs. It is apart from `home()`, so that deleting that loses no running job."""
    user = os.getuid() if hasattr(os, "getuid") else None  # On Windows the folder above is the user's own.
    mine = Path(tempfile.gettempdir()) / f"amldask-{user}"
    mine.mkdir(mode=0o700, exist_ok=True)
    found = mine.lstat()
    if user is not None and (
        found.st_uid != user or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077
    ):
        raise AmlDaskError(f"{mine} is not a private folder of yours. Remove it, or set TMPDIR.")
    folder = mine / hashlib.sha256(os.fsencode(home())).hexdigest()[:10]
    folder.mkdir(exist_ok=True)
    return folder


def write_atomically(path: Path, text: str | bytes) -> None:
    """Only the user can read the file, and a reader sees the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".writing-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """Raises OSError. Each write starts a line, so that one torn by a full disk spoils no other."""
    if text := "".join(f"\n{line}" for line in lines):
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text.encode())


def read_from(path: Path, start: int) -> Iterator[bytes]:
    """A file, if it exists, from this byte on and in pieces. A negative `start` counts from its end."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(path.stat().st_size + start, 0) if start < 0 else start)
        yield from iter(lambda: file.read(2**16), b"")


@contextmanager
def locked(name: str, timeout: float, holder: str) -> Iterator[None]:
    """Raises Busy if `holder`, such as "changing session s", keeps it. It ends with its holder's process."""
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        with suppress(OSError):  # A full disk must not stop `down`.
            lock = FileLock(runtime_folder() / f"{file_name(name)}.lock", thread_local=False)
            try:
                held.enter_context(lock.acquire(timeout, poll_interval=0.02))
            except Timeout:
                fix = "Let it finish or end it, then try again."
                raise Busy(f"Another command is still {holder}. {fix}") from None
        yield


def try_lock(handle: int, shared: bool = False) -> bool:
    """On an open file, so that a child process can inherit the lock. Windows has none such."""
    import fcntl

    with suppress(BlockingIOError):
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        return True
    return False


def start_detached(command: Sequence[Any], log: Path, **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that outlives this one and its terminal."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        )
    threading.Thread(target=process.wait, daemon=True).start()  # So that a notebook collects no zombie.
    return process
