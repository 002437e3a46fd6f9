"""A submitted job's life: its image is built, it queues, and it runs as processes, one a node."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import isodate

from tests.standin import artifacts, resources, storage
from tests.standin.images import BuildFailed, image_for, node_python, pull_refusal
from tests.standin.mounts import MountRefused, Mounts
from tests.standin.nodes import start_node
from tests.standin.workspace import size_of

__all__ = ["BUILD_LOG", "FINAL", "Job", "node_python"]
FINAL = ("Completed", "Failed", "Canceled")
BUILD_LOG = "20_image_build_log.txt"


class Job:
    def __init__(self, azure, name, definition):
        self.azure, self.name, self.definition = azure, name, definition
        self.status, self.error, self.archived = "Starting", None, False
        self.created, self.cancel_requested = time.time(), None
        self.creator, self.started, self.ended = "somebody", None, None
        self.nodes, self.lacks_quota = [], False
        self.folder = azure.folder / "jobs" / name
        #: Where each restart puts its logs and outputs, and by a node's disk, that of its own start.
        self.retry, self.retry_of = "", {}
        self.mounts = Mounts(azure, definition)
        self._thread = None
        self._stopped = self._evicted = self._restart = False
        self._told = threading.Event()

    @property
    def count(self):
        return self.definition["resources"]["instanceCount"]

    @property
    def cluster(self):
        """None for a serverless job."""
        return (self.definition.get("computeId") or "").rsplit("/", 1)[-1] or None

    @property
    def compute(self):
        """A serverless job has the workspace's user-assigned identities if it asks for them, and no other."""
        if self.cluster:
            return self.azure.computes[self.cluster]
        size = self.definition["resources"].get("instanceType") or "Standard_D4ds_v4"
        managed = (self.definition.get("identity") or {}).get("identityType") == "Managed"
        assigned = self.azure.workspace.get("identity", {}).get("userAssignedIdentities") if managed else None
        fields = {"vmSize": size.upper(), "scaleSettings": {"maxNodeCount": 1000}}
        return {"properties": {"properties": fields}, "identity": {"userAssignedIdentities": assigned}}

    @property
    def data_principal(self):
        """Whom its nodes use identity-based storage as: the submitter, their default identity, or None."""
        if (self.definition.get("identity") or {}).get("identityType") == "UserIdentity":
            return storage.principal_of(self.azure, self.creator)
        return self.node_principal

    @property
    def node_principal(self):
        """Its nodes' default identity, or None."""
        identity = self.compute.get("identity") or {}
        if "SystemAssigned" in identity.get("type", ""):
            return identity.get("principalId", f"{self.cluster}-identity")
        for assigned in (identity.get("userAssignedIdentities") or {}).values():
            return assigned.get("principalId") or assigned.get("clientId")
        return None

    @property
    def size(self):
        return size_of(self.compute)

    @property
    def distributed(self):
        return (self.definition.get("distribution") or {}).get("distributionType") == "PyTorch"

    @property
    def environment(self):
        """Its definition. One from a registry has none here."""
        named = re.search(
            r"(?:^azureml:|/workspaces/[^/]+/environments/)([^/:]+)(?::|/versions/)(.+)",
            self.definition["environmentId"],
        )
        return self.azure.environments[named.groups()] if named else {}

    def exit_codes(self):
        return [node.poll() for node in self.nodes]

    @property
    def outputs(self):
        """The folder that the studio shows: the `outputs` of the first node's working folder."""
        return max(self.folder.glob("node-0-*/mnt/azureml/cr/j/*/exe/wd"), key=os.path.getmtime) / "outputs"

    def log(self):
        return "\n".join(path.read_text() for path in self.logs())

    def logs(self):
        return [*sorted(self.folder.glob("std_log*.txt")), *sorted(self.folder.glob("retry_*/std_log*.txt"))]

    def start(self, idle):
        self._thread = threading.Thread(target=self._run, args=(idle,), daemon=True)
        self._thread.start()

    def cancel(self):
        self.status, self.cancel_requested = "CancelRequested", self.cancel_requested or time.time()
        self._told.set()

    def evict(self, restart=False):
        """Takes the nodes away with no warning. The job then fails, or queues and starts again."""
        self._restart, self._evicted = restart, True
        self._told.set()

    def stop(self):
        self._stopped = True
        self._told.set()
        if self._thread:
            self._thread.join()

    def _run(self, idle):
        outcome = None
        try:
            outcome = self._attempt(idle)
            while outcome == "restart":
                self._kill()
                self._evicted = False
                self.retry = f"retry_{int(self.retry[-3:] or 0) + 1:03}"
                outcome = self._attempt(idle)
        finally:
            self._kill(flush=outcome in ("Completed", "Failed") and not self._evicted)
        self._set("Finalizing")
        if outcome != "Canceled" and not self._evicted:
            artifacts.upload(self)
        time.sleep(0 if self._stopped or outcome == "Canceled" else 0.1)
        with self.azure.lock:
            self.status, self.ended = outcome, time.time()

    def _attempt(self, idle):
        if self.error or (error := self._unschedulable() or storage.nodes_refusal(self)):
            self.error = self.error or error
            return "Failed"
        self._set("Preparing")
        if not idle:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                image = image_for(self.azure, self.environment, self.folder / BUILD_LOG)
            except BuildFailed:
                self.error = f"Image build failed. For more details, check log file azureml-logs/{BUILD_LOG}."
                return "Failed"
            except Exception as error:  # Or the job would be Preparing for ever.
                self.error = f"The stand-in could not build the image: {error!r}"
                return "Failed"
        queued = time.time()
        while not self._start_if_ready(queued):
            if self._cancelled():
                return "Canceled"
            self._pause()
        if self.error:
            return "Failed"
        try:
            self.mounts.check()
            if not idle:
                self._start_nodes(image)
        except (FileNotFoundError, MountRefused) as error:  # Data is mounted only once the nodes are there.
            self.error = str(error)
            return "Failed"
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
            self._pause()
        return "Canceled"

    def _pause(self):
        self._told.wait(0.03 if 0 < time.time() - (self.cancel_requested or 0) < 1 else 0.15)
        self._told.clear()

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
        if self.cluster and self.cluster not in self.azure.computes:
            return f"Unknown compute target '{self.cluster}'."
        if not self.cluster and not self._serverless_reaches_workspace():
            return "The serverless nodes could not reach the workspace or its storage, which are private."
        properties = self.compute["properties"]["properties"]
        if self.count > properties["scaleSettings"]["maxNodeCount"]:
            return f"Requested {self.count} nodes but the cluster has a smaller maximum."
        family, cores, *_ = self.size
        if self.count * cores > self.azure.quota[family][0]:
            return (
                f"JobNodeCountExceedsCoreQuota: {self.count} nodes exceed the quota of the {family} family."
            )
        return None

    def _serverless_reaches_workspace(self):
        fields = self.azure.workspace["properties"]
        managed = (fields.get("managedNetwork") or {}).get("isolationMode", "Disabled") != "Disabled"
        if managed or (fields.get("serverlessComputeSettings") or {}).get("serverlessComputeCustomSubnet"):
            return True
        account = self.azure.resources.get((fields.get("storageAccount") or "").lower(), {})
        return not any(map(resources.is_closed, (fields, account.get("properties", {}))))

    def _start_if_ready(self, queued):
        with self.azure.lock:
            self._set("Queued")
            if self.azure.hold or self.cancel_requested or time.time() < queued + self.azure.queue_delay:
                return False
            running = [
                j for j in self.azure.live_jobs() if j.status == "Running" and j.cluster == self.cluster
            ]
            scale = self.compute["properties"]["properties"]["scaleSettings"]
            if sum(job.count for job in running) + self.count > scale["maxNodeCount"]:
                return False
            family, cores, *_ = self.size
            limit, used = self.azure.quota[family]
            self.lacks_quota = self.count * cores > limit - used
            if self.lacks_quota:  # Only the cluster's `errors` say so.
                return False
            self.mounts = Mounts(self.azure, self.definition)
            self.error = pull_refusal(self.azure, self.environment, self.node_principal)
            self.status, self.started = "Running", self.started or time.time()
            return True

    def _start_nodes(self, image):
        self.nodes = []
        with socket.create_server(
            ("127.0.0.1", 0)
        ) as free:  # Azure's is 6105, but these nodes share a machine.
            self.port = free.getsockname()[1]
        for rank in range(self.count if self.distributed else 1):
            if rank in self.azure.absent_ranks:
                continue
            name = f"std_log_process_{rank:02}.txt" if self.count > 1 else "std_log.txt"
            (self.folder / self.retry).mkdir(exist_ok=True)
            with open(self.folder / self.retry / name, "ab") as log:
                self.nodes = [*self.nodes, start_node(self, rank, image, log)]
        self.retry_of = dict.fromkeys(self.folder.glob("node-*"), self.retry) | self.retry_of

    def _kill(self, flush=False):
        """As when a container is removed: no signal that can be caught. `flush` unmounts in good order."""
        if not flush:
            self.mounts.freeze()
        for node in self.nodes:
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
        self.mounts.end(flush)
        for node in self.nodes:
            node.wait()


def iso_seconds(duration):
    return isodate.parse_duration(duration).total_seconds()
