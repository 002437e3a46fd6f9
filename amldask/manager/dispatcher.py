"""Deals a batch's items to workers and recovers those that get stuck. It runs in the scheduler.

It travels by value, since a scheduler may lack amldask. A consumer is a Dask task, pinned to one worker, that
asks for a batch's items until none is left. A worker has one consumer at most, whoever the client is.
Handling an item costs the same however many workers there are; only a client's poll, ten times a second,
looks at them all.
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

#: Consumers that may fail on one worker, with no item to blame, before a batch stops using it.
SETBACK_LIMIT = 2
#: Consumers offered in one poll, so that the client reads results between rounds of submitting them.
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
        self.consumers: set[Consumer] = set()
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


class Consumer:
    """The task that takes one batch's items on one worker, as the scheduler sees it."""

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


def _stable_address(worker: Any) -> str:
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
        self._consumers: dict[str, Consumer] = {}
        self._consumer_at: dict[str, Consumer] = {}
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
                [now - consumer.taken_at for consumer in batch.consumers if consumer.index is not None],
                batch.seconds / batch.returned if batch.returned else None,
            )
            for batch in self.batches.values()
            if not batch.stopped
        ]

    def moved(self) -> list[tuple[Need, int]]:
        """For an autoscaler: the items that wait for larger workers."""
        moved = (each for batch in self.batches.values() if not batch.stopped for each in batch.moved.items())
        return [(need, len(items)) for need, items in moved if items]

    def runs(self, key: Any) -> bool:
        """Whether the task with this key is a consumer. Its duration says nothing of the work left."""
        return key in self._consumers

    def occupies(self, address: str) -> bool:
        """Whether a batch has this worker, which then runs one item at a time whatever its threads."""
        return address in self._consumer_at

    def give_up(self, why: str) -> None:
        """For a session that can get no node."""
        for batch in self.batches.values():
            self._stop(batch, "deserted", why)

    # Requests from clients

    def census(self) -> tuple[list[str], int]:
        """The workers that should answer a call, and how many there are with those in trouble."""
        troubled = {address for address, consumer in self._consumer_at.items() if consumer.trouble}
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
        self._drop_failed_consumers(polled)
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

    # Requests from consumers

    def join(self, consumer: str) -> bytes | None:
        """The function and loaders, or None for a dead worker's consumer that Dask reran at its address."""
        if not (found := self._consumers.get(consumer)):
            return None
        found.joined = True
        return found.batch.job

    def exchange(self, consumer: str, outcome: tuple[bool, Any] | None) -> tuple[int, bytes] | None:
        """Takes the outcome of a consumer's item and gives it the next, or None to end it."""
        if not (found := self._consumers.get(consumer)):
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
        if returned := self.returns.get(_stable_address(scheduler.workers[worker])):
            returned.set()

    def log_event(self, topic: str, msg: Any) -> None:
        """Only the event log tells a worker that was asked to go from one that died."""
        consumer = self._consumer_at.get(topic)
        if (
            consumer
            and isinstance(msg, dict)
            and (msg.get("action") == "closing-worker" or msg.get("expected"))
        ):
            consumer.leaving = True

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if not (consumer := self._consumer_at.get(worker)):
            return
        batch, index = consumer.batch, consumer.take_back()
        self._drop(consumer)
        if consumer.trouble:
            return
        if consumer.leaving:
            if index is not None:
                batch.queue.appendleft(index)
                batch.tell("requeued", index)
            return
        self._recover(consumer, None)
        if index is not None and (why := consumer.worker.extra.get("out_of_memory")):
            batch.deaths[index] = why
        if index is None:
            if consumer.joined:
                self._set_back(consumer, "The worker died outside any item, probably in a loader.")
        elif index not in batch.retried and (need := consumer.worker.extra.get("larger")):
            batch.moved.setdefault(need, deque()).append(index)
            batch.last_seen[need] = self.loop.time()
            batch.tell("retrying", index, consumer.name)
        # An eviction looks just like a crash, so an item gets a second try: last, in case it is the culprit,
        # and never at the risk of the only worker when no nanny would replace it.
        elif index in batch.retried or not (consumer.worker.nanny or len(scheduler.workers) > 1):
            del batch.items[index]
            batch.tell("killed", index, consumer.name)
        else:
            batch.retried.add(index)
            batch.queue.append(index)
            batch.tell("retrying", index, consumer.name)

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in [name for name, batch in self.batches.items() if batch.client == client]:
            self.discard(name)

    # Consumers

    def _invite(self, batch: Batch) -> list[tuple[str, str]]:
        """Opens consumers on free workers, and returns the tasks that the client must submit for them."""
        invitations: list[tuple[str, str]] = []
        waiting = len(batch.queue) + sum(map(len, batch.moved.values()))
        wanted = 0 if batch.stopped else min(waiting, INVITATIONS)
        for worker in self.scheduler.running:
            if len(invitations) >= wanted:
                break
            usable = (
                worker.address not in self._consumer_at
                and batch.setbacks[_stable_address(worker)] < SETBACK_LIMIT
            )
            if usable and batch.queue_for(worker):
                consumer, batch.worker_timeout = Consumer(batch, worker), NO_WORKER_TIMEOUT
                self._consumers[consumer.key] = self._consumer_at[worker.address] = consumer
                batch.consumers.add(consumer)
                invitations.append((consumer.key, worker.address))
        return invitations

    def _drop(self, consumer: Consumer) -> None:
        del self._consumers[consumer.key], self._consumer_at[consumer.worker.address]
        consumer.batch.consumers.remove(consumer)
        consumer.batch.ended.append(consumer.key)

    def _drop_failed_consumers(self, batch: Batch) -> None:
        for consumer in list(batch.consumers):
            task = self.scheduler.tasks.get(consumer.key)
            if task and task.state == "erred" and not consumer.trouble:
                if (index := consumer.take_back()) is not None:
                    batch.queue.appendleft(index)
                    batch.tell("requeued", index)
                self._drop(consumer)
                if not consumer.loaded:  # A missing module or file will still be missing the next time.
                    batch.setbacks[_stable_address(consumer.worker)] = SETBACK_LIMIT - 1
                self._set_back(consumer, task.exception_text or "The worker kept dying.")

    def _recall_moved(self, batch: Batch) -> None:
        """Items whose larger workers never come, or cannot run them, get their last try on any."""
        for need, items in [(need, items) for need, items in batch.moved.items() if items]:
            larger = [worker for worker in self.scheduler.workers.values() if need[0] in worker.resources]
            if any(batch.setbacks[_stable_address(worker)] < SETBACK_LIMIT for worker in larger):
                batch.last_seen[need] = self.loop.time()
            elif larger or self.loop.time() - batch.last_seen[need] > FIRST_WORKER_TIMEOUT:
                batch.retried.update(items)
                batch.queue.extend(batch.moved.pop(need))

    def _set_back(self, consumer: Consumer, why: str) -> None:
        consumer.batch.setbacks[_stable_address(consumer.worker)] += 1
        if consumer.batch.setbacks[_stable_address(consumer.worker)] >= SETBACK_LIMIT:
            consumer.batch.tell("unusable", consumer.name, why)

    # Giving up

    def _expire(self, consumer: Consumer, due: float | None) -> None:
        if due is not None and self.loop.time() > due + GRACE:
            # The scheduler itself was held up, so the result may be waiting unread.
            consumer.timer = self.loop.call_later(GRACE, self._expire, consumer, None)
        elif (index := consumer.take_back()) is not None:
            self._recover(consumer, index)
            del consumer.batch.items[index]
            consumer.batch.tell("expired", index, consumer.name)

    def _stop(self, batch: Batch, why: str, cause: str = "") -> None:
        if batch.timer:
            batch.timer.cancel()
        if batch.stopped:
            return
        batch.stopped, batch.cause = True, cause
        for consumer in list(batch.consumers):
            if (index := consumer.take_back()) is not None:
                self._recover(consumer, index, FINISH_TIMEOUT)
                batch.tell("cancelled", index, consumer.name)
            elif not consumer.trouble:
                self._drop(consumer)
        batch.tell("stopped", why)

    def _stop_if_hopeless(self, batch: Batch) -> None:
        def is_usable(worker: Any) -> bool:
            consumer = self._consumer_at.get(worker.address)
            return batch.setbacks[_stable_address(worker)] < SETBACK_LIMIT and not (
                consumer and consumer.trouble == "frozen"
            )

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

    def _recover(self, consumer: Consumer, stuck_on: int | None, timeout: float = 0.0) -> None:
        """Starts to get back a worker that is stuck on an item or, given none, has died."""
        consumer.batch.recovering += 1
        consumer.answered.clear()
        consumer.trouble = "finishing" if timeout else "restarting" if consumer.worker.nanny else "abandoning"
        returned = asyncio.Event()
        if consumer.worker.nanny:
            self.returns[consumer.worker.nanny] = returned
        recovery = self.loop.create_task(self._run_recovery(consumer, stuck_on, timeout, returned))
        self.recoveries.add(recovery)
        recovery.add_done_callback(self.recoveries.discard)

    async def _run_recovery(
        self, consumer: Consumer, stuck_on: int | None, timeout: float, returned: asyncio.Event
    ) -> None:
        fate = "gone"
        try:
            if timeout and await _is_set_within(consumer.answered, timeout):
                fate = "spared"
            elif consumer.worker.nanny and await self._restart(consumer, returned):
                fate = "restarted"
            elif stuck_on is not None and consumer.key in self._consumers:
                fate = "abandoned" if await self._abandon(consumer, stuck_on) else "frozen"
        finally:
            if self.returns.get(consumer.worker.nanny) is returned:
                del self.returns[consumer.worker.nanny]
            consumer.batch.recovering -= 1
            consumer.batch.tell("recovered", consumer.name, fate)

    async def _restart(self, consumer: Consumer, returned: asyncio.Event) -> bool:
        nanny = self.scheduler.rpc(consumer.worker.nanny)
        with suppress(OSError, asyncio.TimeoutError):
            if consumer.key in self._consumers:  # Else its worker has died already.
                consumer.trouble = "restarting"
                function, args = cloudpickle.dumps(kill_worker), cloudpickle.dumps((consumer.worker.address,))
                await wait_for(nanny.run(function=function, args=args), NANNY_TIMEOUT)
            else:
                await wait_for(nanny.identity(), NANNY_TIMEOUT)
            await wait_for(returned.wait(), RESTART_TIMEOUT)
        return returned.is_set()

    async def _abandon(self, consumer: Consumer, index: int) -> bool:
        """Tells a worker that cannot be restarted to go on in a new thread."""
        if consumer.answered.is_set():  # The item ended by itself in the meantime.
            if consumer.trouble == "restarting":
                self._drop(consumer)
            return True
        consumer.trouble = "abandoning"
        message = {"op": f"{PROTOCOL}_abandon", "consumer": consumer.key, "index": index}
        self.scheduler.worker_send(consumer.worker.address, message)
        if not await _is_set_within(consumer.answered, ABANDON_TIMEOUT):
            consumer.trouble = "frozen"
        return consumer.answered.is_set()
