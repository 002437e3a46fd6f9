"""The comparisons. Each takes the number of rounds and yields rows of the table."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from amldask.control.client import SchedulerClient
from amldask.settings.model import login_name
from benchmarks.setting import PEERS, private_machine
from tests.support import BIN, Cli, command_of, plain_scheduler, until

DRIVER = Path(__file__).with_name("driver.py")
#: For each pair of live clusters. One turn varies by about 7%, and the targets are 3% and 5%.
TURNS = 12
amldask = Cli()


class Row(NamedTuple):
    work: str
    peer: str
    ours: list
    theirs: list
    target: float
    unit: str = "s"
    more_is_better: bool = False


def in_turn(rounds, ours, theirs):
    """Each side goes first in every other round, and a first round warms the caches and is dropped."""
    results = {ours: [], theirs: []}
    for number in range(rounds + 1):
        for side in (ours, theirs) if number % 2 else (theirs, ours):
            results[side].append(side())
    return results[ours][1:], results[theirs][1:]


def timed(*command):
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - began


def pool_up(rounds):
    with private_machine(azure=True) as azure:
        address = amldask.json("scheduler-up")["scheduler"]

        def ours():
            amldask("down", "--keep-scheduler")
            return timed(BIN / "amldask", "pool-up", "--nodes", 2, "--no-wait")

        def theirs():
            return timed(PEERS / "dask-up", "-p", "big", "-s", address, "-N", 2)

        yield Row("`pool-up --no-wait`", "amlhpc `dask-up`", *in_turn(rounds, ours, theirs), 1.0)
        assert len(azure.seen("PUT", "/private/")) == 1


def down(rounds):
    with private_machine(azure=True) as azure:
        names = (f"s{number}" for number in itertools.count())

        def ours():
            session = next(names)
            for pool in ("cpu", "big"):
                amldask("pool-up", "--session", session, "--pool", pool, "--no-wait")
            azure.requests.clear()
            return timed(BIN / "amldask", "down", "--session", session), len(azure.requests)

        def theirs():
            session = next(names)
            for pool in ("cpu", "big"):
                azure.add_job(
                    f"{session}-{pool}", "Running", {"dask_session": session, "dask_role": "worker"}
                )
            return timed(PEERS / "dask-down", "--session", session)

        without = [ours()[1] for _ in range(min(rounds, 3))]
        for number in range(10_000):
            labels = {"dask_session": f"old-{number}", "dask_role": "worker", "dask_owner": login_name()}
            azure.add_job(f"old-{number}", tags=labels, properties=labels)
        mine, peer = in_turn(rounds, ours, theirs)
        times, requests = zip(*mine, strict=True)
        yield Row("`down`, 10,000 old jobs", "amlhpc `dask-down`", times, peer, 0.25)
        yield Row("its requests", "ours with no old job", requests, without, 1.0, "requests")


@contextmanager
def node(ours, processes):
    """Yields a node's process, its scheduler and its start. No `processes` is each side's default."""
    with private_machine():
        address = plain_scheduler()
        SchedulerClient(
            address
        ).versions()  # The scheduler imports pandas once, which is neither node's cost.
        if ours:
            shape = ["--nworkers", processes, "--nthreads", 1] if processes else []
            job = yaml.safe_load(amldask("render", "--scheduler", address, *shape).stdout)
            command = ["sh", "-c", command_of(job)]
            variables = job["environment_variables"] | {"AMLDASK_NODE_PYTHON": str(PEERS / "python")}
        else:
            shape = ["--nworkers", str(processes or 1), "--nthreads", "1" if processes else "0"]
            place = ["--host", "127.0.0.1", "--worker-port", "30000:30100", "--no-dashboard"]
            command, variables = [PEERS / "dask", "worker", address, *place, *shape], {}
        began = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        yield psutil.Popen(command, env=os.environ | variables, **quiet), address, began


def node_start(rounds):
    def start(ours, processes):
        with node(ours, processes) as (process, address, began):
            link = SchedulerClient(address)
            until(lambda: link.ask("")["n_workers"] == processes)
            seconds = time.perf_counter() - began
            return seconds, sum(
                each.memory_full_info().pss for each in (process, *process.children(True))
            ) / 1e6

    for processes, target in ((32, 0.3), (2, 1.0)):
        sides = in_turn(rounds, *(lambda ours=ours, n=processes: start(ours, n) for ours in (True, False)))
        times, memory = ([[run[index] for run in side] for side in sides] for index in (0, 1))
        yield Row(f"a {processes}-process node, to all joined", "`dask worker`", *times, target)
        if processes == 32:
            yield Row("its memory (PSS)", "`dask worker`", *memory, 0.6, "MB")


def drive(python, *arguments):
    done = subprocess.run([python, DRIVER, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def task_rate(rounds):
    def rate(ours):
        with node(ours, None) as (_, address, _):
            return drive(sys.executable, "rate", address, os.cpu_count())

    sides = in_turn(rounds, lambda: rate(True), lambda: rate(False))
    yield Row("pure-Python tasks, default node", "amlhpc's one process", *sides, 1.7, "a minute", True)


@contextmanager
def repeating(work, cluster, **variables):
    """Yields a function that has a live cluster do the work once more, and returns the time."""
    command = [sys.executable, DRIVER, work, cluster]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=os.environ | variables, **pipes) as driver:

        def once():
            print(file=driver.stdin, flush=True)
            return float(driver.stdout.readline())

        yield once
        driver.communicate()


def paired(rounds, ours, theirs):
    """The machine's speed drifts by a tenth in seconds, so two live clusters take turns."""
    times = [], []
    for _ in range(rounds):
        with private_machine(), ours() as our_turn, theirs() as their_turn:
            for side, measured in zip(times, in_turn(TURNS, our_turn, their_turn), strict=True):
                side += measured
    return times


def overhead(rounds):
    for work, title, target in (
        ("flights", "the flights example", 1.03),
        ("rechunk", "an array rechunk", 1.05),
    ):
        sides = paired(rounds, partial(repeating, work, "amldask"), partial(repeating, work, "local"))
        yield Row(title, "`LocalCluster` with TLS", *sides, target)


def first_result(rounds):
    def run(python, cluster):
        with private_machine():
            began = time.time()
            return drive(python, "first", cluster) - began

    sides = in_turn(rounds, lambda: run(sys.executable, "amldask"), lambda: run(PEERS / "python", "jobqueue"))
    yield Row("nothing to first result, two nodes", "dask-jobqueue", *sides, 1.0)


def start_up(rounds):
    with private_machine():
        for arguments in ("--list", "--help pool-up", "render --scheduler tcp://10.0.1.4:8786"):
            words = arguments.split()
            sides = in_turn(
                rounds, lambda w=words: timed(BIN / "amldask", *w), lambda: timed(BIN / "invoke", "--version")
            )
            yield Row(f"`{words[0]}`", "`invoke --version`", *sides, 4)


ALL = {
    each.__name__: each for each in (pool_up, down, node_start, task_rate, overhead, first_result, start_up)
}
