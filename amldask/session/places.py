"""The text that `data_path` takes: checking it, and splitting it into a root and a path below.

It needs only the standard library, since a submitted script uses it too.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from amldask.errors import AmlDaskError, excerpt, suggestion
from amldask.node import shared
from amldask.node.messages import Shared

SPEC_VARIABLE = "AMLDASK_NODE_SPEC"
#: A datastore, with or without its workspace, or a data asset. A path may follow either.
REFERENCE = re.compile(
    r"(azureml://(?:[^/]+/)*?datastores/[\w-]+/paths|azureml:[\w.-]+(?::[\w.-]+|@latest)?)(?=/|$)", re.ASCII
)
FORMS = (
    "a place from `mounts` or `outputs` such as '/data/rain', 'azureml://datastores/NAME/paths/PATH' or "
    "'azureml:ASSET:VERSION'"
)


class Root(NamedTuple):
    """A place, datastore or data asset, and where it leads."""

    name: str
    target: Shared
    is_output: bool = False

    def locate(self, text: str) -> str:
        """The URL or path of `text`, which is this root or lies below it. It also sets up fsspec."""
        shared.configure(self.target)
        below = text.removeprefix(self.name)
        path = self.target["root"].rstrip("/") + below or "/"
        if self.is_output and "://" not in path and not re.search(r"[*\[]", below):
            folder = os.path.dirname(path) if below else path
            try:
                os.makedirs(folder, exist_ok=True)  # A URL needs no folders, so a path must not either.
            except OSError as error:
                raise AmlDaskError(f"Cannot make {folder}: {error.strerror}. Check `outputs`.") from None
        return path


def checked(given: object) -> str:
    """The text in its one spelling: with no empty or `.` part, and no slash at its end."""
    text = os.fspath(given) if isinstance(given, (str, os.PathLike)) else None
    if not isinstance(text, str) or not (text.startswith("/") or REFERENCE.match(text)):
        raise AmlDaskError(f"data_path cannot use {excerpt(given)}. Give {FORMS}.")
    if text.startswith("azureml://"):
        text = unquote(text)
    start = reference_in(text) or ""
    below = text.removeprefix(start)
    if ".." in text.split("/") or re.search(r"[?#\\\x00-\x1f]|:[:/]", below):
        raise AmlDaskError(
            f"data_path cannot use {excerpt(given)}. Give a path without `..`, `?`, `#`, `::` or a "
            "backslash; in a glob, use `*` or `[0-9]`."
        )
    return start + tidy(below) or "/"


def tidy(path: str) -> str:
    return "".join(f"/{part}" for part in path.split("/") if part not in ("", "."))


def reference_in(text: str) -> str | None:
    """The datastore or data asset that the text starts with."""
    found = REFERENCE.match(text)
    return found[0] if found else None


def lies_in(text: str, root: str) -> bool:
    return f"{text}/".startswith(f"{root}/")


def on_this_node(text: str) -> Root:
    """The place of this node's job that holds `text`. On the local backend it leads to its source."""
    spec = json.loads(os.environ[SPEC_VARIABLE])
    for setting in ("mounts", "outputs"):
        for place, folder in spec[setting].items():
            if lies_in(text, tidy(place)):
                return Root(tidy(place), Shared(root=folder or place, options={}), setting == "outputs")
    raise unknown(text, [*spec["mounts"], *spec["outputs"]])


def unknown(text: str, places: Iterable[str]) -> AmlDaskError:
    known = sorted(set(places))
    hint = suggestion(text, known) or (f" The places are {', '.join(known)}." if known else "")
    return AmlDaskError(
        f"data_path: {text} is in no place that `mounts` or `outputs` names.{hint} Add it to one of those "
        "settings, or give its datastore URI."
    )


def needs_workspace(reference: str) -> AmlDaskError:
    return AmlDaskError(
        f"data_path: {reference} is in an Azure ML workspace, and this is the local backend. Configure a "
        "workspace, or map a place to a folder's full path in `mounts` and give that place."
    )
