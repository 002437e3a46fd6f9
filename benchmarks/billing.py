"""How long a job bills after each kind of failure, with real nodes, the stand-in and default timeouts.

    python -m benchmarks.billing

The cases run side by side, each in a process and network namespace of its own, and take about seven minutes.
Cutting the network needs nftables.
"""

import signal
import subprocess
import sys
import time

from amldask import connect
from benchmarks import setting
from tests import guard
from tests.support import ROOT, Cli, kill, scheduler_process, until, write

amldask = Cli()
#: The limits that a user sets are scaled down to this many seconds, and the time past them is reported.
LIMIT = 120


def up(*flags):
    amldask("pool-up", "--nworkers", 1, "--nthreads", 1, *flags)


def scheduler_killed(azure):
    up()
    kill(scheduler_process())


def scheduler_frozen(azure):
    up()
    scheduler_process().send_signal(signal.SIGSTOP)


def network_cut(azure):
    up()
    chain = "type filter hook input priority 0; tcp dport 8786 drop; tcp sport 8786 drop;"
    rules = f"table ip cut {{ chain incoming {{ {chain} }}; }}"
    subprocess.run(["nft", rules], check=True)


def job_starts_after_its_scheduler_died(azure):
    azure.hold = True
    up("--no-wait")
    kill(scheduler_process())
    azure.hold = False


def job_finds_another_scheduler(azure):
    azure.hold = True
    up("--no-wait")
    kill(scheduler_process())
    amldask("scheduler-up", "--backend", "local", "--session", "later")
    azure.hold = False


def node_cannot_start(azure):
    up("--no-wait", "--local-directory", write("a-file", "").absolute())


def all_workers_close(azure):
    up()
    with connect() as client:
        client.retire_workers(list(client.nthreads()))


def idle_limit(azure):
    up("--idle-timeout", LIMIT)
    return time.time() + LIMIT


def lifetime(azure):
    up("--lifetime", LIMIT)
    return next(iter(azure.jobs.values())).created + LIMIT


def budget(azure):
    up("--budget", f"{LIMIT / 3600:.6f}node-hours")
    return next(iter(azure.jobs.values())).created + LIMIT


def scheduler_busy_for_a_minute(azure):
    """This one must lose nothing, and is then ended by hand."""
    up()
    with connect() as client:
        future = client.scatter("kept")
        client.run_on_scheduler(lambda: time.sleep(60))
        time.sleep(10)
        assert future.result() == "kept" and len(client.nthreads()) == 1
    began = time.time()
    amldask("down")
    return began


CASES = {
    case.__name__: case
    for case in (
        *(scheduler_killed, scheduler_frozen, network_cut, job_starts_after_its_scheduler_died),
        *(job_finds_another_scheduler, node_cannot_start, all_workers_close, idle_limit, lifetime, budget),
        scheduler_busy_for_a_minute,
    )
}


def measure(name):
    assert guard.install(), "This needs a network namespace of its own."
    with setting.private_machine(azure=True) as azure:
        azure.run_jobs = True
        began = CASES[name](azure) or time.time()
        azure.signed_out = True
        until(lambda: not azure.live_jobs(), 900)
        (job,) = azure.jobs.values()
        print(
            f"{name.replace('_', ' ')}: {time.time() - began:.0f} s, {job.status}, exit {job.exit_codes()}",
            flush=True,
        )


def main():
    running = []
    for name in CASES:
        running.append(subprocess.Popen([sys.executable, "-m", "benchmarks.billing", name], cwd=ROOT))
        time.sleep(12)  # So that they do not slow each other's start.
    sys.exit(max(process.wait() for process in running))


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
