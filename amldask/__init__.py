"""Dask on Azure Machine Learning. The six names here are the whole public Python surface."""

from __future__ import annotations

import gc
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from amldask.errors import AmlDaskError
from amldask.software.code.sources import SOURCES

if TYPE_CHECKING:
    from amldask.cluster import AMLCluster
    from amldask.manager.dask_manager import DaskManager
    from amldask.session.connect import connect
    from amldask.session.data import data_path
    from amldask.session.shared import shared_path

__all__ = ["AMLCluster", "AmlDaskError", "DaskManager", "connect", "data_path", "shared_path"]

SOURCES.watch()  # At once, since a file may be edited long before the first client sends it.

# These import Dask, which a command such as `amldask --list` must not wait for.
_HOMES = {
    "AMLCluster": "amldask.cluster",
    "DaskManager": "amldask.manager.dask_manager",
    "connect": "amldask.session.connect",
    "data_path": "amldask.session.data",
    "shared_path": "amldask.session.shared",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'amldask' has no attribute {name!r}")
    # A standalone job's node may have only Dask.
    inside = "AMLDASK_NODE_STANDALONE" in os.environ and name != "DaskManager"
    collecting = gc.isenabled()
    gc.disable()  # Imports make no garbage, and looking for it takes a fifth of their time.
    try:
        return getattr(import_module("amldask.standalone.inside" if inside else _HOMES[name]), name)
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return list(__all__)
