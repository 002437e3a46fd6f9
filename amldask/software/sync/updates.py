"""Brings the scheduler and its workers to a new version of the user's code, for clients and for `sync`.

No module is replaced inside a worker. One that has imported a module which has changed is restarted.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from amldask.errors import AmlDaskError, printable
from amldask.model.protocol import WORK_TIME, CodeReply, CodeRequest
from amldask.model.words import some
from amldask.node import code
from amldask.node.code import Difference, Tree
from amldask.scheduler import dask_internals
from amldask.scheduler.server import SessionScheduler
from amldask.software.code import tree
from amldask.software.sync.outdated import OutdatedResults
from amldask.software.sync.packages import Packages
from amldask.software.sync.plain_code import by_value, call
from amldask.software.sync.restart import Restarts
from amldask.software.sync.versions import Versions

NAME = code.WORKER_CODE
#: Seconds for a worker to answer, and for a client's stream to catch up.
ANSWER_TIME, STREAM_TIME = 120.0, 60.0
#: Seconds that `sync` gives clients to hear of it. One that is busy hears before it next submits.
HEARING_TIME = 2.0

#: For each worker that has old code in use, the modules and files.
Stale = dict[WorkerState, list[str]]


class Updates(SchedulerPlugin):
    name = "amldask-updates"

    def __init__(self, scheduler: SessionScheduler, packages: Packages, restarts: Restarts) -> None:
        self.outdated = OutdatedResults(scheduler)
        self.scheduler, self.packages, self.restarts = scheduler, packages, restarts
        self.versions = Versions()
        self.tree = self.versions.tree(0)
        #: Of the clients that send their code: each one's process, and the marks that its stream has had.
        self.processes: dict[str, str] = {}
        self._marks: dict[str, set[str]] = {}
        #: What has changed without every worker having followed.
        self._unsettled = Difference(altered=[], added={}, files=[])
        self._lock = asyncio.Lock()
        scheduler.bundles = lambda: self.versions.sent.values()
        scheduler.add_plugin(self)
        scheduler.handlers.update(amldask_code=self.update, amldask_modules=self.modules)
        scheduler.stream_handlers.update({"amldask-hello": self._greet, "amldask-mark": self._mark})

    def modules(self) -> dict[str, dict[str, Any]]:
        """Those that were sent one by one, and not in a folder."""
        loaded = {name for modules in self.versions.loaded.values() for name in modules}
        bundles = [bundle for bundle in self.versions.sent.values() if bundle["module"]]
        return {b["module"]: {"root": b["root"], "loaded": b["module"] in loaded} for b in bundles}

    async def update(self, request: CodeRequest) -> CodeReply:
        try:
            if client := request.get("client"):
                await self._until(lambda: request["mark"] in self._marks.get(client, ()), STREAM_TIME)
                self._marks.get(client, set()).discard(request["mark"])
            async with self._lock:
                return await self._update(request)
        except AmlDaskError as error:
            return CodeReply(refusal=printable(str(error)))

    async def _update(self, request: CodeRequest) -> CodeReply:
        process = self.processes.get(request.get("client", ""))
        versions = self.versions.after(request, process)
        notes = self._held_back(versions) if request.get("bundles") and not process else []
        new = versions.tree(self.tree["version"] + 1)
        difference = self._difference(new, request)
        changed = [] if tree.is_same(self.tree, new) else self._changed(new, request)
        if not (changed or request.get("layers") or any(difference.values())):
            self._adopt(versions)
            return CodeReply(notes=notes)
        stale = await self._ask(code.in_use, difference)
        in_use = {*code.in_use(NAME, difference), *(name for names in stale.values() for name in names)}
        try:
            if in_use:
                self.restarts.check(stale)
                if (waits := self._waits(in_use, stale)) and request.get("probe"):
                    return CodeReply(waits=waits)
                if waits:
                    self.scheduler.warn(waits)
                find = partial(self._ask, code.in_use, difference)
                await self.restarts.prepare(find, request.get("work_time", WORK_TIME))
            late = await self._switch(versions, new, difference, request, pausing=bool(in_use))
        except AmlDaskError as error:
            what = some(in_use or difference["altered"] or changed or ["the environment"])
            raise AmlDaskError(f"Your change to {what} has not reached the workers. {error}") from None
        if late:  # A task imported the module while the workers were being asked.
            await self._update(CodeRequest(work_time=request.get("work_time", WORK_TIME)))
        return CodeReply(changed=changed, notes=notes + self.packages.stale_packages(request))

    async def _switch(
        self, versions: Versions, new: Tree, difference: Difference, request: CodeRequest, pausing: bool
    ) -> bool:
        """Returns whether workers still have old code in use. Up to its first wait, no graph can come."""
        scheduler = self.scheduler
        async with AsyncExitStack() as stack:
            if pausing:
                await stack.enter_async_context(self.restarts.paused())
            altered = bool(pausing or difference["altered"])
            names = [*new["modules"], *difference["altered"], *self.packages.project_modules()]
            self.outdated.mark(names, only_errors=not altered)
            with self.outdated.reading_failed_tasks_again():
                self.packages.forget_own_modules(request, pausing)
                code.replace_in_scheduler(NAME, new, stale=pausing)
            plugin = by_value(code.worker_plugin(NAME, new))
            dask_internals.put_plugin_first(scheduler, NAME, plugin)  # The others may need the code.
            self.tree, self._unsettled = new, difference
            self._adopt(versions)
            listeners = self._tell_clients(request, names, altered)
            await self.packages.apply(request.get("layers", ()))
            stale = await self._ask(code.offer, new, difference, request.get("path_files", ()))
            if stale and pausing:
                self.restarts.check(stale)
                await self.restarts.restart(stale)
        if stale and not pausing:
            return True
        self._unsettled = Difference(altered=[], added={}, files=[])
        heard = f"heard {new['version']}"
        await self._until(lambda: all(heard in self._marks.get(c, [heard]) for c in listeners), HEARING_TIME)
        for client in listeners:
            self._marks.get(client, set()).discard(heard)
        return False

    def _adopt(self, versions: Versions) -> None:
        """A process may have left while its code was on the way."""
        for process in versions.loaded.keys() - self.processes.values():
            versions = versions.without(process)
        self.versions = versions

    def _difference(self, new: Tree, request: CodeRequest) -> Difference:
        found, left = tree.difference(self.tree, new), self._unsettled
        packages = set(request.get("packages", ())) - found["added"].keys()
        return Difference(
            altered=sorted({*found["altered"], *left["altered"], *packages}),
            added=left["added"] | found["added"],
            files=[*left["files"], *found["files"]],
        )

    def _changed(self, new: Tree, request: CodeRequest) -> list[str]:
        """The request's folders and modules that differ from what the nodes have."""
        old = self.tree["files"]
        paths = {path for path in old.keys() | new["files"].keys() if old.get(path) != new["files"].get(path)}
        bundles = request.get("bundles", ())
        named = [tree.identity(b) for b in bundles if any(tree.replaces(b, path) for path in paths)]
        return named or ["your modules"]

    def _waits(self, in_use: Collection[str], stale: Stale) -> str:
        """What a client is told. Empty where it has nothing to wait for."""
        steps = []
        if work := self.restarts.unfinished():
            steps.append(f"earlier work finishes on the old code ({work})")
        if stale:
            steps.append(f"the workers that imported it ({len(stale):,}) restart, with their results kept")
        return f"Your change to {some(in_use)} waits while {', and '.join(steps)}." if steps else ""

    def _held_back(self, versions: Versions) -> list[str]:
        """A connected client keeps the version it has loaded, which a plain `Client` would not expect."""
        held = versions.held_back()
        if not held:
            return []
        whose = f"{some(set(held.values()))} has loaded another version of {some(held)}"
        ours = ("Client-worker", "published-", "fire-and-forget")
        plain = [c for c in self.scheduler.client_comms if c not in self.processes and not c.startswith(ours)]
        if plain:
            raise AmlDaskError(
                f"Nothing was sent. {whose}, and {some(plain)} would get that version and not the new one. "
                "Reload the module there and submit something, or close that client, and try again."
            )
        return [f"{whose}. The nodes keep that until it is reloaded there, or that client closes."]

    async def _ask(self, function: Callable[..., Any], *arguments: Any) -> Stale:
        """Runs `in_use` or `offer` on every worker."""
        scheduler, workers = self.scheduler, dict(self.scheduler.workers)
        message = call(function, NAME, *arguments)
        asking = (
            dask_internals.run_on(scheduler, worker, message, ANSWER_TIME) for worker in workers.values()
        )
        stale = {}
        for worker, reply in zip(workers.values(), await asyncio.gather(*asking), strict=True):
            if scheduler.workers.get(worker.address) is not worker:
                continue
            if reply["status"] != "OK":
                raise AmlDaskError(
                    f"Worker {worker.name} did not take your code: {reply['exception_text']}. Try again, or "
                    "call `client.restart()`."
                )
            if names := dask_internals.result_of(reply):
                stale[worker] = names
        return stale

    # Clients

    def _tell_clients(self, request: CodeRequest, names: list[str], altered: bool) -> list[str]:
        """Those of other processes, whose keys must change too. Returns the ones that `sync` waits for."""
        sender = self.processes.get(request.get("client", ""))
        layers = [staged["layer"]["sha256"] for staged in request.get("layers", ())]
        content = json.dumps([sorted(self.tree["files"].values()), layers, request.get("packages")])
        news = {
            "op": "amldask-code",
            "version": self.tree["version"],
            "digest": hashlib.sha256(content.encode()).hexdigest() if altered else "",
            "names": names,
            "synced": sender is None,
        }
        listeners = [client for client, process in self.processes.items() if process != sender]
        for client in listeners:
            self.scheduler.client_send(client, news)
        return listeners if sender is None else []

    def _greet(self, client: str, process: str) -> None:
        self.processes[client] = process
        self._marks[client] = set()

    def _mark(self, client: str, mark: str) -> None:
        self._marks.get(client, set()).add(mark)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._marks.pop(client, None)
        if self.processes.pop(client, None):
            held = self.versions.held_back()
            self._adopt(self.versions)
            if held != self.versions.held_back():
                self.scheduler.spawn(self._send_held_back())

    async def _send_held_back(self) -> None:
        if refusal := (await self.update(CodeRequest())).get("refusal"):
            self.scheduler.warn(f"{refusal} Then run `amldask sync`.")

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        await asyncio.sleep(0)  # A graph that came before the mark has then begun to be read.

    async def close(self) -> None:
        with suppress(AttributeError):
            code.installed(NAME).discard()
