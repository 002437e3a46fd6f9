"""Running the commands as a user would, and waiting for what follows."""

import base64
import io
import json
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
import zipfile
from functools import cache
from pathlib import Path

import psutil

from amldask.backends.azure.access import Access
from amldask.control.client import SchedulerClient
from amldask.settings import Workspace
from tests.standin import storage
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
#: Variables that would carry a real workspace, or an earlier test, into this one.
FOREIGN = (
    "AMLDASK_",
    "AMLHPC_",
    "AZURE",
    "ARM_",
    "CI_",
    "DASK_",
    "MSI_",
    "SUBSCRIPTION",
    "APPSETTING_",
    "XDG_",
)
#: A worker's preload that takes away something that a node's set-up uses, as a new Dask might.
BREAKS_SET_UP = "def dask_setup(worker):\n    worker.services.clear()"


class Cli:
    """`cli("status")` runs `amldask status` and checks its exit code; `code=None` takes any."""

    def __call__(self, *args, code=0, program="amldask", **options):
        done = subprocess.run(
            [BIN / program, *map(str, args)],
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            **options,
        )
        return self.checked(done, code)

    def checked(self, done, code):
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert code == 0 or "amldask/" not in done.stderr.partition("Traceback")[2], done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def start(self, *args, program="amldask"):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([BIN / program, *map(str, args)], text=True, start_new_session=True, **pipes)


def until(condition, timeout=90):
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(min(0.05 + 3 * (time.monotonic() - began), 2))  # A costly check must not fill a core.


def own_processes():
    """The live processes that this test started, however detached: they inherit its GUARD_LOG."""
    found = []
    for process in psutil.process_iter():
        try:
            ours = process.environ().get("GUARD_LOG") == os.environ["GUARD_LOG"]
            if ours and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.Error:
            continue
    return found


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scheduler_process():
    """The one scheduler that this test has started."""
    (found,) = [process for process in own_processes() if "amldask.scheduler" in process.cmdline()]
    return found


def kill(process):
    process.kill()
    until(lambda: process not in own_processes())


def session_status(task, *flags):
    (session,) = task.json("status", *flags)["sessions"]
    return session


def warnings_sent(client):
    return " ".join(message for _, message in client.get_events("warn"))


def worker_names(client):
    return {
        address: worker["name"] for address, worker in client.scheduler_info(n_workers=-1)["workers"].items()
    }


def workers_of(client, part):
    return sorted(address for address, name in worker_names(client).items() if part in name)


def plain_scheduler():
    """Starts `dask scheduler` and returns its address."""
    port = free_port()
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    subprocess.Popen([BIN / "dask", "scheduler", *options], stderr=subprocess.DEVNULL)
    until(SchedulerClient(address := f"tcp://127.0.0.1:{port}").listening)
    return address


def private_file(job):
    """The bytes that a job of the stand-in runs."""
    if packed := job.definition["environmentVariables"].get("AMLDASK_NODE_PACKED"):
        return base64.b64decode(packed)
    return storage.locate(job.azure, job.definition["inputs"]["private_file"]["uri"]).read_bytes()


def node_spec(job):
    """What a job of the stand-in tells its nodes."""
    spec = json.loads(zipfile.ZipFile(io.BytesIO(private_file(job))).read("spec.json"))
    for name, value in json.loads(job.definition["environmentVariables"]["AMLDASK_NODE_PER_JOB"]).items():
        spec[name] = spec[name] | value if isinstance(value, dict) else value
    return spec


def exported(content):
    """The variables that a private file gives the shell."""
    lines = base64.b64decode(content.partition(b"\n")[0])
    pairs = subprocess.check_output(["/bin/sh", "-c", lines + b"\n/usr/bin/env -0"], env={}).split(b"\0")
    return dict(pair.decode().split("=", 1) for pair in pairs if pair)


def command_of(job):
    """The command of a rendered job, for a node that has its private file where it was rendered."""
    path = job.get("inputs", {}).get("private_file", {}).get("path", "")
    return job["command"].replace("${{inputs.private_file}}", path)


def submit_file(azure, text, name):
    """What `az ml job create -f FILE --name NAME` does."""
    from azure.ai.ml import load_job

    job = load_job(write(f"{name}.yaml", text), params_override=[{"name": name}])
    Access(Workspace(SUBSCRIPTION, GROUP, WORKSPACE)).ml.jobs.create_or_update(job)
    return azure.jobs[name]


@cache
def commit():
    """TEST_COMMIT gives the seeds that another commit had."""
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
    return os.environ.get("TEST_COMMIT") or head.stdout.strip()


def seeds_of_commit(seeds, number):
    """Each commit runs others of the slow seeds, so that over time CI runs them all."""
    return sorted(random.Random(commit()).sample(seeds, number))
