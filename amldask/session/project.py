"""Finds the caller's project, and whether it lies on the instance's file share, which nodes can mount."""

from __future__ import annotations

import os
import re
from pathlib import Path

from amldask.errors import AmlDaskError
from amldask.node.messages import Project
from amldask.settings import Settings

#: Where a ComputeInstance has the share, and the datastore that it is.
SHARE, DATASTORE = "~/cloudfiles/code", "workspaceworkingdirectory"
#: Azure ML would evaluate or decode these in a datastore's path.
NOT_IN_A_URI = re.compile(r"[$%#?\\\x00-\x1f\ud800-\udfff]")


def described(settings: Settings, can_retry: bool) -> Project:
    """`can_retry` says that a job which fails for the mount would be submitted again without it."""
    linked, here = Path(SHARE).expanduser(), Path.cwd()
    config = settings.origin.path.parent.resolve() if settings.origin.path else here
    folders = [config, here] if here.is_relative_to(config) else [here]
    project = Project(
        places=[str(folders[0])], mount=None, share=SHARE if linked.is_dir() else "", problem=""
    )
    share = linked.resolve()
    if not project["share"] or not here.is_relative_to(share):
        return project
    folder = next((folder for folder in folders if _is_a_project(folder, share)), None)
    if folder is None:
        project["problem"] = "its top and Users/ hold everybody's files. Work in a folder of your own"
        return project
    inside = folder.relative_to(share)
    project["places"] = list(dict.fromkeys([str(folder), str(linked / inside)]))
    if settings.working_folder == "scratch":
        project["problem"] = "the pool has `working_folder: scratch`"
    elif not can_retry:
        project["problem"] = "only pools of a session with its own scheduler mount it"
    elif NOT_IN_A_URI.search(str(inside)):
        project["problem"] = "Azure ML cannot mount a folder with one of $ % # ? \\ in its name"
    else:
        _check_local_directory(settings, project["places"])
        project["mount"] = f"azureml://datastores/{DATASTORE}/paths/{inside.as_posix()}/"
    return project


def _is_a_project(folder: Path, share: Path) -> bool:
    """Never the share's top or `Users/`."""
    if not folder.is_relative_to(share):
        return False
    return [part.lower() for part in folder.relative_to(share).parts] not in ([], ["users"])


def _check_local_directory(settings: Settings, places: list[str]) -> None:
    chosen = Path(os.path.normpath(settings.local_directory or "."))
    if any(chosen.is_relative_to(place) for place in places):
        raise AmlDaskError(
            f"local_directory is {chosen}, in the project's folder, which nodes share. They spill to a "
            "disk of their own: leave the setting out, or name a folder such as /mnt/scratch."
        )
