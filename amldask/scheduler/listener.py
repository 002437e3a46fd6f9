"""The scheduler's one port: TLS for whoever has the key, and plain TCP for its own user on this machine.

Nothing that anyone else sends is ever deserialised.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress
from typing import Any

from distributed.comm.addressing import unparse_host_port
from distributed.comm.tcp import TCP
from distributed.core import error_message

from amldask.control.ports import plain_address
from amldask.node.messages import NO_KEY
from amldask.scheduler import callers
from amldask.scheduler.dask_internals import RawListener

log = logging.getLogger("amldask")
#: Seconds for a caller to begin, and for one that is refused to read why.
GREETING_TIME = 60.0
REFUSAL_TIME = 5.0
#: How many pieces of what a refused caller sends are read and dropped.
REFUSAL_READS = 16
#: The first byte of a TLS handshake. Dask's own begins with its length, which is never that.
TLS_HANDSHAKE = b"\x16"
REFUSAL = (
    f"{NO_KEY} Without it, only the scheduler's own user gets in, on the scheduler's machine. Submit or "
    "render jobs there while the session is live, or start a session that is open to all with --no-tls."
)
REFUSED_WORKER = (
    f"{NO_KEY} A worker with none would be open to anyone. Add workers with `amldask pool-up` or `dask-up`, "
    "or start the session with --no-tls."
)
NEEDS_CONNECT = (
    "needs a direct line to the workers, which take only callers that have the session's key. Use "
    "amldask.connect() in place of Client(ADDRESS)."
)


class Listener(RawListener):
    async def accept(self, stream: Any, address: Any) -> None:
        try:
            first = await asyncio.wait_for(_first_byte(stream.socket), GREETING_TIME)
        except (OSError, asyncio.TimeoutError):
            first = b""
        with suppress(OSError):
            if first == TLS_HANDSHAKE:
                await self._serve_tls(stream, address)
            elif first:
                await self._serve_plain(stream, address)
            else:
                stream.close()

    async def _serve_tls(self, stream: Any, address: Any) -> None:
        """Tornado hands over the secure stream only after the handshake, so a duplicate ends a slow one."""
        with stream.socket.dup() as duplicate:
            handshake = stream.start_tls(True, self.context)
            await asyncio.wait([handshake], timeout=GREETING_TIME)
            if not handshake.done():
                duplicate.shutdown(socket.SHUT_RDWR)
        await self.serve_secure(await handshake, address)

    async def _serve_plain(self, stream: Any, address: Any) -> None:
        is_own = await callers.user_of(stream.socket) == os.geteuid()
        peer = f"tcp://{unparse_host_port(*address[:2])}"
        comm = TCP(stream, plain_address(self.listen_address), peer, self.deserialize)
        comm.allow_offload = self.allow_offload
        try:
            if is_own:
                await asyncio.wait_for(self.on_connection(comm), GREETING_TIME)
                await self.comm_handler(comm)
                return
            await asyncio.wait_for(_refuse(comm), REFUSAL_TIME)
        except Exception as error:
            log.debug("Closed the connection from %s: %r", peer, error)
        comm.abort()


def lacks_key(comm: Any, scheduler: Any) -> bool:
    """Whether this caller came in by plain TCP, and so cannot reach the workers."""
    return bool(scheduler.security.require_encryption and comm.peer_address.startswith("tcp://"))


def refuse_direct_scatter(scheduler: Any) -> None:
    """Dask asks for the running workers only in order to send them data itself."""
    usual = scheduler.handlers["ncores_running"]

    async def ncores_running(comm: Any, **options: Any) -> Any:
        if lacks_key(comm, scheduler):
            raise RuntimeError(f"Scattering with direct=True {NEEDS_CONNECT}")
        return await usual(**options)

    scheduler.handlers["ncores_running"] = ncores_running


async def _first_byte(connection: socket.socket) -> bytes:
    """It stays there to be read. Empty if the caller has hung up."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


async def _refuse(comm: Any) -> None:
    """Answers Dask's handshake and the first request unread, in a form that clients and workers show."""
    await comm.write(comm.handshake_info())
    error = error_message(RuntimeError(REFUSAL))
    await comm.write({**error, "status": "uncaught-error", "message": REFUSAL, "time": time.time()})
    for _ in range(REFUSAL_READS):  # Closing on unread bytes would reset the connection, and lose the answer.
        await comm.stream.read_bytes(2**16, partial=True)
