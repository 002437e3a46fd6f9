"""`python -m benchmarks.manager`: DaskManager against a bare `client.map`, and with items that hang.

Prints the table in docs/performance.md. Exits 1 if a result is wrong or missing.
"""

from __future__ import annotations

import argparse
import ctypes
import logging
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from tests import guard

ITEM_SECONDS = 0.010
DATA_BYTES = 50 * 10**6
HANG_EVERY = 100
ITEM_TIMEOUT = 1.0
TARGET = 1.2


def load_data() -> bytes:
    return os.urandom(DATA_BYTES)


def work(item: int) -> int:
    """Counts CPU time, so that whatever else uses the core makes it take longer."""
    end = time.thread_time() + ITEM_SECONDS
    while time.thread_time() < end:
        sum(range(1000))
    return item * 2


def work_with_data(item: int, data: bytes) -> int:
    assert len(data) == DATA_BYTES
    return work(item)


def work_or_hang(item: int, data: bytes) -> int:
    while hangs(item):
        ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL.
    return work_with_data(item, data)


def hangs(item: int) -> bool:
    return item % HANG_EVERY == HANG_EVERY // 2


def timed(run: Callable[[], list[Any]], expected: list[Any]) -> float:
    start = time.perf_counter()
    results = run()
    seconds = time.perf_counter() - start
    if wrong := sum(result != right for result, right in zip(results, expected, strict=True)):
        raise SystemExit(f"{wrong} results are wrong or missing.")
    return seconds


def row(label: str, values: list[float], unit: str) -> None:
    print(f"| {label} | {median(values):.2f}{unit} | {min(values):.2f}-{max(values):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.manager", description=__doc__)
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    guard.install()
    from distributed import Client

    from amldask import DaskManager

    logging.getLogger("amldask.manager").setLevel(logging.CRITICAL)
    items = range(options.items)
    every = [item * 2 for item in items]
    others = [None if hangs(item) else item * 2 for item in items]
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        Client(n_workers=options.workers, threads_per_worker=1, **here) as client,
        DaskManager(client) as manager,
    ):
        manager.register(load_data)
        bare, managed = [], []
        for _ in range(options.repeats):  # In turn, so that a change in the machine's load reaches both.
            bare.append(timed(lambda: client.gather(client.map(work, items, pure=False)), every))
            while any(client.has_what().values()):
                time.sleep(0.05)
            managed.append(timed(lambda: manager.map(work_with_data, items, using=[load_data]), every))
        print(
            f"| {options.items:,} items, {options.workers} workers, {options.repeats} runs | Median | Range |"
        )
        print("|-|-|-|")
        row("bare `client.map`, no data", bare, " s")
        row("`manager.map`, 50 MB registered", managed, " s")
        row(f"ratio (target: at most {TARGET})", [m / b for m, b in zip(managed, bare, strict=True)], "x")

        def with_hangs() -> list[Any]:
            return manager.map(work_or_hang, items, using=[load_data], item_timeout=ITEM_TIMEOUT)

        hanging = [timed(with_hangs, others) for _ in range(options.repeats)]
        hung = others.count(None)
        label = (
            f"{hung} items hang, `item_timeout={ITEM_TIMEOUT:g}`; the other {len(items) - hung:,} all arrive"
        )
        row(label, hanging, " s")


if __name__ == "__main__":
    main()
