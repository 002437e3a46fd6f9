"""What the networks and their security groups, as they are, do to each of Dask's flows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from amldask.backends.azure.arm import short
from amldask.checks.verdict import Skip, Unknown
from amldask.deploy.placement import duty
from amldask.deploy.plan import NO_SUBNET, machines, missing_path
from amldask.deploy.rules import Ports, dask_rules, kind_of, table
from amldask.deploy.topology import ComputeResource, Topology
from amldask.deploy.traffic import Rule, Traffic, first_against
from amldask.errors import AmlDaskError

#: The rules that `doctor` has a line for. SSH is not Dask's business.
FLOWS = tuple(rule["name"] for rule in table()["rules"] if rule["name"] != "ssh")


def check_one_network(topology: Topology, pool: ComputeResource, instances: list[ComputeResource]) -> str:
    for compute in (pool, *instances):
        if not compute.subnet:
            raise AmlDaskError(f"{compute.name} has no subnet. {NO_SUBNET}")
    for other in (*instances, pool):
        if problem := missing_path(topology, pool, other):
            raise AmlDaskError(problem)
    return f"{pool.name} shares a network or a peering with {', '.join(each.name for each in instances)}."


def check_flow(
    kind: str,
    topology: Topology,
    pool: ComputeResource,
    instances: list[ComputeResource],
    ports: Ports,
    host: str | None,
) -> str:
    """Follows the flow out of each source's subnet and into each destination's."""
    entry = next(rule for rule in table()["rules"] if rule["name"] == kind)
    allowed = entry["access"] == "Allow"
    clusters = [compute for compute in topology.computes if compute.is_cluster and compute.subnet]
    ends: dict[str, list[ComputeResource]] = {
        "instances": instances,
        "clusters": clusters if entry["from"] == entry["to"] else [pool],
        "public": [compute for compute in (pool, *instances) if compute.public],
    }
    if entry["to"] == "public" and not ends["public"]:
        raise Skip("No public IPs.")
    origins: list[ComputeResource | None] = [*ends[entry["from"]]] if entry["from"] in ends else [None]
    if entry["from"] == "instances" and host and not instances:
        origins = [None]
    checked = False
    for source, target in product(origins, ends[entry["to"]]):
        if entry["from"] == entry["to"] and pool not in (source, target):
            continue
        sources = machines(topology, [source]) if source else machines(topology, [], host)
        for rule in dask_rules(topology.workspace_id, sources, machines(topology, [target]), ports):
            if kind_of(rule["name"], topology.workspace_id) == kind:
                checked = True
                flow = Rule.parse(rule, topology.reach([]))
                what = f"TCP {','.join(rule['properties']['destinationPortRanges'])} to {target.name}"
                if allowed:
                    _check_open(topology, flow.traffic, source, target, what)
                else:
                    _check_closed(topology, flow, target, ports, host, what)
    if not checked:
        raise Unknown(
            "A machine at one end has no known address. Start the ComputeInstance, or see same-network."
        )
    return "Open." if allowed else "Closed to all but the machines of Dask."


def _groups(topology: Topology, compute: ComputeResource | None) -> Iterator[tuple[str, list[Rule]]]:
    if compute and (group_id := topology.group_of(compute.subnet)):
        yield short(group_id), topology.rules_at(compute.subnet)


def _check_open(
    topology: Topology, traffic: Traffic, source: ComputeResource | None, target: ComputeResource, what: str
) -> None:
    for end, inbound in ((source, False), (target, True)):
        for group, rules in _groups(topology, end):
            if obstacle := first_against(rules, [traffic], allowed=True, inbound=inbound):
                origin = f" from {source.name}" if source else ""
                fix = "Run `amldask deploy-network`." if inbound else "Allow it outbound, ahead of that rule."
                raise AmlDaskError(f"{what}{origin} is blocked by {obstacle} of {group}. {fix}")


def _check_closed(
    topology: Topology, deny: Rule, target: ComputeResource, ports: Ports, host: str | None, what: str
) -> None:
    if not topology.group_of(target.subnet):
        raise AmlDaskError(f"{what} is open: its subnet has no security group. Run `amldask deploy-network`.")
    everyone = machines(topology, topology.computes, host)
    wanted = [
        Rule.parse(rule, topology.reach([]))
        for rule in dask_rules(topology.workspace_id, everyone, everyone, ports)
    ]
    for group, rules in _groups(topology, target):
        others = [rule for rule in rules if not kind_of(rule.name, topology.workspace_id)]
        if obstacle := first_against(rules, duty(deny, wanted + others), allowed=False):
            raise AmlDaskError(
                f"{what} is open to others by {obstacle} of {group}. Run `amldask deploy-network`."
            )
