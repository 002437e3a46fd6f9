"""A node of a standalone job. The first also runs the scheduler and the script, and the others find it."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import threading
import time
from concurrent import futures
from contextlib import suppress
from typing import Any, cast

from . import archive, hung, launcher, probe, results
from .caller import Caller, describe
from .child import Child, tell
from .host import Host, claim_port
from .imports import add_folders
from .messages import (
    KEPT_FOLDER,
    OUTPUTS,
    PACKAGE_ZIP,
    REPORT,
    STANDALONE_VARIABLE,
    Exit,
    FirstNode,
    JobSharing,
    Script,
    Sharing,
    Spec,
)
from .prepare import Stop, log
from .rules import FREE
from .script import set_path

#: Seconds for the other nodes to come, where `death_timeout` is off.
LONGEST_WAIT = 1800.0
#: Seconds for the probe, and for what the first node wrote to the mount to reach storage.
PROBE_TIME = 120.0
FLUSH_TIME = 1800.0
#: Seconds past the lifetime for which the other nodes wait for the first. Azure ML then cancels the job.
OVERTIME = 90.0
#: How many ports the scheduler may choose from. Only jobs that share a machine ever need a second.
SCHEDULER_PORTS = 16
#: Seconds for what listens on one of them to say who it is.
GREETING_TIME = 5.0


def launch_variable(name: str) -> str | None:
    """`bootstrap` has renamed it, unless the user set it."""
    return os.environ.get(f"AMLDASK_NODE_{name}") or os.environ.get(name)


class Member(launcher.Launcher):
    lost_code = 1
    #: Whether tasks may have run in this node's own copy of the script's folder.
    has_tasks = False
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
        os.environ[STANDALONE_VARIABLE] = self.host  # For the fork server. The port is not yet known.
        if job := os.environ.get("AMLDASK_NODE_JOB") or os.environ.get("AZUREML_RUN_ID"):
            spec["scheduler_id"] = spec["scheduler_id"] or f"Scheduler-{job}"
        # No node will be added, so a task that none can take would bill until the lifetime.
        configured = spec["config"].get("distributed", {}).get("scheduler", {}).get("no-workers-timeout")
        wait = configured or spec["death_timeout"]
        os.environ.setdefault("DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT", str(wait))
        super().prepare()
        set_path(os.path.join(self.code, self.script["path"]), self.folders)  # Workers inherit the path.
        add_folders([package])
        if not spec["local"]:
            os.chdir(self.code)  # Tasks start where the script does, wherever a prologue went.
            with suppress(OSError):
                os.mkdir(OUTPUTS)
        self.own = [self.scratch, os.environ.get(archive.VARIABLE, "")]
        stored = [*spec["mounts"], *spec["outputs"], spec["shared"]["root"] if spec["shared"] else ""]
        self.files = results.WorkingFolder(self.code, self.own + stored)
        self.mount = os.environ.get(f"AMLDASK_NODE_OUTPUT_{spec['results_output']}", "")

    @property
    def scheduler_ports(self) -> range:
        """The last of the workers' range, which the network's rules close to others, unless that is taken."""
        first, last = self.spec["ports"]
        return range(last, max(last - SCHEDULER_PORTS, first - 1), -1)

    def choose_port(self, port: int) -> None:
        self.spec["scheduler"] = f"{'tls' if self.key else 'tcp'}://{self.host}:{port}"
        os.environ[STANDALONE_VARIABLE] = self.spec["scheduler"]
        if self.scheduler is not None:
            self.scheduler.close_comms()
        self.scheduler = None

    async def find_scheduler(self, timeout: float) -> None:
        """Raises OSError while the first node's listens on none of its ports."""
        for port in self.scheduler_ports:
            self.choose_port(port)
            with suppress(ConnectionRefusedError):
                _, writer = await asyncio.wait_for(asyncio.open_connection(self.host, port), timeout)
                writer.close()
                with suppress(OSError, Stop):  # It may be anything of another job's.
                    return await super().identify(min(timeout, GREETING_TIME), 1)
        self.choose_port(self.scheduler_ports[0])
        raise OSError("nothing of this job's listens there")

    async def identify(self, timeout: float, code: int) -> None:
        try:
            await self.find_scheduler(timeout)
        except asyncio.TimeoutError:
            raise OSError("no answer") from None
        self.managed = True
        self.loop = asyncio.get_running_loop()

    def share_folder(self) -> Sharing:
        """Shares `outputs` if both this node and the first can. It runs in a thread."""
        if self.spec["local"] or self.rank == 0:
            return super().share_folder()
        first: FirstNode = self._ask_first("amldask_first")
        problem = self._link_folder(first["folder"]) or self._probe(first["mount"])
        problem = self._ask_first("amldask_probed", problem=problem)
        if not problem:
            try:
                self.files.share_outputs(os.path.join(self.mount, OUTPUTS), fill=False)
            except OSError as error:
                problem = f"a node cannot put the mount there ({error})"
        log(f"outputs/ is not shared: {problem}" if problem else "outputs/ is shared")
        self.files.remember()
        self.has_tasks = True
        places = [] if problem else [os.path.join(first["folder"], OUTPUTS), self.files.outputs]
        mount = self.files.shared and os.path.realpath(self.files.shared)
        return JobSharing(places=places, mount=mount, writable=not problem, problem=problem, first=first)

    def _ask_first(self, operation: str, **arguments: Any) -> Any:
        asking = self.ask(operation, self.timeout, **arguments)
        return asyncio.run_coroutine_threadsafe(asking, self.loop).result()

    def _link_folder(self, theirs: str) -> str:
        """Libraries make paths absolute, so the first node's must lead to this one's. Returns why not."""
        if os.path.realpath(theirs) == os.path.realpath(self.code):
            return ""
        try:
            os.makedirs(os.path.dirname(theirs), exist_ok=True)
            os.symlink(self.code, theirs)
        except OSError as error:
            return f"it cannot have the script's folder at {theirs} ({error.strerror})"
        return ""

    def _probe(self, theirs: str) -> str:
        """What is wrong with the mount. One that hangs is given up, and its thread with it."""
        if not (self.mount and theirs):
            return self.spec["results_problem"] or "the job's template leaves that mount out"
        caller = Caller(self.spec["scheduler"], self.security)
        verdict: futures.Future[str] = futures.Future()

        def test() -> None:
            problem = probe.problem_with(self.mount, theirs, caller, writing=True)
            verdict.set_result(problem or results.edit_problem(self.mount))

        threading.Thread(target=test, daemon=True).start()
        try:
            return verdict.result(min(PROBE_TIME, self.timeout / 2))
        except futures.TimeoutError:
            return "a test of its mount did not end in time"
        finally:
            caller.close()

    @property
    def flush_time(self) -> float:
        """Seconds to wait for the mount, so that the job still ends before Azure ML cancels it."""
        left = self.deadline + OVERTIME - 30 - time.time() if self.deadline else FLUSH_TIME
        return max(min(left, FLUSH_TIME), 0)

    async def wind_down(self, stop: Stop) -> None:
        """Tells the first node which files are lost: those written here, and those that storage lacks."""
        problems: dict[str, str] = {}
        if self.has_tasks and self.spec["working_folder"] != "scratch":
            where = f"a task wrote it on node {self.rank}, so return the data or use a shared place"
            for name in await asyncio.to_thread(self.files.changed):
                is_shared = self.files.shared and name.startswith(OUTPUTS + "/")
                if not is_shared and not FREE.search(os.sep + os.path.dirname(name)):
                    problems[name] = where
        with suppress(OSError):
            if stop.reason == "scheduler" and not stop.code:
                if self.files.shared:
                    problems.update(await self._unsent(await self.ask("amldask_mounted", self.timeout)))
                self._discard_outputs()
                await self.ask("amldask_leave", self.timeout, rank=self.rank, problems=problems)
        self._discard_outputs()

    def _discard_outputs(self) -> None:
        if not self.spec["local"]:
            self.files.discard_outputs()

    async def _unsent(self, sizes: dict[str, int]) -> dict[str, str]:
        """Waits to see the first node's files, as Azure ML gives a mount only 30 s once a job has ended."""
        deadline = time.monotonic() + self.flush_time
        while True:
            seen = await asyncio.to_thread(describe, [os.path.join(self.mount, name) for name in sizes])
            pairs = zip(sizes.items(), seen)  # noqa: B905
            sizes = {name: size for (name, size), entry in pairs if not entry or entry[1] < size}
            if not sizes or time.monotonic() > deadline:
                return dict.fromkeys(sizes, "it did not reach storage in time, so write it to a shared_path")
            await asyncio.sleep(0.2)

    async def expire(self) -> None:
        """The first node ends the others, so they wait for it a while."""
        late = 0 if self.rank == 0 else OVERTIME
        while not self.deadline or time.time() < self.deadline + late:
            await asyncio.sleep(min(30, self.deadline + late - time.time()) if self.deadline else 3600)
        raise Stop(f"The job's lifetime ended before {self.script_name} did.", 1, "lifetime")


class First(Member):
    server: Host | None = None
    child: Child | None = None
    #: Why `outputs` is not shared, or nothing. None until another node has probed the mount.
    verdict: str | None = None

    def room(self, cores: int, memory: int) -> tuple[int, int]:
        """What the scheduler and the script leave to workers."""
        return max(cores - (2 if cores > 4 else 1), 1), memory - min(memory // 4, 32 * 2**30)

    async def find_scheduler(self, timeout: float) -> None:
        await launcher.Launcher.identify(self, timeout, 1)

    def watched_processes(self) -> dict[int, bool]:
        return {**super().watched_processes(), **({self.child.process.pid: False} if self.child else {})}

    async def end_if_hung(self, server: Host, child: Child) -> int:
        """Returns only by Stop, once neither the script nor a task has shown life for `held_timeout`."""
        limit = self.spec["held_timeout"] or math.inf
        quiet = 0.0
        while quiet < limit:
            await asyncio.sleep(min(max(limit - quiet, 1), 3600))
            of_workers = await hung.quiet(server.scheduler, server.scheduler.workers.values())
            quiet = min(await self.life.quiet(), of_workers, time.monotonic() - server.moved_at)
        tell(f"{self.script_name} stood here:")
        await child.tell_stack()
        stacks = list((await hung.stacks(server.scheduler)).items())
        tasks = "".join(f" The task {key} stood at:\n{stack[-2000:]}" for key, stack in stacks[:1])
        raise Stop(
            f"{self.script_name} showed no sign of life for {limit:g} s (--held-timeout), so the job was "
            f"ended. If it was meant to wait so long, raise that limit.{tasks}",
            1,
            "idle",
        )

    async def run(self) -> None:
        port, self.claim = claim_port(self.host, self.scheduler_ports)
        self.choose_port(port)
        self.server = Host(self.spec, self.host, port, self.security)
        self.mounted: dict[str, int] = {}
        self.deciding = asyncio.Lock()
        own = [os.path.basename(folder) for folder in self.own]
        self.server.scheduler.handlers.update(
            amldask_first=lambda: FirstNode(folder=self.code, own=own, mount=self.mount),
            amldask_probed=self.probed,
            amldask_mounted=lambda: self.mounted,
        )
        await self.server.start()
        both = [asyncio.ensure_future(super().run()), asyncio.ensure_future(self.run_script(self.server))]
        done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def probed(self, problem: str) -> str:
        """The first probe to end decides where the script's `outputs` is. Returns why a node has its own."""
        async with self.deciding:
            if self.verdict is None:
                self.verdict = problem
                try:
                    if not problem:
                        await asyncio.to_thread(
                            self.files.share_outputs, os.path.join(self.mount, OUTPUTS), True
                        )
                except OSError as error:
                    self.verdict = f"the first node cannot put the mount there ({error})"
        return problem or self.verdict

    async def run_script(self, server: Host) -> None:
        await server.wait_for_workers(self.spec["death_timeout"] or LONGEST_WAIT)
        if not self.spec["local"]:
            await asyncio.to_thread(self.files.remember)
        self.child = Child(
            self.script, self.code, self.folders, self.folder, self.spec["scheduler"], self.key
        )
        waits = [self.child.wait(), self.end_if_hung(server, self.child)]
        done, pending = await asyncio.wait(
            map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED
        )
        for waiting in pending:
            waiting.cancel()
        code = done.pop().result()
        killed = " It was killed, as happens when the first node runs out of memory." * (code == 137)
        raise Stop(f"{self.script_name} ended with exit code {code}.{killed}", code, "script")

    @property
    def folder(self) -> str:
        """The script's working folder."""
        return self.spec["directory"] or self.code

    async def wind_down(self, stop: Stop) -> None:
        """Keeps the files first, however the script ended. No timer runs until this returns."""
        if not self.server:
            return
        if self.child:
            await self.child.end(self.closing_time / 2)
            await self.keep_files()
            self.server.save_failures(os.path.join(self.folder, OUTPUTS))
            if stop.reason != "signal":
                await self.save_report(self.server)
        check_time = self.flush_time + 15 if self.child and stop.reason != "signal" else 0
        await self.server.dismiss(str(stop), self.closing_time / 2, check_time)
        problems = dict(self.files.problems)
        for others in self.server.left.values():
            problems.update(others)
        for rank in self.server.told - self.server.left.keys() if check_time else ():
            problems[f"any on node {rank}"] = "it did not say in time what its tasks had written"
        if problems:
            stop.code = stop.code or 1
            stop.args = (f"{stop} {results.describe(problems)}",)

    async def keep_files(self) -> None:
        try:
            if not self.spec["local"]:
                self.mounted = await asyncio.to_thread(self.files.keep)
        except OSError as error:
            self.files.problems[str(error.filename or OUTPUTS)] = f"{error.strerror}, so others may be lost"

    async def save_report(self, server: Host) -> None:
        """Not over a report that the script made. A local job's folder may hold an earlier run's."""
        outputs = os.path.join(self.folder, OUTPUTS)
        folders = [outputs, self.files.shared or outputs, os.path.join(outputs, KEPT_FOLDER, OUTPUTS)]
        if self.spec["local"] or not any(os.path.exists(os.path.join(path, REPORT)) for path in folders):
            with suppress(OSError):
                os.makedirs(outputs, exist_ok=True)
                await server.save_report(outputs)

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
