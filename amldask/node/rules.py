"""Decides whether a task may use a path: it must find what the caller has, and write nothing that is lost.

`watch.py` brings the calls here. Each check returns why the task must fail, or nothing.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from os import stat as real_stat
from typing import Iterable, NamedTuple  # noqa: UP035

from . import caller as callers
from .caller import Caller
from .messages import Sharing, Spec

#: Python looks for these as it imports and as it prints a traceback, and caches stay free.
FREE = re.compile(r"\.(py|pyc|pyi|so)$|/(__pycache__|\.cache|\.\w+_cache)(/|$)")
#: What libraries look for by themselves, in the working folder and above it.
CONFIGURATION = re.compile(
    r"/(\.(?!z(array|group|attrs|metadata))[^/]+(/.*)?|\w+rc|pyproject\.toml|setup\.cfg|tox\.ini)$"
)
#: These modules search the import path, or unpack the user's code into it.
IMPORTING = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "pkg_resources", "amldask.node.code")
SYSTEM = ("/proc", "/sys", "/dev")
LIBRARY = os.path.dirname(os.__file__) + os.sep


class CallerPath(NamedTuple):
    """A path in the caller's folder."""

    on_caller: str
    #: Whether the node has it through the mount.
    is_shared: bool
    #: Whether it lies among the modules that were sent, which are meant to stay as they were then.
    is_code: bool = False


def prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """For `(path + "/").startswith`."""
    return tuple(os.path.join(folder, "") for folder in folders if folder and folder != os.sep)


def exists(path: str) -> bool:
    try:
        real_stat(path)
    except (OSError, ValueError):
        return False
    return True


class Rules:
    def __init__(self, spec: Spec, sharing: Sharing, caller: Caller, scratch: str) -> None:
        self.sharing, self.caller = sharing, caller
        scratch = os.path.realpath(scratch)
        self.is_scratch = spec["working_folder"] == "scratch"
        project = spec["project"]
        self.share = project["share"] if project else ""
        #: Stands for the caller's disk where that is not shared. Tasks start in an empty folder below it.
        self.mirror = os.path.join(os.path.dirname(scratch) if self.is_scratch else scratch, "folder")
        self._code = os.path.join(scratch, "amldask-code-")
        self.folders = {*(project["places"] if project else ()), spec["directory"] or ""}
        self._hidden_in_home = os.path.expanduser("~/.")
        self._outputs = prefixes(spec["outputs"])
        self._own = [
            os.path.dirname(os.path.dirname(scratch)),  # The node's scratch folder, which has each worker's.
            sys.prefix,
            sys.base_prefix,
            os.environ.get("AMLDASK_NODE_UNPACKED", ""),
            *SYSTEM,
        ]
        self._own += [*spec["mounts"], *spec["outputs"]]
        self._shared, self._mounts = prefixes(sharing["places"]), prefixes(spec["mounts"])
        #: Files of the node's that were found to be like the caller's, as the caller had them then.
        self._alike: dict[str, callers.FileEntry] = {}
        self.add_folder("")

    def add_folder(self, folder: str) -> None:
        """A client may work in another folder than the one from which the pool was started."""
        self.folders.add(folder)
        folders = prefixes(self.folders)
        if os.path.join(tempfile.gettempdir(), "").startswith(folders):  # Temporary files stay free.
            os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=os.path.dirname(self.mirror))
        self._free = tuple(own for own in prefixes(self._own) if not any(f.startswith(own) for f in folders))
        #: The quick test that lets nearly every absolute path through.
        self.watched = (*folders, *prefixes([self.mirror, self.sharing["mount"]]), self._code)

    def start_of(self, folder: str) -> str:
        """Where the tasks of a client that works in this folder start."""
        return folder if (folder + os.sep).startswith(self._shared) else self.mirror + folder

    def place(self, path: str) -> CallerPath | None:
        """None for a path outside the caller's folder."""
        full = os.path.normpath(os.path.join(os.getcwd(), path) if path[:1] != os.sep else path)
        mount = self.sharing["mount"]
        if full.startswith(self._code) and (real := os.path.realpath(full)).startswith(self._code):
            return CallerPath(os.sep + real[len(self._code) :].partition(os.sep)[2], False, True)
        if full.startswith(self._code):  # A link beside a module.
            full = real
        if (full + os.sep).startswith(self.mirror + os.sep):
            return CallerPath(full[len(self.mirror) :] or os.sep, False)
        if mount and (full + os.sep).startswith(mount + os.sep):
            return CallerPath(self.sharing["places"][0] + full[len(mount) :], True)
        if (full + os.sep).startswith(self._shared):
            return CallerPath(full, True)
        if (full + os.sep).startswith((*self._free, self._hidden_in_home)):
            return None
        leaves_mount = path[:1] != os.sep and (os.getcwd() + os.sep).startswith(self._shared)
        return CallerPath(full, False) if leaves_mount or (full + os.sep).startswith(self.watched) else None

    # The checks

    def read(self, path: str) -> str:
        place = self.place(path)
        if place is None:
            return self._read_store(path)
        if place.is_shared or _is_usual(place.on_caller):
            return ""
        if os.path.isdir(path) or ((self.is_scratch or place.is_code) and exists(path)):
            return ""
        theirs = self.caller.entry(place.on_caller)
        if theirs and not exists(path):
            return self.lacks(place.on_caller)
        if theirs and not self._is_alike(path, place.on_caller, theirs):
            return (
                f"A task read {place.on_caller!r}, of which its node has another version than you. {self.fix}"
            )
        return ""

    def listing(self, path: str) -> str:
        place = self.place(path)
        if place is None or not exists(path):
            return self.read(path)
        if place.is_shared or _is_usual(place.on_caller):
            return ""
        missing = self.caller.ask(callers.one_beyond, place.on_caller, os.listdir(path))
        return self.lacks(os.path.join(place.on_caller, missing)) if missing else ""

    def write(self, path: str) -> str:
        place = self.place(path)
        if place and place.is_shared and self.sharing["writable"]:
            return ""
        if place and _is_usual(place.on_caller, writing=True):
            return ""
        if place and not self.is_scratch:
            return self.loses(place.on_caller)
        return self._write_store(place.on_caller if place else os.path.abspath(path))

    def _read_store(self, path: str) -> str:
        """Zarr takes a missing chunk for its fill value, so the caller's stores are checked anywhere."""
        if "zarr" not in sys.modules or exists(path):
            return ""
        full = os.path.abspath(path)
        if (full + os.sep).startswith(self._free) and not full.startswith((*self._outputs, *self._mounts)):
            return ""
        if _is_usual(full) or not self.caller.entry(full):
            return ""
        store = self.caller.ask(callers.store_of, full)
        return self.lacks(store) if store else ""

    def _write_store(self, full: str) -> str:
        in_outputs = (full + os.sep).startswith(self._outputs)
        if "zarr" not in sys.modules or FREE.search(full) or (full.startswith(self._free) and not in_outputs):
            return ""
        if not (store := self.caller.ask(callers.store_of, full)):
            return ""
        if in_outputs:
            return (
                f"A task wrote part of the Zarr store {store!r} to an `outputs` place, while the rest of it "
                f"is on your machine's own disk. Write to amldask.data_path({store!r}), which is the same "
                "place for you and for every node, or to amldask.shared_path(...)."
            )
        return self.loses(store)

    def _is_alike(self, path: str, on_caller: str, theirs: callers.FileEntry) -> bool:
        ours = real_stat(path)
        if (ours.st_size, int(ours.st_mtime)) == (theirs.size, theirs.changed) or self._alike.get(
            path
        ) == theirs:
            return True
        if ours.st_size == theirs.size and callers.digest(path) == self.caller.ask(callers.digest, on_caller):
            self._alike[path] = theirs
        return self._alike.get(path) == theirs

    # What the user is told

    def lacks(self, path: str) -> str:
        return f"A task needs {path!r}, which is on your machine and not on its node. {self.fix}"

    def loses(self, path: str) -> str:
        return (
            f"A task wrote {path!r} on its node, where you would never see it. {self.fix} For files that "
            "may be lost, use a temporary folder, or set `working_folder: scratch`."
        )

    @property
    def fix(self) -> str:
        fix = "Use amldask.shared_path(NAME), a place that you and every node can read and write."
        if problem := self.sharing["problem"]:
            use = (
                "read your folder on the file share, but not write"
                if self.sharing["mount"]
                else "not use the file share"
            )
            return f"{fix} Nodes can {use}: {problem}."
        if self.sharing["mount"]:
            return f"{fix} Nodes share only {self.sharing['places'][-1]}, so you may move it there."
        if self.share:
            return f"{fix} Or start the pool from a project's folder on the file share, under {self.share}."
        return fix


def _is_usual(path: str, writing: bool = False) -> bool:
    """Whether this is an import, a cache, our unpacking of code, or a library's look for its settings."""
    if FREE.search(path) and not (writing and path.endswith((".py", ".pyi", ".so"))):
        return True
    frame, by_library = sys._getframe(1), False
    while frame := frame.f_back:  # type: ignore[assignment]
        file = frame.f_code.co_filename
        if str(frame.f_globals.get("__name__")).startswith(IMPORTING):
            return True
        if "-packages/" in file:
            by_library = by_library or not re.search(r"-packages/(dask|distributed)/", file)
        elif not file.startswith((LIBRARY, "<frozen ", "<amldask_node")):
            break
    return by_library and not writing and bool(CONFIGURATION.search(path))
