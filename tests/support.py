"""Running the commands as a user would, and waiting for what follows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


class Cli:
    """`cli("status")` runs `amldask status` and checks its exit code; `code=None` takes any."""

    def __call__(self, *args, code=0, program="amldask", **options):
        done = subprocess.run(
            [BIN / program, *map(str, args)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
        )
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
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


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
