"""Reads the files that a standalone job has left in the workspace's storage.

The SDK's `jobs.download` holds each file in memory, and takes in any job whose name starts alike.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from amldask.backends.azure import storage
from amldask.backends.azure.access import Access, explained
from amldask.node.messages import OUTPUTS

ARTIFACTS = "workspaceartifactstore"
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
        self._containers: dict[str, tuple[float, Any]] = {}
        self._lock = threading.Lock()

    def mount_needs_identity(self) -> bool:
        """Whether the datastore holds no credential, so that mounting it depends on a node's roles."""
        with explained(f"find the workspace's datastore {storage.DATASTORE}"):
            store = self.access.once("datastore", lambda: self.access.ml.datastores.get(storage.DATASTORE))
        return not store.credentials or str(store.credentials.type).lower().endswith("none")

    def uploaded(self, job: str) -> dict[str, Blob]:
        """What Azure ML has kept of the `outputs` in the job's working folder, by path in that."""
        return self._list(ARTIFACTS, f"ExperimentRun/dcid.{job}/{OUTPUTS}/")

    def mounted(self, job: str) -> dict[str, Blob]:
        """The same for the `outputs` that its nodes shared."""
        return self._list(storage.DATASTORE, f"{_mounted(job)}{OUTPUTS}/")

    def read(self, blob: Blob, start: int = 0) -> Iterator[bytes]:
        """In pieces, all of the version that was listed."""
        from azure.core import MatchConditions

        for offset in range(start, blob.size, PIECE):
            with explained(f"read from the datastore {blob.datastore}"):
                piece = self._container(blob.datastore).download_blob(
                    blob.name,
                    offset,
                    min(PIECE, blob.size - offset),
                    etag=blob.etag,
                    match_condition=MatchConditions.IfNotModified,
                )
                data = piece.readall()
            yield data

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
                client = storage.container(self.access, datastore)
                self._containers[datastore] = (time.time() + SIGNATURE_TIME, client)
            return client
