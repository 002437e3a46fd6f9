"""Schedules. They are stored, and never fire."""

from tests.standin.server import WORKSPACE_ID, Refusal, route, setup

SCHEDULE = WORKSPACE_ID + "/schedules/([^/]+)"


@setup
def schedules(azure):
    azure.schedules = {}


@route("PUT", SCHEDULE)
def put(azure, request, name):
    fields = request.body["properties"]
    if fields["action"]["jobDefinition"]["jobType"] != "Pipeline":
        raise Refusal(400, "UserError", "Only a pipeline job can be scheduled.")
    identity = {"id": f"{WORKSPACE_ID}/schedules/{name}", "name": name, "systemData": {}}
    azure.schedules[name] = identity | {"properties": fields | {"provisioningState": "Succeeded"}}
    return azure.schedules[name]


@route("GET", SCHEDULE)
def get(azure, request, name):
    if name not in azure.schedules:
        raise Refusal(404, "UserError", f"Schedule {name} not found.")
    return azure.schedules[name]
