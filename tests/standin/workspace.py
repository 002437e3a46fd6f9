"""The workspace with its computes, sizes, quota and environments. Tests edit the resources in place."""

import copy

from tests.standin.server import GROUP_ID, LOCATION, TENANT, WORKSPACE, WORKSPACE_ID, Refusal, route, setup

VNET_ID = f"{GROUP_ID}/providers/Microsoft.Network/virtualNetworks/vnscience"
SUBNET_ID = f"{VNET_ID}/subnets/cluster"
VAULT_ID = f"{GROUP_ID}/providers/Microsoft.KeyVault/vaults/kvscience"
REGION = r"/subscriptions/[^/]+/providers/Microsoft.MachineLearningServices/locations/[^/]+"
#: name: family, cores, GiB, GPUs, dollars an hour
SIZES = {
    "Standard_D2ds_v4": ("standardDDSv4Family", 2, 8, 0, 0.1),
    "Standard_D4ds_v4": ("standardDDSv4Family", 4, 16, 0, 0.27),
    "Standard_D32as_v4": ("standardDASv4Family", 32, 128, 0, 1.8),
    "Standard_NC4as_T4_v3": ("standard NCASv3_T4 Family", 4, 28, 1, 0.66),
    "Standard_NC48ads_A100_v4": ("standardNCADSA100v4Family", 48, 440, 2, 7.6),
    # A closed series, which amlhpc's template and release 0.1.0 deploy.
    "Standard_F2s_v2": ("standardFSv2Family", 2, 4, 0, 0.1),
    "Standard_F4s_v2": ("standardFSv2Family", 4, 8, 0, 0.2),
    "Standard_F16s_v2": ("standardFSv2Family", 16, 32, 0, 0.8),
}


def size_of(compute):
    wanted = compute["properties"]["properties"]["vmSize"].upper()
    return next(size for name, size in SIZES.items() if name.upper() == wanted)


def compute(name, kind, **properties):
    return {
        "id": f"{WORKSPACE_ID}/computes/{name}",
        "name": name,
        "location": LOCATION,
        "identity": {"type": "SystemAssigned", "principalId": f"{name}-identity", "tenantId": TENANT},
        "properties": {"computeType": kind, "provisioningState": "Succeeded", "properties": properties},
    }


def cluster(name, size="Standard_D2ds_v4", max_nodes=8, subnet=SUBNET_ID, priority="Dedicated"):
    return compute(
        name,
        "AmlCompute",
        vmSize=size.upper(),
        vmPriority=priority,
        enableNodePublicIp=True,
        scaleSettings={"minNodeCount": 0, "maxNodeCount": max_nodes, "nodeIdleTimeBeforeScaleDown": "PT2M"},
        subnet=subnet and {"id": subnet},
    )


def instance(name, address="127.0.0.1", subnet=SUBNET_ID):
    return compute(
        name,
        "ComputeInstance",
        vmSize="STANDARD_D2DS_V4",
        state="Running",
        enableNodePublicIp=True,
        connectivityEndpoints={"privateIpAddress": address},
        subnet=subnet and {"id": subnet},
    )


@setup
def resources(azure):
    azure.workspace = {
        "id": WORKSPACE_ID,
        "name": WORKSPACE,
        "location": LOCATION,
        "properties": {"discoveryUrl": f"{azure.url}/discovery", "keyVault": VAULT_ID},
    }
    every = [instance("login"), cluster("cpu"), cluster("big", "Standard_D32as_v4", 100)]
    azure.computes = {each["name"]: each for each in [*every, cluster("gpu", "Standard_NC48ads_A100_v4", 4)]}
    #: Cores allowed and in use, by family. A family with no row has none.
    azure.quota = {family: [10_000, 0] for family, *_ in SIZES.values()}
    #: A role on the resource group probably reads neither sizes nor quota.
    azure.subscription_readable = True
    azure.environments = {("amlhpc-ubuntu2204", "1"): {"image": "example/amlhpc"}}


@route("GET", WORKSPACE_ID)
def workspace(azure, request):
    return azure.workspace


@route("GET", "/discovery", public=True)
def discovery(azure, request):
    return {"api": azure.url}


@route("GET", WORKSPACE_ID + "/computes")
def computes(azure, request):
    return {"value": [with_errors(azure, each) for each in azure.computes.values()]}


def with_errors(azure, compute):
    """A cluster that cannot get nodes for a queued job says so here, and the job says nothing."""
    if not any(job.lacks_quota and job.cluster == compute["name"] for job in azure.live_jobs()):
        return compute
    family = size_of(compute)[0]
    message = f"Operation results in exceeding quota limits of {family} Cluster Dedicated vCPUs."
    shown = copy.deepcopy(compute)
    shown["properties"]["properties"]["errors"] = [
        {
            "error": {
                "code": "ClusterCoreQuotaReached",
                "message": f"{message} Maximum allowed: {azure.quota[family][0]}.",
            }
        }
    ]
    return shown


@route("GET", WORKSPACE_ID + "/computes/([^/]+)")
def one_compute(azure, request, name):
    if name.lower() not in azure.computes:
        raise Refusal(404, "UserError", f"Compute {name} not found")
    return with_errors(azure, azure.computes[name.lower()])


def check_subscription_role(azure):
    if not azure.subscription_readable:
        raise Refusal(403, "AuthorizationFailed", "The client may not read this subscription.")


@route("GET", REGION + "/vmSizes")
def sizes(azure, request):
    check_subscription_role(azure)
    listed = []
    for name, (family, cores, memory, gpus, price) in SIZES.items():
        prices = [
            {"osType": system, "vmTier": tier, "retailPrice": price * factor}
            for system, tier, factor in [
                ("Windows", "Standard", 2),
                ("Linux", "LowPriority", 0.2),
                ("Linux", "Standard", 1),
            ]
        ]
        listed.append({"name": name, "family": family, "vCPUs": cores, "memoryGB": memory, "gpus": gpus})
        listed[-1]["estimatedVMPrices"] = {
            "billingCurrency": "USD",
            "unitOfMeasure": "OneHour",
            "values": prices,
        }
    return {"value": listed}


@route("GET", REGION + "/usages")
def usages(azure, request):
    check_subscription_role(azure)
    kind = "Microsoft.MachineLearningServices/vmFamily/dedicatedCores/usages"
    rows = azure.quota.items()
    return {
        "value": [{"name": {"value": f}, "type": kind, "limit": q[0], "currentValue": q[1]} for f, q in rows]
    }


def environment(azure, name, version):
    identifier = f"{WORKSPACE_ID}/environments/{name}/versions/{version}"
    return {"id": identifier, "name": version, "properties": azure.environments[name, version]}


@route("PUT", WORKSPACE_ID + "/environments/([^/]+)/versions/([^/]+)")
def put_environment(azure, request, name, version):
    azure.environments[name, version] = request.body["properties"]
    return 201, environment(azure, name, version)


@route("GET", WORKSPACE_ID + "/environments/([^/]+)/versions")
def environment_versions(azure, request, name):
    found = [environment(azure, *key) for key in reversed(azure.environments) if key[0] == name]
    if not found:
        raise Refusal(404, "UserError", f"No environment exists for name: {name}")
    return {"value": found}
