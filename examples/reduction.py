"""Adds 1,000 scattered numbers in pairs while the pool grows from one node to two, and shrinks again.

    python examples/reduction.py

Scattered data cannot be recomputed, so the answer is right only if shrinking loses nothing.
"""

import time
from collections import Counter

from distributed import get_task_stream

from amldask import AMLCluster

LEAVES = 1000


def add(left, right, pause):
    time.sleep(pause)
    return left + right


def main():
    with AMLCluster(nworkers=1, nthreads=1) as cluster, cluster.get_client() as client:
        began = time.monotonic()
        cluster.adapt(minimum_nodes=1, maximum_nodes=2)
        client.wait_for_workers(1)
        # No node is bought for work that would be done before it came, so make the work four times as long.
        pause = max(4 * (time.monotonic() - began), 20) / LEAVES
        sizes = [1]

        def watch(until):
            while not until():
                if (size := len(client.nthreads())) != sizes[-1]:
                    sizes.append(size)
                time.sleep(0.1)

        with get_task_stream(client) as stream:
            levels = [client.scatter(list(range(LEAVES)))]
            while len(level := levels[-1]) > 1:
                levels.append(
                    client.map(add, level[:-1:2], level[1::2], pause=pause) + level[len(level) // 2 * 2 :]
                )
            (total,) = level
            watch(until=total.done)
            watch(until=lambda: sizes[-1] == 1)
            leaves = client.gather(levels[0])

        runs = Counter(task["key"] for task in stream.data)
        print(f"Sum: {total.result()}; the leaves add up to {sum(leaves)}.")
        print(f"Nodes: {' -> '.join(map(str, sizes))}.")
        print(f"Tasks: {len(runs)}, of which {sum(number > 1 for number in runs.values())} ran twice.")


if __name__ == "__main__":
    main()
