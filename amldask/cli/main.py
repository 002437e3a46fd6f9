"""The `amldask` command: the same tasks that `invoke` finds in a checkout."""

from __future__ import annotations

from invoke import Program

from amldask.cli.tasks import namespace


class Amldask(Program):
    def print_version(self) -> None:
        from importlib.metadata import version

        print(f"amldask {version('amldask')}")


def main() -> None:
    Amldask(namespace=namespace, name="amldask", binary="amldask", binary_names=["amldask"]).run()
