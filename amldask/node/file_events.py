"""Python's audit events for files, and the paths that each names."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

#: For each audit event: the check, the positions of its paths, and that of the descriptor they may be under.
EVENTS: dict[str, tuple[str, tuple[int, ...], int | None]] = {
    "open": ("read", (0,), None),
    "sqlite3.connect": ("read", (0,), None),
    "os.listdir": ("listing", (0,), None),
    "os.scandir": ("listing", (0,), None),
    "os.mkdir": ("write", (0,), 2),
    "os.remove": ("write", (0,), 1),
    "os.rmdir": ("write", (0,), 1),
    "os.rename": ("write", (0, 1), 2),
    "os.truncate": ("write", (0,), None),
    "os.link": ("write", (1,), 3),
    "os.symlink": ("write", (1,), 2),
    "shutil.rmtree": ("write", (0,), None),
}
#: The events that may change a file, each with the positions of its paths. An `open` does by its flags.
CHANGES = {
    event: positions for event, (check, positions, _) in EVENTS.items() if check == "write" or event == "open"
}
#: Functions of Python's that open a name under a folder's descriptor, which the event does not say.
UNDER_A_DESCRIPTOR = ("_rmtree_safe_fd", "_rmtree_safe_fd_step", "_fwalk")


def paths_of(event: str, arguments: tuple[Any, ...], caller: FrameType) -> list[str]:
    """Those that are absolute or start at the working folder. Descriptors, and names under one, are not."""
    _, positions, under = EVENTS[event]
    if under is not None and arguments[under] not in (-1, None):
        return []
    given = ["." if arguments[position] is None else arguments[position] for position in positions]
    paths = [os.fsdecode(path) for path in given if not isinstance(path, int)]
    if event == "open" and caller.f_code.co_name in UNDER_A_DESCRIPTOR:
        return [path for path in paths if os.path.isabs(path)]
    return [path for path in paths if path not in ("", ":memory:")]
