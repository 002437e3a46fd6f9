"""Watches a session's pools, and stops at once, with the reason, when workers cannot come."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from amldask.errors import AmlDaskError, SchedulerError
from amldask.jobs import ceilings
from amldask.jobs.poller import Poller
from amldask.model.job import Job, State
from amldask.model.pool import Phase, Pool
from amldask.model.wishes import Wake
from amldask.model.words import Say, count, duration
from amldask.session import buying, once_each, stop, undo
from amldask.session.session import Session
from amldask.session.undo import Added
from amldask.store.files import Busy

TIMEOUT = 1800.0
#: A wait for workers that is shorter than this only looks, and wakes no pool.
BRIEF = 10.0
#: What the statuses of a job without workers mean to someone who waits, the furthest first.
STAGES = {
    "Running": "nodes are starting",
    "Queued": "queued for nodes",
    "Preparing": "preparing the image, which takes 5 to 20 minutes the first time",
}


class Watcher:
    """Asks the scheduler at every poll, and the backend only as often as its rate limits suggest."""

    def __init__(self, session: Session, say: Say) -> None:
        self.session, self.say = session, once_each(say)
        self.poller = Poller(session.backend)
        self._began = time.time()

    def pause(self) -> None:
        time.sleep(min(0.03 + (time.time() - self._began) / 20, 1))

    def poll(self) -> None:
        session = self.session
        session.look()
        if session.scheduler == "gone" or (session.scheduler_error and session.scheduler_error.gone):
            raise SchedulerError("The scheduler has ended; `amldask logs` may say why.", gone=True)
        if session.scheduler_error:
            self.say(f"Still waiting. {session.scheduler_error}")
        coming = [job for job in session.active() if not self.is_ready(job)]
        if self.poller.is_due and (coming or session.snapshot.backend_error):
            self._read(coming)
        for job in session.active():
            workers = session.snapshot.workers_of(job)
            if workers.warning:
                self.say(f"Warning: {workers.warning}")
            if workers.folder_problem:
                can = "only read" if workers.folder == "read" else "not use"
                self.say(f"Warning: tasks can {can} your folder on the file share: {workers.folder_problem}.")
            if workers.empty and workers.ready:
                self.say(
                    f"Warning: job {job.name} has {count(len(workers.empty), 'node')} with no workers left."
                )

    def _read(self, coming: list[Job]) -> None:
        session = self.session
        session.error = None
        session.learn(self.poller.poll(coming, self._began))
        if session.error:
            self.say(f"Still waiting, though the job's status is unknown. {session.error}")
        for warning in self.poller.warnings:
            self.say(f"Warning: {warning[0].lower()}{warning[1:]}")
        if any(not job.active for job in coming):
            session.look()  # The end has moved a target.
        if session.snapshot.backend_error and session.snapshot.unsent and session.hosts and not session.error:
            self._stand_in()

    def _stand_in(self) -> None:
        session = self.session
        try:
            with suppress(Busy), session.lock(0), ceilings.lock(ceilings.read(session.backend)):
                buying.stand_in(session)
        except AmlDaskError as error:
            self.say(f"Warning: {error}")

    def is_ready(self, job: Job) -> bool:
        return self.session.snapshot.workers_of(job).ready

    def reachable(self, pool: Pool) -> int:
        """The nodes that the pool has or will get, whatever the work."""
        session = self.session
        is_awake = pool.phase is not Phase.ASLEEP
        is_buying = session.hosts and is_awake and pool.key not in session.snapshot.obstacles
        have = sum(job.nodes for job in session.active(pool.name) if job.state is not State.DRAINING)
        return max(have, pool.target.minimum if is_buying or session.scheduler != "up" else 0)

    def progress(self, pool: str) -> str:
        jobs, snapshot = self.session.active(pool), self.session.snapshot
        workers = [snapshot.workers_of(job) for job in jobs]
        if processes := next((each.processes for each in workers if each.count), None):
            total = count(sum(job.nodes for job in jobs) * processes, "worker")
            return f"{sum(each.count for each in workers):,} of {total} joined"
        statuses = {job.status for job in jobs}
        return next((text for status, text in STAGES.items() if status in statuses), "submitted")

    def why_not(self, pool: str | None = None) -> str:
        """Why the pool, or the session, has no nodes coming."""
        session = self.session
        ended = [job for job in session.jobs.values() if job.ended and (pool is None or job.is_in(pool))]
        job = max(ended, key=lambda job: job.ended or 0, default=None)
        if obstacle := session.snapshot.obstacles.get((pool or (job.pool if job else "")).lower()):
            return obstacle
        if job is None:
            return "No pool has a job."
        how = "failed" if job.reason == "failure" else f"ended ({job.reason})"
        when = "" if job.joined or pool is None else " before its workers were ready"
        logs = f"amldask logs --session {session.name} --node {job.name}"
        return f"Job {job.name} {how}{when}. {job.detail}\nIts logs stay readable: {logs}"


class Size(NamedTuple):
    nodes: int
    workers: int
    jobs: list[str]


def size_of(session: Session, jobs: Collection[Job]) -> Size:
    workers = sum(session.snapshot.workers_of(job).count for job in jobs)
    return Size(sum(job.nodes for job in jobs), workers, [job.name for job in jobs])


def wait_for_pool(
    session: Session, added: Added, timeout: float | None, say: Say, show: Say, began: float | None = None
) -> Size:
    """Returns when every worker has joined and can be reached; if they do not, takes back what was added.

    `show` gets each change in the progress. The timeout counts from `began`, a `time.monotonic()`.
    """
    watcher, shown, fewest, now = Watcher(session, say), "", added.at_least or added.nodes, time.monotonic()
    deadline = max((began or now) + timeout, now + min(timeout, 2)) if timeout else float("inf")

    def take_back(reason: stop.Reason, detail: str) -> bool:
        session.backend.limit(stop.after(15))
        with session.lock(60):
            outcome = undo.take_back(session, added, say, reason, detail)
        if reason == "user" and (complaint := outcome.complaint()):
            say(complaint)
        return bool(outcome.ended or outcome.remaining)

    while True:
        watcher.poll()
        pool, jobs = session.pools[added.pool.lower()], session.active(added.pool)
        got = size_of(session, ready := list(filter(watcher.is_ready, jobs)))
        if jobs and (text := watcher.progress(pool.name)) != shown:
            show(shown := text)
        if (reachable := watcher.reachable(pool)) < fewest:
            failure = watcher.why_not(pool.name)
            take_back("failure", "Another job of its pool failed.")
            raise AmlDaskError(failure)
        if got.nodes >= min(added.nodes, reachable):
            break
        if time.monotonic() >= deadline:
            late = f"It had not joined within {duration(timeout or 0)}."
            if got.nodes >= fewest:
                coming = [job for job in jobs if job not in ready and job.lineage in added.brought]
                if complaint := stop.end_jobs(session, coming, "user", late, stop.after(15)).complaint():
                    say(complaint)
                break
            why = "; ".join([shown or "submitted", *watcher.poller.compute_errors.get(pool.name, ())])
            fate = "What this command submitted is cancelled" if take_back("user", late) else "Its jobs go on"
            raise AmlDaskError(
                f"Pool {pool.name} was not ready within {duration(timeout or 0)} ({why}). {fate}. Allow more "
                "with --timeout, or look for the cause with `amldask doctor`."
            )
        watcher.pause()
    if blocked := session.client.unreachable(got.jobs):
        take_back("failure", blocked)
        raise AmlDaskError(blocked)
    if got.nodes < added.nodes:
        say(f"Got {got.nodes} of the {count(added.nodes, 'node')} asked for; the rest have ended.")
    for note in session.snapshot.notes:
        say(f"Warning: {note}")
    return size_of(session, jobs)._replace(nodes=got.nodes) if pool.wanted.adaptive else got


def wake(session: Session, timeout: float | None) -> None:
    """To wait for workers is to need them. An adaptive pool still gets only its minimum."""
    if timeout is not None and timeout < BRIEF:
        return
    if session.hosts and any(p.phase is Phase.ASLEEP and p.target.minimum for p in session.pools.values()):
        session.wish(Wake())


def wait_for_workers(
    session: Session, wanted: int, timeout: float | None, say: Say, stopped: threading.Event, seen: set[str]
) -> int:
    """Returns how many there are, when they are enough or time is up. It raises if they cannot come.

    `seen` holds the failed jobs that are not to be raised, and gets those that are.
    """
    watcher, deadline = Watcher(session, say), time.monotonic() + (timeout or float("inf"))
    while True:
        watcher.poll()
        have = session.snapshot.worker_count
        if have >= wanted or time.monotonic() >= deadline or stopped.is_set():
            return have
        wake(session, timeout)
        pools = session.pools.values()
        for job in [job for job in session.jobs.values() if job.reason == "failure" and job.name not in seen]:
            seen.add(job.name)
            if job.may_lack_its_mount:
                continue
            if not (
                job.joined
                or (job.replaces and not any(job.lineage in pool.untried for pool in pools))
                or any(pool.wanted.adaptive and job.is_in(pool.name) for pool in pools)
            ):
                raise AmlDaskError(watcher.why_not(job.pool))
        for obstacle in filter(None, (pool.given_up for pool in pools)):
            raise AmlDaskError(obstacle)
        coming = not all(map(watcher.is_ready, session.active())) or any(
            (pool.wanted.adaptive and not pool.ended)
            or watcher.reachable(pool) > size_of(session, session.active(key)).nodes
            for key, pool in session.pools.items()
        )
        if timeout is None and session.about and not coming:
            obstacles = (
                why for key, why in session.snapshot.obstacles.items() if session.pools[key].target[1]
            )
            more = next(obstacles, f"First call scale({wanted}).")
            raise AmlDaskError(f"The session has {count(have, 'worker')} and no more are coming. {more}")
        watcher.pause()
