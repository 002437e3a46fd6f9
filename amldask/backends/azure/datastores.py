"""Follows a data asset or a datastore path to the container and the folder that hold its files."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote

from amldask.backends.azure import storage
from amldask.backends.azure.access import Cloud
from amldask.backends.azure.arm import Arm, Json
from amldask.errors import AmlDaskError, excerpt
from amldask.node.messages import Shared
from amldask.settings import Workspace

ASSET = re.compile(r"azureml:(?P<name>\w[\w.-]*)(?::(?P<version>\w[\w.-]*)|@latest)?", re.ASCII)
DATASTORE = re.compile(
    r"azureml://(?:subscriptions/([\w-]+)/resourcegroups/([\w().-]+)/"
    r"(?:providers/Microsoft\.MachineLearningServices/)?workspaces/([\w-]+)/)?"
    r"datastores/(?P<name>[\w-]+)/paths(?P<path>/.*)?",
    re.IGNORECASE,
)
HOST = r"(?P<account>[a-z0-9]+)\.(?:blob|dfs)\.(?P<suffix>[\w.-]+)"
STORAGE_URLS = (
    re.compile(rf"(?:abfss|wasbs)://(?P<container>[\w$-]+)@{HOST}(?P<path>/.*)?"),
    re.compile(rf"https://{HOST}/(?P<container>[\w$-]+)(?P<path>/.*)?"),
)
#: By the kinds of datastore that adlfs reaches, the field that names the container.
CONTAINER_FIELDS = {"AzureBlob": "containerName", "AzureDataLakeGen2": "filesystem"}
USE_A_MOUNT = "Put it in `mounts` or `outputs`, and open its files by that place inside tasks."


class StorageLocation(NamedTuple):
    account: str
    container: str
    path: str


def locate(arm: Arm, source: str) -> Shared:
    """The `az://` URL of a source that `mounts` or `outputs` could name, and fsspec's options for it."""
    asset = ASSET.fullmatch(source)
    uri = _asset_uri(arm, asset["name"], asset["version"]) if asset else source
    location = _location(arm, uri)
    parts = [part for part in unquote(location.path).split("/") if part not in ("", ".")]
    if any(part == ".." or re.search(r"[?#]|::", part) for part in parts):
        raise AmlDaskError(
            f"data_path has no URL for {excerpt(uri.partition('?')[0])}, since its path has `..`, `?`, `#` "
            f"or `::`. {USE_A_MOUNT}"
        )
    _check_account(arm, source, location.account)
    return storage.in_container(arm.access, location.account, location.container, parts)


def _location(arm: Arm, uri: str) -> StorageLocation:
    if found := DATASTORE.fullmatch(uri):
        workspace = Workspace(*found.group(1, 2, 3)) if found[1] else arm.access.workspace
        store = _datastore(arm, workspace, found["name"])
        kind = store.get("datastoreType")
        if kind not in CONTAINER_FIELDS:
            raise AmlDaskError(
                f"data_path has no URL for the datastore {found['name']}, which is {kind} and not Blob or "
                f"Data Lake Gen2 storage. {USE_A_MOUNT}"
            )
        return StorageLocation(store["accountName"], store[CONTAINER_FIELDS[kind]], found["path"] or "")
    for pattern in STORAGE_URLS:
        found = pattern.fullmatch(uri)
        if found and found["suffix"] == arm.access.cloud.storage_suffix:
            return StorageLocation(found["account"], found["container"], found["path"] or "")
    raise AmlDaskError(
        f"data_path has no URL for {excerpt(uri)}, which is no datastore path, data asset of this workspace, "
        f"or Blob or Data Lake Gen2 address. {USE_A_MOUNT}"
    )


def _check_account(arm: Arm, source: str, account: str) -> None:
    """Outside the public cloud a URL names no account, and nodes are set up for the workspace's alone."""
    if arm.access.cloud.storage_suffix == Cloud.storage_suffix:
        return
    if account != _datastore(arm, arm.access.workspace, storage.DATASTORE)["accountName"]:
        raise AmlDaskError(
            f"data_path has no URL for {excerpt(source)}: outside Azure's public cloud it reaches only the "
            f"workspace's own storage account, not {account}. Use an abfs:// URL, with account_name and "
            "account_host in `storage_options`."
        )


def _asset_uri(arm: Arm, name: str, version: str | None) -> str:
    """The latest version is asked for each time, since a new one may have been registered."""
    asset = f"{arm.access.workspace.resource_id}/data/{name}"
    missing = f"The workspace {arm.access.workspace.name} has no data asset {name}"
    if version is None:
        container = arm.find(asset)
        version = container["properties"].get("latestVersion") if container else None
    if version is None:
        raise AmlDaskError(f"{missing}. `az ml data list` shows those that it has.")
    fix = f"`az ml data list --name {name}` shows its versions."
    return _properties(arm, f"{asset}/versions/{version}", f"{missing}:{version}. {fix}")["dataUri"]


def _datastore(arm: Arm, workspace: Workspace, name: str) -> Json:
    missing = f"The workspace {workspace.name} has no datastore {name}."
    fix = "`az ml datastore list` shows those that it has."
    return _properties(arm, f"{workspace.resource_id}/datastores/{name}", f"{missing} {fix}")


def _properties(arm: Arm, resource_id: str, if_missing: str) -> Json:
    """Those of a resource whose location cannot be changed, so it is read once."""

    def read() -> Json:
        resource = arm.find(resource_id)
        if resource is None:
            raise AmlDaskError(if_missing)
        return resource["properties"]

    return arm.access.once(resource_id, read)
