"""Builds and inspects networks in the stand-in."""

import copy
import json
import subprocess
from pathlib import Path

from amldask.deploy.names import rule_prefix
from tests.needs import TOOLS, need
from tests.standin import deployments, network, policy, resources
from tests.standin.server import GROUP_ID, LOCATION, SUBSCRIPTION, WORKSPACE_ID
from tests.standin.workspace import SUBNET_ID, VNET_ID
from tests.support import ROOT

TEMPLATE = "infra/amlhpc_simple.json"
GROUPS = f"{GROUP_ID}/providers/Microsoft.Network/networkSecurityGroups"
OURS, THEIRS = f"{GROUPS}/amldask-vnscience-cluster", f"{GROUPS}/corporate"
ROUTES = f"{GROUP_ID}/providers/Microsoft.Network/routeTables/firewall"
PREFIX = rule_prefix(WORKSPACE_ID)
PERSON = "12345678-aaaa-bbbb-cccc-1234567890ab"
SOMEBODY = {"objectId": "somebody", "tenantId": "t", "permissions": {"secrets": ["get"]}}
HUB = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups"
SPOKE_GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/network/providers/Microsoft.Network"
SPOKE = f"{SPOKE_GROUP}/virtualNetworks/spoke"
ZONES = f"{HUB}/dns/providers/Microsoft.Network/privateDnsZones"
LOGS = f"{HUB}/management/providers/Microsoft.OperationalInsights/workspaces/logs"


def rule(name, priority, access, source="*", destination="*", ports="*", **more):
    fields = {
        "priority": priority,
        "access": access,
        "direction": "Inbound",
        "protocol": "*",
        "sourcePortRange": "*",
    }
    for key, value in (("sourceAddressPrefix", source), ("destinationAddressPrefix", destination)):
        fields[key + "es" * isinstance(value, list)] = value
    fields["destinationPortRange" + "s" * isinstance(ports, list)] = ports
    return {"name": name, "properties": fields | more}


def add_rule(azure, group_id, added):
    resources.put(azure, f"{group_id}/securityRules/{added['name']}", added)


def guard(azure, *rules, subnet=SUBNET_ID, group=THEIRS):
    """Gives a subnet somebody else's security group."""
    resources.put(azure, group, {"location": LOCATION, "properties": {"securityRules": list(rules)}})
    change_subnet(azure, subnet, networkSecurityGroup={"id": group})


def change_subnet(azure, subnet, **properties):
    resources.put(azure, subnet, {"properties": resources.get(azure, subnet)["properties"] | properties})


def add_subnet(azure, name, prefix, network_id=VNET_ID):
    return resources.put(azure, f"{network_id}/subnets/{name}", {"properties": {"addressPrefix": prefix}})[
        "id"
    ]


def group_of(azure, subnet=SUBNET_ID):
    return resources.get(azure, subnet)["properties"].get("networkSecurityGroup", {}).get("id")


def rules_in(azure, group_id, prefix=PREFIX):
    """The properties of each rule, by its name without the prefix."""
    listed = network.view(azure, group_id)["properties"]["securityRules"]
    return {each["name"].removeprefix(prefix): each["properties"] for each in listed}


def state(azure):
    """All resources but deployments, without the etags that any write changes."""
    kept = {key: each for key, each in azure.resources.items() if "/deployments/" not in key}
    return {key: copy.deepcopy(each) | {"etag": None} for key, each in kept.items()}


def writes(azure):
    return [r for r in azure.requests if r.method != "GET" and not r.path.endswith("/whatIf")]


def az_deploy(azure, template, scope=GROUP_ID, **values):
    """What `az deployment group create` does with a compiled template. Returns the outputs."""
    properties = {
        "template": template if isinstance(template, dict) else json.loads((ROOT / template).read_text())
    }
    properties["parameters"] = {key: {"value": value} for key, value in values.items()}
    result = deployments.deploy(azure, f"{scope}/providers/{deployments.DEPLOYMENTS}/by-hand", properties)
    steps = [step["properties"] for each in azure.resources.values() for step in each.get("steps", [])]
    assert "error" not in result, [step["statusMessage"] for step in steps if "statusMessage" in step]
    return {key: each["value"] for key, each in result["outputs"].items()}


def shipped(name):
    listed = json.loads((ROOT / f"infra/{name}.parameters.json").read_text())["parameters"]
    return {key: each["value"] for key, each in listed.items()}


def amlhpc_template():
    found = sorted(TOOLS.glob("amlhpc-template/amlhpc/templates/amlhpc_simple.json"))
    need(found, "amlhpc's template is not installed; scripts/check-bicep gets it")
    return found[0]


def released(path):
    done = subprocess.run(["git", "-C", ROOT, "show", f"cd06094:{path}"], capture_output=True)
    need(done.returncode == 0, "this checkout lacks the history of release 0.1.0")
    return json.loads(done.stdout)


def released_values(file):
    listed = released(f"infra/{file}.parameters.json")["parameters"]
    return {key: entry["value"] for key, entry in listed.items()}


def deploy_release(azure, file, **more):
    return Made(azure, az_deploy(azure, released(TEMPLATE), **released_values(file) | more)["workspaceName"])


class Made:
    """The resources of a deployed workspace."""

    def __init__(self, azure, name, scope=GROUP_ID):
        stem = name.removeprefix("ml")
        self.azure, self.id = azure, f"{scope}/providers/{resources.ML}/{name}"
        self.network = f"{scope}/providers/Microsoft.Network/virtualNetworks/vn{stem}"
        self.subnet = f"{self.network}/subnets/cluster"
        self.vault_id = f"{scope}/providers/Microsoft.KeyVault/vaults/kv{stem}"

    @property
    def computes(self):
        return {
            each["name"].partition("-")[0]: each
            for each in resources.children(self.azure, self.id, "computes")
        }

    @property
    def serverless_principals(self):
        assigned = resources.get(self.azure, self.id)["identity"].get("userAssignedIdentities", {})
        return [identity["principalId"] for identity in assigned.values()]

    def fields(self, name):
        return self.computes[name]["properties"]["properties"]

    def roles(self, name):
        principal = resources.default_principal(self.computes[name]) if name in self.computes else name
        return {role for _, who, role, _ in resources.assignments(self.azure) if who == principal}

    @property
    def policies(self):
        return resources.get(self.azure, self.vault_id)["properties"]["accessPolicies"]

    @property
    def rules(self):
        listed = rules_in(self.azure, group_of(self.azure, self.subnet))
        return {name.split("-", 3)[-1]: fields for name, fields in listed.items()}

    def add_what_others_would(self):
        self.policies.append(SOMEBODY)
        add_subnet(self.azure, "theirs", "10.0.9.0/24", self.network)
        change_subnet(self.azure, self.subnet, routeTable={"id": ROUTES})
        change_subnet(self.azure, f"{self.network}/subnets/anf", delegations=[{"name": "netapp"}])


def parameter_file(**values):
    listed = {key: {"value": value} for key, value in ({"name": "team"} | values).items()}
    Path("parameters.json").write_text(json.dumps({"parameters": listed}))
    return "--parameters", "parameters.json"


def deploy(task, azure, *flags):
    """Runs deploy-workspace, and returns what it made, with the command's warnings as `said`."""
    done = task("deploy-workspace", *flags, "--yes", "--json")
    made = Made(azure, done.json["workspace"])
    made.said, made.settings, made.changes = done.err, done.json["settings"], done.json["changes"]
    return made


def route(prefix, hop):
    return {"name": f"to-{hop}", "properties": {"addressPrefix": prefix, "nextHopType": hop}}


def landing_zone(azure):
    """The spoke, hub and policies that landing-zone.bicepparam expects."""
    for group in (SPOKE_GROUP.rpartition("/providers/")[0], f"{HUB}/dns", f"{HUB}/management"):
        resources.put(azure, group, {"location": LOCATION})
    resources.put(azure, LOGS, {})
    network.add_network(azure, SPOKE, "10.20.0.0/16")
    routes = {"properties": {"routes": [route("0.0.0.0/0", "VirtualAppliance")]}}
    table = resources.put(azure, f"{SPOKE_GROUP}/routeTables/to-hub", routes)
    for index, name in enumerate(("nodes", "logins", "endpoints")):
        subnet = add_subnet(azure, name, f"10.20.{index}.0/24", SPOKE)
        change_subnet(azure, subnet, routeTable={"id": table["id"]}, defaultOutboundAccess=False)
        rules = rule("https", 200, "Allow", "VirtualNetwork", ports="443"), rule("no-lateral", 4000, "Deny")
        guard(azure, *rules, subnet=subnet, group=f"{SPOKE_GROUP}/networkSecurityGroups/{name}")
    for zone in (
        "api.azureml.ms",
        "notebooks.azure.net",
        "vaultcore.azure.net",
        "azurecr.io",
        "blob.core.windows.net",
        "file.core.windows.net",
    ):
        made = resources.put(azure, f"{ZONES}/privatelink.{zone}", {})
        link = {"properties": {"virtualNetwork": {"id": SPOKE}}}
        resources.put(azure, f"{made['id']}/virtualNetworkLinks/spoke", link)
    azure.policies = set(policy.LANDING_ZONE)
