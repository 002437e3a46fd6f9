"""Whether the identities of the pool, the ComputeInstance and the caller have enough rights, and no more."""

from __future__ import annotations

from collections.abc import Iterator

from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.azure.vault import keys_vault_id
from amldask.checks.verdict import Unknown
from amldask.deploy import roles
from amldask.deploy.names import Place
from amldask.deploy.reach import Doubt
from amldask.deploy.sizes import has_gpu
from amldask.deploy.topology import ComputeResource
from amldask.errors import AmlDaskError

PULL = "Microsoft.ContainerRegistry/registries/pull/read"
SECRET_ACTIONS = {
    "get": "Microsoft.KeyVault/vaults/secrets/getSecret/action",
    "set": "Microsoft.KeyVault/vaults/secrets/setSecret/action",
    "delete": "Microsoft.KeyVault/vaults/secrets/delete",
}


def check_image_pull(arm: Arm, workspace: Json, pool: ComputeResource) -> str:
    registry_id = workspace["properties"].get("containerRegistry")
    if not registry_id:
        return "The workspace has no registry yet. Azure ML makes one at the first image build."
    registry = short(registry_id)
    if arm.get(registry_id)["properties"].get("adminUserEnabled"):
        return f"Nodes pull as the admin user of {registry}."
    if not pool.principals:
        raise AmlDaskError(
            f"{pool.name} has no managed identity and {registry} no admin user, so nodes cannot pull images. "
            "Give the cluster a system-assigned identity, with AcrPull on the registry."
        )
    # Azure pulls with the default identity, whatever the others may do.
    if not roles.permits(roles.permissions_of(arm, pool.principals[0], registry_id), PULL):
        raise AmlDaskError(
            f"The identity of {pool.name} may not pull from {registry}. Run: az role assignment create "
            f"--assignee {pool.principals[0]} --role AcrPull --scope {registry_id}"
        )
    return f"The identity of {pool.name} pulls from {registry}."


def check_image_build(arm: Arm, workspace: Json, clusters: dict[str, ComputeResource]) -> str:
    fields, closed = workspace["properties"], []
    for key, rules in (("containerRegistry", "networkRuleSet"), ("storageAccount", "networkAcls")):
        found = arm.get(fields[key])["properties"] if fields.get(key) else {}
        if (
            found.get("publicNetworkAccess") == "Disabled"
            or (found.get(rules) or {}).get("defaultAction") == "Deny"
        ):
            closed.append(short(fields[key]))
    if not closed:
        return "Azure ML reaches the registry and the storage account to build images."
    name = fields.get("imageBuildCompute") or ""
    builder = clusters.get(name.lower())
    if builder and builder.subnet and not builder.failed and not has_gpu(builder.fields["vmSize"]):
        return f"{builder.name} builds images inside the network."
    if not name and (fields.get("serverlessComputeSettings") or {}).get("serverlessComputeCustomSubnet"):
        return "Serverless compute builds images inside the network."
    raise AmlDaskError(
        f"A network rule guards {' and '.join(closed)}, so images must be built on a CPU cluster in the "
        f"network, and imageBuildCompute is {repr(name) if name else 'not set'}. Run: az ml workspace "
        f"update --name {workspace['name']} --resource-group {Place.of(workspace['id']).resource_group} "
        "--image-build-compute CLUSTER"
    )


def check_vault(arm: Arm, vault: Json, pool: ComputeResource, caller: str) -> str:
    if problems := " ".join(_vault_problems(arm, vault, pool, caller)):
        raise AmlDaskError(problems)
    return f"You can keep TLS keys in {vault['name']}, and {pool.name} can get them."


def _vault_problems(arm: Arm, vault: Json, pool: ComputeResource, caller: str) -> Iterator[str]:
    fields, name = vault["properties"], vault["name"]
    uses_roles = fields.get("enableRbacAuthorization")

    def may(principal: str, *verbs: str) -> bool:
        if uses_roles:
            if principal == caller:
                permissions = roles.caller_permissions(arm, vault["id"])
            else:
                permissions = roles.permissions_of(arm, principal, vault["id"])
            return all(roles.permits(permissions, SECRET_ACTIONS[verb], data=True) for verb in verbs)
        if not principal:
            raise Unknown(
                "The sign-in does not say who you are, so the vault's access policies cannot be checked."
            )
        granted = roles.secret_verbs(fields, principal)
        return "all" in granted or granted >= set(verbs)

    def grant(principal: str, role: str, verbs: str) -> str:
        if uses_roles:
            return f"Give {principal} the role {role} on the vault."
        return f"Unless a group has that right, add {verbs} on secrets to the access policy of {principal}."

    if not may(caller, "set", "delete"):
        fix = grant(caller, "Key Vault Secrets Officer", "set and delete")
        yield f"You may not set and delete secrets in {name}. {fix}"
    if not pool.principals:
        yield f"{pool.name} has no managed identity to get secrets with. Give it one."
    elif not any(may(principal, "get") for principal in pool.principals):
        fix = grant(pool.principals[0], "Key Vault Secrets User", "get")
        yield f"{pool.name} may not get secrets from {name}. {fix}"


def check_other_secrets(arm: Arm, workspace: Json, pool: ComputeResource, tls: str) -> str:
    """Warns if the pool can get the workspace's secrets, since anyone who may submit can use its identity."""
    vault = arm.get(workspace["properties"]["keyVault"])
    for principal in pool.principals:
        removal = _end_of_reading(arm, vault, principal)
        if not removal:
            continue
        if tls != "vault" or keys_vault_id(workspace).lower() != vault["id"].lower():
            advice = "Your sessions keep no key there, so end that right unless others need it."
        elif vault["properties"].get("enableRbacAuthorization"):
            advice = "End that right, then deploy again for one that is held to session keys."
        else:
            advice = (
                "Change to `tls: storage`, or name a vault for session keys as the platform guide shows; "
                "then end that right."
            )
        raise Doubt(f"Any job on {pool.name} can get every secret in {vault['name']}. {advice} {removal}")
    return f"Jobs on {pool.name} can get none of the workspace's own secrets."


def _end_of_reading(arm: Arm, vault: Json, principal: str) -> str:
    """How to end the principal's right to get every secret of the vault. Nothing if it has none."""
    if not vault["properties"].get("enableRbacAuthorization"):
        reads = roles.secret_verbs(vault["properties"], principal) & {"get", "all"}
        return roles.policy_removal(vault, principal) if reads else ""
    for role in roles.roles_of(arm, principal, vault["id"], unconditional=True):
        if roles.permits(role["permissions"], SECRET_ACTIONS["get"], data=True):
            return _role_removal(principal, role, vault["id"])
    return ""


def _role_removal(principal: str, role: Json, scope: str) -> str:
    return (
        f'Run: az role assignment delete --assignee {principal} --role "{role["roleName"]}" --scope {scope}'
    )


def check_login_role(arm: Arm, workspace: Json, instances: list[ComputeResource]) -> str:
    scope = Place.of(workspace["id"]).scope
    for instance in instances:
        for principal in instance.principals:
            for role in roles.roles_of(arm, principal, scope):
                if any("*" in entry["actions"] for entry in role["permissions"]):
                    raise Doubt(
                        f"{instance.name} is {role['roleName']} on the resource group, and whoever reaches "
                        "its scheduler runs code with that role. It needs only AzureML Data Scientist on the "
                        "workspace, which deploy-workspace gives unless leastPrivilege is false. Once it has "
                        f"that, end the other. {_role_removal(principal, role, scope)}"
                    )
    return "No scheduler runs as Contributor or Owner of the resource group."
