"""Runs commands as real processes without paying three seconds of imports for each.

A zygote loads the SDKs once. For each command it forks a process that takes on the test's environment,
folder and pipes, and then calls the command's entry point. A scheduler that it starts is forked too, unless
it has a prologue or PYTHON variables of its own. With the `cli` fixture, both start the usual way.
"""

import ctypes
import gc
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path

from amldask.control.process import MODULE, RESTORE
from amldask.settings.model import Model, Settings
from amldask.settings.stored import Document
from amldask.store import files
from tests.standin import StandIn
from tests.support import FOREIGN, ROOT, Cli

PRELOAD = (
    "azure.ai.ml",
    "azure.identity",
    "azure.keyvault.secrets",
    "distributed",
    "rich.table",
    "amldask.cluster",
    "amldask.session.run",
    "amldask.serving",
    "amldask.backends.azure.transport",
)


START_DETACHED = files.start_detached


class Zygote:
    def __init__(self, folder):
        self.socket, theirs = socket.socketpair(
            type=socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_DGRAM
        )
        variables = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        variables |= {"GUARD_LOG": str(folder / "refused.log"), "HOME": str(folder)}
        room = " " * 1000  # For the command line of a scheduler.
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), room]
        self.variables = variables
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=variables, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
        )
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.socket.close()


class Forked:
    """The little of Popen that tests use."""

    def __init__(self, connection, request):
        pipes = [os.pipe() for _ in range(3)]
        descriptors = [*(ends[1] for ends in pipes), connection.fileno()]
        socket.send_fds(connection, [json.dumps(request, default=str).encode()], descriptors)
        self.stdout, self.stderr, self._status = (os.fdopen(ends[0]) for ends in pipes)
        for ends in pipes:
            os.close(ends[1])
        self.pid, self.returncode = int(self._status.readline()), None

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            if self.returncode is None:
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def poll(self):
        if self.returncode is None and select.select([self._status], [], [], 0)[0]:
            self.returncode = int(self._status.readline())
        return self.returncode

    def read_until(self, text):
        """Reads stderr up to the line that holds this."""
        seen = ""
        while text not in seen:
            assert (line := self.stderr.readline()), f"it ended without saying {text!r}:\n{seen}"
            seen += line
        return seen

    def finish(self):
        with ThreadPoolExecutor(1) as thread, self.stdout, self.stderr, self._status:
            errors = thread.submit(self.stderr.read)
            try:
                output, self.returncode = self.stdout.read(), int(self._status.readline())
            finally:
                self.kill()
            return subprocess.CompletedProcess([], self.returncode, output, errors.result())


class ForkedCli(Cli):
    def __init__(self, zygote):
        self.zygote, self.started = zygote, []
        #: Seconds between looks at Azure, which the stand-in needs less of than the product allows.
        self.poll_interval = 0.2
        #: Turn it off where a test needs the time that a scheduler takes to start.
        self.fork_schedulers = True

    def __call__(self, *args, code=0, **options):
        return self.checked(self.start(*args, **options).finish(), code)

    def start(self, *args, program="amldask", full_disk=False):
        request = {"argv": [program, *map(str, args)], "env": dict(os.environ), "cwd": os.getcwd()}
        request |= {"full_disk": full_disk, "poll": self.poll_interval}
        request["fork_schedulers"] = self.fork_schedulers and not full_disk
        self.started.append(Forked(self.zygote.socket, request))
        return self.started[-1]

    def kill_all(self):
        for process in self.started:
            process.kill()


def python_variables(variables):
    return {name: value for name, value in variables.items() if name.startswith("PYTHON")}


def forking_schedulers(connection, at_start):
    """A `files.start_detached` that asks the zygote, which had the variables `at_start`, for a scheduler."""

    def start_detached(command, log, **options):
        variables = options["env"]
        same_python = python_variables(variables) == python_variables(at_start) and sys.platform == "linux"
        if command[-3:-2] != [MODULE] or variables["AMLDASK_NODE_PROLOGUE"] or not same_python:
            return START_DETACHED(command, log, **options)
        open(log, "ab").close()
        process = Forked(connection, {"argv": command[-5:], "log": log, **options})
        with process.stdout, process.stderr:
            assert not (problem := process.stderr.read()), problem  # It ends when the log takes its place.
        return process

    return start_detached


def take_on(request):
    import dask.config

    os.setsid()
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    dask.config.refresh()
    signal.signal(signal.SIGINT, signal.default_int_handler)


def run_scheduler(request):
    """Commands find a scheduler by its command line, and tests by its GUARD_LOG, so both are rewritten."""
    take_on(request)
    signal.signal(RESTORE, signal.SIG_IGN)
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arguments, end, variables, last = map(int, fields[45:49])
    line = os.fsencode("\0".join([*request["argv"], ""])).rjust(end - arguments, b"/")
    mark = os.fsencode(f"GUARD_LOG={os.environ['GUARD_LOG']}\0\0")
    assert len(line) == end - arguments and len(mark) <= last - variables
    ctypes.memmove(arguments, line, len(line)), ctypes.memmove(variables, mark, len(mark))
    with open(request["log"], "ab") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.argv, sys.path[0] = request["argv"][-3:], os.getcwd()
    runpy.run_module(MODULE, run_name="__main__")


def run_command(request, entry_points, connection):
    from amldask.backends.azure.backend import AzureBackend

    if request["fork_schedulers"]:
        files.start_detached = forking_schedulers(connection, dict(os.environ))
    take_on(request)
    AzureBackend.poll_interval = request["poll"]
    if request["full_disk"]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    sys.argv = request["argv"]
    try:
        entry_points[sys.argv[0]]()
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 70
    return 0


def warm_up():
    """The SDKs import and work out much at their first use. No state of a command's is made here."""
    import inspect

    from amldask.backends.azure.backend import AzureBackend
    from amldask.jobs import render
    from amldask.model.session import SchedulerRecord
    from amldask.session import builder
    from amldask.settings import load_settings, resolve_workspace

    with tempfile.TemporaryDirectory() as folder:
        azure = StandIn(Path(folder))
        azure.run_jobs = False
        os.environ.update(azure.variables())
        os.chdir(folder)
        backend = AzureBackend(resolve_workspace(settings := load_settings()))
        backend.compute("cpu"), backend.this_instance()
        job = builder.build(
            settings,
            "s",
            SchedulerRecord(address="tcp://127.0.0.1:1", tls="storage"),
            builder.Machines(gpu=False),
        )
        job = replace(job, private_file=backend.store_private_file("private/job.zip", b""))
        backend.submit("job", render.render_job(job)), backend.delete_private_files(["private/"], [])
        backend.find(dask_session="s"), backend.cancel("job")
        azure.close()
        os.chdir(ROOT)
    inspect.getmodule(None, "unknown")  # A submit has it resolve the path of every module.


def serve(connection):
    gc.disable()
    for name in PRELOAD:
        import_module(name)
    scripts = metadata.distribution("amldask").entry_points.select(group="console_scripts")
    entry_points = {script.name: script.load() for script in scripts}
    for model in (*Document.__subclasses__(), *Model.__subclasses__(), Settings):
        model.model_rebuild()
    warm_up()
    gc.collect()
    gc.freeze()  # Or each command's first collection would copy every page of this process.
    gc.enable()
    statuses = {}

    def tell(descriptor, number):
        with suppress(OSError):
            os.write(descriptor, b"%d\n" % number)

    while True:
        while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            tell(statuses[ended[0]], os.waitstatus_to_exitcode(ended[1]))
            os.close(statuses.pop(ended[0]))
        if not select.select([connection], [], [], 0.02 if statuses else None)[0]:
            continue
        message, pipes, *_ = socket.recv_fds(connection, 2**20, 4)
        if not message:
            return
        if (pid := os.fork()) == 0:
            os.dup2(pipes[0], 1), os.dup2(pipes[1], 2)
            for descriptor in (*pipes[:3], *statuses.values(), connection.detach()):
                os.close(descriptor)
            request, theirs = json.loads(message), socket.socket(fileno=pipes[3])
            theirs.set_inheritable(False)
            if "log" in request:
                theirs.close()
                return run_scheduler(request)
            code = run_command(request, entry_points, theirs)
            with suppress(OSError):
                sys.stdout.flush(), sys.stderr.flush()
            os._exit(code)
        os.close(pipes[0]), os.close(pipes[1]), os.close(pipes[3])
        statuses[pid] = pipes[2]
        tell(pipes[2], pid)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
