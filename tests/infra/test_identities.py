"""The identities, storage and sizes with which a deployed workspace really starts its computes and jobs."""

from pathlib import Path

import pytest

from amldask.backends.base import Compute
from amldask.checks.storage import nodes_problem
from amldask.session.lookup import Lookup
from amldask.settings import load_settings
from tests.infra.scenery import (
    PERSON,
    TEMPLATE,
    az_deploy,
    deploy,
    landing_zone,
    parameter_file,
    shipped,
    writes,
)
from tests.standin import deployed, resources, storage
from tests.standin.server import GROUP_ID
from tests.test_workspaces import SERVERLESS, started

FILE_ROLE = "storageFileDataPrivilegedContributor"


def serve(azure, made, monkeypatch):
    """Makes this process the workspace's login instance."""
    Path("amldask.yaml").write_text(made.settings)
    deployed.serve(azure, made.id)
    azure.run_jobs = False
    monkeypatch.setenv("DEFAULT_IDENTITY_CLIENT_ID", f"{made.computes['login']['name']}-identity")


@pytest.mark.parametrize("file", ["sample", "landing-zone"])
def test_a_built_image_starts_on_serverless_nodes_and_clusters_may_mount_the_share(
    cloud, task, monkeypatch, file
):
    if file == "landing-zone":
        landing_zone(cloud)
    made = deploy(task, cloud, "--parameters", file)
    serve(cloud, made, monkeypatch)

    job = started(cloud, **SERVERLESS)

    assert "storageBlobDataContributor" in made.roles(job.node_principal)
    assert ("keyVaultSecretsUser" in made.roles(job.node_principal)) == (file == "landing-zone")
    assert (FILE_ROLE in made.roles("cpu")) == (file == "landing-zone")
    share = f"azureml://datastores/{storage.SHARE}/paths/Users/ada"
    assert nodes_problem(Lookup(load_settings()).backend, Compute("cpu", "", has_identity=True), share) == ""


def test_a_workspace_keeps_its_identities_though_the_parameters_lack_them(cloud, task):
    def identities():
        return set(resources.get(cloud, made.id)["identity"]["userAssignedIdentities"])

    made = deploy(task, cloud, *parameter_file(enableServerless=True))
    (ours,) = identities()
    az_deploy(cloud, TEMPLATE, name="team")
    assert identities() == {ours}

    theirs = resources.put(
        cloud, f"{GROUP_ID}/providers/Microsoft.ManagedIdentity/userAssignedIdentities/x", {}
    )
    resources.get(cloud, made.id)["identity"]["userAssignedIdentities"][theirs["id"]] = theirs["properties"]
    deploy(task, cloud, *parameter_file())
    assert identities() == {ours, theirs["id"]}


def test_an_instance_from_before_shared_keys_were_turned_off_is_named(cloud, task):
    made = deploy(task, cloud, *parameter_file(loginUserObjectId=PERSON))
    assert "storageBlobDataContributor" in made.roles(PERSON), "for shared_path"
    keyless = parameter_file(storage={"sharedKeys": False})
    assert "cannot mount the file share" in deploy(task, cloud, *keyless).said
    del cloud.resources[made.computes["login"]["id"].lower()]
    assert "cannot mount" not in deploy(task, cloud, *keyless).said
    assert made.computes["login"]["identity"]["type"] == "UserAssigned"
    assert made.roles("login") >= {FILE_ROLE, "dataScientist"}


def test_a_region_with_no_pair_gets_storage_that_it_has(cloud, task):
    cloud.redundancies = ["LRS", "ZRS"]
    asked = parameter_file(storage={"redundancy": "GZRS"})
    assert "has LRS, ZRS" in task("deploy-workspace", *asked, "--yes", code=1).err
    assert writes(cloud) == []
    made = deploy(task, cloud, *parameter_file())
    account = resources.get(cloud, resources.get(cloud, made.id)["properties"]["storageAccount"])
    assert account["sku"]["name"] == "Standard_ZRS"


def test_an_old_subscription_is_offered_the_closed_series_that_it_has_quota_for(cloud, task):
    cloud.quota = {family: [0, 0] for family in cloud.quota} | {"standardFSv2Family": [100, 0]}
    del cloud.quota["standardDASv4Family"]
    said = task("deploy-workspace", "--parameters", "sample", "--yes", code=1).err
    assert "Standard_F4s_v2 would work, though that series is closed" in said

    large = [{"name": "cpu", "size": "Standard_D32as_v4", "maxNodes": 2}]
    file = parameter_file(**shipped("sample") | {"clusters": large, "loginSize": "Standard_F2s_v2"})
    assert "lists no quota for Standard_D32as_v4" in task("deploy-workspace", *file, "--what-if").err
