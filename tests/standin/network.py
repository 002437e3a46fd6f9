"""Networks, subnets and security groups: a PUT replaces, with etags, 409, 412 and long-running operations."""

import copy
import ipaddress
import re

from tests.standin import resources
from tests.standin.resources import GROUP_PATH, SOON, children, get, kind_of, parent_of, provider, put
from tests.standin.server import LOCATION, Refusal, route, setup
from tests.standin.workspace import SIZES, SUBNET_ID, VNET_ID

NETWORKS, GROUPS = "Microsoft.Network/virtualNetworks", "Microsoft.Network/networkSecurityGroups"
RESOURCE = f"({GROUP_PATH}/providers/(?:{NETWORKS}|{GROUPS})/[^/]+(?:/(?:subnets|securityRules)/[^/]+)?)"
COMPUTES = "Microsoft.MachineLearningServices/workspaces/computes"


@setup
def first_network(azure):
    #: Addresses in use, by the ID of the subnet.
    azure.addresses_used = {}
    add_network(azure, VNET_ID, "10.0.0.0/16")
    put(azure, SUBNET_ID, {"properties": {"addressPrefix": "10.0.1.0/24"}})


def add_network(azure, network_id, prefix, **properties):
    space = {"addressSpace": {"addressPrefixes": [prefix]}}
    return put(azure, network_id, {"location": LOCATION, "properties": space | properties})


def users_of(azure, group_id):
    subnets = [each for each in azure.resources.values() if each.get("type") == f"{NETWORKS}/subnets"]
    return [
        s
        for s in subnets
        if s["properties"].get("networkSecurityGroup", {}).get("id", "").lower() == group_id.lower()
    ]


def view(azure, resource_id):
    """The resource as a GET shows it, with its children."""
    shown = copy.deepcopy(get(azure, resource_id))
    if shown.get("type") == NETWORKS:
        shown["properties"]["subnets"] = copy.deepcopy(children(azure, resource_id, "subnets"))
    elif shown.get("type") == GROUPS:
        shown["properties"]["securityRules"] = copy.deepcopy(children(azure, resource_id, "securityRules"))
        shown["properties"]["subnets"] = [{"id": each["id"]} for each in users_of(azure, resource_id)]
    return shown


@provider(GROUPS)
def put_group(azure, new, old):
    for rule in children(azure, new["id"], "securityRules"):
        del azure.resources[rule["id"].lower()]
    azure.resources[new["id"].lower()] = new
    for rule in new["properties"].pop("securityRules", []):
        put(azure, f"{new['id']}/securityRules/{rule['name']}", rule)


@provider(f"{GROUPS}/securityRules")
def put_rule(azure, new, old):
    fields, group = new["properties"], get(azure, parent_of(new["id"]))
    if (
        not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,78}\w)?", new["name"])
        or len(fields.get("description", "")) > 140
    ):
        raise Refusal(400, "InvalidResourceName", f"The name or description of {new['name']} is not valid.")
    if not 100 <= fields["priority"] <= 4096:
        raise Refusal(400, "SecurityRuleInvalidPriority", f"{fields['priority']} is outside 100-4096.")
    for end in ("source", "destination"):
        prefixes = [ipaddress.ip_network(each) for each in fields.setdefault(f"{end}AddressPrefixes", [])]
        if any(a.overlaps(b) for at, a in enumerate(prefixes) for b in prefixes[:at]):
            raise Refusal(400, "OverlappingSubnetsNotPermittedInSecurityRule", f"In {new['name']}.")
        fields.setdefault(f"{end}PortRanges", [])
    siblings = [each for each in children(azure, group["id"], "securityRules") if each is not old]
    for other in siblings:
        if all(other["properties"][key] == fields[key] for key in ("priority", "direction")):
            raise Refusal(400, "SecurityRuleConflict", f"{new['name']} conflicts with rule {other['name']}.")
    if len(siblings) >= 1000:
        raise Refusal(400, "SecurityRulesLimitReached", "A security group holds at most 1000 rules.")
    resources.touch(azure, group)


@provider(f"{NETWORKS}/subnets")
def put_subnet(azure, new, old):
    for key in ("networkSecurityGroup", "natGateway"):
        if key in new["properties"] and new["properties"][key]["id"].lower() not in azure.resources:
            raise Refusal(400, "InvalidResourceReference", f"{new['properties'][key]['id']} was not found.")


@provider(COMPUTES)
def put_compute(azure, new, old):
    fields = new["properties"]["properties"]
    subnet = get(azure, fields["subnet"]["id"])
    fields.setdefault("enableNodePublicIp", True)
    if old:
        before = old["properties"]["properties"]
        for key in ("vmSize", "vmPriority", "subnet", "enableNodePublicIp", "sshSettings", "setupScripts"):
            if str(before.get(key)).lower() != str(fields.get(key)).lower():
                raise Refusal(400, "BadRequest", f"The property {key} of {new['name']} cannot be updated.")
        fields.update({key: before[key] for key in before.keys() & {"connectivityEndpoints"}})
        return
    check_new_compute(azure, new)
    group = subnet["properties"].get("networkSecurityGroup")
    sources = [
        r["properties"].get("sourceAddressPrefix")
        for r in children(azure, (group or {}).get("id"), "securityRules")
    ]
    if group and fields["enableNodePublicIp"] and "AzureMachineLearning" not in sources:
        raise Refusal(
            400, "NetworkSecurityGroupBlocks", f"Azure ML cannot reach {new['name']} on port 44224."
        )
    table = azure.resources.get(subnet["properties"].get("routeTable", {}).get("id", "").lower(), {})
    hops = [each["properties"]["nextHopType"] for each in table.get("properties", {}).get("routes", [])]
    if not (
        fields["enableNodePublicIp"] or "natGateway" in subnet["properties"] or "VirtualAppliance" in hops
    ):
        raise Refusal(400, "NoOutboundAccess", f"{new['name']} has no way out of its subnet.")
    if new["properties"]["computeType"] == "ComputeInstance":
        used = azure.addresses_used[subnet["id"]] = azure.addresses_used.get(subnet["id"], 0) + 1
        address = ipaddress.ip_network(subnet["properties"]["addressPrefix"])[3 + used]
        fields["connectivityEndpoints"] = {"privateIpAddress": str(address)}


def check_new_compute(azure, new):
    fields, kind = new["properties"]["properties"], new["properties"]["computeType"]
    size = next((size for name, size in SIZES.items() if name.lower() == fields["vmSize"].lower()), None)
    if size is None:
        raise Refusal(400, "InvalidPropertyValue", f"The VM size {fields['vmSize']} is not supported.")
    family, cores, *_ = size
    limit, used = azure.quota.get(family, (0, 0))
    if fields.get("vmPriority") != "LowPriority" and limit - used * (kind == "ComputeInstance") < cores:
        message = f"The subscription has a {family} vCPU quota of {limit}, too little for one node."
        raise Refusal(400, "ClusterMinNodesExceedCoreQuota", message)
    if kind == "ComputeInstance":
        check_share_mount(azure, new)
    if kind == "ComputeInstance" and any(
        key.endswith(f"/computes/{new['name']}".lower()) for key in azure.resources
    ):
        raise Refusal(400, "BadRequest", f"The compute name {new['name']} is in use in this region.")


def check_share_mount(azure, instance):
    """Where datastores go by identity, an instance mounts the file share only as a user-assigned one."""
    workspace = get(azure, parent_of(instance["id"]))["properties"]
    assigned = (instance.get("identity") or {}).get("userAssignedIdentities") or {}
    principals = {identity["principalId"] for identity in assigned.values()}
    may_mount = any(
        who in principals and role == "storageFileDataPrivilegedContributor"
        for scope, who, role, _ in resources.assignments(azure)
        if scope.lower() == workspace["storageAccount"].lower()
    )
    if workspace.get("systemDatastoresAuthMode") == "identity" and not may_mount:
        raise Refusal(400, "StorageMountError", f"The setup of {instance['name']} failed to mount storage.")


@provider("Microsoft.Network/privateEndpoints")
def put_endpoint(azure, new, old):
    get(azure, new["properties"]["subnet"]["id"])
    [link] = new["properties"]["privateLinkServiceConnections"]
    target = get(azure, link["properties"]["privateLinkServiceId"])
    if "/registries/" in target["id"] and target["sku"]["name"] != "Premium":
        raise Refusal(400, "SkuNotSupported", "Private endpoints take a Premium registry.")
    if old and old["properties"]["subnet"] != new["properties"]["subnet"]:
        raise Refusal(400, "CannotChangeSubnetOnExistingPrivateEndpoint", f"{new['name']} cannot move.")
    if not old:
        state = {
            "privateEndpoint": {"id": new["id"]},
            "privateLinkServiceConnectionState": {"status": "Approved"},
        }
        target["properties"].setdefault("privateEndpointConnections", []).append({"properties": state})


@provider("Microsoft.Network/privateEndpoints/privateDnsZoneGroups")
def put_zone_group(azure, new, old):
    for zone in new["properties"]["privateDnsZoneConfigs"]:
        get(azure, zone["properties"]["privateDnsZoneId"])


@route("GET", RESOURCE)
def read(azure, request, resource_id):
    resources.authorize(azure, resource_id, kind_of(resource_id) + "/read")
    return view(azure, resource_id)


@route("GET", f"({GROUP_PATH})/providers/{GROUPS}")
def list_groups(azure, request, scope):
    resources.authorize(azure, scope, f"{GROUPS}/read")
    groups = [view(azure, each["id"]) for each in children(azure, scope, f"providers/{GROUPS}")]
    return resources.page(azure, request, groups, size=2)


@route("GET", f"({GROUP_PATH}/providers/{NETWORKS}/[^/]+)/usages")
def usages(azure, request, network_id):
    resources.authorize(azure, network_id, f"{NETWORKS}/usages/read")
    rows = []
    for subnet in children(azure, network_id, "subnets"):
        size = ipaddress.ip_network(subnet["properties"]["addressPrefix"]).num_addresses
        rows.append(
            {"id": subnet["id"], "limit": size - 5, "currentValue": azure.addresses_used.get(subnet["id"], 0)}
        )
    return {"value": rows}


def start_write(azure, request, resource_id, verb):
    """Checks the write, and returns the resource that it keeps busy."""
    kind = kind_of(resource_id)
    resources.authorize(azure, resource_id, f"{kind}/{verb}")
    top = parent_of(resource_id) if kind.count("/") > 1 else resource_id
    resources.check_idle(azure, top)
    if request.headers.get("If-Match") not in (
        None,
        azure.resources.get(resource_id.lower(), {}).get("etag"),
    ):
        raise Refusal(412, "PreconditionFailed", "The etag is not that of the resource.")
    return top


@route("PUT", RESOURCE)
def write(azure, request, resource_id):
    top = start_write(azure, request, resource_id, "write")
    for joined in request.body["properties"].values():
        if isinstance(joined, dict) and "id" in joined:
            resources.authorize(azure, joined["id"], kind_of(joined["id"]) + "/join/action")
    status = 200 if resource_id.lower() in azure.resources else 201
    fields = put(azure, resource_id, request.body)["properties"]
    fields["provisioningState"] = "Updating"
    url = resources.begin(azure, lambda: fields.update(provisioningState="Succeeded"), holds=top)
    return status, view(azure, resource_id), {"Azure-AsyncOperation": url, **SOON}


@route("DELETE", RESOURCE)
def delete(azure, request, resource_id):
    top = start_write(azure, request, resource_id, "delete")
    if resource_id.lower() not in azure.resources:
        return 204, None
    if users_of(azure, resource_id):
        raise Refusal(400, "InUseNetworkSecurityGroupCannotBeDeleted", f"{resource_id} is in use.")
    resources.touch(azure, get(azure, top))
    for key in [key for key in azure.resources if f"{key}/".startswith(resource_id.lower() + "/")]:
        del azure.resources[key]
    return 202, None, {"Azure-AsyncOperation": resources.begin(azure, holds=top), **SOON}
