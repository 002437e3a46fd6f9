"""Addresses, and whether a connection to one gets through."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    return host, int(port)


def plain_address(address: str) -> str:
    """A scheduler's address as users are given it. Its own user needs no key there, on its machine."""
    return "tcp://" + address.rpartition("://")[2]


def is_this_machine(address: str) -> bool:
    with suppress(OSError), socket.socket() as bound:
        bound.bind((host_and_port(address)[0], 0))
        return True
    return False


async def probe(address: str, timeout: float) -> str | None:
    """Opens and closes a connection. Returns what went wrong: "refused" or "no answer"."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*host_and_port(address)), timeout)
    except ConnectionRefusedError:
        return "refused"
    except (OSError, asyncio.TimeoutError):
        return "no answer"
    writer.close()
    return None


def blocked_flow(source: str, target: str, address: str, symptom: str) -> str:
    host, port = host_and_port(address)
    return (
        f"The flow from {source} to {target} is blocked: {host}, port {port} ({symptom}). "
        "`amldask doctor` names the rule in the way, and `amldask deploy-network` opens the ports."
    )
