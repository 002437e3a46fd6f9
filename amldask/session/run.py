"""Runs a script on a session, then ends what was created for it, however the script ends.

As a program, it does that for `run --detach`.
"""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from amldask.concurrency import in_thread, wait_until
from amldask.errors import AmlDaskError, SchedulerError, printable
from amldask.model.words import Say, count, duration
from amldask.node import shared
from amldask.node.script import client_variables
from amldask.session import RUN_VARIABLE, resume, stop, undo, wait
from amldask.session.logs import RUN_LOG
from amldask.session.lookup import Lookup
from amldask.session.scale import Scaling
from amldask.session.session import Session
from amldask.session.undo import Added
from amldask.settings import Settings
from amldask.settings.stored import Document
from amldask.software.code import bundling
from amldask.store import failures, files, runs
from amldask.store.record import RunRecord
from amldask.store.runs import Start

HANDOVER_VARIABLE = "AMLDASK_NODE_HANDOVER"
#: With -c, Python would import the user's files in the working folder before its own.
SAFE_PATH = "import sys; sys.path[:] = filter(None, sys.path); "
RUNNER = SAFE_PATH + "from amldask.session.runner import main; main()"
#: Seconds for a script to exit after a signal, and for which tasks must have had no hope before it gets one.
GRACE, STALL_TIME = 10, 3
#: Seconds for the scheduler to look at the files that kept tasks wrote, and to finish its copies.
BEGIN_TIME = 1800.0
END_TIME = 45.0


class Run(Document):
    script: Path
    arguments: list[str] = []
    timeout: float | None = None
    #: A folder to put on the script's own import path, as --code does for the workers.
    imports: Path | None = None
    added: Added
    start: Start
    is_resumed: bool = False
    exit_code: int | None = None


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def prepare(
    scaling: Scaling,
    script: Path,
    arguments: list[str],
    timeout: float | None,
    words: list[str],
    is_resumed: bool,
) -> Run:
    """Checks the script before anything is bought. `words` are the command's, for resuming it."""
    bundling.check_script(script)
    folder = scaling.settings.code and bundling.import_root(scaling.settings.code.resolve())
    if folder != script.resolve().parent:
        scaling.bundles += bundling.pack_imports(script)
    start = resume.describe(script, arguments, words, scaling.settings, scaling.bundles)
    return Run(
        script=script,
        arguments=arguments,
        timeout=timeout,
        imports=folder,
        added=scaling.added,
        start=resume.check(scaling.settings.session, start) if is_resumed else start,
        is_resumed=is_resumed,
    )


def carry_out(
    run: Run,
    lookup: Lookup,
    say: Say,
    show: Say,
    scaling: Scaling | None = None,
    output: IO[str] | None = None,
) -> None:
    """Applies `scaling` if it is given, runs the script, and ends it all. It sets the exit code."""
    run.exit_code, began = 1, time.monotonic()
    try:
        with signals_raise():
            if scaling:
                _open(run, scaling, lookup)
            session = lookup.named(run.added.session)
            _note(session, run, os.getpid())
            wait.wait_for_pool(session, run.added, run.timeout, say, show, began)
            lookup.limit(math.inf)
            with _keeping_for_a_resume(run, session, say):
                _execute(run, session, say, output)
    except KeyboardInterrupt as interruption:
        run.exit_code = 128 + getattr(interruption, "number", signal.SIGINT)
    finally:
        if run.added.session:
            _finish(run, lookup, say)


def detach(run: Run, scaling: Scaling, lookup: Lookup, say: Say) -> None:
    """Submits here, so that mistakes show at once, and leaves the rest to a process of its own."""
    try:
        session = _open(run, scaling, lookup)
        log = files.session_folder(session.name) / RUN_LOG
        log.unlink(missing_ok=True)
        variables = os.environ | {HANDOVER_VARIABLE: run.model_dump_json(), "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-c", SAFE_PATH + f"from {__name__} import main; main()"]
        _note(session, run, files.start_detached(command, log, env=variables).pid)
    except BaseException:
        if run.added.session:
            _finish(run, lookup, say)
        raise
    if (instance := scaling.instance) and instance.idle_shutdown:
        say(
            f"Warning: {instance.name} shuts down after {duration(instance.idle_shutdown)} with no notebook, "
            "terminal or VS Code open, and a detached run does not count. `run --resume` would go on from "
            "what it had kept. To prevent that, change the idle shutdown on its page in the studio."
        )


def _open(run: Run, scaling: Scaling, lookup: Lookup) -> Session:
    lookup.limit(time.monotonic() + (run.timeout or math.inf))
    if run.is_resumed:
        _end_abandoned(lookup.named(str(lookup.settings.session)), scaling.say)
    return scaling.open_session(lookup, private=True)


def _end_abandoned(session: Session, say: Say) -> None:
    """A run that was killed has left its session, which the resumed one would join and then not end."""
    last = session.record and session.record.run
    if session.process and last and last.owns_session and last.exit_code is None:
        stop.down(session, say, stop.after(stop.TIMEOUT), detail="Its run was killed.", discard=False)


def _finish(run: Run, lookup: Lookup, say: Say) -> None:
    lookup.limit(math.inf)
    session = lookup.named(run.added.session)
    try:
        outcome = undo.undo(session, [run.added], say, "The run had ended.", has_failed=run.exit_code != 0)
        if complaint := outcome.complaint():
            raise AmlDaskError(complaint)
    except AmlDaskError:
        run.exit_code = run.exit_code or 1
        raise
    except KeyboardInterrupt:
        say(f"Interrupted: nodes may still bill. End them with `amldask down --session {session.name}`.")
        raise
    finally:
        _note(session, run, os.getpid(), run.exit_code)


def _note(session: Session, run: Run, pid: int, exit_code: int | None = None) -> None:
    with suppress(psutil.Error):
        started = psutil.Process(pid).create_time()
        entry = RunRecord(
            script=str(run.script),
            pid=pid,
            started=started,
            exit_code=exit_code,
            owns_session=run.added.started_scheduler,
        )
        session.note(lambda stored: setattr(stored, "run", entry))


@contextmanager
def _keeping_for_a_resume(run: Run, session: Session, say: Say) -> Iterator[None]:
    """Tells the session's own scheduler when the script starts and how it ends."""
    if not session.hosts:
        yield
        return
    if not run.is_resumed:
        runs.remove(session.name)
    with suppress(OSError):  # On a full disk nothing is kept either.
        runs.write(session.name, run.start)
    script = {"run": run.start.id, "script": run.start.script, "is_resumed": run.is_resumed}
    kept = session.client.ask("amldask_begin_run", BEGIN_TIME, **script)
    try:
        yield
    finally:
        with suppress(SchedulerError):
            reused = session.client.ask("amldask_end_run", END_TIME, has_succeeded=run.exit_code == 0)
            if run.is_resumed:
                say(f"Reused {reused:,} of the {count(kept, 'result')} that the failed run had kept.")
        if run.exit_code == 0:
            runs.remove(session.name)


def last_words(run: Run) -> str:
    """After a failure: where its tasks' errors are, and how to resume it. Empty if there is neither."""
    name = run.added.session
    has_errors = name and any(
        entry["time"] >= run.added.began for entry in failures.read(failures.list_path(name))
    )
    errors = f"`amldask errors --session {name}` lists the tasks that failed." if has_errors else ""
    return "\n".join(filter(None, [errors, name and resume.hint(name)]))


def _execute(run: Run, session: Session, say: Say, output: IO[str] | None) -> None:
    key = str(session.client.key) if session.client.key else None
    variables = os.environ | {RUN_VARIABLE: session.name} | client_variables(session.client.address, key)
    for place in filter(None, ((pool.wanted.spec or {}).get("shared") for pool in session.pools.values())):
        variables[shared.VARIABLE] = json.dumps(place)
    folders = json.dumps([str(run.imports), str(run.imports / "src")] if run.imports else [])
    command = [sys.executable, "-c", RUNNER, folders, str(run.script), *run.arguments]
    child = subprocess.Popen(command, env=variables, stdout=output)
    stall = in_thread(lambda: _watch(session, child, run.timeout, say))
    try:
        wait_until(lambda: child.poll() is not None or (stall.done() and stall.result()), math.inf)
        if child.poll() is None:
            _end_script(child, signal.SIGTERM)
            raise AmlDaskError(f"{run.script} was stopped. {stall.result()}")
    except KeyboardInterrupt as interruption:
        number = getattr(interruption, "number", signal.SIGINT)
        with suppress(KeyboardInterrupt):
            if number == signal.SIGINT:  # A terminal has sent it to the script too.
                wait_until(lambda: child.poll() is not None, 1)
        _end_script(child, number)
    run.exit_code = child.returncode if child.returncode >= 0 else 128 - child.returncode


def _watch(session: Session, child: subprocess.Popen[bytes], timeout: float | None, say: Say) -> str | None:
    """Returns why the script's tasks will never run, or nothing once it or the scheduler has ended."""
    watcher, fed, hopeful = wait.Watcher(session, say), time.monotonic(), time.monotonic()
    with suppress(SchedulerError):
        while child.poll() is None:
            time.sleep(1)
            watcher.poll()
            snapshot, now, stalled = session.snapshot, time.monotonic(), session.snapshot.stalled
            growing = any(pool.wanted.adaptive and watcher.reachable(pool) for pool in session.pools.values())
            if snapshot.starved and not session.hosts and not session.active() and not growing:
                stalled = f"Its tasks wait, and the session has no nodes. {watcher.why_not()}"
            fed, hopeful = fed if snapshot.starved else now, hopeful if stalled else now
            if now - hopeful >= STALL_TIME:
                return stalled
            if now - fed >= max(timeout or math.inf, STALL_TIME):
                return f"Its tasks had no worker for {duration(now - fed)} (--timeout). {watcher.why_not()}"
    return None


def _end_script(child: subprocess.Popen[bytes], number: int) -> None:
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        child.send_signal(number)
        child.wait(GRACE)
    child.kill()
    child.wait()


@contextmanager
def signals_raise() -> Iterator[None]:
    """A closed terminal or a `kill` ends the run as Ctrl-C does, and after that cannot stop the teardown."""

    def interrupt(number: int, frame: Any) -> None:
        raise Signalled(number)

    numbers = {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}
    numbers = {each for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, lambda *_: None)


def main() -> None:
    def say(message: str) -> None:
        with suppress(OSError):
            print(printable(message), file=sys.stderr, flush=True)

    run = Run.model_validate_json(os.environ.pop(HANDOVER_VARIABLE))
    try:
        carry_out(run, Lookup(Settings.model_construct(), creating=False), say, say)
    except AmlDaskError as error:
        say(f"Error: {error}")
    say(f"{run.script} ended with exit code {run.exit_code}.")
    if run.exit_code and (words := last_words(run)):
        say(words)
