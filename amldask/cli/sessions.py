"""The tasks that start, show and end sessions. Each imports what it needs, so that `--list` is quick."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amldask.cli.declare import JSON, Flag, command, timeout_seconds
from amldask.cli.output import confirm, print_json, progress_line, say, write_output
from amldask.errors import AmlDaskError
from amldask.settings import Settings

if TYPE_CHECKING:
    from amldask.session.finding import Finder
    from amldask.session.session import Session

SCHEDULER_KEYS = (
    "session",
    "host",
    "port",
    "dashboard_port",
    "idle_timeout",
    "held_timeout",
    "budget",
    "tls",
    "env",
)
POOL_KEYS = (
    *(
        "pool",
        "nodes",
        "at_least",
        "min_nodes",
        "max_nodes",
        "nworkers",
        "nthreads",
        "memory_limit",
        "resources",
    ),
    *(
        "worker_ports",
        "lifetime",
        "death_timeout",
        "local_directory",
        "environment",
        "pip",
        "install_at_boot",
    ),
    *("code", "templates_dir", "scheduler", *SCHEDULER_KEYS),
)
TIMEOUT = Flag("How long to wait for the workers before cancelling what was submitted (default: 30m).")
ALL = Flag("Every session of yours.", switch=True)


@command(
    settings=(*SCHEDULER_KEYS, "code"),
    flags={
        "foreground": Flag("Run the scheduler in this terminal, until Ctrl-C.", switch=True),
        "json": JSON,
    },
)
def scheduler_up(settings: Settings, foreground: bool, json: bool) -> None:
    """Start a session's scheduler and print its address; on a live session, change its limits."""
    from amldask.pools import code
    from amldask.session import scheduler_up, status
    from amldask.session.finding import Finder

    def announce(session: Session) -> None:
        assert session.link
        _name_backend(session.backend.workspace)
        links = status.links(session)
        say(f"Session {session.name}. Dashboard: {links['dashboard']}")
        say(f"From another machine, first open a tunnel: {links['tunnel']}")
        if json:
            print_json(
                session.backend.workspace,
                {"session": session.name, "scheduler": session.link.address, **links},
            )
        else:
            print(session.link.address, flush=True)

    finder = Finder(settings.model_copy(update={"scheduler": None}))
    bundle = settings.code and code.pack_folder(settings.code)
    if foreground:
        if bundle:
            say("Code is not sent to a scheduler in the foreground until `pool-up`.")
        scheduler_up.become_scheduler(finder, None, say, announce)
    with scheduler_up.opened(finder, say) as (session, _):
        if bundle and session.link:
            code.send(session.link, bundle)
        announce(session)


@command(
    settings=POOL_KEYS,
    flags={
        "timeout": TIMEOUT,
        "no_wait": Flag("Return once the job is submitted.", switch=True),
        "json": JSON,
    },
)
def pool_up(settings: Settings, timeout: str | None, no_wait: bool, json: bool) -> None:
    """Bring a pool to a size and wait for every worker. It starts a scheduler if none is up or given."""
    from amldask.planning.words import count
    from amldask.session import arrival, status
    from amldask.session.finding import Finder
    from amldask.session.pool_up import Order

    seconds = timeout_seconds(timeout, arrival.TIMEOUT)
    if no_wait and settings.at_least is not None:
        raise AmlDaskError("--at-least has to wait to see what starts. Leave out --no-wait.")
    order = Order(Finder(settings), say)
    receipt = order.receipt
    try:
        order.place()
        session = order.session
        show = progress_line(f"Pool {receipt.pool}: ")
        got = (
            arrival.so_far(session, receipt)
            if no_wait
            else arrival.wait(session, receipt, seconds, say, show)
        )
    except KeyboardInterrupt:
        if receipt.session:
            jobs = ", ".join(dict.fromkeys(receipt.jobs + receipt.submitted))
            say(
                f"\nInterrupted. Still running: the scheduler of session {receipt.session}"
                f"{f', and {jobs} of pool {receipt.pool}, which bills' if jobs else ''}.\n"
                f"Watch it with `amldask status`, or end it with `amldask down --session {receipt.session}`."
            )
        raise
    assert session.link
    if json:
        place = {"session": session.name, "scheduler": session.link.address, "pool": receipt.pool}
        print_json(session.backend.workspace, {**place, **got._asdict()})
        return
    if receipt.started_scheduler:
        say(f"Dashboard: {status.links(session)['dashboard']}")
    size = (
        f"{count(got.nodes, 'node')} submitted"
        if no_wait
        else f"{count(got.workers, 'worker')} on {count(got.nodes, 'node')}"
    )
    print(f"Session {session.name} at {session.link.address}: pool {receipt.pool} has {size}.", flush=True)


@command(
    settings=POOL_KEYS,
    flags={
        "output": Flag("Write to this file, not to stdout."),
        "script": Flag("Render the nodes' entrypoint instead of the job.", switch=True),
        "json": JSON,
    },
)
def render(settings: Settings, output: str | None, script: bool, json: bool) -> None:
    """Print the job YAML that pool-up would submit. With --scheduler it needs no network."""
    from amldask.checks.preflight import check_variables
    from amldask.planning.render import render_entrypoint, render_job
    from amldask.session.rendering import job_for
    from amldask.settings import resolve_workspace

    workspace = resolve_workspace(settings) if json else None
    job = job_for(settings)
    text = render_entrypoint(job) if script else render_job(job)
    for warning in check_variables(settings):
        say(f"Warning: {warning}")
    if settings.code:
        say("Warning: a rendered job carries no code. Send it with `amldask scheduler-up --code`.")
    if output or not json:
        write_output(output, text)
    if json:
        print_json(workspace, {"session": job.session, "pool": job.pool, "text": text})


@command(
    settings=POOL_KEYS,
    flags={
        "script": Flag("The Python script. Its own arguments follow --."),
        "timeout": TIMEOUT,
        "detach": Flag(
            "Go on without this terminal. `logs` has the output and `status` the exit code.", switch=True
        ),
        "json": Flag("Print the result as one JSON object, and the script's output to stderr.", switch=True),
    },
    positional="script",
)
def run(settings: Settings, script: str, timeout: str | None, detach: bool, json: bool) -> int:
    """Run a script on a session of its own, then end the session. It exits as the script did."""
    from amldask.planning.job import new_session_name
    from amldask.session import arrival
    from amldask.session import run as running
    from amldask.session.finding import Finder
    from amldask.session.pool_up import Order

    order = Order(
        Finder(settings.model_copy(update={"session": settings.session or new_session_name()})), say
    )
    arguments = (
        sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    )  # Invoke loses their quoting.
    plan = running.prepare(order, Path(script), arguments, timeout_seconds(timeout, arrival.TIMEOUT))
    exit_code = None
    if detach:
        running.detach(plan, order, say)
        name = plan.receipt.session
        say(f"Follow it with `amldask logs --session {name} --follow`; `amldask status` has its exit code.")
    else:
        show = progress_line(f"Pool {settings.pool}: ")
        exit_code = running.see_through(plan, order, say, show, sys.stderr if json else None)
    if json and plan.receipt.session:
        result = {"session": plan.receipt.session, "jobs": plan.receipt.submitted, "exit_code": exit_code}
        print_json(order.session.backend.workspace, result)
    elif detach:
        print(plan.receipt.session, flush=True)
    return exit_code or 0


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
    from amldask.session import down, status
    from amldask.session.finding import Finder

    finder = Finder(settings)
    sessions, over = (
        (finder.everyones(status.PATIENCE), []) if all_users else _chosen(finder, all, status.PATIENCE)
    )
    if finder.blind and not sessions:
        raise AmlDaskError(f"The state of your sessions is unknown. {finder.blind}")
    if finder.blind:
        say(f"Warning: whether you have other sessions is unknown. {finder.blind}")
    for session in over:
        down.settle(session, session.last_survey or session.survey())
    described = [status.describe(session) for session in sessions]
    for entry in described if pool else ():
        for key in ("pools", "history"):
            entry[key] = [each for each in entry[key] if each["pool"].lower() == str(pool).lower()]
    names = {session.name for session in sessions}
    past = [] if settings.session else [stored for stored in finder.records() if stored.session not in names]
    recent = [{"session": stored.session, **status.past(stored)} for stored in past[-3:]]
    workspace = _workspace(finder, sessions)
    if json:
        print_json(workspace, {"sessions": described, "recent": recent})
    else:
        status_view.show(described, recent, owners=all_users)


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
    """Print the log of the scheduler and of `run --detach`, or of nodes, live or after their end."""
    from amldask.session import down, logs
    from amldask.session.finding import Finder, only

    if follow and json:
        raise AmlDaskError("--follow prints text as it comes, so it cannot be used with --json.")
    finder = Finder(settings)
    session = finder.named(settings.session) if settings.session else only(finder.running())
    session = (
        session
        or only(finder.mine(down.SHORT)[0])
        or next(map(finder.of_record, reversed(finder.records())), None)
    )
    if session is None:
        raise finder.blind or AmlDaskError(
            "You have no session, live or recent. Name an older one with --session."
        )
    _name_backend(session.backend.workspace)
    printed: dict[str, int] = {}
    heading = None
    while True:
        session.reload()
        if pool or node:
            survey = session.survey(down.SHORT)
            names, rank = logs.choose_nodes(session, survey, pool, node)
            going, texts = any(survey.jobs[name].live for name in names), logs.node_logs(session, names, rank)
        else:
            going = bool(session.process or (session.record and down.run_process(session.record)))
            texts = logs.own_logs(session)
        if not texts and not (follow and going):
            missing = (
                "No such node has a log yet"
                if pool or node
                else f"Session {session.name} has no scheduler log here"
            )
            raise AmlDaskError(f"{missing}. `amldask status` shows its jobs, and --node all their logs.")
        if json:
            print_json(session.backend.workspace, {"session": session.name, "logs": texts})
            return
        for name, text in texts.items():
            start = printed.get(name, 0)
            if new := text[start if start <= len(text) else 0 :]:
                title = f"==> {name} <==\n" if len(texts) > 1 and heading != name else ""
                print(title + new, end="", flush=True)
                printed[name], heading = len(text), name
        if not (follow and going):
            return
        time.sleep(max(2 * session.backend.poll_interval, 0.5) if pool or node else 0.5)


@command(
    settings=("session", "owner"),
    flags={
        "pool": Flag("End only this pool, after moving its data to the others."),
        "all": ALL,
        "orphans": Flag("End anyone's pools whose scheduler is known to be gone, after asking.", switch=True),
        "yes": Flag("With --orphans, do not ask.", switch=True),
        "keep_scheduler": Flag("End the pools and leave the scheduler up.", switch=True),
        "timeout": Flag("How long to wait for the jobs to be final (default: 10m)."),
        "no_wait": Flag("Return once the cancels are accepted.", switch=True),
        "json": JSON,
    },
)
def down(
    settings: Settings, pool: str | None, all: bool, orphans: bool, yes: bool, json: bool, **how: Any
) -> int:
    """Retire the workers, cancel the jobs, wait until they are final and stop the scheduler."""
    from amldask.planning.words import count
    from amldask.session import down
    from amldask.session.finding import Finder

    timeout = 0 if how["no_wait"] else timeout_seconds(how["timeout"], down.TIMEOUT)
    finder, outcome = Finder(settings), down.Outcome()
    sessions, over = (
        (_orphans(finder, yes), []) if orphans else _chosen(finder, all, down.SHORT, survey=False)
    )
    try:
        for session in sessions + ([] if pool else over):
            try:
                if pool:
                    outcome.add(down.down_pool(session, pool, say, timeout=timeout))
                else:
                    outcome.add(
                        down.down(session, say, timeout=timeout, keep_scheduler=how["keep_scheduler"])
                    )
            except AmlDaskError as error:
                if len(sessions) == 1 and not json:
                    raise
                outcome.problems.append(str(error))
    except KeyboardInterrupt:
        say("\nInterrupted: jobs may still bill. Run `amldask down` again.")
        raise
    if settings.session and sessions and not (sessions[0].record or outcome.ended or outcome.complaint()):
        finder.refuse_anothers(sessions[0])
    if finder.blind:
        outcome.problems.append(f"Whether you have other sessions is unknown. {finder.blind}")
    workspace = _workspace(finder, sessions)
    complaint = outcome.complaint(waited=not how["no_wait"])
    if json:
        print_json(workspace, {"ended": outcome.ended, "remaining": list(outcome.remaining)})
    else:
        for name in outcome.ended:
            print(f"Job {name} has ended.")
        if outcome.remaining and not complaint:
            print(
                f"Asked {count(len(outcome.remaining), 'job')} to end; `amldask status` shows when they have."
            )
        elif not complaint and not outcome.ended:
            stopped = [
                each.name for each in sessions if each.record and not pool and not how["keep_scheduler"]
            ]
            print("No job was live." + "".join(f" Session {name} has ended." for name in stopped), flush=True)
    if complaint:
        say(f"Error: {complaint}")
    return bool(complaint)


def _chosen(
    finder: Finder, every: bool, patience: float, survey: bool = True
) -> tuple[list[Session], list[Session]]:
    """The sessions that a command is about, and those that are over but were never taken down."""
    from amldask.session.finding import only

    if finder.settings.session and not every:
        session = finder.named(finder.settings.session)
        if survey and not session.record and not session.survey(patience).jobs:
            if error := session.last_survey and session.last_survey.error:
                raise AmlDaskError(f"The state of session {session.name} is unknown. {error}")
            finder.refuse_anothers(session)
            return [], []
        return [session], []
    live, over = finder.mine(patience)
    if not every:
        only(live, " or take all with --all")
    return live, over


def _orphans(finder: Finder, yes: bool) -> list[Session]:
    from amldask.planning.words import count
    from amldask.session.down import SHORT

    found = []
    for session in finder.everyones(SHORT):
        survey = session.last_survey
        assert survey
        if finder.settings.session not in (None, session.name) or not survey.live:
            continue
        if survey.scheduler == "gone":
            found.append(session)
            say(
                f"Session {session.name} of {session.owner}: "
                f"{count(sum(job.nodes for job in survey.live), 'node')}, no scheduler."
            )
        elif survey.scheduler == "unknown":
            say(
                f"Leaving session {session.name} of {session.owner}, whose scheduler may be up. "
                f"{survey.scheduler_error}"
            )
    if found:
        confirm(f"End {count(len(found), 'session')}?", yes)
    return found


def _workspace(finder: Finder, sessions: list[Session]) -> Any:
    workspace = sessions[0].backend.workspace if len(sessions) == 1 else finder.workspace
    _name_backend(workspace)
    return workspace


def _name_backend(workspace: Any) -> None:
    from amldask.session.scheduler_up import LOCAL_NOTICE

    if workspace is None:
        say(LOCAL_NOTICE)


TASKS = [scheduler_up, pool_up, render, run, status, logs, down]
