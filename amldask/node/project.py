"""Puts the mount of the caller's project at the project's own paths, as far as the probe allows."""

from __future__ import annotations

import os
from contextlib import suppress

from . import caller as callers
from . import probe
from .caller import Caller
from .messages import Sharing, Spec
from .prepare import log


def mounts(spec: Spec) -> tuple[str, str]:
    """The writable mount and the read-only one, which follow those of the settings. Empty if not given."""
    if not (project := spec["project"]) or not project["mount"]:
        return "", ""
    writable = os.environ.get(f"AMLDASK_NODE_OUTPUT_{len(spec['outputs'])}", "")
    return writable, os.environ.get(f"AMLDASK_NODE_MOUNT_{len(spec['mounts'])}", "")


def reserved(spec: Spec) -> list[str]:
    """The paths at which the mount may come to lie. Nothing of ours may be put there."""
    project = spec["project"]
    return project["places"] if project and project["mount"] else []


def share(spec: Spec, caller: Caller) -> Sharing:
    """Where only reading works, the read-only mount is used, so that a compiled library's write fails too."""
    project, (writable, read_only) = spec["project"], mounts(spec)
    if project and not project["mount"] and _is_there_already(spec, project["places"][0], caller):
        return Sharing(places=project["places"][:1], mount=project["places"][0], writable=True, problem="")
    if not (project and project["mount"]):
        return Sharing(
            places=[], mount="", writable=spec["local"], problem=project["problem"] if project else ""
        )
    problem, mount = "the job's template leaves that mount out", ""
    if writable and read_only:
        problem = probe.problem_with(writable, project["places"][0], caller, writing=True)
        unreadable = problem and probe.problem_with(read_only, project["places"][0], caller, writing=False)
        mount = "" if unreadable else read_only if problem else writable
        problem = unreadable or problem
    if mount and (obstacle := _link(project["places"], mount)):
        problem, mount = obstacle, ""
    use = "not shared" if not mount else "shared for reading" if problem else "shared for reading and writing"
    log(f"the project's folder is {use}" + (f": {problem}" if problem else ""))
    places = project["places"] if mount else []
    return Sharing(
        places=places, mount=mount and os.path.realpath(mount), writable=not problem, problem=problem
    )


def _is_there_already(spec: Spec, folder: str, caller: Caller) -> bool:
    """A prologue may have mounted a network disk that the caller has at the same path.

    The probe writes in the caller's folder, so it is tried only on one that looks the same.
    """
    if spec["working_folder"] == "scratch" or not os.path.isdir(folder) or os.path.realpath(folder) != folder:
        return False
    with suppress(OSError):
        ours = [name for name in os.listdir(folder) if not name.startswith(probe.PREFIX)]
        theirs = caller.ask(callers.one_beyond, folder, ours)
        has_ours = all(caller.entries([os.path.join(folder, name) for name in ours[:100]]))
        return has_ours and not theirs and not probe.problem_with(folder, folder, caller, writing=True)
    return False


def _link(places: list[str], mount: str) -> str:
    """Returns why it cannot, having linked none."""
    made = []
    try:
        for place in places:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.symlink(mount, place)
            made.append(place)
    except OSError as error:
        for place in made:
            with suppress(OSError):
                os.remove(place)
        return f"a node cannot put it at {error.filename2 or error.filename} ({error.strerror})"
    return ""
