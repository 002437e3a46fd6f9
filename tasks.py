"""Lets `invoke TASK` in a checkout do what `amldask TASK` does."""

from amldask.cli.tasks import namespace

__all__ = ["namespace"]
