"""How many bytes each of this machine's TCP connections has carried, as the kernel counts them."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from typing import Iterator, NamedTuple  # noqa: UP035

#: From Linux's netlink.h, sock_diag.h and inet_diag.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, REQUEST_ALL, INET_DIAG_INFO = 4, 20, 0x301, 2
ESTABLISHED = 1 << 1
#: The sizes of a netlink header and of an inet_diag_msg, and where tcp_info has its two counts.
HEADER, MESSAGE, COUNTS = 16, 72, 120


class Connection(NamedTuple):
    local_port: int
    remote_port: int
    #: Sent and received.
    carried: int


def by_inode() -> dict[int, Connection]:
    """Empty where the kernel does not tell."""
    found: dict[int, Connection] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):
            found.update(map(_parse, _messages(family)))
    return found


def _messages(family: int) -> Iterator[bytes]:
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), ESTABLISHED)
    header = struct.pack("IHH8x", HEADER + len(request), SOCK_DIAG_BY_FAMILY, REQUEST_ALL)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(header + request)
        while True:
            reply = kernel.recv(2**16)
            while reply:
                length, kind = struct.unpack_from("IH", reply)
                if kind != SOCK_DIAG_BY_FAMILY:
                    return
                yield reply[HEADER:length]
                reply = reply[_aligned(length) :]


def _parse(message: bytes) -> tuple[int, Connection]:
    local_port, remote_port = struct.unpack_from("!HH", message, 4)
    (inode,) = struct.unpack_from("I", message, MESSAGE - 4)
    offset, carried = MESSAGE, 0
    while offset < len(message):
        length, kind = struct.unpack_from("HH", message, offset)
        if kind == INET_DIAG_INFO:
            carried = sum(struct.unpack_from("QQ", message, offset + 4 + COUNTS))
        offset += _aligned(length)
    return inode, Connection(local_port, remote_port, carried)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
