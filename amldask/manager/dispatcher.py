"""Deals a batch's items to workers and recovers those that get stuck. It runs in the scheduler.

It travels by value, since a scheduler may lack amldask. A *lane* is one worker's part in one batch: a Dask
task, pinned to that worker, that asks for items until none is left. A worker has one lane at most, whoever
the client is. Handling an item costs the same however many workers there are; only a client's poll, ten times
a second, looks at them all.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter, deque
from contextlib import suppress
from typing import Any

import cloudpickle
from distributed import SchedulerPlugin
from distributed.utils import wait_for

from amldask.node.evaluation import PROTOCOL, kill_worker

# In seconds.
POLL = 0.1
GRACE = 0.25  # Added to an item's time when the scheduler notices its end this late.
FINISH_TIMEOUT = 1.0  # For a cancelled item to end by itself, which spares its worker a restart.
NANNY_TIMEOUT = 10.0  # For a nanny to answer.
RESTART_TIMEOUT = 60.0  # For its new worker to join.
ABANDON_TIMEOUT = 5.0  # For a worker without a nanny to show that it is not frozen.
NO_WORKER_TIMEOUT = 900.0  # For any worker to join, once all have gone. A new node takes minutes.
FIRST_WORKER_TIMEOUT = 3600.0  # For the first, whose image may have to be built.

#: Lanes that may fail on one worker, with no item to blame, before a batch stops using it.
SETBACK_LIMIT = 2
#: Lanes offered in one poll, so that the client reads results between rounds of submitting them.
INVITATIONS = 128

#: A Dask resource and its amount.
Need = tuple[str, float]


class Batch:
    def __init__(self, client: str, job: bytes, item_timeout: float | None, now: float) -> None:
        self.client, self.job, self.item_timeout = client, job, item_timeout
        #: The items that have no outcome yet, and those of them that no worker has.
        self.items: dict[int, bytes] = {}
        self.queue: deque[int] = deque()
        #: Items that ran out of memory, by the resource of a larger worker, and when that was last here.
        self.moved: dict[Need, deque[int]] = {}
        self.last_seen: dict[Need, float] = {}
        self.retried: set[int] = set()
        self.lanes: set[Lane] = set()
        self.setbacks: Counter[str] = Counter()
        self.recovering = 0
        #: How many items have come back, and the seconds that they took.
        self.returned, self.seconds = 0, 0.0
        self.had_workers, self.worker_timeout = now, FIRST_WORKER_TIMEOUT
        self.stopped, self.cause = False, ""
        #: Why the workers of these items died, where the scheduler knows.
        self.deaths: dict[int, str] = {}
        self.timer: asyncio.TimerHandle | None = None
        #: For the client's next poll: calls of `Report`'s methods, and tasks to release.
        self.news: list[tuple[Any, ...]] = []
        self.ended: list[str] = []
        self.finished = asyncio.Event()

    def tell(self, *event: Any) -> None:
        self.news.append(event)
        if self.is_done():
            self.finished.set()

    def queue_for(self, worker: Any) -> deque[int]:
        larger = (items for (name, _), items in self.moved.items() if items and name in worker.resources)
        return next(larger, self.queue)

    def is_done(self) -> bool:
        return (self.stopped or not self.items) and not self.recovering


class Lane:
    def __init__(self, batch: Batch, worker: Any) -> None:
        self.key = f"evaluate-{uuid.uuid4().hex}"
        self.batch, self.worker, self.name = batch, worker, str(worker.name)
        self.joined = self.loaded = self.leaving = False
        #: The item that it is running.
        self.index: int | None = None
        self.taken_at = 0.0
        self.timer: asyncio.TimerHandle | None = None
        #: "finishing" a cancelled item, "restarting", "abandoning", or "frozen" if that took too long.
        self.trouble = ""
        self.answered = asyncio.Event()

    def take_back(self) -> int | None:
        if self.timer:
            self.timer.cancel()
        index, self.index = self.index, None
        return index


def _seat(worker: Any) -> str:
    """What stays the same when a worker restarts. Its address may or may not."""
    return worker.nanny or worker.address


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(asyncio.TimeoutError):
        await wait_for(event.wait(), seconds)
    return event.is_set()


class Dispatcher(SchedulerPlugin):
    def start(self, scheduler: Any) -> None:  # type: ignore[override]  # Dask takes either kind.
        self.scheduler = scheduler
        self.loop = asyncio.get_running_loop()
        self.batches: dict[str, Batch] = {}
        self.lanes: dict[str, Lane] = {}
        self.lane_at: dict[str, Lane] = {}
        #: By nanny, set when its next worker joins.
        self.returns: dict[str, asyncio.Event] = {}
        self.recoveries: set[asyncio.Task[None]] = set()
        for handler in (self.census, self.open, self.add, self.poll, self.discard, self.join, self.exchange):
            scheduler.handlers[f"{PROTOCOL}_{handler.__name__}"] = handler

    def backlog(self) -> list[tuple[int, list[float], float | None]]:
        """For an autoscaler, of each batch: items waiting, how long those running have, and the mean."""
        now = self.loop.time()
        return [
            (
                len(batch.queue),
                [now - lane.taken_at for lane in batch.lanes if lane.index is not None],
                batch.seconds / batch.returned if batch.returned else None,
            )
            for batch in self.batches.values()
            if not batch.stopped
        ]

    def moved(self) -> list[tuple[Need, int]]:
        """For an autoscaler: the items that wait for larger workers."""
        moved = (each for batch in self.batches.values() if not batch.stopped for each in batch.moved.items())
        return [(need, len(items)) for need, items in moved if items]

    def give_up(self, why: str) -> None:
        """For a session that can get no node."""
        for batch in self.batches.values():
            self._stop(batch, "deserted", why)

    # Requests from clients

    def census(self) -> tuple[list[str], int]:
        """The workers that should answer a call, and how many there are with those in trouble."""
        troubled = {address for address, lane in self.lane_at.items() if lane.trouble}
        healthy = [address for address in self.scheduler.workers if address not in troubled]
        return healthy, len(self.scheduler.workers) + len(self.returns)

    def open(
        self, batch: str, client: str, job: bytes, timeout: float | None, item_timeout: float | None
    ) -> None:
        self.batches[batch] = new = Batch(client, job, item_timeout, self.loop.time())
        if timeout is not None:
            new.timer = self.loop.call_later(timeout, self._stop, new, "timeout")

    def add(self, batch: str, first: int, items: list[bytes]) -> None:
        self.batches[batch].items.update(enumerate(items, first))
        self.batches[batch].queue.extend(range(first, first + len(items)))

    async def poll(self, batch: str) -> dict[str, Any]:
        polled = self.batches[batch]
        self._drop_failed_lanes(polled)
        self._recall_moved(polled)
        invitations = self._invite(polled)
        if not invitations:
            self._stop_if_hopeless(polled)
            if not polled.is_done():
                polled.finished.clear()
                await _is_set_within(polled.finished, POLL)
        news, ended, polled.news, polled.ended = polled.news, polled.ended, [], []
        reply = {"news": news, "invitations": invitations, "ended": ended, "done": polled.is_done()}
        deaths, polled.deaths = polled.deaths, {}
        return reply | {"cause": polled.cause, "deaths": list(deaths.items())}

    def discard(self, batch: str) -> None:
        if discarded := self.batches.pop(batch, None):
            self._stop(discarded, "discarded")
            discarded.items.clear()

    # Requests from lanes

    def join(self, lane: str) -> bytes | None:
        """The function and loaders, or None for a dead worker's lane that Dask reran at its address."""
        if not (found := self.lanes.get(lane)):
            return None
        found.joined = True
        return found.batch.job

    def exchange(self, lane: str, outcome: tuple[bool, Any] | None) -> tuple[int, bytes] | None:
        """Takes the outcome of a lane's item and gives it the next, or None to end it."""
        if not (found := self.lanes.get(lane)):
            return None
        found.answered.set()
        if found.trouble == "restarting":
            return None
        batch, found.loaded, found.trouble = found.batch, True, ""
        if (index := found.take_back()) is not None and outcome:
            del batch.items[index]
            batch.returned += 1
            batch.seconds += self.loop.time() - found.taken_at
            batch.tell("returned" if outcome[0] else "raised", index, found.name, outcome[1])
        queue = batch.queue_for(found.worker)
        if not queue or batch.stopped or found.leaving or found.worker not in self.scheduler.running:
            self._drop(found)
            return None
        found.index = index = queue.popleft()
        found.taken_at = self.loop.time()
        if batch.item_timeout is not None:
            due = self.loop.time() + batch.item_timeout
            found.timer = self.loop.call_at(due, self._expire, found, due)
        return index, batch.items[index]

    # Events in the scheduler

    def add_worker(self, scheduler: Any, worker: str) -> None:
        if returned := self.returns.get(_seat(scheduler.workers[worker])):
            returned.set()

    def log_event(self, topic: str, msg: Any) -> None:
        """Only the event log tells a worker that was asked to go from one that died."""
        lane = self.lane_at.get(topic)
        if lane and isinstance(msg, dict) and (msg.get("action") == "closing-worker" or msg.get("expected")):
            lane.leaving = True

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if not (lane := self.lane_at.get(worker)):
            return
        batch, index = lane.batch, lane.take_back()
        self._drop(lane)
        if lane.trouble:
            return
        if lane.leaving:
            if index is not None:
                batch.queue.appendleft(index)
                batch.tell("requeued", index)
            return
        self._recover(lane, None)
        if index is not None and (why := lane.worker.extra.get("out_of_memory")):
            batch.deaths[index] = why
        if index is None:
            if lane.joined:
                self._set_back(lane, "The worker died outside any item, probably in a loader.")
        elif index not in batch.retried and (need := lane.worker.extra.get("larger")):
            batch.moved.setdefault(need, deque()).append(index)
            batch.last_seen[need] = self.loop.time()
            batch.tell("retrying", index, lane.name)
        # An eviction looks just like a crash, so an item gets a second try: last, in case it is the culprit,
        # and never at the risk of the only worker when no nanny would replace it.
        elif index in batch.retried or not (lane.worker.nanny or len(scheduler.workers) > 1):
            del batch.items[index]
            batch.tell("killed", index, lane.name)
        else:
            batch.retried.add(index)
            batch.queue.append(index)
            batch.tell("retrying", index, lane.name)

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in [name for name, batch in self.batches.items() if batch.client == client]:
            self.discard(name)

    # Lanes

    def _invite(self, batch: Batch) -> list[tuple[str, str]]:
        """Opens lanes on free workers, and returns the tasks that the client must submit for them."""
        invitations: list[tuple[str, str]] = []
        waiting = len(batch.queue) + sum(map(len, batch.moved.values()))
        wanted = 0 if batch.stopped else min(waiting, INVITATIONS)
        for worker in self.scheduler.running:
            if len(invitations) >= wanted:
                break
            usable = worker.address not in self.lane_at and batch.setbacks[_seat(worker)] < SETBACK_LIMIT
            if usable and batch.queue_for(worker):
                lane, batch.worker_timeout = Lane(batch, worker), NO_WORKER_TIMEOUT
                self.lanes[lane.key] = self.lane_at[worker.address] = lane
                batch.lanes.add(lane)
                invitations.append((lane.key, worker.address))
        return invitations

    def _drop(self, lane: Lane) -> None:
        del self.lanes[lane.key], self.lane_at[lane.worker.address]
        lane.batch.lanes.remove(lane)
        lane.batch.ended.append(lane.key)

    def _drop_failed_lanes(self, batch: Batch) -> None:
        for lane in list(batch.lanes):
            task = self.scheduler.tasks.get(lane.key)
            if task and task.state == "erred" and not lane.trouble:
                if (index := lane.take_back()) is not None:
                    batch.queue.appendleft(index)
                    batch.tell("requeued", index)
                self._drop(lane)
                if not lane.loaded:  # A missing module or file will still be missing the next time.
                    batch.setbacks[_seat(lane.worker)] = SETBACK_LIMIT - 1
                self._set_back(lane, task.exception_text or "The worker kept dying.")

    def _recall_moved(self, batch: Batch) -> None:
        """Items whose larger workers never come, or cannot run them, get their last try on any."""
        for need, items in [(need, items) for need, items in batch.moved.items() if items]:
            larger = [worker for worker in self.scheduler.workers.values() if need[0] in worker.resources]
            if any(batch.setbacks[_seat(worker)] < SETBACK_LIMIT for worker in larger):
                batch.last_seen[need] = self.loop.time()
            elif larger or self.loop.time() - batch.last_seen[need] > FIRST_WORKER_TIMEOUT:
                batch.retried.update(items)
                batch.queue.extend(batch.moved.pop(need))

    def _set_back(self, lane: Lane, why: str) -> None:
        lane.batch.setbacks[_seat(lane.worker)] += 1
        if lane.batch.setbacks[_seat(lane.worker)] >= SETBACK_LIMIT:
            lane.batch.tell("unusable", lane.name, why)

    # Giving up

    def _expire(self, lane: Lane, due: float | None) -> None:
        if due is not None and self.loop.time() > due + GRACE:
            # The scheduler itself was held up, so the result may be waiting unread.
            lane.timer = self.loop.call_later(GRACE, self._expire, lane, None)
        elif (index := lane.take_back()) is not None:
            self._recover(lane, index)
            del lane.batch.items[index]
            lane.batch.tell("expired", index, lane.name)

    def _stop(self, batch: Batch, why: str, cause: str = "") -> None:
        if batch.timer:
            batch.timer.cancel()
        if batch.stopped:
            return
        batch.stopped, batch.cause = True, cause
        for lane in list(batch.lanes):
            if (index := lane.take_back()) is not None:
                self._recover(lane, index, FINISH_TIMEOUT)
                batch.tell("cancelled", index, lane.name)
            elif not lane.trouble:
                self._drop(lane)
        batch.tell("stopped", why)

    def _stop_if_hopeless(self, batch: Batch) -> None:
        def is_usable(worker: Any) -> bool:
            lane = self.lane_at.get(worker.address)
            return batch.setbacks[_seat(worker)] < SETBACK_LIMIT and not (lane and lane.trouble == "frozen")

        if self.scheduler.workers or self.recoveries:
            batch.had_workers = self.loop.time()
            if (
                batch.queue
                and not self.recoveries
                and not any(map(is_usable, self.scheduler.workers.values()))
            ):
                self._stop(batch, "unusable")
        elif self.loop.time() - batch.had_workers > batch.worker_timeout:
            self._stop(batch, "deserted")
        else:
            batch.tell("waiting", batch.worker_timeout)

    # Getting workers back

    def _recover(self, lane: Lane, stuck_on: int | None, timeout: float = 0.0) -> None:
        """Starts to get back a worker that is stuck on an item or, given none, has died."""
        lane.batch.recovering += 1
        lane.answered.clear()
        lane.trouble = "finishing" if timeout else "restarting" if lane.worker.nanny else "abandoning"
        returned = asyncio.Event()
        if lane.worker.nanny:
            self.returns[lane.worker.nanny] = returned
        recovery = self.loop.create_task(self._see_through(lane, stuck_on, timeout, returned))
        self.recoveries.add(recovery)
        recovery.add_done_callback(self.recoveries.discard)

    async def _see_through(
        self, lane: Lane, stuck_on: int | None, timeout: float, returned: asyncio.Event
    ) -> None:
        fate = "gone"
        try:
            if timeout and await _is_set_within(lane.answered, timeout):
                fate = "spared"
            elif lane.worker.nanny and await self._restart(lane, returned):
                fate = "restarted"
            elif stuck_on is not None and lane.key in self.lanes:
                fate = "abandoned" if await self._abandon(lane, stuck_on) else "frozen"
        finally:
            if self.returns.get(lane.worker.nanny) is returned:
                del self.returns[lane.worker.nanny]
            lane.batch.recovering -= 1
            lane.batch.tell("recovered", lane.name, fate)

    async def _restart(self, lane: Lane, returned: asyncio.Event) -> bool:
        nanny = self.scheduler.rpc(lane.worker.nanny)
        with suppress(OSError, asyncio.TimeoutError):
            if lane.key in self.lanes:  # Else its worker has died already.
                lane.trouble = "restarting"
                function, args = cloudpickle.dumps(kill_worker), cloudpickle.dumps((lane.worker.address,))
                await wait_for(nanny.run(function=function, args=args), NANNY_TIMEOUT)
            else:
                await wait_for(nanny.identity(), NANNY_TIMEOUT)
            await wait_for(returned.wait(), RESTART_TIMEOUT)
        return returned.is_set()

    async def _abandon(self, lane: Lane, index: int) -> bool:
        """Tells a worker that cannot be restarted to go on in a new thread."""
        if lane.answered.is_set():  # The item ended by itself in the meantime.
            if lane.trouble == "restarting":
                self._drop(lane)
            return True
        lane.trouble = "abandoning"
        message = {"op": f"{PROTOCOL}_abandon", "lane": lane.key, "index": index}
        self.scheduler.worker_send(lane.worker.address, message)
        if not await _is_set_within(lane.answered, ABANDON_TIMEOUT):
            lane.trouble = "frozen"
        return lane.answered.is_set()
