"""The Invoke namespace."""

from __future__ import annotations

from invoke import Collection

from amldask.cli import ending, infrastructure, starter, starting, watching

namespace = Collection(
    *infrastructure.TASKS,
    starter.init,
    starting.scheduler_up,
    starting.pool_up,
    starting.render,
    starting.run,
    watching.status,
    watching.logs,
    ending.down,
)
