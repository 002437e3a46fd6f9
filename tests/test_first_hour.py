"""What goes wrong on a real workspace before the first result, and what the user is told."""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from amldask import AmlDaskError, connect
from amldask.backends.azure.access import Access
from amldask.backends.azure.compute import read_compute, read_errors, read_instance
from amldask.checks.preflight import check_packages
from amldask.settings import Workspace, load_settings
from amldask.settings.workspace import resolve_workspace
from amldask.software.image.image import CPU_IMAGE, GPU_IMAGE
from tests.needs import need, need_program
from tests.standin.nodes import disks_allowed
from tests.standin.server import GROUP, GROUP_ID, SUBSCRIPTION, WORKSPACE, WORKSPACE_ID, Refusal
from tests.standin.workspace import cluster
from tests.support import BIN, until, warnings_sent, write

HERE = Workspace(SUBSCRIPTION, GROUP, WORKSPACE)
FIREWALL = Refusal(403, "Forbidden", "Client address is not authorized and caller is not a trusted service.")


def fields(azure, compute):
    return azure.computes[compute]["properties"]["properties"]


def installed(name, version, *requires):
    """A folder in which that package is installed, as far as its metadata goes."""
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    return write(f"site/{name}-{version}.dist-info/METADATA", "\n".join(lines)).parents[1].absolute()


def doctor(task, name):
    return next(each for each in task.json("doctor", code=None)["checks"] if each["name"] == name)


# Packages and images


def test_the_instances_old_pandas_is_caught_by_pool_up_and_doctor(azure, cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{installed('pandas', '1.5.3')}:{os.environ['PYTHONPATH']}")

    said, check = cli("pool-up", code=1).stderr, doctor(cli, "packages")

    assert "would get pandas==1.5.3, but dask.dataframe needs pandas>=2" in said and "README" in said
    assert not azure.jobs and check["result"] == "fail" and check["detail"] in said


@pytest.mark.parametrize(
    "pip, problem",
    [
        (["rain", "numpy<1.9"], r"numpy<1.9, but .* needs numpy>=.* Drop that requirement"),
        (["rain", "snow==3"], "snow==3, but rain==1.0 needs snow<3"),
        (["rain[fast]", "ice==1.*"], r"ice==1.\*, but rain\[fast\]==1.0 needs ice>=2"),
        (["rain", "snow>2.9", "ice==1.*"], None),
        (["rain==2", "snow==3"], None),
        (["rain", "snow==3; python_version < '3'"], None),
        (["pandas==1.5.3", "xarray==1"], None),
    ],
)
def test_requirements_that_cannot_hold_together_are_refused_and_no_others(pip, problem, monkeypatch):
    monkeypatch.syspath_prepend(installed("rain", "1.0", "snow<3", "numpy>=1.10", "ice>=2; extra == 'fast'"))
    if problem:
        with pytest.raises(AmlDaskError, match=problem):
            check_packages(load_settings(pip=pip))
    else:
        assert "fit together" in check_packages(load_settings(pip=pip))
    assert "each node checks" in check_packages(load_settings(pip=pip, environment="built:1"))


def test_one_build_serves_every_job_and_needs_no_terms_of_service(azure, task):
    azure.anaconda_refuses = True
    task("pool-up", "--nworkers", 1)
    azure.latest += 1
    task("pool-up", "--nodes", 2)
    assert len(azure.jobs) == 2 and len(azure.images) == 1
    assert not any(image.endswith(":latest") for image in (CPU_IMAGE, GPU_IMAGE))


@pytest.mark.parametrize(
    "given, used",
    [([], ["conda-forge", "nodefaults"]), (["bioconda"], ["bioconda", "nodefaults"]), (["defaults"],) * 2],
)
def test_a_conda_file_reaches_anacondas_channels_only_by_naming_them(task, given, used):
    write("environment.yml", json.dumps({"channels": given, "dependencies": ["gdal"]}))
    done = task("render", "--scheduler", "tcp://10.0.1.4:8786", "--environment", "environment.yml")
    assert yaml.safe_load(done.stdout)["environment"]["conda_file"]["channels"] == used


@pytest.mark.parametrize(
    "key, kind, rule",
    [
        ("containerRegistry", "Microsoft.ContainerRegistry/registries", {"publicNetworkAccess": "Disabled"}),
        ("storageAccount", "Microsoft.Storage/storageAccounts", {"networkAcls": {"defaultAction": "Deny"}}),
    ],
)
def test_a_private_registry_or_storage_account_needs_a_compute_to_build_on(azure, task, key, kind, rule):
    azure.workspace["properties"][key] = resource_id = f"{GROUP_ID}/providers/{kind}/closed"
    azure.resources[resource_id.lower()] = {"id": resource_id, "name": "closed", "properties": rule}
    azure.hold = True

    said = task("pool-up", code=1).stderr

    assert "closed is behind a network rule" in said and "--image-build-compute" in said and not azure.jobs
    assert doctor(task, "image-build")["result"] == "fail"
    task("pool-up", "--no-wait", "--environment", "amlhpc-ubuntu2204")
    azure.workspace["properties"]["imageBuildCompute"] = "cpu"
    task("pool-up", "--no-wait", "--pool", "big")
    assert len(azure.jobs) == 2


# Computes


@pytest.mark.parametrize("spelling", ["standard NCASv3_T4 Family", "standardNCASv3T4Family"])
def test_no_gpu_quota_is_noticed_however_the_family_is_spelt(azure, task, spelling):
    azure.computes["t4"] = cluster("t4", "Standard_NC4as_T4_v3")
    azure.quota = {name: limits for name, limits in azure.quota.items() if "T4" not in name} | {
        spelling: [0, 0]
    }
    assert "allows 0 nodes" in task("pool-up", "--pool", "t4", code=1).stderr and not azure.jobs


def test_a_clusters_errors_are_read_with_their_details_and_a_fix(azure):
    access = Access(HERE)
    assert read_errors(access, "cpu") == []
    full = {
        "code": "ResizeFailed",
        "message": "No nodes.",
        "details": [{"message": "Subnet \x1b[2J is full."}],
    }
    fields(azure, "cpu")["errors"] = [
        {"error": full},
        {"error": full},
        {"error": {"code": "Odd", "message": "Who knows."}},
    ]
    first, second = read_errors(access, "cpu")
    assert first.startswith(r"ResizeFailed: No nodes. Subnet \x1b[2J is full. ") and "larger subnet" in first
    assert second.startswith("Odd: Who knows. ") and "studio" in second


def test_spot_nodes_count_at_the_dedicated_price(azure):
    azure.computes["spot"] = cluster("spot", priority="LowPriority")
    spot, dedicated = (read_compute(Access(HERE), name) for name in ("spot", "cpu"))
    assert spot.low_priority and spot.price == dedicated.price == (0.1, "USD")


@pytest.mark.parametrize(
    "setting, seconds", [(None, None), ("PT30M", 1800), ("P1DT2H", 93600), ("P1W", 604800), ("soon", None)]
)
def test_an_instances_idle_shutdown_is_read(azure, setting, seconds):
    fields(azure, "login")["idleTimeBeforeShutdown"] = setting
    assert read_instance(Access(HERE), "login").idle_shutdown == seconds


def test_a_managed_network_is_named_as_the_obstacle(azure, task):
    azure.workspace["properties"]["managedNetwork"] = {"isolationMode": "AllowInternetOutbound"}
    azure.computes["cpu"] = cluster("cpu", subnet=None)
    said = task("pool-up", code=1).stderr
    assert "managed virtual network" in said and "no subnet" not in said and not azure.jobs


# Inside a job


def test_tasks_see_no_pytorch_launch_and_have_room(azure, task):
    need(disks_allowed(), "this user may not make a mount namespace")
    azure.datastores["azureml://datastores/store/paths/rain"] = write("rain/file", "").parent
    write("amldask.yaml", "mounts: {/data/rain: azureml://datastores/store/paths/rain}")

    task("pool-up", "--pool", "big", "--nodes", 2, "--nworkers", 1, "--env", "MASTER_PORT=1234")

    with connect() as client:
        found = list(client.run(lambda: (dict(os.environ), shutil.disk_usage("/dev/shm").total)).values())
    assert sorted(variables["AMLDASK_NODE_RANK"] for variables, _ in found) == ["0", "1"]
    for variables, shared_memory in found:
        assert not variables.keys() & {"RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"}
        assert "MLFLOW_RUN_ID" not in variables and "MLFLOW_TRACKING_URI" in variables
        assert (variables["MASTER_PORT"], variables["DATASET_MOUNT_CACHE_SIZE"]) == ("1234", "4GB")
        assert shared_memory == 64 * 2**30


def test_shared_memory_follows_the_sizes_name_and_yields_to_a_template(azure, task):
    azure.hold, azure.subscription_readable = True, False
    task("pool-up", "--pool", "big", "--no-wait")
    blocks = "{% block resources %}\n  shm_size: 8g\n{% endblock %}"
    write("ours/job.yaml.j2", '{% extends "amldask/job.yaml.j2" %}\n' + blocks)
    write("amldask.yaml", "templates_dir: ours")
    task("pool-up", "--pool", "cpu", "--no-wait")
    assert [job.definition["resources"]["shmSize"] for job in azure.jobs.values()] == ["32768m", "8g"]


def test_a_node_tries_each_of_its_clusters_identities(azure, task):
    assigned = {
        f"/identities/{name}": {"clientId": name, "principalId": name} for name in ("first", "second")
    }
    azure.computes["cpu"]["identity"] = {"type": "UserAssigned", "userAssignedIdentities": assigned}
    azure.vault_denies.add("first")
    assert task.json("pool-up", "--tls", "--nworkers", 1)["workers"] == 1
    assert [azure.caller(each) for each in azure.seen("GET", "^/secrets/")] == ["first", "second"]


@pytest.mark.parametrize("method", ["PUT", "GET"], ids=["here", "on a node"])
def test_a_vaults_firewall_is_not_taken_for_a_missing_role(azure, task, method):
    azure.fail(method, "^/secrets/", FIREWALL, times=99)
    said = task("pool-up", "--tls", "--nworkers", 1, code=1).stderr
    assert "Client address is not authorized" in said and "private endpoint" in said and "role" not in said


# Signing in


def test_an_sso_failure_is_quoted_and_az_login_then_helps(azure, task, monkeypatch):
    azure.unassigned.add("login-identity")
    az = write("bin/az", "#!/bin/sh\necho \"Please run 'az login' to setup account.\" >&2; exit 1")
    az.chmod(0o755)
    monkeypatch.setenv("PATH", f"{az.parent.absolute()}:{os.environ['PATH']}")

    said = task("pool-up", code=1).stderr
    assert "SSO failure, to mitigate it" in said and "`az login`" in said and "Expecting value" not in said

    claims = base64.urlsafe_b64encode(b'{"upn": "ada@example.org", "oid": "1234"}').decode()
    azure.tokens[token := f"header.{claims}.signature"] = "ada"
    write(az, f"#!/bin/sh\necho '{json.dumps({'accessToken': token, 'expires_on': 2**32})}'")
    azure.fail("PUT", "/jobs/", 403)
    assert "Azure refused ada@example.org (1234)" in task("pool-up", "--no-wait", code=1).stderr
    monkeypatch.setenv("AMLDASK_CREDENTIAL", "managed-identity")
    assert "SSO failure" in task("pool-up", "--no-wait", code=1).stderr


def test_a_403_names_the_managed_identity_and_a_policy_is_no_role(azure, task):
    azure.fail("GET", "/computes/cpu$", 403)
    assert "Azure refused login-identity. Ask for the role" in task("pool-up", code=1).stderr
    azure.fail("GET", "/computes/cpu$", Refusal(403, "RequestDisallowedByPolicy", "By 'deny-all'."))
    assert "By 'deny-all'. A policy forbids it" in task("pool-up", code=1).stderr


def test_cron_finds_the_identity_where_the_instance_keeps_it(azure, monkeypatch):
    need(disks_allowed(), "this user may not make a mount namespace")
    names = ("MSI_ENDPOINT", "MSI_SECRET", "DEFAULT_IDENTITY_CLIENT_ID", "APPSETTING_WEBSITE_SITE_NAME")
    write("etc/environment.sso", "".join(f"{name}={os.environ[name]}\n" for name in names))
    for name in (*names, "CI_NAME"):
        monkeypatch.delenv(name)
    script = 'mount -t overlay overlay -o lowerdir=etc:/etc /etc && exec "$@"'
    command = [need_program("unshare"), "-Urm", "sh", "-c", script, "sh", BIN / "amldask", "status", "--json"]
    subprocess.run([*command, "--all-users"], check=True)
    assert {azure.caller(each) for each in azure.seen("GET", "/jobs$")} == {"login-identity"}


def test_the_cloud_is_the_one_that_the_sdks_variable_names(monkeypatch):
    monkeypatch.setenv("AZUREML_CURRENT_CLOUD", "AzureUSGovernment")
    program = "from azure.ai.ml._azure_environments import _get_cloud_details as cloud\n"
    program += "from amldask.backends.azure.access import CLOUDS\n"
    program += "print(all({c.resource_manager, c.login} <= set(cloud(c.name).values()) for c in CLOUDS))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
    assert Access(HERE).management_options()["base_url"] == "https://management.usgovcloudapi.net"
    monkeypatch.setenv("AZUREML_CURRENT_CLOUD", "Mars")
    with pytest.raises(AmlDaskError, match="'Mars', not one of AzureCloud, .* ARM_CLOUD_METADATA_URL"):
        Access(HERE).management_options()


# Finding the workspace


def test_the_subscription_comes_from_the_tracking_uri_which_alone_buys_nothing(azure, monkeypatch):
    monkeypatch.delenv("SUBSCRIPTION")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", azure.tracking_uri + "?")
    assert resolve_workspace(load_settings()) == HERE
    with pytest.raises(AmlDaskError, match="Set subscription"):
        resolve_workspace(load_settings(resource_group=GROUP, workspace="another"))
    monkeypatch.delenv("CI_WORKSPACE")
    monkeypatch.delenv("CI_RESOURCE_GROUP")
    assert resolve_workspace(load_settings()) is None
    assert resolve_workspace(load_settings(backend="azure")) == HERE


@pytest.mark.parametrize("path", ["config.json", ".azureml/config.json"])
def test_a_config_json_of_the_first_sdk_names_the_workspace(path):
    write(path, json.dumps({"Id": None, "Scope": WORKSPACE_ID}))
    assert resolve_workspace(load_settings()) == HERE
    Path(path).unlink()
    write("config.json", json.dumps({"scope": "openid"}))
    assert resolve_workspace(load_settings()) is None


# Why a pool is not coming, and what is still running


def test_a_failed_build_is_shown_with_its_log(azure, task):
    said = task("pool-up", "--session", "s", "--pip", "absent==1", code=1).stderr
    assert "Image build failed" in said and "No matching distribution found for absent==1" in said
    (job,) = azure.jobs
    assert "absent==1" in task("logs", "--session", "s", "--node", job).stdout


def test_a_queued_pool_shows_the_quota_error_of_its_cluster(azure, task):
    azure.subscription_readable, azure.quota["standardDDSv4Family"] = False, [2, 2]
    waiting = task.start("pool-up", "--nworkers", 1)

    said = waiting.read_until("request more quota")

    assert "ClusterCoreQuotaReached: Operation results in exceeding quota limits" in said
    assert "ClusterCoreQuotaReached" in task("status").stdout
    azure.quota["standardDDSv4Family"] = [2, 0]
    assert waiting.finish().returncode == 0


def test_the_clients_of_an_adaptive_pool_hear_of_that_error_too(azure, task):
    azure.subscription_readable, azure.quota["standardDDSv4Family"] = False, [2, 2]
    task("pool-up", "--max-nodes", 1)
    with connect() as client:
        waiting = client.submit(abs, -1)
        until(lambda: "ClusterCoreQuotaReached" in warnings_sent(client))
        assert waiting.status == "pending"


def test_a_detached_run_warns_of_idle_shutdown_and_leaves_it_on(azure, task):
    fields(azure, "login")["idleTimeBeforeShutdown"], azure.hold = "PT30M", True
    said = task("run", write("script.py", ""), "--detach").stderr
    assert "login shuts down after 30m" in said and "studio" in said
    assert not [each for each in azure.seen(None, "/computes/") if each.method != "GET"]


def test_down_names_a_job_of_the_session_that_has_no_owner(azure, task):
    azure.add_job("theirs", "Running", tags={"dask_session": "s", "dask_pool": "cpu", "dask_role": "worker"})
    done = task("down", "--session", "s", code=None)
    assert "theirs" in done.stdout + done.stderr and "dask-down" in done.stdout + done.stderr


def test_down_cancels_before_any_history_is_listed(azure, task):
    azure.hold, listing = True, threading.Event()
    task("pool-up", "--session", "s", "--no-wait")
    azure.fail("GET", "/jobs$", lambda: listing.wait() and None, times=99)
    ending = task.start("down", "--session", "s")
    try:
        until(lambda: azure.seen("POST", "/cancel$"))
    finally:
        listing.set()
    done = ending.finish()
    assert done.returncode == 0 and "did not answer" not in done.stderr and azure.live_jobs() == []
