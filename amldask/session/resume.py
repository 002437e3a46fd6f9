"""Notes how a `run` starts, and refuses to resume one that would now compute something else."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shlex
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from amldask.control import process
from amldask.errors import AmlDaskError
from amldask.model.protocol import Bundle
from amldask.model.words import size, some
from amldask.node.code import digest_of_file
from amldask.settings import Settings
from amldask.store import kept, record, runs
from amldask.store.runs import Start


def describe(
    script: Path, arguments: list[str], words: list[str], settings: Settings, bundles: Iterable[Bundle]
) -> Start:
    """`words` are those of the command, without the script's arguments."""
    sent = ((bundle, path) for bundle in bundles for path in bundle["files"] if path.endswith((".py", ".so")))
    modules = {os.path.join(bundle["root"], path): bundle["files"][path] for bundle, path in sent}
    variables = {**settings.env, "the prologue": "\n".join(settings.prologue)}
    packages = {dist.name: dist.version for dist in reversed(list(metadata.distributions())) if dist.name}
    chosen = {"--pip": " ".join(settings.pip), "--environment": settings.environment}
    return Start(
        id=uuid.uuid4().hex,
        script=str(script.resolve()),
        folder=os.getcwd(),
        arguments=arguments,
        words=words,
        modules=modules | {str(script.resolve()): digest_of_file(str(script))},
        env={
            name: hashlib.sha256(os.fsencode(value)).hexdigest() for name, value in variables.items() if value
        },
        packages={"Python": platform.python_version(), **packages, **{k: v for k, v in chosen.items() if v}},
    )


def failed_run(session: str | None) -> Start:
    """Raises unless the session has a run that can be resumed."""
    others = [stored.session for stored in record.read_all() if runs.read(stored.session)]
    choice = f" These have one: {', '.join(others[-10:])}." if others else ""
    if session is None:
        raise AmlDaskError(f"--resume needs the --session of a run that failed.{choice}")
    if (start := runs.read(session)) is None:
        raise AmlDaskError(
            f"Session {session} has no run to resume. A failed run stays for seven days, or until `amldask "
            f"down`.{choice} Leave out --resume to start from the beginning."
        )
    if (stored := record.read(session)) and process.of_run(stored):
        raise AmlDaskError(f"The run of session {session} is still going. `amldask logs --follow` shows it.")
    return start


def check(session: str | None, now: Start) -> Start:
    """Returns the failed run's start, if this one is the same."""
    before = failed_run(session)
    if differences := list(_differences(before, now, _loaded_modules(str(session)))):
        lines = "".join(f"\n  {line}" for line in differences)
        raise AmlDaskError(
            f"The run of session {session} cannot be resumed, since this has changed:{lines}\nUndo that, or "
            "leave out --resume to start from the beginning. Nothing was started or deleted."
        )
    return before.model_copy(update={"words": now.words})


def _loaded_modules(session: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(runs.modules_path(session).read_bytes()))
    return {}


def _differences(before: Start, now: Start, loaded: Mapping[str, str]) -> Iterable[str]:
    if before.script != now.script:
        yield f"the script: {now.script}, and it was {before.script}"
    elif before.folder != now.folder:
        yield f"the working folder: {now.folder}, and it was {before.folder}"
    else:
        known = [*before.modules.items(), *loaded.items()]
        edited = {path for path, digest in known if _digest(path) != digest}
        for path in sorted(edited | now.modules.keys() - before.modules.keys() - loaded.keys())[:10]:
            yield f"the {'script' if path == now.script else 'module'} {os.path.relpath(path)}"
    if before.arguments != now.arguments:
        given, had = (shlex.join(start.arguments) or "none" for start in (now, before))
        yield f"the arguments: {given}, and they were {had}"
    if names := _changed(before.env, now.env):
        yield f"`env`: {some(names)}"
    for name in _changed(before.packages, now.packages)[:10]:
        yield f"{name}: {now.packages.get(name, 'none')}, and it was {before.packages.get(name, 'none')}"


def _digest(path: str) -> str | None:
    with suppress(OSError):
        return digest_of_file(path)
    return None


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))


def hint(session: str) -> str:
    """For the last line of a run that has failed. Empty if it has kept nothing."""
    nbytes = kept.totals(session).nbytes
    if not (nbytes and runs.read(session)):
        return ""
    return (
        f"Its kept results ({size(nbytes)}) stay for seven days. To go on from them, run: amldask run "
        f"--resume --session {session}"
    )
