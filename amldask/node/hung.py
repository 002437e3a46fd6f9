"""What a scheduler asks of nodes and workers to find hung tasks, and what those answer."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import traceback
from typing import Any, Iterable  # noqa: UP035

from . import dask_internals

#: Seconds for a node or a worker to answer.
TIMEOUT = 30.0
#: Of a stack, the innermost frames that are shown.
FRAMES = 12
NO_STACK = "Its worker did not say where it stands."


async def quiet(scheduler: Any, workers: Iterable[Any]) -> float:
    """Seconds since any of these workers' nodes showed a sign of life. One that does not say is alive."""
    nannies = {}
    for worker in workers:
        origin = dask_internals.registered_with(worker, "amldask")
        if not origin:
            return 0.0
        nannies[origin["job"], origin["rank"]] = worker.nanny
    answers = await _ask_all(scheduler, nannies.values(), "amldask_quiet")
    return min((answer if isinstance(answer, float) else 0.0 for answer in answers), default=math.inf)


async def stacks(scheduler: Any) -> dict[Any, str]:
    """By key, where each running task stands."""
    busy = [worker for worker in scheduler.workers.values() if worker.processing]
    found = {task.key: NO_STACK for worker in busy for task in worker.executing}
    for answer in await _ask_all(scheduler, [worker.address for worker in busy], "amldask_stacks"):
        if not isinstance(answer, BaseException):
            found.update(answer)
    return found


async def _ask_all(scheduler: Any, addresses: Iterable[str], operation: str) -> list[Any]:
    calls = [asyncio.wait_for(getattr(scheduler.rpc(address), operation)(), TIMEOUT) for address in addresses]
    return await asyncio.gather(*calls, return_exceptions=True)


def own_stacks(worker: Any) -> list[tuple[Any, str]]:
    """A DaskManager's item runs in a thread beside its task, and is what that task waits for."""
    frames = sys._current_frames()
    items = [thread.ident for thread in threading.enumerate() if thread.name == "amldask-item"]
    found = []
    for thread, key in dask_internals.running_tasks(worker).items():
        frame = frames.get(thread)
        if frame and items and str(key).startswith("evaluate-"):
            frame = frames.get(items[-1] or 0)
        if frame:
            found.append((key, "".join(traceback.format_stack(frame, FRAMES)).rstrip()))
    return found
