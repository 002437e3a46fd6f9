"""The names and IDs of what infra/amlhpc_simple.bicep deploys, derived as it derives them."""

from __future__ import annotations

from dataclasses import dataclass

from amldask.backends.azure.arm import Arm, Json
from amldask.deploy.names import Place, unique_string

WORKSPACES = "Microsoft.MachineLearningServices/workspaces"
#: The type of each resource, and the letters before its stem. The keys are those of the parameter `present`.
RESOURCES = {
    "workspace": (WORKSPACES, "ml"),
    "storageAccount": ("Microsoft.Storage/storageAccounts", "st"),
    "registry": ("Microsoft.ContainerRegistry/registries", "cr"),
    "keyVault": ("Microsoft.KeyVault/vaults", "kv"),
    "logAnalytics": ("Microsoft.OperationalInsights/workspaces", "la"),
    "applicationInsights": ("Microsoft.Insights/components", "ai"),
}
IDENTITIES = "Microsoft.ManagedIdentity/userAssignedIdentities"
NETWORKS = "Microsoft.Network/virtualNetworks"


@dataclass(frozen=True)
class ResourceLayout:
    group: Place
    stem: str
    login: str

    @classmethod
    def choose(cls, arm: Arm, group: Place, name: str, exists: bool) -> ResourceLayout:
        """The names in use, or for a new workspace, names that no other has."""
        subscription, postfix = group.subscription.lower(), _postfix(group)
        listed = arm.items(group.scope, f"providers/{WORKSPACES}") if exists else []
        workspaces = {each["name"].lower(): each["id"] for each in listed}
        stem = amlhpc = (name + postfix)[:18]
        if len(name) > 12:
            stem = name[:10] + unique_string(subscription, group.resource_group, name)[:8]
            older = cls(group, amlhpc, "")
            # With its workspace deleted, the storage account still holds the data.
            if f"ml{stem}" not in workspaces and (
                f"ml{amlhpc}" in workspaces or exists and arm.find(older.id_of("storageAccount"))
            ):
                stem = amlhpc
        first, second = f"login-{postfix}", f"login-{unique_string(postfix, stem)}z"
        own = workspaces.pop(f"ml{stem}", None)
        taken = own and arm.find(f"{own}/computes/{second}")
        taken = taken or any(arm.find(f"{other}/computes/{first}") for other in workspaces.values())
        return cls(group, stem, second if taken else first)

    @property
    def postfix(self) -> str:
        return _postfix(self.group)

    @property
    def marker(self) -> str:
        """The tag on the resource group in which the template records what it has hardened."""
        return f"amldask-ml{self.stem}"

    @property
    def serverless_identity_id(self) -> str:
        return f"{self.group.scope}/providers/{IDENTITIES}/id{self.stem}-serverless"

    def id_of(self, key: str) -> str:
        kind, letters = RESOURCES[key]
        return f"{self.group.scope}/providers/{kind}/{letters}{self.stem}"

    def subnet_id(self, values: Json, use: str = "cluster") -> str:
        """The subnet for the use `cluster`, `login` or `endpoint`, given these parameters."""
        own = {
            "resourceGroupName": self.group.resource_group,
            "name": f"vn{self.stem}",
            "clusterSubnetName": "cluster",
        }
        network = values.get("existingNetwork") or own
        scope = self.group._replace(resource_group=network["resourceGroupName"]).scope
        subnet = network.get(f"{use}SubnetName", network["clusterSubnetName"])
        return f"{scope}/providers/{NETWORKS}/{network['name']}/subnets/{subnet}"

    def keys_vault_id(self, values: Json) -> str:
        return str(values["keyVault"].get("sessionKeysVaultResourceId") or self.id_of("keyVault"))


def _postfix(group: Place) -> str:
    return unique_string(group.subscription.lower(), group.resource_group) + "z"
