"""What it costs that nodes follow the client's code.

    python -m benchmarks.edits [submit] [reload]

It exits 1 if a result is wrong or a node is bought.
"""

import importlib
import os
import subprocess
import sys
import time
from statistics import median

from distributed import wait

from amldask import connect
from amldask.control.tls import key_path
from amldask.node.key import client_settings
from amldask.store import record
from benchmarks import setting
from benchmarks.keeping import filled, row, spread
from benchmarks.manager import timed
from tests import guard
from tests.support import Cli, scheduler_process, session_status, until, write

amldask = Cli()
MODULES, CALLS, PAIRS, ROUNDS = 200, 10_000, 10, 5
#: In a process of its own, so that the plain client has nothing of amldask's.
SUBMITTING = f"""
    import importlib, os, sys, time
    if sys.argv[1] == "ours":
        from amldask import connect
    else:
        from distributed import Client
        connect = lambda: Client(sys.argv[1])
    own = [importlib.import_module(f"own_{{number}}") for number in range({MODULES})]
    client = connect()
    assert client.submit(own[0].inc, -2).result() == -1
    began = time.perf_counter()
    futures = [client.submit(own[0].inc, number) for number in range({CALLS})]
    print(time.perf_counter() - began, flush=True)
    os._exit(0)
"""


def submit():
    """In pairs that take turns to go first, so that a change in the machine's load meets both alike."""
    with setting.private_machine():
        for number in range(MODULES):
            write(f"own_{number}.py", "def inc(x): return x + 1")
        write(".amlignore", "*\n!*.py")
        script = write("submitting.py", SUBMITTING)
        times = {"ours": [], "plain": []}
        for kind in [kind for pair in range(PAIRS) for kind in list(times)[:: (-1) ** pair]]:
            amldask("pool-up", "--nworkers", 1, "--code", ".")  # A new one, with no backlog from the last.
            session = session_status(amldask)["session"]
            where = kind if kind == "ours" else record.read(session).scheduler.address
            variables = os.environ | client_settings(str(key_path(session)))  # Both have TLS.
            times[kind].append(float(subprocess.check_output([sys.executable, script, where], env=variables)))
            scheduler_process().kill()
            amldask("down")
    ours, plain = times.values()
    ratio = median(ours) / median(plain)
    work = f"{CALLS:,} `submit` calls with {MODULES} own modules, beside a plain `Client`"
    row(work, f"{spread(ours)} against {spread(plain)}, {ratio:.2f}x", "at most 1.05x", ratio <= 1.05)


def reload():
    """Each round has new data, of which nothing is kept yet."""
    reloading, gathering, nbytes = [], [], 10**9
    with setting.private_machine(azure=True) as azure:
        azure.run_jobs = True
        amldask("pool-up", "--nodes", 2, "--nworkers", 1, "--memory-limit", "off")
        sys.path.insert(0, os.getcwd())
        write("mylib.py", "def version(): return 0")
        mylib = importlib.import_module("mylib")
        with connect() as client:
            for number in range(1, ROUNDS + 1):
                wait(
                    [client.submit(mylib.version, workers=worker, pure=False) for worker in client.nthreads()]
                )
                futures = filled(client, nbytes)
                gathering.append(timed(lambda held=futures: [sum(map(len, client.gather(held)))], [nbytes]))
                write("mylib.py", f"def version(): return {number}")
                began = time.perf_counter()
                assert client.submit(importlib.reload(mylib).version).result() == number
                reloading.append(time.perf_counter() - began)
                assert sum(client.gather(client.map(len, futures))) == nbytes and len(azure.jobs) == 1
                client.cancel(futures)
                until(
                    lambda: (
                        not client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.keeper.disk.nbytes)
                    )
                )
    ratio = median(reloading) / median(gathering)
    figure = f"{spread(reloading)} against {spread(gathering)}, {ratio:.2f}x"
    row("from a reload to the next result with 1 GB held, beside `gather`", figure, "at most 2x", ratio <= 2)


if __name__ == "__main__":
    guard.install()
    parts = {part.__name__: part for part in (submit, reload)}
    for name in sys.argv[1:] or parts:
        parts[name]()
