import json
import os
from pathlib import Path

import pytest
import yaml

from tests.infra.scenery import (
    PERSON,
    SOMEBODY,
    THEIRS,
    Made,
    add_rule,
    amlhpc_template,
    az_deploy,
    group_of,
    guard,
    parameter_file,
    rule,
    shipped,
    state,
    writes,
)
from tests.standin import resources
from tests.standin.server import SUBSCRIPTION
from tests.standin.workspace import VAULT_ID, cluster, instance
from tests.support import write

NEW_GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/Fresh"
FRESH = ("--subscription", SUBSCRIPTION, "--resource-group", "Fresh", "--location", "West Europe")


def test_a_new_group_gets_a_workspace_whose_printed_settings_work(cloud, task, cli):
    preview = task("deploy-workspace", "--parameters", "sample", *FRESH, "--what-if", "--json").json
    assert preview["applied"] is False and preview["changes"][0] == {
        "action": "create",
        "resource": NEW_GROUP,
    }
    assert "--yes" in task("deploy-workspace", "--parameters", "sample", *FRESH, code=1).err
    assert writes(cloud) == []

    done = cli("deploy-workspace", "--parameters", "sample", "--name", "team", *FRESH, "--yes")
    assert "-workspace: Succeeded" in done.stderr
    Path("amldask.yaml").write_text(done.stdout)
    settings = yaml.safe_load(done.stdout)
    assert (settings["resource_group"], settings["pool"], "tls" in settings) == ("Fresh", "cpu", False)
    made = Made(cloud, settings["workspace"], NEW_GROUP)
    assert {each["properties"]["properties"]["subnet"]["id"] for each in made.computes.values()} == {
        made.subnet
    }
    assert made.roles("cpu") == made.roles("gpu") == {"acrPull", "storageBlobDataContributor"}
    assert made.computes["gpu"]["tags"] == {"workload": "dask"}
    assert made.rules["workers-to-scheduler"]["destinationAddressPrefixes"] == ["10.0.1.4/32"]
    assert not cloud.seen("PUT", "/securityRules/"), (
        "the template's rules are those that deploy-network wants"
    )
    task("deploy-network", "--check")
    checks = task("doctor", "--json").json["checks"]
    assert [check["name"] for check in checks if check["result"] in ("warn", "unknown")] == []


def test_the_hardened_workspace_is_private_and_passes_doctor(cloud, task):
    file = parameter_file(**shipped("hardened"), loginUserObjectId=PERSON)
    result = task("deploy-workspace", *file, "--yes", "--json").json
    made = Made(cloud, result["workspace"])
    assert not any(made.fields(name)["enableNodePublicIp"] for name in made.computes)
    assert made.fields("login")["personalComputeInstanceSettings"]["assignedUser"]["objectId"] == PERSON
    assert made.fields("login")["vmSize"] == "Standard_D4ds_v4"
    assert made.roles("login") == {
        "reader",
        "dataScientist",
        "storageBlobDataContributor",
        "keyVaultSecretsOfficer",
    }
    assert made.roles(PERSON) == {"dataScientist", "keyVaultSecretsOfficer", "storageBlobDataContributor"}
    assert made.roles("cpu") == {"acrPull", "storageBlobDataContributor", "keyVaultSecretsUser"}
    assert "natGateway" in resources.get(cloud, made.subnet)["properties"] and "management" not in made.rules
    assert resources.get(cloud, made.id)["properties"]["publicNetworkAccess"] == "Disabled"
    assert any("/privateEndpoints/" in each for each in cloud.deployed)
    assert yaml.safe_load(result["settings"])["tls"] == "vault"
    Path("amldask.yaml").write_text(result["settings"])
    task("doctor")


def test_the_second_deployment_keeps_what_others_added_and_covers_their_computes(cloud, task):
    made = Made(
        cloud, task("deploy-workspace", "--parameters", "sample", "--yes", "--json").json["workspace"]
    )
    made.add_what_others_would()
    add_rule(cloud, group_of(cloud, made.subnet), rule("theirs", 1004, "Allow", ports="443"))
    before = state(cloud)
    cloud.deployed.clear()
    task("deploy-workspace", "--parameters", "sample", "--yes")
    assert state(cloud) == before
    assert not [each for each in cloud.deployed if "Microsoft.Network" in each]

    resources.put(cloud, f"{made.id}/computes/desk", instance("desk", subnet=made.subnet))
    assert "close-scheduler" in task("deploy-workspace", "--parameters", "sample", "--what-if").out
    task("deploy-workspace", "--parameters", "sample", "--yes")
    assert made.rules["close-scheduler"]["destinationAddressPrefixes"] == ["10.0.1.4/32", "10.0.1.5/32"]


def test_the_template_alone_can_be_deployed_twice(cloud):
    values = shipped("sample") | {"enableLoginSsh": True, "loginSshPublicKey": "ssh-rsa AAAA"}
    values |= {"tls": "vault", "keyVault": {"useRoles": False}}
    made = Made(cloud, az_deploy(cloud, "infra/amlhpc_simple.json", **values)["workspaceName"])
    assert len(made.rules) == 7 and len(made.policies) == 4
    made.add_what_others_would()
    add_rule(cloud, group_of(cloud, made.subnet), rule("theirs", 300, "Allow", ports="443"))
    before = state(cloud)
    az_deploy(cloud, "infra/amlhpc_simple.json", **values)
    assert state(cloud) == before

    guard(cloud, subnet=made.subnet)
    az_deploy(cloud, "infra/amlhpc_simple.json", **values)
    assert group_of(cloud, made.subnet) == THEIRS


@pytest.mark.parametrize("way", ["command", "command, their own group", "az"])
def test_it_deploys_over_an_amlhpc_workspace_and_replaces_nothing(cloud, task, way):
    outputs = az_deploy(cloud, amlhpc_template(), name="amlhpc")
    made = Made(cloud, outputs["workspaceName"])
    made.add_what_others_would()
    if "group" in way:
        guard(
            cloud,
            rule("aml", 1000, "Allow", "AzureMachineLearning"),
            rule("rest", 1001, "Deny"),
            subnet=made.subnet,
        )
    before = state(cloud)
    if way == "az":
        keep = ["keyVault", "virtualNetwork", "login"]
        assert az_deploy(cloud, "infra/amlhpc_simple.json", name="amlhpc", keep=keep) == outputs
    else:
        task("deploy-workspace", "--name", "amlhpc", "--yes")
    after = state(cloud)
    added = {after[key]["type"].rpartition("/")[2] for key in after.keys() - before.keys()}
    assert added <= {"networkSecurityGroups", "securityRules", "roleAssignments"}
    assert before.keys() <= after.keys() and SOMEBODY in made.policies
    for untouched in (made.computes["login"]["id"], made.network, f"{made.network}/subnets/anf"):
        assert after[untouched.lower()] == before[untouched.lower()]
    assert (
        before[made.subnet.lower()]["properties"].items() <= after[made.subnet.lower()]["properties"].items()
    )
    assert "contributor" in made.roles("login")
    task("deploy-network", "--workspace", outputs["workspaceName"], "--check")


def grants(resources):
    listed = [each["properties"] for key, each in resources.items() if "/roleassignments/" in key]
    return {(each["scope"], each["roleDefinitionId"][-36:]) for each in listed}


def test_a_new_workspace_has_every_resource_and_parameter_of_amlhpc(cloud):
    theirs = json.loads(amlhpc_template().read_text())["parameters"]
    ours = json.loads((Path(__file__).parents[2] / "infra/amlhpc_simple.json").read_text())["parameters"]
    for key, declared in theirs.items():
        assert [ours[key].get(part) for part in ("type", "defaultValue")] == [
            declared.get(part) for part in ("type", "defaultValue")
        ]
    empty = dict(cloud.resources)
    az_deploy(cloud, amlhpc_template(), name="amlhpc")
    expected, cloud.resources = state(cloud), empty
    az_deploy(cloud, "infra/amlhpc_simple.json", name="amlhpc", leastPrivilege=False)
    found = state(cloud)
    assert grants(expected) <= grants(found)
    for key in [key for key in expected if "/roleassignments/" not in key]:
        for part in ("addressPrefix", "addressSpace", "image"):
            assert expected[key].get("properties", {}).get(part) == found[key].get("properties", {}).get(part)


def test_edits_that_azure_cannot_apply_in_place_are_named_and_the_rest_applies(cloud, task):
    small = {"name": "cpu", "size": "Standard_F4s_v2", "maxNodes": 2}
    file = parameter_file(clusters=[small], leastPrivilege=False)
    made = Made(cloud, task("deploy-workspace", *file, "--yes", "--json").json["workspace"])
    prefixes = {"virtualNetwork": "10.5.0.0/16", "cluster": "10.5.1.0/24", "anf": "10.5.2.0/24"}
    large = small | {"size": "Standard_F72s_v2", "maxNodes": 9}
    file = parameter_file(
        clusters=[large], loginSize="Standard_D4s_v3", prefixes=prefixes, leastPrivilege=True
    )
    warnings = task("deploy-workspace", *file, "--yes").err
    for words in ("size of the cluster cpu", "loginSize", "prefixes is not applied", "takes no role away"):
        assert words in warnings
    assert (made.fields("cpu")["vmSize"], made.fields("cpu")["scaleSettings"]["maxNodeCount"]) == (
        small["size"],
        9,
    )

    cloud.requests.clear()
    assert "public IP" in task("deploy-workspace", *parameter_file(privateNetwork=True), "--yes", code=1).err
    cloud.resources[f"{made.id}/computes/f4s".lower()] = cluster("f4s", subnet=None)
    assert "f4s has no subnet" in task("deploy-workspace", *parameter_file(), "--yes", code=1).err
    assert writes(cloud) == []


def test_own_ports_and_prefixes_reach_the_rules_and_the_settings_without_a_login(cloud, task):
    ports = {"scheduler": ["9000"], "workers": ["31000-31200"], "dashboard": ["9001"]}
    prefixes = {"virtualNetwork": "10.5.0.0/16", "cluster": "10.5.4.0/22", "anf": "10.5.2.0/24"}
    file = parameter_file(ports=ports, prefixes=prefixes, enableLogin=False)
    Path("amldask.yaml").write_text(printed := task("deploy-workspace", *file, "--yes").out)
    settings = yaml.safe_load(printed)
    assert (settings["port"], settings["dashboard_port"], settings["worker_ports"]) == (
        9000,
        9001,
        "31000:31200",
    )
    made = Made(cloud, settings["workspace"])
    assert list(made.computes) == ["f4s"]
    closed = made.rules["close-workers"]
    assert (closed["destinationAddressPrefixes"], closed["destinationPortRanges"]) == (
        ["10.5.4.0/22"],
        ["31000-31200"],
    )
    task("deploy-network", "--check")


def test_a_failure_shows_the_resource_s_own_error_and_the_next_run_finishes(cloud, task):
    cloud.broken["/computes/gpu$"] = ("ClusterMinNodesExceedCoreQuota", "The [family] has no quota left.")
    error = task("deploy-workspace", "--parameters", "sample", "--yes", code=1).err.rpartition("Error: ")[2]
    assert "computes/gpu: ClusterMinNodesExceedCoreQuota: The [family] has no quota left." in error
    assert "Please list" not in error
    cloud.broken.clear()
    cloud.fail("GET", "^/operations/", 400, skip=2)  # Past the what-if, the deployment is left running.
    task("deploy-workspace", "--parameters", "sample", "--yes", code=1)
    done = task("deploy-workspace", "--parameters", "sample", "--yes", "--json")
    assert "an earlier run started" in done.err
    assert Made(cloud, done.json["workspace"]).computes.keys() == {"cpu", "gpu", "login"}


def test_a_bicepparam_file_is_compiled_where_there_is_a_compiler(cloud, task, bicep, monkeypatch):
    write("main.bicep", "param name string\noutput name string = name\n")
    sample = write("team.bicepparam", "using 'main.bicep'\nparam name = toLower('TEAM')\n")
    monkeypatch.setenv("PATH", "")
    assert "Bicep compiler" in task("deploy-workspace", "--parameters", sample, code=1).err
    for name, value in (bicep.variables | {"PATH": f"{bicep.program.parent}:{os.defpath}"}).items():
        monkeypatch.setenv(name, value)
    assert "workspaces/mlteam" in task("deploy-workspace", "--parameters", sample, "--what-if").out


PORTS = {"scheduler": ["8786"], "workers": ["30000-30100"], "dashboard": []}
PREFIXES = {"virtualNetwork": "10.0.0.0/16", "cluster": "10.0.1.0/24", "anf": "10.0.2.0/24"}
NETWORK = {"resourceGroupName": "g", "name": "v", "clusterSubnetName": "s"}
CPU = {"name": "cpu", "size": "Standard_F4s_v2", "maxNodes": 2}


@pytest.mark.parametrize(
    ("values", "flags", "words"),
    [
        ({"name": None}, [], "needs a name"),
        ({}, ["--name", "My-Team"], "only a-z and 0-9"),
        ({}, ["--name", "ab"], "length of name must be at least 4"),
        ({"cluster": []}, [], "Did you mean 'clusters'?"),
        ({"enableLogin": "no"}, [], "enableLogin must be of type bool"),
        (
            {"clusters": [CPU | {"tier": "Spot"}]},
            [],
            "clusters[0].tier must be one of Dedicated, LowPriority",
        ),
        ({"clusters": [{"name": "cpu"}]}, [], "clusters[0].size is required"),
        ({"clusters": [CPU, CPU]}, [], "each name once"),
        ({"ports": PORTS | {"workers": ["8000-9000"]}}, [], "overlap"),
        ({"ports": PORTS | {"workers": ["9-1"]}}, [], "'9-1' is no port or range"),
        ({"prefixes": PREFIXES | {"cluster": "10.0.1/24"}}, [], "prefixes.cluster is malformed"),
        ({"prefixes": PREFIXES | {"cluster": "10.1.1.0/24"}}, [], "outside 10.0.0.0/16"),
        ({"prefixes": PREFIXES | {"cluster": "10.0.0.0/20"}}, [], "overlap"),
        ({"enableLoginSsh": True}, [], "needs loginSshPublicKey"),
        ({"loginUserObjectId": "ada@example.org"}, [], "no object ID"),
        ({"clusters": [CPU | {"tags": {"team": 7}}]}, [], "each tag must be text"),
        (
            {"clusters": [CPU | {"size": "Standard_D4ds_v44"}]},
            [],
            "offers no Standard_D4ds_v44 in westeurope. Standard_D4ds_v4 would",
        ),
        ({"storage": {"redundancy": "Standard_LRS"}}, [], "storage.redundancy must be one of GRS"),
        ({"logAnalyticsResourceId": "logs"}, [], "logAnalyticsResourceId is no resource ID"),
        ({"keyVault": {"sessionKeysVaultResourceId": ""}}, [], "is no resource ID"),
        ({"tls": "off"}, [], "tls must be one of storage, vault"),
        (
            {"tls": "storage", "keyVault": {"sessionKeysVaultResourceId": VAULT_ID}},
            [],
            "Leave one out",
        ),
        ({"existingNetwork": NETWORK | {"name": "/subscriptions/s/x"}}, [], "Give the name alone"),
        ({"existingNetwork": NETWORK}, [], "virtualNetworks/v/subnets/s\nPut your own"),
        ({"privateDependencies": True, "clusters": [CPU | {"size": "Standard_NC4as_T4_v3"}]}, [], "no GPU"),
        ({"loginSoftware": {"requirement": "amldask>=0.1"}}, [], "not one version"),
        ({"loginSoftware": {"requirement": "amldask @ git+https://h.test/r@main"}}, [], "not one version"),
        ({"loginSoftware": {"requirement": "amldask==0.1.0"}}, [], "may be a stranger's"),
        ({"loginSoftware": {"requirement": "amldask @ https://u:p@h.test/a.whl"}}, [], "has a password"),
        ({}, ["--location", "eastus"], "is in westeurope"),
        ({}, FRESH[:4], "Pass --location"),
        ({}, ["--resource-group", "other"], "Pass --subscription"),
    ],
)
def test_bad_input_is_named_before_any_write(cloud, task, values, flags, words):
    assert words in task("deploy-workspace", *parameter_file(**values), *flags, "--yes", code=1).err
    assert writes(cloud) == []


def test_a_contributor_learns_before_any_write_that_roles_must_be_assigned(cloud, task):
    cloud.permissions[""] = resources.ROLES["contributor"]
    assert "roleAssignments/write" in task("deploy-workspace", "--name", "team", "--yes", code=1).err
    assert writes(cloud) == []
