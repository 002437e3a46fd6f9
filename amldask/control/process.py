"""Starts, finds and ends scheduler processes. One is known by its command line, so no file need survive."""

from __future__ import annotations

import base64
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from amldask.concurrency import wait_until
from amldask.settings import set_aside
from amldask.settings.stored import Document
from amldask.store import files
from amldask.store.record import Record

MODULE = "amldask.scheduler"
LAUNCH_VARIABLE = "AMLDASK_NODE_LAUNCH"
LOG = "scheduler.log"
#: Asks a scheduler to write its record and key again. Until it is ready to, it ignores the signal.
RESTORE = getattr(signal, "SIGUSR1", 0)  # Windows has neither it nor schedulers.
WRAPPER = 'trap "" USR1; set -e; eval "$AMLDASK_NODE_PROLOGUE"; exec "$@"'


class Launch(Document):
    """What a new scheduler is told. The rest is in its session's record."""

    session: str
    foreground: bool = False
    debug: bool = False


class Running(NamedTuple):
    session: str
    process: psutil.Process


def command_line(session: str, scheduler_id: str) -> list[str]:
    names = [str(files.session_folder(session)), scheduler_id]
    return ["/bin/sh", "-c", WRAPPER, "prologue", sys.executable, "-m", MODULE, *names]


def environment(
    launch: Launch, env: Mapping[str, str], prologue: Sequence[str], dask_config: Mapping[str, Any]
) -> dict[str, str]:
    foreign = ("AMLDASK_", "AZUREML_CURRENT_CLOUD", "DASK_SCHEDULER_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    # For a quick start: NumPy would start a thread for each core, and pydantic read all packages' metadata.
    quick = {"OPENBLAS_NUM_THREADS": "1", "PYDANTIC_DISABLE_PLUGINS": "__all__"}
    return set_aside.for_scheduler(
        quick
        | variables
        | dict(env)
        | {
            "AMLDASK_HOME": str(files.home()),
            "AMLDASK_NODE_ROLE": "scheduler",
            "AMLDASK_NODE_PROLOGUE": "\n".join(prologue),
            "DASK_INTERNAL_INHERIT_CONFIG": base64.urlsafe_b64encode(
                json.dumps(dask_config).encode()
            ).decode(),
            LAUNCH_VARIABLE: launch.model_dump_json(),
        }
    )


def running() -> dict[str, Running]:
    """This user's schedulers that keep their records in this AMLDASK_HOME, by scheduler id."""
    found: dict[str, Running] = {}
    sessions = files.home() / "sessions"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if (
                words[-3:-2] == [MODULE]
                and Path(words[-2]).parent == sessions
                and process.uids().real == os.getuid()
            ):
                found.setdefault(words[-1], Running(Path(words[-2]).name, process))
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def of_run(record: Record) -> psutil.Process | None:
    """The process that is seeing the session's `run` through."""
    with suppress(psutil.Error):
        if record.run and record.run.pid and record.run.exit_code is None:
            found = psutil.Process(record.run.pid)
            if abs(found.create_time() - (record.run.started or 0)) < 2 and is_alive(found):
                return found
    return None


def stop(process: psutil.Process, timeout: float) -> bool:
    """Asks it to close, and kills it if it does not. Returns whether it is gone."""
    for number, seconds in ((signal.SIGTERM, timeout), (signal.SIGKILL, 10)):
        with suppress(psutil.Error):
            process.send_signal(number)
        if wait_until(lambda: not is_alive(process), seconds):
            return True
    return False
