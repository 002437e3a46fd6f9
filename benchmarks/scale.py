"""Up to 64 nodes x 32 workers against the real scheduler and commands, with `fleet` for the nodes.

    python -m benchmarks.scale [NODES ...]

Our share of the scheduler's CPU time is sampled: a sample is ours if any of our code is on the stack,
except a method that only passes its call on to Dask.
"""

import json
import subprocess
import sys
import time

from amldask import connect
from amldask.control.tls import key_path
from benchmarks import setting
from tests.support import ROOT, Cli, scheduler_process, until

PROCESSES, IDLE_SECONDS = 32, 30
PASSING_ON = ("RawListener._handle_stream", "RawListener.serve_secure", "HookedScheduler._handle_comm")
amldask = Cli()


def start_sampling(dask_scheduler):
    import signal

    samples = dask_scheduler.samples = {"ours": 0, "all": 0}

    def sample(number, frame):
        samples["all"] += 1
        innermost, top = True, frame
        while frame:
            path = frame.f_code.co_filename
            is_ours = "/amldask/" in path and frame.f_code.co_name not in ("main", "<module>")
            passes_on = path.endswith(("server.py", "listener.py")) or frame.f_code.co_qualname in PASSING_ON
            is_in_tls = path.endswith("openssl.py") and frame is not top
            if is_ours and (innermost or not passes_on) and not is_in_tls:
                samples["ours"] += 1
                return
            if "/distributed/scheduler.py" in path and frame.f_code.co_name in (
                "add_worker",
                "remove_worker",
            ):
                return
            innermost, frame = innermost and "/distributed/" not in path, frame.f_back

    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)


def hold_a_result(dask_scheduler):
    """An idle session costs more to watch while it holds something."""
    dask_scheduler.update_data(
        who_has={"held": [next(iter(dask_scheduler.workers))]}, nbytes={"held": 1}, client="keeper"
    )


def state_bytes(dask_scheduler):
    """All that our state holds, short of Dask's own objects."""
    import gc
    import sys

    seen, todo, total = set(), [dask_scheduler.session], 0
    plain = (dict, list, set, tuple, str, float, int)
    while todo:
        item = todo.pop()
        if id(item) not in seen and (isinstance(item, plain) or type(item).__module__.startswith("amldask")):
            seen.add(id(item))
            total += sys.getsizeof(item)
            todo += gc.get_referents(item)
    return total


def measure(nodes):
    workers = nodes * PROCESSES
    with setting.private_machine(azure=True) as azure:
        amldask("scheduler-up", "--session", "s", "--budget", "1000node-hours")
        scheduler, client = scheduler_process(), connect()
        client.run_on_scheduler(start_sampling)

        def cpu():
            samples = client.run_on_scheduler(lambda dask_scheduler: dict(dask_scheduler.samples))
            return sum(scheduler.cpu_times()[:2]), samples["ours"], samples["all"]

        def spent(before):
            total, ours, every = (new - old for new, old in zip(cpu(), before, strict=True))
            return total * ours / max(every, 1), total

        shape = ["--pool", "big", "--nworkers", PROCESSES, "--nthreads", 1]
        waiting = amldask.start("pool-up", *shape, "--nodes", nodes, "--at-least", nodes, "--json")
        until(lambda: len(azure.jobs) == nodes)
        before, began = cpu(), time.perf_counter()
        names = [client.scheduler.address, client.scheduler_info()["id"], "s", "big", str(PROCESSES)]
        fleet = [
            sys.executable,
            "-m",
            "benchmarks.fleet",
            key_path("s"),
            *names,
            *(f"{job}:1" for job in azure.jobs),
        ]
        subprocess.Popen(fleet, cwd=ROOT, stderr=subprocess.DEVNULL)
        output, errors = waiting.communicate()
        assert waiting.returncode == 0 and json.loads(output)["workers"] == workers, errors
        joining, join_cpu = time.perf_counter() - began, spent(before)

        amldask("pool-up", *shape, "--min-nodes", nodes, "--max-nodes", nodes)
        client.run_on_scheduler(hold_a_result)
        before = cpu()
        time.sleep(IDLE_SECONDS)
        idle_cpu = spent(before)
        began = time.perf_counter()
        assert amldask.json("status")["sessions"][0]["pools"][0]["workers"] == workers
        status = time.perf_counter() - began
        seen = client.run_on_scheduler(
            lambda dask_scheduler: [
                (len(view.nodes), view.slots)
                for view in dask_scheduler.handlers[
                    "amldask_snapshot"
                ].__self__.reconciler.autoscaler.loads.values()
            ]
        )
        assert seen == [(nodes, PROCESSES)] and len(azure.jobs) == nodes
        state, memory = client.run_on_scheduler(state_bytes), scheduler.memory_info().rss
        files = scheduler.num_fds()
        client.close()
        began = time.perf_counter()
        assert len(amldask.json("down")["ended"]) == nodes and not azure.live_jobs()
        return [
            f"{workers:,}",
            f"{joining:.0f} s",
            "{:.2f} of {:.1f} s".format(*join_cpu),
            "{:.1%} of {:.0%}".format(*(seconds / IDLE_SECONDS for seconds in idle_cpu)),
            f"{state / 1e6:.2f} of {memory / 1e6:.0f} MB",
            f"{files:,}",
            f"{status:.1f} s",
            f"{time.perf_counter() - began:.1f} s",
        ]


def main():
    setting.isolate()
    print("| Workers | All joined | CPU to join, ours of all | One core while idle, ours of all", end="")
    print(" | Memory, ours of all | Open files | `status` | `down` |\n|-|-|-|-|-|-|-|-|")
    for nodes in map(int, sys.argv[1:] or (6, 16, 32, 64)):
        print("|", " | ".join(measure(nodes)), "|", flush=True)


if __name__ == "__main__":
    main()
