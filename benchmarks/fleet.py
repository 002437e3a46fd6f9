"""Protocol-level stand-ins for a job's nodes, so that one machine can show a scheduler 2,048 workers.

Each node speaks the launcher's protocol. Each worker registers with a real worker's details, listens on
its two ports, keeps its stream open and sends heartbeats. None runs a task.

    python -m benchmarks.fleet KEY ADDRESS SCHEDULER_ID SESSION POOL PROCESSES JOB:NODES ...
"""

import asyncio
import resource
import sys
import time
from contextlib import suppress
from functools import cache

from distributed import Scheduler, Worker
from distributed.comm import connect
from distributed.core import rpc
from distributed.versions import get_versions

from amldask.node.key import security


@cache
def keyed():
    return security(sys.argv[1]).get_connection_args("worker")


async def real_metrics():
    async with (
        Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
        Worker(scheduler.address, host="127.0.0.1", dashboard_address="127.0.0.1:0") as worker,
    ):
        return await worker.get_metrics()


async def worker(address, host, index, details, joined):
    places = [f"tls://{host}:{30000 + 2 * index + offset}" for offset in (0, 1)]
    for offset in (0, 1):
        await asyncio.start_server(lambda _, writer: writer.close(), host, 30000 + 2 * index + offset)
    comm = await connect(address, timeout=600, **keyed())
    own = {
        "address": places[0],
        "nanny": places[1],
        "name": f"{host}-{index}",
        "server_id": f"Worker-{host}-{index}",
    }
    await comm.write({"op": "register-worker", "reply": False, "now": time.time(), **details, **own})
    reply = await comm.read()
    joined.append(index)

    async def listen():
        with suppress(OSError):
            while True:
                await comm.read()

    listening = asyncio.ensure_future(listen())
    async with rpc(address, connection_args=keyed(), timeout=600) as scheduler:
        try:
            while not listening.done() and reply["status"] == "OK":
                await asyncio.sleep(reply["heartbeat-interval"])
                beat = {
                    "address": places[0],
                    "now": time.time(),
                    "metrics": details["metrics"],
                    "executing": {},
                }
                reply = await scheduler.heartbeat_worker(**beat)
        finally:
            comm.abort()


async def node(address, about, details, number, job, rank, nodes):
    processes, joined, dialled = about["layout"][0], [], None
    origin = {
        "scheduler": about["scheduler_id"],
        "job": job,
        "rank": rank,
        "nodes": nodes,
        "processes": processes,
    }
    details = details | {"extra": {"amldask": origin}}
    async with rpc(address, connection_args=keyed(), timeout=600) as scheduler:
        assert not await scheduler.amldask_join(job=job, rank=rank, about=about | {"nodes": nodes})
        workers = [
            asyncio.ensure_future(worker(address, f"127.0.1.{number}", i, details, joined))
            for i in range(processes)
        ]
        with suppress(OSError):
            while True:
                ready = len(joined) == processes
                state = {"ready": ready, "empty": False, "dialled": dialled, "wait": 5 if ready else 0.5}
                reply = await scheduler.amldask_watch(
                    job=job, rank=rank, scheduler_id=about["scheduler_id"], **state
                )
                if "stop" in reply:
                    break
                dialled = [reply["dial"], True] if "dial" in reply else None
        for each in workers:
            each.cancel()


async def main(address, scheduler_id, session, pool, processes, *jobs):
    resources = {f"pool-{pool}": 1}
    about = {
        "session": session,
        "pool": pool,
        "scheduler_id": scheduler_id,
        "layout": (int(processes), 1, 2**32),
    }
    about |= {"resources": resources, "warning": "", "uptime": 0, "deadline": None, "death_timeout": 300}
    details = {
        "status": "running",
        "nthreads": 1,
        "memory_limit": 2**32,
        "resources": resources,
        "services": {},
    }
    details |= {
        "local_directory": "",
        "versions": get_versions(),
        "metrics": await real_metrics(),
        "stimulus_id": "join",
    }
    sizes = {job: int(nodes) for job, _, nodes in (each.partition(":") for each in jobs)}
    places = [(job, rank, nodes) for job, nodes in sizes.items() for rank in range(nodes)]
    await asyncio.gather(
        *(node(address, about, details, number, *place) for number, place in enumerate(places, 1))
    )


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    asyncio.run(main(*sys.argv[2:]))
