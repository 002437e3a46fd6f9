"""The datastore in which Azure ML keeps a job's `outputs` folder, and listings that come in pages."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tests.standin import storage
from tests.standin.server import ROUTES, WORKSPACE_ID, route, setup

DATASTORE = "workspaceartifactstore"
CONTAINER = "azureml"
#: The most entries that Azure Blob lists at once.
PAGE = 5000
#: What the name of a blob cannot have.
UNFIT = re.compile(r"[\\\x00-\x1f\ud800-\udfff]|\.(/|$)|^.{1025}")


@setup
def artifacts(azure):
    (azure.storage / CONTAINER).mkdir(parents=True, exist_ok=True)
    #: Further names that listings of the artifacts have. No folder could hold them, as with `a/../b`.
    azure.odd_artifacts = []


def folder_of(job):
    return job.azure.storage / CONTAINER / f"ExperimentRun/dcid.{job.name}/outputs"


def upload(job):
    """For a job that ended by itself. Later nodes overwrite the first, and links and unfit names are lost."""
    for outputs in sorted(job.folder.glob("node-*/mnt/azureml/cr/j/*/exe/wd/outputs")):
        if outputs.is_symlink():
            continue
        disk = job.folder / outputs.relative_to(job.folder).parts[0]
        for folder, _, names in os.walk(outputs):
            for path in (Path(folder, name) for name in names):
                target = folder_of(job) / job.retry_of.get(disk, "") / path.relative_to(outputs)
                if path.is_symlink() or UNFIT.search(str(target.relative_to(job.azure.storage / CONTAINER))):
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    target.unlink()
                os.link(path, target)


@route("GET", f"{WORKSPACE_ID}/datastores/({DATASTORE})")
def datastore(azure, request, name):
    found = storage.datastore(azure, request, storage.DATASTORE)
    found |= {"id": f"{WORKSPACE_ID}/datastores/{name}", "name": name}
    found["properties"] |= {"containerName": CONTAINER, "isDefault": False}
    return found


route("POST", f"{WORKSPACE_ID}/datastores/{DATASTORE}/listSecrets")(storage.secrets)


@route("GET", storage.CONTAINER.replace(r"[\w-]+", CONTAINER), public=True)
def listing(azure, request, name):
    status, body, headers = storage.container(azure, request, name)
    if body is None:
        return status, body, headers
    head, _, rest = body.decode().partition("<Blobs>")
    entries = re.findall("<Blob>.*?</Blob>|<BlobPrefix>.*?</BlobPrefix>", rest, re.DOTALL)
    for odd in azure.odd_artifacts:
        if odd.startswith(request.query.get("prefix", "")):
            entries.append(re.sub("<Name>.*?</Name>", lambda _, odd=odd: f"<Name>{odd}</Name>", entries[0]))
    start = int(request.query.get("marker") or 0)
    end = start + min(int(request.query.get("maxresults") or PAGE), PAGE)
    marker = end if end < len(entries) else ""
    page = f"<Blobs>{''.join(entries[start:end])}</Blobs><NextMarker>{marker}</NextMarker>"
    return status, f"{head}{page}</EnumerationResults>".encode(), headers


ROUTES.insert(0, ROUTES.pop())  # Ahead of the route for every container.
