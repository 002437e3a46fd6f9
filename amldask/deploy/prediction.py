"""A workspace's network as it will be after a deployment, so that its rules can be planned before."""

from __future__ import annotations

from amldask.backends.azure.arm import Arm, Json, short
from amldask.deploy.names import network_of, own_group_id
from amldask.deploy.present import Present
from amldask.deploy.topology import ComputeResource, Topology, read_topology


def predict(arm: Arm, present: Present, values: Json, location: str) -> Topology:
    """A login instance that is yet to be made has its whole subnet for an address."""
    layout, public = present.layout, not values["privateNetwork"]
    new = [
        _compute(cluster["name"], "AmlCompute", layout.subnet_id(values), public)
        for cluster in values["clusters"]
        if cluster["name"].lower() not in present.computes
    ]
    login = _compute(layout.login, "ComputeInstance", layout.subnet_id(values, "login"), public)
    if values["enableLogin"] and not present.login:
        login.fields["sshSettings"] = {
            "sshPublicAccess": "Enabled" if values["enableLoginSsh"] else "Disabled"
        }
        new.append(login)
    computes, workspace_id = [*present.computes.values(), *new], layout.id_of("workspace")
    if present.subnet or "existingNetwork" in values:
        topology = read_topology(arm, workspace_id, computes)
    else:
        topology = read_topology(arm, workspace_id, list(present.computes.values()))
        network, group = _new_network(layout.subnet_id(values), values["prefixes"], location)
        networks = topology.networks | {network["id"].lower(): network}
        groups = {group["id"].lower(): group} | topology.groups
        topology = Topology(workspace_id, computes, networks, groups, topology.tables)
    login.fields["connectivityEndpoints"] = {"privateIpAddress": topology.prefixes(login.subnet)[0]}
    return topology


def _compute(name: str, kind: str, subnet_id: str, public: bool) -> ComputeResource:
    fields = {"subnet": {"id": subnet_id}, "enableNodePublicIp": public}
    return ComputeResource({"name": name, "properties": {"computeType": kind, "properties": fields}})


def _new_network(subnet_id: str, prefixes: Json, location: str) -> tuple[Json, Json]:
    """The network and its security group, which has no rules yet."""
    group_id = own_group_id(subnet_id)
    subnet = {"addressPrefix": prefixes["cluster"], "networkSecurityGroup": {"id": group_id}}
    fields = {
        "addressSpace": {"addressPrefixes": [prefixes["virtualNetwork"]]},
        "subnets": [{"id": subnet_id, "properties": subnet}],
    }
    group = {"id": group_id, "name": short(group_id), "tags": {"created-by": "amldask"}, "properties": {}}
    return {"id": network_of(subnet_id), "location": location, "properties": fields}, group
