"""The workloads. A name and a seed fix the tasks, the pauses, the pool's maximum and each node's boot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

SLOTS = {"cpu": 4, "gpu": 1}
#: A seed takes these in turn, so that some runs are limited by the maximum and others are not.
MAXIMA = (16, 32, 64)
#: Seconds between a notebook's cells.
PAUSES = (20, 1200)


@dataclass(frozen=True)
class Stage:
    """Independent tasks of one prefix, which only one pool can run."""

    pool: str
    prefix: str
    durations: tuple[float, ...]


@dataclass(frozen=True)
class Submission:
    """One graph. Each stage waits for the whole of the one before."""

    stages: tuple[Stage, ...]
    #: Seconds after the previous submission's last result or, if `overlaps`, after it was submitted.
    pause: float = 0.0
    overlaps: bool = False
    #: The oracle may change its plan wherever this changes.
    phase: int = 0


@dataclass(frozen=True)
class Workload:
    name: str
    seed: int
    maximum: dict[str, int]
    submissions: tuple[Submission, ...]


def _stage(rng: Random, pool: str, prefix: str, tasks: int, typical: float, spread: float = 0.3) -> Stage:
    durations = (min(rng.lognormvariate(math.log(typical), spread), 1800.0) for _ in range(tasks))
    return Stage(pool, prefix, tuple(durations))


def _log_uniform(rng: Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def burst(rng: Random) -> list[Submission]:
    """500-3,000 tasks of about 5-60 s, all at once."""
    return [Submission((_stage(rng, "cpu", "task", rng.randint(500, 3000), _log_uniform(rng, 5, 60)),))]


def long_tail(rng: Random) -> list[Submission]:
    """300-1,000 tasks, most of 15-40 s and a few of up to 30 minutes."""
    return [Submission((_stage(rng, "cpu", "task", rng.randint(300, 1000), rng.uniform(15, 40), 1.2),))]


def notebook(rng: Random) -> list[Submission]:
    """Six to eight cells of 20-600 tasks of 2-30 s, with pauses of 20 s to 20 minutes."""
    cells = []
    for cell in range(rng.randint(6, 8)):
        stage = _stage(rng, "cpu", f"cell{cell}", round(_log_uniform(rng, 20, 600)), _log_uniform(rng, 2, 30))
        cells.append(Submission((stage,), pause=_log_uniform(rng, *PAUSES) if cell else 0.0, phase=cell))
    return cells


def cpu_then_gpu(rng: Random) -> list[Submission]:
    """One graph: 500-1,500 CPU tasks of 15-40 s, then 20-80 GPU tasks of 1-3 minutes."""
    prepare = _stage(rng, "cpu", "prepare", rng.randint(500, 1500), rng.uniform(15, 40))
    train = _stage(rng, "gpu", "train", rng.randint(20, 80), rng.uniform(60, 180))
    return [Submission((prepare, train))]


def steady(rng: Random) -> list[Submission]:
    """A batch every 30 s for an hour, enough to keep 3-10 nodes busy."""
    nodes, typical = rng.uniform(3, 10), rng.uniform(20, 60)
    mean = nodes * SLOTS["cpu"] * 30 / typical
    return [
        Submission(
            (_stage(rng, "cpu", "task", max(round(rng.gauss(mean, mean**0.5)), 1), typical),),
            pause=30.0 if batch else 0.0,
            overlaps=True,
            phase=batch // 40,
        )
        for batch in range(120)
    ]


def tiny_tasks(rng: Random) -> list[Submission]:
    """500-3,000 tasks of 50 ms. Until the first has run, nothing tells them from a burst."""
    return [Submission((_stage(rng, "cpu", "task", rng.randint(500, 3000), 0.05),))]


WORKLOADS: dict[str, Callable[[Random], list[Submission]]] = {
    "burst": burst,
    "long tail": long_tail,
    "notebook": notebook,
    "CPU then GPU": cpu_then_gpu,
    "steady": steady,
    "tiny tasks": tiny_tasks,
}


def make(name: str, seed: int) -> Workload:
    submissions = tuple(WORKLOADS[name](Random(f"{name} {seed}")))
    most = MAXIMA[seed % len(MAXIMA)]
    used = {stage.pool for submission in submissions for stage in submission.stages}
    maximum = {pool: size for pool, size in (("cpu", most), ("gpu", most // 2)) if pool in used}
    return Workload(name, seed, maximum, submissions)


def earlier_run(workload: Workload) -> Workload:
    """The same program on another day: tasks up to a third quicker or slower, other pauses and boots."""
    rng = Random(f"earlier {workload.name} {workload.seed}")
    factor = _log_uniform(rng, 0.75, 1.33)

    def changed(submission: Submission) -> Submission:
        stages = tuple(
            replace(stage, durations=tuple(factor * seconds for seconds in stage.durations))
            for stage in submission.stages
        )
        is_a_persons = submission.pause and not submission.overlaps
        return replace(
            submission, stages=stages, pause=_log_uniform(rng, *PAUSES) if is_a_persons else submission.pause
        )

    return replace(workload, seed=-1 - workload.seed, submissions=tuple(map(changed, workload.submissions)))
