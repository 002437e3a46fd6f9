"""The `__main__.py` of a job's private file. `jobs.private` ends it with a call of `start`.

It and the modules that it loads must load on Python 3.8, so that an old image can say that it is too old.
"""

from __future__ import annotations

import json
import os
import sys
import zipfile
from collections.abc import Iterable, MutableMapping
from types import ModuleType

#: Not `amldask`: a node may have another release of that, which the user's tasks may import.
PACKAGE = "amldask_node"
#: Dask's own defaults, which take effect only if they are set before the fork server starts; and so that
#: what a task prints is in the log at once.
BEFORE_SPAWN = {"MALLOC_TRIM_THRESHOLD_": 65536, "PYTHONHASHSEED": 6640, "PYTHONUNBUFFERED": 1}
#: Each of these libraries would start a thread for every core in every worker.
THREADED = ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")
#: With these, training libraries would wait for peers, and every task would log to the pool's MLflow run.
LAUNCH: tuple[str, ...] = ("RANK", "NODE_RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
LAUNCH += ("MASTER_ADDR", "MASTER_PORT", "MLFLOW_RUN_ID")
#: With these, Dask would end a worker or a scheduler, or halt it in a debugger, behind amldask's limits.
SWITCHED_OFF = (
    "distributed.worker.lifetime.duration",
    "distributed.scheduler.idle-timeout",
    "distributed.admin.pdb-on-err",
)


def switch_off(settings: Iterable[str], variables: MutableMapping[str, str]) -> None:
    """Overrules Dask's settings by variables, which outrank files and reach every child process."""
    for setting in settings:
        name = "DASK_" + setting.upper().replace(".", "__").replace("-", "_")
        variables.pop(name, None)  # Of two variables for one setting, Dask takes the later.
        variables[name] = "None"


def rename_launch_variables(own: list[str]) -> None:
    for name in set(LAUNCH).intersection(os.environ).difference(own):
        os.environ[f"AMLDASK_NODE_{name}"] = os.environ.pop(name)


def start_again_with_variables(configured: dict[str, object]) -> None:
    """Workers are copies of this process, and some variables count only when a process starts."""
    threads = str(os.environ.get("OMP_NUM_THREADS") or configured.get("OMP_NUM_THREADS") or 1).split(",")[0]
    wanted = {**BEFORE_SPAWN, **{f"{name}_NUM_THREADS": threads for name in THREADED}, **configured}
    missing = {
        name: str(value) for name, value in wanted.items() if value is not None and name not in os.environ
    }
    os.environ.update(missing)
    if missing and hasattr(sys, "orig_argv"):  # A Python without it is too old, which is said next.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def read_spec() -> str:
    """The private file's, with what differs among the jobs that share that file."""
    with zipfile.ZipFile(os.environ["AMLDASK_NODE_PRIVATE"]) as private:
        spec = json.loads(private.read("spec.json"))
    for name, value in json.loads(os.environ.get("AMLDASK_NODE_PER_JOB", "{}")).items():
        spec[name] = {**spec[name], **value} if isinstance(value, dict) else value
    return json.dumps(spec, sort_keys=True, separators=(",", ":"))


def start(sources: dict[str, str]) -> None:
    """Loads the modules in their order. As a program, and not in a worker, it then runs the last."""
    if __name__ == "__main__":
        del sys.path[0]  # The private file.
        os.environ["AMLDASK_NODE_SPEC"] = read_spec()
        spec = json.loads(os.environ["AMLDASK_NODE_SPEC"])
        rename_launch_variables(spec["variables"])
        switch_off(SWITCHED_OFF, os.environ)
        # First, so that nothing slow is imported twice.
        start_again_with_variables(
            spec["config"].get("distributed", {}).get("nanny", {}).get("pre-spawn-environ", {})
        )
    module = sys.modules[PACKAGE] = ModuleType(PACKAGE)
    module.__path__ = []
    for name, source in sources.items():
        module = sys.modules[f"{PACKAGE}.{name}"] = ModuleType(f"{PACKAGE}.{name}")
        module.__package__ = PACKAGE
        vars(module)["__source__"] = source  # It has no file from which another process could read it.
        exec(compile(source, f"<{module.__name__}>", "exec"), vars(module))
    if __name__ == "__main__":
        module.main(spec)
