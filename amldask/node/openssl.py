"""Keeps one broken TLS connection from breaking another.

With OpenSSL 3.2 or later, Python can leave a connection's error in a queue that the whole thread shares
(CPython issue 148594). The next read that has to wait, on any connection, then fails with that error. So a
worker that died would cut the scheduler off from one that lives.
"""

from __future__ import annotations

import ssl
from contextlib import suppress
from functools import wraps
from typing import Any

_IDLE_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def isolate_errors() -> None:
    """For every connection that this process makes from now on."""
    ssl.SSLContext.sslsocket_class = _Socket


def _clear_errors() -> None:
    """Python has no call for this, but every handshake begins with it."""
    with suppress(ssl.SSLError):
        _IDLE_SERVER.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True).do_handshake()


def _clearing(method: Any) -> Any:
    @wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except ssl.SSLError:  # Python has cleared these.
            raise
        except OSError:
            _clear_errors()
            raise

    return call


class _Socket(ssl.SSLSocket):
    do_handshake = _clearing(ssl.SSLSocket.do_handshake)
    read = _clearing(ssl.SSLSocket.read)
    send = _clearing(ssl.SSLSocket.send)
