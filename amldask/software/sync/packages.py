"""The scheduler's part in the user's packages: it serves `sync`'s layers, and explains what is missing."""

from __future__ import annotations

import asyncio
import json
import os
import site
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.model.protocol import CodeRequest, StagedLayer
from amldask.model.words import count, some
from amldask.node import code, imports
from amldask.node.messages import CALLERS_FOLDERS, Layer
from amldask.scheduler.server import SessionScheduler
from amldask.software.code import own
from amldask.software.copy import here
from amldask.software.image.versions import installed_versions
from amldask.software.sync.chain import Chain

PIECE = 8 * 2**20
#: Seconds for the nodes to take a layer, besides one for each MiB of it.
TIMEOUT = 120.0


class Packages:
    def __init__(self, scheduler: SessionScheduler) -> None:
        self.scheduler, self.state = scheduler, scheduler.session
        #: By job and rank: the node's chain, how many layers it has applied, and why it could apply no more.
        self.nodes: dict[tuple[str, int], tuple[Chain, int, str]] = {}
        self.news = asyncio.Event()
        for operation in (self.layers, self.layer, self.versions):
            scheduler.handlers[f"amldask_{operation.__name__}"] = operation
        imports.name_missing_modules(sys.modules["distributed.scheduler"], "in the scheduler's process")
        os.environ[CALLERS_FOLDERS] = json.dumps([os.sep])

    def versions(self) -> dict[str, str]:
        """Dask as this process runs it, which an upgrade of the files on disk does not change."""
        import dask
        import distributed

        running = {module.__name__: module.__version__.partition("+")[0] for module in (dask, distributed)}
        return installed_versions() | running

    def _chain(self, pool: str, archive: str) -> Chain:
        return Chain(self.state.record.session, pool, archive)

    async def layers(
        self, pool: str, archive: str, job: str, rank: int, applied: int, wait: float, problem: str
    ) -> list[Layer]:
        """Those that the node lacks, once there are any or `wait` is over."""
        chain = self._chain(pool, archive)
        self.nodes[job, rank] = chain, applied, problem
        if wait and not chain.layers()[applied:]:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.news.wait(), wait)
        if (known := self.state.jobs.get(job)) and not known.active:
            self.nodes.pop((job, rank), None)
        return chain.layers()[applied:]

    async def layer(self, pool: str, archive: str, index: int, start: int) -> bytes:
        def read() -> bytes:
            with suppress(OSError), open(self._chain(pool, archive).file(index), "rb") as file:
                file.seek(start)
                return file.read(PIECE)
            return b""

        return await asyncio.to_thread(read)

    async def apply(self, staged: Collection[StagedLayer]) -> None:
        """Returns when every node has every layer, and workers that were starting have joined."""
        for entry in staged:
            self._chain(entry["pool"], entry["archive"]).commit(entry["layer"])
        self.news.set()
        self.news, began = asyncio.Event(), time.monotonic()
        timeout = TIMEOUT + max((entry["layer"]["size"] for entry in staged), default=0) / 2**20
        while behind := self._behind(starting_too=bool(staged)):
            seconds = time.monotonic() - began
            if seconds > timeout or (seconds > 15 and all(behind.values())):
                (job, rank), problem = next(iter(behind.items()))
                raise AmlDaskError(
                    f"{count(len(behind), 'node')} did not take it, such as {job}:{rank}: "
                    f"{problem or 'no answer'}. See `amldask logs`, then run `amldask sync` again."
                )
            await asyncio.sleep(0.02 + seconds / 20)

    def _behind(self, starting_too: bool) -> dict[tuple[str, int], str]:
        counts: dict[Any, int] = {}
        behind = {}
        for (job, rank), (chain, applied, problem) in self.nodes.items():
            node = self.state.nodes.get(job, {}).get(rank)
            if node and node.job.active and not node.silent:
                if chain.folder not in counts:
                    counts[chain.folder] = len(chain.layers())
                if applied < counts[chain.folder] or (starting_too and not node.ready):
                    behind[job, rank] = problem
        return behind

    # The scheduler's own imports, which come from the user's disk

    def forget_own_modules(self, request: CodeRequest, stale: bool) -> None:
        """Those of editable projects, so that the next graph is read with the files as they are now."""
        code.add_path_files(request.get("path_files", ()))
        for name, module in list(sys.modules.items()) if stale else ():
            if own.import_root(module):
                del sys.modules[name]

    def project_modules(self) -> set[str]:
        """The top-level names of editable projects, any of which may call a package that has changed."""
        folders = map(Path, here.projects(site.getsitepackages()))
        found = (path for folder in folders for path in (*folder.glob("*.py"), *folder.glob("*/__init__.py")))
        names = {path.parent.name if path.stem == "__init__" else path.stem for path in found}
        return names.difference(own.NEVER_OWN)

    def stale_packages(self, request: CodeRequest) -> list[str]:
        """A compiled package cannot be imported twice, and a scheduler cannot restart."""
        modules = (sys.modules.get(name) for name in request.get("packages", ()))
        names = [module.__name__ for module in modules if module and not own.import_root(module)]
        if not names:
            return []
        return [
            f"Warning: the scheduler has already imported {some(names)}. If building a graph fails there, "
            "start a new session."
        ]
