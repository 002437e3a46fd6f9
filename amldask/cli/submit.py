"""The task that runs a script and its cluster as one job."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from amldask.cli.command import Failure, Flag, command, fail, script_arguments, timeout_seconds
from amldask.cli.output import agrees, print_json, progress_line, say, show
from amldask.cli.up import NODE_FLAGS
from amldask.errors import AmlDaskError
from amldask.settings import Settings

if TYPE_CHECKING:
    from amldask.standalone.submit import Submission


@command(
    settings=(
        "pool",
        "nodes",
        "vm_size",
        "spot",
        *NODE_FLAGS,
        "session",
        "budget",
        "held_timeout",
        "tls",
        "env",
    ),
    flags={
        "script": Flag("The Python script. Its own arguments follow --."),
        "timeout": Flag("How long to wait for the script to start before cancelling the job (default: 30m)."),
        "no_wait": Flag(
            "Return once the job is submitted. `status`, `logs` and `down` find it.", switch=True
        ),
        "json": Flag("Print the result as one JSON object, and the script's output to stderr.", switch=True),
    },
    positional="script",
    header_of="script",
)
def submit(settings: Settings, script: str, timeout: str | None, no_wait: bool, json: bool) -> None:
    """Run a script and its cluster as one job, from any machine. It exits as the script did."""
    from amldask.session import run, wait
    from amldask.session.lookup import Lookup
    from amldask.standalone.submit import Submission, Unfollowed

    deadline = time.monotonic() + (timeout_seconds(timeout, wait.TIMEOUT) or math.inf)
    lookup = Lookup(settings)
    lookup.limit(deadline)
    work = Submission(lookup, Path(script), script_arguments(), say)

    def result(code: int | None) -> dict[str, object]:
        jobs = [work.name] if work.name else []
        return {"session": work.session.name if jobs else None, "jobs": jobs, "exit_code": code}

    tell = progress_line("")

    def progress(step: str) -> None:
        tell(f"Job {work.name}: {step}")

    sent = False
    try:
        try:
            with run.signals_raise():
                work.send(will_follow=not no_wait)
                sent = True
                if not no_wait:
                    work.follow(deadline, progress, say if json else show, say)
        except KeyboardInterrupt as interruption:
            code = 128 + getattr(interruption, "number", 2)
            _interrupted(work, may_ask=sent and code == 130)
            fail(Failure("It was interrupted.", result(code), lookup.workspace, code), json, quietly=True)
        except Unfollowed:
            raise
        except AmlDaskError as error:
            try:
                work.end("failure", str(error))
            except AmlDaskError as more:
                raise AmlDaskError(f"{error}\n{more}") from None
            raise
        except BrokenPipeError:
            say(f"Job {work.name} goes on. {work.how_to_follow}")
            raise
        if not no_wait:
            work.end("user", "")
    except AmlDaskError as error:
        raise Failure(str(error), result(1), lookup.workspace) from None
    if no_wait:
        say(f"{work.how_to_follow} Afterwards `amldask download` brings its files.")
    else:
        complaint = work.bring_files()
        job = work.job
        if job.exit_code != 0 or complaint:
            code = job.exit_code or 1
            raise Failure(f"{job.detail}\n{complaint}".strip(), result(code), lookup.workspace, code)
    if json:
        print_json(lookup.workspace, result(None if no_wait else 0))
    elif no_wait:
        show(work.session.name)


def _interrupted(work: Submission, may_ask: bool) -> None:
    try:
        if may_ask and agrees(f"\nCancel job {work.name}?") is False:
            return say(f"It goes on. {work.how_to_follow}")
        if work.name:
            say(f"Cancelling job {work.name}.")
        return work.end("user", "It was interrupted.")
    except KeyboardInterrupt:
        say(f"\nInterrupted: job {work.name} may still bill. {work.how_to_follow}")
        raise
