"""`status` as text."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from amldask.cli.output import print_table, show
from amldask.model.words import count, duration
from amldask.session.status import POOL_HEADINGS, pool_row

Entry = Mapping[str, Any]
#: Live and ended jobs that are listed for a session; --json has them all.
SHOWN = 8

FOLDER_ACCESS = {"read and write": "shared", "read": "shared for reading only", "none": "not shared"}


def print_status(sessions: Sequence[Entry], recent: Sequence[Entry], owners: bool) -> None:
    for index, session in enumerate(sessions):
        if index:
            show()
        _session(session, owners)
    if not sessions:
        show("No live session.")
    for session in recent:
        if session["run"] or (session["history"] and not sessions):
            show(f"\nSession {session['session']} has ended.")
            _past(session, most=3)


def _session(session: Entry, owners: bool) -> None:
    state = {"up": "", "unknown": " (state unknown)"}.get(session["scheduler_state"], "")
    where = f"scheduler {session['scheduler']}{state}" if session["scheduler"] else "no scheduler"
    if session["run"] and session["scheduler_state"] == "unknown" and not session["scheduler"]:
        where = "one job, with its own scheduler"
    show(f"Session {session['session']}{' of ' + session['owner'] if owners else ''}: {where}")
    if session["dashboard"]:
        show(f"Dashboard: {session['dashboard']}")
        if not session["scheduler"].partition("://")[2].startswith("127."):
            show(f"Tunnel:    {session['tunnel']}")
    if session["node_hours"]:
        budget = session["limits"]["budget"]
        show(
            f"Spent:     {session['node_hours']:.2f} node-hours"
            + (f", of a budget of {budget}" if budget else "")
        )
    if session["pools"]:
        show()
        print_table(POOL_HEADINGS, map(pool_row, session["pools"]))
        show()
    else:
        show("Its pools are unknown." if session["state"] == "unknown" else "No pool to show.")
    for pool in session["pools"]:
        for job in pool["jobs"][:SHOWN]:
            title = f"{job['name']} ({pool['pool']}, {count(job['nodes'], 'node')}):"
            show(title, job["status"], *filter(None, [job["link"]]))
        if len(pool["jobs"]) > SHOWN:
            show(f"... and {count(len(pool['jobs']) - SHOWN, 'more job')} of pool {pool['pool']}")
        if folder := pool["working_folder"]:
            why = f": {folder['problem']}" if folder["problem"] else ""
            show(f"Your folder on {pool['pool']}: {FOLDER_ACCESS[folder['access']]}{why}")
        if pool["decision"]:
            show(f"Last decision for {pool['pool']}: {pool['decision']}")
    _past(session, SHOWN)
    for note in session["notes"]:
        show(f"Note: {note}")


def _past(session: Entry, most: int) -> None:
    for job in session["history"][-most:]:
        # A log's tail is shown only for the latest job, and only while no pool has taken its place.
        latest = job is session["history"][-1] and not session.get("pools")
        first, more, _ = job["detail"].partition("\n")
        detail = job["detail"] if latest or not more else f"{first} see `amldask logs --node {job['name']}`"
        ago = duration(time.time() - (job["ended"] or 0))
        reason = (
            "" if job["reason"] == "user" else f", {job['reason']}"
        )  # That one covers a finished run too.
        show(f"{job['name']} ({job['pool']}) ended {ago} ago{reason}: {detail}")
    if run := session["run"]:
        states = {"running": "is running", "lost": "was killed before it could say how it ended"}
        show(
            f"{run['script']} {states.get(run['state']) or 'ended with exit code ' + str(run['exit_code'])}."
        )
