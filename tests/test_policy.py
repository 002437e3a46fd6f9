"""The scaling policy: an example of each rule, and what holds in a pool where anything may go wrong."""

from collections import deque
from dataclasses import dataclass, replace
from random import Random

import pytest

from amldask.model.policy import (
    CRASH_LIMIT,
    Adjustment,
    NodeView,
    PoolView,
    Work,
    decide,
    seconds_left,
    smooth_load,
)
from benchmarks.adaptive import workloads
from benchmarks.adaptive.oracle import best_plan
from benchmarks.adaptive.simulation import BOOT, LINGER, Simulation
from benchmarks.adaptive.strategies import Policy, Stock

GB = 10**9


def view(*nodes, work=None, **changes):
    """A pool of 4-slot, 10 GB nodes that take five minutes to come."""
    usual = {"minimum": 0, "maximum": 20, "slots": 4, "memory": 10 * GB, "arrivals": (300.0,)}
    return PoolView(nodes=nodes, work=(work,) if work else (), **usual | changes)


def tasks(ready=0, running=0, seconds=None, waiting=0, longest=0.0):
    return Work(ready, waiting, running, seconds, longest)


def busy(job="busy"):
    return NodeView(job, age=400, joined=True, busy=4)


def idle(job, seconds=3600, **changes):
    return NodeView(job, age=400 + seconds, joined=True, idle_for=seconds, **changes)


def queued(job, age=1):
    return NodeView(job, age=age, joined=False)


def acts(decision):
    return bool(decision.buy or decision.drain or decision.cancel)


HOURS_OF_WORK = tasks(ready=300, running=4, seconds=30)


def test_an_empty_pool_buys_its_minimum_and_nothing_else():
    assert decide(view()) == Adjustment()
    assert decide(view(minimum=3)).buy == 3


def test_a_ready_task_wakes_a_pool_from_zero_unless_other_workers_can_run_it():
    assert decide(view(work=tasks(ready=1))).buy == 1
    assert not acts(decide(view(work=tasks(ready=1), other_slots=4)))


def test_tasks_of_unknown_length_get_a_hedge_that_grows_slower_than_their_number():
    few, many = (decide(view(work=tasks(ready=count), maximum=1000)).buy for count in (400, 40_000))
    assert 1 < few < many < 50 * few


def test_queued_nodes_count_as_coming():
    bought = decide(view(busy(), work=HOURS_OF_WORK)).buy
    assert bought > 1
    coming = [queued(f"new-{n}") for n in range(bought)]
    assert not acts(decide(view(busy(), *coming, work=HOURS_OF_WORK)))


def test_no_node_is_bought_for_work_that_ends_before_it_comes_and_arrivals_are_learned():
    two_minutes = view(busy(), work=tasks(ready=480, running=4, seconds=1))
    assert not acts(decide(two_minutes))
    assert decide(replace(two_minutes, arrivals=(10.0, 12.0, 11.0))).buy


def test_a_long_chain_of_tasks_buys_nothing():
    assert not acts(decide(view(busy(), work=tasks(running=1, waiting=5000, seconds=60))))


def test_slots_held_by_stragglers_are_not_expected_to_come_free():
    stragglers = view(busy(), work=tasks(ready=40, running=4, seconds=1, longest=900))
    assert not decide(stragglers).buy
    assert decide(replace(stragglers, stalled_for=900)).buy


def test_blocked_tasks_get_nodes_just_before_the_other_pool_ends():
    blocked = view(work=tasks(waiting=20), slots=1)
    unknown, far, near = (decide(replace(blocked, upstream=left)).buy for left in (None, 3000, 200))
    assert unknown == far == 0 and 1 < near < 20


def test_data_buys_nodes():
    decision = decide(view(idle("full", stored=9 * GB)))
    assert decision.buy == 1 and "memory" in decision.reason


@pytest.mark.parametrize(
    "limit, bought, word",
    [
        ({"maximum": 2}, 1, "at most 2 nodes"),
        ({"affordable_seconds": 1500}, 1, "budget"),
        ({"affordable_seconds": 0}, 0, "budget"),
        ({"halted": "the lifetime is over", "minimum": 5}, 0, "lifetime"),
        ({"crashes": CRASH_LIMIT, "minimum": 5}, 0, "crashed"),
    ],
)
def test_a_limit_holds_buying_back_and_is_named(limit, bought, word):
    decision = decide(view(busy(), work=HOURS_OF_WORK, **limit))
    assert decision.buy == bought and word in decision.reason


def test_after_a_crash_one_node_must_join_before_more_are_tried():
    assert decide(view(minimum=5, crashes=1)).buy == 1
    assert decide(view(queued("trial"), minimum=5, crashes=1)).buy == 0


def test_a_halted_pool_drops_below_its_minimum():
    assert decide(view(idle("a", 10), minimum=1, halted="idle")).drain == ("a",)


def test_an_order_is_cancelled_only_when_it_is_not_new_and_no_task_awaits_it():
    assert not acts(decide(view(queued("new"))))
    assert not acts(decide(view(queued("old", 200), work=tasks(ready=1))))
    assert decide(view(queued("old", 200))).cancel == ("old",)


def test_the_last_node_waits_longest():
    assert len(decide(view(*(idle(job, 100) for job in "abcd"))).drain) == 3
    assert not acts(decide(view(idle("a", 100))))
    assert decide(view(idle("a", 400))).drain == ("a",)


def test_a_trickle_that_touches_every_node_does_not_keep_them_all():
    touched = [NodeView(job, age=3600, joined=True, idle_for=1) for job in "abcd"]
    assert not acts(decide(view(*touched, load=12.0)))
    assert len(decide(view(*touched, load=1.0)).drain) == 3


@pytest.mark.parametrize(
    "nodes, word",
    [
        ([idle("a", pinned=True)], "shuffle"),
        ([idle("a", stored=1)], "would not fit"),
        ([idle("a", stored=4 * GB), idle("b", stored=4 * GB)], "would not fit"),
    ],
)
def test_a_node_stays_for_a_shuffle_or_for_data(nodes, word):
    decision = decide(view(*nodes))
    assert not acts(decision) and word in decision.reason


def test_data_may_move_to_another_pool():
    assert decide(view(idle("a", stored=GB), other_room=2 * GB)).drain == ("a",)


def test_a_lowered_maximum_takes_queued_nodes_first():
    decision = decide(view(busy(), idle("idle", 0), queued("new"), maximum=1, work=HOURS_OF_WORK))
    assert (decision.cancel, decision.drain) == (("new",), ("idle",))


def test_seconds_left_counts_queued_nodes_and_admits_ignorance():
    alone = seconds_left(view(busy(), work=HOURS_OF_WORK))
    assert alone == pytest.approx(300 * 30 / 4, rel=0.05)
    assert alone / 2 < seconds_left(view(busy(), queued("new"), work=HOURS_OF_WORK)) < alone
    assert seconds_left(view(work=tasks(ready=5))) is None
    assert seconds_left(view(busy())) == 0


def test_load_moves_towards_the_tasks_executing():
    now = view(busy(), work=tasks(running=4, seconds=1), load=0.0)
    assert 0 < smooth_load(now, 1) < smooth_load(now, 100) < 4
    assert smooth_load(replace(now, load=None), 1) == 4


@dataclass
class Job:
    name: str
    submitted: float
    starts: float
    crashes: bool
    joined: bool = False
    draining: bool = False
    active: float = 0.0
    stored: int = 0
    pinned_until: float = 0.0
    #: When each executing task started and will end.
    running: tuple = ()


class World:
    """A pool that does just as the policy says, so that nothing but the policy protects the data."""

    def __init__(self, rng, arrival, minimum, maximum, slots, step):
        self.rng, self.arrival, self.step = rng, arrival, step
        self.minimum, self.maximum, self.slots = minimum, maximum, slots
        self.jitter = self.crash_rate = self.eviction_rate = 0.0
        self.result_size = 0
        self.now, self.load, self.crashes, self.bought = 0.0, None, 0, 0
        self.jobs, self.ready, self.durations, self.arrivals = [], deque(), [], []

    def tick(self):
        self.now += self.step
        for job in list(self.jobs):
            self.advance(job)
        seen = self.view()
        decision = decide(seen)
        self.load = smooth_load(seen, self.step)
        self.check(decision)
        self.obey(decision)
        assert len(self.jobs) <= self.maximum
        return decision

    def advance(self, job):
        if not job.joined:
            if self.now >= job.starts and job.crashes:
                self.jobs.remove(job)
                self.crashes += 1
            elif self.now >= job.starts:
                job.joined, job.active, self.crashes = True, self.now, 0
                self.arrivals.append(self.now - job.submitted)
            return
        if self.rng.random() < self.eviction_rate:
            self.jobs.remove(job)
            self.ready.extend(end - start for start, end in job.running)
            return
        if job.running:
            job.active = self.now
        ended = [end - start for start, end in job.running if end <= self.now]
        self.durations += ended
        job.stored = min(job.stored + len(ended) * self.result_size, 10 * GB)
        job.running = tuple(task for task in job.running if task[1] > self.now)
        while self.ready and len(job.running) < self.slots and not job.draining:
            job.running += ((self.now, self.now + self.ready.popleft()),)
        if job.draining and not job.running:
            self.jobs.remove(job)
            self.move(job.stored)

    def move(self, size):
        for job in self.staying():
            moved = min(size, 10 * GB - job.stored)
            job.stored, size = job.stored + moved, size - moved

    def staying(self):
        return [job for job in self.jobs if job.joined and not job.draining]

    def view(self):
        nodes = [
            NodeView(
                job.name,
                self.now - job.submitted,
                job.joined,
                job.draining,
                len(job.running),
                self.now - job.active if job.joined and not job.running else 0.0,
                job.stored,
                job.pinned_until > self.now,
            )
            for job in self.jobs
        ]
        starts = [start for job in self.jobs for start, _ in job.running]
        mean = sum(self.durations) / len(self.durations) if self.durations else None
        work = tasks(len(self.ready), len(starts), mean, longest=self.now - min(starts, default=self.now))
        return view(
            *nodes,
            work=work if self.ready or starts else None,
            minimum=self.minimum,
            maximum=self.maximum,
            slots=self.slots,
            arrivals=tuple(self.arrivals[-10:]),
            crashes=self.crashes,
            load=self.load,
        )

    def check(self, decision):
        leaving = [job for job in self.jobs if job.name in decision.drain + decision.cancel]
        assert len(leaving) == len(decision.drain + decision.cancel)
        assert decision.reason or not acts(decision)
        assert not (decision.buy and (leaving or self.crashes >= CRASH_LIMIT))
        assert not (decision.cancel and self.ready), "an order was cancelled while demand lasted"
        for job in leaving:
            assert job.joined == (job.name in decision.drain)
            assert not job.draining and not job.running and job.pinned_until <= self.now
        if leaving:
            left = [job for job in self.jobs if not job.draining and job not in leaving]
            assert len(left) >= max(self.minimum, bool(self.ready))
        if decision.drain:
            room = 10 * GB * (len(self.staying()) - len(decision.drain))
            assert sum(job.stored for job in self.jobs) <= room, "shrinking would lose data"

    def obey(self, decision):
        self.jobs = [job for job in self.jobs if job.name not in decision.cancel]
        for job in self.jobs:
            job.draining |= job.name in decision.drain
        for _ in range(decision.buy):
            self.bought += 1
            delay = self.arrival * self.rng.lognormvariate(0, self.jitter)
            self.jobs.append(
                Job(f"job-{self.bought}", self.now, self.now + delay, self.rng.random() < self.crash_rate)
            )

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.tick()
        pytest.fail(f"the pool never got there: {self.view()}")

    def done(self):
        return not self.ready and not any(job.running for job in self.jobs)

    def assert_settles(self):
        """After a grace period, it does nothing at all for as long again."""
        for _ in range(200):
            self.tick()
        assert not any(acts(self.tick()) for _ in range(200))
        assert self.jobs == self.staying()


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_no_data_is_lost_and_the_pool_settles(seed):
    rng = Random(seed)
    arrival, minimum = rng.choice([4, 60, 330]), rng.choice([0, 0, 1, 3])
    world = World(rng, arrival, minimum, minimum + rng.randint(1, 9), rng.choice([1, 4, 16]), arrival / 8)
    world.jitter, world.crash_rate = rng.choice([0.1, 0.7]), rng.choice([0, 0.1, 0.4])
    world.eviction_rate, world.result_size = rng.choice([0, 0.002, 0.02]), rng.choice([0, GB // 100, GB // 5])
    submitted = 0
    for _ in range(400):
        if rng.random() < 0.015 or not submitted:
            count, typical = rng.choice([1, 20, 100]), arrival * rng.choice([0.01, 0.2, 1])
            world.ready.extend(typical * rng.lognormvariate(0, 0.5) for _ in range(count))
            submitted += count
        if rng.random() < 0.02 and world.staying():
            rng.choice(world.staying()).pinned_until = world.now + 5 * arrival
        if rng.random() < 0.005:
            for job in world.jobs:
                job.stored = 0
        world.tick()

    world.crash_rate = world.eviction_rate = world.crashes = 0
    for job in world.jobs:
        job.crashes = False
    world.run_until(world.done)
    assert len(world.durations) == submitted
    stored = sum(job.stored for job in world.jobs)
    world.assert_settles()
    assert sum(job.stored for job in world.jobs) == stored

    for job in world.jobs:
        job.stored = 0
    world.assert_settles()
    assert len(world.jobs) == minimum


def test_jobs_that_always_crash_stop_being_replaced():
    world = World(Random(0), arrival=4, minimum=1, maximum=8, slots=4, step=1)
    world.crash_rate = 1
    decisions = [world.tick() for _ in range(200)]
    assert world.bought == CRASH_LIMIT and "crashed" in decisions[-1].reason


def test_an_evicted_node_gets_one_replacement():
    world = World(Random(0), arrival=10, minimum=2, maximum=8, slots=4, step=1)
    world.assert_settles()
    world.jobs.pop()
    world.assert_settles()
    assert (world.bought, len(world.jobs)) == (3, 2)


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_quick_nodes_are_bought_for_half_a_minute_of_work_and_given_up_soon_after(slots):
    world = World(Random(0), arrival=4, minimum=1, maximum=2, slots=slots, step=0.25)
    world.run_until(world.staying)
    world.ready.extend([0.25] * 120 * slots)
    world.run_until(world.done)
    ended = world.now
    assert len(world.staying()) == 2
    world.run_until(lambda: len(world.jobs) == 1)
    assert 5 <= world.now - ended <= 15
    assert world.bought == 2


@pytest.mark.parametrize("name", ["burst", "CPU then GPU"])
def test_the_benchmark_bills_every_strategy_for_boot_work_and_linger_and_none_beats_the_oracle(name):
    workload = workloads.make(name, seed=0)
    stages = [stage for submission in workload.submissions for stage in submission.stages]
    work = sum(sum(stage.durations) / workloads.SLOTS[stage.pool] for stage in stages)
    _, best = best_plan(workload)
    for outcome in (best, *(Simulation(workload, strategy()).run() for strategy in (Policy, Stock))):
        assert outcome.completion > BOOT[0]
        assert outcome.node_hours * 3600 > work + BOOT[0] + LINGER * len(outcome.bills)
        assert best.product <= outcome.product < float("inf")
