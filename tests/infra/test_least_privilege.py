"""What a deployment grants unless asked for more, and what it says of rights that are no longer needed."""

import re

import pytest

from amldask.backends.azure.access import Access
from amldask.backends.azure.arm import Arm
from amldask.checks.storage import BLOBS
from amldask.deploy import roles
from amldask.settings import Workspace
from tests.infra.scenery import (
    PERSON,
    SOMEBODY,
    TEMPLATE,
    Made,
    amlhpc_template,
    az_deploy,
    deploy,
    deploy_release,
    parameter_file,
    released_values,
    shipped,
    writes,
)
from tests.standin import resources
from tests.standin.server import GROUP, SUBSCRIPTION

WAYS = pytest.mark.parametrize("way", ["command", "az"])
EXTRA = {"name": "extra", "size": "Standard_D4ds_v4", "maxNodes": 2}


def deploy_by(way, task, azure, **values):
    if way == "command":
        return deploy(task, azure, *parameter_file(**values))
    return Made(azure, az_deploy(azure, TEMPLATE, **values)["workspaceName"])


def vault_users(made):
    """The computes and people that have any right on the workspace's vault."""
    held = {who for scope, who, _, _ in resources.assignments(made.azure) if scope == made.vault_id}
    held |= {policy["objectId"] for policy in made.policies}
    names = {compute["identity"]["principalId"]: name for name, compute in made.computes.items()}
    names |= dict.fromkeys(made.serverless_principals, "serverless")
    return {names.get(principal, principal) for principal in held}


def run_removals(made, said):
    """Does what the `az` commands in the text would."""
    for assignment in re.findall(r"az role assignment delete --ids (\S+)", said):
        del made.azure.resources[assignment.lower()]
    for principal in re.findall(r"az keyvault delete-policy .* --object-id (\S+)", said):
        made.policies[:] = [policy for policy in made.policies if policy["objectId"] != principal]


@WAYS
def test_contributor_and_the_vault_are_granted_only_when_asked_for(cloud, task, way):
    values = {"name": "team", "loginUserObjectId": PERSON}
    made = deploy_by(way, task, cloud, **values)
    assert made.roles("login") == {"reader", "dataScientist", "storageBlobDataContributor"}
    assert made.roles("f4s") == {"acrPull", "storageBlobDataContributor"}
    assert made.roles(PERSON) == {"dataScientist", "storageBlobDataContributor"}
    assert vault_users(made) == set()

    deploy_by(way, task, cloud, **values, leastPrivilege=False, tls="vault")
    assert "contributor" in made.roles("login")
    assert vault_users(made) == {"login", "f4s", PERSON}

    deploy_by(way, task, cloud, **values, clusters=[EXTRA])
    assert "extra" in vault_users(made), "a file that lacks tls keeps the vault"


@WAYS
def test_over_amlhpc_nobody_gets_a_right_on_its_vault(cloud, task, way):
    made = Made(cloud, az_deploy(cloud, amlhpc_template(), name="amlhpc")["workspaceName"])
    keep = {"keep": ["keyVault", "virtualNetwork", "login"]} if way == "az" else {}
    again = deploy_by(way, task, cloud, name="amlhpc", **keep)
    assert made.roles("login") >= {"contributor", "reader", "dataScientist"}
    assert vault_users(made) == set()
    if way == "command":
        assert "every secret" not in again.said
        run_removals(made, again.said)
        assert "contributor" not in deploy_by(way, task, cloud, name="amlhpc").roles("login")
        assert "they can get every secret" in deploy_by(way, task, cloud, name="amlhpc", tls="vault").said


@WAYS
@pytest.mark.parametrize(
    ("hardening", "stays"), [({}, False), ({"leastPrivilege": True}, True), ({"privateNetwork": True}, True)]
)
def test_a_new_cluster_works_with_the_settings_that_the_release_printed(cloud, task, way, hardening, stays):
    deploy_release(cloud, "sample", **hardening)
    values = released_values("sample") | hardening
    values["clusters"].append(EXTRA)
    made = deploy_by(way, task, cloud, **values)
    assert ("extra" in vault_users(made)) == stays
    if way == "command":
        assert ("tls: vault" in made.settings) == stays
        assert ("Take that line out of each amldask.yaml" in made.said) != stays


def test_a_hardened_file_of_the_release_gives_a_new_workspace_no_right_on_a_vault(cloud, task):
    for way in ("command", "az", "command"):
        made = deploy_by(way, task, cloud, **released_values("hardened"))
        assert vault_users(made) == set()
    assert "tls" not in made.settings


@pytest.mark.parametrize("history", ["release", "today"])
def test_the_plan_names_all_that_is_no_longer_needed_and_its_commands_remove_just_that(cloud, task, history):
    if history == "release":
        made = deploy_release(cloud, "sample", loginUserObjectId=PERSON)
    else:
        broad = {"leastPrivilege": False, "tls": "vault", "loginUserObjectId": PERSON}
        made = deploy_by("az", task, cloud, **shipped("sample"), **broad)
    made.policies.append(SOMEBODY)
    only_cpu = shipped("sample")["clusters"][:1]
    file = parameter_file(name="amlhpc", clusters=only_cpu, tls="storage")
    preview = task("deploy-workspace", *file, "--what-if").err
    assert writes(cloud) == []
    named = re.findall(r"^  the (\w+) \S+ has .* Run: az ", preview, re.MULTILINE)
    serverless = ["serverless"] if history == "today" else []
    assert sorted(named) == [
        "cluster",
        "cluster",
        *["identity"] * len(serverless),
        "instance",
        "instance",
        "user",
    ]

    said = deploy(task, cloud, *file).said
    assert "contributor" in made.roles("login")
    assert vault_users(made) == {"cpu", "gpu", "login", PERSON, "somebody", *serverless}
    run_removals(made, said)
    assert made.roles("login") == {"reader", "dataScientist", "storageBlobDataContributor"}
    assert vault_users(made) == {"somebody"}
    again = deploy(task, cloud, *file)
    assert again.changes == []
    assert "no longer needs" not in again.said


def test_the_instance_may_do_all_that_amldask_asks_of_it_and_manage_nothing(cloud):
    made = Made(cloud, az_deploy(cloud, TEMPLATE, name="team")["workspaceName"])
    arm = Arm(Access(Workspace(SUBSCRIPTION, GROUP, "")))
    login = made.computes["login"]["identity"]["principalId"]
    on_workspace = roles.permissions_of(arm, login, made.id)
    needed = (
        "read jobs/read jobs/write jobs/cancel/action computes/read datastores/read "
        "datastores/listsecrets/action environments/versions/write codes/versions/write data/versions/read"
    )
    assert all(roles.permits(on_workspace, f"{resources.ML}/{action}") for action in needed.split())
    assert not any(
        roles.permits(on_workspace, f"{resources.ML}/{action}") for action in ("write", "computes/write")
    )

    on_account = roles.permissions_of(
        arm, login, resources.get(cloud, made.id)["properties"]["storageAccount"]
    )
    assert all(
        roles.permits(on_account, f"{BLOBS}/{verb}", data=True) for verb in ("read", "write", "delete")
    )
