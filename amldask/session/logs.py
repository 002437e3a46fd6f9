"""The logs of a session's scheduler, script and nodes, whether they still run or not."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial

from amldask.backends.base import BUILD_LOG
from amldask.concurrency import checked, in_parallel
from amldask.control import process
from amldask.errors import AmlDaskError, printable
from amldask.model.job import ABSENT, UNKNOWN
from amldask.session.session import Session
from amldask.store import files

RUN_LOG = "run.log"
#: A line longer than this is shown before its end has come.
LONGEST_LINE = 2**16

#: Gives a log's bytes from an offset on.
Source = Callable[[int], Iterator[bytes]]


class Reader:
    """Reads a log piece by piece, and each time only what has been added."""

    def __init__(self) -> None:
        self.offset, self._rest = 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, source: Source, last: bool = True) -> Iterator[str]:
        """Whole lines, so that no credential is split. Only the `last` read gives an unfinished one."""
        for piece in source(self.offset):
            self.offset += len(piece)
            text = self._rest + self._decoder.decode(piece)
            cut = len(text) if len(text) > LONGEST_LINE and "\n" not in text else text.rfind("\n") + 1
            self._rest = text[cut:]
            yield printable(text[:cut])
        if last:
            yield printable(self._rest)


def whole(sources: dict[str, Source]) -> dict[str, str]:
    texts = in_parallel(lambda source: "".join(Reader().read(source)), sources.values())
    return dict(zip(sources, map(checked, texts), strict=True))


def own_logs(session: Session) -> dict[str, Source]:
    """The scheduler's, and the output of `run --detach`."""
    folder = files.session_folder(session.name)
    paths = {"scheduler": folder / process.LOG, "run": folder / RUN_LOG} if session.record else {}
    return {name: partial(files.read_from, path) for name, path in paths.items() if path.exists()}


def choose_nodes(session: Session, pool: str | None, node: str | None) -> tuple[list[str], int | None]:
    """The jobs and the rank that --pool and --node name."""
    jobs = sorted(
        (job for job in session.jobs.values() if job.status not in (UNKNOWN, ABSENT)),
        key=lambda j: j.submitted,
    )
    if not jobs:
        raise session.error or AmlDaskError(f"Session {session.name} has had no job, so no node has a log.")
    if not (names := [job.name for job in jobs if pool is None or job.is_in(pool)]):
        pools = ", ".join(sorted({job.pool for job in jobs}))
        raise AmlDaskError(f"Session {session.name} has had no pool {pool}; it has had {pools}.")
    if node is None or node == "all" or node.isdecimal():
        return names, int(node) if node and node.isdecimal() else None
    for name in names:
        if found := re.fullmatch(rf"(?:.*-)?{re.escape(name)}(?:[:/-](\d+)(?:-\d+)?)?", node):
            return [name], int(found[1]) if found[1] else None
    raise AmlDaskError(
        f"Session {session.name} has no node {node!r}. Give a rank, JOB, JOB:RANK or all; its latest "
        f"jobs are {', '.join(names[-5:])}."
    )


def node_logs(session: Session, names: list[str], rank: int | None) -> dict[str, Source]:
    """By JOB:RANK. A job whose nodes have no log shows that of its image build, as JOB:build."""
    found = {}
    for name, places in zip(
        names, map(checked, in_parallel(session.backend.log_files, names, 1)), strict=True
    ):
        for each, place in places.items():
            if each == str(rank) or (len(places) == 1 if each == BUILD_LOG else rank is None):
                found[f"{name}:{each}"] = partial(session.backend.read_log, place)
    return dict(found)
