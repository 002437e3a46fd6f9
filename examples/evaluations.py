"""Scores candidate regular expressions against a corpus. One never finishes and one does not compile.

The first hangs inside `re`'s native code, holding the GIL, so that only a restart frees its worker.

    python examples/evaluations.py            # on two processes of this machine
    python examples/evaluations.py SESSION    # on a session that `pool-up` started
"""

import logging
import re
import sys
from random import Random

from distributed import Client

import amldask

PATTERNS = [r"\d+", r"^(a+)+$", r"[aeiou]{3}", r"(unclosed", r"^\w+!$", r"(\w)\1\1"]


def load_corpus():
    """Runs once in each worker process. A real one would read a file or a storage account."""
    rng = Random(0)
    return ["".join(rng.choices("abcdefghij01", k=12)) for _ in range(20_000)] + ["a" * 64 + "!"]


def count_matches(pattern, corpus):
    compiled = re.compile(pattern)
    return sum(1 for line in corpus if compiled.search(line))


def make_client():
    if len(sys.argv) > 1:
        return amldask.connect(sys.argv[1])
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, silence_logs=logging.ERROR, **here)


def main():
    with make_client() as client, amldask.DaskManager(client) as manager:
        corpus = manager.register(load_corpus)
        counts = manager.map(count_matches, PATTERNS, using=[load_corpus], item_timeout=2, describe=str)
        for pattern, count in zip(PATTERNS, counts, strict=True):
            print(f"{pattern:12}", "no result" if count is None else f"{count:,} of {len(corpus):,} lines")
        finished = sum(count is not None for count in counts)
        print(f"{finished} of {len(PATTERNS)} patterns gave a result; {manager.num_workers} workers are up.")


if __name__ == "__main__":
    main()
