"""Starts one node of a job: its disk, its code and inputs, and the variables that Azure ML sets."""

import functools
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests import guard
from tests.standin import container, storage
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE


def contained(root, folder="/", binds=(), shared_memory="2g", served=()):
    """The words that run a command with `root` as its disk. It sees none of this Python's packages."""
    plan = {"root": root, "folder": folder, "binds": binds, "shared_memory": shared_memory}
    plan["served"] = served
    plan["hidden"] = site.getsitepackages([sys.base_prefix])
    return [sys.executable, "-I", "-S", container.__file__, json.dumps(plan, default=str)]


@functools.cache
def disks_allowed():
    """Whether this user may make a mount namespace. If not, nodes have their own folders on the one disk."""
    with tempfile.TemporaryDirectory() as root:
        return subprocess.run([*contained(root), "/bin/true"], stderr=subprocess.DEVNULL).returncode == 0


@functools.cache
def fuse_allowed():
    """Whether nodes may have FUSE mounts. If not, every mount is a bind, with no cache and no fault."""
    if not disks_allowed() or not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return False
    with suppress(OSError), open("/dev/fuse", "r+b", 0) as device, tempfile.TemporaryDirectory() as root:
        command = [*contained(root, served=[(device.fileno(), "/mount", True)]), "/bin/true"]
        return subprocess.run(command, pass_fds=[device.fileno()], stderr=subprocess.DEVNULL).returncode == 0
    return False


class Disk:
    def __init__(self, parent, rank, mounts):
        self.root = Path(tempfile.mkdtemp(prefix=f"node-{rank}-", dir=parent))
        self.mounts = mounts
        self.binds = []
        self.served = []

    def make(self, place):
        """A new folder: as this process sees it, and as the node does."""
        (outside := Path(f"{self.root}{place}")).mkdir(parents=True, exist_ok=True)
        return outside, place if disks_allowed() else str(outside)

    def show(self, source, place=None, writable=False):
        """Lets the node see a path of this machine, and returns where."""
        self.binds.append((source, place or source, writable))
        return str(place if place and disks_allowed() else source)

    def mount(self, source, place, writable=False):
        """As `show`, for a datastore's folder, with the job's cache and faults."""
        if not (source.is_dir() and self.mounts.differ_from_bind(writable) and fuse_allowed()):
            return self.show(source, place, writable)
        self.served.append((self.mounts.serve(source, self.root.parent), place, writable))
        return place


def start_node(job, rank, image, log):
    disk = Disk(job.folder, rank, job.mounts)
    try:
        return start_on(disk, job, rank, image, log)
    finally:
        for device, _, _ in disk.served:
            os.close(device)


def start_on(disk, job, rank, image, log):
    azure = job.azure
    definition = job.definition
    capsule = f"/mnt/azureml/cr/j/{job.name}"
    work, working_folder = disk.make(f"{capsule}/exe/wd")
    if definition.get("codeId"):
        shutil.copytree(storage.code_folder(azure, definition["codeId"]), work, dirs_exist_ok=True)
    inputs = {
        f"inputs.{name}": give_input(azure, disk, given, f"{capsule}/cap/data-capability/wd/INPUT_{name}")
        for name, given in (definition.get("inputs") or {}).items()
    }

    inputs |= {
        f"outputs.{name}": disk.mount(
            storage.output_folder(
                azure, given.get("uri") or f"/datastores/{storage.DATASTORE}/paths/{job.name}/{name}"
            ),
            f"{capsule}/cap/data-capability/wd/{name}",
            writable=given.get("mode", "ReadWriteMount") == "ReadWriteMount",
        )
        for name, given in (definition.get("outputs") or {}).items()
    }

    def evaluated(text):
        return re.sub(r"\$\{\{(.*?)\}\}", lambda found: inputs.get(found[1], "EVALUATED"), text)

    variables = machine_variables(job, disk, image) | job_variables(job, rank) | azure.node_variables
    variables["AZUREML_CR_EXECUTION_WORKING_DIR_PATH"] = working_folder
    variables |= {
        name: evaluated(text) for name, text in (definition.get("environmentVariables") or {}).items()
    }
    for folder in azure.shared_folders:
        disk.show(folder, writable=True)
    command = ["/bin/bash", "-c", evaluated(definition["command"])]
    if disks_allowed():
        shared_memory = definition["resources"].get("shmSize") or "2g"
        command = contained(disk.root, working_folder, disk.binds, shared_memory, disk.served) + command
    command = (azure.machines[rank][1] if azure.machines else []) + command
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    devices = [device for device, _, _ in disk.served]
    return subprocess.Popen(
        command, env=variables, cwd=work, start_new_session=True, pass_fds=devices, **streams
    )


def give_input(azure, disk, given, place):
    if "uri" not in given:
        return str(given["value"])
    source = storage.locate(azure, given["uri"])
    name = f"/{source.name}" if source.is_file() else ""
    if given.get("mode") != "Download":
        return disk.mount(source, place + name)
    outside, inside = disk.make(place)
    shutil.copy(source, outside) if name else shutil.copytree(source, outside, dirs_exist_ok=True)
    return inside + name


def machine_variables(job, disk, image):
    programs, on_node = disk.make("/opt/driver")
    if gpus := job.size[3]:
        (programs / "nvidia-smi").write_text(f"#!/bin/sh\nseq 0 {gpus - 1}\n")
        (programs / "nvidia-smi").chmod(0o755)
    if sys.base_prefix != "/usr":
        disk.show(sys.base_prefix)
    disk.show(job.azure.certificate)
    variables = {
        "PATH": f"{disk.show(image, writable=True)}/bin:{on_node}:/usr/bin:/bin",  # Python adds bytecode.
        "HOME": disk.make("/root")[1],
        "TMPDIR": disk.make("/tmp")[1],
        "LANG": "C.UTF-8",
    }
    if str(guard.HERE) in os.environ.get("PYTHONPATH", ""):
        variables["PYTHONPATH"] = disk.show(guard.HERE)
        variables |= {name: value for name, value in os.environ.items() if name.startswith("GUARD_")}
        if "GUARD_LOG" in variables:
            disk.show(os.path.dirname(variables["GUARD_LOG"]), writable=True)
    return variables


def job_variables(job, rank):
    identity = job.compute.get("identity") or {}
    system = f"{job.cluster}-identity" if "SystemAssigned" in identity.get("type", "") else "nobody"
    assigned = (each.get("clientId") for each in (identity.get("userAssignedIdentities") or {}).values())
    client = next(assigned, None) or system
    variables = job.azure.identity_variables(client) | {
        "MSI_ENDPOINT": f"{job.azure.url}/msi/token/{system}",
        "AZUREML_RUN_ID": job.name,
        "AZUREML_NODE_COUNT": str(job.count),
        "AZUREML_ARM_SUBSCRIPTION": SUBSCRIPTION,
        "AZUREML_ARM_RESOURCEGROUP": GROUP,
        "AZUREML_ARM_WORKSPACE_NAME": WORKSPACE,
        "MLFLOW_RUN_ID": job.name,
        "MLFLOW_TRACKING_URI": job.azure.tracking_uri + "?",
    }
    addresses = [address for address, _ in job.azure.machines[: job.count]] or ["127.0.0.1"] * job.count
    if job.count > 1:
        variables["AZ_BATCH_HOST_LIST"] = ",".join(addresses)
    if job.distributed:
        variables |= {"RANK": str(rank), "NODE_RANK": str(rank), "LOCAL_RANK": "0"}
        variables |= {"WORLD_SIZE": str(job.count), "MASTER_ADDR": addresses[0], "MASTER_PORT": str(job.port)}
    return variables
