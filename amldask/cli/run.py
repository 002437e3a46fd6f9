"""The task that runs a script here, on a session of its own."""

from __future__ import annotations

import sys
from pathlib import Path

from amldask.cli.command import Failure, Flag, command, fail, script_arguments, timeout_seconds
from amldask.cli.output import print_json, progress_line, say, show
from amldask.cli.up import POOL_KEYS, TIMEOUT
from amldask.errors import AmlDaskError
from amldask.settings import Settings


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
    header_of="script",
    linux=True,
)
def run(settings: Settings, script: str, timeout: str | None, detach: bool, json: bool) -> None:
    """Run a script on a session of its own, then end the session. It exits as the script did."""
    from amldask.model.spec import new_session_name
    from amldask.session import run as running
    from amldask.session import wait
    from amldask.session.lookup import Lookup
    from amldask.session.scale import Scaling
    from amldask.session.script_needs import provide_for

    settings = provide_for(Path(script), settings)
    lookup = Lookup(settings.model_copy(update={"session": settings.session or new_session_name()}))
    scaling = Scaling(settings, say)
    plan = running.prepare(scaling, Path(script), script_arguments(), timeout_seconds(timeout, wait.TIMEOUT))

    def result() -> dict[str, object]:
        return {
            "session": plan.added.session or None,
            "jobs": plan.added.submitted,
            "exit_code": plan.exit_code,
        }

    try:
        if detach:
            running.detach(plan, scaling, lookup, say)
        else:
            progress = progress_line(f"Pool {settings.pool}: ")
            running.carry_out(plan, lookup, say, progress, scaling, sys.stderr if json else None)
    except AmlDaskError as error:
        raise Failure(str(error), result(), lookup.workspace, plan.exit_code or 1) from None
    if plan.exit_code:
        failure = Failure(
            f"{script} ended with exit code {plan.exit_code}.", result(), lookup.workspace, plan.exit_code
        )
        fail(failure, json, quietly=True)
    if detach:
        name = plan.added.session
        say(f"Follow it with `amldask logs --session {name} --follow`; `amldask status` has its exit code.")
    if json:
        print_json(scaling.session.backend.workspace, result())
    elif detach:
        show(plan.added.session)
