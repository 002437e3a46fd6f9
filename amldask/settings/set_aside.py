"""Dask's settings that would end a worker or the scheduler, or stop one from starting, and so do not apply.

The scheduler and local nodes read the user's files and variables themselves, so leaving a setting out of
what they are sent is not enough: variables overrule it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from amldask.node import plain_logging
from amldask.node.bootstrap import SWITCHED_OFF, switch_off
from amldask.settings.dask_config import leaves, local_logging

IDLE = "distributed.scheduler.idle-timeout"
#: It would fail the tasks of a session whose nodes are queued or asleep. A standalone job honours it.
NO_WORKERS = "distributed.scheduler.no-workers-timeout"
#: For each setting, what takes its place.
INSTEAD = {
    "distributed.worker.lifetime.duration": "use --lifetime",
    IDLE: "use --idle-timeout",
    NO_WORKERS: "tasks wait for nodes; use --lifetime or --budget to bound that",
    "distributed.admin.pdb-on-err": "there is no terminal; see `amldask logs`",
}
FOR_SESSION = (*SWITCHED_OFF, NO_WORKERS)
LOGGING_VARIABLE = re.compile(r"(?i)DASK_(DISTRIBUTED__)?LOGGING(__.*|[-_]FILE[-_]CONFIG)?")
ASSIGNMENT = re.compile(r"\b(DASK_\w+)=[\"']?([^\s\"';]+)")


def notice(env: Mapping[str, str], prologue: Sequence[str], honoured: Collection[str] = ()) -> str | None:
    """The line that names what is set aside, if the user has set any of it."""
    import dask.config

    exported = dict(ASSIGNMENT.findall("\n".join(prologue)))
    given = dask.config.merge(dask.config.config, _read(env, _named_paths(env)))
    values = {".".join(path): value for path, value in leaves(dask.config.merge(given, _read(exported)))}
    found = [
        f"{key} ({instead})" for key, instead in INSTEAD.items() if values.get(key) and key not in honoured
    ]
    found += [f"{key} (it needs files of this machine; see `amldask logs`)" for key in local_logging(given)]
    return f"Dask settings that are set aside on the cluster: {', '.join(found)}." if found else None


def for_scheduler(variables: Mapping[str, str]) -> dict[str, str]:
    """These variables, changed so that a session's scheduler takes none of the settings."""
    changed = for_this_machine(variables)
    switch_off(FOR_SESSION, changed)
    return changed


def for_job(env: Mapping[str, str]) -> dict[str, str]:
    """The user's variables for a job, without logging that could stop its nodes from starting."""
    logging = {name: value for name, value in env.items() if LOGGING_VARIABLE.fullmatch(name)}
    return _without_logging(env) if logging and local_logging(_read(logging)) else dict(env)


def for_this_machine(variables: Mapping[str, str]) -> dict[str, str]:
    """These variables, changed so that a process in another folder opens none of the user's log files."""
    import dask.config

    paths = [*dask.config.paths, os.path.expanduser("~/.config/dask"), *_named_paths(variables)]
    config = _read(variables, paths)
    if not local_logging(config):
        return dict(variables)
    changed = _without_logging(variables)
    if "logging-file-config" in (_read({}, paths).get("distributed") or {}):
        changed["DASK_DISTRIBUTED__LOGGING_FILE_CONFIG"] = str(Path(__file__).with_name("logging.ini"))
    else:  # Where `distributed` has this section, Dask ignores the logging settings at the top level.
        section = (config.get("distributed") or {}).get("logging") or {}
        changed["DASK_DISTRIBUTED__LOGGING"] = ascii(_to_stderr(section))
    return changed


def _to_stderr(section: Mapping[str, Any]) -> dict[str, Any]:
    """Gives local handlers, formatters and filters a plain factory, as a variable cannot remove a table."""
    changed = dict(section)
    for table in ("handlers", "formatters", "filters"):
        for name, entry in (section.get(table) or {}).items():
            if local_logging({"logging": {table: entry}}):
                changed[table] = changed[table] | {name: {"()": f"{plain_logging.__name__}.{table}"}}
                changed["disable_existing_loggers"] = False
    return changed


def _without_logging(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not LOGGING_VARIABLE.fullmatch(name)}


def _named_paths(variables: Mapping[str, str]) -> list[str]:
    return [variables[name] for name in ("DASK_ROOT_CONFIG", "DASK_CONFIG") if name in variables]


def _read(variables: Mapping[str, str], paths: Sequence[str] = ()) -> dict[str, Any]:
    """What Dask makes of these variables and files."""
    import dask.config

    return dask.config.collect(paths=list(paths), env=variables)
