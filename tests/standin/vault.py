"""The workspace's Key Vault: its challenge, access by identity, and soft delete."""

from tests.standin.server import TENANT, Refusal, route, setup
from tests.standin.workspace import VAULT_ID


@setup
def secrets(azure):
    azure.secrets, azure.deleted_secrets = {}, set()
    #: Identities that the vault turns away.
    azure.vault_denies = set()
    azure.vault = {"id": VAULT_ID, "name": "kvscience", "properties": {"vaultUri": azure.url + "/"}}


@route("GET", VAULT_ID)
def vault(azure, request):
    return azure.vault


def check_access(azure, request):
    caller = azure.caller(request)
    if azure.signed_out or not caller:
        # As on Azure, the resource is the vault's host without its first label.
        resource = "https://" + azure.url.partition(".")[2]
        challenge = f'Bearer authorization="{azure.url}/login/{TENANT}", resource="{resource}"'
        raise Refusal(401, "Unauthorized", "No bearer token.", {"WWW-Authenticate": challenge})
    if caller in azure.vault_denies:
        raise Refusal(403, "Forbidden", f"{caller} does not have secrets permission on this key vault.")


def bundle(azure, name):
    if name not in azure.secrets:
        raise Refusal(404, "SecretNotFound", f"A secret with name {name} was not found.")
    return {
        "id": f"{azure.url}/secrets/{name}/1",
        "value": azure.secrets[name],
        "attributes": {"enabled": True},
    }


@route("PUT", "/secrets/([^/]+)", public=True)
def put(azure, request, name):
    check_access(azure, request)
    if name in azure.deleted_secrets:
        raise Refusal(
            409, "Conflict", f"Secret {name} is deleted but recoverable; its name cannot be reused."
        )
    azure.secrets[name] = request.body["value"]
    return bundle(azure, name)


@route("GET", "/secrets/([^/]+)/?", public=True)
def get(azure, request, name):
    check_access(azure, request)
    return bundle(azure, name)


@route("DELETE", "/secrets/([^/]+)", public=True)
def delete(azure, request, name):
    check_access(azure, request)
    deleted = bundle(azure, name) | {"value": None, "recoveryId": f"{azure.url}/deletedsecrets/{name}"}
    del azure.secrets[name]
    azure.deleted_secrets.add(name)
    return deleted
