"""What a deployment relies on and does not make: quota, free names, and the team's own resources."""

from __future__ import annotations

import json
from collections.abc import Iterator

from amldask.assets import asset_folder
from amldask.backends.azure.arm import Arm, Json, short, unless, visible
from amldask.deploy import roles
from amldask.deploy.layout import ResourceLayout
from amldask.deploy.names import network_of
from amldask.deploy.present import Present
from amldask.deploy.sizes import CLOSED, Region, has_gpu
from amldask.errors import AmlDaskError

ZONES = "Microsoft.Network/privateDnsZones"
#: The template's default, then the nearest to it.
REDUNDANCIES = ("RAGRS", "GRS", "ZRS", "LRS")
USES = ("cluster", "login", "endpoint")


def check_sizes(arm: Arm, present: Present, values: Json, location: str) -> Iterator[str]:
    """Takes out of `values` the GPU clusters that cannot be had, and refuses any other such compute."""

    def is_new(name: str) -> bool:
        return name.lower() not in present.computes or present.computes[name.lower()].failed

    login = values["enableLogin"] and is_new(present.layout.login)
    clusters = [cluster for cluster in values["clusters"] if is_new(cluster["name"])]
    if not login and not clusters:
        return
    region = Region.read(arm, present.layout.group.subscription, location)
    if region is None:
        yield "Sizes and quota were not checked: Azure shows them only to a Reader of the subscription."
        return
    problems = []
    if login and (problem := region.problem(values["loginSize"], "Dedicated", now=True)):
        problems.append(f"loginSize: {problem}")
    elif login:
        yield from _unlisted(region, values["loginSize"], "Dedicated")
        region.take(values["loginSize"])
    for cluster in clusters:
        name, size, tier = cluster["name"], cluster["size"], cluster.get("tier", "Dedicated")
        if not (problem := region.problem(size, tier)):
            yield from _unlisted(region, size, tier)
            if (room := region.room(size, tier)) is not None and room < cluster["maxNodes"]:
                yield f"The quota allows {room} of the {cluster['maxNodes']} nodes of the cluster {name}."
        elif has_gpu(size) and len(values["clusters"]) > 1:
            values["clusters"] = [each for each in values["clusters"] if each is not cluster]
            yield f"The cluster {name} is left out, until you deploy again. {problem}"
        else:
            problems.append(f"the cluster {name}: {problem}")
    if problems:
        lines = "".join(f"\n  {each}" for each in problems)
        raise AmlDaskError(f"These computes cannot be created. Change their sizes in the parameters:{lines}")
    for size in {each["size"] for each in clusters if each in values["clusters"]} | (
        {values["loginSize"]} if login else set()
    ):
        if CLOSED.fullmatch(size):
            yield f"{size} is closed to new subscriptions and to more quota. Prefer a newer size."


def _unlisted(region: Region, size: str, tier: str) -> Iterator[str]:
    if not region.lists_quota(size, tier):
        yield f"Azure lists no quota for {size} in {region.name}, so it may have none. Look in the studio."


def redundancies(arm: Arm, subscription: str, location: str) -> set[str]:
    """Those that the region has for a storage account. None of them if Azure does not show that."""
    scope = f"/subscriptions/{subscription}"
    skus = unless(409, lambda: visible(lambda: arm.items(scope, "providers/Microsoft.Storage/skus")))
    found = set()
    for sku in skus or []:
        is_here = location in map(str.lower, sku.get("locations") or []) and not sku.get("restrictions")
        if is_here and sku.get("kind") == "StorageV2" and sku["name"].startswith("Standard_"):
            found.add(sku["name"].removeprefix("Standard_"))
    return found


def choose_redundancy(arm: Arm, layout: ResourceLayout, values: Json, location: str) -> Iterator[str]:
    """Fits a new storage account to its region: one with no pair has no geographic redundancy."""
    offered = redundancies(arm, layout.group.subscription, location)
    asked = values["storage"].get("redundancy")
    if not offered or (asked or REDUNDANCIES[0]) in offered:
        return
    nearest = next((kind for kind in REDUNDANCIES if kind in offered), None)
    if asked or not nearest:
        raise AmlDaskError(
            f"{location} has no storage of the redundancy {asked or REDUNDANCIES[0]}; it has "
            f"{', '.join(sorted(offered))}. Put one of those in the parameter storage.redundancy."
        )
    values["storage"] = values["storage"] | {"redundancy": nearest}
    yield f"{location} has no {REDUNDANCIES[0]} storage, so the account will be {nearest}."


def check_vault_name(arm: Arm, layout: ResourceLayout) -> None:
    name, subscription = short(layout.id_of("keyVault")), f"/subscriptions/{layout.group.subscription}"
    for vault in visible(lambda: arm.items(subscription, "providers/Microsoft.KeyVault/deletedVaults")) or []:
        if vault["name"].lower() == name:
            fields = vault["properties"]
            purge = "" if fields.get("purgeProtectionEnabled") else f" or `az keyvault purge --name {name}`"
            raise AmlDaskError(
                f"A deleted vault holds the name {name} until {fields.get('scheduledPurgeDate', '')[:10]}. "
                f"Run `az keyvault recover --name {name}`{purge}, or choose another --name."
            )


def _zones(arm: Arm, values: Json) -> list[str]:
    """The IDs of the team's private DNS zones that the endpoints are registered in."""
    group = values.get("existingNetwork", {}).get("dnsZonesResourceGroupId")
    clouds = json.loads((asset_folder("bicep") / "private-zones.json").read_text("utf-8"))
    zones = clouds.get(arm.access.cloud.name, clouds["AzureCloud"])
    services = zones if values["privateDependencies"] else ["amlworkspace"]
    return [f"{group}/providers/{ZONES}/{zone}" for service in services for zone in zones[service] if group]


def needs(arm: Arm, layout: ResourceLayout, values: Json) -> Iterator[roles.Need]:
    """The rights that the deployment takes outside its resource group."""
    if "existingNetwork" in values:
        for use in USES:
            yield layout.subnet_id(values, use), "Microsoft.Network/virtualNetworks/subnets/join/action"
    yield from ((zone, f"{ZONES}/join/action") for zone in _zones(arm, values))
    if logs := values["logAnalyticsResourceId"]:
        yield logs, "Microsoft.OperationalInsights/workspaces/sharedKeys/action"
    if vault := values["keyVault"].get("sessionKeysVaultResourceId"):
        if (visible(lambda: arm.get(vault)) or {}).get("properties", {}).get("enableRbacAuthorization"):
            yield vault, "Microsoft.Authorization/roleAssignments/write"
        yield vault.rpartition("/providers/")[0], "Microsoft.Resources/deployments/write"


def check_named_resources(arm: Arm, layout: ResourceLayout, values: Json, location: str) -> Iterator[str]:
    """Refuses parameters that name what does not exist. What the caller may not read is taken to exist."""
    subnets = [layout.subnet_id(values, use) for use in USES if "existingNetwork" in values]
    named = [*subnets, *_zones(arm, values), values["logAnalyticsResourceId"]]
    named.append(values["keyVault"].get("sessionKeysVaultResourceId"))
    found = {each: unless(403, lambda each=each: [arm.find(each)]) for each in filter(None, named)}  # type: ignore[misc]
    if missing := [each for each in found if found[each] == [None]]:
        raise AmlDaskError(
            "The parameters name resources that do not exist:"
            + "".join(f"\n  {each}" for each in missing)
            + f"\nPut your own in a copy of the file. Those that ship are in {asset_folder('infra')}."
        )
    if not subnets:
        return
    network = arm.get(network_of(subnets[0]))
    if network["location"] != location:
        raise AmlDaskError(
            f"The network {network['name']} is in {network['location']}, and the workspace would be in "
            f"{location}. Deploy to a resource group in the network's region."
        )
    if not _zones(arm, values):
        yield "With no dnsZonesResourceGroupId, a policy or you must register the endpoints in DNS."
    endpoints = arm.get(subnets[-1])
    if subnets[-1] not in subnets[:2] and not endpoints["properties"].get("networkSecurityGroup"):
        yield f"{short(subnets[-1])} has no security group. It holds no compute, so amldask adds none."
