"""Runs compiled templates: ARM's what-if, progress, and the error of the resource that failed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from amldask.backends.azure.access import explained
from amldask.backends.azure.arm import POLL_INTERVAL, Arm, Json, finished, short
from amldask.backends.azure.refusals import causes
from amldask.deploy.names import Place
from amldask.deploy.parameters import Reference
from amldask.errors import AmlDaskError, BackendError

Say = Callable[[str], None]
DEPLOYMENTS = "Microsoft.Resources/deployments"
ACTIONS = {"Create": "create", "Modify": "update", "Deploy": "update", "Delete": "delete"}
ENDED = ("Succeeded", "Failed", "Canceled")
#: Seconds for which a deployment is watched.
TIMEOUT = 2 * 3600


class ResourceChange(NamedTuple):
    action: str
    resource: str
    detail: str = ""


class Deployment:
    def __init__(self, arm: Arm, scope: str, name: str) -> None:
        self.arm, self.place, self.name = arm, Place.of(scope), name
        self.id = f"{self.place.scope}/providers/{DEPLOYMENTS}/{name}"

    @property
    def _operations(self) -> Any:
        return self.arm.deployments(self.place.subscription).deployments

    def what_if(
        self, template: Json, parameters: Json, new_group_at: str | None = None
    ) -> list[ResourceChange]:
        """With `new_group_at`, as if the resource group were first created in that region."""
        properties = _properties(template, parameters)
        as_reader = {"validationLevel": "ProviderNoRbac"}  # Otherwise Azure demands the right to write each.
        with explained("preview the deployment"):
            if new_group_at:
                outer = _properties(self._with_group(properties, new_group_at), {})
                body = {"location": new_group_at, "properties": outer | as_reader}
                poller = self._operations.begin_what_if_at_subscription_scope(self.name, body)
            else:
                body = {"properties": properties | as_reader}
                poller = self._operations.begin_what_if(self.place.resource_group, self.name, body)
            result = finished(poller).as_dict()
        if result.get("error"):
            raise BackendError(f"Azure would refuse the deployment: {causes(result['error'])}", 400)
        return [
            ResourceChange(
                ACTIONS[each["changeType"]], each["resourceId"], ", ".join(_paths(each.get("delta")))
            )
            for each in (result.get("properties") or {}).get("changes") or []
            if each["changeType"] in ACTIONS
        ]

    def _with_group(self, properties: Json, location: str) -> Json:
        group, common = self.place.resource_group, {"apiVersion": "2022-09-01"}
        inner = properties | {"expressionEvaluationOptions": {"scope": "inner"}}
        nested = {"name": self.name, "resourceGroup": group, "dependsOn": [group], "properties": inner}
        return {
            "$schema": "https://schema.management.azure.com/schemas/2018-05-01/subscriptionDeploymentTemplate.json#",
            "contentVersion": "1.0.0.0",
            "resources": [
                {"type": "Microsoft.Resources/resourceGroups", "name": group, "location": location, **common},
                {"type": DEPLOYMENTS, **nested, **common},
            ],
        }

    def await_earlier(self, say: Say) -> None:
        """A deployment goes on in Azure when the command that started it is cut short."""
        if self._running():
            say(f"Waiting for the deployment {self.name}, which an earlier run started.")
            deadline = time.monotonic() + TIMEOUT
            while self._running():
                self._check_time(deadline)
                time.sleep(POLL_INTERVAL)

    def _check_time(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise AmlDaskError(
                f"The deployment {self.name} is still running after {TIMEOUT // 60} minutes. Watch or cancel "
                f"it in the portal, under the deployments of {self.place.resource_group}, then run again."
            )

    def _running(self) -> bool:
        found = self.arm.find(self.id)
        return found is not None and found["properties"]["provisioningState"] not in ENDED

    def run(self, template: Json, parameters: Json, say: Say) -> None:
        body = {"properties": _properties(template, parameters)}
        with explained(f"start the deployment {self.name}"):
            poller = self._operations.begin_create_or_update(self.place.resource_group, self.name, body)
        states: dict[str, str] = {}
        deadline = time.monotonic() + TIMEOUT
        try:
            with explained(f"finish the deployment {self.name}"):
                while not poller.done():
                    self._check_time(deadline)
                    self._report(states, say)
                    poller.wait(2 * POLL_INTERVAL)
                poller.result()
        except BackendError as error:
            if failures := list(self._failures(self.id)):
                lines = "".join(f"\n  {failure}" for failure in failures)
                advice = "What succeeded stays. Correct the cause and run the command again."
                raise BackendError(f"The deployment {self.name} failed:{lines}\n{advice}", 400) from error
            raise
        self._report(states, say)

    def _report(self, states: dict[str, str], say: Say) -> None:
        for target, step in self._steps(self.id):
            if states.get(target) != step["provisioningState"]:
                states[target] = step["provisioningState"]
                say(f"  {short(target)}: {states[target]}")

    def _steps(self, deployment_id: str) -> list[tuple[str, Json]]:
        try:
            listed = [each["properties"] for each in self.arm.items(deployment_id, "operations")]
        except BackendError:  # The deployment's own answer still decides.
            return []
        return [(step["targetResource"]["id"], step) for step in listed if step.get("targetResource")]

    def _failures(self, deployment_id: str) -> Iterator[str]:
        for target, step in self._steps(deployment_id):
            if step["provisioningState"] == "Failed":
                inner = list(self._failures(target)) if DEPLOYMENTS.lower() in target.lower() else []
                message = step.get("statusMessage") or {}
                error = (
                    (message.get("error") or message) if isinstance(message, dict) else {"message": message}
                )
                group, name = Place.of(target).resource_group, short(target)
                cause = (
                    causes(error)
                    .replace("--name NAME", f"--name {name}")
                    .replace("-group GROUP", f"-group {group}")
                )
                yield from inner or [f"{target.rpartition('/providers/')[2]}: {cause}"]


def _properties(template: Json, parameters: Json) -> Json:
    values = {
        name: {"reference": value.source} if isinstance(value, Reference) else {"value": value}
        for name, value in parameters.items()
    }
    return {"mode": "Incremental", "template": template, "parameters": values}


def _paths(delta: list[Json] | None) -> list[str]:
    return [each["path"] for each in delta or [] if each.get("propertyChangeType") != "NoEffect"]
