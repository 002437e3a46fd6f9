"""The session's TLS key on a node: from the job's private file, or from the vault."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
import zipfile
from typing import Any

from . import openssl
from .messages import KEY_FILE, NETWORK_REFUSAL, PRIVATE_VARIABLE, Spec
from .prepare import Stop

ROLES = ("client", "scheduler", "worker")


def obtain(spec: Spec, folder: str) -> str | None:
    """Saves the key in this folder, and returns its path. None if the job has no key."""
    if spec["key_url"]:
        return fetch_key(spec["key_url"], spec["identities"], folder)
    with zipfile.ZipFile(os.environ[PRIVATE_VARIABLE]) as private:
        return save_key(private.read(KEY_FILE).decode(), folder) if KEY_FILE in private.namelist() else None


def security(key: str | None) -> Any:
    """Dask's Security for any role: mutual TLS with the key in this file, or plain TCP."""
    from distributed.security import Security

    if key:
        openssl.isolate_errors()
    # Every field is given, or Dask would take the user's own TLS settings, which only this machine has.
    paths = {f"tls_{role}_{part}": key for role in ROLES for part in ("cert", "key")}
    choices = dict.fromkeys(("tls_ciphers", "tls_min_version", "tls_max_version"))
    return Security(require_encryption=bool(key), tls_ca_file=key, **paths, **choices)


def client_settings(key: str | None) -> dict[str, str]:
    """The variables with which any `Client` has the key."""
    parts = ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY")
    return {f"DASK_DISTRIBUTED__COMM__TLS__{part}": key for part in parts} if key else {}


def read_secret(url: str, client: str | None) -> str:
    """With the managed identity that has this client id, or with the system-assigned one."""
    from urllib.parse import urlencode, urlsplit
    from urllib.request import Request, urlopen

    def get(address: str, **headers: str) -> Any:
        for pause in (1, 2, 4, 8, 0):
            try:
                with urlopen(Request(address, headers=headers), timeout=30) as response:
                    return json.load(response)
            except OSError as error:
                if not pause or getattr(error, "code", None) in (400, 403, 404):
                    raise
                time.sleep(pause)

    if not url.startswith("https:"):
        return str(get(url)["value"])
    query = {"api-version": "2017-09-01", "resource": "https://" + urlsplit(url).netloc.partition(".")[2]}
    query.update({"clientid": client} if client else {})
    token = get(f"{os.environ['MSI_ENDPOINT']}?{urlencode(query)}", secret=os.environ["MSI_SECRET"])
    return str(get(url + "?api-version=7.4", Authorization="Bearer " + token["access_token"])["value"])


def fetch_key(url: str, identities: list[str], folder: str) -> str:
    """Saves the session's TLS key, read with any of the cluster's identities, and returns its path."""
    from urllib.error import HTTPError

    problems = []
    remedy = (
        "Either the session has ended, or the cluster's identity may not get secrets from the workspace's "
        "Key Vault; `amldask doctor` checks that."
    )
    for client in dict.fromkeys([os.environ.get("DEFAULT_IDENTITY_CLIENT_ID"), *identities, None]):
        try:
            return save_key(read_secret(url, client), folder)
        except HTTPError as error:
            said = " ".join(error.read().decode(errors="replace").split())
            problems.append(f"As {client or 'the system-assigned identity'}, {error.code}: {said[:400]}")
            if re.search(NETWORK_REFUSAL, said):
                remedy = (
                    "Key Vault's firewall refused. Allow the cluster's subnet, or add a private endpoint."
                )
                break
        except (OSError, KeyError, ValueError) as error:  # Another identity would fare no better.
            problems.append(repr(error))
            break
    raise Stop(f"Cannot read the session's TLS key. {remedy} {' '.join(problems)}", 1)


def save_key(key: str, folder: str) -> str:
    """Dask takes a path with a line break for the key itself."""
    handle, path = tempfile.mkstemp(suffix=".pem", dir=None if "\n" in folder else folder)
    with os.fdopen(handle, "w") as file:
        file.write(key)
    return path
