"""Workspaces that a template made: the names that they hold, and running jobs in one."""

import dataclasses

from tests.standin import resources, storage
from tests.standin.resources import GROUP_PATH, ML, children, provider
from tests.standin.server import LOCATION, WORKSPACE, WORKSPACE_ID, Refusal, route, setup
from tests.standin.workspace import check_subscription_role

DEPLOYED = f"{GROUP_PATH}/providers/{ML}/(?!{WORKSPACE}\\b)[^/]+"
JOBS = f"(/history/v1.0|)({DEPLOYED})(/(?:jobs|runs|environments|codes|datastores).*)"
REDUNDANCIES = ("LRS", "ZRS", "GRS", "GZRS", "RAGRS", "RAGZRS")


@setup
def workspaces(azure):
    azure.deleted_workspaces = set()
    #: The ID of the deployed workspace that takes jobs.
    azure.serving = None
    #: The redundancies of storage that the region has. One with no pair has none that is geographic.
    azure.redundancies = list(REDUNDANCIES)


@provider(ML)
def put_workspace(azure, new, old):
    if new["name"] in azure.deleted_workspaces:
        raise Refusal(400, "BadRequest", "Soft-deleted workspace exists. Please purge or recover it.")
    new["properties"]["discoveryUrl"] = f"{azure.url}/discovery"


@provider("Microsoft.Storage/storageAccounts")
def put_account(azure, new, old):
    sku = new.get("sku", {}).get("name", "Standard_LRS")
    if not old and sku.removeprefix("Standard_") not in azure.redundancies:
        raise Refusal(400, "RedundancyConfigurationNotAvailableInRegion", f"{sku} is not available here.")
    check_global_name(azure, new, old)


@route("GET", "/subscriptions/[^/]+/providers/Microsoft.Storage/skus")
def storage_skus(azure, request):
    check_subscription_role(azure)
    offers = [(LOCATION, kind) for kind in azure.redundancies] + [("eastus", kind) for kind in REDUNDANCIES]
    common = {"resourceType": "storageAccounts", "kind": "StorageV2", "restrictions": []}
    return {"value": [common | {"name": f"Standard_{kind}", "locations": [place]} for place, kind in offers]}


@provider("Microsoft.ContainerRegistry/registries")
def check_global_name(azure, new, old):
    if not old and any(key.endswith(f"/{new['type']}/{new['name']}".lower()) for key in azure.resources):
        raise Refusal(409, "NameAlreadyTaken", f"The name {new['name']} is already taken.")


def serve(azure, workspace_id):
    """Runs jobs on this workspace's computes. `NAME-identity` signs in as a compute's own principal."""
    azure.serving = workspace_id
    azure.workspace["properties"] = resources.get(azure, workspace_id)["properties"]
    azure.workspace["identity"] = resources.get(azure, workspace_id)["identity"]
    azure.identity_datastore = azure.workspace["properties"].get("systemDatastoresAuthMode") == "identity"
    azure.computes = {each["name"]: each for each in children(azure, workspace_id, "computes")}


@route("GET", f"({DEPLOYED})/datastores/({storage.DATASTORE})")
def default_datastore(azure, request, workspace_id, name):
    """Every deployed workspace has one, served or not. They share the stand-in's one container."""
    found = storage.datastore(azure, request, name)
    by_identity = (
        resources.get(azure, workspace_id)["properties"].get("systemDatastoresAuthMode") == "identity"
    )
    found["properties"]["credentials"] = {"credentialsType": "None" if by_identity else "AccountKey"}
    return found


@route("POST", f"{DEPLOYED}/datastores/{storage.DATASTORE}/listSecrets")
def default_datastore_secrets(azure, request):
    return storage.secrets(azure, request)


@route("GET", JOBS)
@route("PUT", JOBS)
@route("POST", JOBS)
def jobs(azure, request, service, workspace_id, rest):
    """The jobs API knows one workspace, so it stands for the one that is served."""
    if workspace_id != azure.serving:
        raise Refusal(404, "ResourceNotFound", f"The resource {request.path} was not found.")
    fields = resources.get(azure, workspace_id)["properties"]
    storage = resources.get(azure, fields["storageAccount"])["properties"]
    keyless = storage.get("allowSharedKeyAccess") is False
    if keyless and request.method == "PUT" and fields.get("systemDatastoresAuthMode") != "identity":
        raise Refusal(403, "KeyBasedAuthenticationNotPermitted", "The datastore uses the account's key.")
    return azure._handle(dataclasses.replace(request, path=service + WORKSPACE_ID + rest))
