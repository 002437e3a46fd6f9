"""Any resource by its ID, roles, and long-running operations. A PUT replaces; `@provider` adds the rest."""

import copy
import fnmatch
import itertools
import json
import re
import uuid

from amldask.assets import asset_folder
from tests.standin import policy
from tests.standin.server import GROUP, GROUP_ID, LOCATION, TENANT, WORKSPACE, Refusal, route, setup

GROUP_PATH = "/subscriptions/[^/]+/resourceGroups/[^/]+"
AUTHORIZATION = "/providers/Microsoft.Authorization"
#: The SDKs wait this long between polls, in place of their own seconds.
SOON = {"retry-after-ms": "1"}
PROVIDERS = {}
#: The types that a GET shows as they are stored.
PLAIN = (
    "ContainerRegistry/registries|Storage/storageAccounts|OperationalInsights/workspaces|Insights/components|"
    "ManagedIdentity/userAssignedIdentities|"
    "Network/(?:routeTables|privateEndpoints|privateDnsZones|networkInterfaces)"
)

ROLE_IDS = json.loads((asset_folder("bicep") / "roles.json").read_text())
ML, SECRETS = "Microsoft.MachineLearningServices/workspaces", "Microsoft.KeyVault/vaults/secrets"
ROLES = {
    "acrPull": {"actions": ["Microsoft.ContainerRegistry/registries/pull/read"]},
    "acrPush": {
        "actions": [f"Microsoft.ContainerRegistry/registries/{a}" for a in ("pull/read", "push/write")]
    },
    "contributor": {"actions": ["*"], "notActions": ["Microsoft.Authorization/*/Write"]},
    "dataScientist": {
        "actions": [f"{ML}/read", *(f"{ML}/*/{verb}" for verb in ("read", "write", "delete", "action"))],
        "notActions": [
            f"{ML}/computes/write",
            f"{ML}/computes/delete",
            f"{ML}/computes/listKeys/action",
            f"{ML}/listKeys/action",
        ],
    },
    "keyVaultSecretsOfficer": {"actions": [], "dataActions": [f"{SECRETS}/*"]},
    "keyVaultSecretsUser": {"actions": [], "dataActions": [f"{SECRETS}/getSecret/action"]},
    "reader": {"actions": ["*/read"]},
    "storageBlobDataContributor": {"actions": [], "dataActions": ["Microsoft.Storage/*/blobs/*"]},
    "storageFileDataPrivilegedContributor": {"actions": [], "dataActions": ["Microsoft.Storage/*/files/*"]},
}


@setup
def store(azure):
    #: By ID in lower case.
    azure.resources = {}
    azure.operations = {}
    #: What the caller may do, by scope. The longest scope that holds a resource decides.
    azure.permissions = {"": {"actions": ["*"], "dataActions": ["*"]}}
    #: Errors that the writing of a resource ends in, by a pattern of its ID.
    azure.broken = {}
    azure.serial = itertools.count(1)
    azure.resources[GROUP_ID.lower()] = {"id": GROUP_ID, "name": GROUP, "location": LOCATION}


def provider(kind):
    """Registers `function(azure, new, old)`, which may change or refuse `new`. False stores nothing."""

    def register(function):
        PROVIDERS[kind.lower()] = function
        return function

    return register


def kind_of(resource_id):
    namespace, *rest = resource_id.rpartition("/providers/")[2].split("/")
    return "/".join([namespace, *rest[::2]]) if namespace else "Microsoft.Resources/resourceGroups"


def parent_of(resource_id):
    return resource_id.rsplit("/", 2)[0]


def get(azure, resource_id):
    if resource_id.lower() not in azure.resources:
        raise Refusal(404, "ResourceNotFound", f"The resource {resource_id} was not found.")
    return azure.resources[resource_id.lower()]


def children(azure, resource_id, collection):
    pattern = re.compile(re.escape(f"{resource_id}/{collection}/".lower()) + "[^/]+")
    return [resource for key, resource in azure.resources.items() if pattern.fullmatch(key)]


def touch(azure, resource):
    resource["etag"] = f'W/"{next(azure.serial)}"'


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def put(azure, resource_id, body):
    for pattern, (code, message) in azure.broken.items():
        if re.search(pattern, resource_id):
            raise Refusal(400, code, message)
    kind, old = kind_of(resource_id), azure.resources.get(resource_id.lower())
    if kind.count("/") > 1 and "/environments/" not in kind:
        get(azure, parent_of(resource_id))
    new = without_nulls(body) | {"id": old["id"] if old else resource_id, "type": kind}
    new["name"] = new["id"].rpartition("/")[2]
    new.setdefault("properties", {})["provisioningState"] = "Succeeded"
    policy.enforce(azure, new)
    if "identity" in new:
        fill_identity(azure, new, old)
    if old and "privateEndpointConnections" in old.get("properties", {}):
        new["properties"]["privateEndpointConnections"] = old["properties"]["privateEndpointConnections"]
    if PROVIDERS.get(kind.lower(), lambda *_: None)(azure, new, old) is not False:
        touch(azure, new)
        azure.resources[resource_id.lower()] = new
    return new


def new_principal(azure, resource):
    """A resource that is made again under its old name is a new principal."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{resource['id']} {next(azure.serial)}"))


def fill_identity(azure, new, old):
    identity = new["identity"]
    before = (old or {}).get("identity") or {}
    if "SystemAssigned" in identity["type"]:
        identity["principalId"] = before.get("principalId") or new_principal(azure, new)
        identity["tenantId"] = TENANT
    if (
        new["type"] == ML
        and "UserAssigned" in before.get("type", "")
        and "UserAssigned" not in identity["type"]
    ):
        raise Refusal(400, "BadRequest", "A workspace cannot go back to a system-assigned identity alone.")
    for identity_id in identity.get("userAssignedIdentities") or {}:
        fields = get(azure, identity_id)["properties"]
        identity["userAssignedIdentities"][identity_id] = {
            key: fields[key] for key in ("principalId", "clientId")
        }


@provider("Microsoft.ManagedIdentity/userAssignedIdentities")
def put_identity(azure, new, old):
    for key in ("principalId", "clientId"):
        new["properties"][key] = old["properties"][key] if old else new_principal(azure, new)


def default_principal(resource):
    """The object ID that a compute acts as: its own, or else that of its first user-assigned identity."""
    identity = resource.get("identity") or {}
    holders = [identity, *(identity.get("userAssignedIdentities") or {}).values()]
    return next((holder["principalId"] for holder in holders if "principalId" in holder), None)


def is_closed(properties):
    """Whether a network rule keeps the public from the resource."""
    rules = properties.get("networkRuleSet") or properties.get("networkAcls") or {}
    return properties.get("publicNetworkAccess") == "Disabled" or rules.get("defaultAction") == "Deny"


def permissions_at(azure, scope):
    holding = [each for each in azure.permissions if scope.lower().startswith(each.lower())]
    return azure.permissions[max(holding, key=len)]


def authorize(azure, scope, action):
    def listed(key):
        return any(
            fnmatch.fnmatch(action.lower(), each.lower())
            for each in permissions_at(azure, scope).get(key, [])
        )

    if not listed("actions") or listed("notActions"):
        raise Refusal(403, "AuthorizationFailed", f"The client may not perform {action} over scope {scope}.")


def page(azure, request, values, size=50):
    start = int(request.query.get("skip", 0))
    more = {"nextLink": f"{azure.url}{request.path}?skip={start + size}"} if values[start + size :] else {}
    return {"value": copy.deepcopy(values[start : start + size]), **more}


def begin(azure, finish=lambda: None, holds=None, polls=1):
    """The URL of an operation that ends after so many polls. Until then nothing else may write `holds`."""
    name = f"operation-{next(azure.serial)}"
    azure.operations[name] = {"polls": polls, "finish": finish, "holds": holds and holds.lower()}
    return f"{azure.url}/operations/{name}"


def advance(operation):
    """Whether the operation has ended. Time passes for it whenever somebody asks."""
    if operation["polls"]:
        operation["polls"] -= 1
        return False
    if "result" not in operation:
        operation["result"] = operation["finish"]()
    return True


def check_idle(azure, resource_id):
    for operation in azure.operations.values():
        if operation["holds"] == resource_id.lower() and not advance(operation):
            raise Refusal(
                409, "AnotherOperationInProgress", f"Another operation on {resource_id} is in progress."
            )


@route("GET", "/operations/([^/]+)")
def operation_status(azure, request, name):
    operation = azure.operations[name]
    if not advance(operation):
        return 202 if "location" in request.query else 200, {"status": "InProgress"}, SOON
    return operation["result"] or {"status": "Succeeded"}


@route("GET", f"({GROUP_PATH})")
@route("GET", f"({GROUP_PATH}/providers/Microsoft.(?:{PLAIN})/[^/]+)")
@route("GET", f"({GROUP_PATH}/providers/{ML}/(?!{WORKSPACE}\\b)[^/]+(?:/computes/[^/]+)?)")
def read(azure, request, resource_id):
    authorize(azure, resource_id, kind_of(resource_id) + "/read")
    return copy.deepcopy(get(azure, resource_id))


@route("GET", f"({GROUP_PATH}/providers/{ML}/(?!{WORKSPACE}\\b)[^/]+)/computes")
def computes(azure, request, workspace_id):
    return page(azure, request, children(azure, get(azure, workspace_id)["id"], "computes"), size=2)


@route("GET", f"({GROUP_PATH})/(providers/{ML})")
@route(
    "GET",
    f"({GROUP_PATH}/providers/Microsoft.Network/[^/]+/[^/]+)/(privateDnsZoneGroups|virtualNetworkLinks)",
)
def collection(azure, request, scope, name):
    authorize(azure, scope, kind_of(f"{scope}/{name}/any") + "/read")
    return page(azure, request, children(azure, get(azure, scope)["id"], name))


@route("PUT", f"({GROUP_PATH})")
def put_group(azure, request, group_id):
    authorize(azure, group_id, "Microsoft.Resources/subscriptions/resourceGroups/write")
    return 201, put(azure, group_id, request.body)


@route("GET", f"(.+){AUTHORIZATION}/permissions")
def permissions(azure, request, scope):
    return {"value": [permissions_at(azure, scope)]}


def assignments(azure):
    """(scope, principal, the role's key in ROLES, the assignment), for each."""
    keys = {role: key for key, role in ROLE_IDS.items()}
    for each in list(azure.resources.values()):
        if each.get("type") == "Microsoft.Authorization/roleAssignments":
            role = keys[each["properties"]["roleDefinitionId"].rpartition("/")[2]]
            yield each["id"].rpartition(AUTHORIZATION)[0], each["properties"]["principalId"], role, each


def assign(azure, scope, principal, role):
    definition = f"{GROUP_ID.rsplit('/', 2)[0]}{AUTHORIZATION}/roleDefinitions/{ROLE_IDS[role]}"
    properties = {"principalId": principal, "roleDefinitionId": definition}
    return put(azure, f"{scope}{AUTHORIZATION}/roleAssignments/{uuid.uuid4()}", {"properties": properties})


@route("GET", f"(.+){AUTHORIZATION}/roleAssignments")
def list_assignments(azure, request, scope):
    authorize(azure, scope, "Microsoft.Authorization/roleAssignments/read")
    if "$filter" not in request.query:  # Those on the scope, above it and under it.
        ends = [(f"{at}/".lower(), f"{scope}/".lower(), each) for at, _, _, each in assignments(azure)]
        return page(
            azure,
            request,
            [each for at, here, each in ends if at.startswith(here) or here.startswith(at)],
            10,
        )
    wanted = re.fullmatch(r"atScope\(\) and assignedTo\('(.+)'\)", request.query["$filter"])[1]
    found = assignments(azure)
    return {
        "value": [
            each for at, who, _, each in found if who == wanted and scope.lower().startswith(at.lower())
        ]
    }


@route("GET", f".*{AUTHORIZATION}/roleDefinitions/([^/]+)")
def role_definition(azure, request, role_id):
    [key] = [key for key in ROLES if ROLE_IDS[key] == role_id]
    return {"properties": {"roleName": key[0].upper() + key[1:], "permissions": [ROLES[key]]}}


@provider("Microsoft.Authorization/roleAssignments")
def put_assignment(azure, new, old):
    def grant(each):
        fields = each["properties"]
        return (
            each["id"].rpartition(AUTHORIZATION)[0],
            fields["principalId"],
            fields["roleDefinitionId"][-36:],
        )

    new["properties"]["scope"] = grant(new)[0]
    if old and grant(old) != grant(new):
        raise Refusal(400, "RoleAssignmentUpdateNotPermitted", "Principal, role and scope cannot be updated.")
    if not old and any(grant(each) == grant(new) for *_, each in assignments(azure)):
        raise Refusal(409, "RoleAssignmentExists", "The role assignment already exists.")


@provider("Microsoft.Resources/tags")
def put_tags(azure, new, old):
    get(azure, new["id"].rpartition("/providers/")[0])["tags"] = new["properties"]["tags"]
    return False


@provider("Microsoft.KeyVault/vaults/accessPolicies")
def add_policies(azure, new, old):
    assert new["name"] == "add"
    policies = get(azure, parent_of(new["id"]))["properties"]["accessPolicies"]
    policies += [each for each in new["properties"]["accessPolicies"] if each not in policies]
    return False
