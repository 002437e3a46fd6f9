"""Ending a pool with real workers, whose memory is limited and whose command may die."""

import os
import textwrap
import time
from pathlib import Path

import pytest
from distributed import wait

from amldask import connect
from amldask.store import record
from tests.support import session_status, until

BULKY = """
    class Bulky:
        def __init__(self, number):
            self.content = bytes([number]) * (60 * 2**20)
"""


@pytest.mark.parametrize("keep_limit", [pytest.param("off", marks=pytest.mark.slow), "2GB"])
def test_ending_a_pool_never_harms_the_one_that_stays(task, keep_limit):
    """Dask counts each of these objects as 48 bytes, and the worker that stays has room for one or two."""
    task(
        "pool-up", "--pool", "small", "--nworkers", 1, "--memory-limit", "350MiB", "--keep-limit", keep_limit
    )
    names = {"__name__": "a_notebook"}
    exec(textwrap.dedent(BULKY), names)
    with connect() as client:
        (scattered,) = client.scatter(["precious"])
        process = client.run(os.getpid)
        task("pool-up", "--pool", "big", "--nworkers", 1)
        bulky = client.map(names["Bulky"], range(7), resources={"pool-big": 1})
        wait(bulky)

        done = task("down", "--pool", "big", code=1 if keep_limit == "off" else 0)

        assert ("Nothing was ended" if keep_limit == "off" else "Kept on the scheduler's") in done.stderr
        assert client.run(os.getpid, workers=list(process)) == process
        assert scattered.result() == "precious"
        assert [future.result().content[-1] for future in bulky] == list(range(7))
        assert ("are discarded" in task("down").stderr) == (keep_limit != "off")


def test_a_command_that_is_killed_while_it_ends_a_pool_leaves_nothing_half_done(task):
    task("pool-up", "--nworkers", 1, "--keep-limit", "off")
    release = Path("release").absolute()

    def hold():
        while not release.exists():
            time.sleep(0.05)

    with connect() as client:
        running = client.submit(hold)
        until(lambda: any(client.processing().values()))
        ending = task.start("down", "--pool", "cpu")
        until(lambda: session_status(task)["pools"][0]["state"] == "ending")
        ending.kill()
        release.touch()

        until(lambda: session_status(task)["pools"][0]["state"] == "running")
        assert running.result() is None and client.submit(abs, -1).result() == 1
        assert record.read(session_status(task)["session"]).pools["cpu"].phase == "active"
