"""Keeps the machine's other logins from the dashboard, which shows tasks, logs and errors."""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress
from typing import Any

from amldask.scheduler import callers
from amldask.scheduler.listener import REFUSAL_TIME

#: Linux gives lower user ids to root and to services, such as the ComputeInstance's proxy.
FIRST_LOGIN = 1000
REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n"
    b"This dashboard is another user's. Open it, or its tunnel, under the login that started the session.\n"
)


async def admits(stream: Any) -> bool:
    """If not, it has told the caller why and closed the stream."""
    user = await callers.user_of(stream.socket)
    if user is not None and (user == os.geteuid() or user < FIRST_LOGIN):
        return True
    with suppress(OSError, asyncio.TimeoutError):
        # Closing on unread bytes would reset the connection, and lose the answer.
        await asyncio.wait_for(stream.read_bytes(2**16, partial=True), REFUSAL_TIME)
        await asyncio.wait_for(stream.write(REFUSAL), REFUSAL_TIME)
    stream.close()
    return False
