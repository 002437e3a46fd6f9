"""The part of the user's Dask configuration that nodes and the scheduler should share."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from amldask.errors import AmlDaskError
from amldask.node.bootstrap import SWITCHED_OFF
from amldask.settings import files
from amldask.settings.sensitive import SECRET_LIKE

#: Other sections belong to other tools, which keep their credentials there.
SECTIONS = ("distributed", "array", "dataframe", "optimization", "tokenize", "admin", "logging")
#: These describe this machine, or are set for each session.
LOCAL = re.compile(
    r"distributed\.(comm\.(tls|require-encryption|default-scheme)|scheduler\.(dashboard\.tls|contact-address))"
    r"|.*logging-file-config"
)
#: Under these the keys are the user's own names, in which _ and - differ.
NAMES = ("environ", "pre-spawn-environ", "resources", "default-task-durations")


def shared_dask_config() -> dict[str, Any]:
    """What differs from Dask's defaults, from files, variables and `dask.config.set`, without any key."""
    import dask.config

    given = list(leaves({name: dask.config.config.get(name, {}) for name in SECTIONS}))
    defaults = dict(pair for layer in dask.config.defaults for pair in leaves(layer))
    if any(value is None and path not in defaults for path, value in given):
        defaults |= leaves(_defaults_of_distributed())
    sections = {path[:depth] for path in defaults for depth in range(len(path))}
    logs_here = bool(local_logging(dask.config.config))
    shared: dict[str, Any] = {}
    for path, value in given:
        dotted = ".".join(path)
        if defaults.get(path, ...) == value or LOCAL.match(dotted) or SECRET_LIKE.search(dotted):
            continue
        is_named = len(path) > 1 and path[-2] in NAMES
        if value is None and not is_named and (path in sections or path not in defaults):
            continue  # A section whose lines are all commented out.
        if dotted in SWITCHED_OFF or (logs_here and "logging" in path):
            continue
        if path[-1] == "preload" and path[1] != "client":
            value = [_preload(dotted, each) for each in ([value] if isinstance(value, str) else value or [])]
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            continue
        table = shared
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value
    return shared


def local_logging(config: Mapping[str, Any]) -> list[str]:
    """The logging settings that name a file, or a class in this folder, which other processes may lack."""
    found = []
    for path, value in leaves(config):
        depth = 2 if path[:1] == ("distributed",) else 1
        key = ".".join(path[:depth])
        name = key.removeprefix("distributed.")
        is_in_entry = name == "logging" and len(path) > depth + 1
        if (name == "logging-file-config" and value) or (is_in_entry and _is_local(path[-1], value)):
            found.append(key)
    return list(dict.fromkeys(found))


def _is_local(key: str, value: Any) -> bool:
    if key in ("class", "()") and isinstance(value, str):
        module = value.partition(".")[0]
        return module not in sys.stdlib_module_names and (
            os.path.isdir(module) or os.path.isfile(f"{module}.py")
        )
    return key == "filename"


def _defaults_of_distributed() -> Any:
    """From its file, since importing it takes half a second."""
    package = find_spec("distributed")
    return yaml.safe_load(Path(str(package and package.origin)).with_name("distributed.yaml").read_bytes())


def _preload(key: str, name: Any) -> Any:
    """A file of this machine travels as its text, which Dask takes too."""
    if not isinstance(name, str) or "\n" in name or "://" in name:
        return name
    path = Path(name if name.endswith(".py") else name.replace(".", "/") + ".py").expanduser()
    if not path.is_file() and not name.endswith(".py"):  # A module that nodes may have.
        return name
    if not path.is_file() and not path.is_absolute():
        raise AmlDaskError(
            f"Dask's setting {key} names {name}, which is not in this folder. Give its full path."
        )
    return f"# A preload.\n{files.read_text(path)}\n" if path.is_file() else name


def leaves(table: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested tables, with its keys as Dask spells them."""
    if not isinstance(table, Mapping):
        yield above, table
        return
    for key, value in table.items():
        yield from leaves(value, (*above, _spelling(str(key), above)))


def _spelling(key: str, above: tuple[str, ...]) -> str:
    """Dask takes worker_ttl for worker-ttl, and lowers the names that come through DASK_* variables."""
    if above and above[-1] in NAMES:
        written = (name.rpartition("__")[2] for name in os.environ if name.startswith("DASK_DISTRIBUTED__"))
        return next((name for name in written if name.lower() == key), key)
    return key if "logging" in above else key.replace("_", "-")
