"""The Invoke namespace."""

from __future__ import annotations

from contextlib import suppress

from invoke import Collection

namespace = Collection()
with suppress(ImportError):
    from amldask.cli import infrastructure

    for task in infrastructure.TASKS:
        namespace.add_task(task)
