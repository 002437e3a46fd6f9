"""Repeats a standalone job's `client.run` calls on a worker that its nanny has started again.

Such a job never sleeps or grows, so a worker plugin does here what `scheduler/set_up.py` does for a session.
"""

from __future__ import annotations

import pickle
from typing import Any

NAME = "amldask-repeat"
#: The most bytes of calls that are remembered.
MAX_BYTES = 64 * 2**20
WAY_OUT = "Remove the cause, or set `repeat_run: false`."


class Remembered:
    """The calls so far. It is the scheduler's handler of `broadcast`."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        #: Each call's pickled function, args and kwargs, in the order in which they are repeated.
        self.calls: list[dict[str, bytes]] = []
        self.is_whole = True
        scheduler.handlers["broadcast"] = self.broadcast
        scheduler.add_plugin(_forgetting(self), name=NAME)

    async def broadcast(self, msg: dict[str, Any], **request: Any) -> Any:
        replies = await self.scheduler.broadcast(msg=msg, **request)
        is_run = msg.get("op") == "run" and request.get("on_error") == "return_pickle" and msg["wait"]
        everywhere = request.get("workers") is None and not request.get("nanny")
        if is_run and everywhere and all(map(_is_repeatable, replies.values())):
            call = {name: msg[name] for name in ("function", "args", "kwargs")}
            self.calls = [*(earlier for earlier in self.calls if earlier != call), call]
            if sum(len(part) for known in self.calls for part in known.values()) > MAX_BYTES:
                self.calls, self.is_whole = [], False
            self.scheduler.worker_plugins[NAME] = _plugin(self.calls, self.is_whole)
        return replies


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
        reply = await worker.handlers["run"](None, **call)
        if reply["status"] != "OK":
            name = getattr(pickle.loads(call["function"]), "__name__", "...")
            return _fail_tasks(worker, f"client.run({name}) failed there, with {reply['exception_text']}")
    return None


def _is_repeatable(reply: Any) -> bool:
    return isinstance(reply, dict) and reply["status"] == "OK" and "wrote" not in reply


def _forgetting(remembered: Remembered) -> Any:
    from distributed.diagnostics.plugin import SchedulerPlugin

    class Forgetting(SchedulerPlugin):
        def restart(self, scheduler: Any) -> None:
            remembered.calls, remembered.is_whole = [], True
            scheduler.worker_plugins.pop(NAME, None)

    return Forgetting()


def _fail_tasks(worker: Any, cause: str) -> None:
    from dask._task_spec import Task

    def refuse() -> None:
        raise RuntimeError(
            f"Worker {worker.name} was started again and is not set up as before: {cause}. {WAY_OUT}"
        )

    compute = worker.stream_handlers["compute-task"]
    worker.stream_handlers["compute-task"] = lambda run_spec, **task: compute(
        run_spec=Task(task["key"], refuse), **task
    )
