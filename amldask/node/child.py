"""The user's script as a child of the first node's launcher. Its output goes to that node's log, marked."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from .messages import PACKAGE_ZIP, STDERR_MARK, STDOUT_MARK, Script
from .script import STACK_SIGNAL, client_variables

RUNNER = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
    "from amldask.node.script import in_job; in_job()"
)


def write(mark: str, line: bytes) -> None:
    """In one write, since workers share the log."""
    data = mark.encode() + line + b"\n"
    with suppress(OSError):
        while data:
            data = data[os.write(1, data) :]


def tell(message: str) -> None:
    """For the user who follows the script."""
    write(STDERR_MARK, f"amldask: {' '.join(message.split())}".encode(errors="replace"))


class Child:
    def __init__(
        self, script: Script, code: str, folders: list[str], folder: str, address: str, key: str | None
    ) -> None:
        variables = {**os.environ, **client_variables(address, key)}
        if run := os.environ.get("AMLDASK_NODE_MLFLOW_RUN_ID"):  # The job is the script's own run.
            variables["MLFLOW_RUN_ID"] = run
        path = script["path"] if folder == code else os.path.join(code, script["path"])
        words = [os.path.join(code, PACKAGE_ZIP), json.dumps(folders), path, *script["arguments"]]
        self.process = subprocess.Popen(
            [sys.executable, "-c", RUNNER, *words],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        with suppress(OSError):  # Out of memory, lose a worker, then the script, and the launcher last.
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("400")
        pipes = ((STDOUT_MARK, self.process.stdout), (STDERR_MARK, self.process.stderr))
        self.relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in pipes]
        for relay in self.relays:
            relay.start()

    async def wait(self) -> int:
        """Its exit code, as a shell would give it."""
        while (code := self.process.poll()) is None:
            await asyncio.sleep(0.05)
        return code if code >= 0 else 128 - code

    async def tell_stack(self) -> None:
        """Has it write where each of its threads stands, to its error output."""
        self.process.send_signal(STACK_SIGNAL)
        await asyncio.sleep(0.5)

    async def end(self, timeout: float) -> None:
        self.process.terminate()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.wait(), timeout)
        self.process.kill()
        for relay in self.relays:  # A process that it left behind may keep the pipes open.
            await asyncio.to_thread(relay.join, 2)


def _relay(mark: str, pipe: IO[bytes]) -> None:
    for piece in pipe:
        for line in piece.splitlines():  # Also at each carriage return, as a progress bar writes them.
            write(mark, line)
