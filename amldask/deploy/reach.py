"""Whether machines in a subnet have a way out to Azure's services, and reach a vault or a storage account."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from amldask.backends.azure.arm import Arm, Json, short
from amldask.deploy.names import network_of
from amldask.deploy.topology import Topology
from amldask.deploy.traffic import Traffic, addresses, first_against, ports
from amldask.errors import AmlDaskError

#: The service tags that every compute must reach, with their TCP ports.
SERVICES = {
    "AzureActiveDirectory": ("80", "443"),
    "AzureMachineLearning": ("443", "8787", "18881"),
    "AzureResourceManager": ("443",),
    "BatchNodeManagement": ("443",),
    "Storage": ("443",),
    "MicrosoftContainerRegistry": ("443",),
    "AzureFrontDoor.FirstParty": ("443",),
}
HOSTS = "The platform guide lists what must be reached."


class Service(NamedTuple):
    """What a resource serves: the service tag of its public endpoint, and the group of a private one."""

    tag: str
    group: str


VAULT = Service("AzureKeyVault", "vault")
BLOBS = Service("Storage", "blob")


class Doubt(AmlDaskError):
    """Something that may stop a pool, or is unwise, and is no reason to refuse."""


def check_way_out(arm: Arm, topology: Topology, subnet: str, public_ip: bool) -> str:
    """Raises a Doubt where routes that Azure does not show may decide."""
    fields, name = topology.subnets[subnet]["properties"], short(topology.subnets[subnet]["id"])
    for tag, listed in SERVICES.items():
        _check_group(topology, subnet, tag, listed)
    table = arm.get(fields["routeTable"]["id"]) if fields.get("routeTable") else {"properties": {}}
    routes = {
        each["properties"]["addressPrefix"].lower(): each for each in table["properties"].get("routes") or []
    }
    region, hops = _region(topology, subnet), set()
    for tag in SERVICES:
        prefixes = [each.lower() for each in (*_spellings(tag, region), "0.0.0.0/0")]
        route = next((routes[each] for each in prefixes if each in routes), None)
        hops.add(hop := route["properties"]["nextHopType"] if route else "Internet")
        if route and hop in ("None", "VnetLocal"):
            raise AmlDaskError(
                f"{name} has no way out to {tag}: the route {route['name']} of {table['name']} drops that "
                f"traffic. Route it to a firewall or the internet. {HOSTS}"
            )
    if "Internet" in hops and not public_ip and not fields.get("natGateway"):
        problem = f"{name} has no NAT gateway and no route to a firewall, and its computes have no public IP"
        gateways = any(each.get("useRemoteGateways") for each in topology.peerings(subnet))
        if gateways and not table["properties"].get("disableBgpRoutePropagation"):
            raise Doubt(f"{problem}. They have a way out only if the hub's gateway announces one. {HOSTS}")
        raise AmlDaskError(f"{problem}, so they have no way out to Azure. Give it either. {HOSTS}")
    if hops != {"Internet"}:
        return f"{name} is routed through a firewall or gateway, whose rules are not checked. {HOSTS}"
    return f"{name} goes out through {'a NAT gateway' if fields.get('natGateway') else 'public IPs'}."


def is_guarded(resource: Json) -> bool:
    """Whether a vault or a storage account turns some networks away."""
    firewall = resource["properties"].get("networkAcls") or {}
    return not _is_public(resource) or firewall.get("defaultAction") == "Deny"


def check_reaches(arm: Arm, topology: Topology, subnet: str, resource: Json, service: Service) -> str:
    """Follows the way from a subnet to a vault or a storage account, by private endpoint or firewall."""
    name = short(topology.subnets[subnet]["id"])
    target = resource["name"]
    near = [
        endpoint
        for endpoint in _endpoints(arm, resource, service)
        if topology.joins(subnet, endpoint["properties"]["subnet"]["id"])
    ]
    if resolved := next((endpoint for endpoint in near if _resolves(arm, topology, subnet, endpoint)), None):
        _check_endpoint(arm, topology, subnet, resolved)
        return f"{name} reaches {target} through the private endpoint {resolved['name']}."
    firewall = resource["properties"].get("networkAcls") or {}
    admitted = {rule["id"].lower() for rule in firewall.get("virtualNetworkRules") or []}
    if not is_guarded(resource) or (_is_public(resource) and subnet in admitted):
        _check_group(topology, subnet, service.tag, ["443"])
        return f"{name} reaches the public endpoint of {target}."
    if near:
        raise AmlDaskError(
            f"{name} cannot reach {target}: no private DNS zone that is linked to its network holds "
            f"the endpoint {near[0]['name']}. Register the endpoint in the zone, and link the zone."
        )
    if _is_public(resource) and firewall.get("ipRules"):
        raise Doubt(f"The firewall of {target} admits some addresses. {name} must go out through one.")
    raise AmlDaskError(
        f"{name} cannot reach {target}: its firewall does not admit that subnet, and it has no "
        "private endpoint in that network or a peered one. Add either."
    )


def _is_public(resource: Json) -> bool:
    return (resource["properties"].get("publicNetworkAccess") or "").lower() != "disabled"


def _endpoints(arm: Arm, resource: Json, service: Service) -> Iterator[Json]:
    """The approved private endpoints of this service. A storage account has others for its file shares."""
    for connection in resource["properties"].get("privateEndpointConnections") or []:
        if connection["properties"]["privateLinkServiceConnectionState"]["status"] != "Approved":
            continue
        endpoint = arm.get(connection["properties"]["privateEndpoint"]["id"])
        groups = [
            group.lower()
            for kind in ("privateLinkServiceConnections", "manualPrivateLinkServiceConnections")
            for link in endpoint["properties"].get(kind) or []
            for group in link["properties"].get("groupIds") or []
        ]
        if service.group in groups:
            yield endpoint


def _resolves(arm: Arm, topology: Topology, subnet: str, endpoint: Json) -> bool:
    """A network's own DNS servers are taken to know the endpoint."""
    network = network_of(subnet)
    if (topology.networks[network]["properties"].get("dhcpOptions") or {}).get("dnsServers"):
        return True
    return any(
        link["properties"]["virtualNetwork"]["id"].lower() == network
        for group in arm.items(endpoint["id"], "privateDnsZoneGroups")
        for zone in group["properties"]["privateDnsZoneConfigs"]
        for link in arm.items(zone["properties"]["privateDnsZoneId"], "virtualNetworkLinks")
    )


def _check_endpoint(arm: Arm, topology: Topology, subnet: str, endpoint: Json) -> None:
    """Follows the connection out of the nodes' security group, if Azure gives the endpoint's address."""
    for card in endpoint["properties"].get("networkInterfaces") or []:
        for each in arm.get(card["id"])["properties"]["ipConfigurations"]:
            _check_group(topology, subnet, each["properties"]["privateIPAddress"], ["443"])


def _region(topology: Topology, subnet: str) -> str:
    return str(topology.networks[network_of(subnet)]["location"])


def _spellings(tag: str, region: str) -> list[str]:
    """The service tags that take in this one, narrowest first."""
    return [tag] if tag[0].isdigit() else [f"{tag}.{region}", tag, f"AzureCloud.{region}", "AzureCloud"]


def _check_group(topology: Topology, subnet: str, tag: str, listed: Iterable[str]) -> None:
    service, alike = addresses([tag]), addresses(_spellings(tag, _region(topology, subnet)))
    rules = [
        replace(rule, traffic=rule.traffic._replace(destinations=service))
        for rule in topology.rules_at(subnet)
        if rule.traffic.destinations & alike
    ]
    for port in listed:
        traffic = Traffic(addresses(topology.prefixes(subnet)), service, ports([port]))
        if obstacle := first_against(rules, [traffic], allowed=True, inbound=False):
            raise AmlDaskError(
                f"{short(topology.subnets[subnet]['id'])} has no way out to {tag} on TCP {port}: {obstacle} "
                f"of {short(topology.group_of(subnet))} blocks it. Allow it ahead of that rule. {HOSTS}"
            )
