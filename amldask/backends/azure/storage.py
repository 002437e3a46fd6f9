"""The workspace's own blob storage: uploads for jobs, and the place that `shared_path` names."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import nullcontext, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from amldask.backends.azure.access import Access, Cloud, explained
from amldask.backends.base import RENDERED_FILE
from amldask.concurrency import in_thread
from amldask.errors import Late
from amldask.node.messages import Shared

DATASTORE, FOLDER = "workspaceblobstore", "amldask"
BLOCK = 4 * 2**20
CODE_TIMEOUT = 600.0
#: Anyone may have made a job that looks like ours, so no other input is ever deleted.
UPLOADED_BY_AZ = re.compile(rf"/datastores/{DATASTORE}/paths/(LocalUpload/\w+/{re.escape(RENDERED_FILE)})$")


def shared(access: Access, owner: str) -> Shared:
    with explained(f"find the workspace's datastore {DATASTORE}"):
        store = access.once("datastore", lambda: access.ml.datastores.get(DATASTORE))
    return in_container(access, store.account_name, store.container_name, [FOLDER, _shared(owner)])


def in_container(access: Access, account: str, container: str, parts: list[str]) -> Shared:
    """`az://`, since pandas would hand `abfs://` to Arrow's own client, which signs in differently."""
    # With its cache, adlfs shows a folder as it was before another machine wrote to it.
    options: dict[str, Any] = {"use_listings_cache": False}
    suffix = access.cloud.storage_suffix
    place = f"{container}@{account}.dfs.{suffix}"
    if suffix != Cloud.storage_suffix:  # adlfs reads an account from a URL only in the public cloud.
        place = container
        options |= {"account_name": account, "account_host": f"{account}.blob.{suffix}"}
    return Shared(root="/".join([f"az://{place}", *parts]), options=options)


def shared_folder(owner: str) -> str:
    """The same place, as a job's output names it."""
    return _uri(_shared(owner) + "/")


def _shared(owner: str) -> str:
    return f"shared/{re.sub('[@+]', '-', owner)}"


def find(access: Access, name: str, size: int) -> str | None:
    from azure.core.exceptions import ResourceNotFoundError

    with explained(f"look in the datastore {DATASTORE}"):
        blob = _blob(access, name)
        with suppress(ResourceNotFoundError):
            return _uri(name) if blob.get_blob_properties().size == size else None
    return None


def upload(access: Access, name: str, file: Path, progress: Callable[[int], None]) -> str:
    """Storage shows a blob only once all its blocks are there."""
    with explained(f"upload to the datastore {DATASTORE}"), open(file, "rb") as data:
        _blob(access, name).upload_blob(
            data, overwrite=True, max_concurrency=4, progress_hook=lambda sent, _: progress(sent)
        )
    return _uri(name)


def store_private_file(access: Access, name: str, content: bytes) -> str:
    with explained(f"store the job's private file in the datastore {DATASTORE}"):
        blob = _blob(access, name)
        if not blob.exists():
            blob.upload_blob(content, overwrite=True)
    return _uri(name)


def delete_private_files(access: Access, prefixes: Collection[str], rendered: Collection[str]) -> None:
    from azure.core.exceptions import ResourceNotFoundError

    with explained(f"delete the session's private files from the datastore {DATASTORE}"):
        client = _container(access)
        names = [found[1] for found in map(UPLOADED_BY_AZ.search, rendered) if found]
        for prefix in prefixes:
            names += [blob.name for blob in client.list_blobs(f"{FOLDER}/{prefix}")]
        for name in names:
            with suppress(ResourceNotFoundError):
                client.delete_blob(name)


def upload_code(access: Access, folder: Path) -> str:
    """Apart from the job, so that an upload which is given up can submit nothing later."""
    with explained("upload the job's code"):
        # Only with its progress bar does the SDK notice that a file failed. Without, it waits for ever.
        client = access.ml_client(show_progress=True)
        from azure.ai.ml.entities._assets import Code

        # The bar has colours and redraws itself, so it is only for a terminal.
        with nullcontext() if sys.stderr and sys.stderr.isatty() else redirect_stderr(io.StringIO()):
            uploading = in_thread(lambda: client._code.create_or_update(Code(path=folder)))
            if not futures.wait([uploading], seconds := min(CODE_TIMEOUT, access.transport.left)).done:
                raise Late(f"it took more than {seconds:.0f} s")
        return f"azureml:{uploading.result().id}"


def _uri(name: str) -> str:
    return f"azureml://datastores/{DATASTORE}/paths/{FOLDER}/{name}"


def _blob(access: Access, name: str) -> Any:
    return _container(access).get_blob_client(f"{FOLDER}/{name}")


def connection(access: Access) -> dict[str, Any]:
    """The datastore's place and credential, as the SDK's own uploads have them."""
    datastores = access.ml.datastores
    from azure.ai.ml._artifacts._artifact_utilities import get_datastore_info

    return dict(get_datastore_info(datastores, DATASTORE))


def _container(access: Access) -> Any:
    store = connection(access)
    return container(access, store["account_url"], store["container_name"], store["credential"])


def container(access: Access, account_url: str, name: str, credential: Any) -> Any:
    """A client with our deadlines, which the SDK's own lack."""
    from azure.storage.blob import ContainerClient, ExponentialRetry

    return ContainerClient(
        account_url,
        name,
        credential=credential,
        transport=access.transport,
        retry_policy=ExponentialRetry(
            initial_backoff=0, increment_base=2, retry_total=3, random_jitter_range=0
        ),
        max_single_put_size=BLOCK,
        max_block_size=BLOCK,
    )
