"""The `amldask` command: the same tasks that `invoke` finds in a checkout."""

from __future__ import annotations

import os
import re

from invoke import Collection, ParseError, Program

from amldask.cli.command import Failure, fail
from amldask.cli.output import log_to_terminal
from amldask.cli.task_help import help_text, program_help
from amldask.cli.tasks import namespace
from amldask.errors import suggestion
from amldask.settings.layers import flag


class Amldask(Program):
    def parse_core_args(self) -> None:
        """Invoke's --debug would log its own parser and every library, signed URLs included."""
        super().parse_core_args()
        self._take_debug()

    def _take_debug(self) -> None:
        if self.args.debug.value:
            self.args.debug.value = False
            log_to_terminal()

    def parse_tasks(self) -> None:
        """Invoke's own messages name no remedy. It copies the flags of each task that it knows, slowly."""
        named = [task for name, task in namespace.tasks.items() if name in " ".join(self.argv[1:])]
        self.collection = Collection(*named)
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
            extra = " A script's own arguments follow --." if task in ("run", "submit", "render") else ""
            extra += " The script follows --standalone." if task == "render" else ""
            hint = (
                f"`amldask --help {task}` lists its flags." if task else "`amldask --list` shows the tasks."
            )
            fail(Failure(f"{problem}{extra} {hint}"), "--json" in self.core.unparsed)
        self.collection = namespace
        self._take_debug()

    def print_help(self) -> None:
        """Invoke's own starts with its flags for shell commands, which no task runs."""
        print(program_help(namespace.tasks))

    def print_task_help(self, name: str) -> None:
        print(help_text(namespace[name]))

    def print_version(self) -> None:
        from importlib.metadata import version

        print(f"amldask {version('amldask')}")


def main() -> None:
    try:
        Amldask(namespace=namespace, name="amldask", binary="amldask", binary_names=["amldask"]).run()
    except BrokenPipeError:  # Of the help or the list, a reader such as `head` has seen enough.
        os._exit(1)
