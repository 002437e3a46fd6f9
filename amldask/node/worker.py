"""What each worker process does before it registers."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from . import hung, imports, life, openssl, shared
from .caller import Caller
from .effects import Effects
from .folders import Folders
from .messages import CALLERS_FOLDERS, STANDALONE_VARIABLE, JobSharing, Origin, Sharing, Spec
from .rules import Rules
from .watch import Watch

#: Dask runs this as a preload. A worker that is no copy of the launcher first loads these modules.
PRELOAD = """
import os, sys, zipfile
def dask_setup(worker):
    if "amldask_node" not in sys.modules:
        with zipfile.ZipFile(os.environ["AMLDASK_NODE_PRIVATE"]) as private:
            exec(private.read("__main__.py"), {"__name__": "worker"})
    sys.modules["amldask_node.worker"].set_up(worker, %r)
"""


def set_up(worker: Any, origin: Origin) -> None:
    spec: Spec = json.loads(os.environ["AMLDASK_NODE_SPEC"])
    if "numpy.random" in sys.modules:  # Forked workers would all draw the same numbers.
        sys.modules["numpy.random"].seed()
    openssl.isolate_errors()
    worker.http_server.stop()  # Nothing may reach it, and it would hold a port outside the range.
    del worker.services["dashboard"]
    life.mark_as_dasks(set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()})
    worker.handlers["amldask_stacks"] = lambda: hung.own_stacks(worker)
    worker.startup_information["amldask"] = lambda _: origin
    Effects(worker, _shared_folders(spec, origin["sharing"]), [worker.local_directory])
    with suppress(OSError):  # Out of memory, lose a worker: losing the launcher fails the job.
        Path("/proc/self/oom_score_adj").write_text("500")
    multiprocessing.current_process().daemon = False  # So that tasks may start processes.
    fail_unreadable_tasks(worker)
    report_unreadable_results(worker)
    imports.name_missing_modules(sys.modules["distributed.worker"], "on the nodes")
    if spec["script"]:
        os.environ[STANDALONE_VARIABLE] = worker.scheduler.address
    sharing = origin["sharing"]
    is_callers_disk = spec["local"] or (spec["script"] and not origin["rank"])
    os.environ[CALLERS_FOLDERS] = json.dumps(["/"] if is_callers_disk else sharing["places"])
    if is_callers_disk:
        Folders(worker, spec["directory"] or os.getcwd(), None).install()
    elif spec["script"]:
        from .job_rules import JobRules  # Only a standalone job has it.

        caller = Caller(worker.scheduler.address, worker.security)
        rules = JobRules(spec, cast(JobSharing, sharing), caller, worker.local_directory)
        Folders(worker, rules.code, Watch(rules)).install()
    else:
        caller = Caller(worker.scheduler.address, worker.security)
        Folders(
            worker, spec["directory"] or "", Watch(Rules(spec, sharing, caller, worker.local_directory))
        ).install()


def _shared_folders(spec: Spec, sharing: Sharing) -> list[str]:
    """Local workers share the user's folder too."""
    place = json.loads(os.environ.get(shared.VARIABLE, "{}"))
    own = spec["directory"] if spec["local"] else sharing["mount"]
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
