"""Repeats a standalone job's `client.run` calls on a worker that its nanny has started again.

Such a job never sleeps or grows, so a worker plugin does here what `scheduler/set_up.py` does for a session.
"""

from __future__ import annotations

import pickle
from typing import Any

from . import dask_internals

NAME = "amldask-repeat"
#: The most bytes of calls that are remembered.
MAX_BYTES = 64 * 2**20
WAY_OUT = "Remove the cause, or set `repeat_run: false`."


class Remembered:
    """The calls so far."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        #: Each call's pickled function, args and kwargs, in the order in which they are repeated.
        self.calls: list[dict[str, bytes]] = []
        self.is_whole = True
        dask_internals.on_run_everywhere(scheduler, self.note)
        scheduler.add_plugin(_forgetting(self), name=NAME)

    def note(self, call: dict[str, bytes], replies: list[Any]) -> None:
        """Remembers a call, unless it changed shared files."""
        if any("wrote" in reply for reply in replies):
            return
        self.calls = [*(earlier for earlier in self.calls if earlier != call), call]
        if sum(len(part) for known in self.calls for part in known.values()) > MAX_BYTES:
            self.calls = []
            self.is_whole = False
        dask_internals.set_later_workers_plugin(self.scheduler, NAME, _plugin(self.calls, self.is_whole))


def _plugin(calls: list[dict[str, bytes]], is_whole: bool) -> bytes:
    """A worker takes no task until its plugins are set up."""
    import cloudpickle
    from distributed.diagnostics.plugin import WorkerPlugin

    class Repeat(WorkerPlugin):
        async def setup(self, worker: Any) -> None:
            await repeat(worker, calls, is_whole)

    return cloudpickle.dumps(Repeat())


async def repeat(worker: Any, calls: list[dict[str, bytes]], is_whole: bool) -> None:
    if not is_whole:
        return _fail_tasks(worker, f"more than {MAX_BYTES // 2**20} MiB were sent with client.run")
    for call in calls:
        problem = await dask_internals.run_again(worker, call)
        if problem:
            name = getattr(pickle.loads(call["function"]), "__name__", "...")
            return _fail_tasks(worker, f"client.run({name}) failed there, with {problem}")
    return None


def _forgetting(remembered: Remembered) -> Any:
    from distributed.diagnostics.plugin import SchedulerPlugin

    class Forgetting(SchedulerPlugin):
        def restart(self, scheduler: Any) -> None:
            remembered.calls, remembered.is_whole = [], True
            dask_internals.set_later_workers_plugin(scheduler, NAME, None)

    return Forgetting()


def _fail_tasks(worker: Any, cause: str) -> None:
    def refuse() -> None:
        raise RuntimeError(
            f"Worker {worker.name} was started again and is not set up as before: {cause}. {WAY_OUT}"
        )

    dask_internals.replace_tasks(worker, lambda _: refuse)
