"""Compares a topology with what Dask needs, and lists the steps that close the gap. It only decides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Literal

from amldask.backends.azure.arm import Json, short
from amldask.deploy.names import network_of, own_group_id
from amldask.deploy.placement import LAST, place
from amldask.deploy.rules import Machines, Ports, dask_rules, is_amldask_rule, kind_of
from amldask.deploy.topology import ComputeResource, Topology
from amldask.deploy.traffic import Rule, Spans, against, first_against, group_rules
from amldask.errors import AmlDaskError

NO_SUBNET = "Azure cannot move a compute: delete it and create it again in the subnet of the others."


@dataclass(frozen=True)
class Step:
    action: Literal["create", "update", "delete", "attach", "detach"]
    kind: Literal["group", "rule", "subnet"]
    resource: str
    detail: str = ""
    #: A rule or a new group as it is to be, a rule to delete, or a subnet as it was read.
    body: Json = field(default_factory=dict)
    #: The security group that is attached or detached.
    group: str = ""


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    #: What the user should know before agreeing.
    notes: list[str] = field(default_factory=list)
    #: What blocks a flow of Dask's, and is not amldask's to change.
    blocked: list[str] = field(default_factory=list)
    #: The workspace's rules as they will be, by the ID of their group.
    rules: dict[str, list[Json]] = field(default_factory=dict)


def machines(topology: Topology, computes: Sequence[ComputeResource], host: str | None = None) -> Machines:
    """The addresses that rules know these computes by. `host` is a scheduler on some other machine."""
    placed = [compute for compute in computes if compute.subnet]

    def of(compute: ComputeResource) -> list[str]:
        return (
            topology.prefixes(compute.subnet) if compute.is_cluster else list(filter(None, [compute.address]))
        )

    instances = [address for each in placed if not each.is_cluster for address in of(each)]
    return {
        "instances": instances + ([host] if host else []),
        "clusters": [prefix for each in placed if each.is_cluster for prefix in of(each)],
        "public": [prefix for each in placed if each.public for prefix in topology.prefixes(each.subnet)],
        "ssh": [prefix for each in placed if each.public_ssh for prefix in of(each)],
    }


def plan_rules(topology: Topology, ports: Ports, pool: str | None = None, host: str | None = None) -> Plan:
    """The steps after which Dask's ports are open to the workspace's machines and closed to all others."""
    plan = Plan(notes=list(_check_computes(topology, pool)))
    plan.blocked += _unreachable(topology)
    guarded: dict[str, list[str]] = {}
    for subnet in sorted({compute.subnet for compute in topology.computes} - {""}):
        group_id = topology.group_of(subnet) or own_group_id(topology.subnets[subnet]["id"])
        guarded.setdefault(topology.groups.get(group_id.lower(), {}).get("id", group_id), []).append(subnet)

    sources = machines(topology, topology.computes, host)
    attachments = []
    for group_id, subnets in guarded.items():
        _plan_group(plan, topology, group_id, subnets, sources, ports)
        for subnet in subnets:
            found = topology.subnets[subnet]
            if not topology.group_of(subnet):
                attachments.append(Step("attach", "subnet", found["id"], short(group_id), found, group_id))
                plan.notes.append(
                    f"{short(found['id'])} has no security group. With one, Azure's default rules keep the "
                    "internet from any other machine in it."
                )
    plan.steps += attachments
    for group_id in sorted(topology.groups.keys() - {each.lower() for each in guarded}):
        _plan_retreat(plan, topology, topology.groups[group_id])
    return plan


def plan_removal(topology: Topology) -> Plan:
    plan = Plan()
    for _, group in sorted(topology.groups.items()):
        _plan_retreat(plan, topology, group)
    return plan


def _check_computes(topology: Topology, pool: str | None) -> Iterator[str]:
    """Refuses a workspace that Dask cannot use, and names the computes that the rules cannot cover."""
    clusters = [compute for compute in topology.computes if compute.is_cluster]
    if not clusters:
        raise AmlDaskError(
            f"Workspace {short(topology.workspace_id)} has no cluster. Create one in a subnet."
        )
    for compute in topology.computes:
        kind = "cluster" if compute.is_cluster else "ComputeInstance"
        if not compute.subnet:
            problem = f"The {kind} {compute.name} has no subnet, so Dask cannot use it. {NO_SUBNET}"
            needed = compute.name.lower() == (pool or "").lower() or not any(each.subnet for each in clusters)
            if compute.is_cluster and needed:
                raise AmlDaskError(problem)
            yield problem
    if len(clusters) == len(topology.computes):
        yield "The workspace has no ComputeInstance. Run `amldask deploy-network` once it has one."


def _unreachable(topology: Topology) -> Iterator[str]:
    placed = [compute for compute in topology.computes if compute.subnet]
    for compute in placed:
        if not compute.is_cluster and not compute.address:
            yield f"{compute.name} has no private IP now, so it gets no rules. Start it and run again."
    for one, other in combinations_with_replacement(placed, 2):
        if (one.is_cluster or other.is_cluster) and (problem := missing_path(topology, one, other)):
            yield problem


def missing_path(topology: Topology, one: ComputeResource, other: ComputeResource) -> str | None:
    """Why packets do not get from each to the other, whatever the security groups allow."""
    if not topology.joins(one.subnet, other.subnet):
        here, there = (short(network_of(each.subnet)) for each in (one, other))
        return (
            f"{one.name} is in {here} and {other.name} in {there}, which are not peered. "
            "Peer them, or create the cluster again beside the other."
        )
    for source, target in ((one, other), (other, one)):
        known = machines(topology, [target])
        if route := topology.dropping_route(source.subnet, [*known["instances"], *known["clusters"]]):
            return f"Traffic from {source.name} to {target.name} is discarded by {route}. Narrow that route."
    return None


def _plan_group(
    plan: Plan, topology: Topology, group_id: str, subnets: list[str], sources: Machines, ports: Ports
) -> None:
    group, reach = topology.groups.get(group_id.lower()), topology.reach(subnets)
    behind = machines(topology, [compute for compute in topology.computes if compute.subnet in subnets])
    # SSH that worked without a group goes on working with ours. In anybody else's group that is their say.
    targets = behind if group is None or is_ours(group) else {**behind, "ssh": []}
    wanted = dask_rules(topology.workspace_id, sources, targets, ports)
    present = _own_rules(topology, group)
    others = [rule for rule in group_rules(group, reach) if rule.name.lower() not in present]
    held = {name: rule["properties"]["priority"] for name, rule in present.items()}
    priorities = place([Rule.parse(rule, reach) for rule in wanted], others, held, short(group_id))
    for rule in wanted:
        rule["properties"]["priority"] = priorities[rule["name"]]
    plan.rules[group_id] = wanted

    if group is None:
        location = topology.networks[network_of(subnets[0])]["location"]
        body = {"name": short(group_id), "location": location, "securityRules": wanted}
        plan.steps.append(Step("create", "group", group_id, "\n".join(map(_summary, wanted)), body))
        return
    for name in held:
        claimed = held[name] in priorities.values() and held[name] != priorities.get(name)
        if name not in priorities or claimed:
            plan.steps.append(_rule_step("delete", group_id, present.pop(name)))
    for rule in wanted:  # Allow comes before Deny in the table, so live sessions are never cut.
        if rule["name"] not in present:
            plan.steps.append(_rule_step("create", group_id, rule))
        elif _differs(present[rule["name"]], rule, reach):
            plan.steps.append(_rule_step("update", group_id, rule))
        else:
            continue
        plan.notes += _overridden(Rule.parse(rule, reach), others, short(group_id))

    for rule in dask_rules(topology.workspace_id, behind, sources, ports):
        if "sourceAddressPrefixes" in rule["properties"]:
            leaving = [Rule.parse(rule, reach).traffic]
            if obstacle := first_against(others, leaving, allowed=True, inbound=False):
                flow = kind_of(rule["name"], topology.workspace_id)
                plan.blocked.append(
                    f"In {short(group_id)}, {obstacle} blocks {flow}. "
                    "amldask adds inbound rules only: allow that flow outbound yourself."
                )


def _overridden(rule: Rule, others: list[Rule], group: str) -> Iterator[str]:
    """Names each of the team's rules that would decide some of this traffic otherwise."""
    theirs = [each for each in others if each.priority <= LAST and not is_amldask_rule(each.name)]
    for other in against(theirs, [rule.traffic], rule.allows):
        if other.priority > rule.priority:
            yield f"In {group}, {rule} goes ahead of {other}, and overrides it on Dask's ports."


def _plan_retreat(plan: Plan, topology: Topology, group: Json) -> None:
    """Takes the workspace's rules out of a group, and the group too if it was made for them alone."""
    fields, own = group["properties"], _own_rules(topology, group)
    users = [
        each["id"].lower() for each in (fields.get("subnets") or []) + (fields.get("networkInterfaces") or [])
    ]
    if not own or not (users or is_ours(group)):  # A team's own group may be waiting to be attached.
        return
    used = {compute.subnet for compute in topology.computes}
    detachable = all(
        user in topology.subnets and (user in used or own_group_id(user).lower() == group["id"].lower())
        for user in users
    )
    if is_ours(group) and detachable and len(own) == len(fields["securityRules"]):
        for subnet in map(topology.subnets.__getitem__, users):
            plan.steps.append(Step("detach", "subnet", subnet["id"], group["name"], subnet, group["id"]))
        plan.steps.append(Step("delete", "group", group["id"], body=group))
        return
    denies_first = sorted(own.values(), key=lambda rule: -rule["properties"]["priority"])
    plan.steps += [_rule_step("delete", group["id"], rule) for rule in denies_first]
    reach = topology.reach(used.intersection(users))
    staying = [rule for rule in group_rules(group, reach) if rule.name.lower() not in own]
    for name, rule in own.items():
        needed = kind_of(name, topology.workspace_id) == "management" and used.intersection(users)
        if needed and first_against(staying, [Rule.parse(rule, reach).traffic], allowed=True):
            plan.notes.append(
                f"{group['name']} stays attached, and without {name} it keeps Azure ML from computes that "
                "have a public IP. Allow TCP 44224 from AzureMachineLearning there, or detach it."
            )


def is_ours(group: Json) -> bool:
    return (group.get("tags") or {}).get("created-by") == "amldask"


def _own_rules(topology: Topology, group: Json | None) -> dict[str, Json]:
    listed = (group["properties"].get("securityRules") or []) if group else []
    return {rule["name"].lower(): rule for rule in listed if kind_of(rule["name"], topology.workspace_id)}


def _differs(present: Json, wanted: Json, reach: Spans) -> bool:
    """In effect, since Azure may spell a rule otherwise than it was sent."""
    same = replace(Rule.parse(present, reach), name=wanted["name"]) == Rule.parse(wanted, reach)
    return not same or present["properties"].get("provisioningState") == "Failed"


def _rule_step(action: Literal["create", "update", "delete"], group_id: str, rule: Json) -> Step:
    detail = "" if action == "delete" else _summary(rule)
    return Step(action, "rule", f"{group_id}/securityRules/{rule['name']}", detail, rule)


def _summary(rule: Json) -> str:
    fields = rule["properties"]
    sources = fields.get("sourceAddressPrefixes") or [fields["sourceAddressPrefix"]]
    return (
        f"{fields['priority']} {fields['access']} TCP {','.join(fields['destinationPortRanges'])} "
        f"from {','.join(sources)} to {','.join(fields['destinationAddressPrefixes'])}"
    )
