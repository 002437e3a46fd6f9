"""Asks the kernel which of this machine's users holds the other end of a connection."""

from __future__ import annotations

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from amldask.control.ports import is_this_machine

#: As the kernel numbers a connection's states.
ESTABLISHED = 1
#: What precedes an IPv4 address on an IPv6 socket.
MAPPED = bytes(10) + b"\xff\xff"
#: The kernel's table may skip a row while other connections come and go.
READINGS = 3
#: A thread of their own, so that a flood of callers holds up no other work.
_LOOKUPS = ThreadPoolExecutor(1, "amldask-owner")


async def user_of(connection: socket.socket) -> int | None:
    """The user id. None for another machine, and where it cannot be told."""
    return await asyncio.get_running_loop().run_in_executor(_LOOKUPS, _look_up, connection)


def _look_up(connection: socket.socket) -> int | None:
    """A closed end shows as root's, and its port may pass to another process, so both must be established."""
    with suppress(OSError):
        here, there = connection.getsockname(), connection.getpeername()
        if not is_this_machine(f"{there[0]}:0"):
            return None
        for _ in range(READINGS):
            if (owner := _owner(there, here)) is not None:
                state = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
                return owner if state == ESTABLISHED else None
    return None


def _owner(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """The user id of this machine's established socket with these two ends."""
    for table, prefix in ((Path("/proc/net/tcp"), b""), (Path("/proc/net/tcp6"), MAPPED)):
        wanted = f" {_as_listed(local, prefix)} {_as_listed(remote, prefix)} {ESTABLISHED:02X} "
        with suppress(FileNotFoundError), open(table) as rows:
            for row in rows:
                if wanted in row:
                    return int(row.split()[7])
    return None


def _as_listed(end: tuple[str, int], prefix: bytes) -> str:
    words = memoryview(prefix + socket.inet_aton(end[0])).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{end[1]:04X}"
