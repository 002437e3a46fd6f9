"""Puts a copy of the caller's environment where a job can take it, packing and uploading only what is new."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from amldask.backends.base import Backend
from amldask.errors import AmlDaskError
from amldask.model.words import Say, size
from amldask.node.messages import Archive
from amldask.software.copy.archive import Contents
from amldask.software.copy.importable import MAX_LOOSE_BYTES
from amldask.store import files

#: Seconds between lines of progress.
PACE = 3.0
#: So many paths of a list are named.
SHOWN = 3


def uploaded(contents: Contents, backend: Backend, say: Say) -> Archive:
    tell_exceptions(contents, say)
    sha256, length = contents.archives.get(contents.digest) or ("", 0)
    uri = backend.find_upload(_name(sha256), length) if sha256 else None
    if uri is None:
        with _scratch(files.home() / "environments") as folder:
            sha256, length = _pack(contents, file := Path(folder, "archive"), say)
            if (uri := backend.find_upload(_name(sha256), length)) is None:
                say(f"Uploading {size(length)} to the workspace's storage.")
                uri = backend.upload(_name(sha256), file, _progress("Uploaded", length, say))
    return contents.described(uri, sha256)


def saved(contents: Contents, folder: Path, say: Say) -> Archive:
    """For a rendered job, whose submitter uploads it."""
    tell_exceptions(contents, say)
    sha256, length = contents.archives.get(contents.digest) or ("", 0)
    if not (file := _file(folder, sha256)).is_file() or file.stat().st_size != length:
        with _scratch(folder) as scratch:
            sha256, _ = _pack(contents, draft := Path(scratch, "archive"), say)
            os.replace(draft, file := _file(folder, sha256))
    return contents.described(str(file.absolute()), sha256)


def tell_exceptions(contents: Contents, say: Say) -> None:
    """Names what a user would expect in the copy and is not there, and the reverse. It shows no value."""
    own = contents.environment
    if own.activation.withheld:
        say(
            f"Warning: activation sets {', '.join(own.activation.withheld)}. Nodes do not get what looks "
            "like a secret, since others can read the copy. Give it with --env."
        )
    added = [path for walk in own.walks for path in walk.added]
    if added:
        say(f"Nodes get package data that git ignores: {_some(added)}. .amlignore keeps it here.")
    credentials = [path for walk in own.walks for path in walk.credentials]
    if credentials:
        say(f"Others can read the copy, so these stay behind: {_some(credentials)}.")
    modules = [path for walk in own.walks for path in walk.ignored]
    if modules:
        say(f"Git ignores these and no module imports them, so they stay behind: {_some(modules)}.")
    too_large = [path for walk in own.walks for path in walk.too_large]
    if too_large:
        say(
            f"Data outside a package stays behind above {size(MAX_LOOSE_BYTES)}: {_some(too_large)}. If "
            "tasks need it, move it into a package, or use mounts."
        )


def _some(paths: list[Path]) -> str:
    shown = ", ".join(map(str, paths[:SHOWN]))
    return f"{shown} and {len(paths) - SHOWN:,} more" if len(paths) > SHOWN else shown


def _name(sha256: str) -> str:
    return f"environments/{sha256}.tar.zst"


def _file(folder: Path, sha256: str) -> Path:
    return folder / f"environment-{sha256[:16]}.tar.zst"


def _scratch(parent: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent, prefix=".packing-")
    except OSError as error:
        raise AmlDaskError(f"Cannot write in {parent}: {error.strerror}. Free some space there.") from None


def _pack(contents: Contents, file: Path, say: Say) -> tuple[str, int]:
    say(f"Packing the environment {contents.environment.prefix}: {size(contents.bytes)}.")
    return contents.pack(file, _progress("Packed", contents.bytes, say))


def _progress(verb: str, total: int, say: Say) -> Callable[[int], None]:
    due = time.monotonic() + PACE

    def tell(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + PACE
            say(f"{verb} {size(done)} of {size(total)}.")

    return tell
