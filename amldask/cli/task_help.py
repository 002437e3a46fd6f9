"""The help: the tasks, and each task's flags, in groups with the common ones first."""

from __future__ import annotations

import inspect
import shutil
import textwrap
from typing import Any

from amldask.settings import Settings
from amldask.settings.layers import flag
from amldask.settings.model import LIMIT_KEYS, SIZE_KEYS

#: Settings that are shown first, with the task's own flags.
COMMON = ("pool", "nodes", "session")
GROUPS = {
    "Size": (*SIZE_KEYS, "vm_size", "spot", "replace", "fallback", "fallback_after"),
    "Packages and code": ("environment", "pip", "install_at_boot", "code", "env", "repeat_run"),
    "Limits and kept results": ("lifetime", *LIMIT_KEYS, "death_timeout"),
    "Each node": ("nworkers", "nthreads", "memory_limit", "resources", "local_directory", "working_folder"),
    "Network": ("tls", "scheduler", "host", "port", "dashboard_port", "worker_ports"),
    "Workspace": ("backend", "subscription", "resource_group", "workspace", "owner", "templates_dir"),
}
#: A task that is in none of these stands under "Other".
TASK_GROUPS = {
    "Common": ("init", "run", "pool-up", "status", "down", "sync"),
    "When something fails or is slow": ("doctor", "logs", "errors", "replay", "report"),
    "One job, from any machine": ("submit", "download"),
    "For the whole workspace": ("deploy-network", "deploy-workspace", "usage", "reap"),
}
PROGRAM_FLAGS = {
    "--help TASK": "Show a task's flags.",
    "--debug": "Log each request and decision.",
    "--version": "Show the version.",
}
WIDEST = 110


def program_help(tasks: dict[str, Any]) -> str:
    others = [name for name in tasks if not any(name in names for names in TASK_GROUPS.values())]
    lines = ["Usage: amldask TASK [FLAGS]"]
    for title, names in {**TASK_GROUPS, "Other": others}.items():
        lines += ["", f"{title}:"]
        for name in names:
            lines += _entry(name, inspect.getdoc(tasks[name].body) or "")
    lines += ["", "Flags:"]
    for name, text in PROGRAM_FLAGS.items():
        lines += _entry(name, text)
    return "\n".join(lines)


def grouped(task: Any) -> dict[str, list[Any]]:
    """Its arguments by title."""
    groups: dict[str, list[Any]] = {"Common": [], **{title: [] for title in GROUPS}}
    for argument in task.get_arguments():
        key = _key(argument).removeprefix("no_")
        titles = (title for title, keys in GROUPS.items() if key in keys and key not in COMMON)
        groups[next(titles, "Common")].append(argument)
    groups["Common"].sort(key=lambda argument: (not argument.positional, _key(argument) not in COMMON))
    return {title: arguments for title, arguments in groups.items() if arguments}


def _key(argument: Any) -> str:
    return str(argument.attr_name or argument.name)


def help_text(task: Any) -> str:
    positional = "".join(f" {name.upper()}" for name in task.positional)
    lines = [f"Usage: amldask {task.name.replace('_', '-')}{positional} [FLAGS]", ""]
    lines += textwrap.wrap(inspect.getdoc(task.body) or "", _width())
    for title, arguments in grouped(task).items():
        lines += ["", f"{title}:"]
        for argument in arguments:
            name = flag(_key(argument)) + ("" if argument.kind is bool else " VALUE")
            lines += _entry(_key(argument).upper() if argument.positional else name, argument.help)
    if any(_key(argument) in Settings.model_fields for argument in grouped(task).get("Common", ())):
        lines += ["", "A setting may also stand in amldask.yaml. `amldask init --output -` shows them all."]
    return "\n".join(lines)


def _entry(name: str, text: str) -> list[str]:
    start = f"  {name:<24}"
    return textwrap.wrap(text, _width(), initial_indent=start, subsequent_indent=" " * len(start))


def _width() -> int:
    return min(shutil.get_terminal_size().columns, WIDEST)
