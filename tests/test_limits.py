"""No forgotten node bills. Azure is signed out wherever a limit must work without it."""

import os
import signal
import time

import psutil
import pytest
from distributed import KilledWorker

from amldask import connect
from tests.support import (
    kill,
    scheduler_process,
    session_status,
    submit_file,
    until,
    warnings_sent,
    workers_of,
)


def history(task, *flags):
    return {job["name"]: job for job in task.json("status", *flags)["sessions"][0]["history"]}


def only_job(azure):
    (job,) = azure.jobs.values()
    return job


def test_the_idle_limit_ends_the_pools_with_no_azure_and_no_record(azure, task):
    task("pool-up", "--nodes", 2, "--nworkers", 1)
    job, late = only_job(azure), task("render").stdout
    with connect() as client:
        long = client.scatter("held")
        task("scheduler-up", "--idle-timeout", 2, "--held-timeout", "1h")
        until(lambda: session_status(task)["pools"][0]["next_limit"]["limit"] == "held")

        azure.signed_out = True
        os.rename(os.environ["AMLDASK_HOME"], "deleted")  # At once, since the scheduler writes there.
        long.release()
        until(lambda: job.status == "Completed")
        assert "unless one runs" in warnings_sent(client)
        after_lunch = client.submit(abs, -1)
        until(lambda: "no live pool. No task ran for 2s" in warnings_sent(client))
        after_lunch.cancel()
    assert job.exit_codes() == [0, 0] and not azure.seen("POST", "/cancel")

    azure.signed_out = False
    assert history(task)[job.name]["reason"] == "idle"
    straggler = submit_file(azure, late.replace(os.environ["AMLDASK_HOME"], "deleted"), "late")
    until(lambda: straggler.status in ("Completed", "Canceled"))
    assert "after its pool had ended" in straggler.log()
    task("scheduler-up", "--idle-timeout", "off")
    assert task.json("pool-up")["workers"] == 2


def test_held_results_and_tasks_that_cannot_run_keep_no_node_for_ever(azure, task):
    task("pool-up", "--nworkers", 1)
    with connect() as client:
        futures = [client.scatter(1), client.submit(lambda: 1, resources={"GPU": 1})]
        until(lambda: "1 task cannot run: no pool offers GPU=1" in warnings_sent(client))
        assert "no pool offers GPU=1" in task("status").stdout
        task("scheduler-up", "--held-timeout", 2)
        until(lambda: not azure.live_jobs())
        assert futures[1].status == "pending"
    assert "while results were held" in history(task)[only_job(azure).name]["detail"]


def test_at_its_lifetime_a_pool_hands_over_and_never_comes_back(azure, task):
    task("pool-up", "--pool", "big", "--nworkers", 1, "--nthreads", 1)
    (name,) = task.json("pool-up", "--nworkers", 1, "--lifetime", "20s")["jobs"]
    job, azure.signed_out = azure.jobs[name], True
    with connect() as client:
        futures = client.scatter(list(range(10)), workers=workers_of(client, "-cpu-"))
        until(lambda: job.status == "Completed")
        assert client.gather(futures) == list(range(10))
        assert "reaches its lifetime" in warnings_sent(client)
    assert job.exit_codes() == [0] and job.definition["limits"]["timeout"]

    job.status = "Starting"  # As if Azure ML restarted it after a pre-emption.
    job.start(idle=False)
    until(lambda: job.status == "Completed")
    assert job.log().count("Start worker at") == 1 and job.log().strip().endswith("lifetime is over.")
    azure.signed_out = False
    assert history(task)[name]["reason"] == "lifetime"


def test_the_budget_ends_the_pools_and_refuses_more(azure, task):
    task("pool-up", "--nworkers", 1, "--budget", "100USD")
    (pool,) = task.json("status")["sessions"][0]["pools"]
    assert pool["cost"]["currency"] == "USD" and pool["cost"]["amount"] == pytest.approx(
        0.1 * pool["node_hours"], abs=1e-4
    )
    assert "is not known" in task("scheduler-up", "--budget", "5EUR", code=1).stderr

    task("scheduler-up", "--budget", "0.0001USD")

    until(lambda: only_job(azure).status == "Completed")
    assert history(task)[only_job(azure).name]["reason"] == "budget"
    assert "budget of 0.0001 USD is spent" in task("pool-up", code=1).stderr
    assert len(azure.jobs) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_nodes_leave_a_dead_or_frozen_scheduler(azure, task, number):
    task("pool-up", "--nworkers", 1, "--death-timeout", 6)
    scheduler_process().send_signal(number)
    job = only_job(azure)
    until(lambda: job.status == "Completed")
    assert job.exit_codes() == [0] and "Lost the scheduler" in job.log()
    assert "Lost the scheduler" in task("logs", "--node", 0).stdout


def test_a_scheduler_that_is_merely_busy_loses_nothing(task):
    task("pool-up", "--nworkers", 1, "--death-timeout", 30)
    with connect() as client:
        future = client.scatter("kept")
        client.run_on_scheduler(lambda: time.sleep(8))
        assert future.result() == "kept"
    assert task.json("status")["sessions"][0]["pools"][0]["state"] == "running"


@pytest.mark.parametrize("successor", [False, True])
def test_a_queued_job_outlives_no_scheduler_and_joins_no_later_one(azure, task, monkeypatch, successor):
    azure.hold = True
    address = task.json("pool-up", "--session", "a", "--no-wait", "--death-timeout", 4)["scheduler"]
    kill(scheduler_process())
    if successor:
        monkeypatch.setenv("AMLDASK_OWNER", "someone-else")
        task("scheduler-up", "--session", "b", "--port", address.rpartition(":")[2])
    azure.hold, job = False, only_job(azure)

    until(lambda: not azure.live_jobs())

    assert ("Another scheduler" if successor else "No scheduler answers") in job.log()
    assert "Start worker" not in job.log()


def test_a_node_without_workers_is_reported_and_a_job_with_none_is_ended(azure, task):
    task("pool-up", "--nodes", 2, "--nworkers", 1)
    job = only_job(azure)
    with connect() as client:
        first, second = (workers_of(client, f"{job.name}-{rank}-") for rank in (0, 1))
        future = client.scatter("kept", workers=second)
        client.retire_workers(first)
        until(lambda: "billing without workers on node 0" in task("status").stdout)
        assert "1 node with no workers left" in task("pool-up", "--nodes", 2).stderr
        assert (future.result(), job.status) == ("kept", "Running")
        future.release()
        until(lambda: not any(client.has_what().values()))
        client.retire_workers(second)
        until(lambda: job.status == "Completed")
    assert history(task)[job.name]["detail"] == "It had no worker left."


def test_a_preempted_job_rejoins_its_own_scheduler_and_an_evicted_one_is_recorded(azure, task):
    task("pool-up", "--nworkers", 1)
    job = only_job(azure)
    with connect() as client:
        (before,) = client.run(os.getpid).values()
        job.evict(restart=True)
        until(lambda: not psutil.pid_exists(before) or psutil.Process(before).status() == "zombie")
        assert client.submit(os.getpid).result() != before
        job.evict()
        until(lambda: "has ended (eviction)" in warnings_sent(client))
    assert history(task)[job.name]["reason"] == "eviction"


def test_a_killed_worker_comes_back_and_its_task_is_still_blamed(task, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "1")
    task("pool-up", "--nworkers", 1)
    with connect() as client:
        with pytest.raises(KilledWorker):
            client.submit(lambda: os._exit(1)).result()
        assert client.submit(lambda: 1).result() == 1
