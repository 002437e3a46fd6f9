"""Asks a new Python process what it would import. The caller and each node ask in the same way.

A new process has read the .pth files as they are now, and no program has changed its path. It runs this
file's text, which therefore imports nothing of ours.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import machinery, util

TYPE_CHECKING = False  # Importing `typing` would double the time that the process takes.
if TYPE_CHECKING:
    from typing import Iterator  # noqa: UP035

    from .messages import Location, Survey

#: Without the working folder, which Python puts first for -c.
COMMAND = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.stdin.read())"
#: Precedes the answer, since a .pth file may print too.
MARK = "\nsurvey: "
TIMEOUT = 120
#: Looking for these would find this program, or import all of setuptools.
NOT_ASKED = ("__main__", "__pycache__", "distutils")


def ask(python: str, variables: dict[str, str], names: list[str] | None = None) -> Survey:
    """Finds these top-level modules, or all that there are. Raises OSError if that Python does not answer."""
    import subprocess

    source = globals().get("__source__") or __loader__.get_source(__name__)  # type: ignore[name-defined]
    program = f"{source}\nanswer({names!a})".encode()
    try:
        done = subprocess.run(
            [python, "-c", COMMAND], input=program, env=variables, capture_output=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"it gave no answer in {TIMEOUT} s") from None
    _, mark, rest = done.stdout.decode(errors="replace").rpartition(MARK)
    if not mark:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(said or f"it ended with status {done.returncode}")
    survey: Survey = json.loads(rest.partition("\n")[0])
    return survey


def answer(names: list[str] | None) -> None:
    path = list(sys.path)
    hooks = [(name.partition(".")[0], file) for name, file in _hooks()]
    if names is None:
        names = [name for name, _ in hooks]
        names += [name for entry in path for name in _names_in(entry)]
    modules = {}
    for name in sorted(set(names).difference(NOT_ASKED)):
        location = _locate(name) if name.isidentifier() else None
        if location:
            modules[name] = location
    hooked = sorted({file for name, file in hooks if name in modules})  # Other tables name no modules.
    print(MARK + json.dumps({"path": path, "modules": modules, "hooked": hooked}))


def _locate(name: str) -> Location | None:
    """None also for a module that is built into Python, which nothing can shadow."""
    try:
        spec = util.find_spec(name)
    except Exception:  # A hook can raise anything, and an import would fail too.
        return None
    if spec is None:
        return None
    file = os.path.abspath(spec.origin) if spec.origin and spec.has_location else None
    folders = [os.path.abspath(path) for path in spec.submodule_search_locations or () if os.sep in path]
    return {"file": file, "folders": folders} if file or folders else None


def _names_in(entry: str) -> Iterator[str]:
    """The names that may be modules there, and those that its installed packages say they provide."""
    try:
        names = os.listdir(entry)
    except NotADirectoryError:
        import pkgutil

        names = [module.name for module in pkgutil.iter_modules([entry])]
    except OSError:
        return
    for name in names:
        yield name.partition(".")[0]
        if name.endswith(".dist-info"):
            yield name.partition("-")[0].lower()
            listing = os.path.join(entry, name, "top_level.txt")
            if os.access(listing, os.R_OK):
                with open(listing, errors="replace") as file:
                    yield from file.read().split()


def _hooks() -> Iterator[tuple[str, str]]:
    """Each module's name and path in the tables that import hooks keep, as those of build tools do."""
    usual = (machinery.BuiltinImporter, machinery.FrozenImporter, machinery.PathFinder)
    owners: list[object] = [finder for finder in sys.meta_path if finder not in usual]
    owners += [sys.modules.get(getattr(owner, "__module__", "")) for owner in [*owners, *sys.path_hooks]]
    for owner in owners:
        for attribute, table in list(getattr(owner, "__dict__", {}).items()):
            if not isinstance(table, dict) or attribute.startswith("__"):
                continue
            for name, value in table.items():
                for path in value if isinstance(value, list) else [value]:
                    if isinstance(name, str) and isinstance(path, str) and os.path.isabs(path):
                        yield from ((name, file) for file in (path, path + ".py") if os.path.exists(file))
