"""Reads the files that a standalone job has left in the workspace's storage.

The SDK's `jobs.download` holds each file in memory, and takes in any job whose name starts alike. The
rest of that SDK is not loaded either, since it takes 70 MB.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from amldask.backends.azure import storage
from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.arm import Arm, Json
from amldask.backends.azure.history import job_of
from amldask.errors import BackendError
from amldask.model.job import Job
from amldask.node.messages import KEPT_LIST, OUTPUTS

ARTIFACTS = "workspaceartifactstore"
RESTARTS_LIST = re.compile(rf"(retry_\d+/){re.escape(KEPT_LIST)}")
#: Bytes in one request, and entries in one page of a listing.
PIECE = 2 * 2**20
PAGE = 1000
#: Seconds for which a signature is used. It lasts an hour.
SIGNATURE_TIME = 1800.0


class Blob(NamedTuple):
    datastore: str
    name: str
    size: int
    #: Changes whenever its content does.
    etag: str
    modified: float


def mount_of(job: str) -> str:
    """The output in which the job's nodes share `outputs`."""
    return f"azureml://datastores/{storage.DATASTORE}/paths/{_mounted(job)}"


def _mounted(job: str) -> str:
    return f"{storage.FOLDER}/results/{job}/"


class Results:
    """Any thread may use it."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._arm = Arm(access)
        self._workspace = access.workspace.resource_id
        self._containers: dict[str, tuple[float, Any]] = {}
        self._lock = threading.Lock()

    def job(self, name: str) -> Job | None:
        found = self._arm.find(f"{self._workspace}/jobs/{name}")
        return job_of(found) if found else None

    def standalone_jobs(self, labels: dict[str, str]) -> list[Job]:
        """Those with these properties. The newest may be missing."""
        wanted = ",".join(map("=".join, labels.items()))
        pages = self._arm.pages(self._workspace, "jobs", properties=wanted, listViewType="All")
        return [job for page in pages for job in map(job_of, page) if job.script]

    def mount_needs_identity(self) -> bool:
        """Whether the datastore holds no credential, so that mounting it depends on a node's roles."""
        return not _has_credential(self._arm.get(self._datastore_id(storage.DATASTORE))["properties"])

    def uploaded(self, job: str) -> dict[str, Blob]:
        """What Azure ML has kept of the `outputs` in the job's working folder, by path in that.

        After a restart those are in a folder retry_NNN, which our list tells from a script's of that name.
        """
        blobs = self._list(ARTIFACTS, f"ExperimentRun/dcid.{job}/{OUTPUTS}/")
        restarts = sorted(found[1] for found in map(RESTARTS_LIST.fullmatch, blobs) if found)
        latest = restarts[-1] if restarts else ""
        return {name.removeprefix(latest): blob for name, blob in blobs.items() if name.startswith(latest)}

    def mounted(self, job: str) -> dict[str, Blob]:
        """The same for the `outputs` that its nodes shared."""
        return self._list(storage.DATASTORE, f"{_mounted(job)}{OUTPUTS}/")

    def read(self, blob: Blob, start: int = 0) -> Iterator[bytes]:
        """In pieces, all of the version that was listed."""
        for offset in range(start, blob.size, PIECE):
            yield self._piece(blob, offset)

    def _piece(self, blob: Blob, offset: int) -> bytes:
        from azure.core import MatchConditions

        length = min(PIECE, blob.size - offset)
        unchanged = {"etag": blob.etag, "match_condition": MatchConditions.IfNotModified}
        with explained(f"read from the datastore {blob.datastore}"):
            container = self._container(blob.datastore)
            return bytes(container.download_blob(blob.name, offset, length, **unchanged).readall())

    def _list(self, datastore: str, prefix: str) -> dict[str, Blob]:
        with explained(f"list the job's files in the datastore {datastore}"):
            listing = self._container(datastore).list_blobs(prefix, ["metadata"], results_per_page=PAGE)
            return {
                blob.name.removeprefix(prefix): Blob(
                    datastore, blob.name, blob.size, blob.etag, blob.last_modified.timestamp()
                )
                for blob in listing
                if "hdi_isfolder" not in (blob.metadata or {})  # A mount stores a folder as an empty blob.
            }

    def _container(self, datastore: str) -> Any:
        with self._lock:
            expiry, client = self._containers.get(datastore, (0.0, None))
            if time.time() > expiry:
                client = self._connect(datastore)
                self._containers[datastore] = (time.time() + SIGNATURE_TIME, client)
            return client

    def _connect(self, datastore: str) -> Any:
        """As the SDK does: with a signature where the datastore hands one out, or else as the caller."""
        resource_id = self._datastore_id(datastore)
        store = self._arm.get(resource_id)["properties"]
        secrets: Json = {}
        if _has_credential(store):
            expiring = {"expirableSecret": True, "expireAfterHours": 1}
            with suppress(BackendError):
                secrets = self._arm.post(resource_id, "listSecrets", expiring)
        credential = secrets.get("sasToken") or secrets.get("key") or self.access.credential
        url = f"https://{store['accountName']}.blob.{self.access.cloud.storage_suffix}"
        return storage.container(self.access, url, store["containerName"], credential)

    def _datastore_id(self, datastore: str) -> str:
        return f"{self._workspace}/datastores/{datastore}"


def _has_credential(store: Json) -> bool:
    return (store.get("credentials") or {}).get("credentialsType") not in (None, "None")
