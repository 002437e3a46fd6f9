"""Signing in, choosing the cloud, and turning the SDKs' exceptions into messages."""

from __future__ import annotations

import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from amldask.errors import AmlDaskError, BackendError
from amldask.settings import Workspace

#: azure-core would wait five minutes for each of ten tries.
PATIENCE = {
    "connection_timeout": 15,
    "read_timeout": 60,
    "retry_total": 5,
    "retry_status": 5,
    "retry_backoff_factor": 0.4,
}
SIGN_IN = "Run `az login`, or choose another way with the `credential` setting."


@dataclass(frozen=True)
class Cloud:
    name: str = "AzureCloud"
    resource_manager: str = "https://management.azure.com/"
    login: str = "https://login.microsoftonline.com/"
    portal: str = "https://portal.azure.com/"
    storage_suffix: str = "core.windows.net"
    vault_suffix: str = "vault.azure.net"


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
    def cloud(self) -> Cloud:
        return self.once("cloud", _find_cloud)

    @property
    def credential(self) -> Any:
        return self.once("credential", lambda: _credential(self._kind, self.cloud))

    @property
    def ml(self) -> Any:
        """The workspace's MLClient."""
        return self.once("ml", self._ml_client)

    def management_options(self) -> dict[str, Any]:
        """Keywords for an azure-mgmt client, which would ignore ARM_CLOUD_METADATA_URL."""
        base = self.cloud.resource_manager.rstrip("/")
        return {"base_url": base, "credential_scopes": [base + "/.default"], **PATIENCE}

    def arm_get(self, resource_id: str, api_version: str) -> dict[str, Any]:
        """Reads a resource that no installed SDK covers. Raises the SDK's errors."""
        from azure.core.rest import HttpRequest

        url = self.cloud.resource_manager.rstrip("/") + resource_id
        request = HttpRequest("GET", url, params={"api-version": api_version})
        response = self.once("arm", self._arm_client).send_request(request)
        response.raise_for_status()
        return dict(response.json())

    def _arm_client(self) -> Any:
        from azure.core.pipeline.policies import RetryPolicy
        from azure.mgmt.core import ARMPipelineClient
        from azure.mgmt.core.policies import ARMChallengeAuthenticationPolicy

        options = self.management_options()
        signing = ARMChallengeAuthenticationPolicy(self.credential, *options["credential_scopes"])
        return ARMPipelineClient(options["base_url"], policies=[RetryPolicy(**PATIENCE), signing], **PATIENCE)

    def _ml_client(self) -> Any:
        from azure.ai.ml import MLClient

        # The SDK sets its own level on import, and warns of experimental classes that we never use.
        logging.getLogger("azure.ai.ml").setLevel(logging.CRITICAL)
        cloud = self.cloud
        suffix = ".".join(cloud.portal.split(".")[2:]).strip("/")
        return MLClient(
            self.credential,
            self.workspace.subscription,
            self.workspace.resource_group,
            self.workspace.name,
            enable_telemetry=False,
            show_progress=False,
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
            **PATIENCE,
        )


def on_compute_instance() -> bool:
    return os.environ.get("APPSETTING_WEBSITE_SITE_NAME") == "AMLComputeInstance" or "CI_NAME" in os.environ


def _credential(kind: str, cloud: Cloud) -> Any:
    from azure import identity

    logging.getLogger("azure.identity").setLevel(logging.CRITICAL)  # It logs what it is about to raise.
    if kind == "managed-identity" or (kind == "auto" and on_compute_instance()):
        return identity.ManagedIdentityCredential(client_id=os.environ.get("DEFAULT_IDENTITY_CLIENT_ID"))
    if kind == "cli":
        return identity.AzureCliCredential()
    if kind == "environment":
        return identity.EnvironmentCredential(authority=cloud.login)
    return identity.DefaultAzureCredential(authority=cloud.login)


def download(url: str) -> bytes:
    """Fetches a URL that needs no sign-in."""
    from azure.core import PipelineClient
    from azure.core.pipeline.policies import RetryPolicy
    from azure.core.rest import HttpRequest

    with PipelineClient(url, policies=[RetryPolicy(**PATIENCE)], **PATIENCE) as client:
        response = client.send_request(HttpRequest("GET", url))
        response.raise_for_status()
        return bytes(response.content)


def _find_cloud() -> Cloud:
    url = os.environ.get("ARM_CLOUD_METADATA_URL")
    if not url:
        return Cloud()
    with explained("read the list of clouds at ARM_CLOUD_METADATA_URL"):
        listed = json.loads(download(url))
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
    except AmlDaskError:
        raise
    except Exception as error:
        raise _explanation(action, error) from error


def _explanation(action: str, error: Exception) -> BackendError:
    from azure.core import exceptions

    status = getattr(error, "status_code", None)
    detail: Any = getattr(error, "error", None)
    text = f"{detail.code}: {detail.message}" if getattr(detail, "code", None) else str(error)
    text = re.sub(r"(?i)\b(sig|secret|token)=[^&\s]+", r"\1=...", re.sub(r"\x1b\[[0-9;]*m", "", text))
    text = " ".join(text.split())[:600].rstrip(".") or type(error).__name__
    if isinstance(error, exceptions.ClientAuthenticationError) or status == 401:
        return BackendError(f"Could not {action}: the sign-in to Azure failed ({text}). {SIGN_IN}", 401)
    if status == 403:
        fix = " Ask for the role that the platform guide names; `amldask doctor` checks it."
    elif status == 404 and re.search(r"(Resource|ResourceGroup|Subscription|ParentResource)NotFound", text):
        fix = " Check the settings subscription, resource_group and workspace."
    elif isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
        fix = " Check the network, then try again."
    elif status is not None and (status == 429 or status >= 500):
        fix = " Azure is busy or failing; try again."
    else:
        fix = ""
    if status is None and type(error).__module__.startswith(("azure.ai.ml.exceptions", "marshmallow")):
        status = 400  # The SDK refused before it sent anything.
    return BackendError(f"Could not {action}: {text}.{fix}", status)
