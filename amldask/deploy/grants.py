"""The roles and access policies that the template gives. Azure's what-if cannot see them coming."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from functools import cache, partial

from amldask.assets import asset_folder
from amldask.backends.azure.arm import Arm, Json, short, unless, visible
from amldask.deploy.deployments import ResourceChange
from amldask.deploy.layout import ResourceLayout
from amldask.deploy.present import Present
from amldask.deploy.roles import AUTHORIZATION, policy_removal, secret_verbs
from amldask.deploy.topology import ComputeResource

#: By its key in roles.json, each role's name and the resource that it is on. "" is the resource group.
ROLES = {
    "acrPull": ("AcrPull", ""),
    "acrPush": ("AcrPush", "registry"),
    "contributor": ("Contributor", ""),
    "dataScientist": ("AzureML Data Scientist", "workspace"),
    "keyVaultSecretsOfficer": ("Key Vault Secrets Officer", "keyVault"),
    "keyVaultSecretsUser": ("Key Vault Secrets User", "keyVault"),
    "reader": ("Reader", ""),
    "storageBlobDataContributor": ("Storage Blob Data Contributor", "storageAccount"),
    "storageFileDataPrivilegedContributor": ("Storage File Data Privileged Contributor", "storageAccount"),
}
#: What stands for those roles in a vault that has access policies.
POLICIES = {
    "keyVaultSecretsOfficer": ("get", "list", "set", "delete", "purge", "recover"),
    "keyVaultSecretsUser": ("get",),
}
SERVERLESS = "the identity serverless"
#: By the value of leastPrivilege, what the login instance manages the workspace with.
LOGIN_ROLES = {True: ("reader", "dataScientist"), False: ("contributor",)}


@cache
def role_ids() -> dict[str, str]:
    return dict(json.loads((asset_folder("bicep") / "roles.json").read_text("utf-8")))


def guid(*parts: str) -> str:
    """ARM's guid(). The tests compare it with the compiler's."""
    return str(uuid.uuid5(uuid.UUID("11fb06fb-712d-4ddd-98c7-e71bbd588830"), "-".join(parts)))


class Grants:
    """The role assignments that exist, against those that the parameters ask for."""

    def __init__(self, arm: Arm, present: Present) -> None:
        self.arm, self.present = arm, present
        #: By scope|principal|role in lower case, as the template looks them up.
        self.assigned: dict[str, Json] = {}
        self.read(present.layout.group.scope)

    @property
    def layout(self) -> ResourceLayout:
        return self.present.layout

    def read(self, scope: str) -> None:
        """Adds the assignments on and under this scope."""
        for each in unless(404, lambda: self.arm.items(scope, f"{AUTHORIZATION}/roleAssignments")) or []:
            fields = each["properties"]
            role = fields["roleDefinitionId"].rpartition("/")[2]
            self.assigned[f"{fields['scope']}|{fields['principalId']}|{role}".lower()] = each

    def _find(self, scope: str, principal: str, role: str) -> Json | None:
        return self.assigned.get(f"{scope}|{principal}|{role_ids()[role]}".lower())

    def login_has(self, role: str) -> bool:
        return bool(self._find(self._scope_of(role), self._principal(self.layout.login), role))

    @property
    def login_is_restricted(self) -> bool:
        return (self.login_has("reader") or self.login_has("dataScientist")) and not self.login_has(
            "contributor"
        )

    @property
    def vault_is_granted(self) -> bool:
        """Whether any compute holds the right on the workspace's vault that `tls: vault` gives it."""
        vault = self.present.resources.get("keyVault")
        if not vault:
            return False
        return any(self._vault_right(vault, principal, role) for _, principal, role in self._key_users(""))

    def _scope_of(self, role: str) -> str:
        target = ROLES[role][1]
        return self.layout.id_of(target) if target else self.layout.group.scope

    def _principal(self, compute: str) -> str:
        found = self.present.computes.get(compute.lower())
        return _identity(found.resource if found else {})

    @property
    def _serverless_principal(self) -> str:
        return str((self.present.serverless_identity or {}).get("principalId") or "")

    def _holders(self, values: Json) -> Iterator[tuple[str, str, list[str]]]:
        """Who, their object ID if it is known yet, and their roles."""
        keys = values["storage"].get("sharedKeys", True)
        data = ["storageBlobDataContributor", *([] if keys else ["storageFileDataPrivilegedContributor"])]
        reads_keys = ["keyVaultSecretsUser"] if values["tls"] == "vault" else []
        writes_keys = ["keyVaultSecretsOfficer"] if values["tls"] == "vault" else []
        yield "the workspace", _identity(self.present.resources.get("workspace", {})), ["acrPush"]
        for name in (cluster["name"] for cluster in values["clusters"]):
            yield f"the cluster {name}", self._principal(name), ["acrPull", *data, *reads_keys]
        if values["enableServerless"]:
            yield SERVERLESS, self._serverless_principal, ["acrPull", *data, *reads_keys]
        if values["enableLogin"]:
            own = LOGIN_ROLES[values["leastPrivilege"]]
            login = self.layout.login
            yield f"the instance {login}", self._principal(login), [*own, *data, *writes_keys]
            if user := values["loginUserObjectId"]:
                known = user if isinstance(user, str) else ""
                roles = ["dataScientist", *writes_keys, *data]
                yield f"the user {known or 'in loginUserObjectId'}", known, roles

    def plan(self, values: Json) -> tuple[list[ResourceChange], list[str]]:
        """What will be granted, and what the user should know of it."""
        vault_id = self.layout.keys_vault_id(values)
        shared = vault_id.lower() == self.layout.id_of("keyVault").lower()
        if shared:
            vault = self.present.properties("keyVault") or {
                "enableRbacAuthorization": values["keyVault"]["useRoles"]
            }
        else:
            vault = (visible(lambda: self.arm.get(vault_id)) or {}).get("properties", {})
            visible(lambda: self.read(vault_id))
        uses_roles = vault.get("enableRbacAuthorization")
        lines: dict[str, list[str]] = {}
        for who, principal, roles in self._holders(values):
            for role in roles:
                name, scope = ROLES[role][0], vault_id if role in POLICIES else self._scope_of(role)
                if role in POLICIES and not uses_roles:
                    name, held = (
                        f"{', '.join(POLICIES[role])} on secrets",
                        secret_verbs(vault, principal) >= set(POLICIES[role]),
                    )
                elif role == "keyVaultSecretsUser" and shared:
                    name, held = f"{name}, for session keys only,", self._forget_if_broad(scope, principal)
                else:
                    held = bool(self._find(scope, principal, role))
                if not held:
                    lines.setdefault(scope, []).append(f"{name} to {who}")
        notes = []
        if values["tls"] == "vault" and shared and not uses_roles:
            notes.append(
                f"{short(vault_id)} has access policies, which cannot hold the clusters to session keys: "
                "they can get every secret in it. Name another vault in keyVault.sessionKeysVaultResourceId."
            )
        return [ResourceChange("grant", scope, "\n".join(each)) for scope, each in lines.items()], notes

    def unneeded(self, values: Json) -> Iterator[str]:
        """Notes on the rights that are held, and that these parameters would not grant."""
        on_vaults = list(self._unneeded_on_vaults(values))
        lines = [*self._unneeded_by_login(values), *on_vaults]
        if lines:
            yield (
                "A deployment takes no role away. After this one, amldask no longer needs these:"
                + "".join(f"\n  {line}" for line in lines)
            )
        if on_vaults and values["tls"] == "storage":
            yield (
                "Settings that say `tls: vault` or `tls: true` need those rights on the vault, and new "
                "computes get none. Take that line out of each amldask.yaml, or set the parameter tls "
                "to vault."
            )

    def _unneeded_by_login(self, values: Json) -> Iterator[str]:
        if not values["enableLogin"]:  # It would get no role in their place.
            return
        login = self.layout.login
        for role in LOGIN_ROLES[not values["leastPrivilege"]]:
            scope = self._scope_of(role)
            if assignment := self._find(scope, self._principal(login), role):
                yield f"the instance {login} has {_described(assignment, role, scope)}"

    def _unneeded_on_vaults(self, values: Json) -> Iterator[str]:
        in_use = self.layout.keys_vault_id(values) if values["tls"] == "vault" else ""
        vaults = [self.present.resources.get("keyVault")]
        tagged = self.present.tagged_vault
        if tagged and tagged.lower() not in (in_use.lower(), self.layout.id_of("keyVault").lower()):
            vaults.append(visible(partial(self.arm.get, tagged)))
            visible(partial(self.read, tagged))
        user = values["loginUserObjectId"]
        for vault in vaults:
            if not vault or vault["id"].lower() == in_use.lower():
                continue
            for who, principal, role in self._key_users(user if isinstance(user, str) else ""):
                if right := self._vault_right(vault, principal, role):
                    yield f"{who} has {right}"

    def _key_users(self, user: str) -> Iterator[tuple[str, str, str]]:
        """Who may have got a role on a vault, their object ID, and the role. Unlisted clusters count too."""
        for compute in self.present.computes.values():
            if compute.is_cluster:
                yield f"the cluster {compute.name}", _identity(compute.resource), "keyVaultSecretsUser"
        if self._serverless_principal:
            yield SERVERLESS, self._serverless_principal, "keyVaultSecretsUser"
        people = [user]
        if login := self.present.login:
            yield f"the instance {login.name}", _identity(login.resource), "keyVaultSecretsOfficer"
            personal = login.fields.get("personalComputeInstanceSettings") or {}
            people.append((personal.get("assignedUser") or {}).get("objectId") or "")
        for person in dict.fromkeys(person.lower() for person in people if person):
            yield f"the user {person}", person, "keyVaultSecretsOfficer"

    def _vault_right(self, vault: Json, principal: str, role: str) -> str:
        """The role, or the access policy that stands for it, with how to remove it. Nothing if not held."""
        if vault["properties"].get("enableRbacAuthorization"):
            assignment = self._find(vault["id"], principal, role)
            return _described(assignment, role, vault["id"]) if assignment else ""
        if secret_verbs(vault["properties"], principal) >= set(POLICIES[role]):
            return f"an access policy on the secrets of {vault['name']}. {policy_removal(vault, principal)}"
        return ""

    def _forget_if_broad(self, scope: str, principal: str) -> bool:
        """Whether the grant stands. One that amldask 0.1.0 made has no condition, and is written again."""
        role = role_ids()["keyVaultSecretsUser"]
        found = self._find(scope, principal, "keyVaultSecretsUser")
        if (
            found
            and found["name"] == guid(scope, principal, role)
            and not found["properties"].get("condition")
        ):
            del self.assigned[f"{scope}|{principal}|{role}".lower()]
            return False
        return bool(found)

    def parameter(self, values: Json) -> Json:
        """The roles of the parameter `present`. Call it after `plan`."""
        layout = self.layout
        pushes = guid(layout.id_of("registry"), layout.id_of("workspace"), role_ids()["acrPush"])
        principals = {principal.lower() for _, principal, _ in self._holders(values)}
        anyone = not isinstance(values["loginUserObjectId"], str)
        return {
            "amlhpcRoles": any(each["name"] == pushes for each in self.assigned.values()),
            "grants": sorted(key for key in self.assigned if anyone or key.split("|")[1] in principals),
        }


def _described(assignment: Json, role: str, scope: str) -> str:
    return f"{ROLES[role][0]} on {short(scope)}. Run: az role assignment delete --ids {assignment['id']}"


def _identity(resource: Json) -> str:
    """The object ID that it acts as: its own, or else that of its user-assigned identity."""
    return next(iter(ComputeResource(resource).principals), "")
