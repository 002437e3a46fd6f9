"""What it costs that a node checks its tasks' use of files.

    python -m benchmarks.folder

Two pools of one stand-in node take turns. In one, a preload takes the checks out before the worker starts.
"""

import os
import tempfile
import time
from statistics import median

from amldask import connect
from benchmarks import setting
from benchmarks.keeping import row, spread
from tests import guard
from tests.support import Cli, write

amldask = Cli()
TASKS, FILES, PAIRS = 20_000, 2_000, 6
WITHOUT = """
    import sys
    def dask_setup(worker):
        sys.modules["amldask_node.folders"].Folders.install = lambda self: None
"""


def small_tasks(client, pool):
    began = time.perf_counter()
    futures = client.map(abs, range(TASKS), pure=False, resources={f"pool-{pool}": 0.01})
    assert client.gather(futures) == list(range(TASKS))
    return time.perf_counter() - began


def small_files(client, pool):
    """The median of many passes, timed on the node."""

    def read():
        with tempfile.TemporaryDirectory() as folder:
            paths, times = [os.path.join(folder, f"{number}.txt") for number in range(FILES)], []
            for path in paths:
                with open(path, "w") as file:
                    file.write("x" * 1000)
            for _ in range(25):
                began = time.perf_counter()
                for path in paths:
                    with open(path) as file:
                        file.read()
                times.append(time.perf_counter() - began)
        return median(times)

    return client.submit(read, pure=False, resources={f"pool-{pool}": 1}).result()


def main():
    with setting.private_machine(azure=True) as azure:
        azure.run_jobs = True
        amldask("pool-up", "--pool", "cpu", "--nworkers", 1)
        os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = repr([str(write("without.py", WITHOUT).absolute())])
        amldask("pool-up", "--pool", "big", "--nworkers", 1, "--nthreads", 2)
        with connect() as client:
            for pool, is_checked in (("cpu", True), ("big", False)):
                asking = client.submit(
                    lambda: hasattr(os.stat, "__wrapped__"), pure=False, resources={f"pool-{pool}": 1}
                )
                assert asking.result() == is_checked
            for work, measure in (
                (f"{TASKS:,} small tasks", small_tasks),
                (f"{FILES:,} small files", small_files),
            ):
                times = {"cpu": [], "big": []}
                for pool in [pool for pair in range(PAIRS) for pool in list(times)[:: (-1) ** pair]]:
                    times[pool].append(measure(client, pool))
                ratio = median(times["cpu"]) / median(times["big"])
                scale = 1 if measure is small_tasks else 100
                checked, bare = (spread([scale * seconds for seconds in times[pool]]) for pool in times)
                figure = f"{checked} against {bare}, {ratio:.2f}x" + (
                    "" if scale == 1 else ", for 100 passes"
                )
                row(f"{work}, beside no checks", figure, "at most 1.05x", ratio <= 1.05)


if __name__ == "__main__":
    guard.install()
    main()
