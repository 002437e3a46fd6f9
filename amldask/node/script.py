"""Runs the user's script as `python SCRIPT` would, but keeps its Dask work on the nodes that are paid for."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import traceback
from functools import wraps
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, Callable  # noqa: UP035

from . import dask_internals
from .imports import add_folders
from .key import client_settings
from .life import mark_as_dasks
from .messages import FOLDER_ANNOTATION

#: Gets each client of the pool just before Dask sets it up.
OnClient = Callable[[Any], None]
#: Has a standalone job's script write where it stands. No program is likely to use it otherwise.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3


def client_variables(address: str, key: str | None) -> dict[str, str]:
    """With these, a plain `Client()` joins that scheduler instead of starting a cluster of its own."""
    return {"DASK_SCHEDULER_ADDRESS": address, **client_settings(key)}


def set_path(script: str, folders: list[str]) -> None:
    """The modules of a package are not meant to be imported by their own names, as Python's own are."""
    beside = os.path.dirname(os.path.realpath(script))
    in_package = os.path.exists(os.path.join(beside, "__init__.py"))
    add_folders([beside] * in_package + folders)
    sys.path[:0] = [beside] * (not in_package)


def run(script: str, arguments: list[str], folders: list[str], on_client: OnClient) -> None:
    """`folders` go on the import path. It exits as the script does."""
    set_path(script, folders)
    if "distributed" in sys.modules:
        watch_clients(sys.modules["distributed"], on_client)
    else:  # The script may set variables that Dask reads as it is imported.
        sys.meta_path.insert(0, OnImport(on_client))  # type: ignore[arg-type]
    sys.argv[:] = [script, *arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    try:
        with open(script, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # Without this function's.
        hook = traceback.print_exception if sys.excepthook is sys.__excepthook__ else sys.excepthook
        hook(type(error), error, frames)
        sys.exit(1)


def name_working_folder(client: Any) -> None:
    """Has a standalone job's tasks start where the script is when it submits them."""
    import dask

    dask_internals.around_submitting(client, lambda: dask.annotate(**{FOLDER_ANNOTATION: os.getcwd()}))


def in_job() -> None:
    """As the script of a standalone job, which its launcher watches for signs of life."""
    faulthandler.register(STACK_SIGNAL, os.dup(2), all_threads=True)

    def on_client(client: Any) -> None:
        name_working_folder(client)
        dask_internals.on_client_threads(client, mark_as_dasks)  # What they do is no sign of life.

    main(on_client)


def main(on_client: OnClient) -> None:
    run(sys.argv[2], sys.argv[3:], json.loads(sys.argv[1]), on_client)


class OnImport:
    def __init__(self, on_client: OnClient) -> None:
        self.on_client = on_client

    def find_spec(self, name: str, *_: Any) -> Any:
        found: Any = PathFinder.find_spec(name) if name == "distributed" else None
        if found and found.loader:
            load = found.loader.exec_module

            def load_and_watch(module: ModuleType) -> None:
                load(module)
                watch_clients(module, self.on_client)

            found.loader.exec_module = load_and_watch
        return found


def watch_clients(distributed: Any, on_client: OnClient) -> None:
    from inspect import signature

    connect, start_local = distributed.Client.__init__, distributed.LocalCluster.__init__
    own = set(signature(connect).parameters)

    @wraps(connect)
    def client(self: Any, address: Any = None, *more: Any, **options: Any) -> None:
        if address is None and (sizes := sorted(options.keys() - own)):
            _say(f"Client() uses the pool, so it ignores {', '.join(sizes)}. Size the pool with --nodes.")
            options = {name: value for name, value in options.items() if name in own}
        if address in (None, os.environ.get("DASK_SCHEDULER_ADDRESS")) and "scheduler_file" not in options:
            on_client(self)
        connect(self, address, *more, **options)

    @wraps(start_local)
    def local_cluster(self: Any, *arguments: Any, **options: Any) -> None:
        _say(
            "Warning: the script starts a LocalCluster, which computes on this machine while the pool's "
            "nodes bill. To use the pool, call Client() with no cluster."
        )
        start_local(self, *arguments, **options)

    distributed.Client.__init__, distributed.LocalCluster.__init__ = client, local_cluster


def _say(message: str) -> None:
    print("amldask:", message, file=sys.stderr, flush=True)
