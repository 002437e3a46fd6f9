"""Finds out why a job ended, when nothing of ours ended it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from amldask.backends.base import BUILD_LOG, Backend
from amldask.concurrency import in_parallel
from amldask.errors import AmlDaskError, BackendError, printable
from amldask.model.job import FINAL_STATUSES, NO_LOG, Job, Reason
from amldask.node.messages import EXIT_MARK, Exit

#: How much of a log is read, and how many of its lines are quoted.
TAIL_BYTES, TAIL_LINES = 16 * 1024, 15


def explain(backend: Backend, jobs: Iterable[Job]) -> dict[str, tuple[Reason, str]]:
    """For each job that the backend has ended, or was asked to, and that has no reason yet."""
    over = [job for job in jobs if job.active and job.status in (*FINAL_STATUSES, "CancelRequested")]
    causes = in_parallel(lambda job: _cause(backend, job), over, cost=2)
    return {job.name: why for job, why in zip(over, causes, strict=True) if not isinstance(why, AmlDaskError)}


def _cause(backend: Backend, job: Job) -> tuple[Reason, str]:
    if job.status in ("Canceled", "CancelRequested"):
        return "user", "It was cancelled outside amldask, or by its own time limit."
    said, logs = "", {}
    with suppress(BackendError):
        said = printable(backend.failure(job.name)) if job.status == "Failed" else ""
    evicted = re.search(r"(?i)pre-?empt|evict", said)
    with suppress(BackendError):
        logs = _tails(backend, job) if job.script or not evicted else {}
    if job.script and (ended := _script_cause(job, _exit(logs.get("0", "")))):
        return ended
    if evicted:
        return "eviction", said
    said = said or f"It ended as {job.status}."
    if not logs or (
        list(logs) == [BUILD_LOG] and job.mounts_project and not re.search("(?i)image|build", said)
    ):
        return "failure", f"{said} {NO_LOG}"
    if list(logs) == [BUILD_LOG]:
        return "failure", f"{said} The log of its image build ends:\n{_quoted(logs[BUILD_LOG])}"
    exits = {rank: _exit(text) for rank, text in logs.items() if rank != BUILD_LOG}
    if job.status == "Completed" and (last := next(filter(None, exits.values()), None)):
        return "lifetime" if last["reason"] == "lifetime" else "failure", printable(last["detail"])
    # A node that says it failed tells most, then the one that the scheduler lost first, then one that did
    # not get as far as the launcher, or was given no time to say why it left.
    failed = [rank for rank, last in exits.items() if last and last["code"]]
    mute = [rank for rank, last in exits.items() if not last]
    lost = [str(job.first_lost)] if str(job.first_lost) in mute else []
    suspects = failed[:1] or lost or [rank for rank in mute if "amldask: " not in logs[rank]][:1] or mute
    rank = next(iter(suspects or exits))
    if (
        job.script
        and "0" in mute
        and not any(last and last["reason"] == "failure" for last in exits.values())
    ):
        said += (
            " Its first node, with the scheduler and the script, left no reason: it or another was killed."
        )
        return "failure", f"{said} The log of node 0 ends:\n{_quoted(logs['0'])}"
    if job.nodes > 1 and not failed:
        said += (
            f" Node {rank} stopped first." if len(suspects) == 1 else " Which node stopped first is unknown."
        )
    return "failure", f"{said} The log of node {rank} ends:\n{_quoted(logs[rank])}"


def _script_cause(job: Job, first: Exit | None) -> tuple[Reason, str] | None:
    """Also gives a standalone job the exit code and the spend that its first node states."""
    if first and "seconds" in first:
        job.started, job.node_hours = None, job.nodes * first["seconds"] / 3600
        job.busy_hours = job.nodes * first.get("busy", 0) / 3600
    if first and first["reason"] == "script":
        job.exit_code = first["code"]
        return "failure" if first["code"] else "user", printable(first["detail"])
    if first and first["reason"] == "lifetime":
        return "lifetime", f"{printable(first['detail'])} Raise --lifetime or --budget."
    if first and first["reason"] == "idle":
        return "idle", printable(first["detail"])
    if job.status == "Completed":  # Its log could not be read.
        job.exit_code = 0
        return "user", f"{job.script} ended with exit code 0."
    return None


def _tails(backend: Backend, job: Job) -> dict[str, str]:
    places = backend.log_files(job.name)
    tails = in_parallel(lambda place: b"".join(backend.read_log(place, -TAIL_BYTES)), places.values())
    pairs = zip(places, tails, strict=True)
    return {name: tail.decode(errors="replace") for name, tail in pairs if isinstance(tail, bytes) and tail}


def _exit(log: str) -> Exit | None:
    with suppress(ValueError, KeyError, TypeError):
        last: Exit = json.loads(log.rpartition(EXIT_MARK)[2].partition("\n")[0])
        return last if all(last[key] is not None for key in ("code", "reason", "detail")) else None  # type: ignore[literal-required]
    return None


def _quoted(log: str) -> str:
    lines = [line for line in printable(log).strip().splitlines() if EXIT_MARK not in line]
    return "\n".join(f"  {line[:400]}" for line in lines[-TAIL_LINES:])
