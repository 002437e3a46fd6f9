"""The Invoke namespace."""

from __future__ import annotations

from invoke import Collection

from amldask.cli import infrastructure, sessions, starter

namespace = Collection(*infrastructure.TASKS, *sessions.TASKS, starter.init)
