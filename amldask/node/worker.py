"""What each worker process does before it registers."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import imports, shared
from .effects import Effects
from .messages import LOST_WRITE, Origin, Spec

#: Dask runs this as a preload. A worker that is no copy of the launcher first loads these modules.
PRELOAD = """
import base64, os, sys, zlib
def dask_setup(worker):
    if "amldask_node" not in sys.modules:
        exec(zlib.decompress(base64.b64decode(os.environ["AMLDASK_NODE_LAUNCHER"])), {"__name__": "worker"})
    sys.modules["amldask_node.worker"].set_up(worker, %r)
"""
#: In a job's working folder: what Azure ML keeps or writes itself, and what is ours or Python's.
NOT_LOST = re.compile(r"outputs|(user_|azureml-)?logs|__pycache__|(amldask-|\.).*|.*\.(py|so)")


def set_up(worker: Any, origin: Origin) -> None:
    spec: Spec = json.loads(os.environ["AMLDASK_NODE_SPEC"])
    if "numpy.random" in sys.modules:  # Forked workers would all draw the same numbers.
        sys.modules["numpy.random"].seed()
    worker.http_server.stop()  # Nothing may reach it, and it would hold a port outside the range.
    del worker.services["dashboard"]
    worker.startup_information["amldask"] = lambda _: origin
    Effects(worker, _shared_folders(spec), [worker.local_directory])
    with suppress(OSError):  # Out of memory, lose a worker: losing the launcher fails the job.
        Path("/proc/self/oom_score_adj").write_text("500")
    multiprocessing.current_process().daemon = False  # So that tasks may start processes.
    fail_unreadable_tasks(worker)
    report_unreadable_results(worker)
    imports.name_missing_modules(sys.modules["distributed.worker"], "on the nodes")
    if spec["local"]:
        with suppress(OSError):
            os.chdir(spec["directory"] or ".")
    elif not spec["script"] or origin["rank"]:  # A standalone job's first node keeps what is written there.
        worker.plugins["amldask-writes"] = Writes(worker, [os.getcwd(), *filter(None, [spec["directory"]])])


def _shared_folders(spec: Spec) -> list[str]:
    """Local workers share the user's folder too."""
    place = json.loads(os.environ.get(shared.VARIABLE, "{}"))
    own = spec["directory"] if spec["local"] else None
    mounts = [folder or name for name, folder in spec["outputs"].items()]
    return [folder for folder in (place.get("root"), own, *mounts) if folder and "://" not in folder]


class Unreadable:
    """Stands for a task that could not be unpickled, and fails in its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def fail(self) -> None:
        raise self.error


def fail_unreadable_tasks(worker: Any) -> None:
    """Dask unpickles a task as it reads the scheduler's stream, where an error would end the worker."""
    from dask._task_spec import Task
    from distributed.protocol import core

    pickle, compute = core.pickle, worker.stream_handlers["compute-task"]

    def loads(data: bytes, **options: Any) -> Any:
        try:
            return pickle.loads(data, **options)
        except Exception as error:
            if b"dask._task_spec" not in bytes(data[:64]):  # Whoever asked for it handles the error.
                raise
            return Unreadable(error)

    def compute_task(run_spec: Any, **task: Any) -> None:
        if isinstance(run_spec, Unreadable):
            run_spec = Task(task["key"], run_spec.fail)
        compute(run_spec=run_spec, **task)

    core.pickle = SimpleNamespace(**{**vars(pickle), "loads": loads})  # type: ignore[assignment]
    worker.stream_handlers["compute-task"] = compute_task


def report_unreadable_results(worker: Any) -> None:
    """Has the scheduler fail the tasks that need a result which cannot be unpickled, as after an edit."""
    module: Any = sys.modules["distributed.worker"]
    usual = module.get_data_from_worker

    async def fetch(rpc: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        def reuse(address: str, comm: Any) -> None:
            if sys.exc_info()[0]:  # Its peer would take the next request for the end of this one.
                comm.abort()
            rpc.reuse(address, comm)

        formats = {"serializers": rpc.serializers, "deserializers": rpc.deserializers}
        try:
            return await usual(
                SimpleNamespace(connect=rpc.connect, reuse=reuse, **formats), keys, *arguments, **options
            )
        except OSError:
            raise
        except Exception as error:
            if len(keys) == 1:
                await worker.scheduler.amldask_unreadable(
                    worker=worker.address, key=next(iter(keys)), problem=repr(error)
                )
                return {"status": "OK", "data": {}}
        data = {}
        for key in keys:
            data.update((await fetch(rpc, [key], *arguments, **options)).get("data", {}))
        return {"status": "OK", "data": data}

    module.get_data_from_worker = fetch


class Writes:
    """A worker plugin that notices new files in the node's working folder, and in one named as the user's.

    Looking at the folders, and not at Python's calls, also finds what compiled libraries write.
    """

    def __init__(self, worker: Any, folders: list[str]) -> None:
        self.worker = worker
        self.stamps = {folder: _stamp(folder) for folder in folders}
        self.seen = {path for folder in folders for path in _entries(folder)}

    def transition(self, key: object, start: str, finish: str, **_: Any) -> None:
        if start not in ("executing", "long-running"):
            return
        for folder, stamp in self.stamps.items():
            if (now := _stamp(folder)) != stamp:
                self.stamps[folder], new = now, sorted(_entries(folder) - self.seen)
                self.seen.update(new)
                if new:
                    self.warn(new[0])

    def warn(self, path: Path) -> None:
        shown = path
        with suppress(OSError):
            while len(below := list(shown.iterdir())) == 1 and len(shown.parts) < len(path.parts) + 2:
                shown = below[0]
        self.worker.log_event(
            "warn",
            f"{LOST_WRITE} {str(shown)!r} on its node's own disk, which no other machine can read and which "
            f"is lost when the node goes. Write under amldask.shared_path({path.name!r}) instead.",
        )


def _stamp(folder: str) -> int:
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return 0


def _entries(folder: str) -> set[Path]:
    """Without modules and links, which `sync` and mounts put there."""
    with suppress(OSError):
        found = [path for path in Path(folder).iterdir() if not NOT_LOST.fullmatch(path.name)]
        return {path for path in found if not path.is_symlink() and not (path / "__init__.py").exists()}
    return set()


def warn_once(scheduler: Any) -> None:
    """Has a scheduler pass on only the first warning of a lost write since its latest client came."""
    usual = scheduler.log_event
    warned: set[str] = set()

    def log_event(topic: Any, msg: Any) -> None:
        if topic == "warn" and isinstance(msg, str) and msg.startswith(LOST_WRITE):
            clients = {name for name in scheduler.clients if not name.startswith("Client-worker")}
            if clients <= warned:
                return
            warned.clear()
            warned.update(clients)
        usual(topic, msg)

    scheduler.log_event = log_event
