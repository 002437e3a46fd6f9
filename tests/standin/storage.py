"""The workspace's storage account, its datastores and code versions: what the SDK uploads to at submit."""

import fnmatch
import re
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote
from xml.sax.saxutils import escape

from tests.standin import resources
from tests.standin.server import GROUP, GROUP_ID, SUBSCRIPTION, WORKSPACE, WORKSPACE_ID, Refusal, route, setup

DATASTORE, SIGNATURE = "workspaceblobstore", "stand-in-signature"
SHARE = "workspaceworkingdirectory"
SAS = f"sv=2024-05-04&sig={SIGNATURE}"
CODES = WORKSPACE_ID + "/codes/([^/]+)/versions"
BLOB = r"/account(?:\.blob\.storage\.test)?/([\w-]+/.+)"
CONTAINER = r"/account(?:\.blob\.storage\.test)?/([\w-]+)/?"
WRITTEN = {"ETag": '"0x1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
ACCOUNT_ID = f"{GROUP_ID}/providers/Microsoft.Storage/storageAccounts/stscience"
BLOB_ACTIONS = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"
FILE_READ = "Microsoft.Storage/storageAccounts/fileServices/fileshares/files/read"
#: By method, the data action that a role must have, and the letter that a signature must.
NEEDS = {"HEAD": ("read", "r"), "GET": ("read", "r"), "PUT": ("write", "w"), "DELETE": ("delete", "d")}
#: What Azure says with each 403.
REFUSALS = {
    "AuthorizationFailure": "This request is not authorized to perform this operation.",
    "KeyBasedAuthenticationNotPermitted": (
        "Key based authentication is not permitted on this storage account."
    ),
    "AuthorizationPermissionMismatch": (
        "This request is not authorized to perform this operation using this permission."
    ),
    "AuthenticationFailed": (
        "Server failed to authenticate the request. Make sure the value of Authorization header is formed "
        "correctly including the signature."
    ),
}


@setup
def storage(azure):
    #: Holds a folder for each container. A datastore's container has the datastore's name.
    azure.storage = azure.folder / "storage"
    #: By URI, folders that stand for other data; and a folder that holds one for each further datastore.
    azure.datastores, azure.datastore_folders = {}, None
    #: By name, the properties in which further datastores differ from the workspace's own.
    azure.other_datastores = {}
    #: By name and version, the URIs of data assets, oldest first.
    azure.data_assets = {}
    #: When true the datastore hands out no signature, and takes the caller's token.
    azure.identity_datastore = False
    #: A key of REFUSALS, with which storage answers every request that Azure could refuse so.
    azure.storage_refuses = None
    #: The permissions of the signatures that datastores hand out.
    azure.signature_permissions = "racwdl"
    azure.codes, azure.blob_metadata, azure.blocks = {}, {}, {}


def add_account(azure, **properties):
    """Gives the workspace a storage account. From then on, a token needs a role on it, as a node does."""
    azure.workspace["properties"]["storageAccount"] = ACCOUNT_ID
    return resources.put(azure, ACCOUNT_ID, {"properties": properties})


def principal_of(azure, client):
    """The object ID behind a client id. `NAME-identity` is a compute's own."""
    compute = azure.computes.get(client.removesuffix("-identity")) or {}
    own = resources.default_principal(compute)
    for holder in (azure.workspace, *azure.computes.values()):
        for identity in ((holder.get("identity") or {}).get("userAssignedIdentities") or {}).values():
            if identity.get("clientId") == client:
                return identity.get("principalId", client)
    return own or client


def has_role(azure, principal, container, action):
    """True too where the workspace has no storage account, since the stand-in then knows no roles."""
    account_id = azure.workspace["properties"].get("storageAccount")
    if not account_id:
        return True
    place = f"{account_id}/blobServices/default/containers/{container}/".lower()
    return any(
        who == principal
        and place.startswith(f"{scope}/".lower())
        and any(fnmatch.fnmatch(action, pattern) for pattern in resources.ROLES[role].get("dataActions", []))
        for scope, who, role, _ in resources.assignments(azure)
    )


def goes_by_identity(azure, name):
    credentials = azure.other_datastores.get(name, {}).get("credentials")
    if credentials:
        return credentials["credentialsType"] == "None"
    return azure.identity_datastore


def nodes_refusal(job):
    """The error of a job whose nodes cannot use an identity-based input or output, or None."""
    azure = job.azure
    uris = [given["uri"] for given in (job.definition.get("inputs") or {}).values() if "uri" in given]
    for given in (job.definition.get("outputs") or {}).values():
        uris.append(given.get("uri") or f"azureml://datastores/{DATASTORE}/paths/{job.name}")
    for uri in uris:
        name = datastore_of(azure, uri)
        if not name or not goes_by_identity(azure, name):
            continue
        if job.data_principal is None:
            return (
                f"NoIdentityOnCompute: Identity of the specified managed compute "
                f"{job.cluster or 'serverless'} is not found. Please assign an identity to the compute."
            )
        action = FILE_READ if name == SHARE else f"{BLOB_ACTIONS}/read"
        if not has_role(azure, job.data_principal, name, action):
            return (
                "Error Code: ScriptExecution.StreamAccess.PermissionDenied. Permission denied when trying "
                f"to access the stream {uri}. {REFUSALS['AuthorizationPermissionMismatch']}"
            )
    return None


def share_folder():
    """The workspace's file share. It is the user's own folder, so nothing here may ever clean it up."""
    return (Path.home() / "cloudfiles" / "code").resolve()


def behind(azure, uri):
    """The URI that a data asset's id stands for. Any other stands for itself."""
    asset = re.search(r"/data/([^/]+)/versions/([^/]+)$", uri)
    return azure.data_assets.get(asset.groups(), uri) if asset else uri


def datastore_of(azure, uri):
    found = re.search(r"/datastores/([^/]+)/paths/", behind(azure, uri))
    return found and found[1]


def not_found(uri):
    return f"ScriptExecution.StreamAccess.NotFound: The stream {uri} was not found."


def locate(azure, uri):
    """The file or folder behind a job's input."""
    stored = re.search(r"/datastores/([^/]+)/paths/(.*)", behind(azure, uri))
    roots = [azure.storage, azure.datastore_folders] if stored else []
    places = [root / stored[1] / unquote(stored[2]).lstrip("/") for root in roots if root]
    if stored and stored[1] == SHARE:
        places = [share_folder() / unquote(stored[2]).lstrip("/")]
    for path in filter(None, [azure.datastores.get(uri), *places]):
        if Path(path).exists():
            return Path(path).absolute()
    raise FileNotFoundError(not_found(uri))


def output_folder(azure, uri):
    datastore, path = re.search(r"/datastores/([^/]+)/paths/(.*)", uri).groups()
    root = (
        azure.storage / datastore
        if datastore == DATASTORE or datastore in azure.other_datastores
        else locate(azure, f"/datastores/{datastore}/paths/")
    )
    (folder := root / unquote(path).strip("/")).mkdir(parents=True, exist_ok=True)
    return folder


def code_folder(azure, code_id):
    uri = azure.codes[re.search(CODES + "/(.+)", code_id, re.I).groups()]["properties"]["codeUri"]
    return azure.storage / uri.partition("/account/")[2]


@route("GET", "(.+/providers/Microsoft.Storage/storageAccounts/[^/]+)")
def account(azure, request, resource_id):
    return resources.get(azure, resource_id)


@route("GET", f"{WORKSPACE_ID}/datastores/(?!{SHARE}$|workspaceartifactstore$)([^/]+)")
def datastore(azure, request, name):
    rehearsed = azure.datastore_folders and (azure.datastore_folders / name).is_dir()
    if name != DATASTORE and name not in azure.other_datastores and not rehearsed:
        raise Refusal(404, "UserError", f"Could not find datastore: {name}.")
    # The SDK makes https://ACCOUNT.blob.SUFFIX of this, and the slash turns all that into a path here.
    fields = {"datastoreType": "AzureBlob", "accountName": azure.url.removeprefix("https://") + "/account"}
    fields |= {
        "containerName": name,
        "isDefault": name == DATASTORE,
        "protocol": "https",
        "endpoint": "storage.test",
    }
    fields["credentials"] = {"credentialsType": "None" if azure.identity_datastore else "AccountKey"}
    fields |= azure.other_datastores.get(name, {})
    if fields["datastoreType"] == "AzureDataLakeGen2":
        fields["filesystem"] = fields.pop("containerName")
    return {"id": f"{WORKSPACE_ID}/datastores/{name}", "name": name, "properties": fields}


@route("GET", f"{WORKSPACE_ID}/datastores/({SHARE})")
def file_datastore(azure, request, name):
    fields = {"datastoreType": "AzureFile", "accountName": "account", "isDefault": False}
    fields |= {"fileShareName": "code-391ff5ac-6576-460f-ba4d-7e03433c68b6", "protocol": "https"}
    fields["endpoint"] = "storage.test"
    fields["credentials"] = {"credentialsType": "None" if azure.identity_datastore else "AccountKey"}
    fields |= azure.other_datastores.get(name, {})
    return {"id": f"{WORKSPACE_ID}/datastores/{name}", "name": name, "properties": fields}


@route("POST", f"{WORKSPACE_ID}/datastores/{DATASTORE}/listSecrets")
def secrets(azure, request):
    return {"secretsType": "Sas", "sasToken": f"sp={azure.signature_permissions}&{SAS}"}


@route("GET", WORKSPACE_ID + "/data/([^/]+)")
def data_container(azure, request, name):
    versions = [version for asset, version in azure.data_assets if asset == name]
    if not versions:
        raise Refusal(404, "UserError", f"{name} container was not found.")
    fields = {"dataType": "uri_folder", "latestVersion": versions[-1], "isArchived": False}
    return {"id": f"{WORKSPACE_ID}/data/{name}", "name": name, "properties": fields, "systemData": {}}


@route("GET", WORKSPACE_ID + "/data/([^/]+)/versions/([^/]+)")
def data_version(azure, request, name, version):
    if (name, version) not in azure.data_assets:
        raise Refusal(404, "UserError", f"Data version {name}:{version} was not found.")
    # Azure answers with the long form, whichever was registered.
    workspace = f"subscriptions/{SUBSCRIPTION}/resourcegroups/{GROUP}/workspaces/{WORKSPACE}"
    uri = azure.data_assets[name, version].replace(
        "azureml://datastores", f"azureml://{workspace}/datastores"
    )
    fields = {"dataType": "uri_folder", "dataUri": uri, "isAnonymous": False, "isArchived": False}
    identity = {"id": f"{WORKSPACE_ID}/data/{name}/versions/{version}", "name": version}
    return identity | {"properties": fields, "systemData": {}}


@route("GET", CODES)
def codes_by_hash(azure, request, name):
    wanted = request.query.get("hash")
    return {
        "value": [c for c in azure.codes.values() if c["properties"]["properties"]["hash_sha256"] == wanted]
    }


@route("POST", CODES + "/([^/]+)/startPendingUpload")
def start_upload(azure, request, name, version):
    uri = f"{azure.url}/account/code-{name}"
    credential = {"credentialType": "SAS", "sasUri": f"{uri}?{SAS}"}
    return {"blobReferenceForConsumption": {"blobUri": uri, "credential": credential}}


@route("PUT", CODES + "/([^/]+)")
def put_code(azure, request, name, version):
    identity = {"id": f"{WORKSPACE_ID}/codes/{name}/versions/{version}", "name": version}
    azure.codes[name, version] = identity | {"properties": request.body["properties"], "systemData": {}}
    return 201, azure.codes[name, version]


@route("GET", CODES + "/([^/]+)")
def get_code(azure, request, name, version):
    return azure.codes[name, version]


def refusal(status, code):
    return Refusal(status, code, code, {"x-ms-error-code": code})


def forbidden(request, code):
    """As Blob storage words it. The answer to a HEAD loses the body, so only the header has the code."""
    detail = ""
    if code == "AuthenticationFailed":
        said = f"Signature {request.query.get('sig')} not valid in the specified time frame"
        detail = f"<AuthenticationErrorDetail>{said}</AuthenticationErrorDetail>"
    message = f"{REFUSALS[code]}\nRequestId:1f0e5b3c-701e-0023-1c4a-000000000000\nTime:2026-01-01T00:00:00Z"
    fields = f"<Code>{code}</Code><Message>{message}</Message>{detail}"
    body = f'<?xml version="1.0" encoding="utf-8"?><Error>{fields}</Error>'.encode()
    refused = refusal(403, code)
    refused.reply = 403, body, {"x-ms-error-code": code, "Content-Type": "application/xml"}
    return refused


def check_access(azure, request, container):
    signed = request.query.get("sig") == SIGNATURE
    caller = azure.caller(request)
    if azure.storage_refuses and (signed or azure.storage_refuses != "KeyBasedAuthenticationNotPermitted"):
        raise forbidden(request, azure.storage_refuses)
    if not signed and not caller:
        raise forbidden(request, "AuthenticationFailed")
    verb, letter = NEEDS[request.method]
    if request.query.get("comp") == "list":
        letter = "l"
    if signed:
        allowed = letter in request.query.get("sp", letter)
    else:
        allowed = has_role(azure, principal_of(azure, caller), container, f"{BLOB_ACTIONS}/{verb}")
    if not allowed:
        raise forbidden(request, "AuthorizationPermissionMismatch")


def blob(azure, request, name):
    check_access(azure, request, name.partition("/")[0])
    if ".." in name.split("/"):
        raise refusal(400, "InvalidUri")
    container = name.partition("/")[0]
    if azure.datastore_folders and container != DATASTORE and (azure.datastore_folders / container).is_dir():
        return azure.datastore_folders / name
    return azure.storage / name


@route("HEAD", BLOB, public=True)
def properties(azure, request, name):
    if not (path := blob(azure, request, name)).is_file():
        raise refusal(404, "BlobNotFound")
    headers = {"Content-Length": path.stat().st_size, "x-ms-blob-type": "BlockBlob"}
    return 200, None, headers | WRITTEN | azure.blob_metadata.get(name, {})


@route("PUT", BLOB, public=True)
def put_blob(azure, request, name):
    path, operation, data = blob(azure, request, name), request.query.get("comp"), request.body
    if operation == "metadata":
        azure.blob_metadata[name] = {k: v for k, v in request.headers.items() if k.startswith("x-ms-meta-")}
        return 200, None, WRITTEN
    if operation == "block":
        azure.blocks[name, request.query["blockid"]] = data
        return 201, None, WRITTEN
    if request.headers["If-None-Match"] == "*" and path.exists():
        raise refusal(409, "BlobAlreadyExists")
    if operation == "blocklist":
        data = b"".join(azure.blocks[name, each] for each in re.findall("<Latest>(.*?)<", data.decode()))
        azure.blocks = {key: block for key, block in azure.blocks.items() if key[0] != name}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    azure.blob_metadata.pop(name, None)
    return 201, None, WRITTEN


@route("GET", BLOB, public=True)
def get_blob(azure, request, name):
    _, _, headers = properties(azure, request, name)
    size, wanted = headers.pop("Content-Length"), request.headers["x-ms-range"] or request.headers["Range"]
    first, _, last = (wanted or "bytes=0-").removeprefix("bytes=").partition("-")
    first, last = int(first), min(int(last or size), size - 1)
    if wanted and first >= size:
        raise refusal(416, "InvalidRange")
    with open(blob(azure, request, name), "rb") as file:
        file.seek(first)
        data = file.read(last - first + 1)
    headers |= {"Content-Range": f"bytes {first}-{last}/{size}"} if wanted else {}
    return 206 if wanted else 200, data, headers | {"Content-Type": "application/octet-stream"}


@route("DELETE", BLOB, public=True)
def delete_blob(azure, request, name):
    properties(azure, request, name)
    path = blob(azure, request, name)
    path.unlink()
    for folder in path.parents:  # Storage has no folders, so none may outlast its files.
        if folder.parent in (azure.storage, azure.datastore_folders) or any(folder.iterdir()):
            break
        folder.rmdir()
    return 202, None


@route("GET", CONTAINER, public=True)
def container(azure, request, name):
    """Its properties, or one page that lists it."""
    root = blob(azure, request, name)
    if name != DATASTORE and name not in azure.other_datastores and not root.is_dir():
        raise refusal(404, "ContainerNotFound")
    if request.query.get("comp") != "list":
        return 200, None, WRITTEN
    prefix, delimiter, entries = request.query.get("prefix", ""), request.query.get("delimiter"), {}
    for path in sorted((root / prefix.rpartition("/")[0]).rglob("*")):
        if path.is_file() and (key := path.relative_to(root).as_posix()).startswith(prefix):
            if delimiter and delimiter in key[len(prefix) :]:
                key = key[: key.index(delimiter, len(prefix)) + 1]
                entries[key] = f"<BlobPrefix><Name>{escape(key)}</Name></BlobPrefix>"
            else:
                written = formatdate(path.stat().st_mtime, usegmt=True)
                entries[key] = (
                    f"<Blob><Name>{escape(key)}</Name><Properties><Creation-Time>{written}</Creation-Time>"
                    f"<Last-Modified>{written}</Last-Modified><Etag>0x1</Etag><BlobType>BlockBlob</BlobType>"
                    f"<Content-Length>{path.stat().st_size}</Content-Length></Properties><Metadata/></Blob>"
                )
    listing = f"<Blobs>{''.join(entries.values())}</Blobs><NextMarker/>"
    text = f'<?xml version="1.0"?><EnumerationResults ContainerName="{name}">{listing}</EnumerationResults>'
    return 200, text.encode(), {"Content-Type": "application/xml"}
