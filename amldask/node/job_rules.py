"""`rules.py` for the other nodes of a standalone job, whose caller is the script on the first node.

Each node has its own copy of the script's folder, and only `outputs` in it is shared.
"""

from __future__ import annotations

import os
import time
from typing import Callable  # noqa: UP035

from . import caller as callers
from .caller import Caller
from .messages import JobSharing, Spec
from .rules import CallerPath, Rules, _is_usual, prefixes

#: Seconds for a node to see what the first has written to the mount.
VISIBLE_TIME = 120.0


class JobRules(Rules):
    def __init__(self, spec: Spec, sharing: JobSharing, caller: Caller, scratch: str) -> None:
        #: The job's code folder on this node, and on the first.
        self.code = os.environ["AMLDASK_NODE_CODE"]
        self._first = sharing["first"]
        super().__init__({**spec, "directory": self._first["folder"]}, sharing, caller, scratch)
        mounts = [path for name, path in os.environ.items() if name.startswith("AMLDASK_NODE_OUTPUT_")]
        self._seen_by_script = prefixes([*spec["outputs"], *mounts])

    def start_of(self, folder: str) -> str:
        """The script may have changed its working folder."""
        top = self._first["folder"]
        if folder and not (folder + os.sep).startswith(top + os.sep):
            return self.mirror + folder
        return self.code + folder[len(top) :]

    def place(self, path: str) -> CallerPath | None:
        place = super().place(path)
        if place and (place.on_caller + os.sep).startswith(self.code + os.sep):
            return place._replace(on_caller=self._first["folder"] + place.on_caller[len(self.code) :])
        return place

    def read(self, path: str) -> str:
        place = self.place(path)
        if place is None or _is_usual(place.on_caller):
            return super().read(path)
        if place.is_shared:
            return self._wait_for(lambda: self._outdated(path, place.on_caller))
        if os.path.isfile(path) and not self.is_scratch and not self.caller.entry(place.on_caller):
            return f"A task read {place.on_caller!r}, which its node has and the script has not. {self.fix}"
        return super().read(path)

    def listing(self, path: str) -> str:
        place = self.place(path)
        if place is None or not os.path.isdir(path) or _is_usual(place.on_caller):
            return self.read(path)

        def missing() -> str:
            known = [*os.listdir(path), *self._first["own"]]
            name = self.caller.ask(callers.one_beyond, place.on_caller, known)
            return str(name and os.path.join(place.on_caller, name))

        if place.is_shared:
            return self._wait_for(missing)
        lacked = missing()
        return lacked and self.lacks(lacked)

    def _write_store(self, full: str) -> str:
        """A store on one of the job's mounts is whole."""
        return "" if (full + os.sep).startswith(self._seen_by_script) else super()._write_store(full)

    def _outdated(self, path: str, on_caller: str) -> str:
        """The first node's path, if that node has a later version than this one."""
        theirs = self.caller.entry(on_caller)
        (ours,) = callers.describe([path])
        if not theirs or (ours and (theirs.is_folder or ours[1] == theirs.size or ours[2] > theirs.changed)):
            return ""
        return on_caller

    def _wait_for(self, unseen: Callable[[], str]) -> str:
        """The first node writes through a mount too, which may take a while to send a large file."""
        deadline = time.monotonic() + VISIBLE_TIME
        while True:
            path = unseen()
            if not path:
                return ""
            if time.monotonic() > deadline:
                return (
                    f"A task needs {path!r}, which its node did not see within {VISIBLE_TIME:.0f} s. Close "
                    "the file before tasks read it, or use amldask.shared_path(NAME)."
                )
            time.sleep(0.1)

    def lacks(self, path: str) -> str:
        return f"A task needs {path!r}, which is on the job's first node and not on its own. {self.fix}"

    @property
    def fix(self) -> str:
        if not self.sharing["problem"]:
            return "Put it under outputs/, which all the job's nodes share."
        return (
            "Pass the data to and from the script, or use amldask.shared_path(NAME) or a place in the "
            f"`outputs` setting. This node does not share outputs/: {self.sharing['problem']}."
        )
