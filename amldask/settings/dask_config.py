"""The part of the user's Dask configuration that nodes and the scheduler should share."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

SECRET_LIKE = re.compile(
    r"(?i)secret|passw|token(?!ize)|credential|(^|[-_.])(key|sas|pat|cert|pwd)($|[-_.])|conn.*str|apikey"
)
#: Other sections belong to other tools, which keep their credentials there.
SECTIONS = ("distributed", "array", "dataframe", "optimization", "tokenize", "admin", "logging")
#: These describe this machine, or are set for each session.
LOCAL = re.compile(
    r"distributed\.(comm\.(tls|require-encryption|default-scheme)|scheduler\.(dashboard\.tls|contact-address))"
)
#: Under these the keys are the user's own names, in which _ and - differ.
NAMES = ("environ", "pre-spawn-environ", "resources", "default-task-durations")


def shared_dask_config() -> dict[str, Any]:
    """What differs from Dask's defaults, from files, variables and `dask.config.set`, without any key."""
    import dask.config

    defaults = dict(pair for layer in dask.config.defaults for pair in _leaves(layer))
    shared: dict[str, Any] = {}
    for path, value in _leaves({name: dask.config.config.get(name, {}) for name in SECTIONS}):
        dotted = ".".join(path)
        if defaults.get(path, ...) == value or LOCAL.match(dotted) or SECRET_LIKE.search(dotted):
            continue
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            continue
        table = shared
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value
    return shared


def _leaves(table: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(table, Mapping):
        yield above, table
        return
    for key, value in table.items():
        yield from _leaves(value, (*above, _spelling(str(key), above)))


def _spelling(key: str, above: tuple[str, ...]) -> str:
    """Dask takes worker_ttl for worker-ttl, and lowers the names that come through DASK_* variables."""
    if above and above[-1] in NAMES:
        written = (name.rpartition("__")[2] for name in os.environ if name.startswith("DASK_DISTRIBUTED__"))
        return next((name for name in written if name.lower() == key), key)
    return key if "logging" in above else key.replace("_", "-")
