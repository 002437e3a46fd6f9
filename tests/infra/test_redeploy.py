"""deploy-workspace on a new subscription, over what is there already, and with files as teams keep them."""

import copy
import json
from pathlib import Path

import pytest

from amldask.deploy.parameters import load_parameters
from amldask.errors import AmlDaskError
from tests.infra.scenery import (
    PERSON,
    TEMPLATE,
    Made,
    az_deploy,
    deploy,
    deploy_release,
    landing_zone,
    parameter_file,
    shipped,
    state,
    writes,
)
from tests.standin import resources
from tests.standin.server import GROUP_ID, LOCATION
from tests.standin.workspace import VAULT_ID

SAMPLE = ("--parameters", "sample")
T4 = "standard NCASv3_T4 Family"
CLUSTER_ROLES = {"acrPull", "storageBlobDataContributor"}
LOGIN_ROLES = {"reader", "dataScientist", "storageBlobDataContributor"}


def close_old_series(azure):
    """As on a subscription that is new."""
    for family in azure.quota.keys() - {"standardDDSv4Family"}:
        azure.quota[family] = [0, 0]
    azure.old_vault_apis_retired = True


def assert_repeats(task, azure, *flags):
    before = state(azure)
    assert deploy(task, azure, *flags).changes == []
    assert state(azure) == before


def delete(made, name):
    del made.azure.resources[made.computes[name]["id"].lower()]


@pytest.mark.parametrize("file", ["sample", "hardened"])
def test_a_new_subscription_with_no_gpu_quota_gets_all_but_the_gpu_cluster(cloud, task, file):
    close_old_series(cloud)
    made = deploy(task, cloud, "--parameters", file)
    assert made.computes.keys() == {"cpu", "login"} and "The cluster gpu is left out" in made.said
    assert made.roles("login") - LOGIN_ROLES == ({"keyVaultSecretsOfficer"} if file == "hardened" else set())
    assert made.roles("cpu") - CLUSTER_ROLES == ({"keyVaultSecretsUser"} if file == "hardened" else set())
    subnets = resources.children(cloud, made.network, "subnets")
    assert len(subnets) == 2 and all("networkSecurityGroup" in each["properties"] for each in subnets)
    assert_repeats(task, cloud, "--parameters", file)


def test_sizes_with_no_quota_are_refused_before_any_write_and_one_that_works_is_named(cloud, task):
    close_old_series(cloud)
    error = task("deploy-workspace", "--name", "team", "--yes", code=1).err
    assert "loginSize: " in error and "the cluster f4s: " in error and "closed to more quota" in error
    assert "Standard_D2ds_v4 would work" in error and "Standard_D4ds_v4 would work" in error
    cloud.quota["standardDDSv4Family"] = [6, 0]  # The login instance leaves too little for a node.
    assert "the cluster cpu: " in task("deploy-workspace", *SAMPLE, "--yes", code=1).err
    cloud.quota["standardDDSv4Family"] = [24, 0]
    assert "allows 5 of the 8 nodes" in task("deploy-workspace", *SAMPLE, "--what-if").err
    assert writes(cloud) == []


def test_where_quota_cannot_be_read_a_failed_cluster_costs_no_other_compute_its_roles(cloud, task):
    cloud.quota[T4], cloud.subscription_readable = [0, 0], False
    file = parameter_file(**shipped("sample") | {"clusters": shipped("sample")["clusters"][::-1]})
    said = task("deploy-workspace", *file, "--yes", code=1).err
    assert "quota were not checked" in said and "ClusterMinNodesExceedCoreQuota" in said
    [workspace] = resources.children(cloud, GROUP_ID, f"providers/{resources.ML}")
    made = Made(cloud, workspace["name"])
    assert made.roles("login") == LOGIN_ROLES
    assert made.roles("cpu") == CLUSTER_ROLES


@pytest.mark.parametrize("way", ["command", "az"])
def test_a_release_that_failed_for_want_of_gpu_quota_is_finished(cloud, task, way):
    cloud.quota[T4] = [0, 0]
    with pytest.raises(AssertionError, match="ClusterMinNodesExceedCoreQuota"):
        deploy_release(cloud, "sample")
    if way == "az":
        made = Made(cloud, az_deploy(cloud, TEMPLATE, name="amlhpc", present={})["workspaceName"])
    else:
        made = deploy(task, cloud, *SAMPLE)
    assert made.roles("login") == LOGIN_ROLES


@pytest.mark.parametrize("file", ["sample", "hardened"])
def test_it_deploys_over_the_release_and_keeps_sizes_names_and_the_access_model(cloud, task, file):
    old = deploy_release(cloud, file)
    before = state(cloud)
    close_old_series(cloud)
    made = deploy(task, cloud, "--parameters", file)
    assert before.keys() <= state(cloud).keys()
    added = state(cloud).keys() - before.keys()
    # The identity of serverless nodes with its roles, and for sample those that replace Contributor.
    assert len(added) == (5 if file == "sample" else 4)
    assert all("/roleassignments/" in key or key.endswith("-serverless") for key in added)
    assert [made.fields(name)["vmSize"] for name in ("cpu", "login")] == [
        "Standard_F16s_v2",
        "Standard_F2s_v2",
    ]
    assert state(cloud)[old.vault_id.lower()] == before[old.vault_id.lower()]
    readers = [each for *_, role, each in resources.assignments(cloud) if role == "keyVaultSecretsUser"]
    if file == "hardened":
        assert len(readers) == 3 and all("'amldask-'" in each["properties"]["condition"] for each in readers)
    else:
        assert "has an access policy on the secrets" in made.said
    assert_repeats(task, cloud, "--parameters", file)

    landing_zone(cloud)
    cloud.requests.clear()
    error = task("deploy-workspace", "--parameters", "landing-zone", "--yes", code=1).err
    assert error.count("is in another subnet") == 3 and "has its own network" in error
    assert writes(cloud) == []


@pytest.mark.parametrize("first", ["release", "today"])
@pytest.mark.parametrize("way", ["command", "az"])
def test_computes_that_are_made_again_get_their_roles(cloud, task, first, way):
    values = {"name": "amlhpc", "clusters": [{"name": "cpu", "size": "Standard_D4ds_v4", "maxNodes": 2}]}

    def again(**more):
        if way == "command":
            return deploy(task, cloud, *parameter_file(**values))
        return Made(cloud, az_deploy(cloud, TEMPLATE, **values, **more)["workspaceName"])

    made = deploy_release(cloud, "sample", **values) if first == "release" else again()
    if way == "az":
        again()
    principal = made.computes["login"]["identity"]["principalId"]
    delete(made, "login"), delete(made, "cpu")
    again(keep=["keyVault", "virtualNetwork"])
    again()
    assert made.computes["login"]["identity"]["principalId"] != principal
    assert made.roles("login") == LOGIN_ROLES and made.roles("cpu") == CLUSTER_ROLES
    assert made.rules["close-scheduler"]["destinationAddressPrefixes"] == ["10.0.1.5/32"]


def test_a_role_that_somebody_assigned_by_hand_is_not_assigned_again(cloud, task):
    made = deploy(task, cloud, *SAMPLE)
    resources.assign(cloud, made.id, PERSON, "dataScientist")
    deploy(task, cloud, *parameter_file(**shipped("sample"), tls="vault", loginUserObjectId=PERSON.upper()))
    assert [role for _, who, role, _ in resources.assignments(cloud) if who.lower() == PERSON] == [
        "dataScientist",
        "storageBlobDataContributor",
        "keyVaultSecretsOfficer",
    ]


@pytest.mark.parametrize("history", ["today", "tags cleared", "release", "release, no login", "az"])
def test_sample_over_hardened_loosens_nothing(cloud, task, history):
    if "release" in history:
        made = deploy_release(cloud, "hardened")
    else:
        made = Made(cloud, az_deploy(cloud, TEMPLATE, **shipped("hardened"))["workspaceName"])
    if "no login" in history:
        delete(made, "login")
    if history == "tags cleared":
        resources.get(cloud, GROUP_ID)["tags"] = {}
    if history == "az":
        az_deploy(cloud, TEMPLATE, **shipped("sample"))
    else:
        made = deploy(task, cloud, *SAMPLE)
        assert "was deployed for `tls: vault`" in made.said and "hardened with privateNetwork" in made.said
        assert "tls: vault" in made.settings
    assert "contributor" not in made.roles("login") and not made.fields("login")["enableNodePublicIp"]
    assert resources.get(cloud, made.id)["properties"]["publicNetworkAccess"] == "Disabled"


def test_contributor_that_was_replaced_by_hand_does_not_come_back(cloud, task):
    made = deploy_release(cloud, "sample")
    [(_, login, _, assignment)] = [each for each in resources.assignments(cloud) if each[2] == "contributor"]
    del cloud.resources[assignment["id"].lower()]
    resources.assign(cloud, made.id, login, "dataScientist")
    assert "contributor" not in deploy(task, cloud, *SAMPLE).roles("login")


def test_a_hardened_workspace_can_close_its_storage_vault_and_registry(cloud, task):
    made = deploy_release(cloud, "hardened")
    deploy(task, cloud, *parameter_file(**shipped("hardened"), privateDependencies=True))
    vault = resources.get(cloud, made.vault_id)["properties"]
    assert (vault["publicNetworkAccess"], vault["enableRbacAuthorization"]) == ("Disabled", True)
    assert_repeats(task, cloud, "--parameters", "hardened")


def test_what_was_hardened_or_tagged_by_hand_stays_and_an_old_vault_can_be_protected(cloud, task):
    made = deploy_release(cloud, "sample")
    workspace = resources.get(cloud, made.id)
    storage, registry = (
        resources.get(cloud, workspace["properties"][key]) for key in ("storageAccount", "containerRegistry")
    )
    storage["properties"] |= {"allowSharedKeyAccess": False, "networkAcls": {"defaultAction": "Deny"}}
    storage["sku"], registry["sku"] = {"name": "Standard_GZRS"}, {"name": "Premium"}
    registry["properties"]["publicNetworkAccess"] = "Disabled"
    workspace["properties"] |= {"publicNetworkAccess": "Disabled", "imageBuildCompute": "cpu"}
    workspace["tags"]["amldask-max-nodes"] = made.computes["cpu"]["tags"]["owner"] = "8"
    before = copy.deepcopy(
        [workspace, storage, registry, resources.get(cloud, made.vault_id), made.computes["cpu"]]
    )
    said = deploy(
        task, cloud, *parameter_file(**shipped("sample") | {"keyVault": {"purgeProtection": True}})
    ).said
    assert "takes no shared keys, and stays so" in said and said.count("has no public access") == 2
    for old in before:
        new = resources.get(cloud, old["id"])
        assert old["properties"].items() <= new["properties"].items()
        assert (old["tags"], old.get("sku")) == (new["tags"], new.get("sku"))
    assert resources.get(cloud, made.vault_id)["properties"]["enablePurgeProtection"] is True


@pytest.mark.parametrize("way", ["command", "az"])
def test_long_names_and_second_workspaces_collide_with_nothing(cloud, task, way):
    other = resources.put(cloud, GROUP_ID + "2", {"location": LOCATION})["id"]
    made = []
    for scope, name in (
        (GROUP_ID, "quantitativeresearch1"),
        (GROUP_ID, "quantitativeresearch2"),
        (other, "quantitativeresearch1"),
    ):
        if way == "az":
            workspace = az_deploy(cloud, TEMPLATE, scope, name=name)["workspaceName"]
        else:
            place = ("--subscription", scope.split("/")[2], "--resource-group", scope.split("/")[4])
            workspace = task("deploy-workspace", "--name", name, *place, "--yes", "--json").json["workspace"]
        made.append(Made(cloud, workspace, scope))
    assert len({each.computes["login"]["name"] for each in made}) == 3
    before = state(cloud)
    az_deploy(cloud, TEMPLATE, name="quantitativeresearch2")
    assert state(cloud) == before
    assert_repeats(task, cloud, "--name", "quantitativeresearch2")


def test_a_long_name_that_is_deployed_already_is_not_renamed(cloud, task):
    name = "quantitativeresearch"
    old = deploy_release(cloud, "sample", name=name)
    assert Made(cloud, az_deploy(cloud, TEMPLATE, name=name)["workspaceName"]).id == old.id
    assert deploy(task, cloud, "--name", name).id == old.id


def test_a_name_that_a_deleted_vault_or_workspace_holds_comes_with_the_way_out(cloud, task):
    stem = task("deploy-workspace", *SAMPLE, "--what-if", "--json").json["workspace"][2:]
    cloud.deleted_vaults[f"kv{stem}"] = {"scheduledPurgeDate": "2027-03-01T10:00:00Z"}
    error = task("deploy-workspace", *SAMPLE, "--yes", code=1).err
    assert "until 2027-03-01" in error and f"az keyvault purge --name kv{stem}" in error
    cloud.deleted_vaults[f"kv{stem}"]["purgeProtectionEnabled"] = True
    error = task("deploy-workspace", *SAMPLE, "--yes", code=1).err
    assert f"az keyvault recover --name kv{stem}" in error and "purge" not in error and writes(cloud) == []
    cloud.fail("GET", "/deletedVaults", 403)
    assert f"az keyvault recover --name kv{stem}" in task("deploy-workspace", *SAMPLE, "--yes", code=1).err

    cloud.deleted_vaults, cloud.deleted_workspaces = {}, {f"ml{stem}"}
    error = task("deploy-workspace", *SAMPLE, "--yes", code=1).err
    assert "Recently deleted" in error and f"--name ml{stem} --resource-group science --permanently" in error


@pytest.mark.parametrize("what_if", [[], ["Microsoft.Resources/deployments/whatIf/action"]])
def test_a_reader_sees_all_that_widens_access(cloud, task, what_if):
    cloud.permissions[""] = {"actions": ["*/read", *what_if]}
    file = parameter_file(**shipped("sample"), enableLoginSsh=True, loginSshPublicKey="ssh-rsa AAAA")
    done = task("deploy-workspace", *file, "--what-if")
    for words in (
        "Allow TCP 22,50000 from Internet",
        "AzureML Data Scientist to the instance login-",
        "storageAccounts/st",
        "computes/gpu",
    ):
        assert words in done.out
    assert "SSH from the whole internet" in done.err and ("whatIf/action" in done.err) != bool(what_if)
    assert writes(cloud) == []


def test_the_team_s_own_vault_holds_the_keys_and_the_computes_get_nothing_on_the_workspace_s(cloud, task):
    security = resources.put(cloud, GROUP_ID + "-security", {"location": LOCATION})["id"]
    fields = {"properties": {"enableRbacAuthorization": True}}
    keys = resources.put(cloud, f"{security}/providers/Microsoft.KeyVault/vaults/keys", fields)["id"]
    made = deploy(
        task, cloud, *parameter_file(**shipped("sample") | {"keyVault": {"sessionKeysVaultResourceId": keys}})
    )
    assert {scope for scope, _, role, _ in resources.assignments(cloud) if "keyVault" in role} == {keys}
    assert_repeats(task, cloud, *SAMPLE)
    Path("amldask.yaml").write_text(made.settings)
    assert "tls: vault" in made.settings
    assert "You can keep TLS keys in keys" in task("doctor").out

    made = deploy(task, cloud, *parameter_file(**shipped("sample"), tls="storage"))
    assert "tls: storage" in made.settings
    assert f"--operation Delete --tags amldask-keys-vault={keys}" in made.said
    assert made.said.count(f"az role assignment delete --ids {keys}/") == 4


def test_a_value_may_be_a_key_vault_reference(cloud, task):
    cloud.secrets |= {"ssh": "ssh-ed25519 AAAA", "user": PERSON}
    entries = {"name": {"value": "team"}, "enableLoginSsh": {"value": True}}
    for key, secret in (("loginSshPublicKey", "ssh"), ("loginUserObjectId", "user")):
        entries[key] = {"reference": {"keyVault": {"id": VAULT_ID}, "secretName": secret}}
    Path("team.json").write_text(json.dumps(entries))
    made = deploy(task, cloud, "--parameters", "team.json")
    assert made.fields("login")["sshSettings"]["adminPublicKey"] == "ssh-ed25519 AAAA"
    assert "dataScientist" in made.roles(PERSON) and not cloud.seen("GET", "/secrets/")
    deploy(task, cloud, "--parameters", "team.json")

    Path("team.json").write_text(json.dumps(entries | {"name": entries["loginUserObjectId"]}))
    with pytest.raises(AmlDaskError, match="name is a Key Vault reference, but amldask must know it"):
        load_parameters("team.json", None)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": {"value": "team"}, "leastPrivilege": {"value": true}}',
        '{"$schema": "s", "Name": {"value": "team"}, "leastprivilege": {"value": true}}',
        '{"parameters": {"name": {"value": "team", "metadata": {}}, "leastPrivilege": {"value": true},'
        '"storage": {"value": {"redundancy": null}}, "tags": {"value": null}}, "metadata": {}}',
    ],
)
def test_the_forms_that_az_takes(text):
    Path("team.json").write_text(text)
    assert load_parameters("@team.json", None) == load_parameters(None, "team") | {"leastPrivilege": True}


def test_the_stand_in_retires_the_old_vault_api(cloud):
    cloud.old_vault_apis_retired = True
    with pytest.raises(AssertionError, match="has been retired"):
        deploy_release(cloud, "sample")


def test_the_ceilings_are_kept_by_a_deployment_that_leaves_them_out(cloud, task):
    def tags():
        found = resources.get(cloud, made.id)["tags"].items()
        return {name.removeprefix("amldask-max-"): text for name, text in found}

    made = deploy(task, cloud, *parameter_file(ceilings={"maxNodes": 8, "maxLifetime": "12h"}))
    assert_repeats(task, cloud, *parameter_file())
    az_deploy(cloud, TEMPLATE, name="team", ceilings={"maxNodes": 6})
    assert tags() == {"nodes": "6", "lifetime": "12h"}
    cloud.resources[made.id.lower()]["tags"] = {"AMLDASK-max-lifetime": "1d"}
    deploy(task, cloud, *parameter_file())
    az_deploy(cloud, TEMPLATE, name="team")
    assert tags() == {"lifetime": "1d"}
    deploy(task, cloud, *parameter_file(ceilings={"maxNodes": 0, "maxLifetime": "off"}))
    assert tags() == {"nodes": "off", "lifetime": "off"}
    refused = task("deploy-workspace", *parameter_file(ceilings={"maxLifetime": "12"}), "--yes", code=1)
    assert "ceilings.maxLifetime is no duration" in refused.err
