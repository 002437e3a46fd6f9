"""The jobs API and run history. Where Azure's behaviour is unknown, this gives the worse answer."""

import os
import re
import time
from datetime import datetime, timezone
from functools import partial
from urllib.parse import urlencode

from tests.standin.pipelines import Pipeline
from tests.standin.runner import BUILD_LOG, FINAL, Job
from tests.standin.server import WORKSPACE_ID, Refusal, route, setup

JOBS = WORKSPACE_ID + "/jobs"
PAGE = 100
UNPARSABLE = {"id": f"{JOBS}/odd", "name": "odd", "properties": {"jobType": "Sweep", "status": "Completed"}}


@setup
def jobs(azure):
    azure.jobs = {}
    #: Seconds that a job queues, a cancel takes, and a new job is missing from listings.
    azure.queue_delay, azure.cancel_delay, azure.list_lag = 0, 0.3, 0
    #: While true, jobs stay Queued.
    azure.hold = False
    #: When false, jobs are Running but start no process.
    azure.run_jobs = True
    #: Bytes of logs that were downloaded.
    azure.log_bytes = 0
    azure.node_variables = {}
    #: Ranks whose nodes never run the command.
    azure.absent_ranks = set()
    #: By rank: a node's own address, and the words that run a command in its network namespace.
    azure.machines = []
    #: Folders that every node sees, at the same path. Azure has none: it is for a test to steer its tasks.
    azure.shared_folders = []
    #: By client id, the display names of people. Any other caller is an application.
    azure.people = {}
    #: Gives `number` of `past_job`s from the place `start` on. Every listing has them, whatever it asks.
    azure.history = lambda start, number: []
    azure.live_jobs = lambda: [job for job in list(azure.jobs.values()) if job.status not in FINAL]
    azure.add_job = partial(add_job, azure)
    return lambda: [job.stop() for job in list(azure.jobs.values())]


def add_job(azure, name, status="Completed", tags=None, properties=None):
    """A job from before the test, which runs no process."""
    definition = {"jobType": "Command", "command": "true", "tags": tags or {}, "properties": properties or {}}
    definition |= {"computeId": f"{WORKSPACE_ID}/computes/cpu", "resources": {"instanceCount": 1}}
    definition["environmentId"] = f"{WORKSPACE_ID}/environments/amlhpc-ubuntu2204/versions/1"
    job = azure.jobs[name] = Job(azure, name, definition)
    job.status, job.created = status, time.time() - 3600
    if status not in FINAL:
        job.start(idle=True)
    return job


def past_job(name, start=None, end=None, nodes=1, compute="cpu", creator="Ada", status="Completed", **tags):
    """For `azure.history`. Times are as Azure writes them."""
    times = {key: text for key, text in (("StartTimeUtc", start), ("EndTimeUtc", end)) if text}
    fields = {
        "jobType": "Command",
        "status": status,
        "tags": {"dask_session": "s"} | tags,
        "properties": times,
    }
    fields |= {"computeId": f"{WORKSPACE_ID}/computes/{compute}", "resources": {"instanceCount": nodes}}
    created = (start or end or "2026-03-01 00:00:00").replace(" ", "T") + ".1234567+00:00"
    system = {"createdAt": created, "createdBy": creator, "createdByType": "User"}
    return {"id": f"{JOBS}/{name}", "name": name, "systemData": system, "properties": fields}


def resource(job):
    # Outside the public cloud, the SDK as amlhpc uses it fetches the list of clouds for each job that has
    # a link. Old jobs have none, so that the benchmark does not charge amlhpc for that.
    submitted = "experimentName" in job.definition
    studio = {"jobServiceType": "Studio", "endpoint": f"https://ml.azure.test/runs/{job.name}?wsid=stand-in"}
    times = {"StartTimeUtc": job.started, "EndTimeUtc": job.ended}
    times = {key: time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at)) for key, at in times.items() if at}
    person = job.azure.people.get(job.creator)
    return {
        "id": f"{JOBS}/{job.name}",
        "name": job.name,
        "systemData": {
            "createdAt": datetime.fromtimestamp(job.created, timezone.utc).isoformat(),
            "createdBy": person or job.creator,
            "createdByType": "User" if person else "Application",
        },
        "properties": job.definition
        | {"properties": job.definition.get("properties", {}) | times}
        | {"status": job.status, "services": {"Studio": studio} if submitted else {}},
    }


def named(azure, name):
    if name not in azure.jobs:
        raise Refusal(404, "UserError", f"Job {name} not found.")
    return azure.jobs[name]


@route("PUT", JOBS + "/([^/]+)")
def put(azure, request, name):
    definition = request.body["properties"]
    if name in azure.jobs:
        azure.jobs[name].definition["tags"] = definition["tags"]
        return resource(azure.jobs[name])
    for text in (name, definition["experimentName"]):
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,254}", text):
            raise Refusal(400, "UserError", f"The name {text} is invalid.")
    for labels in (definition.get("tags", {}), definition.get("properties", {})):
        if len(labels) > 50 or any(len(key) > 100 or len(value) > 1000 for key, value in labels.items()):
            raise Refusal(400, "UserError", "Too many tags or properties, or one is too long.")
    job = (Pipeline if definition["jobType"] == "Pipeline" else Job)(azure, name, definition)
    job.creator = azure.caller(request)
    try:
        _ = job.environment
    except KeyError as error:
        raise Refusal(400, "UserError", f"No environment exists for name: {error.args[0][0]}") from None
    azure.jobs[name] = job
    job.start(idle=not azure.run_jobs)
    return 201, resource(job)


@route("GET", JOBS + "/([^/]+)")
def get(azure, request, name):
    return resource(named(azure, name))


@route("GET", JOBS)
def listing(azure, request):
    query = request.query
    wanted = [item.partition("=") for item in query.get("properties", "").split(",") if item]

    def matches(job):
        properties = job.definition.get("properties", {})
        return (
            job.created <= time.time() - azure.list_lag
            and (query.get("listViewType") == "All" or not job.archived)
            and ("tag" not in query or query["tag"] in job.definition.get("tags", {}))
            and all(
                key in properties and (not equals or properties[key] == value)
                for key, equals, value in wanted
            )
        )

    found, start = list(filter(matches, azure.jobs.values())), int(query.get("$skip", 0))
    listed = [resource(job) for job in found[start : start + PAGE]]
    listed += azure.history(max(start - len(found), 0), PAGE - len(listed))
    page = {"value": listed + [UNPARSABLE] * (start == 0)}
    if start + PAGE < len(found) or azure.history(max(start + PAGE - len(found), 0), 1):
        page["nextLink"] = f"{azure.url}{JOBS}?{urlencode(query | {'$skip': start + PAGE})}"
    return page


@route("POST", JOBS + "/([^/]+)/cancel")
def cancel(azure, request, name):
    job = named(azure, name)
    if job.status == "Completed":
        return 200, None
    if job.status in FINAL or job.status == "Finalizing":
        raise Refusal(400, "UserError", f"The run {name} is in state {job.status} and cannot be cancelled.")
    job.cancel()
    return 202, None, {"Location": f"{azure.url}{JOBS}/{name}"}


@route("GET", f"/history/v1.0{WORKSPACE_ID}/runs/([^/]+)/details")
def details(azure, request, name):
    job = named(azure, name)
    files = {path.relative_to(job.folder).as_posix(): "user_logs" for path in job.logs()}
    files |= {log.name: "azureml-logs" for log in job.folder.glob(BUILD_LOG)}
    logs = {f"{kind}/{file}": f"{azure.url}/blob/{name}/{file}?sig=signed" for file, kind in files.items()}
    return {
        "runId": name,
        "status": job.status,
        "error": job.error and {"error": {"code": "UserError", "message": job.error}},
        "logFiles": logs,
    }


@route("HEAD", r"/blob/([^/]+)/((?:retry_\d+/)?\w+\.txt)", public=True)
@route("GET", r"/blob/([^/]+)/((?:retry_\d+/)?\w+\.txt)", public=True)
def log_file(azure, request, name, file):
    """As Azure Blob: a range needs its first byte, and one that is malformed is ignored."""
    wanted = re.fullmatch(
        r"bytes=(\d+)-(\d*)", request.headers.get("x-ms-range") or request.headers["Range"] or ""
    )
    with open(named(azure, name).folder / file, "rb") as log:
        size = log.seek(0, os.SEEK_END)
        first, last = (int(wanted[1]), min(int(wanted[2] or size), size - 1)) if wanted else (0, size - 1)
        if wanted and first > last:
            message = "The range specified is invalid for the current size of the resource."
            raise Refusal(416, "InvalidRange", message, {"Content-Range": f"bytes */{size}"})
        log.seek(first)
        data = b"" if request.method == "HEAD" else log.read(last + 1 - first)
    azure.log_bytes += len(data)
    headers = {"Content-Type": "text/plain", "Content-Length": last + 1 - first}
    if not wanted:
        return 200, data, headers
    return 206, data, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}
