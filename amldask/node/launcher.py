"""A node's foreground process: starts the workers, and ends them when the scheduler or the clock says so.

It travels in the job under another package name (see `bootstrap`), so its imports are relative.
"""

from __future__ import annotations

import asyncio
import gc
import json
import multiprocessing.util
import os
import shutil
import signal
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from . import archive, dask_internals, key, project, shared
from .caller import Caller
from .layers import Layers
from .layout import port_shortage, split_node
from .life import Life
from .messages import EXIT_MARK, NO_KEY, NO_TLS, Exit, JoinRequest, Origin, Sharing, Spec, WatchReply
from .prepare import (
    Stop,
    check_software,
    link_mounts,
    log,
    make_scratch,
    raise_open_files,
    start_fork_server,
    visible_gpus,
)
from .relocate import RESERVED
from .worker import PRELOAD

#: Seconds past its deadline for which a node stays while its results move.
DRAIN_TIME = 30
RENDER_AGAIN = "Render the job on the scheduler's machine, while its session is live."


class OtherKey(OSError):
    """What answered has another key than this node's, or none."""


def _has_other_key(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError) or getattr(error, "reason", "") in NO_TLS:
            return True
        error = getattr(error, "real_error", None) or error.__cause__
    return False


def _first_cause(error: BaseException) -> BaseException:
    """The error at the bottom of a chain. Those above it say only that a nanny or a worker did not start."""
    while error.__cause__:
        error = error.__cause__
    return error


def _log_unless_stop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Only the first Stop is the node's reason. The others follow from it, as the node closes."""
    if not isinstance(context.get("exception"), Stop):
        loop.default_exception_handler(context)


class Launcher:
    #: The exit code once the scheduler has fallen silent, and what to say if it never answers.
    lost_code = 0
    unreachable = (
        "Either its session has ended, or the network blocks that port; `amldask doctor` checks the rules."
    )

    def __init__(self, spec: Spec) -> None:
        self.spec, self.booted = spec, float(os.environ.setdefault("AMLDASK_NODE_BOOTED", str(time.time())))
        self.rank = int(os.environ.get("AMLDASK_NODE_RANK") or os.environ.get("RANK") or 0)
        self.job = (
            os.environ.get("AMLDASK_NODE_JOB") or os.environ.get("AZUREML_RUN_ID") or os.urandom(6).hex()
        )
        self.name = f"{spec['session']}-{spec['pool']}-{self.job}-{self.rank}"
        self.deadline = spec["deadline"] or (spec["lifetime"] and self.booted + spec["lifetime"])
        # Giving up a little early leaves time to close within death_timeout.
        self.closing_time = min(10.0, (spec["death_timeout"] or 60) / 4)
        self.timeout = spec["death_timeout"] - self.closing_time if spec["death_timeout"] else float("inf")
        self.scratch = self.warning = ""
        self.gpus: list[str] = []
        self.nannies: list[Any] = []
        self.key: str | None = None
        self.security: Any = None
        self.scheduler: Any = None
        self.managed = False
        self.layers: Layers | None = None

    def prepare(self) -> None:
        spec = self.spec
        if self.deadline and self.booted >= self.deadline:
            raise Stop("The pool's lifetime is over.", reason="lifetime")
        os.environ[RESERVED] = json.dumps(project.reserved(spec))
        if spec["archive"] and archive.VARIABLE not in os.environ:
            archive.enter(spec["archive"], spec["local_directory"], spec["variables"])
        raise_open_files()
        link_mounts(spec["mounts"], "mounts")  # First, since pip may be told to find wheels there.
        link_mounts(spec["outputs"], "outputs")
        if spec["archive"]:
            archive.check()
        self.warning = check_software(spec)
        self.scratch = make_scratch(spec["local_directory"], f"amldask-{self.job}-{self.rank}-")
        if spec["gpu"] is not False:
            self.gpus = visible_gpus()
            self.gpus = self.gpus[self.rank % spec["share"] :: spec["share"]] or self.gpus
            if spec["gpu"] and not self.gpus:
                raise Stop("The pool is set to use GPUs, but nvidia-smi shows none. Check the VM size.", 1)
            if spec["gpu_expected"] and not self.gpus:
                log(missing := "nvidia-smi shows no GPU, so workers offer none. `gpu: false` accepts that.")
                self.warning = f"{self.warning} {missing}".strip()
        self.key = key.obtain(spec, self.scratch)
        method = self.configure()
        gc.disable()  # Imports make no garbage, and looking for it takes a fifth of their time.
        cores, memory = dask_internals.machine_size()
        gc.freeze()
        gc.enable()
        size = *self.room(max(1, cores // spec["share"]), memory // spec["share"]), len(self.gpus)
        self.layout = split_node(*size, spec["nworkers"], spec["nthreads"], spec["memory_limit"])
        if shortage := port_shortage(self.layout.processes, *spec["ports"], bool(spec["script"])):
            raise Stop(shortage, 1)
        if method == "forkserver":
            start_fork_server(["numpy", "pandas"] if self.layout.processes > 2 else [])
        self.security = key.security(self.key)
        dask_internals.ignore_silent_callers()

    def room(self, cores: int, memory: int) -> tuple[int, int]:
        """What the workers get of the node."""
        return cores, memory

    def configure(self) -> str:
        """Everything that must precede the first import of Dask. Returns how workers are to be started."""
        if identity := os.environ.get("DEFAULT_IDENTITY_CLIENT_ID"):
            os.environ.setdefault("AZURE_CLIENT_ID", identity)  # So that abfs:// uses the cluster's identity.
        if place := self.spec["shared"]:
            place["root"] = place["root"] or os.environ[f"AMLDASK_NODE_OUTPUT_{len(self.spec['outputs'])}"]
            os.environ[shared.VARIABLE] = json.dumps(place)
            shared.configure(place)
        os.environ.update(key.client_settings(self.key))
        config = self.spec["config"]
        ours = config.setdefault("distributed", {})
        # Forked workers start in a fraction of the time and share their imports. CUDA does not survive it.
        method = "spawn" if self.gpus else "forkserver"
        method = ours.setdefault("worker", {}).setdefault("multiprocessing-method", method)
        dask_internals.pass_on_config(config)
        return str(method)

    async def ask(self, operation: str, timeout: float, **arguments: Any) -> Any:
        from distributed.core import rpc

        if self.scheduler is None:
            options = self.security.get_connection_args("worker")
            self.scheduler = rpc(self.spec["scheduler"], connection_args=options, timeout=2)
        try:
            return await asyncio.wait_for(getattr(self.scheduler, operation)(**arguments), timeout)
        except (OSError, asyncio.TimeoutError) as error:
            broken, self.scheduler = self.scheduler, None
            broken.close_comms()
            raise (OtherKey if _has_other_key(error) else OSError)(str(error) or "no answer") from None

    async def identify(self, timeout: float, code: int) -> None:
        address = self.spec["scheduler"]
        try:
            identity = await self.ask("identity", timeout, n_workers=0)
        except OtherKey:
            identity = None
        except RuntimeError as error:
            if NO_KEY not in str(error):
                raise
            raise Stop(f"This job has no key for {address}. {error}", code, "scheduler") from None
        if identity and identity["address"].startswith("tls://") and not self.key:
            raise Stop(f"This job has no key for {address}. {NO_KEY} {RENDER_AGAIN}", code, "scheduler")
        if not identity or self.spec["scheduler_id"] not in (None, identity["id"]):
            raise Stop(f"Another scheduler now has the address {address}; not joining it.", code, "scheduler")
        self.spec["scheduler_id"], self.managed = identity["id"], "amldask" in identity

    async def run(self) -> None:
        began = time.monotonic()
        while True:
            try:
                await self.identify(min(30, max(1, began + self.timeout - time.monotonic())), code=1)
                break
            except OSError as error:
                waited = time.monotonic() - began
                if waited > self.timeout:
                    problem = f"No scheduler answers at {self.spec['scheduler']} ({error})."
                    raise Stop(f"{problem} {self.unreachable}", 1, "scheduler") from None
                await asyncio.sleep(min(0.02 + waited / 10, 0.5))  # It may be starting as this node is.
        if self.managed and self.spec["archive"] and not self.spec["script"]:
            self.layers = Layers(self.spec, self.job, self.rank, self.security, self.scratch)
            await self.layers.start()
        await self.join()
        starting: asyncio.Future[Any] = asyncio.ensure_future(
            asyncio.gather(*map(self.start_nanny, self.nannies))
        )
        watching = asyncio.ensure_future(self.watch(starting))
        await asyncio.wait([starting, watching], return_when=asyncio.FIRST_COMPLETED)
        if not watching.done() and (failure := starting.exception()):
            await asyncio.wait([watching], timeout=1)  # Workers are refused when their pool has just ended.
            if not watching.done():
                raise Stop(f"Cannot start the workers: {_first_cause(failure)!r}", 1)
        await watching

    async def start_nanny(self, nanny: Any) -> None:
        """Its later workers take the same port as its first, if that is free.

        A nanny has the scheduler remove its old worker by address, and would hit another's new one there.
        """
        await dask_internals.start_nanny(nanny)
        first, last = self.spec["ports"]
        own = int(nanny.worker_address.rpartition(":")[2])
        dask_internals.set_later_worker_ports(nanny, [own, *range(first, last + 1)])

    async def join(self) -> None:
        import dask

        spec, layout = self.spec, self.layout
        host, _, port = spec["scheduler"].partition("://")[2].partition(":")
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((host, int(port)))  # Sends nothing: the kernel only picks the local address.
            address = route.getsockname()[0]
        resources = {
            f"pool-{spec['pool']}": layout.threads,
            **({"GPU": 1} if self.gpus else {}),
            **dask.config.get("distributed.worker.resources", {}),
            **spec["resources"],
        }
        log(f"node {self.name} at {address}: processes={layout.processes}, threads={layout.threads}")
        if self.managed:
            about = JoinRequest(
                session=spec["session"],
                pool=spec["pool"],
                nodes=spec["nodes"],
                scheduler_id=spec["scheduler_id"],
                layout=(layout.processes, layout.threads, layout.memory),
                death_timeout=spec["death_timeout"],
                resources=resources,
                warning=self.warning,
                uptime=time.time() - self.booted,
                deadline=self.deadline,
            )
            reply: WatchReply = await self.ask(
                "amldask_join", min(self.timeout, 3600), job=self.job, rank=self.rank, about=about
            )
            if reply.get("stop"):
                raise Stop(reply["stop"])
        sharing = await asyncio.to_thread(self.share_folder)
        origin = Origin(
            scheduler=spec["scheduler_id"],
            job=self.job,
            rank=self.rank,
            nodes=spec["nodes"],
            processes=layout.processes,
            sharing=sharing,
        )
        preload = [*dask.config.get("distributed.worker.preload"), PRELOAD % (origin,)]
        ports = "{}:{}".format(*spec["ports"])
        options = {"host": address, "port": ports, "security": self.security, "local_directory": self.scratch}
        options |= {"nthreads": layout.threads, "memory_limit": layout.memory, "preload": preload}
        options |= {"dashboard": False, "dashboard_address": "127.0.0.1:0", "worker_port": ports}
        self.nannies = self.make_nannies(layout.processes, resources, options)
        dasks_ports = {int(port), *range(spec["ports"][0], spec["ports"][1] + 1)}
        self.life = Life(self.watched_processes, dasks_ports, bool(self.gpus))
        self.living = asyncio.ensure_future(self.life.watch())
        for nanny in self.nannies:
            nanny.handlers["amldask_quiet"] = self.life.quiet
            dask_internals.skip_own_measurements(nanny)

    def watched_processes(self) -> dict[int, bool]:
        """Each with whether its first thread is Dask's."""
        return {nanny.pid: True for nanny in self.nannies if nanny.pid}

    def share_folder(self) -> Sharing:
        caller = Caller(self.spec["scheduler"], self.security)
        try:
            return project.share(self.spec, caller)
        finally:
            caller.close()

    def make_nannies(self, count: int, resources: dict[str, float], options: dict[str, Any]) -> list[Any]:
        from distributed import Nanny

        address, gpus = self.spec["scheduler"], self.gpus
        if count == len(gpus) and find_spec("dask_cuda"):
            from dask_cuda import CUDAWorker

            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            offered = ",".join(f"{key}={amount}" for key, amount in resources.items())
            name = (
                self.name if count > 1 else self.name + "-0"
            )  # It numbers its workers only if it has several.
            nannies = CUDAWorker(address, name=name, resources=offered, **options).nannies
            for nanny in nannies:  # It pins one port each, which a nanny may have taken by then.
                dask_internals.set_first_worker_ports(nanny, options["worker_port"])
            return list(nannies)
        nannies = []
        for index in range(count):
            first = index % len(gpus) if gpus else 0
            env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])} if gpus else {}
            nannies.append(
                Nanny(address, name=f"{self.name}-{index}", resources=resources, env=env, **options)
            )
        return nannies

    async def watch(self, starting: asyncio.Future[Any]) -> None:
        """Returns only by Stop. A node whose workers are gone stays, as its exit may end the whole job."""
        heard, pause = time.monotonic(), min(5.0, self.timeout / 8)
        dialled = None
        while True:
            ready = starting.done() and not starting.exception()
            empty = ready and all(map(dask_internals.is_closed, self.nannies))
            timeout = min(pause + 30, max(0.1, heard + self.timeout - time.monotonic()))
            try:
                if self.managed:
                    state: dict[str, Any] = {
                        "ready": ready,
                        "empty": empty,
                        "dialled": dialled,
                        "wait": pause if ready else 0.1,
                    }
                    state |= {"job": self.job, "rank": self.rank, "scheduler_id": self.spec["scheduler_id"]}
                    changed = WatchReply(stop="The scheduler changed.")
                    reply: WatchReply = await self.ask("amldask_watch", timeout, **state) or changed
                    if reply.get("stop"):
                        raise Stop(reply["stop"])
                    dialled = await self.dial(reply["dial"]) if reply.get("dial") else None
                elif empty:
                    raise Stop("All workers have closed.")
                else:
                    await self.identify(timeout, code=0)
                    await asyncio.sleep(min(pause, 1))
                heard = time.monotonic()
            except OSError as error:
                if empty or time.monotonic() - heard >= self.timeout:
                    problem = f"Lost the scheduler at {self.spec['scheduler']} ({error})."
                    raise Stop(problem, self.lost_code, "scheduler") from None
                await asyncio.sleep(0.2)

    async def dial(self, address: str) -> list[Any]:
        host, _, port = address.partition("://")[2].rpartition(":")
        try:
            _, writer = await asyncio.wait_for(
                asyncio.open_connection(host, int(port)), min(10, self.timeout / 2)
            )
            writer.close()
        except (OSError, asyncio.TimeoutError) as error:
            return [address, isinstance(error, ConnectionRefusedError)]  # A refusal came through the network.
        return [address, True]

    async def expire(self) -> None:
        """Our scheduler drains the node and then stops it. Any other is asked to retire the workers."""
        while not self.deadline or time.time() < self.deadline:
            await asyncio.sleep(min(30, self.deadline - time.time()) if self.deadline else 3600)
        if self.managed:
            await asyncio.sleep(DRAIN_TIME)
        else:
            with suppress(OSError):
                await self.ask("retire_workers", DRAIN_TIME, names=[nanny.name for nanny in self.nannies])
        raise Stop("The pool's lifetime is over.", reason="lifetime")

    async def serve(self) -> Stop:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unless_stop)
        signalled = loop.create_future()

        def on_signal() -> None:
            if not signalled.done():
                signalled.set_exception(Stop("Signalled.", reason="signal"))

        for number in (signal.SIGTERM, signal.SIGINT):
            # Not the loop's handlers, which go when it closes: a cancel may come before scratch is removed.
            signal.signal(number, lambda *_: signalled.done() or loop.call_soon_threadsafe(on_signal))
        tasks = [asyncio.ensure_future(self.run()), asyncio.ensure_future(self.expire()), signalled]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        error = done.pop().exception()
        signalled.cancel()
        stop = error if isinstance(error, Stop) else Stop(f"The node failed: {error!r}", 1)
        log(f"stopping: {stop}")
        await self.wind_down(stop)
        last_resort = threading.Timer(self.closing_time * 0.8, self.abort, [stop])
        last_resort.daemon = True
        last_resort.start()
        await asyncio.gather(*(nanny.close(timeout=2) for nanny in self.nannies), return_exceptions=True)
        return stop

    async def wind_down(self, stop: Stop) -> None:
        """What precedes the closing of the workers."""

    def abort(self, stop: Stop) -> None:
        """Closing has hung, on a silent scheduler or on a task in native code."""
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.kill()
        shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)
        os._exit(self.finish(stop))

    def ending(self, stop: Stop) -> Exit:
        return Exit(format=1, code=stop.code, reason=stop.reason, detail=str(stop))

    def finish(self, stop: Stop) -> int:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for path in (self.key, os.environ.get("AMLDASK_NODE_COPY")):
            with suppress(OSError):
                os.unlink(path or "")
        ending = self.ending(stop)
        print(f"\n{EXIT_MARK}{json.dumps(ending)}\n", end="", flush=True)  # One write, on a line of its own.
        log(f"{'failed' if stop.code else 'stopped'}: {stop}")
        return stop.code


def main(spec: Spec, kind: type[Launcher] = Launcher) -> None:
    node = kind(spec)
    try:
        node.prepare()
        stop = asyncio.run(node.serve())
    except Stop as early:
        stop = early
    sys.exit(node.finish(stop))
