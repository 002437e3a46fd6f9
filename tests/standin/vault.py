"""Key vaults: the challenge, firewalls, access by identity, policies on secrets, and soft delete."""

import copy
import fnmatch
import re

from tests.standin import policy, resources
from tests.standin.resources import GROUP_PATH, children, parent_of, provider
from tests.standin.server import TENANT, Refusal, route, setup
from tests.standin.workspace import VAULT_ID

VAULTS = "Microsoft.KeyVault/vaults"
#: A deployed vault answers under its name, and the stand-in's first one at the root.
SECRET = "(?:/vaults/([^/]+))?/secrets/([^/]+)/?"
ACTIONS = {"get": "getSecret/action", "set": "setSecret/action", "delete": "delete"}


@setup
def secrets(azure):
    azure.secrets, azure.deleted_secrets = {}, set()
    #: Identities that the vault turns away.
    azure.vault_denies = set()
    azure.vault = {"id": VAULT_ID, "name": "kvscience", "properties": {"vaultUri": azure.url + "/"}}
    #: Whether 2027-02-27 has passed, when Key Vault's older management APIs retire.
    azure.old_vault_apis_retired = False
    #: By name, the properties of each deleted vault.
    azure.deleted_vaults = {}


def check_version(azure, kind, version):
    if azure.old_vault_apis_retired and kind.startswith(VAULTS) and version < "2026-02-01":
        raise Refusal(400, "InvalidApiVersionParameter", f"The api-version {version} has been retired.")


@route("GET", f"({GROUP_PATH}/providers/{VAULTS}/[^/]+)")
def vault(azure, request, vault_id):
    check_version(azure, VAULTS, request.query["api-version"])
    return azure.vault if vault_id.lower() == VAULT_ID.lower() else resources.read(azure, request, vault_id)


@route("GET", "(/subscriptions/[^/]+)/providers/Microsoft.KeyVault/deletedVaults")
def deleted_vaults(azure, request, subscription):
    resources.authorize(azure, subscription, "Microsoft.KeyVault/deletedVaults/read")
    return {"value": [{"name": name, "properties": fields} for name, fields in azure.deleted_vaults.items()]}


@provider(VAULTS)
def put_vault(azure, new, old):
    if new["name"] in azure.deleted_vaults:
        message = "A vault with the same name already exists in deleted state. Recover or purge it."
        raise Refusal(409, "ConflictError", message)
    if (
        old
        and old["properties"].get("enablePurgeProtection")
        and not new["properties"].get("enablePurgeProtection")
    ):
        raise Refusal(400, "BadRequest", "The property enablePurgeProtection cannot be set to false.")
    new["properties"]["vaultUri"] = f"{azure.url}/vaults/{new['name']}/"


def with_secrets(azure, properties):
    """A deployment's properties with the value of each Key Vault reference."""
    listed = copy.copy(properties.get("parameters", {}))
    for key, entry in listed.items():
        if "reference" in entry:
            listed[key] = {"value": bundle(azure, entry["reference"]["secretName"])["value"]}
    return properties | {"parameters": listed}


def check_access(azure, request, vault_name, verb, name):
    caller = azure.caller(request)
    if azure.signed_out or not caller:
        # As on Azure, the resource is the vault's host without its first label.
        resource = "https://" + azure.url.partition(".")[2]
        challenge = f'Bearer authorization="{azure.url}/login/{TENANT}", resource="{resource}"'
        raise Refusal(401, "Unauthorized", "No bearer token.", {"WWW-Authenticate": challenge})
    found = azure.vault
    if vault_name:
        [found] = [each for key, each in azure.resources.items() if key.endswith(f"/vaults/{vault_name}")]
    compute = azure.computes.get(caller.removesuffix("-identity"))
    if not reaches(azure, compute, found["properties"]):
        raise forbidden(
            "ForbiddenByFirewall", "Client address is not authorized and caller is not a trusted service."
        )
    if caller in azure.vault_denies or (vault_name and not may(azure, compute, found, verb, name)):
        raise forbidden("ForbiddenByRbac", f"{caller} does not have secrets permission on this key vault.")


def forbidden(code, message):
    refusal = Refusal(403, "Forbidden", message)
    refusal.reply[1]["error"]["innererror"] = {"code": code}
    return refusal


def reaches(azure, compute, fields):
    firewall, public = fields.get("networkAcls", {}), fields.get("publicNetworkAccess") != "Disabled"
    if public and firewall.get("defaultAction") != "Deny":
        return True
    subnet = compute["properties"]["properties"]["subnet"]["id"]
    if public and {"id": subnet} in firewall.get("virtualNetworkRules", []):
        return True
    return any(
        link["properties"]["virtualNetwork"]["id"] == parent_of(subnet)
        for each in fields.get("privateEndpointConnections", [])
        for group in children(azure, each["properties"]["privateEndpoint"]["id"], "privateDnsZoneGroups")
        for zone in group["properties"]["privateDnsZoneConfigs"]
        for link in children(azure, zone["properties"]["privateDnsZoneId"], "virtualNetworkLinks")
    )


def may(azure, compute, found, verb, name):
    principal, fields = resources.default_principal(compute), found["properties"]
    if not fields.get("enableRbacAuthorization"):
        return any(
            each["objectId"] == principal and verb in each["permissions"]["secrets"]
            for each in fields["accessPolicies"]
        )
    action = f"{resources.SECRETS}/{ACTIONS[verb]}"
    return any(
        who == principal
        and found["id"].lower().startswith(scope.lower())
        and any(fnmatch.fnmatch(action, pattern) for pattern in resources.ROLES[role].get("dataActions", []))
        and meets(each["properties"].get("condition"), action, name)
        for scope, who, role, each in resources.assignments(azure)
    )


def meets(condition, action, name):
    """The one form of condition that is understood: an action, and the start of a secret's name."""
    if not condition:
        return True
    form = r"\(!\(ActionMatches\{'(.+)'\}\)\) OR \(@Resource\[(.+):name\] StringStartsWith '(.+)'\)"
    limited, kind, start = re.fullmatch(form, condition).groups()
    return action != limited or (kind == resources.SECRETS and name.startswith(start))


def bundle(azure, name):
    if name not in azure.secrets:
        raise Refusal(404, "SecretNotFound", f"A secret with name {name} was not found.")
    return {
        "id": f"{azure.url}/secrets/{name}/1",
        "value": azure.secrets[name],
        "attributes": {"enabled": True},
    }


@route("PUT", SECRET, public=True)
def put(azure, request, vault_name, name):
    check_access(azure, request, vault_name, "set", name)
    try:
        policy.enforce(
            azure, {"id": f"/secrets/{name}", "type": resources.SECRETS, "properties": request.body}
        )
    except Refusal as denial:
        raise forbidden("ForbiddenByGovernancePolicy", denial.reply[1]["error"]["message"]) from None
    if name in azure.deleted_secrets:
        raise Refusal(
            409, "Conflict", f"Secret {name} is deleted but recoverable; its name cannot be reused."
        )
    azure.secrets[name] = request.body["value"]
    return bundle(azure, name)


@route("GET", SECRET, public=True)
def get(azure, request, vault_name, name):
    check_access(azure, request, vault_name, "get", name)
    return bundle(azure, name)


@route("DELETE", SECRET, public=True)
def delete(azure, request, vault_name, name):
    check_access(azure, request, vault_name, "delete", name)
    deleted = bundle(azure, name) | {"value": None, "recoveryId": f"{azure.url}/deletedsecrets/{name}"}
    del azure.secrets[name]
    azure.deleted_secrets.add(name)
    return deleted
