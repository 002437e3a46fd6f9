"""Reads clusters and ComputeInstances, with the VM size, price and quota where the caller may."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import isodate

from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.base import Compute, Instance
from amldask.errors import AmlDaskError, BackendError, printable, suggestion
from amldask.model.job import Price

#: By a pattern of its code or message, what to do about a cluster's error.
FIXES = {
    "quota": "Ask for fewer nodes, use another pool, or request more quota in the studio.",
    "subnet.*(full|address)|address.*subnet": "Ask for fewer nodes, or use a cluster in a larger subnet.",
    "policy": "Ask whoever assigned that policy.",
    "alloca|capacity|SkuNotAvailable": "The region lacks this VM size now. Wait, or use another pool.",
    "": "The cluster's page in the studio shows more, and `amldask doctor` checks its network.",
}


def read_compute(access: Access, pool: str) -> Compute:
    with explained(f"read the compute {pool}"):
        _ = access.ml  # First, since two threads that import the SDK at once can deadlock.
    with ThreadPoolExecutor() as threads:
        workspace = threads.submit(_read_workspace, access)
        return replace(_read_cluster(access, pool), **workspace.result())


def _read_cluster(access: Access, pool: str) -> Compute:
    compute = _get(access, pool)
    if compute is None or compute.type.lower() != "amlcompute":
        with explained("list the workspace's clusters"):
            real = sorted(each.name for each in access.ml.compute.list(compute_type="amlcompute"))
        raise AmlDaskError(
            f"Workspace {access.workspace.name} has no cluster {pool!r}.{suggestion(pool, real)} "
            + (f"Choose one with --pool: {', '.join(real)}." if real else "It has none; create one first.")
        )
    assigned = getattr(compute.identity, "user_assigned_identities", None) or []
    cluster = Compute(
        name=compute.name,
        size=compute.size,
        max_nodes=compute.max_instances,
        subnet=getattr(compute.network_settings, "subnet", None),
        low_priority="low" in str(compute.tier).lower(),
        has_identity=str(getattr(compute.identity, "type", "none")).lower() != "none",
        identities=tuple(filter(None, (_field(each, "clientId", "client_id") for each in assigned))),
    )
    return _sized(access, cluster, compute.location)


def read_serverless(access: Access, name: str, size: str | None, spot: bool) -> Compute:
    """Its nodes can have a user-assigned identity of the workspace's, and no other."""
    with explained(f"read the workspace {access.workspace.name}"):
        _ = access.ml
    workspace = Arm(access).get(access.workspace.resource_id)
    assigned = (workspace.get("identity") or {}).get("userAssignedIdentities") or {}
    clients = tuple(filter(None, (each.get("clientId") for each in assigned.values())))
    found = Compute(name, size or "", low_priority=spot, has_identity=bool(assigned), identities=clients)
    found = replace(found, **_read_workspace(access), serverless=True)
    return _sized(access, found, workspace["location"]) if size else found


def _sized(access: Access, cluster: Compute, location: str) -> Compute:
    # For a role that may not read sizes: the name's number is about its cores, each with 2 GiB or more.
    if named_cores := re.search(r"\d+", cluster.size):
        cluster = replace(cluster, shared_memory=max(int(named_cores[0]), 2) * 2**30)
    with ThreadPoolExecutor() as threads:
        sizes = threads.submit(_optional, access.ml.compute.list_sizes, location)
        usages = threads.submit(_optional, access.ml.compute.list_usage, location)
    size = next((each for each in sizes.result() if each.name.lower() == cluster.size.lower()), None)
    if cluster.serverless and size is None and (names := [each.name for each in sizes.result()]):
        raise AmlDaskError(
            f"Azure ML has no VM size {cluster.size} in {location}.{suggestion(cluster.size, names)} "
            "`az ml compute list-sizes` shows those that it has."
        )
    cores = _field(size, "vCPUs", "v_cp_us")
    if size is None or not cores:
        return cluster
    quota, free = _quota_cores(usages.result(), size.family, cluster.low_priority)
    memory = int(_field(size, "memoryGB", "memory_gb") * 2**30)
    return replace(
        cluster,
        cores=cores,
        memory=memory,
        shared_memory=max(memory // 2, 2 * 2**30),  # Half is what Linux gives outside a container.
        gpus=size.gpus or 0,
        price=list_price(_field(size, "estimatedVMPrices", "estimated_vm_prices")),
        quota_nodes=None if quota is None else quota // cores,
        free_quota_nodes=None if free is None else max(0, free) // cores,
    )


def read_instance(access: Access, name: str) -> Instance | None:
    compute = _get(access, name)
    if compute is None:
        return None
    network = getattr(compute, "network_settings", None)
    return Instance(
        name,
        getattr(network, "private_ip_address", None),
        getattr(network, "subnet", None),
        _seconds(getattr(compute, "idle_time_before_shutdown", None)),
    )


def _seconds(duration: str | None) -> float | None:
    """The length of an ISO 8601 duration. None if it is unset, zero or unreadable, since it only advises."""
    try:
        return isodate.parse_duration(duration or "").total_seconds() or None
    except ValueError:
        return None


def read_errors(access: Access, name: str) -> list[str]:
    """Why the cluster is not getting nodes, in Azure's words, each with its fix. The SDK drops this field."""
    compute = Arm(access).get(f"{access.workspace.resource_id}/computes/{name}")["properties"]
    found = []
    for entry in [
        *((compute.get("properties") or {}).get("errors") or []),
        *(compute.get("provisioningErrors") or []),
    ]:
        error = entry.get("error") or entry
        messages = (
            str(each.get("message") or "").rstrip(". ") for each in [error, *(error.get("details") or [])]
        )
        text = " ".join(printable(f"{error.get('code')}: {'. '.join(filter(None, messages))}").split())[:1000]
        found.append(f"{text}. " + next(fix for sign, fix in FIXES.items() if re.search(sign, text, re.I)))
    return list(dict.fromkeys(found))


def _read_workspace(access: Access) -> dict[str, Any]:
    """The fields of a `Compute` that come from its workspace, where the caller may read them."""
    arm = Arm(access)

    @cache
    def properties(resource_id: str | None) -> Json:
        with suppress(BackendError):
            return arm.get(resource_id)["properties"] if resource_id else {}
        return {}

    def first_restricted(*resource_ids: str | None) -> str | None:
        for resource_id in filter(None, resource_ids):
            found = properties(resource_id)
            rules = found.get("networkRuleSet") or found.get("networkAcls") or {}
            if found.get("publicNetworkAccess") == "Disabled" or rules.get("defaultAction") == "Deny":
                return short(resource_id)
        return None

    fields = properties(access.workspace.resource_id)
    registry = fields.get("containerRegistry")
    account = fields.get("storageAccount")
    found: dict[str, Any] = {}
    if properties(registry) and not properties(registry).get("adminUserEnabled"):
        found["keyless_registry"] = registry
    if ((fields.get("managedNetwork") or {}).get("isolationMode") or "Disabled").lower() != "disabled":
        return found | {"managed_network": True}
    if (fields.get("serverlessComputeSettings") or {}).get("serverlessComputeCustomSubnet"):
        return found
    found["blocks_serverless"] = first_restricted(access.workspace.resource_id, account)
    if not fields.get("imageBuildCompute"):
        found["blocks_builds"] = first_restricted(registry, account)
    return found


def _get(access: Access, name: str) -> Any:
    try:
        with explained(f"read the compute {name} of workspace {access.workspace.name}"):
            return access.ml.compute.get(name)
    except BackendError as error:
        if error.status != 404:
            raise
        return None


def _optional(listing: Any, location: str) -> list[Any]:
    """Sizes and quota belong to the subscription, which a resource-group role may not read."""
    try:
        with explained("read sizes and quota"):
            return list(listing(location=location))
    except BackendError:
        return []


def _field(item: Any, *spellings: str) -> Any:
    """The SDK leaves these attributes None and keeps their data under the REST names."""
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    return next((fields[name] for name in spellings if fields.get(name) is not None), None)


def list_price(prices: Any) -> Price | None:
    """Always the dedicated price: a spot node's varies, and may rise to it."""
    for each in _field(prices, "values") or []:
        linux = str(_field(each, "osType", "os_type")).lower() == "linux"
        if linux and str(_field(each, "vmTier", "vm_tier")).lower() == "standard":
            hourly = float(_field(each, "retailPrice", "retail_price") or 0)
            return Price(hourly, _field(prices, "billingCurrency", "billing_currency")) if hourly else None
    return None


def _plain(family: object) -> str:
    """Azure spells one family as `standard NCASv3_T4 Family` and as `standardNCASv3T4Family`."""
    return re.sub(r"[ _]", "", str(family)).lower()


def _quota_cores(usages: list[Any], family: str, low_priority: bool) -> tuple[int | None, int | None]:
    """The tightest limit on these cores, and the least that is unused. A negative limit means none."""
    names = ("totallowprioritycores",) if low_priority else (_plain(family), "totaldedicatedcores")
    tier = "dedicated" if low_priority else "lowpriority"
    rows = [
        (usage.limit, usage.limit - (_field(usage, "currentValue", "current_value") or 0))
        for usage in usages
        if _plain(_field(usage.name, "value")) in names
        and tier not in str(usage.type).lower()
        and usage.limit is not None
        and usage.limit >= 0
    ]
    return (min(row[0] for row in rows), min(row[1] for row in rows)) if rows else (None, None)
