"""Reads a workspace's computes, their subnets and the security groups that concern them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from amldask.backends.azure.arm import Arm, Json, unless, visible
from amldask.deploy.names import GROUPS, Place, network_of
from amldask.deploy.traffic import Rule, Spans, addresses, group_rules
from amldask.errors import AmlDaskError

T = TypeVar("T")


@dataclass(frozen=True)
class ComputeResource:
    """A cluster or a ComputeInstance, as ARM has it."""

    resource: Json

    @property
    def name(self) -> str:
        return str(self.resource["name"])

    @property
    def is_cluster(self) -> bool:
        return self.resource["properties"]["computeType"] == "AmlCompute"

    @property
    def fields(self) -> Json:
        return self.resource["properties"].get("properties") or {}

    @property
    def subnet(self) -> str:
        """In lower case, as are the keys of a Topology. Empty for a compute outside any network."""
        return ((self.fields.get("subnet") or {}).get("id") or "").lower()

    @property
    def address(self) -> str | None:
        return (self.fields.get("connectivityEndpoints") or {}).get("privateIpAddress")

    @property
    def public(self) -> bool:
        return self.fields.get("enableNodePublicIp") is not False

    @property
    def public_ssh(self) -> bool:
        ssh = (self.fields.get("sshSettings") or {}).get("sshPublicAccess")
        return self.public and "Enabled" in (ssh, self.fields.get("remoteLoginPortPublicAccess"))

    @property
    def failed(self) -> bool:
        return self.resource["properties"].get("provisioningState") == "Failed"

    @property
    def principals(self) -> list[str]:
        """Its default identity comes first: the system-assigned one, or else the first user-assigned."""
        identity = self.resource.get("identity") or {}
        every = [identity, *(identity.get("userAssignedIdentities") or {}).values()]
        return [each["principalId"] for each in every if each and each.get("principalId")]


@dataclass(frozen=True)
class Topology:
    workspace_id: str
    computes: list[ComputeResource]
    #: The networks of the computes, and security groups, each by its ID in lower case.
    networks: dict[str, Json]
    groups: dict[str, Json]
    #: The route tables of the computes' subnets, where the caller may read them.
    tables: dict[str, Json] = field(default_factory=dict)

    @cached_property
    def subnets(self) -> dict[str, Json]:
        """Every subnet of those networks."""
        listed = (network["properties"].get("subnets") or [] for network in self.networks.values())
        return {subnet["id"].lower(): subnet for subnets in listed for subnet in subnets}

    def group_of(self, subnet: str) -> str:
        """The ID of the subnet's security group, or nothing."""
        return (self.subnets[subnet]["properties"].get("networkSecurityGroup") or {}).get("id", "")

    def prefixes(self, subnet: str) -> list[str]:
        fields = self.subnets[subnet]["properties"]
        listed = [fields.get("addressPrefix"), *(fields.get("addressPrefixes") or [])]
        return [prefix for prefix in listed if prefix and ":" not in prefix]

    def peerings(self, subnet: str) -> list[Json]:
        """The properties of the working peerings of the subnet's network."""
        listed = self.networks[network_of(subnet)]["properties"].get("virtualNetworkPeerings") or []
        return [
            each["properties"] for each in listed if each["properties"].get("peeringState") == "Connected"
        ]

    def joins(self, subnet: str, other: str) -> bool:
        """Whether the other subnet is in the same network, or in one that is peered with it."""
        peers = {peering["remoteVirtualNetwork"]["id"].lower() for peering in self.peerings(subnet)}
        return network_of(other.lower()) in {network_of(subnet), *peers}

    def table_of(self, subnet: str) -> str:
        """The ID of the subnet's route table, or nothing."""
        return (self.subnets[subnet]["properties"].get("routeTable") or {}).get("id", "")

    def dropping_route(self, subnet: str, destinations: list[str]) -> str | None:
        """The route that discards traffic to some of these prefixes, which are in its network or a peer."""
        table = self.tables.get(self.table_of(subnet).lower(), {"properties": {}})
        listed = table["properties"].get("routes") or []
        routes = [(each, addresses([each["properties"]["addressPrefix"]])) for each in listed]
        left, local = addresses(destinations), self.reach([subnet])
        # The narrowest prefix decides, and Azure's own routes to the networks beat any that is wider.
        for route, span in sorted(routes, key=lambda pair: sum(b - a for a, b in pair[1].ranges)):
            if span & left and not span - local:
                if route["properties"]["nextHopType"] == "None":
                    return f"the route {route['name']} of {table['name']}"
                left -= span
        return None

    def rules_at(self, subnet: str) -> list[Rule]:
        """The rules of the subnet's security group, Azure's default ones too. None if it has no group."""
        group_id = self.group_of(subnet)
        return group_rules(self.groups[group_id.lower()], self.reach([subnet])) if group_id else []

    def reach(self, subnets: Iterable[str]) -> Spans:
        """The addresses that the tag VirtualNetwork is known to stand for in these subnets."""
        spaces = []
        for subnet in subnets:
            spaces.append(self.networks[network_of(subnet)]["properties"]["addressSpace"])
            trusted = [each for each in self.peerings(subnet) if each.get("allowVirtualNetworkAccess", True)]
            spaces += [each.get("remoteAddressSpace") or {} for each in trusted]
        return addresses(prefix for space in spaces for prefix in space.get("addressPrefixes") or [])


def is_managed(workspace: Json) -> bool:
    mode = (workspace["properties"].get("managedNetwork") or {}).get("isolationMode") or "Disabled"
    return mode.lower() != "disabled"


def check_own_network(workspace: Json) -> None:
    if is_managed(workspace):
        mode = workspace["properties"]["managedNetwork"]["isolationMode"]
        raise AmlDaskError(
            f"Workspace {workspace['name']} has a managed virtual network ({mode}), where no rule can "
            "be added and nodes may not reach a scheduler. Use a workspace whose computes are in your own "
            "network; `amldask deploy-workspace` makes one."
        )


def read_computes(arm: Arm, workspace_id: str) -> list[ComputeResource]:
    kinds = ("AmlCompute", "ComputeInstance")
    listed = [
        each for each in arm.items(workspace_id, "computes") if each["properties"]["computeType"] in kinds
    ]
    return sorted(map(ComputeResource, listed), key=lambda compute: compute.name)


def read_networks(arm: Arm, workspace_id: str, computes: list[ComputeResource]) -> Topology:
    """The networks of these computes, and the security groups of their subnets."""
    placed = [compute for compute in computes if compute.subnet]
    wanted = {network_of(compute.fields["subnet"]["id"]) for compute in placed}
    topology = Topology(workspace_id, computes, _by_id(_each(arm.get, wanted)), {})
    for compute in placed:
        if compute.subnet not in topology.subnets:
            raise AmlDaskError(
                f"The subnet {compute.fields['subnet']['id']} of {compute.name} no longer exists. "
                "Delete the compute and create it again in a subnet that does."
            )
    topology.groups.update(_by_id(_each(arm.get, {topology.group_of(each.subnet) for each in placed} - {""})))
    tables = {topology.table_of(each.subnet) for each in placed} - {""}
    topology.tables.update(_by_id(_each(lambda table: visible(lambda: arm.get(table)), tables)))
    return topology


def read_topology(arm: Arm, workspace_id: str, computes: list[ComputeResource] | None = None) -> Topology:
    """Also the groups near by, which may hold what an earlier run left or a compute that is gone needed."""
    if computes is None:
        check_own_network(arm.get(workspace_id))
        computes = read_computes(arm, workspace_id)
    topology = read_networks(arm, workspace_id, computes)
    scopes = {Place.of(each).scope for each in [workspace_id.lower(), *topology.networks]}
    for listed in _each(lambda scope: visible(lambda: arm.items(scope, f"providers/{GROUPS}")), scopes):
        topology.groups.update(_by_id(listed or []))
    further = {topology.group_of(subnet).lower() for subnet in topology.subnets} - {"", *topology.groups}
    topology.groups.update(_by_id(_each(lambda group: unless(403, lambda: arm.find(group)), further)))
    return topology


def _each(read: Callable[[str], T], ids: set[str]) -> list[T]:
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(read, sorted(ids)))


def _by_id(resources: Iterable[Json | None]) -> dict[str, Json]:
    return {resource["id"].lower(): resource for resource in resources if resource}
