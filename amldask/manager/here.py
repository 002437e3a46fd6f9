"""Runs a batch in this process."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from amldask.manager.report import Report
from amldask.node.evaluation import Runner, attempt


def run_here(
    func: Callable[..., Any],
    items: Sequence[Any],
    values: Sequence[Any],
    report: Report,
    deadline: float | None,
    item_timeout: float | None,
) -> None:
    """Without a time limit items run in the caller's thread, where a debugger and Ctrl-C reach them."""
    report.ran_here = True

    def record(index: int, succeeded: bool, outcome: Any) -> None:
        if succeeded:
            report.succeeded(index, outcome)
        else:
            report.raised(index, None, outcome)

    if deadline is None and item_timeout is None:
        for index, item in enumerate(items):
            record(index, *attempt(func, item, *values))
        return

    runner = Runner()
    try:
        for index, item in enumerate(items):
            left = math.inf if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return report.stopped("timeout")
            running = runner.submit(attempt, func, item, *values)
            if wait([running], min(left, item_timeout or math.inf)).done:
                record(index, *running.result())
            elif item_timeout and item_timeout < left:
                report.expired(index, None)
                runner.stop()
                runner = Runner()
            else:
                report.cancelled(index, None)
                return report.stopped("timeout")
    finally:
        runner.stop()
