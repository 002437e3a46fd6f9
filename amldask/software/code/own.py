"""Tells the user's own modules from Python's and from installed packages."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

#: These run the session itself or start each process, so they never travel as the user's code.
NEVER_OWN = ("amldask", "dask", "distributed", "sitecustomize", "usercustomize", "__main__", "__mp_main__")


def import_root(module: ModuleType) -> str | None:
    """The folder from which one of the user's own modules was imported. None for any other module."""
    spec: Any = getattr(module, "__dict__", {}).get("__spec__")  # A lazy module would load for an attribute.
    if not (getattr(spec, "has_location", False) and isinstance(spec.origin, str)):
        return None
    return root_of(spec.name, spec.origin)


def root_of(name: str, file: str) -> str | None:
    """The same for the module of this name in this file. A file whose path is not its name has none."""
    parts = name.split(".")
    folder, last = os.path.split(os.path.abspath(file))
    stem = last.partition(".")[0]
    ending = os.sep.join(["", *parts])
    place = folder if stem == "__init__" else os.path.join(folder, stem)
    if parts[0] in NEVER_OWN or not place.endswith(ending):
        return None
    return _own_folder(place.removesuffix(ending) or os.sep)


@cache
def _own_folder(folder: str) -> str | None:
    """With its links resolved, unless it holds the standard library or installed packages."""
    real = os.path.realpath(folder)
    library = os.path.realpath(os.path.dirname(os.__file__))
    if any(part.endswith(("site-packages", "dist-packages")) for part in folder.split(os.sep)):
        return None
    if real == library or real.startswith((library + os.sep, os.path.join(sys.base_prefix, "DLLs"))):
        return None
    try:
        installed = any(name.endswith(".dist-info") for name in os.listdir(real))  # As by `pip --target`.
    except OSError:  # A zip file.
        return None
    return None if installed else real
