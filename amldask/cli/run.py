"""The task that runs a script here, on a session of its own."""

from __future__ import annotations

import os
import sys
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from amldask.cli.command import REPEATING, Failure, Flag, command, fail, script_arguments, timeout_seconds
from amldask.cli.output import print_json, progress_line, say, show
from amldask.cli.up import POOL_KEYS, TIMEOUT
from amldask.errors import AmlDaskError
from amldask.settings import Settings
from amldask.settings.layers import flag


@command(
    settings=POOL_KEYS,
    flags={
        "script": Flag("The Python script. Its own arguments follow --."),
        "timeout": TIMEOUT,
        "resume": Flag(
            "Go on from what the failed run of --session kept. The script may be left out.", switch=True
        ),
        "detach": Flag(
            "Go on without this terminal. `logs` has the output and `status` the exit code.", switch=True
        ),
        "json": Flag("Print the result as one JSON object, and the script's output to stderr.", switch=True),
    },
    positional="script",
    header_of="script",
    linux=True,
)
def run(settings: Settings, script: str, timeout: str | None, resume: bool, detach: bool, json: bool) -> None:
    """Run a script on a session of its own, then end the session. It exits as the script did."""
    from amldask.model.spec import new_session_name
    from amldask.session import run as running
    from amldask.session import wait
    from amldask.session.lookup import Lookup
    from amldask.session.scale import Scaling
    from amldask.session.script_needs import provide_for

    if resume and not script:
        _start_as_before(settings.session)
    settings = provide_for(Path(script), settings)
    lookup = Lookup(settings.model_copy(update={"session": settings.session or new_session_name()}))
    scaling = Scaling(settings, say)
    seconds = timeout_seconds(timeout, wait.TIMEOUT)
    words = [word for word in _words() if word not in ("--resume", "--detach", "--json")]
    plan = running.prepare(scaling, Path(script), script_arguments(), seconds, words, resume)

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
        message = f"{error}\n{running.last_words(plan)}".strip()
        raise Failure(message, result(), lookup.workspace, plan.exit_code or 1) from None
    if plan.exit_code:
        if last_words := running.last_words(plan):
            say(last_words)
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


def _words() -> list[str]:
    """Those of this command, between `run` and the script's arguments."""
    words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    return words[words.index("run") + 1 :] if "run" in words else []


def _without(words: list[str], newer: list[str]) -> list[str]:
    """Leaves out the flags that `newer` has too, since Invoke takes only --env and --pip twice."""
    replaced = {word.partition("=")[0] for word in newer if word.startswith("--")} - set(map(flag, REPEATING))
    switches = {flag(argument.name) for argument in run.get_arguments() if argument.kind is bool}
    return [
        word
        for before, word in pairwise(["", *words])
        if word.partition("=")[0] not in replaced and before not in replaced - switches
    ]


def _start_as_before(session: str | None) -> NoReturn:
    """Becomes the failed run's command, in its folder, with this one's flags on top."""
    from amldask.session.resume import failed_run
    from amldask.session.run import SAFE_PATH
    from amldask.store import files

    start = failed_run(session)
    os.environ["AMLDASK_HOME"] = str(files.home())
    try:
        os.chdir(start.folder)
    except OSError as error:
        raise AmlDaskError(
            f"The run was in {start.folder}, which cannot be entered: {error.strerror}."
        ) from None
    arguments = script_arguments() if "--" in sys.argv else start.arguments
    words = ["run", *_without(start.words, _words()), *_words(), "--", *arguments]
    os.execv(
        sys.executable,
        [sys.executable, "-c", f"{SAFE_PATH}from amldask.cli.main import main; main()", *words],
    )
