"""Signing in, choosing the cloud, and turning the SDKs' exceptions into messages."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from amldask.backends.azure.refusals import cause_of_refusal, storage_refusal
from amldask.backends.azure.signin import InstanceCredential, load_identity_variables, principal_of
from amldask.errors import AmlDaskError, BackendError, Late, printable
from amldask.node.messages import NETWORK_REFUSAL
from amldask.settings import Workspace

if TYPE_CHECKING:
    from azure.ai.ml import MLClient
    from azure.core.rest import HttpResponse

    from amldask.backends.azure.transport import Transport

#: azure-core would try ten times, for as long as a week. No retry starts after `timeout` seconds.
RETRIES = {"retry_total": 5, "retry_status": 5, "retry_backoff_factor": 0.4, "timeout": 25}
SIGN_IN = "Run `az login`, or choose another way with the `credential` setting."


@dataclass(frozen=True)
class Cloud:
    name: str = "AzureCloud"
    resource_manager: str = "https://management.azure.com/"
    login: str = "https://login.microsoftonline.com/"
    portal: str = "https://portal.azure.com/"
    storage_suffix: str = "core.windows.net"
    vault_suffix: str = "vault.azure.net"


#: By the names that AZUREML_CURRENT_CLOUD takes.
CLOUDS = (
    Cloud(),
    Cloud(
        "AzureChinaCloud",
        "https://management.chinacloudapi.cn/",
        "https://login.chinacloudapi.cn/",
        "https://portal.azure.cn/",
        "core.chinacloudapi.cn",
        "vault.azure.cn",
    ),
    Cloud(
        "AzureUSGovernment",
        "https://management.usgovcloudapi.net/",
        "https://login.microsoftonline.us/",
        "https://portal.azure.us/",
        "core.usgovcloudapi.net",
        "vault.usgovcloudapi.net",
    ),
)


class Access:
    """One credential and the clients that use it, each made once, at its first use, from any thread."""

    def __init__(self, workspace: Workspace, credential: str = "auto") -> None:
        self.workspace = workspace
        self._kind = credential
        self._made: dict[str, Any] = {}
        self._lock = threading.RLock()

    def once(self, name: str, make: Any) -> Any:
        with self._lock:
            if name not in self._made:
                self._made[name] = make()
            return self._made[name]

    @property
    def transport(self) -> Transport:
        from amldask.backends.azure.transport import Transport

        return self.once("transport", Transport)

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for every client and credential."""
        return {"transport": self.transport, **RETRIES}

    @property
    def cloud(self) -> Cloud:
        return self.once("cloud", lambda: _find_cloud(self))

    @property
    def credential(self) -> Any:
        return self.once("credential", lambda: _credential(self._kind, self.cloud, self.options))

    @property
    def ml(self) -> MLClient:
        """The workspace's MLClient."""
        return self.once("ml", self.ml_client)

    def management_options(self) -> dict[str, Any]:
        """Keywords for an azure-mgmt client, which would ignore ARM_CLOUD_METADATA_URL."""
        base = self.cloud.resource_manager.rstrip("/")
        return {"base_url": base, "credential_scopes": [base + "/.default"], **self.options}

    def download(self, url: str, headers: dict[str, str] | None = None, stream: bool = False) -> HttpResponse:
        """Gets a URL that needs no sign-in. Raises the SDK's errors."""
        from azure.core import PipelineClient
        from azure.core.pipeline.policies import RetryPolicy
        from azure.core.rest import HttpRequest

        retrying: dict[str, Any] = {"policies": [RetryPolicy(**RETRIES)], "transport": self.transport}
        client: PipelineClient[HttpRequest, HttpResponse] = PipelineClient(url, **retrying)
        response = client.send_request(HttpRequest("GET", url, headers=headers), stream=stream)
        if response.status_code >= 400:
            response.read()
            response.raise_for_status()
        return response

    def ml_client(self, show_progress: bool = False) -> MLClient:
        cloud = self.cloud  # First, since the import asks for the same list, with no deadline of ours.
        from azure.ai.ml import MLClient

        # The SDK sets its own level on import, and warns of experimental classes that we never use.
        logging.getLogger("azure.ai.ml").setLevel(logging.CRITICAL)
        suffix = ".".join(cloud.portal.split(".")[2:]).strip("/")
        return MLClient(
            self.credential,
            self.workspace.subscription,
            self.workspace.resource_group,
            self.workspace.name,
            enable_telemetry=False,
            show_progress=show_progress,
            cloud=cloud.name,
            # Given this, the SDK does not fetch the list of clouds again for each of its clients.
            cloud_metadata={
                "azure_portal": cloud.portal,
                "resource_manager": cloud.resource_manager,
                "active_directory": cloud.login,
                "aml_resource_id": f"https://ml.azure.{suffix}",
                "storage_endpoint": cloud.storage_suffix,
                "registry_discovery_endpoint": f"https://{cloud.name.lower()}west.api.ml.azure.{suffix}/",
            },
            **self.options,
        )


def on_compute_instance() -> bool:
    return os.environ.get("APPSETTING_WEBSITE_SITE_NAME") == "AMLComputeInstance" or "CI_NAME" in os.environ


def _credential(kind: str, cloud: Cloud, options: dict[str, Any]) -> Any:
    from azure import identity

    logging.getLogger("azure.identity").setLevel(logging.CRITICAL)  # It logs what it is about to raise.
    if kind == "cli":
        return identity.AzureCliCredential()
    if kind == "environment":
        return identity.EnvironmentCredential(authority=cloud.login, **options)
    load_identity_variables()
    if kind == "managed-identity" or on_compute_instance():
        return InstanceCredential(options, then_cli=kind == "auto")
    return identity.DefaultAzureCredential(authority=cloud.login, **options)


def _find_cloud(access: Access) -> Cloud:
    url = os.environ.get("ARM_CLOUD_METADATA_URL")
    if not url:
        name = os.environ.get("AZUREML_CURRENT_CLOUD") or Cloud.name
        if known := next((each for each in CLOUDS if each.name.lower() == name.lower()), None):
            return known
        raise AmlDaskError(
            f"AZUREML_CURRENT_CLOUD is {name!r}, not one of {', '.join(each.name for each in CLOUDS)}. "
            "Correct it, or set ARM_CLOUD_METADATA_URL for another cloud."
        )
    with explained("read the list of clouds at ARM_CLOUD_METADATA_URL"):
        listed = access.download(url).json()
        for cloud in listed if isinstance(listed, list) else [listed]:
            if cloud["resourceManager"] in url:
                suffixes = cloud["suffixes"]
                return Cloud(
                    cloud["name"],
                    cloud["resourceManager"],
                    cloud["authentication"]["loginEndpoint"],
                    cloud["portal"],
                    suffixes["storage"],
                    suffixes.get("keyVaultDns", Cloud.vault_suffix),
                )
    raise BackendError(f"No cloud listed at {url} has that host. Correct ARM_CLOUD_METADATA_URL.")


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Raises whatever the SDKs raise inside as a BackendError: "Could not ACTION: cause. Fix."."""
    try:
        yield
    except Exception as error:
        if isinstance(error, AmlDaskError) and not isinstance(error, Late):
            raise
        raise _explanation(action, error) from error


def _explanation(action: str, error: Exception) -> BackendError:
    from azure.core import exceptions

    status = getattr(error, "status_code", None)
    detail: Any = getattr(error, "error", None)
    text = f"{detail.code}: {detail.message}" if getattr(detail, "code", None) else str(error)
    text = " ".join(printable(text).split())[:600].rstrip(".") or type(error).__name__
    if isinstance(error, Late):
        return BackendError(f"Could not {action}: {text}. Check the network, then try again.", late=True)
    if cause := storage_refusal(error):
        return BackendError(f"Could not {action}: {cause}", 403)
    if cause := cause_of_refusal(error):
        return BackendError(f"Could not {action}: {cause}", status)
    if isinstance(error, exceptions.ClientAuthenticationError) or status == 401:
        return BackendError(f"Could not {action}: the sign-in to Azure failed ({text}). {SIGN_IN}", 401)
    if status == 403:
        fix = " " + _forbidden(error, text)
    elif status == 404 and re.search(r"(Resource|ResourceGroup|Subscription|ParentResource)NotFound", text):
        fix = " Check the settings subscription, resource_group and workspace."
    elif "No environment exists" in text:
        fix = " Set `environment` to `here`, a conda file, an image or one that the workspace has."
    elif isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
        fix = " Check the network, then try again."
    elif status is not None and (status == 429 or status >= 500):
        fix = " Azure is busy or failing; try again."
    else:
        fix = ""
    if status is None and type(error).__module__.startswith(("azure.ai.ml.exceptions", "marshmallow")):
        status = 400  # The SDK refused before it sent anything.
    return BackendError(f"Could not {action}: {text}.{fix}", status)


def _forbidden(error: Any, text: str) -> str:
    """A 403 comes from a policy or a network rule as well as from a missing role."""
    if "RequestDisallowedByPolicy" in text:
        return "A policy forbids it, and no role will help. Ask whoever assigned the policy."
    if re.search(NETWORK_REFUSAL, f"{text} {error}"):
        return "A network rule turned this machine away. Allow its subnet, or add a private endpoint."
    sent = getattr(getattr(error.response, "request", None), "headers", {})
    who = principal_of(sent.get("Authorization", "")) or "your sign-in"
    return (
        f"Azure refused {who}. Ask for the role that the platform guide names, which `amldask doctor` "
        "checks, or sign in as someone else with the `credential` setting."
    )
