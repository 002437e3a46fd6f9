"""The Invoke namespace."""

from __future__ import annotations

from contextlib import suppress

from invoke import Collection

from amldask.cli import sessions, starter

namespace = Collection(*sessions.TASKS, starter.init)
with suppress(ImportError):
    from amldask.cli import infrastructure

    for task in infrastructure.TASKS:
        namespace.add_task(task)
