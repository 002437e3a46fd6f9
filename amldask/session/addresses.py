"""Where a new scheduler listens."""

from __future__ import annotations

import errno
import ipaddress
import socket
from collections.abc import Collection, Iterable

import psutil

from amldask.backends.azure.access import on_compute_instance
from amldask.backends.base import Backend
from amldask.errors import AmlDaskError
from amldask.settings import Settings

LOOPBACK = "127.0.0.1"
#: The ports that the network rules open toward a ComputeInstance.
SCHEDULER_PORTS = (8786, *range(8790, 8800))
#: The ComputeInstance's proxy forwards these even on a private-link workspace.
DASHBOARD_PORTS = (8787, *range(8800, 8888))
#: Interfaces that lead only to containers on this machine.
VIRTUAL = ("docker", "br-", "veth", "virbr", "cni")


def choose_host(settings: Settings, backend: Backend) -> str:
    if settings.host or backend.workspace is None:
        return settings.host or LOOPBACK
    if not on_compute_instance():
        raise AmlDaskError(
            "This is not a ComputeInstance, so the address at which nodes reach it is not known. "
            "Run this on one, or give --host with a private IP that the cluster's subnet can reach."
        )
    instance = backend.this_instance()
    return (instance and instance.address) or only_private_address()


def only_private_address() -> str:
    found = sorted(
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not name.startswith(VIRTUAL) and _is_private(entry.address)
    )
    if len(found) != 1:
        has = f"several private addresses ({', '.join(found)})" if found else "no private address"
        raise AmlDaskError(f"This machine has {has}. Give the one that nodes can reach with --host.")
    return found[0]


def choose_ports(settings: Settings, host: str, local: bool, taken: Collection[int]) -> tuple[int, int]:
    """The scheduler's port and the dashboard's. No network rule limits a local session."""
    spare = range(8900, 8990) if local else ()
    port = _first_free(host, settings.port, (*SCHEDULER_PORTS, *spare), taken, "--port")
    return port, _first_free(
        LOOPBACK, settings.dashboard_port, DASHBOARD_PORTS, {port, *taken}, "--dashboard-port"
    )


def _first_free(host: str, given: int | None, usual: Iterable[int], taken: Collection[int], flag: str) -> int:
    for port in [given] if given else usual:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((host, port))
            except OSError as error:
                if error.errno == errno.EADDRNOTAVAIL:
                    raise AmlDaskError(f"{host} is not an address of this machine. Correct --host.") from None
                if error.errno != errno.EADDRINUSE:
                    raise AmlDaskError(
                        f"Cannot listen on port {port}: {error.strerror}. Change {flag}."
                    ) from None
            else:
                if port not in taken:
                    return port
    which = f"Port {given} is" if given else f"All the usual ports for {flag} are"
    raise AmlDaskError(
        f"{which} in use on {host}. Choose another with {flag}, or end a session with `amldask down`."
    )


def _is_private(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_global or parsed.is_loopback or parsed.is_link_local)
