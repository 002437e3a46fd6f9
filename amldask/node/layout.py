"""How a node is split into processes. Nodes use this at boot, and `pool-up` to say what it buys."""

from __future__ import annotations

from typing import NamedTuple

from . import dask_internals


class Layout(NamedTuple):
    processes: int
    threads: int
    #: Bytes for each process; 0 is no limit.
    memory: int


def split_node(
    cores: int, memory: int, gpus: int, nworkers: int | None, nthreads: int | None, memory_limit: int | None
) -> Layout:
    if gpus:
        processes, threads = nworkers or gpus, nthreads or 1
    elif nworkers:
        processes, threads = nworkers, nthreads or max(1, cores // nworkers)
    elif nthreads:
        processes, threads = max(1, cores // nthreads), nthreads
    else:
        processes, threads = dask_internals.usual_split(cores)
    return Layout(processes, threads, memory // processes if memory_limit is None else memory_limit)


def port_shortage(processes: int, first: int, last: int, has_scheduler: bool = False) -> str | None:
    """Why the range is too small for so many processes, if it is."""
    if 2 * processes + has_scheduler <= last - first + 1:
        return None
    scheduler = ", and one for the scheduler" if has_scheduler else ""
    return (
        f"{processes} processes need {2 * processes} ports, one for each worker and each nanny{scheduler}, "
        f"but {first}:{last} holds {last - first + 1}. Widen --worker-ports (and the NSG) or lower "
        "--nworkers."
    )
