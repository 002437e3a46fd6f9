"""Makes an Invoke task from a function and its flags, avoiding Invoke's traps."""

from __future__ import annotations

import atexit
import gc
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import Any, NoReturn, get_args

from invoke import Context, Exit, Task

from amldask.cli.output import print_json
from amldask.cli.task_help import help_text
from amldask.errors import AmlDaskError, require_linux
from amldask.settings import Settings, Workspace, load_settings, resolve_workspace, values
from amldask.settings.layers import config_file, flag, read_settings

WORKSPACE_KEYS = ("backend", "subscription", "resource_group", "workspace")
REPEATING = ("env", "pip")
INTERRUPTED = 130


@dataclass(frozen=True)
class Flag:
    """A flag that steers one call and is no setting. It takes text, unless it is a switch."""

    help: str
    switch: bool = False


JSON = Flag("Print the result as one JSON object.", switch=True)
ALL = Flag("Every session of yours.", switch=True)


class Failure(AmlDaskError):
    """A task's error, with the part of its JSON result that there is."""

    def __init__(
        self,
        message: str,
        result: Mapping[str, Any] | None = None,
        workspace: Workspace | None = None,
        code: int = 1,
    ) -> None:
        super().__init__(message)
        self.result, self.workspace, self.code = result or {}, workspace, code


def fail(
    failure: Failure, json: bool, chosen: Mapping[str, Any] | None = None, quietly: bool = False
) -> NoReturn:
    """With --json, a failure is one object too."""
    if json:
        workspace = failure.workspace
        with suppress(AmlDaskError):
            workspace = workspace or resolve_workspace(load_settings(**chosen or {}))
        print_json(workspace, {**failure.result, "error": str(failure)})
    raise Exit(None if quietly else f"Error: {failure}", failure.code) from None


class Command(Task):  # type: ignore[type-arg]
    help: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        """Never equal, or Invoke would drop the second `status` of `status down status`."""
        return False

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> Any:
        """Invoke uses the help texts up as it reads them."""
        helps = dict(self.help)
        try:
            arguments = super().get_arguments(ignore_unknown_help)
        finally:
            self.help = helps
        for argument in arguments:
            if argument.name == "tls" and _is_bare(sys.argv):
                argument.kind = bool
            if argument.positional and "--resume" in sys.argv and not _has_positional(sys.argv, arguments):
                argument.default = ""
        return arguments

    __hash__ = Task.__hash__


def _has_positional(words: list[str], arguments: list[Any]) -> bool:
    """Whether a word after the task's name is neither a flag nor its value. Invoke has no optional one."""
    take_values = {flag(argument.name) for argument in arguments if argument.kind is not bool} - {"--script"}
    own = takewhile(lambda word: word != "--", dropwhile(lambda word: word != "run", words))
    return any(not after.startswith("-") and word not in take_values for word, after in pairwise(own))


def _is_bare(words: list[str]) -> bool:
    """Whether --tls stands with no value. Invoke's optional values refuse `run --tls SCRIPT` as ambiguous."""
    following = (after for word, after in pairwise([*words, ""]) if word == "--tls")
    return any(word.lower() not in (*get_args(values.Tls), "true", "false") for word in following)


def command(
    *,
    settings: Iterable[str] = (),
    flags: Mapping[str, Flag] | None = None,
    positional: str | None = None,
    header_of: str | None = None,
    urgent: bool = False,
    linux: bool = False,
) -> Callable[[Callable[..., int | None]], Command]:
    """Declares a task with a flag for each of `settings`, the workspace's keys and `flags`.

    The function is called with the loaded Settings and, by keyword, `flags` (None or False when absent).
    It returns its exit code, or None for success. Its docstring is the task's help.
    Given --session or --all, an `urgent` task runs on its flags alone if the other settings are faulty,
    and is told so by `mistake`. A `linux` task needs a scheduler on this machine.
    `header_of` is the flag that names a script, whose header is one more place of settings.
    """
    keys = [*settings, *WORKSPACE_KEYS]
    own = dict(flags or {})
    fields = Settings.model_fields
    every = {key: Flag(fields[key].description or "", fields[key].annotation is bool) for key in keys}
    on_by_default = [key for key in keys if fields[key].default is True or key == "tls"]
    every |= {f"no_{key}": Flag(f"Turn {flag(key)} off.", switch=True) for key in on_by_default} | own

    def declare(function: Callable[..., int | None]) -> Command:
        def body(context: Context, **given: Any) -> None:
            if positional and given[positional] in ("--help", "-h"):
                print(help_text(task))  # Invoke hands `run --help` to the task as its script.
                raise Exit(code=0)
            spare_the_collector()
            logging.getLogger("urllib3").setLevel(logging.INFO)  # Under `invoke --debug` it logs signed URLs.
            chosen = {key: given[key] for key in keys if given[key] not in (None, False, [])}
            chosen |= {key: False for key in on_by_default if given[f"no_{key}"]}
            json, place = given.get("json", False), {key: given[key] for key in WORKSPACE_KEYS}
            try:
                if context.config.run.dry:
                    raise AmlDaskError("--dry cannot stop this task from acting. Use `render` or --what-if.")
                if linux:
                    require_linux(f"`amldask {task.name.replace('_', '-')}`")
                act = partial(function, **{name: given[name] for name in own})
                script = Path(given[header_of]) if header_of and given[header_of] else None
                if urgent:
                    code = _despite_mistakes(act, chosen, given)
                else:
                    code = act(read_settings(config_file(), chosen, script))
            except AmlDaskError as error:
                fail(error if isinstance(error, Failure) else Failure(str(error)), json, place)
            except KeyboardInterrupt:
                fail(Failure("It was interrupted.", code=INTERRUPTED), json, place, quietly=True)
            except BrokenPipeError:  # The reader, such as `head`, has seen enough.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                raise Exit(code=1) from None
            if code:
                raise Exit(code=code)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            inspect.Parameter(n, kind, default=False if f.switch else None) for n, f in every.items()
        ]
        body.__signature__ = inspect.Signature([inspect.Parameter("context", kind), *parameters])  # type: ignore[attr-defined]
        body.__name__, body.__doc__ = function.__name__, function.__doc__
        task = Command(
            body,
            help={name: each.help for name, each in every.items()},
            positional=[positional] if positional else [],
            iterable=[key for key in keys if key in REPEATING],
            auto_shortflags=False,
        )
        return task

    return declare


def _despite_mistakes(
    act: Callable[..., int | None], chosen: dict[str, Any], given: dict[str, Any]
) -> int | None:
    """A typo in amldask.yaml must not keep nodes billing. As it may name the session, none is guessed."""
    try:
        settings = load_settings(**chosen)
    except AmlDaskError as mistake:
        try:
            settings = Settings.model_validate(chosen)
        except ValueError:
            raise mistake from None
        if not (given["session"] or given["all"]):
            raise AmlDaskError(f"{mistake} Nothing was ended; with --session or --all it would be.") from None
        return act(
            settings, mistake=f"{mistake} Sessions that only the settings lead to were not looked for."
        )
    return act(settings)


def spare_the_collector() -> None:
    """The SDKs make a million objects as they load. Walking them as they do, and at exit, costs a second."""
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)


def script_arguments() -> list[str]:
    """The words after --. Invoke loses their quoting."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


def timeout_seconds(text: str | None, default: float) -> float | None:
    try:
        return default if text is None else values.duration(text)
    except ValueError as error:
        raise AmlDaskError(f"{flag('timeout')}: cannot use the value {text!r}: {error}.") from None
