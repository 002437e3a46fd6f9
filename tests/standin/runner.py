"""Runs a submitted job as processes, one a node, in an interpreter that has Dask and lacks amldask."""

import atexit
import functools
import os
import re
import shutil
import signal
import site
import subprocess
import tempfile
import threading
import time
import venv
from contextlib import suppress
from pathlib import Path

from tests.standin.workspace import SIZES

FINAL = ("Completed", "Failed", "Canceled")


@functools.cache
def node_python():
    """A virtual environment with every package of ours except amldask, and no pip."""
    folder = Path(tempfile.mkdtemp(prefix="node-python-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "amldask" not in entry.name and not entry.name.startswith("pip"):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


class Job:
    def __init__(self, azure, name, definition):
        self.azure, self.name, self.definition = azure, name, definition
        self.status, self.error, self.archived = "Starting", None, False
        self.created, self.cancel_requested = time.time(), None
        self.nodes = []
        self.folder = azure.folder / "jobs" / name
        self._thread = None
        self._stopped = self._evicted = self._restart = False

    @property
    def count(self):
        return self.definition["resources"]["instanceCount"]

    @property
    def cluster(self):
        return self.definition["computeId"].rsplit("/", 1)[-1]

    def exit_codes(self):
        return [node.poll() for node in self.nodes]

    def log(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("std_log*.txt")))

    def start(self, idle):
        self._thread = threading.Thread(target=self._run, args=(idle,), daemon=True)
        self._thread.start()

    def cancel(self):
        self.status, self.cancel_requested = "CancelRequested", self.cancel_requested or time.time()

    def evict(self, restart=False):
        """Takes the nodes away with no warning. The job then fails, or queues and starts again."""
        self._restart, self._evicted = restart, True

    def stop(self):
        self._stopped = True
        if self._thread:
            self._thread.join()

    def _run(self, idle):
        try:
            outcome = self._attempt(idle)
            while outcome == "restart":
                self._kill()
                self._evicted = False
                outcome = self._attempt(idle)
        finally:
            self._kill()
        self._set("Finalizing")
        time.sleep(0 if self._stopped or outcome == "Canceled" else 0.1)
        with self.azure.lock:
            self.status = outcome

    def _attempt(self, idle):
        if self.error or (error := self._unschedulable()):
            self.error = self.error or error
            return "Failed"
        queued = time.time()
        self._set("Preparing")
        while not self._start_if_ready(queued):
            if self._cancelled():
                return "Canceled"
            time.sleep(0.03)
        self.nodes = [] if idle else self._start_nodes()
        while not self._cancelled():
            codes = self.exit_codes()
            if self._evicted:
                self.error = None if self._restart else "The node was preempted."
                return "restart" if self._restart else "Failed"
            if any(codes):
                self.error = (
                    f"Execution failed. User process exited with status code {next(filter(None, codes))}."
                )
                return "Failed"
            if codes and codes[0] == 0:  # The first node's exit ends the job; the others get a moment.
                for node in self.nodes:
                    with suppress(subprocess.TimeoutExpired):
                        node.wait(5)
                return "Completed"
            time.sleep(0.03)
        return "Canceled"

    def _set(self, status):
        with self.azure.lock:
            if not self.cancel_requested:
                self.status = status

    def _cancelled(self):
        limit = (self.definition.get("limits") or {}).get("timeout")
        if limit and time.time() > self.created + iso_seconds(limit):  # Queue time counts.
            self.cancel()
        due = self.cancel_requested and time.time() >= self.cancel_requested + self.azure.cancel_delay
        return due or self._stopped

    def _unschedulable(self):
        if self.cluster not in self.azure.computes:
            return f"Unknown compute target '{self.cluster}'."
        properties = self.azure.computes[self.cluster]["properties"]["properties"]
        if self.count > properties["scaleSettings"]["maxNodeCount"]:
            return f"Requested {self.count} nodes but the cluster has a smaller maximum."
        family, cores, *_ = next(v for k, v in SIZES.items() if k.upper() == properties["vmSize"].upper())
        if self.count * cores > self.azure.quota[family][0]:
            return (
                f"JobNodeCountExceedsCoreQuota: {self.count} nodes exceed the quota of the {family} family."
            )
        return None

    def _start_if_ready(self, queued):
        with self.azure.lock:
            self._set("Queued")
            if self.azure.hold or self.cancel_requested or time.time() < queued + self.azure.queue_delay:
                return False
            running = [
                j for j in self.azure.live_jobs() if j.status == "Running" and j.cluster == self.cluster
            ]
            scale = self.azure.computes[self.cluster]["properties"]["properties"]["scaleSettings"]
            if sum(job.count for job in running) + self.count > scale["maxNodeCount"]:
                return False
            self.status = "Running"
            return True

    def _evaluated(self, text):
        def value(match):
            named = (self.definition.get("inputs") or {}).get(match[1].removeprefix("inputs."))
            return str(self.azure.datastores.get(named["uri"], "")) if named else "EVALUATED"

        return re.sub(r"\$\{\{(.*?)\}\}", value, text)

    def _start_nodes(self):
        distributed = (self.definition.get("distribution") or {}).get("distributionType") == "PyTorch"
        nodes = []
        for rank in range(self.count if distributed else 1):
            home = self.folder / f"node-{rank}"
            (home / "tmp").mkdir(parents=True, exist_ok=True)
            variables = {
                "PATH": f"{node_python().parent}:/usr/bin:/bin",
                "HOME": str(home),
                "TMPDIR": str(home / "tmp"),
                "AZUREML_RUN_ID": self.name,
                **{
                    k: v
                    for k, v in os.environ.items()
                    if k in ("PYTHONPATH", "LANG") or k.startswith("GUARD_")
                },
                **(
                    {"RANK": str(rank), "NODE_RANK": str(rank), "WORLD_SIZE": str(self.count)}
                    if distributed
                    else {}
                ),
                **self.azure.identity_variables(f"{self.cluster}-identity"),
                **self.azure.node_variables,
                **{
                    k: self._evaluated(v)
                    for k, v in (self.definition.get("environmentVariables") or {}).items()
                },
            }
            name = f"std_log_process_{rank:02}.txt" if self.count > 1 else "std_log.txt"
            with open(self.folder / name, "ab") as log:
                command = ["bash", "-c", self._evaluated(self.definition["command"])]
                options = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": log,
                    "stderr": log,
                    "start_new_session": True,
                }
                nodes.append(subprocess.Popen(command, env=variables, cwd=home, **options))
        return nodes

    def _kill(self):
        """As when a container is removed: no signal that can be caught."""
        for node in self.nodes:
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
        for node in self.nodes:
            node.wait()


def iso_seconds(duration):
    found = re.fullmatch(r"P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?", duration)
    return sum(
        float(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)
    )
