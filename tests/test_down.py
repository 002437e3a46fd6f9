"""`down` ends its own session's jobs, all of them, and says what it could not."""

import getpass
import os
import shutil
import signal

import pytest

from amldask import AmlDaskError, connect
from tests.support import kill, own_processes, scheduler_process, until


@pytest.fixture(autouse=True)
def no_nodes(azure):
    azure.run_jobs = False


def up(task, session, *flags):
    return task.json("pool-up", "--session", session, "--no-wait", *flags)["jobs"][-1]


def test_requests_do_not_grow_with_the_workspaces_history(azure, task):
    def requests(*command):
        before = len(azure.seen(pattern="/jobs"))
        task(*command)
        return len(azure.seen(pattern="/jobs")) - before

    azure.cancel_delay, counts = 0, []
    for old in (0, 5000):
        for number in range(old):
            labels = {"dask_session": f"old-{number}", "dask_owner": "someone", "dask_role": "worker"}
            azure.add_job(f"old-{number}", tags=labels, properties=labels)
        up(task, f"s{old}"), up(task, f"s{old}", "--pool", "big")
        counts.append((requests("status"), requests("down", "--no-wait")))
        task("down")
    assert counts[0] == counts[1]


def test_it_needs_no_local_state_and_touches_no_other_session(azure, task, monkeypatch):
    mine, other = up(task, "mine"), up(task, "other")
    azure.jobs[mine].archived = True
    monkeypatch.setenv("AMLDASK_OWNER", "colleague")
    theirs = up(task, "theirs")
    monkeypatch.delenv("AMLDASK_OWNER")
    for process in own_processes():
        if process.cmdline()[-2].endswith(("theirs", "other")):
            kill(process)
    shutil.rmtree(os.environ["AMLDASK_HOME"])

    assert task.json("down", "--session", "mine")["ended"] == [mine]
    assert own_processes() == []
    refused = task("down", "--session", "theirs", code=1).stderr
    assert "belongs to colleague" in refused and getpass.getuser() in refused
    with pytest.raises(AmlDaskError, match="session theirs belongs to colleague"):
        connect("theirs")
    assert task.json("down", "--all")["ended"] == [other]
    assert [job.name for job in azure.live_jobs()] == [theirs]


def test_a_job_that_listings_do_not_show_yet_is_found_by_name(azure, task):
    azure.list_lag = 3600
    job = up(task, "s")
    assert up(task, "s") == job
    assert task.json("down")["ended"] == [job]


def test_one_failure_does_not_stop_the_others_and_is_named(azure, task):
    stuck, fine = up(task, "s"), up(task, "s", "--pool", "big")
    azure.fail("POST", f"{stuck}/cancel", 403, times=100)

    done = task("down", "--json", code=1)

    assert f'"ended": [\n    "{fine}"' in done.stdout and f'"remaining": [\n    "{stuck}"' in done.stdout
    assert f"Job {stuck} may still bill" in done.stderr
    azure.faults.clear()
    assert task.json("down")["ended"] == [stuck]


def test_a_cancel_that_hangs_is_not_called_done(azure, task):
    azure.cancel_delay = 3600
    job = up(task, "s")
    assert task.json("down", "--no-wait", "--keep-scheduler")["remaining"] == [job]
    assert "may still bill: CancelRequested" in task("down", "--timeout", 1, code=1).stderr
    assert task.json("status")["sessions"][0]["pools"][0]["state"] == "ending"


def test_a_frozen_scheduler_does_not_hold_it_up(azure, task):
    job = up(task, "s")
    scheduler_process().send_signal(signal.SIGSTOP)
    assert task.json("down")["ended"] == [job]
    until(lambda: not own_processes())


def test_orphans_are_ended_only_when_known_and_agreed(azure, task, monkeypatch):
    monkeypatch.setenv("AMLDASK_OWNER", "colleague")
    orphan = up(task, "dead")
    dead = scheduler_process()
    cared_for = up(task, "alive")
    kill(dead)
    monkeypatch.setenv("AMLDASK_OWNER", "admin")
    monkeypatch.setenv("AMLDASK_HOME", os.environ["AMLDASK_HOME"] + "-admin")

    assert task.json("status", "--all")["sessions"] == []
    seen = {
        each["session"]: (each["owner"], each["scheduler_state"])
        for each in task.json("status", "--all-users")["sessions"]
    }
    assert seen == {"dead": ("colleague", "gone"), "alive": ("colleague", "unknown")}
    assert "Pass --yes" in task("down", "--orphans", code=1).stderr
    assert len(azure.live_jobs()) == 2
    assert task.json("down", "--orphans", "--yes")["ended"] == [orphan]
    assert [job.name for job in azure.live_jobs()] == [cared_for]


@pytest.mark.parametrize("name", ["old", "new"])
def test_scheduler_up_ends_the_stale_pools_of_a_dead_session(azure, task, name):
    azure.hold = True
    job = up(task, "old")
    kill(scheduler_process())
    assert task.json("status")["sessions"][0]["pools"][0]["state"] == "stale"

    assert "Ending 1 stale job of session old" in task("scheduler-up", "--session", name).stderr

    assert azure.jobs[job].status == "Canceled"
    assert [each["session"] for each in task.json("status", "--all")["sessions"]] == [name]


def test_a_hundred_one_node_jobs_end_within_the_rate_limits(azure, task):
    up(task, "s", "--pool", "big")
    labels = next(iter(azure.jobs.values())).definition["properties"]
    for number in range(99):
        azure.add_job(f"job-{number}", status="Running", tags=labels, properties=labels)
    azure.requests.clear()

    assert len(task.json("down")["ended"]) == 100

    assert (
        len(azure.seen("POST", "/cancel")) == 100
    )  # Azure Resource Manager allows bursts of 200 writes and 250 reads.
    assert len(azure.seen("GET", "/jobs")) < 100


def test_a_job_that_never_reached_azure_is_not_both_ended_and_none(azure, task):
    azure.run_jobs = False
    task("pool-up", "--no-wait")
    kill(scheduler_process())
    azure.jobs.clear()
    done = task("down")
    assert "Ending 1 job" in done.stderr and "Its jobs had ended already." in done.stdout
