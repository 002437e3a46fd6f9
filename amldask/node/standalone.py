"""A node of a standalone job. The first also runs the scheduler and the script, and the others find it."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress
from typing import cast

from . import launcher
from .child import Child, keep_new_files
from .host import Host
from .imports import add_folders
from .messages import PACKAGE_ZIP, STANDALONE_VARIABLE, Exit, Script, Spec
from .prepare import Stop
from .script import set_path

#: Seconds for the other nodes to come, where `death_timeout` is off.
LONGEST_WAIT = 1800.0


def launch_variable(name: str) -> str | None:
    """`bootstrap` has renamed it, unless the user set it."""
    return os.environ.get(f"AMLDASK_NODE_{name}") or os.environ.get(name)


class Member(launcher.Node):
    lost_code = 1
    unreachable = "The job's first node runs it, and its log says why it did not start."

    def __init__(self, spec: Spec) -> None:
        spec["death_timeout"] = spec["death_timeout"] or LONGEST_WAIT
        spec["nodes"] = int(launch_variable("WORLD_SIZE") or spec["nodes"])  # A pipeline's step may set it.
        super().__init__(spec)
        self.script = cast(Script, spec["script"])
        self.code = os.environ.setdefault("AMLDASK_NODE_CODE", os.getcwd())
        self.script_name = os.path.basename(self.script["path"])
        self.folders = [os.path.normpath(os.path.join(self.code, each)) for each in self.script["folders"]]

    def prepare(self) -> None:
        spec, first = self.spec, launch_variable("MASTER_ADDR")
        if not os.path.isfile(package := os.path.join(self.code, PACKAGE_ZIP)):
            raise Stop(f"The job's code lacks {PACKAGE_ZIP}. Submit it with the folder that was rendered.", 1)
        try:
            self.host = socket.gethostbyname(first or ("127.0.0.1" if spec["nodes"] == 1 else "?"))
        except OSError:
            problem = f"The first node cannot be found from MASTER_ADDR ({first or 'not set'})."
            raise Stop(f"{problem} The job needs its `distribution` of type pytorch.", 1) from None
        self.port = int(launch_variable("MASTER_PORT") or 8786)
        spec["scheduler"] = f"{'tls' if spec['key_url'] else 'tcp'}://{self.host}:{self.port}"
        os.environ[STANDALONE_VARIABLE] = spec["scheduler"]
        # No node will be added, so a task that none can take would bill until the lifetime.
        configured = spec["config"].get("distributed", {}).get("scheduler", {}).get("no-workers-timeout")
        wait = configured or spec["death_timeout"]
        os.environ.setdefault("DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT", str(wait))
        super().prepare()
        set_path(os.path.join(self.code, self.script["path"]), self.folders)  # Workers inherit the path.
        add_folders([package])

    async def identify(self, timeout: float, code: int) -> None:
        await super().identify(timeout, code)
        self.managed = True

    async def expire(self) -> None:
        """The first node ends the others, so they wait for it a while."""
        late = 0 if self.rank == 0 else 90
        while not self.deadline or time.time() < self.deadline + late:
            await asyncio.sleep(min(30, self.deadline + late - time.time()) if self.deadline else 3600)
        raise Stop(f"The job's lifetime ended before {self.script_name} did.", 1, "lifetime")


class First(Member):
    server: Host | None = None
    child: Child | None = None
    present: set[str]

    def room(self, cores: int, memory: int) -> tuple[int, int]:
        """What the scheduler and the script leave to workers."""
        return max(cores - (2 if cores > 4 else 1), 1), memory - min(memory // 4, 32 * 2**30)

    async def run(self) -> None:
        self.server = Host(self.spec, self.host, self.port, self.security)
        await self.server.start()
        both = [asyncio.ensure_future(super().run()), asyncio.ensure_future(self.run_script(self.server))]
        done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def run_script(self, server: Host) -> None:
        await server.wait_for_workers(self.spec["death_timeout"] or LONGEST_WAIT)
        self.present = set(os.listdir(self.folder))
        self.child = Child(
            self.script, self.code, self.folders, self.folder, self.spec["scheduler"], self.key
        )
        code = await self.child.wait()
        killed = " It was killed, as happens when the first node runs out of memory." * (code == 137)
        raise Stop(f"{self.script_name} ended with exit code {code}.{killed}", code, "script")

    @property
    def folder(self) -> str:
        """The script's working folder."""
        return self.spec["directory"] or self.code

    async def wind_down(self, stop: Stop) -> None:
        if self.child:
            await self.child.end(self.closing_time / 2)
        if self.child and self.server and stop.reason != "signal":
            with suppress(OSError):
                os.makedirs(outputs := os.path.join(self.folder, "outputs"), exist_ok=True)
                if not self.spec["local"]:
                    keep_new_files(self.folder, self.present)
                await self.server.save_report(outputs)
        if self.server:
            await self.server.dismiss(str(stop), self.closing_time / 2)

    def ending(self, stop: Stop) -> Exit:
        """The job succeeds only if its script does."""
        stop.code = stop.code or int(stop.reason != "script")
        ending = super().ending(stop)
        ending["seconds"] = round(time.time() - self.booted, 2)
        ending["busy"] = round(self.server.busy, 2) if self.server else 0
        return ending


def main(spec: Spec) -> None:
    first = (launch_variable("RANK") or "0") == "0"
    launcher.main(spec, First if first else Member)
