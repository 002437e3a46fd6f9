"""Watches a node's workers and its script for signs of life, beyond what Dask itself does.

The launcher looks from outside, so a task that holds the interpreter's lock changes nothing.
"""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Callable, Container, Iterable  # noqa: UP035

from . import connections

#: Seconds between looks.
INTERVAL = 5.0
#: For each thing that is counted, how much is next to none: in a second, and once on top of that.
NEXT_TO_NONE = {
    "processor": (0.002, 0.02),
    "dask's processor": (0.25, 0.5),
    "written": (0.0, 0.0),
    "read": (200.0, 2000.0),
    "network": (50.0, 500.0),
}
#: The same for a GPU, in per cent.
IDLE_GPU = 2


def mark_as_dasks(threads: Iterable[int]) -> None:
    """Names these threads of this process. Each has its own id in it, as new threads inherit a name."""
    for thread in threads:
        with suppress(OSError):
            Path(f"/proc/self/task/{thread}/comm").write_text(f"dask-{thread}")


class Life:
    def __init__(
        self, processes: Callable[[], dict[int, bool]], ports: Container[int], has_gpus: bool
    ) -> None:
        """`processes` gives each one's id, and whether its first thread is Dask's. `ports` are Dask's."""
        self.processes, self.ports, self.has_gpus = processes, ports, has_gpus
        self._lock = threading.Lock()
        self._looked = self._alive = time.monotonic()
        #: By process and kind: its count at the last look, and how far it is above next to none.
        self._counts: dict[tuple[int, str], tuple[float, float]] = {}
        self._carried: dict[int, int] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await self.quiet()

    async def quiet(self) -> float:
        """Seconds since the last sign of life."""
        return await asyncio.to_thread(self._look)

    def _look(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._has_used_more(now - self._looked) or (self.has_gpus and _uses_gpu()):
                self._alive = now
            self._looked = now
            return now - self._alive

    def _has_used_more(self, seconds: float) -> bool:
        known = {inode: found for inode, found in connections.by_inode().items() if self._is_own(found)}
        before, self._counts, is_alive = self._counts, {}, False
        children = _children()
        for first, is_dasks in self.processes().items():
            family = _family(first, children)
            used = _used(family, first if is_dasks else None)
            sockets = known.keys() & _sockets(family) if known else ()
            carried = sum(known[inode].carried - self._carried.get(inode, 0) for inode in sockets)
            used["network"] = before.get((first, "network"), (0, 0))[0] + carried
            for kind, (rate, once) in NEXT_TO_NONE.items():
                last, excess = before.get((first, kind), (0, 0))
                excess = max(excess + used[kind] - last - rate * seconds, 0)
                is_alive = is_alive or excess > once
                self._counts[first, kind] = used[kind], 0 if excess > once else excess
        self._carried = {inode: found.carried for inode, found in known.items()}
        return is_alive

    def _is_own(self, connection: connections.Connection) -> bool:
        return connection.local_port not in self.ports and connection.remote_port not in self.ports


def _children() -> dict[int, list[int]]:
    import psutil

    found = defaultdict(list)
    for process in psutil.pids():
        with suppress(OSError, IndexError):
            found[int(_fields(process)[1])].append(process)
    return found


def _family(first: int, children: dict[int, list[int]]) -> list[int]:
    family = [first]
    for process in family:
        family += children.get(process, ())
    return family


def _fields(process: int) -> list[bytes]:
    """Of /proc/PID/stat, from the state on."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


def _used(family: list[int], dasks_thread: int | None) -> dict[str, float]:
    """What these processes and their ended children have used, with Dask's own threads apart."""
    used = dict.fromkeys(NEXT_TO_NONE, 0.0)
    for process in family:
        with suppress(OSError, IndexError):
            of_children = sum(map(int, _fields(process)[13:15])) / os.sysconf("SC_CLK_TCK")
            used["processor"] += of_children + time.clock_gettime(_clock_of(process))
            _add_transfers(used, f"/proc/{process}", 1)
            for thread in os.listdir(f"/proc/{process}/task"):
                folder = f"/proc/{process}/task/{thread}"
                with suppress(OSError):
                    if int(thread) == dasks_thread or _read(folder, "comm") == f"dask-{thread}":
                        _add_transfers(used, folder, -1)
                        seconds = int(_read(folder, "schedstat").split()[0]) / 1e9
                        used["processor"] -= seconds
                        used["dask's processor"] += seconds
    return used


def _clock_of(process: int) -> int:
    """As `clock_getcpuclockid` gives it."""
    return (~process << 3) | 2


def _add_transfers(used: dict[str, float], folder: str, sign: int) -> None:
    read, written = re.findall(r"char: (\d+)", _read(folder, "io"))
    used["read"] += sign * int(read)
    used["written"] += sign * int(written)


def _read(folder: str, name: str) -> str:
    return Path(folder, name).read_text(errors="replace").strip()


def _sockets(family: list[int]) -> set[int]:
    found = set()
    for process in family:
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{process}/fd"):
                with suppress(OSError):
                    target = os.readlink(f"/proc/{process}/fd/{descriptor}")
                    if target.startswith("socket:["):
                        found.add(int(target[8:-1]))
    return found


def _uses_gpu() -> bool:
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    try:
        shares = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return False
    return any(share.isdigit() and int(share) > IDLE_GPU for share in shares)
