"""AMLCluster, and its being the same session as the tasks drive."""

import asyncio
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import yaml
from distributed import Client
from distributed.exceptions import WorkerStartTimeoutError

from amldask import AMLCluster, AmlDaskError
from tests.support import own_processes, until, write

pytestmark = pytest.mark.usefixtures("quick_polls")


def test_a_cluster_scales_computes_and_ends_what_it_made(azure, task):
    bystander = task.json("scheduler-up")["session"]
    with AMLCluster(pool="cpu", nworkers=2, nthreads=1) as cluster, Client(cluster) as client:
        assert not azure.jobs and cluster.name != bystander
        with pytest.raises(AmlDaskError, match="no more are coming"):
            client.wait_for_workers(1)
        cluster.scale(3)
        cluster.add_pool("big", nodes=1, nworkers=1, nthreads=1)
        client.wait_for_workers(5)
        assert [job.count for job in azure.jobs.values()] == [2, 1]
        assert "cpu: 2 nodes x 2 processes x 1 thread = 4 workers" in repr(cluster) and "4 joined" in repr(
            cluster
        )
        assert client.dashboard_link == cluster.dashboard_link and "USD" in cluster._repr_html_()
        assert yaml.safe_load(cluster.job_yaml("big"))["compute"] == "azureml:big"
        assert len(cluster.scheduler_info["workers"]) == 5

        futures = client.scatter(list(range(20)))
        with pytest.raises(AmlDaskError, match="ends only whole jobs"):
            cluster.scale(nodes=1)
        cluster.scale(0)
        cluster.scale(0, pool="big")
        assert not client.nthreads()
        assert client.gather(futures) == list(range(20))
        assert "is up" in cluster.get_logs()["Scheduler"]
        job = next(iter(azure.jobs))
        assert f"{job}-1 at " in cluster.get_logs()[f"{job}:1"]  # The cancel may cut off its last lines.
    cluster.close()
    assert azure.live_jobs() == [] and len(cluster.get_logs()) == 4
    assert [each["session"] for each in task.json("status", "--all")["sessions"]] == [bystander]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_scheduler_info_lists_the_workers_that_were_waited_for(asynchronous):
    def withhold_news_of_workers(dask_scheduler):
        """The longest lag that there can be."""
        (name,) = [name for name in dask_scheduler.plugins if name.startswith("worker-status")]
        del dask_scheduler.plugins[name]

    def listed():
        with AMLCluster(nworkers=2, nthreads=1) as cluster, Client(cluster) as client:
            client.run_on_scheduler(withhold_news_of_workers)
            cluster.scale(2)
            cluster.wait_for_workers(2)
            return cluster.scheduler_info["workers"]

    async def listed_on_a_loop():
        async with (
            AMLCluster(nworkers=2, nthreads=1, asynchronous=True) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            await client.run_on_scheduler(withhold_news_of_workers)
            await cluster.scale(2)
            await cluster.wait_for_workers(2)
            return cluster.scheduler_info["workers"]

    assert len(asyncio.run(listed_on_a_loop()) if asynchronous else listed()) == 2


def test_sizes_are_never_ambiguous(azure):
    azure.hold = True
    with AMLCluster(pool="big", nworkers=36, quiet=True) as cluster:
        cluster.scale(72)
        assert [job.count for job in azure.live_jobs()] == [2]
        with pytest.raises(WorkerStartTimeoutError):
            cluster.wait_for_workers(72, timeout=0.3)
        cluster.scale(0)
        cluster.add_pool("big", nworkers=1, nthreads=32, nodes=64)
        assert "64 nodes x 1 process x 32 threads = 64 workers" in repr(cluster)
        cluster.scale(0)
        cluster.add_pool("big", nworkers=32, nthreads=1, nodes=64)
        assert "64 nodes x 32 processes x 1 thread = 2,048 workers" in repr(cluster)
        for call in (
            lambda: cluster.scale(-1),
            lambda: cluster.scale(1, nodes=1),
            lambda: cluster.adapt(minimum=3, maximum=2),
        ):
            with pytest.raises(AmlDaskError):
                call()


def test_mistakes_and_failures_raise_with_the_reason(azure):
    with pytest.raises(AmlDaskError, match="Give nodes= and nworkers="):
        AMLCluster(n_workers=2)
    with pytest.raises(AmlDaskError, match="Did you mean 'nthreads'"):
        AMLCluster(threads=2)
    with pytest.raises(AmlDaskError, match="no cluster 'nope'"):
        AMLCluster(pool="nope")
    with pytest.raises(AmlDaskError, match="no live scheduler"):
        AMLCluster.from_name("nope")
    assert not own_processes()
    prologue = '[ "$AMLDASK_NODE_ROLE" = scheduler ] || { echo broken image; exit 1; }'
    with AMLCluster(nodes=1, prologue=prologue) as cluster, pytest.raises(AmlDaskError, match="broken image"):
        cluster.wait_for_workers(1)


def test_a_published_dataset_survives_a_kernel_restart_in_mid_computation(task):
    kernel = """
        import os, time, dask
        from amldask import AMLCluster
        here = os.getcwd()
        def step(n):
            while not os.path.exists(here + "/go"):
                time.sleep(0.05)
            return n
        client = AMLCluster(session="notebook", nodes=1, nworkers=1).get_client()
        total = dask.delayed(sum)([dask.delayed(step)(n) for n in range(10)])
        client.publish_dataset(total=client.persist(total))
        while not any(client.processing().values()):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, write("kernel.py", kernel)]).returncode == -signal.SIGKILL

    with AMLCluster.from_name("notebook") as cluster, cluster.get_client() as client:
        Path("go").touch()
        assert client.get_dataset("total").compute() == 45
        cluster.scale(2)
        cluster.wait_for_workers(2)
    assert task.json("status")["sessions"][0]["pools"][0]["nodes"] == 1

    AMLCluster.from_name("notebook", shutdown_on_close=False).close()
    AMLCluster.from_name("notebook").close()
    until(lambda: not own_processes())


def test_the_interpreters_exit_ends_only_a_session_that_was_not_named(task):
    script = "from amldask import AMLCluster; a = AMLCluster(nodes=1); b = AMLCluster(session='kept')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [each["session"] for each in task.json("status", "--all")["sessions"]] == ["kept"]
    until(lambda: len(own_processes()) == 1)


def test_asynchronous_use_and_discovery():
    async def main():
        async with (
            AMLCluster(asynchronous=True, nworkers=1) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            cluster.scale(1)
            await client.wait_for_workers(1)
            assert await client.submit(lambda: 3) == 3
            assert "Scheduler" in await cluster.get_logs()
            adapting = cluster.adapt(minimum=1, maximum=2)
            assert (adapting.minimum, adapting.maximum) == (1, 2)

            discover = entry_points(group="dask_cluster_discovery")["amldask"].load()
            ((name, kind),) = [found async for found in discover()]
            with kind.from_name(name) as attached:
                assert attached == cluster and len(attached.scheduler_info["workers"]) == 1

    asyncio.run(main())
    until(lambda: not own_processes())
