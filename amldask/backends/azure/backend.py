"""Pools as Azure ML command jobs."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from amldask.backends.azure import compute, datastores, node_logs, storage, vault
from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.arm import Arm
from amldask.backends.base import Compute, Instance, labelled
from amldask.errors import BackendError
from amldask.model.job import Job
from amldask.node.messages import Shared
from amldask.settings import Workspace


class AzureBackend:
    poll_interval = 2.0

    def __init__(self, workspace: Workspace, credential: str = "auto") -> None:
        self.workspace: Workspace | None = workspace
        self.access = Access(workspace, credential)
        self.arm = Arm(self.access)
        self._limited = False

    def limit(self, deadline: float) -> None:
        if deadline < math.inf or self._limited:  # Else a command that needs no Azure would import its SDK.
            self.access.transport.limit(deadline)
            self._limited = True

    def tags(self) -> dict[str, str]:
        return self.arm.get(self.access.workspace.resource_id).get("tags") or {}

    def compute_errors(self, pool: str) -> list[str]:
        return compute.read_errors(self.access, pool)

    def compute(self, pool: str) -> Compute:
        return compute.read_compute(self.access, pool)

    def serverless(self, name: str, size: str | None, spot: bool) -> Compute:
        return compute.read_serverless(self.access, name, size, spot)

    def this_instance(self) -> Instance | None:
        name = os.environ.get("CI_NAME")
        return compute.read_instance(self.access, name) if name else None

    def submit(self, name: str, job_yaml: str) -> Job:
        with explained("submit the job"):
            client = self.access.ml
            from azure.ai.ml import load_job

            job: Any = load_job(io.StringIO(job_yaml), params_override=[{"name": name}])
            job.environment_variables["AMLDASK_NODE_JOB"] = name
            return _job(client.jobs.create_or_update(job))

    def get(self, name: str) -> Job | None:
        try:
            with explained(f"read the job {name}"):
                return _job(self.access.ml.jobs.get(name))
        except BackendError as error:
            if error.status != 404:
                raise
            return None

    def find(self, **properties: str) -> list[Job]:
        return self._list(properties, properties=",".join(map("=".join, properties.items())))

    def find_tagged(self, session: str) -> list[Job]:
        return self._list({"dask_session": session, "dask_role": "worker"}, tag="dask_session")

    def _list(self, labels: dict[str, str], **filters: Any) -> list[Job]:
        with explained(f"list the jobs of workspace {self.access.workspace.name}"):
            # "All" takes in archived jobs, which may still run. Jobs that the SDK cannot parse come as None.
            listed = self.access.ml.jobs.list(**filters, list_view_type="All")  # type: ignore[arg-type]
            return [_job(job) for job in listed if job and labels.items() <= _labels(job).items()]

    def cancel(self, name: str) -> None:
        with explained(f"cancel the job {name}"):
            self.access.ml.jobs.begin_cancel(name, polling=False)

    def log_files(self, name: str) -> dict[str, str]:
        with explained(f"find the logs of the job {name}"):
            files = self._details(name).log_files or {}
        return node_logs.places(files)

    def read_log(self, place: str, start: int) -> Iterator[bytes]:
        return node_logs.read(self.access, place, start)

    def failure(self, name: str) -> str:
        with explained(f"read why the job {name} failed"):
            error = getattr(self._details(name).error, "error", None)
            return f"{error.code}: {error.message}" if error else ""

    def _details(self, name: str) -> Any:
        # The public calls show the first node only, or refuse a running job.
        return self.access.ml.jobs._runs_operations.get_run_details(name)

    def shared_storage(self, owner: str) -> Shared:
        return storage.shared(self.access, owner)

    def data_storage(self, source: str) -> Shared:
        return datastores.locate(self.arm, source)

    def find_upload(self, name: str, size: int) -> str | None:
        return storage.find(self.access, name, size)

    def upload(self, name: str, file: Path, progress: Callable[[int], None]) -> str:
        return storage.upload(self.access, name, file, progress)

    def upload_code(self, folder: Path) -> str:
        return storage.upload_code(self.access, folder)

    def store_private_file(self, name: str, content: bytes) -> str:
        return storage.store_private_file(self.access, name, content)

    def delete_private_files(self, prefixes: Collection[str], rendered: Collection[str]) -> None:
        storage.delete_private_files(self.access, prefixes, rendered)

    def put_secret(self, name: str, value: str) -> str:
        return vault.put_secret(self.access, name, value)

    def delete_secret(self, name: str) -> None:
        vault.delete_secret(self.access, name)


def _labels(job: Any) -> dict[str, Any]:
    """Where a tag and a property differ, the property, which nobody can edit."""
    return {**(job.tags or {}), **(job.properties or {})}


def _job(job: Any) -> Job:
    created = getattr(job.creation_context, "created_at", None)
    status = str(getattr(job.status, "value", job.status) or "Unknown")
    nodes = str(getattr(getattr(job, "resources", None), "instance_count", None))
    found = labelled(
        job.name,
        status,
        int(nodes) if nodes.isdecimal() else 1,
        _labels(job),
        created and created.timestamp(),
    )
    found.link = job.studio_url
    found.private_file = str(getattr((getattr(job, "inputs", None) or {}).get("private_file"), "path", ""))
    return found
