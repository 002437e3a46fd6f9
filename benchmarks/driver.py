"""The user's side of a comparison. It runs in our Python or the peers', and prints one figure."""

import os
import runpy
import sys
import time
from pathlib import Path

#: Seconds for both workers to join.
JOIN_TIME = 30
#: With OpenSSL 3.2 or later, a LocalCluster with TLS loses connections without it.
OPENSSL_FIX = "from amldask.node.openssl import isolate_errors\nisolate_errors()"


def two_workers(kind):
    if kind == "amldask":
        from amldask import AMLCluster

        return AMLCluster(nodes=2, nworkers=1, nthreads=1, quiet=True)
    if kind == "local":
        from distributed import LocalCluster

        exec(OPENSSL_FIX)
        has_tls = os.environ.get("AMLDASK_TLS") != "off"  # As the other side has.
        place = {"host": "127.0.0.1", "dashboard_address": None, "security": has_tls or None}
        return LocalCluster(n_workers=2, threads_per_worker=1, preload=[OPENSSL_FIX], **place)
    from dask_jobqueue.local import LocalCluster

    return LocalCluster(n_workers=2, cores=1, memory="4GB", scheduler_options={"host": "127.0.0.1"})


def first(kind):
    """The time of day at which both nodes have joined and a result is back."""
    with two_workers(kind) as cluster, cluster.get_client() as client:
        client.wait_for_workers(2, timeout=JOIN_TIME)
        assert client.submit(abs, -1).result() == 1
        return time.time()


def rate(address, threads):
    from distributed import Client

    def count(seed):
        return sum(number * number % 7 for number in range(seed, seed + 1_000_000))

    with Client(address) as client:
        while sum(client.nthreads().values()) < int(threads):
            time.sleep(0.05)
        client.gather(client.map(count, range(4)))
        began = time.perf_counter()
        client.gather(client.map(count, range(100, 160)))
        return 60 * 60 / (time.perf_counter() - began)


def repeated(kind, work):
    """Does the work once for each line of input, and prints how long it took."""
    with two_workers(kind) as cluster, cluster.get_client() as client:
        client.wait_for_workers(2, timeout=JOIN_TIME)
        for _ in sys.stdin:
            began = time.perf_counter()
            work(client)
            seconds = time.perf_counter() - began
            while client.who_has():  # So that no round reuses the last one's results.
                time.sleep(0.02)
            print(seconds, flush=True)


def flights(kind):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "flights.py"))
    tables = example["load"]()
    return repeated(kind, lambda client: example["on_cluster"](client, *tables))


def rechunk(kind):
    import dask.array as da

    def work(client):
        rows = da.random.default_rng().random((6000, 6000), chunks=(300, 6000))
        return rows.rechunk((6000, 300), method="p2p").sum().compute()

    return repeated(kind, work)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
