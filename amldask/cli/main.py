"""The `amldask` command: the same tasks that `invoke` finds in a checkout."""

from __future__ import annotations

import re

from invoke import Exit, ParseError, Program

from amldask.cli.tasks import namespace
from amldask.errors import suggestion
from amldask.settings.layers import flag


class Amldask(Program):
    def parse_tasks(self) -> None:
        """Invoke's own messages name no remedy."""
        try:
            super().parse_tasks()
        except ParseError as error:
            task = next((word for word in reversed(self.core.unparsed) if word in namespace.task_names), None)
            flags = [f"--{each.names[0]}" for each in namespace[task].get_arguments()] if task else []
            problem = re.sub(
                r"Flag <Argument: (\S+?)[ >].*", lambda found: f"{flag(found[1])} needs a value.", str(error)
            )
            if unknown := re.fullmatch(r"No idea what '(.*)' is!", problem):
                near = suggestion(unknown[1], flags if unknown[1].startswith("-") else namespace.task_names)
                problem = f"{unknown[1]!r} is no task or flag here.{near}"
            extra = " A script's own arguments follow --." if task == "run" else ""
            hint = (
                f"`amldask --help {task}` lists its flags." if task else "`amldask --list` shows the tasks."
            )
            raise Exit(f"Error: {problem}{extra} {hint}", 1) from None

    def print_version(self) -> None:
        from importlib.metadata import version

        print(f"amldask {version('amldask')}")


def main() -> None:
    Amldask(namespace=namespace, name="amldask", binary="amldask", binary_names=["amldask"]).run()
