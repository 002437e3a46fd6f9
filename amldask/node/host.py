"""The scheduler of a standalone job, in the first node's launcher. It answers nodes as a session's does."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from . import dask_internals, failure_list, imports
from .child import tell
from .messages import ERRORS, REPORT, JoinRequest, Spec, WatchReply
from .prepare import Stop, log
from .repeat import Remembered

#: Seconds between looks at how busy the workers are, and for making the report.
SAMPLE, REPORT_TIMEOUT = 0.2, 60


def claim_port(host: str, ports: range) -> tuple[int, socket.socket]:
    """The first free one, and a socket that keeps other jobs from choosing it for as long as it is open.

    A job that shares this machine may look before the scheduler listens. Linux gives a name to one socket.
    """
    for port in ports:
        claim = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            claim.bind(f"\0amldask-{host}:{port}")
            socket.create_server((host, port)).close()
            return port, claim
        claim.close()
    raise Stop("The last ports of --worker-ports are all taken, so the scheduler has none. Change it.", 1)


class Host:
    def __init__(self, spec: Spec, host: str, port: int, security: Any) -> None:
        import dask
        from distributed import Scheduler

        self.spec = spec
        #: By rank, how many workers each node that has called will start.
        self.nodes: dict[int, int] = {}
        self.told: set[int] = {0}
        #: By rank, the files that each node which has said its last could not keep, with the reasons.
        self.left: dict[int, dict[str, str]] = {0: {}}
        self.over, self.reason = asyncio.Event(), ""
        #: Seconds, each counted by the share of all threads that had a task.
        self.busy = 0.0
        #: When a task last came, started or finished.
        self.moved_at = time.monotonic()
        with dask.config.set({"distributed.scheduler.http.routes": []}):
            self.scheduler = Scheduler(
                host=host,
                port=port,
                protocol=spec["scheduler"].partition(":")[0],
                security=security,
                dashboard=False,
                dashboard_address="127.0.0.1:0",
            )
        self.scheduler.id = spec["scheduler_id"] or self.scheduler.id
        self.scheduler.handlers.update(amldask_join=self.join, amldask_watch=self.watch)
        self.scheduler.handlers["amldask_leave"] = self.leave
        dask_internals.ignore_shutdown(self.scheduler)  # The job ends with the script, not before.
        #: Lines of JSON.
        self.failed: list[str] = []
        self.scheduler.add_plugin(
            failure_list.plugin(self.scheduler, failure_list.FailureList(self.failed.append))
        )
        if spec["repeat_run"]:
            Remembered(self.scheduler)
        imports.name_missing_modules(sys.modules["distributed.scheduler"], "on the first node")

    async def start(self) -> None:
        try:
            await self.scheduler
        except RuntimeError as error:
            raise Stop(f"Cannot start the scheduler: {error.__cause__ or error}", 1) from None
        dask_internals.record_tasks(self.scheduler)
        self.began, self.sampling = time.time(), asyncio.ensure_future(self.sample())

    def join(self, job: str, rank: int, about: JoinRequest) -> WatchReply:
        self.nodes[rank] = about["layout"][0]
        if about["warning"] and rank == 0:
            tell(f"Warning: {about['warning']}")
        return self.reply(rank)

    async def watch(self, rank: int, wait: float, **_: Any) -> WatchReply:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.over.wait(), wait)
        return self.reply(rank)

    def leave(self, rank: int, problems: dict[str, str]) -> None:
        self.left[rank] = problems

    def reply(self, rank: int) -> WatchReply:
        if not self.reason or rank == 0:
            return WatchReply(carry_on=True)
        self.told.add(rank)
        return WatchReply(stop=self.reason)

    async def wait_for_workers(self, timeout: float) -> None:
        began, count, workers = time.monotonic(), self.spec["nodes"], self.scheduler.workers
        while len(self.nodes) < count or len(workers) < sum(self.nodes.values()):
            if time.monotonic() - began > timeout:
                joined = [str(each.name).rsplit("-", 2)[-2] for each in workers.values()]
                late = [rank for rank in range(count) if joined.count(str(rank)) < self.nodes.get(rank, 1)]
                raise Stop(
                    f"{len(late)} of {count} nodes did not bring their workers within {timeout:g} s (rank "
                    f"{', '.join(map(str, late[:10]))}), so the script was not started. `amldask logs --node "
                    f"{late[0]}` shows what the first of them did; --death-timeout sets this wait.",
                    1,
                )
            await asyncio.sleep(0.02)
        tell(f"{len(workers):,} worker{'s' * (len(workers) > 1)} on {count} node{'s' * (count > 1)} joined.")

    async def sample(self) -> None:
        transitions = 0
        while True:
            last = time.monotonic()
            await asyncio.sleep(SAMPLE)
            if dask_internals.transitions(self.scheduler) != transitions:
                transitions = dask_internals.transitions(self.scheduler)
                self.moved_at = time.monotonic()
            used = sum(min(len(each.processing), each.nthreads) for each in self.scheduler.workers.values())
            self.busy += (time.monotonic() - last) * used / max(self.scheduler.total_nthreads, 1)

    def save_failures(self, folder: str) -> None:
        """A local job's folder may hold an earlier run's."""
        path = os.path.join(folder, ERRORS)
        with suppress(OSError):
            if self.failed:
                os.makedirs(folder, exist_ok=True)
                with open(path, "w", encoding="utf-8") as file:
                    file.write("\n".join(self.failed))
                tell(f"Tasks have failed. `amldask errors --session {self.spec['session']}` lists them.")
            elif self.spec["local"]:
                os.remove(path)

    async def save_report(self, folder: str) -> None:
        """Whatever goes wrong here, the script's outcome stands."""
        try:
            # In a thread, so that nodes are answered meanwhile.
            await asyncio.to_thread(dask_internals.import_report_modules)
            making = dask_internals.performance_report(self.scheduler, self.began)
            page = await asyncio.wait_for(making, REPORT_TIMEOUT)
            with open(os.path.join(folder, REPORT), "w", encoding="utf-8") as file:
                file.write(page)
            tell(f"Dask's performance report is outputs/{REPORT}.")
        except Exception as error:
            needs = " It needs bokeh in the environment." * isinstance(error, ImportError)
            tell(f"Warning: there is no performance report ({error!r}).{needs}")

    async def dismiss(self, reason: str, timeout: float, check_time: float) -> None:
        """Tells the others to stop, and gives those that heard it `check_time` to check their files.

        A node that missed this would take the scheduler for lost, and fail the job.
        """
        self.reason, deadline = reason, time.monotonic() + timeout
        self.over.set()
        while self.nodes.keys() - self.told and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        deadline = time.monotonic() + check_time
        while self.told - self.left.keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.05)  # For the last reply to leave.
        log(f"told {len(self.told) - 1} other nodes to stop")
