"""Nothing hung bills, and nothing that works is taken for hung."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from amldask import DaskManager, connect
from amldask.node.life import Life
from tests.support import session_status, until, warnings_sent, write

#: Each goes on for ever, doing little. Its argument is the port of a server that reads.
WORK = {
    "processor": "sum(range(300_000))",
    "a child's processor": "subprocess.run(['awk', 'BEGIN {for (i = 0; i < 1000000; i++) n += i}'])",
    "output": "print('.', flush=True)",
    "disk": "open(sys.executable, 'rb', 0).read(2000)",
    "network": "connection.sendall(bytes(200))",
}
LOOP = """
import socket, subprocess, sys, time
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
print("ready", flush=True)
while True:
    {}
    time.sleep(0.2)
"""


@pytest.mark.quick
def test_each_kind_of_work_is_a_sign_of_life_and_waiting_is_none():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, lives, processes = str(server.getsockname()[1]), {}, []
        for kind, line in {**WORK, "waiting": "pass"}.items():
            process = subprocess.Popen(
                [sys.executable, "-c", LOOP.format(line), port], stdout=subprocess.PIPE
            )
            process.stdout.readline()
            processes.append(process)
            lives[kind] = Life(lambda pid=process.pid: {pid: False}, (), has_gpus=False)
        lives["Dask's own network"] = Life(lambda: {processes[-2].pid: False}, {int(port)}, has_gpus=False)
        for life in lives.values():
            life._look()
        time.sleep(2)
        assert {kind for kind, life in lives.items() if life._look() == 0} == set(WORK)


@pytest.mark.quick
@pytest.mark.parametrize(("share", "is_alive"), [("0", False), ("[N/A]", False), ("40", True)])
def test_a_busy_gpu_is_a_sign_of_life(monkeypatch, tmp_path, share, is_alive):
    write(tmp_path / "nvidia-smi", f"#!/bin/sh\necho 0; echo '{share}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (Life(dict, (), has_gpus=True)._look() == 0) == is_alive


def test_hung_tasks_fail_with_their_stack_and_wake_nothing_while_results_are_kept(azure, task):
    def hangs(_):
        import threading

        threading.Event().wait()

    def prints():
        for _ in range(12):
            print("working", flush=True)
            time.sleep(0.5)
        return "done"

    task("pool-up", "--min-nodes", 1, "--max-nodes", 1, "--nworkers", 1, "--nthreads", 2)
    with connect() as client:
        held, working = client.scatter("kept"), client.submit(prints)
        hung = client.map(hangs, range(5), retries=2, priority=-1)
        until(lambda: any(client.processing().values()))
        task("scheduler-up", "--held-timeout", 3)
        assert working.result() == "done"
        errors = [str(future.exception(timeout=90)) for future in hung]
        assert all(
            "no sign of life for 3s (--held-timeout)" in error and "in hangs" in error for error in errors
        )
        assert sum(error.startswith("The task waited behind") for error in errors) == 3
        until(lambda: not azure.live_jobs())
        assert client.gather([held, working]) == ["kept", "done"] and "they fail and" in warnings_sent(client)
    (ended,) = session_status(task)["history"]
    assert ended["reason"] == "idle" and len(azure.jobs) == 1


def test_a_map_whose_items_finish_is_alive_until_one_hangs(task):
    def item(seconds):
        time.sleep(seconds)
        return seconds

    task("pool-up", "--nworkers", 1, "--held-timeout", "1h")
    with connect() as client:
        holding = client.scatter(0)
        task("scheduler-up", "--held-timeout", 4)
        assert DaskManager(client).map(item, [1] * 7 + [3600])[:7] == [1] * 7
        assert "1 running task showed no sign of life" in warnings_sent(client) and holding.result() == 0


def test_a_hung_script_ends_its_job_and_its_files_come_back(azure, task):
    script = """
        import distributed, pathlib, threading, time
        def in_a_task():
            threading.Event().wait()
        def in_the_script():
            client.submit(in_a_task).result()
        client = distributed.Client()
        for number in range(10):
            pathlib.Path("progress").write_text(str(number))
            time.sleep(0.5)
        in_the_script()
    """
    flags = ("--nodes", 2, "--nworkers", 1, "--held-timeout", 3, "--session", "s")
    said = task("submit", write("a.py", script), *flags, code=1).stderr
    assert (
        "a.py showed no sign of life for 3 s" in said
        and "in in_a_task" in said
        and "in in_the_script" in said
    )
    assert Path("amldask-results/s/progress").read_text() == "9" and not azure.live_jobs()


def test_a_bare_lifetime_under_a_minute_is_seconds_only_in_dask_up(azure, task):
    azure.run_jobs = False
    assert "Give 4h, 4m or 4s" in task("pool-up", "--lifetime", 4, code=1).stderr and not azure.jobs
    address = task.json("scheduler-up")["scheduler"]
    task("-p", "cpu", "-s", address, "--lifetime", 30, program="dask-up")
    (job,) = azure.jobs.values()
    assert job.definition["limits"]["timeout"] == "PT2M30S"
