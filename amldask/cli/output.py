"""Results go to stdout, everything else to stderr."""

from __future__ import annotations

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError, printable
from amldask.session import LOCAL_NOTICE
from amldask.settings import Workspace


def say(message: str) -> None:
    """A closed terminal or a full disk must not stop the work that is being reported."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def show(*words: object) -> None:
    """A line of the result. Names, labels and errors in it may be anyone's text."""
    print(printable(" ".join(map(str, words))), flush=True)


def log_to_terminal() -> None:
    """For --debug."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(self.format(record))

    handler = Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    logging.getLogger("amldask").addHandler(handler)
    logging.getLogger("amldask").setLevel(logging.DEBUG)


def name_backend(workspace: Workspace | None) -> None:
    if workspace is None:
        say(LOCAL_NOTICE)


def progress_line(prefix: str, began: float | None = None) -> Callable[[str], None]:
    """Shows each step of a wait with the time since `began`. Steps that come in a rush are passed over."""
    start = began or time.monotonic()
    last = 0.0, ""

    def tell(text: str) -> None:
        nonlocal last
        now, counts = time.monotonic(), re.match(r"([\d,]+) of ([\d,]+) ", text)
        if not counts or counts[1] == counts[2] or now - last[0] >= 1 or not last[1][:1].isdigit():
            last = now, text
            say(f"{prefix}{text} ({now - start:.0f}s)")

    return tell


def write_output(path: str | None, text: str) -> None:
    """To the file, or to stdout if there is none or it is `-`."""
    if path in (None, "-"):
        print(text, end="", flush=True)
        return
    try:
        Path(str(path)).write_text(text, encoding="utf-8")
    except OSError as error:
        raise AmlDaskError(f"Cannot write {path}: {error.strerror}. Change --output.") from None


def print_json(workspace: Workspace | None, result: Mapping[str, Any]) -> None:
    place = {"backend": "azure" if workspace else "local", "workspace": workspace and workspace.name}
    print(json.dumps({**place, **result}, indent=2), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], to_stderr: bool = False) -> None:
    """Users' text stays text: nothing in a cell is read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    file = sys.stderr if to_stderr else sys.stdout
    console = Console(file=file, width=None if file.isatty() else 400)
    with console.capture() as drawn:
        console.print(table)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n", file=file, flush=True)


def agrees(question: str) -> bool | None:
    """None if there is no terminal to ask on."""
    if not (sys.stdin and sys.stdin.isatty()):
        return None
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def confirm(question: str, yes: bool) -> None:
    """Returns if the user agrees. Without a terminal only --yes does."""
    if not yes and not (answer := agrees(question)):
        no_terminal = ": there is no terminal to ask on. Pass --yes to go ahead" * (answer is None)
        raise AmlDaskError(f"Nothing was changed{no_terminal}.")
