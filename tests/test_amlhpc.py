"""A script written for amlhpc 0.7.0 works unchanged."""

import re
import signal

import pytest
from distributed import Client

from tests.support import free_port, own_processes, plain_scheduler, until


@pytest.mark.parametrize("ours", [True, False])
def test_the_three_commands(azure, cli, task, ours):
    if ours:
        port = free_port()
        scheduler = cli.start("--port", port, "--host", "None", program="dask-scheduler-up")
        address = f"tcp://127.0.0.1:{port}"
        assert (
            scheduler.stdout.readline()
            == f"scheduler address (use for dask-up --scheduler and Client): {address}\n"
        )
        assert scheduler.stdout.readline().startswith("dashboard: http://127.0.0.1:")
    else:
        address = plain_scheduler()

    first = task("-p", "cpu", "-s", address, "-N", 2, "--resources", "GPU=1 disk=2", program="dask-up").stdout
    job, session = re.fullmatch(r"(\S+)\t(dask-[0-9a-f]{8})\tcpu\t2\n", first).groups()
    flags = ["--session", session, "--nworkers", 2, "--lifetime", "None", "--nthreads", 0, "-v"]
    second = task("--pool", "cpu", "--scheduler", address, *flags, program="dask-up").stdout
    assert "workers per node:   2\n" in second and second.endswith(f"\t{session}\tcpu\t1\n")
    assert "amlhpc-ubuntu2204" in azure.jobs[job].definition["environmentId"]

    with Client(address) as client:
        client.wait_for_workers(4, timeout=120)
        assert client.submit(lambda: 5, resources={"GPU": 1, "disk": 2}).result() == 5
        ended = task("--session", session, program="dask-down").stdout
        assert f"{job}\tcancelled\n" in ended
        assert ended.endswith(
            "requested cancel for 2 pool(s); nodes will scale down after their idle timeout\n"
        )
        until(lambda: not azure.live_jobs() and not client.nthreads())
    again = task("--session", session, program="dask-down", code=255).stdout
    assert again == f"no active worker pools found for session '{session}'\n"
    if ours:
        scheduler.send_signal(signal.SIGTERM)
        assert scheduler.communicate() and scheduler.returncode == 0 and not own_processes()


def test_dask_down_ends_pools_that_amlhpc_made(azure, task):
    for name, session, status in [("a", "s", "Running"), ("b", "s", "Completed"), ("c", "other", "Running")]:
        azure.add_job(
            name, status=status, tags={"dask_session": session, "dask_pool": "cpu", "dask_role": "worker"}
        )
    assert task("--session", "s", "-v", program="dask-down").stdout.startswith(
        "cancelling a (pool cpu)\na\tcancelled\n"
    )
    until(lambda: [job.name for job in azure.live_jobs()] == ["c"])


def test_errors_go_to_stdout_with_amlhpcs_exit_code(azure, task):
    done = task("-p", "cpu", "-s", "10.0.1.4:8786", program="dask-up", code=255)
    assert done.stdout == "Invalid: --scheduler must be a tcp:// address, e.g. tcp://10.0.1.4:8786\n"
    assert "required" in task(program="dask-down", code=2).stderr


def test_a_plain_scheduler_is_joined_and_never_stopped(azure, task):
    address = plain_scheduler()
    first = task.json("pool-up", "--scheduler", address, "--nworkers", 1)
    assert task.json("pool-up", "--scheduler", address, "--nworkers", 1) == first
    with Client(address) as client:
        future = client.scatter("kept")
        assert "no other worker can take" in task("down", "--pool", "cpu", code=1).stderr
        assert client.submit(len, future).result() == 4
        assert task.json("down")["ended"] == first["jobs"]
        assert client.nthreads() == {}
