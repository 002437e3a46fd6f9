"""The landing-zone parameters, under a landing zone's policies."""

import base64
import os
import subprocess
from pathlib import Path

import pytest
import requests

from amldask.backends.azure.access import Access
from amldask.deploy.grants import ROLES
from amldask.settings import Workspace
from tests.forked import ForkedCli
from tests.infra.scenery import (
    LOGS,
    PERSON,
    SPOKE,
    SPOKE_GROUP,
    ZONES,
    Made,
    az_deploy,
    change_subnet,
    deploy,
    landing_zone,
    parameter_file,
    shipped,
    state,
    writes,
)
from tests.standin import deployed, resources
from tests.standin.server import GROUP, SUBSCRIPTION
from tests.support import ROOT, write

FILE = ("--parameters", "landing-zone")


@pytest.fixture
def zone(cloud):
    landing_zone(cloud)
    cloud.old_vault_apis_retired = True
    return cloud


def of_type(azure, kind):
    return [each for each in azure.resources.values() if each.get("type", "").endswith(kind)]


def test_it_passes_the_policies_uses_the_hub_and_repeats(zone, task):
    before = state(zone)
    made = deploy(task, zone, *FILE)
    assert "ahead of rule no-lateral" in made.said
    assert [made.fields(name)["subnet"]["id"] for name in ("cpu", "login")] == [
        f"{SPOKE}/subnets/{name}" for name in ("nodes", "logins")
    ]
    assert made.computes["gpu"]["tags"] == {"workload": "dask", "pool": "gpu"}
    assert {
        key: each for key, each in state(zone).items() if key in before and "/providers/" in key
    }.items() <= before.items()
    assert {each["properties"]["subnet"]["id"] for each in of_type(zone, "/privateEndpoints")} == {
        f"{SPOKE}/subnets/endpoints"
    }
    registered = [
        c["properties"]["privateDnsZoneId"]
        for each in of_type(zone, "ZoneGroups")
        for c in each["properties"]["privateDnsZoneConfigs"]
    ]
    assert sorted(registered) == sorted(each["id"] for each in of_type(zone, "/privateDnsZones"))
    assert [each["properties"]["workspaceId"] for each in of_type(zone, "diagnosticSettings")] == [LOGS] * 5
    assert [each["sku"]["name"] for each in of_type(zone, "storageAccounts")] == ["Standard_GZRS"]
    assert "storageFileDataPrivilegedContributor" in made.roles("login")

    first = state(zone)
    assert deploy(task, zone, *FILE).changes == [] and state(zone) == first
    Path("amldask.yaml").write_text(made.settings)
    task("deploy-network", "--check")
    results = {each["name"]: each["result"] for each in task("doctor", "--json").json["checks"]}
    assert results.pop("management") == "skip" and set(results.values()) == {"pass"}

    del zone.resources[f"{ZONES}/privatelink.vaultcore.azure.net/virtualNetworkLinks/spoke".lower()]
    assert "no private DNS zone that is linked" in task("doctor", code=1).out


def test_the_flights_example_runs_with_tls_and_nodes_get_no_other_secret(zone, task, zygote, monkeypatch):
    made = deploy(task, zone, *FILE)
    Path("amldask.yaml").write_text(made.settings)
    deployed.serve(zone, made.id)
    login = made.computes["login"]["name"]
    made.fields("login")["connectivityEndpoints"]["privateIpAddress"] = "127.0.0.1"
    monkeypatch.setenv("CI_NAME", login)
    monkeypatch.setenv("DEFAULT_IDENTITY_CLIENT_ID", f"{login}-identity")
    done = ForkedCli(zygote)("run", ROOT / "examples/flights.py", "--nworkers", 1)
    assert "The result matches pandas." in done.stdout and zone.live_jobs() == []
    [fetched] = {each.path for each in zone.seen("GET", "/secrets/") if zone.caller(each) == "cpu-identity"}
    assert fetched.startswith("/vaults/kvamlhpc") and zone.secrets == {}

    zone.secrets["database-password"] = "secret"
    monkeypatch.setenv("DEFAULT_IDENTITY_CLIENT_ID", "cpu-identity")
    token = (
        Access(Workspace(SUBSCRIPTION, GROUP, "")).credential.get_token("https://vault.test/.default").token
    )
    url = f"{zone.url}{fetched.rpartition('/')[0]}/database-password"
    assert requests.get(url, headers={"Authorization": f"Bearer {token}"}).status_code == 403


@pytest.mark.parametrize("file", ["sample", "landing-zone"])
def test_the_plan_lists_exactly_the_roles_that_are_then_assigned(zone, task, file):
    zone.policies = set()
    made = deploy(task, zone, *parameter_file(**shipped(file), loginUserObjectId=PERSON))
    holders = {resources.default_principal(compute): compute["name"] for compute in made.computes.values()}
    holders |= dict.fromkeys(made.serverless_principals, "serverless")
    holders |= {PERSON: PERSON, resources.get(zone, made.id)["identity"]["principalId"]: "workspace"}
    assigned = {(scope, ROLES[role][0], holders[who]) for scope, who, role, _ in resources.assignments(zone)}
    planned = {
        (each["resource"], line.partition(" to ")[0].partition(",")[0], line.split()[-1])
        for each in made.changes
        if each["action"] == "grant"
        for line in each["detail"].splitlines()
    }
    assert planned == assigned


def test_a_denial_names_its_policy_in_the_preview_and_halfway(zone, task):
    error = task("deploy-workspace", "--parameters", "hardened", "--yes", code=1).err
    assert (
        "Error: Azure would refuse the deployment: The policies 'Key vaults should have purge" in error
        and writes(zone) == []
    )
    zone.policies = {"Computes should have no public IP"}
    error = task(
        "deploy-workspace", *parameter_file(**shipped("sample"), enableLogin=False), "--yes", code=1
    ).err
    assert "computes/cpu: The policy 'Computes should have no public IP' denies it" in error
    assert "Ask for the role" not in error


def no_route(zone):
    change_subnet(zone, f"{SPOKE}/subnets/nodes", routeTable=None)


@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (no_route, "spoke/nodes has no NAT gateway and no route"),
        (
            lambda zone: zone.resources.pop(f"{ZONES}/privatelink.azurecr.io".lower()),
            "privatelink.azurecr.io",
        ),
        (lambda zone: resources.get(zone, SPOKE).update(location="eastus"), "spoke is in eastus"),
        (lambda zone: zone.permissions.update({ZONES: {"actions": []}}), "privateDnsZones/join/action"),
        (lambda zone: zone.permissions.update({SPOKE_GROUP: {"actions": ["*/read"]}}), "securityRules/write"),
    ],
)
def test_what_the_landing_zone_lacks_is_named_before_any_write(zone, task, arrange, words):
    arrange(zone)
    assert words in task("deploy-workspace", *FILE, "--yes", code=1).err and writes(zone) == []


def run_creation_script(azure, **values):
    """Runs it with a `sudo` and a Python that write down their user and arguments."""
    made = Made(azure, az_deploy(azure, "infra/amlhpc_simple.json", **values)["workspaceName"])
    script = base64.b64decode(made.fields("login")["setupScripts"]["scripts"]["creationScript"]["scriptData"])
    write("bin/sudo", '#!/bin/sh\nexport AS="$3"; shift 3; exec "$@"\n').chmod(0o755)
    python = """\
        #!/bin/sh
        (IFS='|'; echo "${AS:-root}|$*") >> "$HOME/calls"
        [ "$2" != venv ] || install -D "$0" "$3/bin/python"
    """
    write("bin/python3", python).chmod(0o755)
    script = script.decode().replace("/etc/profile.d", ".").replace("/anaconda/", "/no-anaconda/")
    subprocess.run(
        ["sh", "-c", script], env=os.environ | {"PATH": f"{Path.cwd()}/bin:{os.defpath}"}, check=True
    )
    return (Path.home() / "calls").read_text().splitlines()


def test_the_login_instance_gets_a_pinned_amldask_as_its_user_and_text_stays_text(azure):
    index = "https://packages.test/$(touch hacked)/'`touch hacked`\""
    calls = run_creation_script(
        azure, name="team", loginSoftware={"requirement": "amldask==0.1.0", "indexUrl": index}
    )
    assert calls == [
        "azureuser|-m|venv|.venvs/amldask",
        f"azureuser|-m|pip|config|--site|set|global.index-url|{index}",
        "azureuser|-m|pip|install|--no-input|--|amldask==0.1.0|ipykernel",
        "azureuser|-m|ipykernel|install|--user|--name|amldask",
    ]
    assert f"SUBSCRIPTION={SUBSCRIPTION}" in Path("amlhpc.sh").read_text()


def test_sample_installs_one_version_of_amlhpc_and_not_as_root(azure):
    calls = run_creation_script(azure, **shipped("sample"))
    assert "|amlhpc==0.7.0|" in calls[1] and all(call.startswith("azureuser|") for call in calls)
