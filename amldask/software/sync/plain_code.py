"""Sends the user's code to a plain `dask scheduler` and its workers.

It has no keeper, so workers that have imported an older version restart only while it holds no task.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from typing import Any

from amldask import client_internals
from amldask.errors import AmlDaskError
from amldask.model.protocol import Bundle
from amldask.model.words import some
from amldask.node import code
from amldask.node.dask_internals import run_on_scheduler
from amldask.software.code import tree

#: Seconds for its workers to restart.
RESTART_TIME = 120


def call(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """The fields of a request to run one of `node.code`'s functions."""
    return {"function": by_value(function), "args": by_value(arguments)}


def by_value(value: Any) -> bytes:
    import cloudpickle

    cloudpickle.register_pickle_by_value(code)
    return cloudpickle.dumps(value)


async def send(scheduler: Any, bundles: list[Bundle]) -> None:
    for bundle in bundles:
        await _send(scheduler, bundle)


async def _send(scheduler: Any, bundle: Bundle) -> None:
    name = "amldask-code-" + hashlib.sha256(tree.identity(bundle).encode()).hexdigest()[:8]
    new = tree.joined([bundle], version=time.time_ns())
    old = await run_on_scheduler(scheduler, **call(code.installed_tree, name)) or tree.joined([])
    if tree.is_same(old, new):
        return
    difference = tree.difference(old, new)
    in_use = await client_internals.run_on_workers(scheduler, **call(code.in_use, name, difference))
    stale = {address: modules for address, modules in in_use.items() if modules}
    if stale and await run_on_scheduler(scheduler, **call(code.holds_tasks)):
        raise AmlDaskError(
            f"Workers have imported an older {some(set().union(*stale.values()))}, and a plain `dask "
            "scheduler` cannot keep their results while they restart. Release your futures or call "
            "`client.restart()`, and try again."
        )
    on_scheduler = code.scheduler_plugin(name, new, stale=bool(difference["altered"] or difference["files"]))
    await client_internals.add_scheduler_plugin(scheduler, name, by_value(on_scheduler), replace=True)
    errors = await client_internals.add_worker_plugin(
        scheduler, name, by_value(code.worker_plugin(name, new))
    )
    for address, error in errors.items():
        raise AmlDaskError(f"Worker {address} could not unpack your code: {error}")
    if stale:
        await scheduler.restart_workers(workers=list(stale), timeout=RESTART_TIME, stimulus_id=name)
