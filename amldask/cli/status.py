"""The tasks that only look."""

from __future__ import annotations

import time
from collections import defaultdict

from amldask.cli.command import ALL, JSON, Flag, command
from amldask.cli.output import name_backend, print_json, say
from amldask.errors import AmlDaskError
from amldask.settings import Settings


@command(
    settings=("session", "owner"),
    flags={
        "pool": Flag("Only this pool."),
        "all": ALL,
        "all_users": Flag("Everyone's sessions in the workspace, with their owners.", switch=True),
        "json": JSON,
    },
)
def status(settings: Settings, pool: str | None, all: bool, all_users: bool, json: bool) -> None:
    """Show what runs, what it costs, and why things ended."""
    from amldask.cli import status_view
    from amldask.session import status, stop
    from amldask.session.lookup import Lookup, only
    from amldask.store import record

    lookup = Lookup(settings, creating=False)
    if all_users:
        sessions = lookup.everyones(status.TIMEOUT)
    elif settings.session and not all:
        sessions = [session := lookup.named(settings.session)]
        session.observe(status.TIMEOUT)
        if not session.record and not session.jobs:
            if session.error:
                raise AmlDaskError(f"The state of session {session.name} is unknown. {session.error}")
            lookup.explain_unknown(sessions.pop(), say, by_tag=False)
    else:
        sessions, over = lookup.mine(status.TIMEOUT)
        stop.close_finished(over)
        only([] if all else sessions, " or take all with --all")
    stop.close_finished([] if all_users else sessions)
    if lookup.error and not sessions:
        raise AmlDaskError(f"The state of your sessions is unknown. {lookup.error}")
    if lookup.error:
        say(f"Warning: whether you have other sessions is unknown. {lookup.error}")
    described = [status.describe(session) for session in sessions]
    for entry in described if pool else ():
        live = [each["pool"] for each in entry["pools"]]
        if live and str(pool).lower() not in map(str.lower, live):
            entry["notes"].append(f"It has no live pool {pool}, but these are live: {', '.join(live)}.")
        for key in ("pools", "history"):
            entry[key] = [each for each in entry[key] if each["pool"].lower() == str(pool).lower()]
    names = {job.session for session in sessions for job in session.live} | {each.name for each in sessions}
    past = [] if settings.session else [stored for stored in lookup.records() if stored.session not in names]
    recent = [
        {"session": each.session, **status.past(each, record.all_jobs(each).values())} for each in past[-3:]
    ]
    for stays in filter(None, (stop.what_stays(stored.session) for stored in past)):
        say(stays)
    workspace = sessions[0].backend.workspace if len(sessions) == 1 else lookup.workspace
    name_backend(workspace)
    if json:
        print_json(workspace, {"sessions": described, "recent": recent})
    else:
        status_view.print_status(described, recent, owners=all_users)


@command(
    settings=("session", "owner"),
    flags={
        "pool": Flag("The nodes of this pool."),
        "node": Flag(
            "A node's log instead of the scheduler's: RANK, JOB, JOB:RANK, a worker's name, or all."
        ),
        "follow": Flag("Keep printing until what is being followed has ended.", switch=True),
        "json": JSON,
    },
)
def logs(settings: Settings, pool: str | None, node: str | None, follow: bool, json: bool) -> None:
    """Print the log of the scheduler and of a detached or submitted script, or of nodes, live or ended."""
    from amldask.control import process
    from amldask.session import logs, stop
    from amldask.session.lookup import Lookup, only
    from amldask.session.session import SHORT

    if follow and json:
        raise AmlDaskError("--follow prints text as it comes, so it cannot be used with --json.")
    lookup = Lookup(settings, creating=False)
    session = lookup.named(settings.session) if settings.session else only(lookup.running())
    session = (
        session
        or only(lookup.mine(SHORT)[0])
        or next(map(lookup.of_record, reversed(lookup.records())), None)
    )
    if session is None:
        raise lookup.error or AmlDaskError(
            "You have no session, live or recent. Name an older one with --session."
        )
    name_backend(session.backend.workspace)
    readers: dict[str, logs.Reader] = defaultdict(logs.Reader)
    heading, over = None, set[str]()
    if not (pool or node or (session.record and session.record.scheduler)):
        session.observe(SHORT)  # A standalone job's scheduler and script write to its first node's log.
        node = "0" if any(job.script for job in session.jobs.values()) else None
    while True:
        session.reload()
        if pool or node:
            session.observe(SHORT)
            stop.close_finished([session])
            names, rank = logs.choose_nodes(session, pool, node)
            sources = logs.node_logs(session, [name for name in names if name not in over], rank)
            over = {name for name in names if not session.jobs[name].live}
            going = follow and len(over) < len(names)
        else:
            going = follow and bool(session.process or (session.record and process.of_run(session.record)))
            sources = logs.own_logs(session)
        if not sources and not readers and not going:
            own = f"This machine has no record of a session {session.name}, and so no scheduler log"
            missing = "No such node has a log yet" if pool or node else own
            raise AmlDaskError(f"{missing}. `amldask status` shows the jobs, and --node all their logs.")
        if json:
            return print_json(
                session.backend.workspace, {"session": session.name, "logs": logs.whole(sources)}
            )
        for name, source in sources.items():
            for text in filter(None, readers[name].read(source, not going or name.partition(":")[0] in over)):
                title = f"==> {name} <==\n" if len({*sources, *readers}) > 1 and heading != name else ""
                print(title + text, end="", flush=True)
                heading = name
        if not going:
            return None
        time.sleep(max(2 * session.backend.poll_interval, 0.5) if pool or node else 0.5)
