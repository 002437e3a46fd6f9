"""Work finishes elsewhere: on a pool with more memory, or on a pool's fallback compute."""

import os
import signal
import time
from pathlib import Path

import pytest
from distributed import KilledWorker

from amldask import DaskManager, connect
from tests.support import session_status, until, warnings_sent, workers_of

SMALL = ("--nworkers", 1, "--nthreads", 1)


def hungry():
    def eat(_=None):
        meal = b"x" * 300 * 2**20
        time.sleep(1)
        return len(meal), os.environ["AMLDASK_NODE_SPEC"].partition('"pool":"')[2].partition('"')[0]

    return eat


def test_running_out_of_memory_is_named_and_then_solved_by_a_larger_pool(azure, task, monkeypatch, caplog):
    def as_if_the_kernel_kills(dask_scheduler):
        """The kernel's count of such kills cannot be raised from here, so the scheduler's is lowered."""
        (node,) = dask_scheduler.session.node_of.values()
        node.kernel_kills -= 1
        return True

    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    task("pool-up", *SMALL, "--memory-limit", "250MiB")
    with connect() as client:
        meal = client.submit(hungry(), key="meal", priority=1)
        innocent = client.submit(abs, -1)
        with pytest.raises(KilledWorker) as caught:
            meal.result()
        assert caught.value.task == "meal" and innocent.result() == 1
        for text in (str(caught.value), task("status").stdout, task("logs").stdout):
            assert "Task 'meal' ran out of memory" in text and "250 MiB" in text and "--memory-limit" in text

        until(lambda: client.nthreads() and client.run_on_scheduler(as_if_the_kernel_kills))
        for message in ("ran out of memory", "Attempted to run"):
            with pytest.raises(KilledWorker, match=message):
                client.submit(lambda: os.kill(os.getpid(), signal.SIGKILL), pure=False).result()

        task("pool-up", *SMALL, "--pool", "gpu", "--memory-limit", "1GiB", "--max-nodes", 1)
        task("pool-up", *SMALL, "--pool", "big", "--memory-limit", "2GiB", "--max-nodes", 1)
        until(client.nthreads)
        assert DaskManager(client).map(hungry(), [1]) == [(300 * 2**20, "big")]
        assert "whose limit is 250 MiB. It runs again on pool big" in caplog.text
        small = {"workers": workers_of(client, next(iter(azure.jobs))), "allow_other_workers": True}
        assert client.submit(hungry(), key="feast", **small).result() == (300 * 2**20, "big")
        assert warnings_sent(client).count("'feast'") == 1
        assert "It runs again on pool big, whose workers have 2 GiB" in warnings_sent(client)
        assert [job.cluster for job in azure.jobs.values()] == ["cpu", "big"]


def test_tasks_that_ran_out_of_memory_together_run_apart_and_outlast_their_new_pool(task, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "1")
    task("pool-up", "--nworkers", 1, "--nthreads", 2, "--memory-limit", "250MiB")
    with connect() as client:
        meal, beside = client.submit(hungry(), priority=1), client.submit(time.sleep, 1)
        assert isinstance(meal.exception(), KilledWorker) and beside.result() is None

        task("pool-up", "--pool", "big", "--memory-limit", "2GiB", "--max-nodes", 1, "--no-wait")
        eat, enough = hungry(), Path("enough").absolute()
        moved = client.submit(lambda: enough.exists() or eat())
        until(lambda: "runs again on pool big" in warnings_sent(client))
        enough.touch()
        task("down", "--pool", "big")
        assert moved.result() is True


def test_a_compute_that_gives_no_node_or_keeps_evicting_is_left_for_the_fallback(azure, task):
    scale = azure.computes["cpu"]["properties"]["properties"]["scaleSettings"]
    for name, problem in (("cpu", "its own fallback"), ("gpu", "has GPUs"), ("absent", "absent")):
        assert problem in task("pool-up", "--fallback", name, code=1).stderr
    assert not azure.jobs
    taken = [azure.add_job(f"others-{number}", "Running") for number in range(scale["maxNodeCount"])]

    told = task("pool-up", *SMALL, "--fallback", "big", "--fallback-after", 1).stderr

    queued, serving = list(azure.jobs.values())[len(taken) :]
    assert "The compute cpu gave no node within 1s. Pool cpu takes its nodes from big, at about" in told
    until(lambda: queued.status == "Canceled")
    (pool,) = session_status(task)["pools"]
    price = float(told.partition("from big, at about ")[2].split()[0])
    assert (serving.cluster, pool["pool"], pool["workers"], pool["target_nodes"]) == ("big", "cpu", 1, 1)
    assert price > 0.1 and pool["cost"]["amount"] == pytest.approx(price * pool["node_hours"], abs=1.5e-4)
    with connect() as client:
        taken[0].status = "Completed"
        task("scheduler-up", "--sleep-after", 1)
        until(lambda: serving.status == "Completed")
        task("scheduler-up", "--sleep-after", "off")
        assert client.submit(abs, -1, resources={"pool-cpu": 1}).result() == 1
        assert [job.cluster for job in azure.jobs.values()][len(taken) :] == ["cpu", "big", "cpu"]

        client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.pools.replace(
                dask_scheduler.pools.current("cpu").changed(losses=8)
            )
        )
        for number in (len(azure.jobs), len(azure.jobs) + 1):
            azure.live_jobs()[-1].evict()
            until(lambda number=number: len(azure.jobs) > number and client.nthreads())
        assert [job.cluster for job in azure.jobs.values()][-3:] == ["cpu", "cpu", "big"]
        assert "keeps taking its nodes back" in warnings_sent(client)
        assert client.submit(abs, -1).result() == 1
