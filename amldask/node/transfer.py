"""A worker's part in moving results off a node that is leaving. `scheduler/transfer.py` directs it."""

from __future__ import annotations

import asyncio
from typing import Any

from . import dask_internals

#: The share of its memory at which Dask pauses a worker.
PAUSE = 0.8
#: While a result is unpickled, both its bytes and the object are in memory.
COPIES = 2


def install(worker: Any) -> None:
    import psutil  # Only now, since the launcher starts in the image's Python, which may lack it.

    async def amldask_measure(keys: list[Any]) -> list[int | None]:
        sizes = []
        for key in keys:
            sizes.append(dask_internals.serialised_size(worker, key))
            await asyncio.sleep(0)
        return sizes

    async def amldask_receive(source: str, keys: list[Any], nbytes: int) -> list[Any] | None:
        """Returns the keys that it has taken, or None if it has no room."""
        limit = dask_internals.memory_limit(worker)
        if limit and psutil.Process().memory_info().rss + COPIES * nbytes > PAUSE * limit:
            return None
        return await _take(worker, source, keys)

    worker.handlers.update(amldask_measure=amldask_measure, amldask_receive=amldask_receive)


async def _take(worker: Any, source: str, keys: list[Any]) -> list[Any]:
    """A result that cannot be unpickled here, for a package that is missing, holds back no other."""
    try:
        return await dask_internals.copy_from(worker, source, keys)
    except OSError:
        return []
    except Exception:
        if len(keys) == 1:
            return []
    taken = []
    for key in keys:
        taken += await _take(worker, source, [key])
    return taken
