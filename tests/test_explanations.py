"""No failure goes unexplained: the wait, `status` and `logs`."""

import socket
import subprocess
import time
from pathlib import Path

import pytest

from amldask import connect
from amldask.control.dashboard import dashboard_link
from tests.support import BIN, BREAKS_SET_UP, plain_scheduler, until, write


def test_a_job_that_fails_ends_the_wait_with_its_log_which_stays_readable(azure, task):
    write("amldask.yaml", """prologue: ['[ "$RANK" != 1 ] || python -c "import no_such_module"']""")
    error = task("pool-up", "--session", "s", "--nodes", 2, "--nworkers", 1, code=1).stderr
    assert "The log of node 1 ends" in error and "No module named 'no_such_module'" in error
    (job,) = azure.jobs.values()
    (ended,) = task.json("status")["sessions"][0]["history"]
    assert (ended["name"], ended["reason"]) == (job.name, "failure") and "no_such_module" in ended["detail"]

    task("down")

    for node in (1, f"{job.name}:1", f"s-cpu-{job.name}-1-0", "all"):
        assert "no_such_module" in task("logs", "--node", node).stdout
    assert "Session s is up" in task("logs").stdout
    assert "has no node 'nope'" in task("logs", "--node", "nope", code=1).stderr


def test_a_worker_that_cannot_be_set_up_ends_the_wait_with_the_error(azure, task, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", repr([BREAKS_SET_UP]))

    error = task("pool-up", "--nworkers", 1, "--timeout", "60s", code=1).stderr

    assert "set-up failed with KeyError('dashboard')" in error
    assert azure.live_jobs() == []


def test_the_services_quota_error_is_shown(azure, task):
    azure.subscription_readable, azure.quota["standardDDSv4Family"] = False, [2, 0]
    assert "JobNodeCountExceedsCoreQuota" in task("pool-up", "--nodes", 2, code=1).stderr


@pytest.fixture
def dead_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.shared_folder
def test_a_worker_that_joins_but_cannot_be_dialled_fails_the_wait(azure, task, monkeypatch, dead_port, plain):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3")
    advertise = f"def dask_setup(worker): worker.contact_address = 'tcp://127.0.0.1:{dead_port}'"
    monkeypatch.setenv(
        "DASK_DISTRIBUTED__WORKER__PRELOAD", repr([str(write("preload.py", advertise).absolute())])
    )
    where = ["--scheduler", plain_scheduler()] if plain else []

    error = task("pool-up", "--nworkers", 1, *where, code=1).stderr

    assert f"from the scheduler to a worker is blocked: 127.0.0.1, port {dead_port}" in error
    assert azure.live_jobs() == []


def test_status_names_a_strangers_worker_that_cannot_be_dialled(task, dead_port):
    address = task.json("scheduler-up", "--no-tls")["scheduler"]
    where = ["--listen-address", "tcp://127.0.0.1:0", "--contact-address", f"tcp://127.0.0.1:{dead_port}"]
    subprocess.Popen(
        [BIN / "dask", "worker", address, "--no-nanny", "--no-dashboard", *where], stderr=subprocess.DEVNULL
    )
    assert until(lambda: f"port {dead_port} (refused)" in task("status").stdout)


def test_status_shows_each_pool_and_points_out_one_that_idles(azure, task):
    write("amldask.yaml", "tags: {cost-centre: 4711}\nowner: ada@example.org")
    task("pool-up", "--pool", "big", "--nworkers", 1, "--nthreads", 1)
    (name,) = task.json("pool-up", "--nworkers", 1, "--lifetime", "30m")["jobs"]
    tags = azure.jobs[name].definition["tags"]
    assert (tags["cost-centre"], tags["dask_owner"], tags["dask_role"]) == (
        "4711",
        "ada@example.org",
        "worker",
    )

    (pool,) = task.json("status", "--pool", "cpu")["sessions"][0]["pools"]
    assert (pool["state"], pool["nodes"], pool["nodes_joined"], pool["workers"]) == ("running", 1, 1, 1)
    assert pool["next_limit"]["limit"] == "lifetime" and pool["node_hours"] > 0
    assert pool["jobs"][0]["link"].startswith(f"https://ml.azure.test/runs/{name}")
    with connect() as client:
        busy = client.submit(time.sleep, 600, resources={"pool-cpu": 1})
        assert until(lambda: "Pool big has been idle" in task("status").stdout)
        assert "Pool cpu has been idle" not in task("status").stdout and busy.status == "pending"

    azure.signed_out = True
    (session,) = task.json("status")["sessions"]
    assert session["state"] == "unknown" and [each["state"] for each in session["pools"]] == ["unknown"] * 2
    assert [each["workers"] for each in session["pools"]] == [1, 1]


def test_the_dashboard_link_is_the_compute_instances_proxy_where_there_is_one():
    proxy = write("nbvm", "instance=login\ndomainsuffix=westeurope.instances.azureml.ms\n")
    assert dashboard_link(8787, proxy) == "https://login-8787.westeurope.instances.azureml.ms/status"
    assert dashboard_link(8787, Path("absent")) == "http://127.0.0.1:8787/status"
