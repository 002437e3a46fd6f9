"""Where a process finds the user's modules, and what it says of one that is missing."""

from __future__ import annotations

import sys
from typing import Any

from . import dask_internals

REMEDY = (
    "A package gets there with `environment: here` (after a later install, `amldask sync`) or with --pip; "
    "a module of your own when a client from amldask.connect() or AMLCluster has imported it, or with --code."
)
REMOVED = (
    "Nodes have what the module's file defines. A reload leaves names in your process that the file no "
    "longer has. Put it back in the file and reload."
)


def add_folders(folders: list[str]) -> None:
    """Before installed packages, which they are meant to replace, and after the standard library."""
    installed = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
    place = min(installed, default=len(sys.path))
    sys.path[place:place] = folders


def name_missing_modules(module: Any, where: str) -> None:
    """Has the errors that this module of Dask's sends to clients say how to supply a missing module."""

    def with_remedy(error: BaseException) -> BaseException:
        of_graph = dask_internals.is_unreadable_graph(error)
        missing = error.__cause__ if of_graph else error
        if isinstance(missing, ModuleNotFoundError):
            if REMEDY not in str(missing):
                missing.msg = f"{str(missing).rstrip('.')} {where}. {REMEDY}"
                missing.args = (missing.msg,)
            error = missing
        elif of_graph and isinstance(missing, AttributeError) and "get attribute" in str(missing):
            error = AttributeError(f"{missing}. {REMOVED}")
        return error

    dask_internals.rewrite_errors(module, with_remedy)
