"""The tasks that look back on a session, live or ended."""

from __future__ import annotations

import shlex
import sys
import time
import traceback
from contextlib import nullcontext, redirect_stdout
from typing import TYPE_CHECKING

from amldask.cli.command import JSON, Failure, Flag, command, fail
from amldask.cli.output import print_json, say, show, write_output
from amldask.errors import AmlDaskError, printable
from amldask.settings import Settings

if TYPE_CHECKING:
    from amldask.session.lookup import Lookup
    from amldask.store.record import Record


def _record(lookup: Lookup, elsewhere: str) -> Record:
    """That of the named session, of the only live one, or of the latest."""
    from amldask.session.lookup import only

    name = lookup.settings.session or getattr(only(lookup.running()), "name", None)
    known = sorted(lookup.records(), key=lambda stored: stored.ended or stored.created)
    if found := next((stored for stored in reversed(known) if name in (None, stored.session)), None):
        return found
    others = f" It has: {', '.join(stored.session for stored in known[-10:])}." if known else ""
    raise AmlDaskError(
        f"This machine has no record of {f'a session {name}' if name else 'any session'}.{others} {elsewhere}"
    )


@command(
    settings=("session", "owner"),
    flags={"output": Flag("The file to write (default: SESSION.html)."), "json": JSON},
)
def report(settings: Settings, output: str | None, json: bool) -> None:
    """Write a live or ended session of this machine as one page: its load, its tasks' times, and advice."""
    from amldask.session.lookup import Lookup

    if output == "-" and json:
        raise AmlDaskError("With --json the page cannot go to stdout too. Give --output a file.")
    lookup = Lookup(settings, creating=False)
    stored = _record(
        lookup, "Run `report` where the scheduler ran; `amldask usage --by session` works from anywhere."
    )
    from amldask.accounts.measured import Measured
    from amldask.accounts.report import page

    output = output or f"{stored.session}.html"
    write_output(output, page(Measured.of(lookup, stored, say), time.time()))
    if json:
        print_json(stored.workspace, {"session": stored.session, "output": output})
    elif output != "-":
        show(output)


@command(settings=("session", "owner"), flags={"json": JSON})
def errors(settings: Settings, json: bool) -> None:
    """List the failed tasks of a live or ended session, grouped by cause."""
    from amldask.accounts import causes
    from amldask.session.lookup import Lookup
    from amldask.store import record
    from amldask.store.failures import list_path

    lookup = Lookup(settings, creating=False)
    is_downloaded = (
        settings.session and not record.read(settings.session) and list_path(settings.session).exists()
    )
    fix = "Run `errors` where the scheduler ran, or for a submitted job first run `amldask download`."
    stored = None if is_downloaded else _record(lookup, fix)
    session = stored.session if stored else str(settings.session)
    entries = causes.of_session(session, stored)
    is_job = stored and stored.workspace and any(job.script for job in record.all_jobs(stored).values())
    if is_job and not list_path(session).exists():
        raise AmlDaskError(
            f"Session {session} is a submitted job. First run `amldask download --session {session}`."
        )
    if json:
        listed = [
            {name: printable(entry[name]) for name in ("key", "error", "traceback", "worker")}  # type: ignore[literal-required]
            | {"time": entry["time"]}
            for entry in entries
        ]
        return print_json(
            stored.workspace if stored else lookup.workspace, {"session": session, "errors": listed}
        )
    for line in causes.lines(entries):
        show(line)
    if not entries:
        show(f"No task of session {session} has failed.")
    elif stored_task := next((entry for entry in entries if entry.get("inputs")), None):
        say(f"To debug one here, run: amldask replay {_quoted(stored_task['key'])} --session {session} --pdb")
    return None


def _quoted(key: str) -> str:
    return shlex.quote(key.replace("'", "")) if key.startswith("(") else shlex.quote(key)


@command(
    settings=("session", "owner"),
    flags={
        "key": Flag("The task's key, as `errors` shows it, or its beginning."),
        "pdb": Flag("Stop in Python's debugger at the error.", switch=True),
        "json": Flag("Print the result as one JSON object, and the task's output to stderr.", switch=True),
    },
    positional="key",
)
def replay(settings: Settings, key: str, pdb: bool, json: bool) -> None:
    """Run a failed task again in this process, on its stored inputs. It exits 1 if the task fails."""
    from pdb import post_mortem

    from amldask.accounts import causes
    from amldask.accounts.replay import load
    from amldask.session.lookup import Lookup

    stored = _record(Lookup(settings, creating=False), "Run `replay` where the scheduler ran.")
    entries = causes.find(causes.of_session(stored.session, stored), key)
    if not entries:
        raise AmlDaskError(
            f"No task {key!r} has failed in session {stored.session}. `amldask errors --session "
            f"{stored.session}` lists those that have."
        )
    key = entries[0]["key"]
    with redirect_stdout(sys.stderr) if json else nullcontext():
        task = load(stored.session, entries)
        failure = None
        try:
            task()
        except Exception as error:
            failure = error
            frames = error.__traceback__ and error.__traceback__.tb_next  # Without this function's.
            say("".join(traceback.format_exception(type(error), error, frames)).rstrip())
            if pdb:
                post_mortem(error.__traceback__)
    if failure:
        fail(Failure(repr(failure), {"key": key}, stored.workspace), json, quietly=True)
    if json:
        print_json(stored.workspace, {"key": key, "error": None})
    else:
        show(f"Task {key} ran here without an error.")
