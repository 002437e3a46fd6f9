"""The scheduler's life: its log, its periodic checks, its signals and its end."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import dask.config

from amldask.control import process, tls
from amldask.control.ports import host_and_port
from amldask.node.prepare import raise_open_files
from amldask.scheduler import task_times
from amldask.scheduler.api import Api
from amldask.scheduler.meter import INTERVAL, Meter
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.state import SessionState
from amldask.settings import set_aside
from amldask.software.sync import chain
from amldask.software.sync.packages import Packages
from amldask.software.sync.restart import Restarts
from amldask.software.sync.updates import Updates
from amldask.store import files, kept, record

log = logging.getLogger("amldask")
MAX_LOG = 20 * 2**20
#: All of a pool's connections may arrive at once.
BACKLOG = 8192


def set_up_logging(path: Path, launch: process.Launch) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if launch.foreground:  # Otherwise stderr is that file.
        handlers.append(logging.FileHandler(path))
        logging.getLogger("distributed").addHandler(handlers[-1])
    for handler in handlers:
        handler.setFormatter(logging.Formatter(dask.config.get("distributed.admin.log-format")))
        log.addHandler(handler)
    log.setLevel(logging.DEBUG if launch.debug else logging.INFO)
    log.propagate = False
    logging.raiseExceptions = False  # A full disk.
    logging.getLogger("distributed.worker").addFilter(lambda entry: "amldask_look" not in str(entry.args))
    logging.getLogger("distributed.comm.tcp").addFilter(
        lambda entry: "before handshake" not in str(entry.msg)
    )


def trim_log(path: Path) -> None:
    """Keeps the newer half. The file stays the same one, since stderr is appending to it."""
    with suppress(OSError):
        if path.stat().st_size > MAX_LOG:
            path.write_bytes(path.read_bytes()[-MAX_LOG // 2 :].partition(b"\n")[2])


def raise_limits() -> None:
    raise_open_files()
    key = "distributed.comm.socket-backlog"
    dask.config.set({key: max(int(dask.config.get(key)), BACKLOG)})


async def every(seconds: float, action: Callable[[], object], scheduler: SessionScheduler, name: str) -> None:
    while True:
        await asyncio.sleep(seconds)
        with scheduler.checking(name):
            if asyncio.iscoroutine(result := action()):
                await result


async def serve(name: str) -> None:
    stored = record.read(name)
    if not (stored and (own := stored.scheduler) and own.id == sys.argv[-1]):
        raise RuntimeError("The session's record is gone, or names another scheduler.")
    key_path = None if own.tls == "off" else tls.key_path(name)
    key = key_path.read_text() if key_path else None
    host, port = host_and_port(own.address)
    state = SessionState(stored)
    state.key = key
    scheduler = SessionScheduler(
        state,
        own.id,
        host=host,
        port=port,
        protocol="tls" if key else "tcp",
        security=tls.security(key_path),
        dashboard_address=f"127.0.0.1:{own.dashboard_port}",
    )
    api, meter = Api(scheduler), Meter(scheduler)
    Updates(scheduler, Packages(scheduler), Restarts(scheduler, api.stalls))

    def restore() -> None:
        if key_path and key:
            files.write_atomically(key_path, key)
        state.save()

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(process.RESTORE, restore)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    await scheduler
    gc.freeze()  # So that the collector never again walks the imported modules.
    gc.enable()
    log.info("Session %s is up. Limits: %s", name, state.limits)
    periodic: dict[str, tuple[float, Callable[[], object]]] = {
        "checking": (0.5, api.check),
        "deciding": (1.0, api.step),
        "following jobs": (0.25, api.reconciler.follow),
        "measuring the load": (INTERVAL, meter.measure),
        "saving the tasks' times": (task_times.INTERVAL, scheduler.task_times.save),
        "trimming its log": (60.0, lambda: trim_log(files.session_folder(name) / process.LOG)),
    }
    chores = [scheduler.spawn(every(*timing, scheduler, what)) for what, timing in periodic.items()]
    ends = [scheduler.spawn(stopping.wait()), scheduler.spawn(scheduler.finished())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    for chore in chores:
        chore.cancel()
    scheduler.end_jobs([job for job in state.active() if job.started], "user", "The scheduler was stopped.")
    meter.finish()
    await scheduler.task_times.save()
    await state.save()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(scheduler.close(reason="amldask"), 5)
    chain.clear(name)
    await scheduler.keeper.disk.after_deletions(partial(kept.tidy, name))
    tls.key_path(name).unlink(missing_ok=True)
    log.info("Session %s: the scheduler has stopped.", name)


def main() -> None:
    launch = process.Launch.model_validate_json(os.environ.pop(process.LAUNCH_VARIABLE))
    set_up_logging(files.session_folder(launch.session) / process.LOG, launch)
    raise_limits()
    dask.config.set(dict.fromkeys(set_aside.FOR_SESSION))  # A prologue may have set them again.
    code = 0
    try:
        asyncio.new_event_loop().run_until_complete(serve(launch.session))
    except Exception as error:
        log.error("The scheduler failed: %r", error.__cause__ or error)
        code = 1
    sys.stderr.flush()
    os._exit(code)  # A request to Azure that hangs must not keep the process.
