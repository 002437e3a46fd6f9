"""Runs a failed task again in this process, on the inputs that were stored with it."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from amldask import client_internals
from amldask.errors import AmlDaskError
from amldask.model.words import size
from amldask.node import shared
from amldask.node.failure_list import FailedTask
from amldask.node.imports import add_folders
from amldask.store import checked, failures


def load(session: str, entries: Sequence[FailedTask]) -> Callable[[], Any]:
    """`entries` are the failures of one task. This process moves to the folder in which it ran."""
    about, frames = _stored(session, entries)
    if about["folder"]:
        with suppress(OSError):
            os.chdir(about["folder"])
    sys.path[:0] = [os.getcwd()]
    add_folders(about["imports"])
    if about["shared"]:
        shared.configure(about["shared"])
    rest = iter(frames[1:])
    try:
        task = pickle.loads(frames[0])
        inputs = {
            key: client_internals.deserialise(header, [bytearray(frame) for frame in islice(rest, number)])
            for key, header, number in about["inputs"]
        }
    except Exception as error:
        raise AmlDaskError(
            f"The task or its inputs cannot be read here: {error!r}. Run `replay` in the environment that "
            "the session was started from, with your modules where they were."
        ) from None
    return partial(task, inputs)


def _stored(session: str, entries: Sequence[FailedTask]) -> tuple[checked.About, list[memoryview]]:
    problem = (
        f"a session stores those of its latest {failures.STORED_TASKS} failed tasks, up to "
        f"{size(failures.ALL_BYTES)} in all, and a submitted job stores none"
    )
    stored = {path.name: path for path in failures.folder(session).glob("*.task")}
    for path in filter(None, (stored.get(str(entry.get("inputs"))) for entry in entries)):
        try:
            about, frames = checked.read(path)
        except OSError:
            about = {"problem": "their file is damaged"}
        if "problem" not in about:
            return about, frames
        problem = about["problem"]
    raise AmlDaskError(
        f"The inputs of {entries[0]['key']} are not stored: {problem}. While a client holds its future, "
        "client.recreate_error_locally(future) runs it in that process."
    )
