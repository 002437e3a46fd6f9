"""Whether the caller and a job's nodes can use the workspace's storage, through which the TLS key travels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from amldask.backends.azure import storage
from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.azure.backend import AzureBackend
from amldask.backends.azure.datastores import DATASTORE as DATASTORE_URI
from amldask.backends.azure.refusals import BLOB_ROLE, storage_refusal
from amldask.backends.base import Backend, Compute
from amldask.checks.verdict import Unknown
from amldask.deploy import roles, topology
from amldask.errors import AmlDaskError, BackendError
from amldask.model.spec import JobSpec
from amldask.settings import Workspace
from amldask.software.image.image import HERE

ACCOUNTS = "Microsoft.Storage/storageAccounts"
BLOBS = f"{ACCOUNTS}/blobServices/containers/blobs"
PRIVATE = f"{storage.FOLDER}/private/"
URL = "The storage that shared_path names"
#: By its letter in a signature, what the caller does with a job's private file after reading and listing.
WRITES = {"w": "write", "d": "delete"}


class Kind(NamedTuple):
    """How roles apply to one type of datastore."""

    role: str
    read_action: str
    #: The property that names its container or share, and where those lie under the account.
    field: str
    collection: str


KINDS = {
    "AzureBlob": Kind(BLOB_ROLE, f"{BLOBS}/read", "containerName", "blobServices/default/containers"),
    "AzureDataLakeGen2": Kind(BLOB_ROLE, f"{BLOBS}/read", "filesystem", "blobServices/default/containers"),
    "AzureFile": Kind(
        "Storage File Data Privileged Contributor",
        f"{ACCOUNTS}/fileServices/fileshares/files/read",
        "fileShareName",
        "fileServices/default/fileshares",
    ),
}


class Store(NamedTuple):
    """A datastore that holds no credential, so that whoever uses it signs in as themselves."""

    name: str
    kind: Kind
    account: str
    container: str
    #: The ID of the account's resource group, if the datastore records it.
    group: str = ""


def check_job(backend: Backend, compute: Compute, job: JobSpec) -> None:
    """Raises if the nodes could not get an input or an output, for which Azure ML would fail the job."""
    if any("user_identity" in text for text in job.overrides.values()):  # It then reads as the caller.
        return
    if job.private and (problem := nodes_problem(backend, compute)):
        raise AmlDaskError(
            f"Nodes could not get the job's private file, and so neither its key nor your variables. "
            f"{problem} Or give --no-tls, with which anyone in their network can run code as you."
        )
    if job.settings.environment == HERE and (problem := nodes_problem(backend, compute)):
        raise AmlDaskError(f"Nodes could not get the copy of your environment. {problem}")
    for place, uri in {**job.settings.mounts, **job.settings.outputs}.items():
        if problem := nodes_problem(backend, compute, uri):
            raise AmlDaskError(f"Nodes could not mount {place}. {problem}")


def nodes_problem(backend: Backend, compute: Compute, uri: str = "") -> str:
    """Why these nodes cannot read the datastore of a job's input or output, with the fix.

    Without a `uri`, the datastore is workspaceblobstore. Returns nothing if they can, or if that cannot be
    told. A datastore that holds a credential costs one request in a process.
    """
    if not isinstance(backend, AzureBackend):
        return ""
    try:
        name = _datastore_of(uri, backend.access.workspace)
        store = _identity_store(backend.arm, name) if name else None
        if store is None:
            return ""
        nodes = "serverless compute" if compute.serverless else f"cluster {compute.name}"
        if not compute.has_identity:
            return _lacks_identity(store, nodes, compute.serverless)
        return _lacks_role(backend.arm, store, nodes, principals_of(backend.arm, compute))
    except (BackendError, Unknown):
        return ""


def shared_path_problem(backend: Backend, compute: Compute) -> str:
    """Why these nodes cannot use the URL of a `shared_path`, with the fix. Nothing if that cannot be told.

    A URL is opened as the node's identity, whatever credential the datastore holds.
    """
    if not isinstance(backend, AzureBackend):
        return ""
    nodes = "serverless compute" if compute.serverless else f"cluster {compute.name}"
    try:
        found = _default_datastore(backend.access)
        store = Store(storage.DATASTORE, KINDS["AzureBlob"], found.account_name, found.container_name)
        if not compute.has_identity:
            return _lacks_identity(store, nodes, compute.serverless, URL)
        return _lacks_role(backend.arm, store, nodes, principals_of(backend.arm, compute), URL)
    except (BackendError, Unknown):
        return ""


def check_caller_uses_urls(access: Access) -> None:
    """Raises if storage says that the caller, who opens a `shared_path` as themselves, has no role there."""
    try:
        with explained(f"use shared_path in the datastore {storage.DATASTORE}"):
            found = _default_datastore(access)
            url = f"https://{found.account_name}.blob.{access.cloud.storage_suffix}"
            container = storage.container(access, url, found.container_name, access.credential)
            next(container.list_blobs(f"{storage.FOLDER}/shared/", results_per_page=1).by_page())
    except BackendError as error:
        if BLOB_ROLE in (storage_refusal(error) or ""):
            raise AmlDaskError(str(error)) from None


def check_nodes(arm: Arm, pool: topology.ComputeResource, check_network: Callable[[Json], str]) -> str:
    """Doctor's line on the pool. `check_network` gets the storage account, and judges the way to it."""
    store = _identity_store(arm, storage.DATASTORE)
    nodes = f"cluster {pool.name}"
    if store and not pool.principals:
        raise AmlDaskError(_lacks_identity(store, nodes, serverless=False))
    if store and (problem := _lacks_role(arm, store, nodes, pool.principals)):
        raise AmlDaskError(problem)
    account = arm.get(_own_account_id(arm))
    means = "their identity" if store else "its stored credential"
    return f"Nodes read {storage.DATASTORE} with {means}. {check_network(account)}"


def check_caller(arm: Arm) -> str:
    """Doctor's line on the caller. It lists a folder, and judges writing by the signature or by roles."""
    signature = _list_private_files(arm.access)
    if signature is not None:
        _check_signature(signature)
        return f"You can write and delete in {storage.DATASTORE}, with its stored credential."
    account_id = _own_account_id(arm)
    kind = KINDS["AzureBlob"]
    container = _default_datastore(arm.access).container_name
    permissions = roles.caller_permissions(arm, f"{account_id}/{kind.collection}/{container}")
    lacking = [
        verb for verb in WRITES.values() if not roles.permits(permissions, f"{BLOBS}/{verb}", data=True)
    ]
    if lacking:
        raise AmlDaskError(
            f"You may read {storage.DATASTORE}, but not {' or '.join(lacking)} in it. "
            f"Ask for {BLOB_ROLE} on {short(account_id)}."
        )
    return f"You can write and delete in {storage.DATASTORE}, with your own role."


def _list_private_files(access: Access) -> str | None:
    """Lists as an upload signs in. Returns the signature that it used, or None for the caller's token."""
    try:
        with explained(f"list {PRIVATE} in the datastore {storage.DATASTORE}"):
            found = storage.connection(access)
            credential = found["credential"]
            container = storage.container(access, found["account_url"], found["container_name"], credential)
            next(container.list_blobs(PRIVATE, results_per_page=1).by_page())
    except BackendError as error:
        if storage_refusal(error):  # Storage's 403 is the answer, where Resource Manager's only hides it.
            raise AmlDaskError(str(error)) from None
        raise
    return credential if isinstance(credential, str) else None


def _check_signature(signature: str) -> None:
    """One that lists no permissions is an account key, or has them in a policy of the container."""
    for letters in parse_qs(signature.lstrip("?")).get("sp", []):
        if lacking := [verb for letter, verb in WRITES.items() if letter not in letters]:
            raise AmlDaskError(
                f"The credential of {storage.DATASTORE} may not {' or '.join(lacking)}. Give the datastore "
                "one that may, on its page in the studio."
            )


def _datastore_of(uri: str, workspace: Workspace) -> str:
    """The name of this workspace's datastore that the URI leads to, or nothing."""
    if not uri:
        return storage.DATASTORE
    found = DATASTORE_URI.fullmatch(uri)
    if not found:
        return ""
    if found[1] and Workspace(*found.group(1, 2, 3)).resource_id.lower() != workspace.resource_id.lower():
        return ""
    return found["name"]


def _default_datastore(access: Access) -> Any:
    """The SDK's workspaceblobstore, which `storage.shared` keeps under the same name."""
    with explained(f"find the workspace's datastore {storage.DATASTORE}"):
        return access.once("datastore", lambda: access.ml.datastores.get(storage.DATASTORE))


def _identity_store(arm: Arm, name: str) -> Store | None:
    """The datastore, or None if it holds a credential or is of a type that has no such roles."""
    if name.lower() == storage.DATASTORE:
        found = _default_datastore(arm.access)
        from azure.ai.ml.entities import NoneCredentialConfiguration

        if not isinstance(found.credentials, NoneCredentialConfiguration):
            return None
        return Store(storage.DATASTORE, KINDS["AzureBlob"], found.account_name, found.container_name)
    resource_id = f"{arm.access.workspace.resource_id}/datastores/{name}"
    # `datastores.locate` keeps the same properties under this name.
    fields = arm.access.once(resource_id, lambda: arm.get(resource_id)["properties"])
    kind = KINDS.get(fields.get("datastoreType"))
    if kind is None or (fields.get("credentials") or {}).get("credentialsType") not in (None, "None"):
        return None
    group = ""
    if fields.get("subscriptionId") and fields.get("resourceGroup"):
        group = f"/subscriptions/{fields['subscriptionId']}/resourceGroups/{fields['resourceGroup']}"
    return Store(name, kind, fields["accountName"], fields[kind.field], group)


def _lacks_identity(store: Store, nodes: str, serverless: bool, what: str = "") -> str:
    identity = "the workspace a user-assigned identity" if serverless else "it a managed identity"
    other_way = ", or use a cluster that has one" if serverless else ""
    what = what or f"The datastore {store.name}"
    return (
        f"{what} goes by identity, and {nodes} has none. "
        f"Give {identity} with {store.kind.role} on {store.account}{other_way}."
    )


def principals_of(arm: Arm, compute: Compute) -> list[str]:
    """The object IDs of the nodes' identities, the default one first."""
    workspace_id = arm.access.workspace.resource_id
    if not compute.serverless:
        return topology.ComputeResource(arm.get(f"{workspace_id}/computes/{compute.name}")).principals
    assigned = (arm.get(workspace_id).get("identity") or {}).get("userAssignedIdentities") or {}
    return [identity["principalId"] for identity in assigned.values() if identity.get("principalId")]


def _lacks_role(arm: Arm, store: Store, nodes: str, principals: list[str], what: str = "") -> str:
    """The problem, or nothing if any of the identities may read. Raises Unknown where roles do not decide."""
    if not principals:
        raise Unknown(f"Azure does not say what the identity of {nodes} is.")
    account_id = _account_id(arm, store)
    scope = f"{account_id}/{store.kind.collection}/{store.container}"
    for principal in principals:
        if roles.permits(roles.permissions_of(arm, principal, scope), store.kind.read_action, data=True):
            return ""
    if store.kind.role == BLOB_ROLE and arm.get(account_id)["properties"].get("isHnsEnabled"):
        raise Unknown(f"The identity of {nodes} has no role on {store.account}, but an ACL may admit it.")
    what = what or f"The datastore {store.name}"
    return (
        f"{what} goes by identity, and that of {nodes} may not read it. Run: "
        f'az role assignment create --assignee {principals[0]} --role "{store.kind.role}" '
        f"--scope {account_id}"
    )


def _account_id(arm: Arm, store: Store) -> str:
    if store.group:
        return f"{store.group}/providers/{ACCOUNTS}/{store.account}"
    own = _own_account_id(arm)
    if store.name != storage.DATASTORE and store.account.lower() != short(own).lower():
        raise Unknown(f"The datastore {store.name} does not say in which resource group {store.account} is.")
    return own


def _own_account_id(arm: Arm) -> str:
    workspace = arm.get(arm.access.workspace.resource_id)
    if not workspace["properties"].get("storageAccount"):
        raise Unknown(f"Azure does not say which storage account {workspace['name']} has.")
    return str(workspace["properties"]["storageAccount"])
