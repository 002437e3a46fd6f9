"""What a workspace has now, and the parameters with which a deployment loses and loosens none of it."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.azure.vault import VAULT_TAG
from amldask.deploy.layout import RESOURCES, ResourceLayout
from amldask.deploy.names import own_group_id
from amldask.deploy.roles import tagged_vault
from amldask.deploy.topology import ComputeResource, check_own_network, read_computes
from amldask.errors import AmlDaskError
from amldask.settings.tags import CEILING_TAGS

#: The properties that restrict each resource, and that writing it would drop.
RESTRICTIONS = {
    "workspace": "publicNetworkAccess ipAllowlist imageBuildCompute serverlessComputeSettings "
    "systemDatastoresAuthMode hbiWorkspace encryption",
    "storageAccount": "publicNetworkAccess networkAcls allowSharedKeyAccess defaultToOAuthAuthentication "
    "allowCrossTenantReplication allowedCopyScope sasPolicy keyPolicy",
    "registry": "publicNetworkAccess networkRuleSet networkRuleBypassOptions dataEndpointEnabled policies "
    "zoneRedundancy",
    "logAnalytics": "publicNetworkAccessForIngestion publicNetworkAccessForQuery features retentionInDays",
    "applicationInsights": "publicNetworkAccessForIngestion publicNetworkAccessForQuery DisableLocalAuth",
    "keyVault": "publicNetworkAccess networkAcls enableRbacAuthorization accessPolicies "
    "enablePurgeProtection softDeleteRetentionInDays sku enabledForDeployment enabledForDiskEncryption "
    "enabledForTemplateDeployment",
}


@dataclass
class Present:
    layout: ResourceLayout
    #: The resource group's tags.
    tags: Json = field(default_factory=dict)
    #: Those that exist, by their key in RESOURCES.
    resources: dict[str, Json] = field(default_factory=dict)
    #: By name in lower case.
    computes: dict[str, ComputeResource] = field(default_factory=dict)
    #: The template's own subnet, and the security group that it makes for it.
    subnet: Json | None = None
    security_group: Json | None = None

    @classmethod
    def read(cls, arm: Arm, layout: ResourceLayout, group: Json) -> Present:
        subnet_id = layout.subnet_id({})
        with ThreadPoolExecutor(8) as threads:
            ids = [subnet_id, own_group_id(subnet_id), *map(layout.id_of, RESOURCES)]
            subnet, security_group, *found = threads.map(arm.find, ids)
        resources = {key: each for key, each in zip(RESOURCES, found, strict=True) if each}
        computes = []
        if workspace := resources.get("workspace"):
            check_own_network(workspace)
            computes = read_computes(arm, workspace["id"])
        named = {each.name.lower(): each for each in computes}
        return cls(layout, group.get("tags") or {}, resources, named, subnet, security_group)

    @property
    def login(self) -> ComputeResource | None:
        return self.computes.get(self.layout.login)

    def properties(self, key: str) -> Json:
        return dict(self.resources.get(key, {}).get("properties") or {})

    def is_private(self, key: str) -> bool:
        return (self.properties(key).get("publicNetworkAccess") or "").lower() == "disabled"

    @property
    def recorded(self) -> list[str]:
        """The words that the template left on the resource group."""
        return list(self.tags.get(self.layout.marker, "").split())

    @property
    def tagged_vault(self) -> str:
        return tagged_vault(self.resources.get("workspace", {}))

    @property
    def identities(self) -> Json:
        """The workspace's user-assigned identities, by ID."""
        identity = self.resources.get("workspace", {}).get("identity") or {}
        return dict(identity.get("userAssignedIdentities") or {})

    @property
    def serverless_identity(self) -> Json | None:
        """The one of them that the template makes."""
        ours = self.layout.serverless_identity_id.lower()
        return next((fields for name, fields in self.identities.items() if name.lower() == ours), None)

    def keep_hardening(self, values: Json) -> Iterator[str]:
        """Turns on in `values` what is hardened already, and yields a note for each."""
        recorded = self.recorded
        listed = [self.computes.get(name.lower()) for name in (self.layout.login, *_names(values))]
        found = {
            "privateNetwork": self.is_private("workspace")
            and not any(each and each.public for each in listed),
            "privateDependencies": False,
        }
        for key, hardened in found.items():
            if (hardened or key in recorded) and not values[key]:
                values[key] = True
                yield f"The workspace was hardened with {key}, and stays so although the parameters lack it."
        keyless = (
            self.properties("storageAccount").get("allowSharedKeyAccess") is False
            or "noSharedKeys" in recorded
        )
        if keyless and values["storage"].get("sharedKeys", True):
            values["storage"] = values["storage"] | {"sharedKeys": False}
            yield "The storage account takes no shared keys, and stays so although the parameters allow them."
        for key in ("workspace", "storageAccount", "registry", "keyVault"):
            if (
                self.is_private(key)
                and not values["privateNetwork" if key == "workspace" else "privateDependencies"]
            ):
                yield f"{self.resources[key]['name']} has no public access, and stays so."

    def choose_tls(self, values: Json, login_is_restricted: bool, vault_is_granted: bool) -> Iterator[str]:
        """Puts `tls` and its vault in `values`, and yields the notes. Call it after `keep_hardening`.

        A workspace stays with the vault unless told otherwise, since its users' settings name it and a new
        cluster must work with those.
        """
        if values.get("tls") == "storage":
            if self.tagged_vault:
                yield (
                    f"The workspace keeps its tag {VAULT_TAG}, so users who set no tls still use that vault. "
                    f"Run: az tag update --resource-id {self.layout.id_of('workspace')} --operation Delete "
                    f"--tags {VAULT_TAG}={self.tagged_vault}"
                )
            return
        if self.tagged_vault:
            values["keyVault"] = {"sessionKeysVaultResourceId": self.tagged_vault} | values["keyVault"]
        if "tls" in values or "sessionKeysVaultResourceId" in values["keyVault"]:
            values["tls"] = "vault"
        elif self._used_vault(values, login_is_restricted, vault_is_granted):
            values["tls"] = "vault"
            yield (
                "The workspace was deployed for `tls: vault`, and stays so although the parameters lack it. "
                "Set the parameter tls to vault, or to storage, which needs no right on a vault."
            )
        else:
            values["tls"] = "storage"

    def _used_vault(self, values: Json, login_is_restricted: bool, vault_is_granted: bool) -> bool:
        """Whether the last deployment was for `tls: vault`.

        Before there was that parameter, every one granted the vault, but only a hardened one turned it on.
        """
        if {"tlsStorage", "tlsVault"} & set(self.recorded):
            return "tlsVault" in self.recorded
        signs_of_hardening = (
            values.get("leastPrivilege"),
            values["privateNetwork"],
            login_is_restricted,
            "leastPrivilege" in self.recorded,
            # amldask 0.1.0 wrote `deployed`, and gave a vault roles only with leastPrivilege.
            self.recorded == ["deployed"] and self.properties("keyVault").get("enableRbacAuthorization"),
        )
        return vault_is_granted and any(signs_of_hardening)

    def check_placing(self, values: Json) -> None:
        """Names every compute and endpoint that would have to move."""
        wanted = dict.fromkeys(_names(values), "cluster")
        wanted |= {self.layout.login: "login"} if values["enableLogin"] else {}
        problems = []
        for name, use in wanted.items():
            if compute := self.computes.get(name.lower()):
                subnet, causes = self.layout.subnet_id(values, use), []
                if not compute.subnet:
                    causes.append("has no subnet")
                elif compute.subnet != subnet.lower():
                    causes.append(f"is in another subnet ({short(compute.subnet)}, not {short(subnet)})")
                if compute.public == values["privateNetwork"]:
                    causes.append(f"has {'a' if compute.public else 'no'} public IP, against privateNetwork")
                problems += [f"the compute {compute.name} {' and '.join(causes)}"] if causes else []
        if (
            self.subnet
            and "existingNetwork" in values
            and self.layout.subnet_id(values).lower() != self.subnet["id"].lower()
        ):
            problems.append(
                f"the workspace has its own network, {short(self.subnet['id'])}, with any endpoints in it"
            )
        if problems:
            raise AmlDaskError(
                "Azure cannot change these in place:"
                + "".join(f"\n  {each}" for each in problems)
                + "\nDeploy "
                "a new workspace with another --name, or delete them so that this command creates them again."
            )

    def keep_the_unchangeable(self, values: Json) -> Iterator[str]:
        """Puts in `values` what Azure cannot change in place, so that the rest deploys. Yields the notes."""
        values["clusters"] = [dict(cluster) for cluster in values["clusters"]]
        for cluster in values["clusters"]:
            if found := self.computes.get(cluster["name"].lower()):
                yield from _keep_cluster(cluster, found, values.get("tags", {}))
        if (self.serverless_identity is not None or "serverless" in self.recorded) and not values[
            "enableServerless"
        ]:
            values["enableServerless"] = True
            yield "Azure cannot take back the identity of serverless nodes, so enableServerless stays on."
        if self.login:
            yield from _keep_login(values, self.login)
        prefix = self.subnet and self.subnet["properties"].get("addressPrefix")
        if self.subnet and values["prefixes"]["cluster"] != prefix:
            yield f"The network exists, so prefixes is not applied: the subnet stays {prefix}."
        sku, asked = (
            self.resources.get("storageAccount", {}).get("sku", {}).get("name"),
            values["storage"].get("redundancy"),
        )
        if sku and asked and sku != f"Standard_{asked}":
            yield f"The storage account stays {sku}. To make it {asked}, convert it in the portal."
        uses_roles = bool(self.properties("keyVault").get("enableRbacAuthorization"))
        if "keyVault" not in self.resources:
            values["keyVault"] = {"useRoles": True} | values["keyVault"]
        elif values["keyVault"].get("useRoles", uses_roles) != uses_roles:
            yield f"The vault keeps its access model, {'roles' if uses_roles else 'access policies'}."

    def keep(self) -> set[str]:
        """The value of the parameter `keep`."""
        guarded = self.subnet and self.subnet["properties"].get("networkSecurityGroup")
        exists = {
            "keyVault": "keyVault" in self.resources,
            "virtualNetwork": self.subnet,
            "networkSecurityGroup": self.security_group,
            # The template knows neither other people's priorities nor their computes. `deploy` sees to those.
            "securityRules": self.computes and (guarded or self.security_group),
            "login": self.login and not self.login.failed,
        }
        return {key for key, found in exists.items() if found}

    def parameter(self, values: Json) -> Json:
        """The names and resources of the parameter `present`."""
        found: Json = {"stem": self.layout.stem, "loginName": self.layout.login}
        for key, resource in self.resources.items():
            fields = self.properties(key)
            kept = {name: fields[name] for name in RESTRICTIONS[key].split() if fields.get(name) is not None}
            found[key] = {"tags": resource.get("tags") or {}, "properties": kept}
            if "sku" in resource:
                found[key]["sku"] = resource["sku"]["name"]
        if "workspace" in found:  # Azure ignores the case of a tag's name, so each is to stand only once.
            tags = found["workspace"]["tags"]
            ours = self.layout.serverless_identity_id.lower()
            found["identities"] = [name for name in self.identities if name.lower() != ours]
            kept = {name.lower(): tags[name] for name in tags} | values.get("tags", {})
            found["ceilings"] = {name: kept[name] for name in CEILING_TAGS if name in kept}
            found["workspace"]["tags"] = {key: tags[key] for key in tags if key.lower() not in CEILING_TAGS}
        vault = self.properties("keyVault")
        unprotected = values["keyVault"].get("purgeProtection") and not vault.get("enablePurgeProtection")
        if vault and (unprotected or (values["privateDependencies"] and not self.is_private("keyVault"))):
            found["keyVault"]["properties"].setdefault("enableRbacAuthorization", False)
        else:  # Writing it could lose an access policy that somebody is adding.
            found.pop("keyVault", None)
        return found


def _names(values: Json) -> list[str]:
    return [cluster["name"] for cluster in values["clusters"]]


def _keep_cluster(cluster: Json, found: ComputeResource, tags: Json) -> Iterator[str]:
    cluster["tags"] = (found.resource.get("tags") or {}) | tags | cluster.get("tags", {})
    for key, asked, present in (
        ("size", cluster["size"], found.fields["vmSize"]),
        ("tier", cluster.get("tier") or "Dedicated", found.fields.get("vmPriority") or "Dedicated"),
    ):
        if asked.lower() != present.lower():
            cluster[key] = present
            yield (
                f"Azure cannot change the {key} of the cluster {found.name} in place: it stays {present}. "
                f"For {asked}, delete the cluster and deploy again, or list a cluster of another name."
            )


def _keep_login(values: Json, login: ComputeResource) -> Iterator[str]:
    if not values["enableLogin"]:
        yield f"enableLogin is false, but a deployment deletes nothing: {login.name} stays, and bills."
        return
    user = (login.fields.get("personalComputeInstanceSettings") or {}).get("assignedUser") or {}
    asked = values["loginUserObjectId"]
    same = {
        "loginSize": values["loginSize"].lower() == login.fields["vmSize"].lower(),
        "loginUserObjectId": not isinstance(asked, str)
        or asked.lower() in ("", user.get("objectId", "").lower()),
        "enableLoginSsh": values["enableLoginSsh"] == login.public_ssh or not login.public,
    }
    values["loginSize"] = login.fields["vmSize"]
    is_assigned = (login.resource.get("identity") or {}).get("userAssignedIdentities")
    if not values["storage"].get("sharedKeys", True) and not is_assigned and not login.failed:
        yield (
            f"Without shared keys, {login.name} cannot mount the file share when it next starts: that takes "
            "a user-assigned identity. Delete the instance and deploy again."
        )
    if changed := [key for key in same if not same[key]]:
        yield (
            f"Azure cannot change {' or '.join(changed)} of {login.name} in place: it stays as it is. "
            "Delete the instance and deploy again."
        )
