"""A session that the release started is watched, used, grown and ended, and its names all stay."""

import json
import os
import subprocess
import sys

import pytest

from amldask import AMLCluster, connect
from tests.needs import need
from tests.support import (
    ROOT,
    kill,
    own_processes,
    scheduler_process,
    session_status,
    submit_file,
    until,
    write,
)

RELEASE = "cd06094"
SURFACE = """
    import inspect, json, amldask
    from amldask.cli.tasks import namespace
    from amldask.settings import Settings
    names = {f"setting {key}" for key in Settings.model_fields}
    for task, each in namespace.tasks.items():
        names |= {f"{task} --{flag.names[0]}" for flag in each.get_arguments()}
    for name in dir(amldask):
        found = getattr(amldask, name)
        members = {f"{name}.{k}": v for k, v in vars(found).items() if k == "__init__" or k[0] != "_"}
        for title, member in {name: found, **members}.items():
            names.add(title)
            parameters = inspect.signature(member).parameters if inspect.isfunction(member) else {}
            for place, each in enumerate(parameters.values()):
                names.add(f"{title}({each.name}={each.default}) {each.kind is each.KEYWORD_ONLY or place}")
    print(json.dumps(sorted(names)))
"""


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "amldask", "templates"], capture_output=True
    )
    need(archive.returncode == 0, f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def release(checkout):
    def python(*words):
        paths = os.pathsep.join([str(checkout), os.environ["PYTHONPATH"]])
        command = [sys.executable, *map(str, words)]
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)

    return python


def keys(value, path=""):
    if isinstance(value, dict):
        return {
            found for key, item in value.items() for found in {f"{path}.{key}", *keys(item, f"{path}.{key}")}
        }
    return {found for item in value for found in keys(item, path)} if isinstance(value, list) else set()


def test_every_released_task_flag_setting_and_argument_stays(release):
    script = write("surface.py", SURFACE)
    now = json.loads(subprocess.check_output([sys.executable, script]))
    assert set(json.loads(release(script))) - set(now) == set()


def test_a_live_session_of_the_release_is_watched_used_grown_and_ended(azure, task, release):
    write("amldask.yaml", "budget: 40node-hours")
    flags = [
        "--session",
        "old",
        "--tls",
        "--nworkers",
        1,
        "--env",
        "COLOUR=teal",
        "--budget",
        "100node-hours",
    ]
    release("-m", "amldask", "pool-up", *flags)

    grown = task.json("pool-up", "--nodes", 2)
    with AMLCluster.from_name("old", shutdown_on_close=False) as cluster, connect() as client:
        assert (
            list(client.run(lambda: os.environ["COLOUR"]).values()) == ["teal"] * 2 and grown["workers"] == 2
        )
        futures = client.scatter(list(range(10)))
        cluster.scale(nodes=1)
        cluster.adapt(minimum_nodes=1, maximum_nodes=3)
        assert client.gather(futures) == list(range(10))
    ours, theirs = task.json("status"), json.loads(release("-m", "amldask", "status", "--json"))
    assert keys(theirs) <= keys(ours)
    for (session,) in (ours["sessions"], theirs["sessions"]):
        assert session["limits"]["budget"] == "100 node-hours" and len(session["history"]) == 1
        assert [(pool["workers"], pool["max_nodes"]) for pool in session["pools"]] == [(1, 3)]
    assert ours["sessions"][0]["node_hours"] > 0

    assert len(task.json("down")["ended"]) == 1 and azure.live_jobs() == [] and azure.secrets == {}
    until(lambda: not own_processes())


def test_a_crashed_session_of_the_release_keeps_its_tls_and_history(azure, task, release):
    azure.hold = True
    release("-m", "amldask", "pool-up", "--session", "old", "--tls", "--no-wait")
    kill(scheduler_process())

    (first,) = azure.secrets
    task("scheduler-up", "--session", "old")
    assert len(azure.secrets) == 1 and first not in azure.secrets

    assert [job["name"] for job in session_status(task)["history"]] == list(
        azure.jobs
    ) and not azure.live_jobs()
    with open(os.path.join(os.environ["AMLDASK_HOME"], "sessions", "old", "record.json")) as file:
        assert json.load(file)["format"] == 2


def test_a_job_that_the_release_rendered_joins_a_new_scheduler_that_has_no_key(azure, task, release):
    address = task.json("scheduler-up", "--no-tls")["scheduler"]
    submit_file(azure, release("-m", "amldask", "render", "--scheduler", address, "--nworkers", 1), "old")
    with connect() as client:
        assert client.submit(abs, -1).result() == 1
    assert task.json("down")["ended"] == ["old"]
