"""Everything that would stop a pool, each with its result and its fix. It only reads."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from amldask.backends.azure.access import Access
from amldask.backends.azure.arm import Arm, Json, short
from amldask.backends.azure.compute import read_compute
from amldask.backends.azure.vault import keys_vault_id
from amldask.checks import flows, identities, preflight, storage
from amldask.checks.verdict import Check, Skip, Unknown, run_check
from amldask.deploy import reach, roles
from amldask.deploy.names import network_of
from amldask.deploy.reach import Doubt
from amldask.deploy.rules import ports_of
from amldask.deploy.topology import (
    ComputeResource,
    Topology,
    check_own_network,
    is_managed,
    read_computes,
    read_networks,
)
from amldask.errors import AmlDaskError, BackendError, suggestion
from amldask.jobs import ceilings
from amldask.settings import Settings, Workspace

SUBMIT = "Microsoft.MachineLearningServices/workspaces/jobs/write"


def examine(settings: Settings, workspace: Workspace | None) -> list[Check]:
    if workspace is None:
        return [Check("workspace", "pass", "None is in use: pools run as processes on this machine.")]
    doctor = Doctor(settings, workspace)
    checks = []
    for name, look in (("sign-in", doctor.sign_in), ("workspace", doctor.workspace)):
        checks.append(run_check(name, look))
        if checks[-1].result != "pass":
            return checks  # Every other line would say the same.
    looks = doctor.looks()
    with ThreadPoolExecutor(8) as threads:
        return checks + list(threads.map(run_check, looks, looks.values()))


class Doctor:
    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self.settings, self.id = settings, workspace.resource_id
        self.arm = Arm(Access(workspace, settings.credential))
        self.nodes = settings.max_nodes or settings.nodes
        self.caller = ""
        self.resource: Json = {}
        self.computes: list[ComputeResource] = []
        #: The networks, or why they cannot be read.
        self._topology: Topology | AmlDaskError = Unknown("Not read yet.")

    def sign_in(self) -> str:
        self.caller = roles.caller_id(self.arm)
        return f"Signed in as {self.caller}." if self.caller else "Signed in."

    def workspace(self) -> str:
        try:
            self.resource = self.arm.get(self.id)
            self.computes = read_computes(self.arm, self.id)
        except BackendError as error:
            if error.status != 403:
                raise
            raise AmlDaskError(
                f"You may not read {short(self.id)}. Ask for AzureML Data Scientist on it."
            ) from None
        return f"{self.resource['name']} in {self.resource['location']}."

    def looks(self) -> dict[str, Callable[[], str]]:
        try:
            self._topology = read_networks(self.arm, self.id, self.computes)
        except AmlDaskError as error:
            self._topology = error
        if is_managed(self.resource):
            self._topology = Skip("Azure manages the network; see managed-network.")
        arm, resource = self.arm, self.resource
        return {
            "submit-role": self.submit_role,
            "managed-network": self.managed_network,
            "pool": self.pool_exists,
            "max-nodes": self.max_nodes,
            "ceilings": lambda: ceilings.check(resource.get("tags") or {}, self.nodes),
            "quota": self.quota,
            "subnet-addresses": self.subnet_addresses,
            "same-network": lambda: flows.check_one_network(self.topology, self.pool, self.some_instances),
            **{kind: partial(self.flow, kind) for kind in flows.FLOWS},
            "way-out": self.way_out,
            "packages": lambda: preflight.check_packages(self.settings),
            "image-build": self.image_build,
            "image-pull": lambda: identities.check_image_pull(arm, resource, self.pool),
            "storage-access": lambda: self.needed_for_tls(lambda: storage.check_caller(arm)),
            "storage-nodes": lambda: self.needed_for_tls(self.storage_nodes),
            "key-vault": lambda: identities.check_vault(arm, self.keys_vault(), self.pool, self.caller),
            "vault-network": self.vault_network,
            "other-secrets": lambda: identities.check_other_secrets(arm, resource, self.pool, self.tls),
            "login-role": lambda: identities.check_login_role(arm, resource, self.some_instances),
            "idle-shutdown": self.idle_shutdown,
            "stop-schedule": self.stop_schedule,
        }

    @property
    def topology(self) -> Topology:
        if isinstance(self._topology, AmlDaskError):
            raise self._topology
        return self._topology

    @property
    def tls(self) -> str:
        """The setting, of which a workspace that names a vault for session keys changes the default."""
        if not self.settings.given("tls") and roles.tagged_vault(self.resource):
            return "vault"
        return self.settings.tls

    @property
    def clusters(self) -> dict[str, ComputeResource]:
        return {each.name.lower(): each for each in self.computes if each.is_cluster}

    @property
    def pool(self) -> ComputeResource:
        if self.settings.pool.lower() not in self.clusters:
            raise Skip("There is no such pool.")
        return self.clusters[self.settings.pool.lower()]

    @property
    def subnet(self) -> str:
        if not self.pool.subnet:
            raise Skip(f"{self.pool.name} has no subnet.")
        return self.pool.subnet

    @property
    def instances(self) -> list[ComputeResource]:
        """Where the scheduler would run: at `host`, else on this instance, else on any."""
        every = [each for each in self.computes if not each.is_cluster]
        if self.settings.host:
            return [each for each in every if each.address == self.settings.host]
        here = [each for each in every if each.name.lower() == os.environ.get("CI_NAME", "").lower()]
        return here or [each for each in every if each.subnet] or every

    @property
    def some_instances(self) -> list[ComputeResource]:
        if not self.instances:
            raise Skip("The scheduler would run on no ComputeInstance of this workspace.")
        return self.instances

    @property
    def more_nodes(self) -> int:
        """Nodes that are up already have their cores and addresses."""
        return max(0, self.nodes - (self.pool.fields.get("currentNodeCount") or 0))

    def submit_role(self) -> str:
        if not roles.permits(roles.caller_permissions(self.arm, self.id), SUBMIT):
            raise AmlDaskError("You may not submit jobs. Ask for AzureML Data Scientist on the workspace.")
        return "You may submit jobs."

    def managed_network(self) -> str:
        check_own_network(self.resource)
        return "The workspace has no managed virtual network."

    def pool_exists(self) -> str:
        name, real = self.settings.pool, list(self.clusters)
        if name.lower() not in real:
            fix = f"Choose one with --pool: {', '.join(real)}." if real else "Create one."
            raise AmlDaskError(f"There is no cluster {name!r}.{suggestion(name, real)} {fix}")
        fields = self.pool.resource["properties"]
        if fields.get("provisioningState") == "Failed":
            causes = [
                each.get("error", {}).get("message", "") for each in fields.get("provisioningErrors") or []
            ]
            raise AmlDaskError(
                f"Azure could not create {name}. {' '.join(causes)} Delete it and create it again."
            )
        return f"{self.pool.name} has nodes of {self.pool.fields['vmSize']}."

    def max_nodes(self) -> str:
        most = self.pool.fields["scaleSettings"]["maxNodeCount"]
        if self.nodes > most:
            raise AmlDaskError(
                f"{self.pool.name} allows {most} nodes, not {self.nodes}. Ask for fewer, or raise that."
            )
        return f"{self.pool.name} allows {most} nodes; {self.nodes} wanted."

    def quota(self) -> str:
        cluster = read_compute(self.arm.access, self.pool.name)
        if cluster.free_quota_nodes is None:
            raise Unknown(
                f"Azure shows you no quota for {cluster.size}. That takes Reader on the subscription."
            )
        found = f"The quota has room for {cluster.free_quota_nodes} more nodes of {cluster.size}"
        if cluster.free_quota_nodes < self.more_nodes:
            raise AmlDaskError(
                f"{found}, not {self.more_nodes}. Ask for fewer, or request quota in the studio."
            )
        return found + "."

    def subnet_addresses(self) -> str:
        subnet = self.topology.subnets[self.subnet]["id"]
        usages = self.arm.items(network_of(subnet), "usages")
        usage = next((each for each in usages if each["id"].lower() == self.pool.subnet), None)
        if usage is None or min(usage["limit"], usage["currentValue"]) < 0:
            raise Unknown(f"Azure does not say how full {short(subnet)} is.")
        free = int(usage["limit"] - usage["currentValue"])
        if free < self.more_nodes:
            raise AmlDaskError(
                f"{short(subnet)} has {free} free addresses, and each of {self.more_nodes} nodes takes one. "
                "Ask for fewer, or create the cluster in a larger subnet."
            )
        return f"{short(subnet)} has {free} free addresses."

    def flow(self, kind: str) -> str:
        ports = ports_of(self.settings, [each.name for each in self.clusters.values()])
        return flows.check_flow(kind, self.topology, self.pool, self.instances, ports, self.settings.host)

    def way_out(self) -> str:
        placed = [each for each in self.instances if each.subnet]
        ends = dict.fromkeys(
            [(self.subnet, self.pool.public), *((each.subnet, each.public) for each in placed)]
        )
        return " ".join(dict.fromkeys(reach.check_way_out(self.arm, self.topology, *end) for end in ends))

    def image_build(self) -> str:
        if not preflight.builds_image(self.settings):
            raise Skip("The environment is given, so amldask has no image built.")
        return identities.check_image_build(self.arm, self.resource, self.clusters)

    def needed_for_tls(self, look: Callable[[], str]) -> str:
        """Takes the look. With tls off a pool starts without storage, so its failure is only a warning."""
        try:
            return look()
        except (Skip, Unknown, Doubt):
            raise
        except AmlDaskError as error:
            hidden = isinstance(error, BackendError) and error.status == 403
            if hidden or self.settings.tls != "off":
                raise
            raise Doubt(f"With tls off, only uploads and mounts need this. {error}") from None

    def storage_nodes(self) -> str:
        return storage.check_nodes(self.arm, self.pool, self.storage_network)

    def storage_network(self, account: Json) -> str:
        if self.pool.subnet or is_managed(self.resource):
            return reach.check_reaches(self.arm, self.topology, self.subnet, account, reach.BLOBS)
        if reach.is_guarded(account):
            raise AmlDaskError(
                f"{self.pool.name} has no subnet, and {account['name']} admits only some networks. Create "
                "the cluster in one of those."
            )
        return f"{account['name']} admits every network."

    def keys_vault(self) -> Json:
        if self.tls != "vault":
            raise Skip("Only `tls: vault` needs a vault.")
        return self.arm.get(keys_vault_id(self.resource))

    def vault_network(self) -> str:
        vault = self.keys_vault()
        topology = self.topology
        placed = [instance.subnet for instance in self.instances if instance.subnet]
        subnets = dict.fromkeys([self.subnet, *placed])
        return " ".join(
            reach.check_reaches(self.arm, topology, subnet, vault, reach.VAULT) for subnet in subnets
        )

    def idle_shutdown(self) -> str:
        for instance in self.some_instances:
            if idle := instance.fields.get("idleTimeBeforeShutdown"):
                raise Doubt(
                    f"{instance.name} shuts down when idle ({idle}), and a scheduler counts as idle. "
                    "Turn idle shutdown off on the instance's page in the studio."
                )
        return "No idle shutdown."

    def stop_schedule(self) -> str:
        for instance in self.some_instances:
            for schedule in (instance.fields.get("schedules") or {}).get("computeStartStop") or []:
                if schedule.get("action") == "Stop" and schedule.get("status") != "Disabled":
                    raise Doubt(
                        f"A schedule stops {instance.name}{_when(schedule)}, and its schedulers with it. "
                        "Disable it in the studio, or give pools a --lifetime that ends before."
                    )
        return "No schedule stops the scheduler."


def _when(schedule: dict[str, Any]) -> str:
    cron, recurrence = schedule.get("cron") or {}, schedule.get("recurrence") or {}
    when = cron.get("expression") or (recurrence and f"every {recurrence.get('frequency', '').lower()}")
    return f" ({when})" if when else ""
