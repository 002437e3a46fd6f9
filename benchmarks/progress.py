"""What keeping progress saves and costs, and how good the report's advice is, on the local backend.

    python -m benchmarks.progress [twice] [overhead] [memory] [advice]

`memory` needs 10 GB of disk and of memory.
"""

import runpy
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import dask.array as da
from distributed import wait

from amldask import connect
from amldask.accounts.advice import choose
from amldask.accounts.measured import Measured
from amldask.model.account import Account
from amldask.session.lookup import Lookup
from amldask.settings import load_settings
from amldask.store import record
from benchmarks import setting
from benchmarks.keeping import row, spread
from benchmarks.peers import in_turn
from tests.support import Cli, own_processes, scheduler_process, until, write

amldask = Cli()
NODE = ("--nworkers", 2, "--nthreads", 2)
TASKS = 1200
#: Four chains on four threads, for 30 periods of a second.
CHAINS = """
import time
import amldask, dask, numpy as np

def step(before, chain, number):
    with open("ran.log", "a") as log:
        print(chain, number, file=log)
    time.sleep(0.1)
    return before + np.ones(100_000)

def work():
    ends = [0] * 4
    for number in range(300):
        ends = [dask.delayed(step, pure=True)(end, chain, number) for chain, end in enumerate(ends)]
    assert [end.sum() for end in dask.compute(*ends)] == [300 * 100_000] * 4

if __name__ == "__main__":
    with amldask.connect():
        work()
"""


def runs():
    return Counter(Path("ran.log").read_text().splitlines()) if Path("ran.log").exists() else Counter()


def lose_the_job(running):
    for process in own_processes():
        if "AMLDASK_NODE_JOB" in process.environ():
            process.kill()
    assert running.wait() == 0


def kill_and_resume(running):
    scheduler_process().kill()
    assert running.wait() != 0
    amldask("run", "--resume", "--session", "s")


def twice():
    for title, disturb in (("its one job is lost", lose_the_job), ("killed and resumed", kill_and_resume)):
        with setting.private_machine():
            job = write("job.py", CHAINS)
            running = amldask.start("run", job, "--session", "s", "--keep-every", 1, *NODE)
            until(lambda: len(runs()) >= 0.8 * TASKS)
            disturb(running)
            assert len(runs()) == TASKS
            share = sum(times > 1 for times in runs().values()) / TASKS
        row(f"tasks that run twice: {title}, at 80%", f"{share:.1%}", "at most 10%", share <= 0.1)


def shuffle():
    rows = da.random.default_rng().random((11_200, 11_200), chunks=(400, 11_200))
    assert rows.rechunk((11_200, 400), method="p2p").mean().compute() > 0.49


def overhead():
    with setting.private_machine():
        amldask("pool-up", *NODE)
        chains = runpy.run_path(write("job.py", CHAINS))["work"]
        with connect():
            for title, work, rounds in (("the same run", chains, 1), ("a shuffle of 1 GB", shuffle, 5)):

                def timed(period, work=work):
                    amldask("scheduler-up", "--keep-every", period)
                    began = time.perf_counter()
                    work()
                    return time.perf_counter() - began

                keeping, off = in_turn(rounds, lambda: timed(1), lambda: timed("off"))
                ratio = median(keeping) / median(off)
                figure = f"{spread(keeping)} against {spread(off)}, {ratio:.2f}x"
                row(f"{title}, beside `keep_every: off`", figure, "at most 1.05x", ratio <= 1.05)


def memory():
    with setting.private_machine():
        amldask(
            "pool-up", "--nworkers", 2, "--memory-limit", "off", "--keep-limit", "11GB", "--keep-every", 5
        )
        with connect() as client:
            futures = []
            for _ in range(20):
                futures += client.map(bytearray, [100_000] * 5000, pure=False)
                wait(futures[-5000:])
            until(lambda: amldask.json("status")["sessions"][0]["kept_bytes"] > 10**10, 900)
            status = Path(f"/proc/{scheduler_process().pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            for process in own_processes():  # To release so many futures would take as long again.
                process.kill()
    row("the scheduler's peak memory, 10 GB in 100,000 results", f"{peak:.0f} MB", "under 500 MB", peak < 500)


SHAPE = """
import time
import amldask, dask

@dask.delayed
def task(seconds, *inputs):
    time.sleep(seconds)

def chain(length, seconds, *inputs):
    return task(seconds, chain(length - 1, seconds, *inputs)) if length > 1 else task(seconds, *inputs)

def tree(depth):
    return task(1.5, tree(depth - 1), tree(depth - 1)) if depth else task(0.3)

client = amldask.connect()
"""
SHAPES = {
    "one chain": "chain(40, 0.25).compute()",
    "three chains": "dask.compute(*(chain(20, 0.5) for _ in range(3)))",
    "a map with a long tail": "dask.compute(task(10), *(task(0.25) for _ in range(100)))",
    "a tree": "tree(4).compute()",
    "two stages": "dask.compute(*(task(4) for _ in range(5))); time.sleep(2); chain(8, 0.5).compute()",
}


def measured_run(script, name, nodes):
    amldask("run", script, "--session", name, "--nodes", nodes, "--nworkers", 1, "--nthreads", 2)
    return Measured.of(Lookup(load_settings(), creating=False), record.read(name), print)


def advice():
    for title, line in SHAPES.items():
        with setting.private_machine():
            script = write("job.py", SHAPE + line)
            first = measured_run(script, "first", 4)
            choice = choose(first, "cpu", time.time())
            expected = Account.of(first.jobs, time.time()).seconds + choice.extra_seconds
            seconds = Account.of(measured_run(script, "again", choice.nodes).jobs, time.time()).seconds
        error = expected / seconds - 1
        figure = f"{choice.nodes} of 4 nodes: {expected:.1f} s expected, {seconds:.1f} s taken, {error:+.0%}"
        row(f"the advice's time: {title}", figure, "within 20%", abs(error) <= 0.2)


if __name__ == "__main__":
    setting.isolate()
    parts = {part.__name__: part for part in (twice, overhead, memory, advice)}
    for name in sys.argv[1:] or parts:
        parts[name]()
