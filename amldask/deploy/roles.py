"""What Azure's roles let the caller, or some identity, do."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase

from amldask.backends.azure.access import explained
from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.azure.vault import keys_vault_id, names_vault
from amldask.deploy.names import Place
from amldask.errors import AmlDaskError, BackendError

AUTHORIZATION = "providers/Microsoft.Authorization"
#: A scope, and an action that is needed on it.
Need = tuple[str, str]


def caller_id(arm: Arm) -> str:
    """The object ID of whoever is signed in."""
    with explained("sign in"):
        token = arm.access.credential.get_token(*arm.access.management_options()["credential_scopes"]).token
    try:
        return str(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["oid"])
    except (IndexError, KeyError, ValueError):  # Azure does not promise that a token can be read.
        return ""


def permits(permissions: Iterable[Json], action: str, data: bool = False) -> bool:
    def listed(entry: Json, key: str) -> bool:
        return any(fnmatchcase(action.lower(), pattern.lower()) for pattern in entry.get(key) or [])

    granted, excepted = ("dataActions", "notDataActions") if data else ("actions", "notActions")
    return any(listed(entry, granted) and not listed(entry, excepted) for entry in permissions)


def caller_permissions(arm: Arm, scope: str) -> list[Json]:
    return arm.items(scope, f"{AUTHORIZATION}/permissions")


def roles_of(arm: Arm, principal: str, scope: str, unconditional: bool = False) -> list[Json]:
    """The properties of each role that the principal has on the scope, by inheritance or a group too."""
    query = {"$filter": f"atScope() and assignedTo('{principal}')"}
    assignments = arm.items(scope, f"{AUTHORIZATION}/roleAssignments", **query)
    listed = [each["properties"] for each in assignments]
    definitions = {
        each["roleDefinitionId"] for each in listed if not (unconditional and each.get("condition"))
    }
    return [arm.get(each)["properties"] for each in sorted(definitions)]


def permissions_of(arm: Arm, principal: str, scope: str) -> list[Json]:
    return [entry for role in roles_of(arm, principal, scope) for entry in role["permissions"]]


def secret_verbs(vault: Json, principal: str) -> set[str]:
    """What the access policies among a vault's properties let the principal do with secrets."""
    policies = [
        each for each in vault.get("accessPolicies") or [] if each["objectId"].lower() == principal.lower()
    ]
    return {verb.lower() for each in policies for verb in each["permissions"].get("secrets") or []}


def policy_removal(vault: Json, principal: str) -> str:
    """How to end the principal's rights on secrets. `az` deletes a policy whole, with any other rights."""
    for policy in vault["properties"].get("accessPolicies") or []:
        others = [kind for kind, verbs in policy["permissions"].items() if verbs and kind != "secrets"]
        if others and policy["objectId"].lower() == principal.lower():
            return f"Edit the access policy of {principal} in the portal, as it covers {others[0]} too."
    place = Place.of(vault["id"])
    return (
        f"Run: az keyvault delete-policy --subscription {place.subscription} "
        f"--resource-group {place.resource_group} --name {vault['name']} --object-id {principal}"
    )


def tagged_vault(workspace: Json) -> str:
    """The ID of the vault that the workspace's tag names for session keys, or nothing."""
    return keys_vault_id(workspace) if names_vault(workspace.get("tags") or {}) else ""


def require(arm: Arm, needs: Iterable[Need], fix: str) -> None:
    """Names all that the caller lacks. Where Azure will not say, the write itself decides."""
    needs = sorted(set(needs))
    lacking = []
    for scope in dict(needs):
        try:
            permissions = caller_permissions(arm, scope)
        except BackendError as error:
            if error.status not in (400, 403, 404):
                raise
            continue
        actions = [action for where, action in needs if where == scope]
        if missing := [action for action in actions if not permits(permissions, action)]:
            lacking.append(f"{', '.join(missing)} on {short(scope)}")
    if lacking:
        raise AmlDaskError(f"A role is missing: you may not do {'; '.join(lacking)}. {fix}")
