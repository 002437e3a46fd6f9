"""Bad input gets one message with the fix, no traceback, no job and no scheduler."""

import socket

import pytest

from tests.standin.server import SUBSCRIPTION
from tests.standin.workspace import cluster
from tests.support import free_port, own_processes, write

CASES = {
    "--pool cpus": "Did you mean 'cpu'? Choose one with --pool: bare, big, cpu, gpu",
    "--pool login": "has no cluster 'login'",
    "--nodes 0": "--nodes must be 1 or more",
    "--nodes=-1": "--nodes: cannot use",
    "--nodes two": "give a whole number",
    "--nodes 9": "maximum of 8 nodes",
    "--pool gpu": "The quota for STANDARD_NC48ADS_A100_V4 allows 0 nodes",
    "--pool bare": "has no subnet",
    "--scheduler 10.0.1.4": "give tcp://IP:PORT",
    "--scheduler tcp://127.0.0.1:1": "nothing listens there",
    "--nworkers 51": "51 processes need 102 ports",
    "--pool big --worker-ports 30000:30010": "8 processes need 16 ports",
    "--resources GPU": "NAME=NUMBER",
    "--env HF_TOKEN": "HF_TOKEN has no value; give KEY=VALUE",
    "--session a/b": "Azure ML takes",
    "--env A=${{inputs.x}}": "would evaluate",
    "--lifetime 30d": "ends a job on cpu after 21d",
    "--budget 10": "with its unit",
    "--budget 10EUR": "price of pool cpu is in USD",
    "--min-nodes 2": "needs --max-nodes",
    "--min-nodes 3 --max-nodes 2": "at least --min-nodes",
    "--nodes 2 --at-least 3": "from 1 to --nodes",
    "--timeout soon": "--timeout: cannot use",
    "--pip missing.txt": "Cannot read",
    "--pip dask==2020.12.0": "workers must match",
    "--code nowhere": "is not a folder",
    "--host 127.0.0.1 --environment a?b": "is not a registered name",
    "--environment absent:3": "No environment exists",
}


def refused(task, azure, *args):
    done = task(*args, code=1)
    assert done.stdout == "" and f"\n{done.stderr}".count("\nError: ") == 1 and "Traceback" not in done.stderr
    assert not azure.jobs and not own_processes()
    return done.stderr


@pytest.mark.parametrize("flags", CASES)
def test_a_mistaken_flag(azure, task, flags):
    azure.computes["bare"] = cluster("bare", subnet=None)
    azure.quota["standardNCADSA100v4Family"] = [0, 0]
    assert CASES[flags] in refused(task, azure, "pool-up", *flags.split())


def test_a_port_in_use(azure, task):
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert f"Port {port} is in use" in refused(task, azure, "pool-up", "--port", port)


def test_a_half_configured_workspace_is_never_a_local_run(azure, task, monkeypatch):
    monkeypatch.delenv("SUBSCRIPTION")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert "Set subscription in amldask.yaml" in refused(task, azure, "pool-up")


def test_a_live_session_remembers_the_part_that_a_flag_gave(azure, task, monkeypatch):
    monkeypatch.delenv("SUBSCRIPTION")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    task("scheduler-up", "--backend", "local")
    assert "not fully configured" in task("pool-up", code=1).stderr
    task("down")

    azure.hold = True
    task("scheduler-up", "--subscription", SUBSCRIPTION)
    jobs = task.json("pool-up", "--no-wait")["jobs"]
    assert task.json("down")["ended"] == jobs == list(azure.jobs)


@pytest.mark.parametrize(
    "words, message",
    [
        ("pool-up --node 2", "Did you mean '--nodes'?"),
        ("pool-up --nodes", "--nodes needs a value"),
        ("run job.py --plot x.png", "arguments follow --"),
        ("stat", "Did you mean 'status'?"),
    ],
)
def test_a_mistaken_command_line(azure, task, words, message):
    assert message in refused(task, azure, *words.split())


def test_no_mistake_hides_a_live_pool_or_keeps_it_from_ending(azure, task):
    azure.hold = True
    task("pool-up", "--session", "real", "--no-wait")
    for command in ("status", "down"):
        assert "these are live: real" in task(command, "--session", "rael").stderr
    assert "these are live: cpu" in task("status", "--pool", "cup").stdout

    write("amldask.yaml", "node: 2")
    assert "Nothing was ended" in task("down", code=1).stderr and azure.live_jobs()
    assert "Did you mean 'nodes'" in task("down", "--all", code=1).stderr and not azure.live_jobs()


def test_a_failed_sign_in(azure, task):
    azure.signed_out = True
    assert "az login" in refused(task, azure, "pool-up")
    assert "unknown" in refused(task, azure, "status")
    assert "unknown" in task("down", code=1).stderr


def test_away_from_a_compute_instance_the_host_is_needed(azure, task, monkeypatch):
    for name in ("CI_NAME", "APPSETTING_WEBSITE_SITE_NAME"):
        monkeypatch.delenv(name)
    assert "give --host" in refused(task, azure, "scheduler-up")


def test_no_flag_raises_a_teams_ceilings(azure, task):
    write("amldask.yaml", "limits: {nodes: 3, lifetime: 2h}")
    assert "ceiling of 3" in refused(task, azure, "pool-up", "--nodes", 4)
    assert "ceiling of 3" in refused(task, azure, "pool-up", "--max-nodes", 4)
    assert "ceiling of 2h" in refused(task, azure, "pool-up", "--lifetime", "off")

    azure.hold = True
    task("pool-up", "--nodes", 2, "--no-wait")
    assert "beside 2 in other pools" in task("pool-up", "--pool", "big", "--nodes", 2, code=1).stderr
    (job,) = azure.jobs.values()
    assert job.definition["limits"]["timeout"] in ("PT2H2M", "PT7320S", "PT2H2M0S")


def test_a_prologue_that_fails_is_shown(azure, task):
    write("amldask.yaml", "prologue: [echo no such module >&2, exit 3]")
    assert "no such module" in refused(task, azure, "scheduler-up")


def test_a_script_that_cannot_run_buys_nothing(azure, task):
    assert "Cannot read the script" in refused(task, azure, "run", "absent.py")
    assert "not valid Python" in refused(task, azure, "run", write("bad.py", "def"))


def test_unreadable_sizes_do_not_stop_a_pool(azure, task):
    azure.subscription_readable = False
    done = task("pool-up", "--nworkers", 1)
    assert "1 node x 1 process, on" in done.stderr and "has 1 worker on 1 node" in done.stdout
