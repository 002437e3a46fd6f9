"""The tasks that start things. Like all tasks they import what they need, so that `--list` is quick."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from amldask.cli.command import JSON, Flag, command, script_arguments, timeout_seconds
from amldask.cli.output import print_json, progress_line, say, show, write_output
from amldask.errors import AmlDaskError
from amldask.model.words import count
from amldask.settings import Settings
from amldask.settings.model import LIMIT_KEYS, SIZE_KEYS

if TYPE_CHECKING:
    from amldask.session.session import Session

SCHEDULER_KEYS = ("session", "host", "port", "dashboard_port", *LIMIT_KEYS, "tls", "env")
NODE_FLAGS = (
    *("nworkers", "nthreads", "memory_limit", "resources", "worker_ports", "lifetime", "death_timeout"),
    *("local_directory", "working_folder", "environment", "pip", "install_at_boot", "code", "templates_dir"),
)
POOL_KEYS = (
    "pool",
    *SIZE_KEYS,
    "replace",
    "fallback",
    "fallback_after",
    *NODE_FLAGS,
    "scheduler",
    *SCHEDULER_KEYS,
)
TIMEOUT = Flag("How long to wait for the workers before cancelling what was submitted (default: 30m).")


@command(
    settings=(*SCHEDULER_KEYS, "code"),
    flags={
        "foreground": Flag("Run the scheduler in this terminal, until Ctrl-C.", switch=True),
        "json": JSON,
    },
    linux=True,
)
def scheduler_up(settings: Settings, foreground: bool, json: bool) -> None:
    """Start a session's scheduler and print its address; on a live session, change its limits."""
    from amldask.session import start, status
    from amldask.session.lookup import Lookup
    from amldask.software.code import bundling

    def announce(session: Session) -> None:
        links = status.links(session)
        say(f"Session {session.name}. Dashboard: {links['dashboard']}")
        if session.backend.workspace:
            say(f"From another machine, first open a tunnel: {links['tunnel']}")
        if json:
            print_json(
                session.backend.workspace,
                {"session": session.name, "scheduler": session.client.shown_address, **links},
            )
        else:
            show(session.client.shown_address)

    lookup = Lookup(settings.model_copy(update={"scheduler": None}))
    bundles = [bundling.pack_folder(settings.code)] if settings.code else []
    if foreground:
        if bundles:
            say("Code is not sent to a scheduler in the foreground until `pool-up`.")
        start.become_scheduler(lookup, None, say, announce)
    with start.opened(lookup, say) as session:
        start.send_code(session, settings, bundles, say)
    if session.launched and (
        stored := [pool.name for pool in session.pools.values() if pool.wanted.settings]
    ):
        again = f"amldask pool-up --session {session.name} --pool NAME"
        say(f"It buys nothing until `{again}` brings a pool back as it was: {', '.join(stored)}.")
    announce(session)


@command(
    settings=POOL_KEYS,
    flags={
        "timeout": TIMEOUT,
        "no_wait": Flag("Return once the job is submitted.", switch=True),
        "json": JSON,
    },
    linux=True,
)
def pool_up(settings: Settings, timeout: str | None, no_wait: bool, json: bool) -> None:
    """Bring a pool to a size and wait for every worker. It starts a scheduler if none is up or given."""
    from amldask.session import status, wait
    from amldask.session.lookup import Lookup
    from amldask.session.scale import Scaling

    began, seconds = time.monotonic(), timeout_seconds(timeout, wait.TIMEOUT)
    if no_wait and settings.at_least is not None:
        raise AmlDaskError("--at-least has to wait to see what starts. Leave out --no-wait.")
    lookup, scaling = Lookup(settings), Scaling(settings, say)
    added = scaling.added
    lookup.limit(began + (seconds or math.inf))
    try:
        session = scaling.open_session(lookup)
        if no_wait:
            got = wait.size_of(session, session.active(added.pool))._replace(nodes=added.nodes)
        else:
            got = wait.wait_for_pool(
                session, added, seconds, say, progress_line(f"Pool {added.pool}: ", began), began
            )
    except KeyboardInterrupt:
        if added.session:
            jobs = ", ".join(job.name for job in scaling.session.active(added.pool))
            say(
                f"\nInterrupted. Still running: the scheduler of session {added.session}"
                f"{f', and {jobs} of pool {added.pool}, which may bill' if jobs else ''}.\n"
                f"Watch it with `amldask status`, or end it with `amldask down --session {added.session}`."
            )
        raise
    if json:
        place = {"session": session.name, "scheduler": session.client.shown_address, "pool": added.pool}
        return print_json(session.backend.workspace, {**place, **got._asdict()})
    if added.started_scheduler:
        say(f"Dashboard: {status.links(session)['dashboard']}")
    nodes = count(got.nodes, "node")
    size = f"{nodes} submitted" if no_wait else f"{count(got.workers, 'worker')} on {nodes}"
    return show(f"Session {session.name} at {session.client.shown_address}: pool {added.pool} has {size}.")


@command(
    settings=(*POOL_KEYS, "vm_size", "spot"),
    flags={
        "standalone": Flag("Render the one job that `submit` makes of this script. Its arguments follow --."),
        "component": Flag("With --standalone, render a pipeline's command component.", switch=True),
        "output": Flag("Write to this file, not to stdout."),
        "script": Flag("Render the nodes' entrypoint instead of the job.", switch=True),
        "json": JSON,
    },
    header_of="standalone",
)
def render(
    settings: Settings, standalone: str | None, component: bool, output: str | None, script: bool, json: bool
) -> None:
    """Print the job YAML that pool-up or submit would send. --scheduler and --standalone work offline."""
    from amldask.jobs.render import render_entrypoint, render_job
    from amldask.session.rendering import job_for, with_copy, with_private_file
    from amldask.settings import resolve_workspace

    workspace = resolve_workspace(settings) if json else None
    if standalone:
        from amldask.standalone.rendering import rendered

        job = rendered(settings, Path(standalone), script_arguments(), output, component, say)
    elif component:
        raise AmlDaskError("A component runs a script. Add --standalone SCRIPT.")
    else:
        job = job_for(settings)
        render_job(job)  # A mistake shows before anything is written.
        job = with_private_file(with_copy(job, output, say), say)
    text = render_entrypoint(job) if script else render_job(job)
    if settings.code and not standalone:
        say("Warning: a rendered job carries no code. Send it with `amldask scheduler-up --code`.")
    if output or not json:
        write_output(output, text)
    if json:
        print_json(
            workspace,
            {
                "session": job.session,
                "pool": job.pool,
                "private_file": job.private_file or None,
                "text": text,
            },
        )
