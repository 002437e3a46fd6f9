"""Scheduler up, pools up, compute, down."""

import re
import signal
import sys
from pathlib import Path
from subprocess import run

import psutil
import pytest

from amldask import AmlDaskError, connect
from tests.support import (
    ROOT,
    own_processes,
    scheduler_process,
    submit_file,
    until,
    worker_names,
    workers_of,
    write,
)

FLIGHTS = ROOT / "examples" / "flights.py"


def test_flights_run_on_two_pools_through_the_sdk(azure, task):
    session = task.json("scheduler-up")["session"]
    first = task("pool-up", "--pool", "cpu", "--nodes", 2, "--nworkers", 1)
    assert "2 nodes x 1 process x 2 threads = 2 workers, 8 GiB each" in first.stderr
    assert "2 of 2 workers joined" in first.stderr
    second = task.json("pool-up", "--pool", "big", "--nworkers", 2, "--nthreads", 1)
    assert second == {
        **second,
        "backend": "azure",
        "workspace": "mlscience",
        "session": session,
        "nodes": 1,
        "workers": 2,
    }

    output = run([sys.executable, FLIGHTS], capture_output=True, text=True, check=True).stdout

    assert "336,776 flights" in output and "matches pandas" in output
    assert len(re.findall(r"Node \S+ ran [1-9]", output)) == 3
    assert Path("flights.png").read_bytes().startswith(b"\x89PNG")
    ended = task.json("down")
    assert sorted(ended["ended"]) == sorted(azure.jobs) and ended["remaining"] == []
    assert azure.live_jobs() == []
    assert not any("handshake" in job.log() for job in azure.jobs.values())
    until(lambda: not own_processes())


def test_a_grown_pool_has_unique_names_and_work_can_be_aimed_at_it(azure, task):
    first = task.json("pool-up", "--session", "s", "--nodes", 3, "--nworkers", 2, "--nthreads", 1)
    assert task.json("pool-up", "--nodes", 3)["jobs"] == first["jobs"]
    grown = task.json("pool-up", "--nodes", 6)

    assert (grown["workers"], len(azure.jobs)) == (12, 2)
    with connect() as client:
        expected = {
            f"s-cpu-{job}-{rank}-{index}" for job in grown["jobs"] for rank in range(3) for index in range(2)
        }
        assert set(worker_names(client).values()) == expected
        assert len(set(client.run(lambda dask_worker: dask_worker.local_directory).values())) == 12
        assert client.submit(lambda: 7, resources={"pool-cpu": 1}).result() == 7
        assert client.submit(lambda: __import__("importlib.util").util.find_spec("amldask")).result() is None
        assert len(set(client.run(hash, "the same on every node").values())) == 1
        scattered = client.scatter(list(range(24)))
        assert "cannot go from 6 to 4 nodes" in task("pool-up", "--nodes", 4, code=1).stderr
        assert (
            "live with --nworkers: 2, not 3" in task("pool-up", "--nodes", 7, "--nworkers", 3, code=1).stderr
        )
        assert task.json("pool-up", "--nodes", 3)["workers"] == 6
        assert client.gather(scattered) == list(range(24))
    assert len(azure.live_jobs()) == 1


def test_every_listener_is_private_and_in_range_even_after_a_restart(task):
    task("pool-up", "--nworkers", 4, "--nthreads", 1, "--worker-ports", "31000:31007")

    def listeners():
        nodes = [process for process in own_processes() if process != scheduler_process()]
        found = [each.laddr for node in nodes for each in node.net_connections() if each.status == "LISTEN"]
        return {address.ip for address in found}, sorted(address.port for address in found)

    assert listeners() == ({"127.0.0.1"}, list(range(31000, 31008)))
    with connect() as client:
        limits = [
            worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()
        ]
        assert 0.5 * psutil.virtual_memory().total / 8 < sum(limits) <= psutil.virtual_memory().total
        assert len(set(client.run(lambda: __import__("numpy").random.rand()).values())) == 4
        client.restart()
        assert client.submit(lambda: 1).result() == 1
    assert listeners() == ({"127.0.0.1"}, list(range(31000, 31008)))


def test_ending_a_pool_moves_its_data_or_stops_with_the_reason(task):
    task("pool-up", "--pool", "a", "--nworkers", 2, "--keep-limit", "off")
    with connect() as client:
        futures = client.scatter(list(range(20)))
        refused = task("down", "--pool", "a", code=1).stderr
        assert "no other worker can take 20 results" in refused and "--keep-limit is off" in refused
        assert client.submit(sum, futures).result() == 190

        task("pool-up", "--pool", "b", "--nworkers", 1)
        marks = Path("marks").absolute()

        def slow():
            import time

            with open(marks, "a") as file:
                file.write("ran\n")
            time.sleep(2)
            return "done"

        running = client.submit(slow, workers=workers_of(client, "-a-")[:1], allow_other_workers=True)
        until(marks.exists)
        assert len(task.json("down", "--pool", "a")["ended"]) == 1

        assert client.gather(futures) == list(range(20))
        assert (running.result(), marks.read_text()) == ("done", "ran\n")
        assert workers_of(client, "-a-") == []
    assert [pool["pool"] for pool in task.json("status")["sessions"][0]["pools"]] == ["b"]


def test_ctrl_c_in_the_wait_says_what_still_runs(azure, task):
    azure.hold = True
    waiting = task.start("pool-up", "--session", "s")
    waiting.read_until("queued")
    waiting.send_signal(signal.SIGINT)
    done = waiting.finish()

    (job,) = azure.live_jobs()
    assert done.returncode == 130
    assert job.name in done.stderr and "amldask down --session s" in done.stderr


def test_the_timeout_cancels_what_was_submitted(azure, task):
    azure.hold = True
    assert "was not ready within 1s (queued for nodes)" in task("pool-up", "--timeout", 1, code=1).stderr
    assert [job.status for job in azure.jobs.values()] == ["Canceled"]


def test_several_sessions_are_listed_and_none_is_guessed(task):
    first, second = (task.json("scheduler-up", "--session", name) for name in ("one", "two"))
    assert first["scheduler"] != second["scheduler"] and first["dashboard"] != second["dashboard"]
    for command in ("pool-up", "status", "down", "logs"):
        assert "one, two" in task(command, code=1).stderr
    with pytest.raises(AmlDaskError, match="one, two"):
        connect()
    with connect("two") as client:
        assert client.scheduler.address == second["scheduler"].replace("tcp", "tls")
        assert client.dashboard_link == second["dashboard"]

    task("down", "--all")
    assert task.json("status")["sessions"] == []
    assert task.json("down") == {"backend": "local", "workspace": None, "ended": [], "remaining": []}
    with pytest.raises(AmlDaskError, match="no live session"):
        connect()


def test_a_rendered_file_is_submitted_twice_and_both_jobs_are_seen(azure, task):
    task("scheduler-up", "--session", "s")
    text = task("render", "--nworkers", 1).stdout
    for name in ("first", "second"):
        submit_file(azure, text, name)

    with connect() as client:
        client.wait_for_workers(2)
    (pool,) = task.json("status")["sessions"][0]["pools"]
    assert (pool["nodes"], pool["workers"]) == (2, 2)
    assert sorted(task.json("down")["ended"]) == ["first", "second"]


def test_tasks_chain_under_invoke_and_refuse_dry(cli):
    write("tasks.py", (ROOT / "tasks.py").read_text())
    assert "--dry" in cli("--dry", "scheduler-up", program="invoke", code=1).stderr
    output = cli("scheduler-up", "status", "down", "status", program="invoke").stdout
    assert "No pool to show" in output and "No live session" in output
    assert "--detach" in cli("run", "--help", program="invoke").stdout
