"""Finds the cause in one of Azure's errors, and the fix for a policy, a held name or storage's refusal."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from amldask.backends.azure.signin import principal_of
from amldask.errors import printable

#: The message of a denial names its policy assignments, by display name or by ID.
ASSIGNMENT = re.compile(r'"policyAssignment":\s*\{\s*"name":\s*"([^"]+)"|/policyAssignments/([^"\\\s\']+)')
#: What Azure says of a name that a deleted resource holds, and how to free it.
HELD_NAMES = {
    "soft-deleted workspace": (
        "A deleted workspace holds the name for 14 days. Recover or purge it in the portal, under Azure "
        "Machine Learning, Recently deleted; or try `az ml workspace delete --name NAME --resource-group "
        "GROUP --permanently-delete`; or choose another --name."
    ),
    "in deleted state": (
        "A deleted vault holds the name. Run `az keyvault recover --name NAME` or `az keyvault purge --name "
        "NAME`, or choose another --name."
    ),
}

BLOB_ROLE = "Storage Blob Data Contributor"
#: By its code, why Blob storage refused a request and what to do.
STORAGE_REFUSALS = {
    "AuthorizationFailure": (
        "the firewall of {account} turned this machine away, so work from a network that it admits, or "
        "have this one added to its rules or given a private endpoint."
    ),
    "KeyBasedAuthenticationNotPermitted": (
        "{account} takes no shared keys, yet the datastore signs with one, so have the workspace's owner "
        "run `az ml workspace update --system-datastores-auth-mode identity` and give you and the clusters "
        f"{BLOB_ROLE}."
    ),
    "AuthorizationPermissionMismatch": (
        "the datastore's credential does not allow this in {account}, so give the datastore one that may "
        "read, list, write and delete, on its page in the studio."
    ),
    "AuthenticationFailed": (
        "the signature for {account} has expired or its key has changed, so try again for a new one, and "
        "if that fails too, run `az ml workspace sync-keys`."
    ),
}
#: The codes that mean something else for a request that carried the caller's token.
TOKEN_REFUSALS = {
    "AuthorizationPermissionMismatch": (
        f"{{who}} has no role that allows this in {{account}}, so ask for {BLOB_ROLE} on it, which can take "
        "ten minutes to work."
    ),
    "AuthenticationFailed": (
        "{account} does not accept the sign-in of {who}, so sign in to the account's own tenant, with "
        "`az login --tenant ID` or the `credential` setting."
    ),
}


def storage_refusal(exception: BaseException) -> str | None:
    """The cause and the fix if Blob storage refused, or None.

    The code is read from the header, since the answer to a HEAD has no body. Nothing of the body is shown,
    since it can quote the signature.
    """
    response = _response_behind(exception)
    if response is None or response.status_code != 403:
        return None
    token = response.request.headers.get("Authorization", "")
    texts = STORAGE_REFUSALS | TOKEN_REFUSALS if token.startswith("Bearer ") else STORAGE_REFUSALS
    text = texts.get(response.headers.get("x-ms-error-code"))
    if text is None:
        return None
    url = urlsplit(response.request.url)
    named = re.search(r"([a-z0-9]+)\.blob\.", url.netloc + url.path)
    account = f"the storage account {named[1]}" if named else "the storage account"
    return text.format(account=account, who=printable(principal_of(token)) or "your identity")


def _response_behind(exception: BaseException | None) -> Any:
    """The answer that led to this error. The ML SDK wraps storage's errors, some without naming the cause."""
    if exception is None:
        return None
    if (response := getattr(exception, "response", None)) is not None:
        return response
    wraps = type(exception).__module__ == "azure.ai.ml.exceptions"
    return _response_behind(exception.__context__ if wraps else exception.__cause__)


def cause_of_refusal(exception: Exception) -> str | None:
    """The cause and the fix, or None if the SDK's own text says all there is."""
    try:
        error = json.loads(exception.response.text())["error"]  # type: ignore[attr-defined]
        deployment = error.get("details") and "Deployment" in error["code"]
        return causes(error) if deployment or any(map(_known, _innermost(error))) else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def causes(error: dict[str, Any]) -> str:
    """The innermost errors, each with its fix if one is known. A command in it names NAME and GROUP."""
    texts = (_known(each) or _plain(each) for each in _innermost(error))
    return "; ".join(dict.fromkeys(texts))


def _innermost(error: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """ARM wraps the cause in errors that only say to look further in."""
    if error.get("details") and not _known(error):
        for each in error["details"]:
            yield from _innermost(each)
    else:
        yield error


def _plain(error: dict[str, Any]) -> str:
    return " ".join(f"{error.get('code') or 'Error'}: {error.get('message')}".split())


def _known(error: dict[str, Any]) -> str | None:
    codes = {error.get("code"), (error.get("innererror") or {}).get("code")}
    message = " ".join(str(error.get("message")).split())
    if codes & {"RequestDisallowedByPolicy", "ForbiddenByGovernancePolicy"} and (
        names := _policies(error, message)
    ):
        who = f"policies {', '.join(map(repr, names))} deny" if names[1:] else f"policy {names[0]!r} denies"
        said = message.partition(" Policy identifiers")[0][:400].rstrip(".")
        return f"The {who} it ({said}). No role helps: meet the policy, or ask its owners for an exemption."
    return next(
        (f"{_plain(error)} {fix}" for words, fix in HELD_NAMES.items() if words in message.lower()), None
    )


def _policies(error: dict[str, Any], message: str) -> list[str]:
    described = [each.get("info") or {} for each in error.get("additionalInfo") or []]
    names = [
        each.get("policyAssignmentDisplayName") or each.get("policyAssignmentName") for each in described
    ]
    found = ASSIGNMENT.findall(message)
    for listed in (names, [name for name, _ in found], [name for _, name in found]):
        if any(listed):
            return list(dict.fromkeys(filter(None, listed)))
    return []
