"""Results outlast nodes: they are kept on the scheduler's disk, and the next task wakes the pools."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from amldask import AMLCluster, AmlDaskError, DaskManager, connect
from tests.support import (
    ROOT,
    kill,
    node_spec,
    scheduler_process,
    session_status,
    until,
    warnings_sent,
    workers_of,
    write,
)

SMALL = ("--nworkers", 1, "--nthreads", 1)


def kept_files(folder=None):
    return list(Path(folder or os.environ["AMLDASK_HOME"]).glob("**/amldask-kept-*/*"))


def noise(client, number, size=10_000):
    """Results that would differ if they were computed again, and their values."""
    futures = client.map(lambda _: os.urandom(size), range(number), pure=False)
    return futures, client.gather(futures)


def asleep(azure, client):
    until(lambda: not client.nthreads() and not azure.live_jobs())


@pytest.mark.slow
def test_the_example_sleeps_reads_wakes_and_shuffles(task):
    done = subprocess.run([sys.executable, ROOT / "examples" / "sleep.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "With 0 workers, the same bytes: True" in done.stdout and "the same rows: True" in done.stdout
    (ended,) = task.json("status")["recent"]
    assert len(ended["history"]) > 1 and {job["reason"] for job in ended["history"][:-1]} == {"idle"}
    assert not kept_files()


def test_a_sleeping_session_serves_its_results_and_wakes_what_is_needed_if_signed_in(azure, task):
    limits = ("--keep-directory", "disk", "--lifetime", "1h", "--sleep-after", "1h")
    task("pool-up", *SMALL, "--tls", *limits)
    task("pool-up", *SMALL, "--pool", "big", "--resources", "licence=1")
    with connect() as client:
        (futures, values), scattered = noise(client, 6), client.scatter({"a": b"one", "b": b"two"})
        client.publish_dataset(first=futures[0])
        task("scheduler-up", "--sleep-after", 1)
        asleep(azure, client)
        status = session_status(task)
        assert [(pool["state"], pool["target_nodes"]) for pool in status["pools"]] == [("asleep", 0)] * 2
        assert status["kept_bytes"] == sum(path.stat().st_size for path in kept_files("disk")) > 60_000
        for text in (warnings_sent(client), status["notes"][-1]):
            assert "Kept on the scheduler's machine: 8 results" in text
        assert all(future.status == "finished" for future in futures)
        assert client.gather(futures) == client.gather(futures, direct=True) == values
        assert client.nthreads() == client.has_what() == {} and DaskManager(client).num_workers == 0
        assert not any(client.who_has().values())
        with connect(set_as_default=False) as other:
            assert other.get_dataset("first").result() == values[0]
        del futures[4:]
        until(lambda: len(kept_files("disk")) == 6)

        task("scheduler-up", "--sleep-after", "1h")
        joined = client.submit(b"".join, [*futures, scattered["a"]], resources={"pool-cpu": 1})
        assert joined.result() == b"".join(values[:4]) + b"one"
        assert [job.cluster for job in azure.live_jobs()] == ["cpu"] and "Waking pool cpu" in warnings_sent(
            client
        )
        cpu = next(pool for pool in session_status(task)["pools"] if pool["pool"] == "cpu")
        first = node_spec(next(iter(azure.jobs.values())))
        assert node_spec(azure.live_jobs()[0]) == first
        assert cpu["target_nodes"] == 1 and "replacing" not in warnings_sent(client)

        again = client.scatter({"b": b"changed"})
        task("scheduler-up", "--sleep-after", 1)
        asleep(azure, client)
        assert again["b"].result() == b"changed"

        client.run_on_scheduler(exec, "import amldask.scheduler.reconcile as loop; loop.SIGN_IN_TIME = 0.5")
        azure.signed_out = True
        for work in (
            lambda: client.submit(len, futures[0]).result(),
            lambda: client.scatter(1),
            lambda: DaskManager(client).map(abs, [1]),
        ):
            with pytest.raises(AmlDaskError, match="(?s)not signed in.*amldask pool-up --session"):
                work()
        azure.signed_out = False
        assert client.submit(bytes, futures[1]).result() == values[1]
        kill(scheduler_process())
    assert kept_files("disk")
    task("down")
    assert not os.listdir("disk")


def test_a_scatter_a_map_and_a_wait_wake_a_session_whose_maker_still_ends_it(task):
    cluster = AMLCluster(session="s", nodes=1, nworkers=1, nthreads=1, sleep_after=1)
    with cluster, connect() as client:
        cluster.wait_for_workers(1)
        until(lambda: not client.nthreads())
        with AMLCluster(session="s", nodes=1, sleep_after=1):  # A guest leaves it as it was.
            pass
        assert session_status(task)["pools"][0]["state"] == "asleep"
        scattered = client.scatter(b"data", timeout=0.1)
        computed = client.submit(len, scattered)
        until(lambda: computed.done() and not client.nthreads())
        (file,) = [path for path in kept_files() if not path.read_bytes().endswith(b"data")]
        file.unlink()
        assert computed.result() == 4 and "1 kept result cannot be read" in warnings_sent(client)
        until(lambda: not client.nthreads())
        assert DaskManager(client).map(lambda _: os.getpid(), [0]) not in ([os.getpid()], [None])
        until(lambda: not client.nthreads())
        task("scheduler-up", "--sleep-after", "off")
        with pytest.raises(TimeoutError):
            client.wait_for_workers(1, timeout=0.1)
        assert session_status(task)["pools"][0]["state"] == "asleep" and kept_files()
        client.wait_for_workers(1)
    assert task.json("status")["sessions"] == [] and not kept_files()


def test_each_limit_keeps_the_results_and_the_pool_waits_for_pool_up(task):
    began = task("pool-up", *SMALL, "--lifetime", "15s", "--no-wait") and time.time()
    with connect() as client:
        futures, values = [], []
        for number, limit in enumerate(("lifetime", "idle", "budget"), 1):
            new, their_values = noise(client, 2)
            futures, values = [*futures, *new, client.scatter(limit)], [*values, *their_values, limit]
            budget = round(session_status(task)["node_hours"] + 5 / 3600, 6)
            if flags := {"idle": ("--held-timeout", 1), "budget": ("--budget", f"{budget}node-hours")}.get(
                limit
            ):
                task("scheduler-up", *flags)
            until(lambda: not client.nthreads())
            status = session_status(task)
            assert [job["reason"] for job in status["history"][number - 1 :]] == [limit]
            assert limit != "lifetime" or status["history"][0]["ended"] < began + 15
            assert limit != "budget" or status["node_hours"] < budget + 2 / 3600
            assert client.gather(futures) == values
            waiting = client.submit(list, futures)
            until(lambda: session_status(task)["notes"][0].startswith("1 task cannot run"))
            task("pool-up", "--held-timeout", "1h", "--budget", "off", "--lifetime", "off")
            assert waiting.result() == values
        assert "Kept on the scheduler's machine: 3 results" in warnings_sent(client)


def test_an_adaptive_pool_drops_to_zero_and_results_of_unknown_size_take_little_memory(task):
    class Model:
        def __init__(self, _):
            self.weights = os.urandom(20_000_000)

    task("pool-up", *SMALL, "--max-nodes", 1)
    with connect() as client:
        scattered, models = client.scatter(b"mine", direct=True), client.map(Model, range(25))
        until(lambda: not client.nthreads())
        assert session_status(task)["pools"][0]["state"] == "asleep" and len(kept_files()) == 26
        assert client.submit(bytes.upper, scattered).result() == b"MINE"
        assert len(models[-1].result().weights) == 20_000_000
        status = Path(f"/proc/{scheduler_process().pid}/status").read_text()
        assert int(status.partition("VmHWM:")[2].split()[0]) < 500_000
        client.restart(wait_for_workers=False)
        until(lambda: not kept_files())


def test_what_cannot_be_kept_holds_its_node_until_the_held_limit_and_is_named(task):
    refusal = task("pool-up", "--keep-directory", write("file", "") / "kept", code=1).stderr
    assert "Results cannot be kept in" in refusal and task.json("status")["sessions"] == []
    task("pool-up", *SMALL, "--keep-limit", "50kB", "--no-wait")
    task("pool-up", *SMALL, "--pool", "big")
    with connect() as client:
        on = {"resources": {"pool-cpu": 1}}
        stuck = [
            client.submit(dict, actor=True, key="counter", **on),
            client.submit(lambda: [threading.Lock()], **on),
            client.submit(os.urandom, 60_000, **on),
            client.submit(lambda: type("ndarray", (), {"__module__": "cupy"})(), **on),
        ]
        small = client.submit(os.urandom, 100, resources={"pool-big": 1})
        value = small.result()
        until(lambda: all(future.done() for future in stuck))
        task("scheduler-up", "--sleep-after", 1)
        until(lambda: "stay and bill" in warnings_sent(client) and len(client.nthreads()) == 1)
        for why in ("an actor", "a GPU object", "cannot be pickled", "(58.6 KiB): --keep-limit is 48.8 KiB"):
            assert why in warnings_sent(client)
        assert len(stuck[2].result()) == 60_000
        task("scheduler-up", "--held-timeout", 1)
        until(lambda: "Lost for good: counter" in warnings_sent(client))
        assert small.result() == value
        task("pool-up", "--pool", "big", "--held-timeout", "1h", "--no-wait")
        until(lambda: "pool cpu gets no nodes. No task ran for 1s" in task("status").stdout)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_faults_while_keeping_and_waking_lose_nothing(azure, task, seed):
    """Each fault comes at a seeded moment. Results are large enough that copying them takes a while."""
    chance, size = random.Random(seed), 4_000_000
    task("pool-up", *SMALL, "--keep-directory", "disk")
    scheduler = scheduler_process()

    def node_dies():
        for job in [job for job in azure.live_jobs() if job.status == "Running"]:
            job.evict()
            until(lambda job=job: not workers_of(client, job.name))

    def disk_fills():
        """The kernel refuses writes part of the way through a file, as on a full disk."""
        unlimited = scheduler.rlimit(psutil.RLIMIT_FSIZE)
        scheduler.rlimit(psutil.RLIMIT_FSIZE, (size // 2, unlimited[1]))
        futures.append(client.submit(block, len(futures)))
        until(lambda: "cannot be written" in warnings_sent(client))
        assert client.nthreads() and size // 2 not in [path.stat().st_size for path in kept_files("disk")]
        scheduler.rlimit(psutil.RLIMIT_FSIZE, unlimited)

    def new_task():
        assert client.submit(len, chance.choice(futures), pure=False).result() == size

    def ctrl_c():
        script = (
            "import amldask; c = amldask.connect(); print(flush=True); c.scatter(1); c.get_dataset('all')"
        )
        user = subprocess.Popen(
            [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        user.stdout.readline()
        time.sleep(chance.random() / 10)
        user.send_signal(signal.SIGINT)
        user.communicate(timeout=60)

    def block(number):
        return random.Random(number).randbytes(size)

    with connect() as client:
        client.run_on_scheduler(exec, "import amldask.scheduler.keeper as keeper; keeper.RETRY = 1")
        futures = client.map(block, range(12))
        client.publish_dataset(all=list(futures))
        until(lambda: all(future.done() for future in futures))
        if not seed:
            scattered = client.scatter({"only-copy": 1})
            node_dies()
            until(lambda: scattered["only-copy"].cancelled())
            assert "Lost for good: only-copy." in warnings_sent(client)
            until(lambda: client.nthreads() and all(future.done() for future in futures))
        task("scheduler-up", "--sleep-after", 1)
        until(lambda: kept_files("disk"))
        faults = chance.sample([disk_fills, new_task, ctrl_c], 3)
        for fault in [node_dies, *faults] if seed % 2 else [*faults, node_dies]:
            if fault is node_dies and not seed % 2:  # While it wakes.
                asleep(azure, client)
                futures.append(client.submit(block, len(futures)))
                until(lambda: any(job.status == "Running" for job in azure.live_jobs()))
            time.sleep(chance.random() / 20)
            fault()
        until(lambda: all(future.done() for future in futures) and not client.nthreads())
        assert all(future.result() == block(number) for number, future in enumerate(futures))
        until(lambda: len(kept_files("disk")) == len(futures))
