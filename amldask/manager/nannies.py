"""Keeps a `LocalCluster` from closing the nannies of workers that a map restarts.

Some time after a worker leaves (`lost-worker-timeout`, 15 s), the cluster closes its nanny for good unless a
worker of that name is connected at that instant. With many restarts, sooner or later none is.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from distributed import LocalCluster

_lock = threading.Lock()
_setting = ExitStack()
_maps = 0


@contextmanager
def keep_nannies(client: Any) -> Iterator[None]:
    """Dask's config is global, so the first map to begin changes it and the last to end restores it."""
    global _maps
    # Other cluster classes need the timeout, to notice that a job has ended.
    if client.cluster is not None and not isinstance(client.cluster, LocalCluster):
        yield
        return
    with _lock:
        _maps += 1
        if _maps == 1:
            _setting.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "365d"}))
    try:
        yield
    finally:
        with _lock:
            _maps -= 1
            if not _maps:
                _setting.close()
