"""A session keeps what was asked of it: over other commands, limits, crashes and restarts."""

import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from amldask import AMLCluster, AmlDaskError, connect
from amldask.store import files, record
from tests.support import (
    exported,
    kill,
    node_spec,
    own_processes,
    private_file,
    scheduler_process,
    session_status,
    until,
    write,
)


def test_no_command_lowers_a_live_limit_to_the_files(azure, task):
    azure.hold = True
    write("amldask.yaml", "budget: 40node-hours\nidle_timeout: 5m")
    started = task.json("scheduler-up", "--session", "s", "--budget", "100node-hours", "--held-timeout", "2d")

    assert (
        "reuses its stored settings (--held-timeout: 2d, --budget: 100" in task("pool-up", "--no-wait").stderr
    )
    task("-p", "big", "-s", started["scheduler"], "--session", "s", program="dask-up")
    with AMLCluster(session="s", shutdown_on_close=False) as cluster:
        cluster.scale(nodes=2)
    limits = {"idle_timeout": 300, "held_timeout": 172800, "budget": "100 node-hours"}
    assert session_status(task)["limits"] == limits

    write("amldask.yaml", "budget: 50node-hours\nidle_timeout: 5m")
    assert "now has --budget: 50 node-hours (from " in task("scheduler-up").stderr
    assert session_status(task)["limits"] == limits | {"budget": "50 node-hours"}


def test_a_ceiling_is_read_afresh_and_never_taken_for_a_flag(azure, task):
    azure.hold = True
    write("amldask.yaml", "limits: {lifetime: 2d, nodes: 2}")
    for nodes in (1, 2):
        task("pool-up", "--nodes", nodes, "--no-wait")
    assert "ceiling of 2" in task("pool-up", "--nodes", 3, code=1).stderr
    write("amldask.yaml", "limits: {lifetime: 1h, nodes: 3}")
    task("pool-up", "--nodes", 3, "--no-wait")

    first, second, third = (node_spec(job)["deadline"] - job.created for job in azure.jobs.values())
    assert (round(first / 3600), round(third / 3600)) == (48, 1) and second < first


def test_after_a_crash_a_session_has_its_limits_tls_spend_and_pools(azure, task):
    write("src/own_module.py", "")
    flags = ["--tls", "--budget", "9node-hours", "--idle-timeout", "3h", "--code", "src"]
    task("pool-up", "--session", "s", "--nworkers", 1, "--env", "COLOUR=teal", *flags)
    (first,), spent = azure.jobs.values(), session_status(task)["node_hours"]
    kill(scheduler_process())
    with pytest.raises(AmlDaskError, match="scheduler-up --session s` resumes it"):
        connect("s")
    task("scheduler-up", "--session", "other")  # It tidies the dead session, and must not clear it.
    task("down", "--session", "other")

    resumed = task("scheduler-up", "--session", "s")

    assert len(azure.secrets) == 1 and "reuses its stored settings" in resumed.stderr
    assert "teal" not in resumed.stderr and "brings a pool back as it was: cpu" in resumed.stderr
    status = session_status(task)
    assert status["limits"] == {"idle_timeout": 10800, "held_timeout": 28800, "budget": "9 node-hours"}
    assert status["node_hours"] >= spent > 0 and status["pools"] == [] and azure.live_jobs() == []
    assert [job["name"] for job in status["history"]] == [first.name] and len(azure.secrets) == 1

    assert task.json("pool-up", "--pool", "cpu")["workers"] == 1
    with connect() as client:
        assert client.submit(lambda: (os.environ["COLOUR"], __import__("own_module").__name__)).result() == (
            "teal",
            "own_module",
        )
    task("scheduler-up", "--budget", f"{spent / 2:.9f}node-hours")
    until(lambda: not azure.live_jobs())
    kill(scheduler_process())
    assert "is spent" in task("pool-up", "--session", "s", code=1).stderr and len(azure.jobs) == 2

    task("down", "--session", "s")
    assert task("scheduler-up", "--session", "s").stdout.startswith("tcp://")
    assert (session_status(task)["limits"]["budget"], session_status(task)["node_hours"]) == (None, 0)


def test_a_pool_keeps_its_settings_until_down_clears_them(azure, task):
    azure.hold = True
    flags = ["--pip", "pluggy>=1", "--env", "A=1", "--no-replace", "--lifetime", "2s"]
    task("pool-up", "--session", "s", "--nodes", 2, "--no-wait", *flags)
    until(lambda: not azure.live_jobs())

    again = task("pool-up", "--no-wait", "--env", "B=2", "--lifetime", "1h").stderr

    (job,) = azure.live_jobs()
    variables = exported(private_file(job))
    assert (job.count, variables["A"], variables["B"]) == (2, "1", "2")
    assert "pluggy>=1" in node_spec(job)["required"] and not record.read("s").pools["cpu"].wanted.replace
    assert "--pip: pluggy>=1" in again and "--nodes: 2" in again and "`amldask down --pool cpu`" in again
    refused = task("pool-up", "--pip", "iniconfig", code=1).stderr
    assert (
        "live with --pip: pluggy>=1, not pluggy>=1 iniconfig" in refused
        and "the new value (--pip)" in refused
    )
    for clearing in (["--pool", "cpu"], ["--keep-scheduler"]):
        task("down", *clearing)
        assert "reuses" not in task("pool-up", "--no-wait").stderr
        (job,) = azure.live_jobs()
        assert job.count == 1 and "A" not in exported(private_file(job))
        task("pool-up", "--nodes", 2, "--no-wait")


def test_settings_that_made_a_command_fail_are_not_stored(azure, task):
    azure.hold = True
    task("scheduler-up", "--session", "s")
    assert "No environment exists" in task("pool-up", "--environment", "absent:3", code=1).stderr
    task("pool-up", "--no-wait")
    kill(scheduler_process())
    write("amldask.yaml", "prologue: exit 3")
    assert "Check the prologue" in task("scheduler-up", "--session", "s", code=1).stderr
    os.remove("amldask.yaml")
    task("pool-up", "--session", "s", "--no-wait")
    assert len(azure.live_jobs()) == 1


def test_scale_changes_only_the_size(azure, monkeypatch, capsys, quick_polls):
    azure.hold = True
    write("src/own_module.py", "")
    write("needs.txt", "pluggy")
    config = write("amldask.yaml", "tags: {a: b}\nlimits: {nodes: 5}").absolute()
    with AMLCluster(nodes=1, nworkers=2, code="src", pip="needs.txt") as cluster:
        shutil.rmtree("src")
        config.write_text("nworkers: 7\nmisspelt: 1\nlimits: {nodes: 3}")
        monkeypatch.chdir("/")
        cluster.scale(6)
        with pytest.raises(AmlDaskError, match="ceiling of 3"):
            cluster.scale(nodes=4)
        shapes = [
            (job.count, node_spec(job)["nworkers"], job.definition["tags"]["a"]) for job in azure.live_jobs()
        ]
        assert shapes == [(1, 2, "b"), (2, 2, "b")]
    assert capsys.readouterr().err.count("of your code") == 1


def test_a_private_session_is_not_picked_for_new_pools_and_a_named_one_keeps_them(azure, task):
    azure.run_jobs = False
    running = task.start("run", write("job.py", ""))
    running.read_until("Pool cpu: nodes are starting")
    with AMLCluster() as anonymous, AMLCluster(session="named", nodes=1):
        assert task.json("pool-up", "--pool", "big", "--no-wait")["session"] == "named" != anonymous.name
    running.send_signal(2)
    running.finish()
    assert [job.cluster for job in azure.live_jobs()] == ["big"]
    assert [pool["pool"] for pool in session_status(task)["pools"]] == ["big"]


@pytest.mark.parametrize("crash", [False, True])
def test_dask_up_on_our_scheduler_is_part_of_its_session(azure, task, crash):
    azure.hold = True
    address = task.json("pool-up", "--session", "s", "--no-wait")["scheduler"]
    first, second = (task("-p", "cpu", "-s", address, program="dask-up").stdout.split() for _ in range(2))
    task("--session", second[1], program="dask-down")
    until(lambda: len(azure.live_jobs()) == 2)
    if crash:
        kill(scheduler_process())

    status = task.json("status")
    (session,) = status["sessions"]
    assert (session["session"], session["pools"][0]["nodes"]) == ("s", 2)
    assert first[0] in task.json("down")["ended"] and azure.live_jobs() == []
    assert task.json("status")["sessions"] == []


def test_close_says_what_it_leaves_running(azure, task, capsys, quick_polls):
    azure.hold = True
    task("pool-up", "--session", "name", "--nodes", 2, "--no-wait")
    AMLCluster(session="name", nodes=2).close()
    said = capsys.readouterr().err
    assert "still runs 2 nodes (pool cpu)" in said and "`amldask down --session name`" in said
    assert len(azure.live_jobs()) == 1


def test_a_lock_that_times_out_is_not_held(task):
    task("scheduler-up", "--session", "s")
    with open(files.runtime_folder() / "session-s.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "still changing session s" in task("down", "--pool", "cpu", "--timeout", 1, code=1).stderr
        assert "still changing session s" in task("down", "--timeout", 1, code=1).stderr
    with files.locked("record-s", 0, "testing"), pytest.raises(files.Busy):
        record.edit("s", lambda stored: None)


@pytest.mark.parametrize("change", ["about", "snapshot"])
def test_a_scheduler_of_another_version_is_named_and_can_be_ended(task, change):
    task("scheduler-up")

    def upgrade(dask_scheduler):
        if change == "about":
            dask_scheduler._about.protocol = 99
        else:
            dask_scheduler.handlers["amldask_snapshot"] = lambda: '{"jobs": ["a list"]}'

    with connect() as client:
        client.run_on_scheduler(upgrade)
    assert "is of another version of amldask" in task("pool-up", code=1).stderr
    assert "is of another version of amldask" in task("status").stdout
    if change == "about":
        with pytest.raises(AmlDaskError, match="is of another version of amldask"):
            connect()
    task("down")
    until(lambda: not own_processes())


def test_it_works_without_assertions(monkeypatch):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    command = [sys.executable, "-m", "amldask", "pool-up", "--nworkers", "1", "status", "down"]
    assert "has 1 worker on 1 node" in subprocess.check_output(command, text=True)
