"""Random security groups, judged packet by packet by a checker that shares no code with the planner."""

import copy
import functools
import itertools
import random
from collections import Counter
from ipaddress import ip_address, ip_network

from amldask.deploy.names import rule_prefix
from amldask.deploy.plan import plan_removal, plan_rules
from amldask.deploy.rules import table
from amldask.deploy.topology import ComputeResource, Topology
from amldask.errors import AmlDaskError
from tests.infra.scenery import THEIRS, rule
from tests.standin.server import WORKSPACE_ID
from tests.standin.workspace import VNET_ID, cluster, instance

LOGINS, NODES = f"{VNET_ID}/subnets/logins", f"{VNET_ID}/subnets/nodes"
LOGIN, NEIGHBOUR, ML = "10.0.1.4", "10.0.1.5", "20.1.1.1"
WORKERS = ["10.0.2.7", "10.0.2.200"]
DESTINATIONS = [LOGIN, NEIGHBOUR, *WORKERS, "10.0.9.9"]
SOURCES = [*DESTINATIONS, ML, "203.0.113.9"]
PORTS = [22, 8785, 8786, 8787, 8790, 8799, 8800, 30000, 30100, 30101, 44224]
PACKETS = [
    *itertools.product(["Tcp"], SOURCES, DESTINATIONS, PORTS),
    *itertools.product(["Udp"], SOURCES[2:5], DESTINATIONS[::2], [8786, 30000]),
]
TAGS = {"*": "0.0.0.0/0", "VirtualNetwork": "10.0.0.0/16", "AzureMachineLearning": ML, "Storage": "20.9.9.9"}
PREFIXES = [*TAGS, "Internet", "10.0.0.0/8", "10.0.1.0/24", "10.0.2.0/24", "10.0.2.128/25", LOGIN]
RANGES = [
    "*",
    "22",
    "443",
    "8786",
    "8000-9000",
    "8799-30000",
    "30100-50000",
    ["80", "8787"],
    ["44224", "8790"],
]
DEFAULTS = [rule("vnet", 65000, "Allow", "VirtualNetwork", "VirtualNetwork"), rule("all", 65500, "Deny")]


@functools.cache
def holds(entry, value):
    if isinstance(value, int):
        return entry == "*" or int(entry.split("-")[0]) <= value <= int(entry.split("-")[-1])
    if entry == "Internet":
        return not value.startswith("10.")
    return ip_address(value) in ip_network(TAGS.get(entry, entry))


def verdicts(rules):
    found = {}
    for fields in sorted(
        (each["properties"] for each in rules + DEFAULTS), key=lambda each: each["priority"]
    ):
        if fields["direction"] == "Inbound":
            sides = [[each for each in ("Tcp", "Udp") if fields["protocol"] in ("*", each)]]
            for key, more, values in (
                ("sourceAddressPrefix", "es", SOURCES),
                ("destinationAddressPrefix", "es", DESTINATIONS),
                ("destinationPortRange", "s", PORTS),
            ):
                entries = fields.get(key + more) or [fields[key]]
                sides.append([value for value in values if any(holds(entry, value) for entry in entries)])
            for packet in itertools.product(*sides):
                found.setdefault(packet, fields["access"])
    return {packet: found[packet] for packet in PACKETS}


def required(packet, logins):
    """The verdict that Dask needs, or None where the packet is none of its business."""
    protocol, source, destination, port = packet
    if protocol != "Tcp":
        return None
    if destination in logins and port in (8786, 8787, 8790, 8799):
        return "Allow" if source in WORKERS and port != 8787 else "Deny"
    if destination in WORKERS and port in (30000, 30100):
        return "Allow" if source in WORKERS + logins else "Deny"
    return "Allow" if (source, port) == (ML, 44224) and destination != "10.0.9.9" else None


def random_rules(chance):
    priorities = {
        chance.choice([chance.randint(100, 115), chance.randint(995, 1095), chance.randint(100, 4096)])
        for _ in range(chance.randint(0, 9))
    }
    return [
        rule(
            f"theirs{priority}",
            priority,
            chance.choice(["Allow", "Deny"]),
            chance.choice([*PREFIXES, ["10.0.9.0/24", "10.0.2.0/25"]]),
            chance.choice(["*", "*", *PREFIXES]),
            chance.choice(RANGES),
            protocol=chance.choice(["*", "Tcp", "Tcp", "Udp"]),
            direction=chance.choice(["Inbound"] * 4 + ["Outbound"]),
        )
        for priority in sorted(priorities)
    ]


def topology(rules, workspace=WORKSPACE_ID, login=LOGIN):
    attached = {"networkSecurityGroup": {"id": THEIRS}}
    subnets = [
        {"id": subnet, "properties": {"addressPrefix": prefix, **attached}}
        for subnet, prefix in ((LOGINS, "10.0.1.0/24"), (NODES, "10.0.2.0/24"))
    ]
    vnet = {"properties": {"addressSpace": {"addressPrefixes": ["10.0.0.0/16"]}, "subnets": subnets}}
    group = {"id": THEIRS, "name": "corporate", "properties": {"securityRules": rules, "subnets": subnets}}
    computes = [
        ComputeResource(instance("login", login, LOGINS)),
        ComputeResource(cluster("cpu", subnet=NODES)),
    ]
    return Topology(workspace, computes, {VNET_ID.lower(): vnet}, {THEIRS.lower(): group})


def carried_out(plan, rules, workspace=WORKSPACE_ID):
    """The rules after the plan, each step of which Azure must accept."""
    rules = {each["name"]: each for each in copy.deepcopy(rules)}
    for step in plan.steps:
        assert step.kind == "rule" and step.body["name"].startswith(rule_prefix(workspace))
        rules[step.body["name"]] = step.body
        if step.action == "delete":
            del rules[step.body["name"]]
        inbound = [
            r["properties"]["priority"] for r in rules.values() if r["properties"]["direction"] == "Inbound"
        ]
        assert len(set(inbound)) == len(inbound) and all(100 <= each <= 4096 for each in inbound)
    return list(rules.values())


def deployed(rules, workspace=WORKSPACE_ID, login=LOGIN):
    after = carried_out(plan_rules(topology(rules, workspace, login), table()["ports"]), rules, workspace)
    assert plan_rules(topology(after, workspace, login), table()["ports"]).steps == []
    return after


def check(theirs, rules, logins):
    expected = {packet: required(packet, logins) or verdict for packet, verdict in verdicts(theirs).items()}
    assert verdicts(rules) == expected


def test_ours_take_effect_and_no_other_verdict_changes():
    outcomes = Counter()
    for seed in range(150):
        theirs = random_rules(chance := random.Random(seed))
        try:
            rules = deployed(theirs)
        except AmlDaskError as error:
            # Only a rule with fewer than six free priorities before it can be in the way.
            [named] = [
                each["properties"]["priority"] for each in theirs if f"rule {each['name']} " in str(error)
            ]
            inbound = {
                each["properties"]["priority"]
                for each in theirs
                if each["properties"]["direction"] == "Inbound"
            }
            assert len(set(range(100, named)) - inbound) < 6, seed
            outcomes["refused"] += 1
            continue
        check(theirs, rules, [LOGIN])
        outcomes["placed"] += 1

        taken = {each["properties"]["priority"] for each in rules}
        late = [each for each in random_rules(chance) if each["properties"]["priority"] not in taken][-3:]
        try:
            moved = deployed(rules + late)
            outcomes["moved"] += any(each not in moved for each in rules)
            check(theirs + late, moved, [LOGIN])
            shared = deployed(moved, WORKSPACE_ID + "2", NEIGHBOUR)
            # Whoever stays may have to move ahead of a rule that let in the machines of the one who left.
            left = deployed(
                carried_out(plan_removal(topology(shared)), shared), WORKSPACE_ID + "2", NEIGHBOUR
            )
        except AmlDaskError as error:
            assert "cannot take effect" in str(error)
            continue
        check(theirs + late, shared, [LOGIN, NEIGHBOUR])
        assert plan_rules(topology(shared), table()["ports"]).steps == []
        check(theirs + late, left, [NEIGHBOUR])
        outcomes["shared"] += 1
    assert outcomes["placed"] > 100 and min(outcomes[key] for key in ("refused", "moved", "shared")) > 3


def test_twenty_workspaces_fit_in_one_group():
    rules = [rule("rest", 4000, "Deny")]
    for index in range(20):
        rules = deployed(rules, f"{WORKSPACE_ID}{index}", f"10.0.1.{4 + index}")
    assert len(rules) == 121
    check(rules[:1], rules, [LOGIN, NEIGHBOUR])


def test_a_rule_that_an_earlier_one_overrides_is_not_in_the_way():
    theirs = [
        rule("dask", 100, "Allow", "10.0.2.0/24", ports="8786"),
        rule("rest", 101, "Deny", ports="8786"),
    ]
    check(theirs, deployed(theirs), [LOGIN])
