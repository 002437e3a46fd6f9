"""What this process has on its import path before the standard library, and what a new one would import."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from amldask.errors import AmlDaskError
from amldask.node import survey
from amldask.node.messages import Survey

INSTALLED = ("site-packages", "dist-packages", ".egg")


def python_path() -> list[str]:
    """The PYTHONPATH, in absolute paths, that would give a new process this one's order of imports.

    It also has the zip files and the folders of installed packages that the program has put first, since
    clients send only the user's own modules.
    """
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry]
    named = {_absolute(entry, path) for entry in _given()}
    library = sysconfig.get_path("stdlib")
    first = path[: path.index(library)] if library in path else []
    named.update(entry for entry in first if _holds_installed(entry))
    # Of two equal entries the earlier may be the script's folder, so the later one counts.
    entries = list(dict.fromkeys(entry for entry in reversed(path) if entry in named))
    if os.sep in entries:
        raise AmlDaskError(
            "PYTHONPATH names /, and the whole disk cannot be copied to nodes. Take that entry out; an empty "
            "one stands for the working folder."
        )
    return entries[::-1]


def surveyed(python: str, entries: list[str]) -> Survey:
    """What a new process of this Python would import with these entries as its PYTHONPATH."""
    variables = dict(os.environ)
    if sys.flags.ignore_environment:
        variables = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
    variables["PYTHONPATH"] = os.pathsep.join(entries)
    variables["PYTHONUSERBASE"] = site.getuserbase()
    variables["PYTHONNOUSERSITE"] = "" if site.ENABLE_USER_SITE else "1"
    try:
        return survey.ask(python, variables)
    except OSError as error:
        raise AmlDaskError(
            f"Cannot ask {python} what it would import: {error}. Repair this environment, so that "
            f"`{python} -c pass` works."
        ) from None


def _given() -> list[str]:
    """The entries of the variable, now and when the process started, since a program may change it."""
    values = [os.environ.get("PYTHONPATH", "")]
    with suppress(OSError):
        started = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        values += [line.removeprefix("PYTHONPATH=") for line in started if line.startswith("PYTHONPATH=")]
    return [entry for value in values if value for entry in value.split(os.pathsep)]


def _absolute(entry: str, path: list[str]) -> str | None:
    """As it is in `path`. Python resolved a relative entry in the folder where the process started."""
    if os.path.isabs(entry):
        return os.path.abspath(entry)
    for folder in (os.getcwd(), os.path.realpath(os.environ.get("PWD", "")), *path[:1]):
        candidate = os.path.abspath(os.path.join(folder, entry))
        if candidate in path:
            return candidate
    ending = os.sep + os.path.normpath(entry).replace("../", "")
    return next((candidate for candidate in path if candidate.endswith(ending)), None)


def _holds_installed(entry: str) -> bool:
    if os.path.isfile(entry) or entry.endswith(INSTALLED):
        return True
    with suppress(OSError):
        return any(name.endswith(".dist-info") for name in os.listdir(entry))
    return False
