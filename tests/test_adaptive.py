"""Pools that scale with the work, against the real scheduler and the stand-in."""

import os
import time
from pathlib import Path

import pytest

from amldask import DaskManager, connect
from tests.support import until, workers_of, write


def decisions(client):
    return [event["decision"] for _, event in client.get_events("amldask")]


def gate():
    """A task that runs until the file `go` exists, and notes each start."""
    here = Path.cwd()

    def held(name):
        with open(here / "starts", "a") as file:
            file.write(f"{name}\n")
        while not (here / "go").exists():
            time.sleep(0.05)
        return name

    return held


def starts():
    return Path("starts").read_text().split() if Path("starts").exists() else []


def test_a_pool_grows_in_one_node_jobs_within_its_compute(azure, task):
    azure.hold = True
    task(
        "pool-up",
        "--min-nodes",
        0,
        "--max-nodes",
        100,
        "--nworkers",
        4,
        "--nthreads",
        1,
        "--budget",
        "500node-hours",
    )
    assert task.json("status")["sessions"][0]["pools"][0]["max_nodes"] == 8
    task("pool-up", "--min-nodes", 1, "--max-nodes", 2, "--no-wait")
    with connect() as client:
        futures = client.map(lambda n: n, range(500))
        until(lambda: len(azure.jobs) == 2)
        assert [job.count for job in azure.jobs.values()] == [1, 1]
        assert all(reason.startswith("Buying") for reason in decisions(client)) and futures
        assert len(task.json("down", "--keep-scheduler")["ended"]) == 2


def test_gpu_tasks_wake_only_the_gpu_pool_and_the_idle_limit_drops_it_to_zero(azure, task):
    azure.node_variables["CUDA_VISIBLE_DEVICES"] = "0"
    task("pool-up", "--pool", "gpu", "--max-nodes", 2)
    write("amldask.yaml", "pools: {cpu: {gpu: false}}")
    task("pool-up", "--pool", "cpu", "--max-nodes", 2, "--nworkers", 1)
    assert not azure.jobs
    with connect() as client:
        assert client.submit(lambda: 1, resources={"GPU": 1}).result() == 1
        assert [job.cluster for job in azure.jobs.values()] == ["gpu"]

        task("pool-up", "--pool", "cpu", "--min-nodes", 1, "--max-nodes", 2)
        task("scheduler-up", "--idle-timeout", 2)
        until(lambda: not azure.live_jobs())
        assert client.submit(lambda: 2).result() == 2
        assert [job.cluster for job in azure.jobs.values()] == ["gpu", "cpu", "cpu"]


@pytest.mark.shared_folder
def test_each_eviction_gets_one_replacement_and_fails_no_task(azure, task, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    task("pool-up", "--min-nodes", 1, "--max-nodes", 1, "--nworkers", 2, "--nthreads", 1)
    with connect() as client:
        future = client.submit(gate(), "task")

        def evict(number):
            until(lambda: len(starts()) >= number)
            until(lambda: task.json("status")["sessions"][0]["pools"][0]["state"] == "running")
            list(azure.jobs.values())[-1].evict()
            until(lambda: len(azure.jobs) > number)

        evict(1), evict(2), evict(3)
        Path("go").touch()
        assert future.result() == "task"
    assert len(azure.jobs) == 4
    assert [job["reason"] for job in task.json("status")["sessions"][0]["history"]] == ["eviction"] * 3


def test_it_buys_for_memory_and_keeps_a_node_whose_data_fits_nowhere_else(task):
    task("pool-up", "--min-nodes", 1, "--max-nodes", 2, "--nworkers", 1, "--memory-limit", "10GB")

    def heavy():
        class Claims:
            def __sizeof__(self):
                return 4 * 10**9

        return Claims()

    with connect() as client:
        client.run(
            lambda dask_worker: setattr(dask_worker.data.fast, "n", 1e15)
        )  # Nothing real is there to spill.
        futures = [client.submit(heavy, pure=False) for _ in range(2)]
        client.wait_for_workers(2)
        assert any("memory" in reason for reason in decisions(client))
        until(lambda: any("would not fit" in reason for reason in decisions(client)))
        assert len(client.nthreads()) == 2 and all(future.status == "finished" for future in futures)


def test_a_managers_waiting_items_grow_the_pool(task):
    task("pool-up", "--min-nodes", 1, "--max-nodes", 2, "--nworkers", 1, "--nthreads", 8)
    here = Path.cwd()

    def slow_until_two_workers_came(item):
        (here / f"worker-{os.getpid()}").touch()
        time.sleep(0.5 if len(list(here.glob("worker-*"))) < 2 else 0)
        return os.getpid()

    with connect() as client, DaskManager(client) as manager:
        assert len(set(manager.map(slow_until_two_workers_came, range(300)))) == 2


def test_a_pool_in_a_shuffle_is_not_ended_until_the_shuffle_is_over(task):
    import dask.dataframe as dd
    import pandas as pd

    for pool in ("a", "b"):
        task("pool-up", "--pool", pool, "--nworkers", 1, "--nthreads", 2)
    held, table = gate(), pd.DataFrame({"x": range(1000)})

    def last_is_slow(part):
        return held("slow") and part if part.x.iloc[-1] == 999 else part

    with connect() as client:
        frame = dd.from_pandas(table, npartitions=10).map_partitions(last_is_slow, meta=table.iloc[:0])
        result = client.compute(frame.shuffle("x", shuffle_method="p2p", force=True).map_partitions(len))
        until(
            lambda: (
                starts()
                and client.run_on_scheduler(
                    lambda dask_scheduler: bool(dask_scheduler.extensions["shuffle"].active_shuffles)
                )
            )
        )
        assert "taking part in a shuffle" in task("down", "--pool", "a", "--timeout", 1, code=1).stderr
        ending = task.start("down", "--pool", "a")
        Path("go").touch()
        assert (result.result().sum(), ending.finish().returncode) == (1000, 0)
        assert starts() == ["slow"] and workers_of(client, "-a-") == []


@pytest.mark.parametrize("at_least, code", [(2, 0), (3, 1)])
def test_at_least_takes_what_has_started_and_cancels_the_rest(azure, task, at_least, code):
    taken = azure.add_job("someone-elses", status="Running")
    taken.definition["resources"]["instanceCount"] = 6
    until(lambda: taken.status == "Running")

    done = task(
        "pool-up",
        "--nodes",
        4,
        "--at-least",
        at_least,
        "--nworkers",
        1,
        "--timeout",
        20 if code == 0 else 1,
        code=code,
    )

    ours = [job for job in azure.jobs.values() if job is not taken]
    assert [job.count for job in ours] == [1] * 4
    assert sum(job.status == "Running" for job in ours) == len(azure.live_jobs()) - 1 == (0 if code else 2)
    assert ("was not ready" if code else "Got 2 of the 4 nodes") in done.stderr
