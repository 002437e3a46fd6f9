"""Collects one batch's results, and tells the user what became of the items that have none."""

from __future__ import annotations

import logging
import pickle
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

from amldask.errors import AmlDaskError
from amldask.manager.checkpoint import Checkpoint
from amldask.manager.dispatcher import NO_WORKER_TIMEOUT
from amldask.node.evaluation import attempt

logger = logging.getLogger("amldask.manager")

#: Of the items that never started, this many are described. The rest are given by index.
DESCRIBED = 100
TRACEBACK = "Traceback (most recent call last):"
FATES = {
    "restarted": "Workers that were restarted and came back",
    "abandoned": "Workers that went on, with no nanny to restart them (the item may still be running)",
    "frozen": "Workers that did not come back, with no nanny to restart them",
    "gone": "Workers that did not come back",
}
STOPS = {
    "timeout": "the timeout ran out",
    "unusable": "no worker can run items",
    "deserted": "every worker left and none came",
    "disconnected": "the scheduler stopped answering",
}


class ItemFailure(NamedTuple):
    """Why an item has no result."""

    reason: str
    traceback: str | None = None
    #: A worker's name. None for this process, or for an item that never started.
    worker: str | None = None


class Report:
    """The dispatcher's news names these methods. `worker` is a worker's name, or None for this process.

    Their `index` counts only the items that are to run; `indices` gives each one's place in the whole map.
    """

    def __init__(
        self,
        items: Sequence[Any],
        describe: Callable[[Any], Any] | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        stored = checkpoint.results if checkpoint else {}
        self.results: list[Any] = [stored.get(index) for index in range(len(items))]
        self.indices = [index for index in range(len(items)) if index not in stored]
        if stored:
            logger.warning(
                "Reusing %s of %s results from the checkpoint.", f"{len(stored):,}", f"{len(items):,}"
            )
        #: What the scheduler knows of why items' workers died, and of why the map stopped.
        self.deaths: dict[int, str] = {}
        self.cause = ""
        #: Whether the items ran in this process, where the function can change its own state.
        self.ran_here = False
        self._items, self._describe, self._checkpoint = items, describe or reprlib.repr, checkpoint
        self._open = set(range(len(self.indices)))
        self._failed: dict[int, ItemFailure] = {}
        self._cancelled: dict[int, str | None] = {}
        self._interrupted: set[int] = set()
        self._fates: dict[str, str] = {}
        self._unusable: dict[str, list[str]] = {}
        self._stop = ""
        self._has_waited = False
        self._advance: Callable[[], None] = lambda: None

    def succeeded(self, index: int, result: Any) -> None:
        self.results[self.indices[index]] = result
        if self._checkpoint:
            self._checkpoint.store(self.indices[index], result)
        self._settle(index)

    def returned(self, index: int, worker: str, pickled: bytes) -> None:
        readable, result = attempt(pickle.loads, pickled)
        if readable:
            self.succeeded(index, result)
        else:
            what = f"gave a result on worker {worker} that cannot be unpickled here:\n{result}"
            self._fail(index, what, ItemFailure("its result cannot be unpickled here", result, worker))

    def raised(self, index: int, worker: str | None, traceback: str) -> None:
        error = next(
            (line for line in traceback.rpartition(TRACEBACK)[2].splitlines() if line[:1].strip()), ""
        )
        self._fail(
            index, f"raised{_on(worker)}:\n{traceback}", ItemFailure(f"it raised {error}", traceback, worker)
        )

    def expired(self, index: int, worker: str | None) -> None:
        reason = "its item_timeout ran out"
        self._fail(index, f"was cancelled{_on(worker)}: {reason}.", ItemFailure(reason, None, worker))

    def killed(self, index: int, worker: str) -> None:
        why = self.deaths.get(index, "")
        what = f"was running when worker {worker} died, and probably killed it. {why}".strip()
        self._fail(
            index, what, ItemFailure(f"its worker died. {why}" if why else "its worker died", None, worker)
        )

    def requeued(self, index: int) -> None:
        self._interrupted.add(index)

    def retrying(self, index: int, worker: str) -> None:
        self.requeued(index)
        what = f"Worker {worker} died while running item {self._name(index)}, which gets one more try."
        logger.warning("%s", f"{what} {self.deaths.pop(index, '')}".strip())

    def cancelled(self, index: int, worker: str | None) -> None:
        self._cancelled[index] = worker

    def recovered(self, worker: str, fate: str) -> None:
        self._fates[worker] = fate

    def unusable(self, worker: str, why: str) -> None:
        if why not in self._unusable:
            logger.warning("Worker %s cannot run this map: %s", worker, why)
        self._unusable.setdefault(why, []).append(worker)

    def waiting(self, seconds: float) -> None:
        if not self._has_waited:
            state = "is here yet" if seconds > NO_WORKER_TIMEOUT else "is left"
            logger.warning("No worker %s. Waiting up to %.0f minutes for one to join.", state, seconds / 60)
        self._has_waited = True

    def stopped(self, why: str) -> None:
        self._stop = why

    def failures(self) -> dict[int, ItemFailure]:
        stop = self.cause or STOPS.get(self._stop, "the map was interrupted")
        unfinished = {index: ItemFailure(stop, None, self._cancelled.get(index)) for index in self._open}
        return {self.indices[index]: why for index, why in sorted((self._failed | unfinished).items())}

    def conclude(self) -> list[Any]:
        """Logs the summary and returns the results. Raises if the cluster could not run even one item."""
        for why, workers in self._unusable.items():
            if len(workers) > 1:
                logger.warning("Workers that could not run this map: %s. %s", ", ".join(workers), why)
        if self._open:
            stop = self.cause.rstrip(".") or STOPS[self._stop]
            if self._stop != "timeout" and len(self._open) == len(self._items):
                if self.cause:
                    raise AmlDaskError(self.cause)
                why = next(iter(self._unusable), "").rstrip(".")
                remedy = (
                    f"{why}. Every worker needs the modules and files that func and its loaders use."
                    if why
                    else "Check that the cluster is up, and restart any worker that is stuck."
                )
                raise AmlDaskError(f"No item finished: {stop}. {remedy}")
            logger.warning("%d of %d items are unfinished: %s.", len(self._open), len(self._items), stop)
            self._log_unfinished()
        for fate, heading in FATES.items():
            if workers := sorted(worker for worker, its in self._fates.items() if its == fate):
                logger.warning("%s: %s", heading, ", ".join(workers))
        return self.results

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Shows a bar on stderr meanwhile, if that is a terminal."""
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = BarColumn(), MofNCompleteColumn(), "items", TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("", total=len(self._items), completed=len(self._items) - len(self._open))
            self._advance = lambda: bar.advance(task)
            yield

    def _settle(self, index: int) -> None:
        self._open.remove(index)
        self._advance()

    def _fail(self, index: int, what: str, failure: ItemFailure) -> None:
        self._failed[index] = failure
        self._settle(index)
        logger.error("Item %s %s", self._name(index), what)

    def _log_unfinished(self) -> None:
        cancelled = dict.fromkeys(self._interrupted & self._open) | self._cancelled
        if cancelled:
            names = (self._name(index) + _on(cancelled[index]) for index in sorted(cancelled))
            logger.warning("Cancelled: %s", ", ".join(names))
        if rest := sorted(self._open - cancelled.keys()):
            heading = "No result" if self._stop == "disconnected" else "Never started"
            more = (
                f", and {_ranges(self.indices[each] for each in rest[DESCRIBED:])}"
                if len(rest) > DESCRIBED
                else ""
            )
            logger.warning("%s: %s%s", heading, ", ".join(map(self._name, rest[:DESCRIBED])), more)

    def _name(self, index: int) -> str:
        index = self.indices[index]
        try:
            return f"{index} ({self._describe(self._items[index])})"
        except Exception as error:
            return f"{index} (describe raised {error!r})"


def _on(worker: str | None) -> str:
    return "" if worker is None else f" on worker {worker}"


def _ranges(numbers: Iterable[int]) -> str:
    """[1, 2, 3, 7] is "1-3, 7"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
