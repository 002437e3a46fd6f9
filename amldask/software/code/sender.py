"""Keeps a session's nodes on the code that one client has loaded."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import uuid
from pathlib import Path
from typing import Any

from amldask import client_internals
from amldask.errors import AmlDaskError
from amldask.model import protocol
from amldask.model.protocol import PROTOCOL, Bundle, CodeReply, CodeRequest
from amldask.node.code import WORKER_CODE, installed
from amldask.software.code import bundling, loaded
from amldask.software.code.keys import Synced
from amldask.software.code.loaded import SCANNER, LoadedCode
from amldask.software.sync import plain_code


class Sender:
    """All but `pending` run on the client's loop."""

    def __init__(self) -> None:
        #: The client's futures that old code has made, each with the state that Dask had for it then.
        self.outdated: dict[Any, Any] = {}
        #: Whether the scheduler is a session's, and of this version.
        self.is_ours = False
        #: The code as it was last seen, and as the nodes have it. None where the session must be asked.
        self._seen = LoadedCode()
        self._current: LoadedCode | None = None
        #: None before the first time.
        self._sent: dict[str, Bundle] | None = None
        #: The version of the session's code that it has last heard of.
        self._heard = 0
        self._lock = asyncio.Lock()

    def pending(self, client: Any) -> LoadedCode | None:
        """The code to send, if the nodes may not have it."""
        now = SCANNER.current()
        if now is self._current or installed(WORKER_CODE):  # A task's own client has the session's code.
            return None
        if now.problem:
            SCANNER.read_again()  # The user may remove the cause and import nothing.
            raise AmlDaskError(now.problem)
        before, self._seen = self._seen.bundles, now
        if any(before[name]["files"] != now.bundles[name]["files"] for name in before.keys() & now.bundles):
            self.outdated = dict(client.futures)
        return now

    def connected(self, client: Any) -> None:
        self._current = self._sent = None
        about = client_internals.scheduler_identity(client).get("amldask") or {}
        self.is_ours = about.get("protocol") == PROTOCOL
        SCANNER.read_again()
        if self.is_ours:
            client_internals.send_on_stream(client, {"op": "amldask-hello", "process": _process()})

    def hear(self, client: Any, version: int, digest: str, names: list[str], synced: bool) -> None:
        """The scheduler's word that another process has changed the session's code.

        The digest is empty where modules were only added.
        """
        self._current = None
        self._heard = version
        if synced:
            SCANNER.read_again()
        if digest:
            Synced.add(digest, names)
            self.outdated = dict(client.futures)
        client_internals.send_on_stream(client, {"op": "amldask-mark", "mark": f"heard {version}"})

    async def send(self, client: Any, now: LoadedCode) -> None:
        async with self._lock:
            if now is self._current:
                return
            heard, sent = self._heard, self._sent or {}
            changed = [bundle for name, bundle in now.bundles.items() if sent.get(name) is not bundle]
            if self.is_ours:
                await self._send_to_session(client, now, changed)
            elif changed:
                await plain_code.send(client.scheduler, changed)
            self._sent = now.bundles
            self._current = now if heard == self._heard else None

    async def _send_to_session(self, client: Any, now: LoadedCode, changed: list[Bundle]) -> None:
        """Modules that other clients left in the session follow this process too: its tasks may use them."""
        present: dict[str, Any] = await client.scheduler.amldask_modules()
        others = present.keys() - now.bundles.keys()
        theirs = loaded.installed_among(others)
        if self._sent is None:
            roots = {name: loaded.own_root(name) for name in others if not present[name]["loaded"]}
            changed = changed + [
                bundling.pack_module(Path(root), name) for name, root in roots.items() if root
            ]
        if not (changed or theirs or (self._sent or {}).keys() - now.bundles.keys()):
            return
        mark = uuid.uuid4().hex
        await asyncio.sleep(0)  # Dask sends graphs and releases from the loop, and those must go first.
        client_internals.send_on_stream(client, {"op": "amldask-mark", "mark": mark})
        request = CodeRequest(
            bundles=changed,
            client=client.id,
            mark=mark,
            loaded=[name for name, bundle in now.bundles.items() if bundle["loaded"]],
            installed=theirs,
            work_time=protocol.WORK_TIME,
        )
        reply: CodeReply = await client.scheduler.amldask_code(request=request)
        if reply.get("refusal"):
            raise AmlDaskError(reply["refusal"])


def _process() -> str:
    """As other clients' errors name it. All the clients of one process have the same code."""
    program = os.path.basename(sys.argv[0]) if sys.argv and not sys.argv[0].startswith("-") else ""
    return f"{program or 'python'} (process {os.getpid()} on {socket.gethostname()})"
