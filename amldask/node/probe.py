"""Finds out whether a mount shows each side's changes to the other at once. Azure promises nothing of it."""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable  # noqa: UP035

from .caller import Caller

#: Starts the name of the folder that one probe makes and removes.
PREFIX = ".amldask-probe-"
#: Seconds after which a probe's folder must be that of a node which died.
ABANDONED = 3600
#: The files that the reader tries to open before and after each step, whether or not they exist.
NAMES = ("awaited", "moved")
STEPS = (
    "a new file",
    "a name that was missing a moment ago",
    "a file overwritten at the same size",
    "a file overwritten at another size",
    "a rename",
    "a deletion",
    "a large file just after it was closed",
)

#: Runs a function of this module on one side, with that side's path of the probe's folder first.
Side = Callable[..., Any]


def problem_with(mount: str, folder: str, caller: Caller, writing: bool) -> str:
    """What goes wrong if the node uses `mount` for the caller's `folder`. Empty if nothing does."""
    name = PREFIX + os.urandom(6).hex()

    def on_node(part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(os.path.join(mount, name, part), *arguments)

    def on_caller(part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return caller.ask(function, os.path.join(folder, name, part), *arguments)

    try:
        on_caller("", begin)
        if problem := _first_unseen(partial(on_caller, "down"), partial(on_node, "down")):
            return f"nodes do not see at once {problem}"
        if writing and (problem := _first_unseen(partial(on_node, "up"), partial(on_caller, "up"))):
            return f"your machine does not see at once, from a node, {problem}"
    except OSError as error:
        return f"a test of it failed ({error})"
    finally:
        if writing:  # A slow mount would otherwise bring the folder back with a late write.
            on_node("", finish)
        with suppress(OSError):
            on_caller("", finish)
    return ""


def _first_unseen(writer: Side, reader: Side) -> str:
    """Each look lists the folder again, and fills whatever caches the reader has."""
    for number, step in enumerate(STEPS):
        reader(look)
        try:
            written = writer(change, number)
        except OSError as error:
            return f"{step}, which was refused ({error})"
        if reader(look) != written:
            return step
    return ""


def begin(folder: str) -> None:
    parent = os.path.dirname(folder.rstrip(os.sep))
    for name in os.listdir(parent):
        with suppress(OSError):
            old = os.path.join(parent, name)
            if name.startswith(PREFIX) and time.time() - os.stat(old).st_mtime > ABANDONED:
                shutil.rmtree(old)
    for part in ("down", "up"):
        os.makedirs(os.path.join(folder, part))


def finish(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def change(folder: str, step: int) -> str:
    """Takes one of `STEPS`. Returns what a look must then give, from what was written and not read back."""
    large = bytes(range(256)) * 4096
    after: list[dict[str, bytes]] = [
        {"new": b"one"},
        {"new": b"one", "awaited": b"two"},
        {"new": b"one", "awaited": b"six"},
        {"new": b"one", "awaited": b"seven"},
        {"new": b"one", "moved": b"seven"},
        {"new": b"one"},
        {"new": b"one", "large": large},
    ]
    before = after[step - 1] if step else {}
    if STEPS[step] == "a rename":
        os.replace(os.path.join(folder, "awaited"), os.path.join(folder, "moved"))
    elif STEPS[step] == "a deletion":
        os.remove(os.path.join(folder, "moved"))
    else:
        (name,) = (name for name, content in after[step].items() if before.get(name) != content)
        with open(os.path.join(folder, name), "wb") as file:
            file.write(after[step][name])
    return _summary(
        sorted(after[step]), {name: (len(content), content) for name, content in after[step].items()}
    )


def look(folder: str) -> str:
    listed, files = [], {}
    with suppress(FileNotFoundError):
        listed = sorted(os.listdir(folder))
    for name in {*listed, *NAMES}:
        with suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
            files[name] = os.stat(file.name).st_size, file.read()
    return _summary(listed, files)


def _summary(listed: list[str], files: dict[str, tuple[int, bytes]]) -> str:
    digests = {name: (size, hashlib.sha256(content).hexdigest()) for name, (size, content) in files.items()}
    return repr((listed, sorted(digests.items())))
