import pytest

from amldask.backends.azure.access import Access
from amldask.backends.azure.arm import Arm
from amldask.backends.azure.vault import put_secret
from amldask.deploy.apply import converge
from amldask.deploy.plan import Plan, plan_rules
from amldask.deploy.rules import table
from amldask.deploy.topology import read_topology
from amldask.errors import BackendError
from amldask.settings import Workspace
from tests.infra.scenery import (
    OURS,
    PREFIX,
    ROUTES,
    add_rule,
    add_subnet,
    change_subnet,
    guard,
    route,
    rule,
    writes,
)
from tests.standin import network, policy, resources, storage
from tests.standin.server import GROUP, GROUP_ID, SUBSCRIPTION, WORKSPACE, WORKSPACE_ID
from tests.standin.workspace import SUBNET_ID, VAULT_ID, VNET_ID, cluster

REGISTRY = f"{GROUP_ID}/providers/Microsoft.ContainerRegistry/registries/crscience"
OPEN = {"workers-to-scheduler", "scheduler-to-workers", "workers-to-workers"}
CLOSED = {"close-scheduler", "close-workers"}
VAULT = ("--tls", "vault")


def open_ports(site):
    arm = Arm(Access(Workspace(SUBSCRIPTION, GROUP, WORKSPACE)))
    converge(arm, plan_rules(read_topology(arm, WORKSPACE_ID), table()["ports"]), Plan, lambda line: None)


@pytest.fixture
def healthy(site):
    resources.put(site, REGISTRY, {"properties": {"adminUserEnabled": False}})
    site.workspace["properties"]["containerRegistry"] = REGISTRY
    storage.add_account(site)
    resources.assign(site, GROUP_ID, "cpu-identity", "acrPull")
    resources.assign(site, WORKSPACE_ID, "login-identity", "dataScientist")
    site.vault["properties"]["accessPolicies"] = [
        {"objectId": "login-identity", "permissions": {"secrets": ["Get", "Set", "Delete"]}},
        {"objectId": "cpu-identity", "permissions": {"secrets": ["get"]}},
    ]
    open_ports(site)
    site.requests.clear()
    return site


def results(task, *flags, of="fail"):
    done = task("doctor", "--json", *flags, code=None)
    return {check["name"]: check["detail"] for check in done.json["checks"] if check["result"] in of}


def fields(site, name):
    return site.computes[name]["properties"]["properties"]


def test_a_healthy_workspace_has_no_failure_and_nothing_is_written(healthy, cli):
    lines = dict(line.split()[:2] for line in cli("doctor", *VAULT).stdout.splitlines()[1:])
    assert lines.pop("other-secrets") == "warn"  # Its vault has access policies.
    assert len(lines) > 20 and set(lines.values()) == {"pass"}
    assert [request.path.rpartition("/")[2] for request in writes(healthy)] == ["listSecrets"]


def test_the_local_backend_has_nothing_to_fail(task):
    assert task("doctor", "--json").json["backend"] == "local"


def test_a_failed_sign_in_or_a_wrong_workspace_is_the_only_failure(site, task):
    wrong = ("--subscription", SUBSCRIPTION, "--resource-group", GROUP, "--workspace", "typo")
    assert list(results(task, *wrong)) == ["workspace"]
    site.signed_out = True
    assert "az login" in task("doctor", code=1).out and list(results(task)) == ["sign-in"]


def test_each_fault_fails_its_own_line_with_a_fix(healthy, task):
    site = healthy
    site.permissions[WORKSPACE_ID] = {"actions": ["*/read"]}
    site.quota["standardDDSv4Family"] = [20, 14]
    site.addresses_used[SUBNET_ID] = 249
    site.computes["cpu"]["identity"]["principalId"] = "stranger"
    resources.assign(site, GROUP_ID, "login-identity", "contributor")
    fields(site, "login")["idleTimeBeforeShutdown"] = "PT60M"
    nightly = {"action": "Stop", "status": "Enabled", "cron": {"expression": "0 19 * * *"}}
    fields(site, "login")["schedules"] = {
        "computeStartStop": [{"action": "Start", "status": "Enabled"}, nightly]
    }
    failed, warned = (results(task, "--nodes", 9, *VAULT, of=each) for each in ("fail", "warn"))
    assert warned.keys() == {"login-role", "idle-shutdown", "stop-schedule"}
    failed |= warned
    expected = {
        "submit-role": "AzureML Data Scientist",
        "max-nodes": "allows 8 nodes, not 9",
        "quota": "room for 3 more",
        "subnet-addresses": "2 free addresses",
        "image-pull": "--assignee stranger --role AcrPull",
        "key-vault": "cpu may not get secrets",
        "login-role": "login is Contributor",
        "idle-shutdown": "PT60M",
        "stop-schedule": "0 19 * * *",
    }
    assert failed.keys() == expected.keys()
    assert not {name: failed[name] for name, words in expected.items() if words not in failed[name]}

    fields(site, "cpu")["currentNodeCount"], nightly["status"] = 6, "Disabled"
    relieved = failed.keys() - results(task, "--nodes", 8, of=("fail", "warn")).keys()
    assert relieved == {"max-nodes", "quota", "subnet-addresses", "key-vault", "stop-schedule"}


def test_a_missing_pool_fails_once(healthy, task):
    failed = results(task, "--pool", "cpus")
    assert list(failed) == ["pool"] and "Did you mean 'cpu'?" in failed["pool"]


def test_a_pool_with_no_subnet_or_identity(healthy, task):
    healthy.computes["cpu"] = cluster("cpu", subnet=None) | {"identity": None}
    assert results(task).keys() == {"same-network", "image-pull"}


def test_a_pool_in_another_network_needs_a_peering(healthy, task):
    far = network.add_network(healthy, VNET_ID + "2", "10.7.0.0/16")
    healthy.computes["cpu"] = cluster("cpu", subnet=add_subnet(healthy, "nodes", "10.7.0.0/24", far["id"]))
    open_ports(healthy)
    assert "not peered" in results(task)["same-network"]
    for here, there in ((far, resources.get(healthy, VNET_ID)), (resources.get(healthy, VNET_ID), far)):
        peering = {"peeringState": "Connected", "remoteVirtualNetwork": {"id": there["id"]}}
        peering["remoteAddressSpace"] = there["properties"]["addressSpace"]
        here["properties"]["virtualNetworkPeerings"] = [{"properties": peering}]
    assert results(task) == {}


@pytest.mark.parametrize(
    ("added", "failing"),
    [
        (
            rule("x", 999, "Deny", "VirtualNetwork", ports=["22", "30100-30200"]),
            OPEN - {"workers-to-scheduler"},
        ),
        (
            rule("x", 999, "Deny", ["10.9.0.0/16", "10.0.1.128/25"], "10.0.1.4", "8795"),
            {"workers-to-scheduler"},
        ),
        (rule("x", 999, "Deny", "Internet"), {"management"}),
        (rule("x", 999, "Deny", protocol="Udp"), set()),
        (rule("x", 1050, "Deny"), set()),
        (rule("x", 1050, "Allow", "10.0.9.0/24", ports="8787"), {"close-scheduler"}),
        (rule("x", 4000, "Deny", destination="VirtualNetwork", direction="Outbound"), OPEN),
    ],
)
def test_the_verdict_on_each_flow_names_the_rule(healthy, task, added, failing):
    add_rule(healthy, OURS, added)
    failed = results(task)
    assert failed.keys() == failing and all("rule x (" in detail for detail in failed.values())


def test_default_rules_and_no_group_leave_dask_open_to_all(healthy, task):
    del healthy.resources[f"{OURS}/securityRules/{PREFIX}workers-to-workers".lower()]
    assert f"{PREFIX}close-workers" in results(task)["workers-to-workers"]
    guard(healthy)
    failed = results(task)
    assert failed.keys() == CLOSED | {"management"}
    assert "AllowVnetInBound" in failed["close-workers"] and "DenyAllInBound" in failed["management"]
    change_subnet(healthy, SUBNET_ID, networkSecurityGroup=None)
    assert results(task).keys() == CLOSED


def test_a_vault_that_uses_roles(healthy, task):
    healthy.vault["properties"]["enableRbacAuthorization"] = True
    healthy.permissions[VAULT_ID] = resources.ROLES["contributor"]
    detail = results(task, *VAULT)["key-vault"]
    assert "Key Vault Secrets Officer" in detail and "Key Vault Secrets User" in detail
    healthy.permissions[VAULT_ID] = {"actions": ["*/read"], "dataActions": [f"{resources.SECRETS}/*"]}
    resources.assign(healthy, VAULT_ID, "cpu-identity", "keyVaultSecretsUser")
    assert results(task, *VAULT) == {}


def test_what_a_role_hides_is_unknown_and_no_failure(healthy, task):
    healthy.permissions = {"": {"actions": []}, WORKSPACE_ID: resources.ROLES["dataScientist"]}
    healthy.subscription_readable = False
    healthy.fail("GET", "/vaults/", 403, times=9)
    hidden = {
        "quota",
        "subnet-addresses",
        "same-network",
        "management",
        "image-pull",
        "key-vault",
        "login-role",
        "way-out",
        "image-build",
        "vault-network",
        "other-secrets",
        "storage-nodes",
    }
    assert results(task, *VAULT, of="unknown").keys() == hidden | OPEN | CLOSED
    task("doctor")


def test_a_managed_network_is_the_one_complaint(healthy, task):
    healthy.workspace["properties"]["managedNetwork"] = {"isolationMode": "AllowOnlyApprovedOutbound"}
    for name in healthy.computes:
        fields(healthy, name)["subnet"] = None
    failed = results(task, of=("fail", "unknown"))
    assert list(failed) == ["managed-network"] and "your own network" in failed["managed-network"]
    assert "subnet" not in task("deploy-network", "--check", code=1).err


def outbound(name, priority, access, destination):
    return rule(name, priority, access, destination=destination, direction="Outbound")


def test_nodes_need_a_way_out(healthy, task):
    def way_out():
        checks = task("doctor", "--json", code=None).json["checks"]
        return next(f"{each['result']}: {each['detail']}" for each in checks if each["name"] == "way-out")

    fields(healthy, "cpu")["enableNodePublicIp"] = False
    assert way_out().startswith("fail: vnscience/cluster has no NAT gateway")
    peering = {
        "peeringState": "Connected",
        "remoteVirtualNetwork": {"id": VNET_ID + "2"},
        "useRemoteGateways": True,
    }
    resources.get(healthy, VNET_ID)["properties"]["virtualNetworkPeerings"] = [{"properties": peering}]
    assert way_out().startswith("warn")
    routes = [route("0.0.0.0/0", "VirtualAppliance"), route("Storage.WestEurope", "None")]
    routes = resources.put(healthy, ROUTES, {"properties": {"routes": routes}})["properties"]["routes"]
    change_subnet(healthy, SUBNET_ID, routeTable={"id": ROUTES})
    assert way_out().startswith("fail: vnscience/cluster has no way out to Storage: the route to-None")
    routes.pop()
    add_rule(healthy, OURS, outbound("sealed", 4000, "Deny", "Internet"))
    add_rule(healthy, OURS, outbound("entra", 300, "Allow", "AzureActiveDirectory"))
    assert (
        "fail: vnscience/cluster has no way out to AzureMachineLearning on TCP 443: rule sealed" in way_out()
    )
    add_rule(healthy, OURS, outbound("azure", 301, "Allow", "AzureCloud"))
    assert way_out().startswith("pass")


def test_nodes_must_reach_the_vault(healthy, task):
    vault = healthy.vault["properties"]
    vault["networkAcls"] = {"defaultAction": "Deny"}
    assert results(task, of="skip").keys() == {"key-vault", "vault-network"}
    assert "firewall does not admit" in results(task, *VAULT)["vault-network"]
    healthy.workspace["tags"] = {"AMLDASK-keys-vault": VAULT_ID}
    assert list(results(task)) == ["vault-network"]
    assert results(task, "--tls", "storage") == {}
    vault["networkAcls"]["virtualNetworkRules"] = [{"id": SUBNET_ID.lower()}]
    assert results(task, *VAULT) == {}
    vault["publicNetworkAccess"] = "Disabled"
    assert list(results(task, *VAULT)) == ["vault-network"]


def test_a_vaults_firewall_and_policy_are_not_missing_roles(site):
    access = Access(Workspace(SUBSCRIPTION, GROUP, WORKSPACE))
    site.policies = set(policy.LANDING_ZONE)
    put_secret(access, "amldask-1", "key")
    site.vault["properties"]["networkAcls"] = {"defaultAction": "Deny"}
    with pytest.raises(BackendError, match="network rule turned this machine away"):
        put_secret(access, "amldask-2", "key")
    assert list(site.secrets) == ["amldask-1"]


def test_a_guarded_registry_or_storage_account_needs_a_cluster_to_build_images(healthy, task):
    storage.add_account(
        healthy, networkAcls={"defaultAction": "Deny", "virtualNetworkRules": [{"id": SUBNET_ID}]}
    )
    resources.get(healthy, REGISTRY)["properties"]["publicNetworkAccess"] = "Disabled"
    healthy.workspace["properties"] |= {"imageBuildCompute": "gpu"}
    assert "guards crscience and stscience" in results(task)["image-build"]
    healthy.workspace["properties"]["imageBuildCompute"] = "cpu"
    assert results(task) == {}


def test_any_identity_may_get_the_key_but_the_default_one_pulls_images(healthy, task):
    assigned = {"first": {"principalId": "stranger"}, "second": {"principalId": "cpu-identity"}}
    healthy.computes["cpu"]["identity"] = {"type": "UserAssigned", "userAssignedIdentities": assigned}
    failed = results(task, *VAULT)
    assert list(failed) == ["image-pull"] and "--assignee stranger" in failed["image-pull"]


def test_the_caller_must_reach_storage_and_may_write_and_delete_there(healthy, task):
    healthy.storage_refuses = "AuthorizationFailure"
    failed = results(task)
    assert list(failed) == ["storage-access"]
    assert "firewall" in failed["storage-access"]
    assert "firewall" in results(task, "--no-tls", of="warn")["storage-access"]

    healthy.storage_refuses = None
    healthy.signature_permissions = "rwl"
    assert "may not delete" in results(task)["storage-access"]

    healthy.identity_datastore = True
    assert "login-identity has no role" in results(task)["storage-access"]
    resources.assign(healthy, storage.ACCOUNT_ID, "login-identity", "storageBlobDataContributor")
    assert "storage-access" in results(task, of="pass")
    healthy.permissions[storage.ACCOUNT_ID] = {"actions": ["*/read"], "dataActions": ["*/read"]}
    assert "but not write or delete" in results(task)["storage-access"]
    assert {request.method for request in healthy.seen(None, "^/account")} == {"GET"}


def test_nodes_need_an_identity_and_a_role_for_storage_that_goes_by_identity(healthy, task):
    healthy.identity_datastore = True
    resources.assign(healthy, storage.ACCOUNT_ID, "login-identity", "storageBlobDataContributor")
    failed = results(task)
    assert list(failed) == ["storage-nodes"]
    assert '--assignee cpu-identity --role "Storage Blob Data Contributor"' in failed["storage-nodes"]
    assert "storage-nodes" in results(task, "--no-tls", of="warn")
    resources.assign(healthy, GROUP_ID, "cpu-identity", "storageBlobDataContributor")
    assert results(task) == {}
    healthy.computes["cpu"]["identity"] = None
    assert "cluster cpu has none" in results(task)["storage-nodes"]


def test_nodes_must_reach_the_blobs_of_the_storage_account(healthy, task):
    def add_endpoint(service):
        link = {"properties": {"privateLinkServiceId": storage.ACCOUNT_ID, "groupIds": [service]}}
        placed = {"subnet": {"id": SUBNET_ID}, "privateLinkServiceConnections": [link]}
        endpoint = f"{GROUP_ID}/providers/Microsoft.Network/privateEndpoints/{service}"
        resources.put(healthy, endpoint, {"properties": placed})

    storage.add_account(healthy, publicNetworkAccess="Disabled")
    resources.get(healthy, VNET_ID)["properties"]["dhcpOptions"] = {"dnsServers": ["10.0.0.4"]}
    add_endpoint("file")
    assert "firewall does not admit" in results(task)["storage-nodes"]
    add_endpoint("blob")
    assert "through the private endpoint blob" in results(task, of="pass")["storage-nodes"]
    healthy.computes["cpu"] = cluster("cpu", subnet=None)
    assert "cpu has no subnet" in results(task)["storage-nodes"]


def test_the_advice_on_other_secrets_follows_tls(healthy, task):
    advice = results(task, of="warn")["other-secrets"]
    assert "keep no key there" in advice
    assert "az keyvault delete-policy" in advice and "--object-id cpu-identity" in advice
    healthy.vault["properties"]["accessPolicies"][1]["permissions"]["keys"] = ["get"]
    advice = results(task, *VAULT, of="warn")["other-secrets"]
    assert "Change to `tls: storage`" in advice
    assert "covers keys too" in advice and "delete-policy" not in advice
    healthy.vault["properties"]["enableRbacAuthorization"] = True
    resources.assign(healthy, VAULT_ID, "cpu-identity", "keyVaultSecretsUser")
    assert "az role assignment delete --assignee cpu-identity" in results(task, of="warn")["other-secrets"]
