"""The public names inside a standalone job, where there may be nothing installed but Dask."""

from __future__ import annotations

import json
import os
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

from distributed import Client

from amldask.errors import AmlDaskError, BackendError
from amldask.node import shared
from amldask.node.messages import STANDALONE_VARIABLE, Shared
from amldask.session import places

#: Seconds for a worker that is starting again.
RESTART = 60


class JobClient(Client):
    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Every worker had joined before the script started, so a wait for more must end."""
        return super().wait_for_workers(n_workers, timeout or RESTART)


def connect(session: str | None = None, **options: Any) -> Client:
    if session not in (None, json.loads(os.environ["AMLDASK_NODE_SPEC"])["session"]):
        raise AmlDaskError(f"A submitted script reaches only its own job, not {session}. Call connect().")
    return JobClient(os.environ[STANDALONE_VARIABLE], **options)


def shared_path(name: str | os.PathLike[str]) -> str:
    if not (given := os.environ.get(shared.VARIABLE)):
        raise AmlDaskError("This job has no shared_path. Write to a place that its `outputs` setting names.")
    try:
        return shared.locate(json.loads(given), name)
    except (ValueError, OSError) as error:
        raise AmlDaskError(str(error)) from None


def data_path(path: str | os.PathLike[str]) -> str:
    """A place is mounted on every node, the script's too, so it is its own path."""
    text = places.checked(path)
    reference = places.reference_in(text)
    root = places.Root(reference, _look_up(reference)) if reference else places.on_this_node(text)
    return root.locate(text)


@cache
def _look_up(reference: str) -> Shared:
    """Asks Azure as the job's identity, which needs amldask's own dependencies."""
    if json.loads(os.environ[places.SPEC_VARIABLE])["local"]:
        raise places.needs_workspace(reference)
    fix = "Put it in `mounts`, and give data_path that place."
    try:
        for module in ("azure.identity", "azure.mgmt.resource.deployments"):
            import_module(module)
        from amldask.backends.azure.backend import AzureBackend
        from amldask.settings import Workspace
    except ImportError as error:
        raise AmlDaskError(f"This job lacks {error.name}, so it cannot look up {reference}. {fix}") from None
    parts = (
        os.environ[f"AZUREML_ARM_{part}"] for part in ("SUBSCRIPTION", "RESOURCEGROUP", "WORKSPACE_NAME")
    )
    try:
        return AzureBackend(Workspace(*parts), "managed-identity").data_storage(reference)
    except BackendError as error:
        raise AmlDaskError(f"This job's identity cannot look up {reference}. {fix} {error}") from None


class AMLCluster:
    def __new__(cls, *arguments: Any, **settings: Any) -> NoReturn:
        raise AmlDaskError(
            "A submitted script has its cluster already, and AMLCluster would buy another. Call "
            "amldask.connect(), and size the job with --nodes."
        )
