"""From a standalone job's command to its script's first result: python -m benchmarks.standalone [ROUNDS]"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import yaml

from benchmarks import setting
from benchmarks.peers import amldask, in_turn
from tests.support import BIN, command_of, free_port, write

SCRIPT = """
    from distributed import Client
    client = Client()
    client.wait_for_workers(2)
    print("result", client.submit(abs, -1).result())
"""
PLAIN = """
    export DASK_SCHEDULER_ADDRESS=tcp://$MASTER_ADDR:$MASTER_PORT PYTHONUNBUFFERED=1
    worker="dask worker $DASK_SCHEDULER_ADDRESS --host 127.0.0.1 --nworkers 1 --nthreads 1 --no-dashboard"
    [ "$RANK" = 0 ] || exec $worker
    dask scheduler --host $MASTER_ADDR --port $MASTER_PORT --no-dashboard --dashboard-address 127.0.0.1:0 &
    $worker &
    python script.py
"""


def first_result(command, variables):
    """Two nodes, started at the same moment in the job's code folder."""
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    variables = os.environ | variables | launch | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    began = time.perf_counter()
    nodes = [
        subprocess.Popen(["sh", "-c", command], env=variables | {"RANK": rank}, cwd="job-code", **pipes)
        for rank in "01"
    ]
    assert any(b"result 1" in line for line in nodes[0].stdout)
    seconds = time.perf_counter() - began
    for node in nodes:
        with suppress(ProcessLookupError), node:
            os.killpg(node.pid, signal.SIGKILL)
    shutil.rmtree("job-code/outputs", ignore_errors=True)
    return seconds


def main(rounds=11):
    setting.isolate()
    with setting.private_machine():
        flags = ("--nodes", 2, "--nworkers", 1, "--nthreads", 1, "--output", "job.yaml")
        amldask("render", "--standalone", write("script.py", SCRIPT), *flags)
        job = yaml.safe_load(Path("job.yaml").read_text())
        sides = in_turn(
            int(rounds),
            lambda: first_result(command_of(job), job["environment_variables"]),
            lambda: first_result(PLAIN, {}),
        )
    for name, times in zip(("amldask", "a shell"), sides, strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})")
    print(f"Ratio: {statistics.median(sides[0]) / statistics.median(sides[1]):.2f}x, for at most 0.8x")


if __name__ == "__main__":
    main(*sys.argv[1:])
