"""Deploys infra/amlhpc_simple.bicep, having looked at what exists so that none of it is lost."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import yaml

from amldask.backends.azure.access import Access
from amldask.backends.azure.arm import Arm, Json, short, unless
from amldask.deploy import prerequisites, roles
from amldask.deploy.apply import check_roles, converge
from amldask.deploy.deployments import DEPLOYMENTS, Deployment, ResourceChange, Say
from amldask.deploy.grants import Grants
from amldask.deploy.layout import RESOURCES, ResourceLayout
from amldask.deploy.names import Place
from amldask.deploy.parameters import template
from amldask.deploy.plan import Plan, plan_rules
from amldask.deploy.prediction import predict
from amldask.deploy.present import Present
from amldask.deploy.reach import Doubt, check_way_out
from amldask.deploy.rules import table
from amldask.deploy.sizes import has_gpu
from amldask.deploy.topology import read_topology
from amldask.errors import AmlDaskError, BackendError
from amldask.settings import Workspace

NEEDED = (
    f"{DEPLOYMENTS}/write",
    "Microsoft.Authorization/roleAssignments/write",
    "Microsoft.MachineLearningServices/workspaces/write",
    "Microsoft.Network/networkSecurityGroups/write",
)


@dataclass
class Proposal:
    """A deployment as it will be sent."""

    layout: ResourceLayout
    parameters: Json
    #: The region of a resource group that must first be created.
    new_group_at: str | None
    notes: list[str] = field(default_factory=list)
    changes: list[ResourceChange] = field(default_factory=list)
    #: Whether a tag of the workspace makes `vault` the default of `tls`.
    has_vault_tag: bool = False

    @property
    def workspace(self) -> Workspace:
        group = self.layout.group
        return Workspace(group.subscription, group.resource_group, f"ml{self.layout.stem}")

    def settings_file(self) -> str:
        """The amldask.yaml for the workspace."""
        values, workspace = self.parameters, self.workspace
        settings: Json = {
            "subscription": workspace.subscription,
            "resource_group": workspace.resource_group,
            "workspace": workspace.name,
            "pool": values["clusters"][0]["name"],
        }
        if values["tls"] == "vault" or self.has_vault_tag:
            settings["tls"] = values["tls"]
        for kind, key in (
            ("scheduler", "port"),
            ("dashboard", "dashboard_port"),
            ("workers", "worker_ports"),
        ):
            if values["ports"][kind] not in ([], table()["ports"][kind]):
                ends = values["ports"][kind][0].split("-")
                settings[key] = f"{ends[0]}:{ends[-1]}" if kind == "workers" else int(ends[0])
        return yaml.safe_dump(settings, sort_keys=False)


class WorkspaceDeployment:
    def __init__(self, subscription: str, resource_group: str, parameters: Json, credential: str) -> None:
        self.parameters = parameters
        self._group = Place(subscription.lower(), resource_group, ())
        self.arm = Arm(Access(Workspace(subscription, resource_group, ""), credential))

    def _deployment(self, layout: ResourceLayout) -> Deployment:
        return Deployment(self.arm, layout.group.scope, f"amldask-{layout.stem}")

    def propose(self, location: str | None, say: Say, only_reads: bool = False) -> Proposal:
        """Writes nothing. With `only_reads`, the caller needs no right to deploy either."""
        group = self.arm.find(self._group.scope)
        location = self._location(group, location)
        # The names depend on Azure's spelling of the group, capitals included.
        place = self._group._replace(resource_group=group["name"]) if group else self._group
        layout = ResourceLayout.choose(self.arm, place, self.parameters["name"], exists=bool(group))
        proposal = Proposal(layout, dict(self.parameters), None if group else location)
        if group and not only_reads:
            self._require_roles()
            self._deployment(layout).await_earlier(say)
        present = Present.read(self.arm, layout, group) if group else Present(layout)
        grants = self._adjust(proposal, present, location)
        rules = self._plan_network(proposal, present, location, only_reads)
        proposal.changes = _merged(self._what_if(proposal, present), rules, grants)
        return proposal

    def _location(self, group: Json | None, asked: str | None) -> str:
        asked = asked and asked.replace(" ", "").lower()
        if group is None:
            if not asked:
                raise AmlDaskError(
                    f"There is no resource group {self._group.resource_group}. Pass --location to create it."
                )
            return asked
        if asked not in (None, group["location"]):
            raise AmlDaskError(
                f"The resource group {group['name']} is in {group['location']}, and a workspace goes "
                "with its group. Leave --location out, or choose another resource group."
            )
        return str(group["location"])

    def _require_roles(self) -> None:
        fix = "Ask for Contributor and Role Based Access Control Administrator on that resource group."
        roles.require(self.arm, [(self._group.scope, action) for action in NEEDED], fix)

    def _adjust(self, proposal: Proposal, present: Present, location: str) -> list[ResourceChange]:
        """Adjusts the parameters to what exists and what can be had. Returns what will be granted."""
        values, notes, grants = proposal.parameters, proposal.notes, Grants(self.arm, present)
        notes += present.keep_hardening(values)
        notes += present.choose_tls(values, grants.login_is_restricted, grants.vault_is_granted)
        values.setdefault("leastPrivilege", True)
        proposal.has_vault_tag = bool(present.tagged_vault)
        present.check_placing(values)
        notes += prerequisites.check_named_resources(self.arm, present.layout, values, location)
        if "keyVault" not in present.resources:
            prerequisites.check_vault_name(self.arm, present.layout)
        if "storageAccount" not in present.resources:
            notes += prerequisites.choose_redundancy(self.arm, present.layout, values, location)
        notes += present.keep_the_unchangeable(values)
        notes += prerequisites.check_sizes(self.arm, present, values, location)
        builds = present.properties("workspace").get("imageBuildCompute")
        if (
            values["privateDependencies"]
            and not builds
            and all(has_gpu(each["size"]) for each in values["clusters"])
        ):
            raise AmlDaskError(
                "With privateDependencies, images are built on a cluster with no GPU. List one."
            )
        if (
            values["enableLoginSsh"]
            and values["enableLogin"]
            and not values["privateNetwork"]
            and not present.login
        ):
            notes.append(f"{present.layout.login} will accept SSH from the whole internet.")
        changes, more = grants.plan(values)
        notes += more
        notes += grants.unneeded(values)
        values["keep"] = sorted({*values.get("keep", []), *present.keep()})
        values["present"] = present.parameter(values) | grants.parameter(values)
        return changes

    def _plan_network(
        self, proposal: Proposal, present: Present, location: str, only_reads: bool
    ) -> list[ResourceChange]:
        """Rules that will find no place, and computes with no way out, are refused before any write."""
        values, layout = proposal.parameters, proposal.layout
        topology = predict(self.arm, present, values, location)
        plan = plan_rules(topology, values["ports"])
        proposal.notes += plan.notes + plan.blocked
        if values["enableLogin"] and not present.login:
            proposal.notes.append(
                f"{layout.login} has no address yet, so the rules above show its whole subnet in its place."
            )
        new = [each for each in topology.computes if each.name.lower() not in present.computes]
        for subnet in sorted({each.subnet for each in new}) if "existingNetwork" in values else []:
            try:
                unless(403, partial(check_way_out, self.arm, topology, subnet, public_ip=False))
            except Doubt as doubt:
                proposal.notes.append(str(doubt))
        if not only_reads:
            if present.subnet or "existingNetwork" in values:
                check_roles(self.arm, plan)
            fix = "The platform guide lists the roles."
            roles.require(self.arm, prerequisites.needs(self.arm, layout, values), fix)
        return [ResourceChange(step.action, step.resource, step.detail) for step in plan.steps]

    def _what_if(self, proposal: Proposal, present: Present) -> list[ResourceChange]:
        """Without the roles, which Azure foresees only in part."""
        layout, values = proposal.layout, proposal.parameters
        try:
            changes = self._deployment(layout).what_if(template(), values, proposal.new_group_at)
        except BackendError as error:
            if error.status != 403 or "whatIf/action" not in str(error):
                raise
            proposal.notes.append(
                f"Azure's own what-if takes {DEPLOYMENTS}/whatIf/action, which you lack. The plan has all "
                "roles and rules, but of the rest only the main resources that would be created."
            )
            changes = [
                ResourceChange("create", layout.id_of(key))
                for key in RESOURCES
                if key not in present.resources
            ]
            changes[:0] = [ResourceChange("create", layout.group.scope)] if proposal.new_group_at else []
        # It skips a module that waits for a value from another, as those of the computes do.
        workspace_id = layout.id_of("workspace")
        for cluster in values["clusters"]:
            found, nodes = present.computes.get(cluster["name"].lower()), cluster["maxNodes"]
            if (
                not found
                or found.fields["scaleSettings"]["maxNodeCount"] != nodes
                or cluster["tags"] != (found.resource.get("tags") or {})
            ):
                detail = f"up to {nodes} nodes of {cluster['size']}"
                changes.append(
                    ResourceChange(
                        "update" if found else "create", f"{workspace_id}/computes/{cluster['name']}", detail
                    )
                )
        if values["enableLogin"] and not present.login:
            changes.append(
                ResourceChange("create", f"{workspace_id}/computes/{layout.login}", values["loginSize"])
            )
        return [each for each in changes if "/roleassignments/" not in each.resource.lower()]

    def deploy(self, proposal: Proposal, say: Say) -> list[ResourceChange]:
        """Deploys, then adjusts the rules to all the workspace's computes."""
        layout = proposal.layout

        def network_plan() -> Plan:
            return plan_rules(read_topology(self.arm, layout.id_of("workspace")), self.parameters["ports"])

        if proposal.new_group_at:
            say(f"Creating the resource group {self._group.resource_group}")
            self.arm.put(
                self._group.scope, {"location": proposal.new_group_at, "tags": self.parameters.get("tags")}
            )
            self._require_roles()
        say(f"Deploying {short(layout.id_of('workspace'))}. If this is cut short, Azure goes on.")
        self._deployment(layout).run(template(), proposal.parameters, say)
        plan = network_plan()
        steps = converge(self.arm, plan, network_plan, say) if plan.steps else []
        return _merged(proposal.changes, [ResourceChange(step.action, step.resource) for step in steps])


def _merged(*lists: list[ResourceChange]) -> list[ResourceChange]:
    return list({(each.action, each.resource.lower()): each for listed in lists for each in listed}.values())
