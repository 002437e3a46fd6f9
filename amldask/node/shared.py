"""The place that every process of a session can write to, and what fsspec must know to reach it."""

from __future__ import annotations

import atexit
import json
import os
import re
import sys
import weakref
from functools import lru_cache

from .messages import Shared

#: Holds a `Shared`, as JSON, in a process that amldask has started.
VARIABLE = "AMLDASK_NODE_SHARED"


def configure(shared: Shared) -> None:
    """Makes its options the defaults for `az://`, here and in child processes. The user's own stand."""
    if shared["options"]:
        _quieten_exit()
        if identity := os.environ.get("DEFAULT_IDENTITY_CLIENT_ID"):
            os.environ.setdefault("AZURE_CLIENT_ID", identity)
        options = {**shared["options"], **json.loads(os.environ.get("FSSPEC_AZ") or "{}")}
        os.environ["FSSPEC_AZ"] = json.dumps(options)
        if config := sys.modules.get("fsspec.config"):  # It has read the variables already.
            config.conf["az"] = {**options, **config.conf.get("az", {})}


@lru_cache(None)
def _quieten_exit() -> None:
    """At exit adlfs closes each file system on its loop, and raises for Zarr's, which have none."""

    def detach() -> None:
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            owner, _, arguments, _ = finalizer.peek() or (None, None, (), None)
            if type(owner).__module__.startswith("adlfs.") and arguments[:1] == (None,):
                finalizer.detach()

    weakref.finalize(sys, int)  # Python's own exit hook is now registered, and so runs after ours.
    atexit.register(detach)


def locate(shared: Shared, name: object) -> str:
    text = os.fspath(name) if isinstance(name, (str, os.PathLike)) else ""
    if (
        not text
        or text.startswith("/")
        or ".." in text.split("/")
        or re.search(r"[?#\\\x00-\x1f]|:[:/]", text)
    ):
        raise ValueError(
            f"shared_path cannot use {name!r}. Give a relative name such as 'heat.zarr' or 'runs/7/out.csv', "
            "without `..`, `?`, `#` or a backslash."
        )
    configure(shared)
    path = "/".join([shared["root"], *(part for part in text.split("/") if part not in ("", "."))])
    if "://" not in path:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
