"""What a session's own figures suggest for the next one. Each sentence gives the figure that it rests on."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from amldask.model.job import Job
from amldask.model.words import count, duration
from amldask.store.timeline import Stretch

#: Shares of a worker's memory limit: at which Dask starts to spill to disk, and at which it pauses.
SPILL, PAUSE = 0.6, 0.8
#: Shares of a pool's node-hours that are worth a remark: with no task at all, and with every thread busy.
IDLE, FULL = 0.5, 0.8
#: Seconds with no task that no setting could have saved, as a node takes about that long to come back.
BRIEF = 300.0


def advise(jobs: Collection[Job], stretches: Sequence[Stretch]) -> list[str]:
    pools = dict.fromkeys(name for stretch in stretches for name in stretch.pools)
    advice = [sentence for pool in pools for sentence in _for_pool(pool, stretches)]
    if evicted := [job for job in jobs if job.reason == "eviction"]:
        advice.append(
            f"Evictions ended {count(len(evicted), 'job')}, and with that any work in progress there. "
            "Dedicated nodes are not evicted."
        )
    if not stretches:
        return [*advice, "No load was measured, so there is no advice on sizes."]
    return advice or ["These figures suggest no change."]


def _for_pool(pool: str, stretches: Sequence[Stretch]) -> Iterator[str]:
    loads = [(each.end - each.start, each.pools[pool]) for each in stretches if pool in each.pools]
    nodes, total = max(load.nodes for _, load in loads), sum(seconds * load.nodes for seconds, load in loads)
    work, memory = max(load.work_nodes for _, load in loads), max(load.memory_nodes for _, load in loads)
    fullest = max(load.memory_share for _, load in loads)
    idle = [(seconds, load) for seconds, load in loads if not load.work_nodes]
    idle_share = sum(seconds * load.nodes for seconds, load in idle) / total
    full = sum(s * load.nodes for s, load in loads if load.busy_threads > 0.95 * load.threads) / total
    needed = max(math.ceil(work - 0.01), math.ceil(memory / SPILL), 1)
    if not work:
        yield f"No task was seen on pool {pool}, so it may not have been needed."
    elif needed < nodes and fullest < PAUSE:
        yield (
            f"For pool {pool}, {count(needed, 'node')} would have done, not {nodes}: at their peaks, its "
            f"tasks filled {work:.1f} nodes and its memory {memory:.1f}."
        )
    if work and idle_share > IDLE and (seconds := sum(seconds for seconds, _ in idle)) > BRIEF:
        yield (
            f"Pool {pool} had no task for {duration(seconds)}, {idle_share:.0%} of its node-hours. With "
            "--sleep-after it would keep its results and release its nodes; with --max-nodes it would "
            "scale with the work."
        )
    if full > FULL:
        yield f"Pool {pool} had every thread busy for {full:.0%} of its node-hours. More nodes may be faster."
    if fullest >= PAUSE:
        yield (
            f"A worker of pool {pool} reached {fullest:.0%} of its memory limit, and Dask pauses one at "
            f"{PAUSE:.0%}. Use smaller chunks, fewer workers on each node (--nworkers), or a larger VM size."
        )
