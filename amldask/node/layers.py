"""Fetches from the scheduler what `sync` has changed in the environment since it was packed."""

from __future__ import annotations

import asyncio
import os
from typing import Any

from .archive import apply_layer, check
from .messages import Layer, Spec
from .prepare import Stop, log

#: Seconds for which the scheduler may hold a question, and before a layer that failed is tried again.
WAIT, PAUSE = 60.0, 5.0


class Layers:
    def __init__(self, spec: Spec, job: str, rank: int, security: Any, scratch: str) -> None:
        from distributed.core import rpc

        self.scheduler = rpc(spec["scheduler"], connection_args=security.get_connection_args("worker"))
        self.chain = {"pool": spec["pool"], "archive": spec["archive"] and spec["archive"]["sha256"]}
        self.node, self.file = {"job": job, "rank": rank}, os.path.join(scratch, "layer")
        self.applied = 0

    async def start(self) -> None:
        """Returns once the node is up to date, and keeps it so."""
        try:
            await self.catch_up(0, "")
        except (OSError, asyncio.TimeoutError) as error:
            raise Stop(
                f"Cannot apply what `amldask sync` sent: {error!r}. Start the pool again.", 1
            ) from None
        self.following = asyncio.ensure_future(self.follow())

    async def follow(self) -> None:
        problem = ""
        while True:
            try:
                await self.catch_up(WAIT, problem)
                problem = ""
            except (OSError, asyncio.TimeoutError, Stop) as error:
                if problem != repr(error):
                    log(f"not in sync: {error!r}")
                else:
                    await asyncio.sleep(PAUSE)
                problem = repr(error)

    async def catch_up(self, wait: float, problem: str) -> None:
        import dask

        asking = self.scheduler.amldask_layers(
            **self.chain, **self.node, applied=self.applied, wait=wait, problem=problem
        )
        layers: list[Layer] = await asyncio.wait_for(asking, wait + WAIT)
        loop = asyncio.get_running_loop()
        for layer in layers:
            with open(self.file, "wb") as file:
                while file.tell() < layer["size"]:
                    asking = self.scheduler.amldask_layer(**self.chain, index=self.applied, start=file.tell())
                    if not file.write(await asyncio.wait_for(asking, WAIT)):
                        raise OSError("the scheduler no longer has the layer")
            # The fork server has imported the packages as they were.
            dask.config.set({"distributed.worker.multiprocessing-method": "spawn"})
            await loop.run_in_executor(None, apply_layer, self.file, layer)
            os.remove(self.file)
            if layer is layers[-1]:
                joining = not wait  # Later, tasks may have written in the copy.
                await loop.run_in_executor(None, check, joining)
            self.applied += 1
