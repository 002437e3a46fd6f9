"""Requests to Azure Resource Manager, in any subscription, answered as plain JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from amldask.backends.azure.access import Access, explained
from amldask.errors import BackendError, Late

Json = dict[str, Any]
T = TypeVar("T")

#: Seconds between looks at a long operation, unless Azure names its own.
POLL_INTERVAL = 2
OPERATION_TIMEOUT = 900
VERSIONS = {
    "microsoft.authorization": "2022-04-01",
    "microsoft.containerregistry": "2023-07-01",
    "microsoft.insights": "2020-02-02",
    "microsoft.keyvault": "2026-02-01",
    # As the SDK does: the stable version of that date leaves out idle shutdown.
    "microsoft.machinelearningservices": "2024-04-01-preview",
    "microsoft.network": "2024-05-01",
    "microsoft.network/privatednszones": "2020-06-01",
    "microsoft.operationalinsights": "2022-10-01",
    "microsoft.resources": "2022-09-01",
    "microsoft.storage": "2023-05-01",
}


class Arm:
    """Every method raises BackendError."""

    def __init__(self, access: Access) -> None:
        self.access = access

    def network(self, subscription: str) -> Any:
        from azure.mgmt.network import NetworkManagementClient

        return self._client(NetworkManagementClient, subscription)

    def deployments(self, subscription: str) -> Any:
        from azure.mgmt.resource.deployments import DeploymentsMgmtClient

        return self._client(DeploymentsMgmtClient, subscription)

    def _client(self, kind: Any, subscription: str) -> Any:
        options = self.access.management_options() | {"polling_interval": POLL_INTERVAL}
        key = f"{kind.__name__} {subscription.lower()}"
        return self.access.once(key, lambda: kind(self.access.credential, subscription, **options))

    def get(self, resource_id: str) -> Json:
        with explained(f"read {short(resource_id)}"):
            return self._send("GET", resource_id)

    def find(self, resource_id: str) -> Json | None:
        """The resource, or None if there is none."""
        return unless(404, lambda: self.get(resource_id))

    def put(self, resource_id: str, body: Json) -> Json:
        """For a resource that is made at once."""
        with explained(f"create {short(resource_id)}"):
            return self._send("PUT", resource_id, json=body)

    def post(self, resource_id: str, action: str, body: Json) -> Json:
        with explained(f"call {action} on {short(resource_id)}"):
            return self._send("POST", f"{resource_id}/{action}", json=body)

    def items(self, scope: str, collection: str, **query: str) -> list[Json]:
        """All pages of a collection of the resource or resource group `scope`."""
        return [item for page in self.pages(scope, collection, **query) for item in page]

    def pages(self, scope: str, collection: str, **query: str) -> Iterator[list[Json]]:
        link = f"{scope}/{collection}"
        while link:
            with explained(f"list the {collection.rpartition('/')[2]} of {short(scope)}"):
                page = self._send("GET", link, query)
                items, link, query = page["value"], page.get("nextLink") or "", {}
            yield items

    def _send(self, method: str, path: str, query: Json | None = None, **body: Any) -> Json:
        from azure.core.rest import HttpRequest

        if path.startswith("/"):
            _, has_provider, rest = path.lower().rpartition("/providers/")
            provider, kind, *_ = rest.split("/") if has_provider else ("microsoft.resources", "")
            version = VERSIONS.get(f"{provider}/{kind}") or VERSIONS[provider]
            query = {"api-version": version, **(query or {})}
        request = HttpRequest(method, path, params=query, **body)
        response = self.deployments(self.access.workspace.subscription).send_request(request)
        response.raise_for_status()
        return dict(response.json())


def finished(poller: Any, seconds: float = OPERATION_TIMEOUT) -> Any:
    """The result of an SDK's long operation. Use it inside `explained`."""
    poller.wait(seconds)
    if not poller.done():
        raise Late(f"Azure had not finished after {seconds / 60:.0f} minutes, and goes on")
    return poller.result()


def resource_pattern(kind: str = "") -> str:
    """A regular expression for the ID of a resource of this type, or with none, of a resource group."""
    group = r"(?i)/subscriptions/[0-9a-f-]{36}/resourceGroups/[\w().-]+"
    return rf"{group}/providers/{kind}/[\w-]+" if kind else group


def short(resource_id: str) -> str:
    """A resource as people say it, such as `network/subnet`."""
    return "/".join(resource_id.split("/")[8::2]) or resource_id.rpartition("/")[2]


def visible(read: Callable[[], T]) -> T | None:
    """What `read` returns, or None where there is no such thing or the caller may not see it."""
    return unless(403, lambda: unless(404, read))


def unless(status: int, read: Callable[[], T]) -> T | None:
    """What `read` returns, or None where Azure answers with that status."""
    try:
        return read()
    except BackendError as error:
        if error.status != status:
            raise
        return None
