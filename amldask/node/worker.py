"""What each worker process does before it registers."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from . import dask_internals, hung, imports, life, openssl, shared, transfer
from .caller import Caller
from .effects import Disks, Effects
from .folders import Folders
from .messages import CALLERS_FOLDERS, STANDALONE_VARIABLE, JobSharing, Origin, Sharing, Spec
from .rules import Rules
from .watch import Watch

#: Dask runs this as a preload. A worker that is no copy of the launcher first loads these modules, outside
#: `dask_setup`, whose errors Dask would only log.
PRELOAD = """
import os, sys, zipfile
if "amldask_node" not in sys.modules:
    with zipfile.ZipFile(os.environ["AMLDASK_NODE_PRIVATE"]) as private:
        exec(private.read("__main__.py"), {"__name__": "worker"})
def dask_setup(worker):
    sys.modules["amldask_node.worker"].set_up(worker, %r)
"""


def set_up(worker: Any, origin: Origin) -> None:
    """Makes the worker one of amldask's, or has it fail to start. Half set up, it would run tasks wrongly."""
    try:
        _set_up(worker, origin)
    except Exception as error:
        traceback.print_exc()
        dask_internals.fail_start(worker, RuntimeError(f"A worker's set-up failed with {error!r}."))


def _set_up(worker: Any, origin: Origin) -> None:
    spec: Spec = json.loads(os.environ["AMLDASK_NODE_SPEC"])
    if "numpy.random" in sys.modules:  # Forked workers would all draw the same numbers.
        sys.modules["numpy.random"].seed()
    openssl.isolate_errors()
    dask_internals.ignore_silent_callers()
    dask_internals.close_http_server(worker)  # Nothing may reach it, and its port is outside the range.
    life.mark_as_dasks(set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()})
    worker.handlers["amldask_stacks"] = lambda: hung.own_stacks(worker)
    transfer.install(worker)
    dask_internals.register_with(worker, "amldask", origin)
    Effects(worker, _disks(worker, spec, origin["sharing"]))
    with suppress(OSError):  # Out of memory, lose a worker: losing the launcher fails the job.
        Path("/proc/self/oom_score_adj").write_text("500")
    multiprocessing.current_process().daemon = False  # So that tasks may start processes.
    dask_internals.fail_unreadable_tasks(worker)
    dask_internals.on_unreadable_result(partial(_report_unreadable, worker))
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


def _disks(worker: Any, spec: Spec, sharing: Sharing) -> Disks:
    """Local workers share the user's folder too."""
    root = json.loads(os.environ.get(shared.VARIABLE, "{}")).get("root") or ""
    is_url = "://" in root
    folders = [folder or name for name, folder in spec["outputs"].items()]
    folders += ["" if is_url else root, (spec["local"] and spec["directory"]) or ""]
    places = {folder: folder if spec["local"] else None for folder in folders if folder}
    if sharing["mount"] and not spec["local"]:
        places[sharing["mount"]] = next(iter(sharing["places"]), None)
    scratch = os.path.dirname(os.path.dirname(worker.local_directory))
    return Disks(places, scratch, dask_internals.own_folders(worker), spec["local"], root if is_url else "")


async def _report_unreadable(worker: Any, key: Any, error: Exception) -> None:
    """Has the scheduler fail the tasks that need a result which cannot be unpickled, as after an edit."""
    await worker.scheduler.amldask_unreadable(worker=worker.address, key=key, problem=repr(error))
