"""The TLS keys of sessions, as secrets in Key Vault."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.arm import Arm, Json, resource_pattern
from amldask.errors import AmlDaskError, BackendError

#: The workspace tag that holds the resource ID of a vault for session keys.
VAULT_TAG = "amldask-keys-vault"
#: Landing zones deny a secret that is valid for more than 90 days.
VALIDITY = timedelta(days=89)


def names_vault(tags: Mapping[str, str]) -> bool:
    """Whether a workspace with these tags has keys go through a vault, unless told otherwise."""
    return any(key.lower() == VAULT_TAG and value for key, value in tags.items())


def keys_vault_id(workspace: Json) -> str:
    """The vault that the team has named for session keys, or else the workspace's own."""
    tags = {key.lower(): value for key, value in (workspace.get("tags") or {}).items()}
    named = tags.get(VAULT_TAG)
    if named and not re.fullmatch(resource_pattern("Microsoft.KeyVault/vaults"), named):
        raise AmlDaskError(
            f"The tag {VAULT_TAG} of {workspace['name']} is no vault's resource ID. Correct it."
        )
    return str(named or workspace["properties"]["keyVault"])


def put_secret(access: Access, name: str, value: str) -> str:
    with explained("store the session's TLS key in Key Vault"):
        client = _client(access)
        expiry = datetime.now(timezone.utc) + VALIDITY
        client.set_secret(name, value, content_type="application/x-pem-file", expires_on=expiry)
        return f"{client.vault_url}/secrets/{name}"


def delete_secret(access: Access, name: str) -> None:
    try:
        with explained(f"delete the secret {name} from Key Vault"):
            _client(access).begin_delete_secret(name)
    except BackendError as error:
        if error.status != 404:
            raise


def _client(access: Access) -> Any:
    from azure.keyvault.secrets import SecretClient

    return access.once("vault", lambda: SecretClient(_vault_url(access), access.credential, **access.options))


def _vault_url(access: Access) -> str:
    vault_id = keys_vault_id(Arm(access).get(access.workspace.resource_id))
    try:
        return str(Arm(access).get(vault_id)["properties"]["vaultUri"])
    except BackendError as error:
        if error.status != 403:  # A user may hold rights to its secrets and none to the resource.
            raise
        return f"https://{vault_id.rsplit('/', 1)[-1]}.{access.cloud.vault_suffix}"
