"""What keeping results saves and costs, with the real scheduler and nodes.

    python -m benchmarks.keeping [day] [speed] [memory] [checkpoint]

`day` takes 35 minutes, mostly idle, and `memory` needs 10 GB of disk and of memory. It exits 1 if a result is
wrong or missing.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from statistics import mean, median

from distributed import wait

from amldask import DaskManager, connect
from benchmarks import setting
from benchmarks.manager import timed
from tests import guard
from tests.support import ROOT, Cli, scheduler_process, until

amldask = Cli()
#: Seconds that stand for a minute of the day.
MINUTE = 2.0
NODES, BLOCK, ROUNDS, PAIRS = 4, 25 * 10**6, 5, 24


def row(work, figure, target, met):
    print(f"| {work} | {figure} | {target} | {'yes' if met else '**no**'} |", flush=True)


def spread(values):
    return f"{median(values):.2f} s ({min(values):.2f}-{max(values):.2f})"


def live_a_day(sleep_after):
    """A computation every two hours, each on the results of the one before. It prints the bill."""

    def compute(before, seconds):
        time.sleep(seconds)
        return before + os.urandom(1000)

    with setting.private_machine(azure=True) as azure:
        azure.run_jobs, azure.queue_delay, ended = True, 4 * MINUTE, {}  # Starting takes the fifth minute.
        limits = ("--idle-timeout", 60 * MINUTE, "--held-timeout", 480 * MINUTE, "--sleep-after", sleep_after)
        amldask("pool-up", "--nodes", NODES, "--nworkers", 1, "--nthreads", 1, *limits)

        def pass_time(end):
            while time.time() < end and (azure.live_jobs() or len(ended) < len(azure.jobs) or end < 1e99):
                over = azure.jobs.keys() - ended.keys() - {job.name for job in azure.live_jobs()}
                ended.update(dict.fromkeys(over, time.time()))
                time.sleep(0.05)

        with connect() as client:
            began, futures, values = time.time(), [b"%d" % number for number in range(NODES)], [b""] * NODES
            for number in range(5):
                pass_time(began + number * 120 * MINUTE)
                futures = client.map(compute, futures, seconds=10 * MINUTE, pure=False)
                earlier, values = values, client.gather(futures)
                assert all(map(bytes.startswith, values, earlier)), "A result was computed again."
            pass_time(1e99)
            assert client.gather(futures) == values
            jobs = json.loads(client.sync(client.scheduler.amldask_snapshot))["jobs"].values()
        seconds = sum(job.count * (ended[job.name] - job.created) for job in azure.jobs.values())
        boot = mean(job["joined"] - azure.jobs[job["name"]].created for job in jobs)
        print(json.dumps([seconds / MINUTE / 60, boot / MINUTE]))


def day():
    commands = ([sys.executable, "-m", "benchmarks.keeping", f"={after}"] for after in (10 * MINUTE, "off"))
    running = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for command in commands]
    (ours, boot), (theirs, _) = (json.loads(each.communicate()[0]) for each in running)
    figure = (
        f"{ours:.1f} against {theirs:.1f} node-hours, {ours / theirs:.3f}x; boots took {boot:.1f} minutes"
    )
    row("a day and a night, beside no `sleep_after`", figure, "at most 0.15x", ours / theirs <= 0.15)


def filled(client, nbytes):
    futures = client.map(lambda _: os.urandom(BLOCK), range(nbytes // BLOCK), pure=False)
    wait(futures)
    return futures


def keep_all(client):
    async def keep(dask_scheduler):
        await dask_scheduler.keeper.keep(dask_scheduler.tasks.values)
        return dask_scheduler.keeper.disk.nbytes

    return client.run_on_scheduler(keep)


def speed():
    keeping, gathering, nbytes = [], [], 2 * 10**9
    with setting.private_machine():
        amldask("pool-up", "--nodes", 2, "--nworkers", 1)
        with connect() as client:
            for _ in range(ROUNDS):
                futures = filled(client, nbytes)
                gathering.append(timed(lambda held=futures: [sum(map(len, client.gather(held)))], [nbytes]))
                keeping.append(timed(lambda: [keep_all(client) >= nbytes], [True]))
                client.cancel(futures)
                until(lambda: not keep_all(client))
    ratio = median(keeping) / median(gathering)
    figure = f"{spread(keeping)} against {spread(gathering)}, {ratio:.2f}x"
    row("keeping 2 GB, beside `client.gather`", figure, "at most 2x", ratio <= 2)


def memory():
    """The whole scheduler's peak, from before it keeps until new nodes have read everything back."""

    def checksum(block):
        return hashlib.sha1(block).digest()

    for gigabytes in (1, 10):
        with setting.private_machine():
            amldask("pool-up", "--nodes", 2, "--nworkers", 1, "--memory-limit", "off", "--keep-limit", "11GB")
            with connect() as client:
                futures = filled(client, gigabytes * 10**9)
                before = client.gather(client.map(checksum, futures, pure=False))
                amldask("scheduler-up", "--sleep-after", 1)
                until(lambda: not client.nthreads(), 900)
                amldask("scheduler-up", "--sleep-after", "off")
                assert client.gather(client.map(checksum, futures, pure=False)) == before
                with open(f"/proc/{scheduler_process().pid}/status") as status:
                    peak = (
                        next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
                    )
        row(f"the scheduler's peak memory, {gigabytes} GB kept", f"{peak:.0f} MB", "under 500 MB", peak < 500)


def checkpoint():
    """Short maps in pairs, so that a change in the machine's load meets both alike."""

    def work(item):
        end = time.thread_time() + 0.010
        while time.thread_time() < end:
            sum(range(1000))
        return item

    items, times = list(range(200)), {True: [], False: []}
    with setting.private_machine():
        amldask("pool-up", "--nworkers", 2, "--nthreads", 1)
        with connect() as client:
            for path in [each for n in range(PAIRS) for each in (None, f"sweep-{n}")[:: (-1) ** n]]:
                run = partial(DaskManager(client).map, work, items, checkpoint=path)
                times[bool(path)].append(timed(run, items))
    ratio = median(times[True]) / median(times[False])
    figure = f"{spread(times[True])} against {spread(times[False])}, {ratio:.2f}x"
    row("200 items of 10 ms with a checkpoint, beside none", figure, "at most 1.1x", ratio <= 1.1)


if __name__ == "__main__":
    guard.install()
    parts = {part.__name__: part for part in (day, speed, memory, checkpoint)}
    for name in sys.argv[1:] or parts:
        live_a_day(name[1:]) if name.startswith("=") else parts[name]()
