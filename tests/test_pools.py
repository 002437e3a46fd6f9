"""Limits, sleep, draining and the loop, in this process and on a given clock."""

import asyncio
import os
import threading

import pytest
from distributed.core import Status
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from amldask.model import cost
from amldask.model.pool import MOVES, Phase
from amldask.model.wishes import EndPool, Wake
from amldask.scheduler import transfer
from amldask.settings.values import NODE_HOURS, Budget
from amldask.store import usage
from tests.in_process import SESSION, InProcess

pytestmark = pytest.mark.filterwarnings("ignore:amldask, session")
MINUTE = 60
HOUR = 3600
#: Ends the task `wait_for_release`.
RELEASED = threading.Event()


@pytest.fixture
def start():
    started = []

    def start(**limits):
        started.append(InProcess(**limits))
        return started[-1]

    yield start
    for session in started:
        session.close()


def sizes(session, pool=None):
    return sorted(job.nodes for job in session.live(pool).values())


def test_every_phase_can_end_and_only_a_wish_leads_on_from_there():
    assert MOVES.keys() == set(Phase)
    assert all(Phase.ENDED in MOVES[phase] for phase in set(Phase) - {Phase.ENDED})
    assert MOVES[Phase.ENDED] == {Phase.ACTIVE}


def test_the_idle_limit_warns_and_then_ends_the_pool(start):
    session = start(idle_timeout=HOUR)
    session.set_pool("cpu", 1)

    session.wait(54 * MINUTE)
    assert not session.warnings()
    session.wait(2 * MINUTE)
    assert "In 5m the pools end" in session.warnings() and sizes(session) == [1]
    session.wait(5 * MINUTE)
    assert not session.live() and session.pool("cpu").ended


def test_a_running_task_holds_off_the_idle_limit_and_sleep(start):
    session = start(idle_timeout=HOUR, sleep_after=MINUTE)
    session.set_pool("cpu", 1)
    RELEASED.clear()
    running = session.submit(wait_for_release)

    session.wait(5 * HOUR, steps=10)
    assert sizes(session) == [1]
    RELEASED.set()
    assert session.gather(running)


def test_a_pools_end_stalls_a_session_only_once_a_task_waits(start):
    session = start()
    session.set_pool("cpu", 1, lifetime=HOUR)
    session.wait(2 * HOUR, steps=4)
    snapshot = session.snapshot()
    assert not (session.live() or snapshot.starved or snapshot.stalled)

    waiting = session.submit(abs, -1)
    session.wait(1)
    assert "lifetime is over" in session.snapshot().stalled and not waiting.done()


def test_a_call_of_client_run_holds_off_sleep(start):
    session = start(sleep_after=MINUTE)
    session.set_pool("cpu", 1)
    RELEASED.clear()
    calling = session.loop.create_task(session.client.run(wait_off_the_loop, asynchronous=True))
    session.until(lambda: session.scheduler.set_up.busy)

    session.wait(10 * MINUTE, steps=10)
    assert sizes(session) == [1]
    RELEASED.set()
    assert list(session.run(calling).values()) == [True]
    session.wait(2 * MINUTE, steps=2)
    assert not session.live()


def test_the_idle_limit_counts_from_when_a_pool_joins(start):
    session = start(idle_timeout=10 * MINUTE)
    session.boots = False
    session.set_pool("cpu", 1)
    session.wait(HOUR, steps=6)

    session.boots = True
    session.wait(9 * MINUTE, steps=9)
    assert sizes(session) == [1]
    session.wait(5 * MINUTE, steps=5)
    assert not session.live()


def test_held_results_put_the_held_timeout_in_place_of_the_idle_one(start):
    session = start(idle_timeout=MINUTE, held_timeout=HOUR)
    session.set_pool("cpu", 1)
    held = session.scatter("held")

    session.wait(50 * MINUTE, steps=5)
    assert sizes(session) == [1]
    session.wait(20 * MINUTE, steps=10)
    assert not session.live() and session.gather(held) == "held"


def test_queued_nodes_count_as_coming_and_are_not_cancelled(start):
    session = start()
    session.boots = False
    session.set_pool("cpu", 1, most=2)
    waiting = [session.submit(abs, number) for number in range(200)]

    session.wait(HOUR, steps=20)

    assert [job.status for job in session.backend.jobs.values()] == ["Queued"] * 2, waiting


def test_a_pool_whose_jobs_keep_crashing_stalls_until_it_is_asked_again(start):
    session = start()
    session.boots = False
    session.backend.failure = lambda name: "No driver."
    session.set_pool("cpu", 1, most=2)
    for _ in range(10):
        for job in session.live().values():
            job.status = "Failed"
        session.wait(MINUTE, steps=2)

    assert len(session.backend.jobs) == 3 and session.pool("cpu").phase is Phase.STALLED
    assert "no longer replaced" in session.snapshot().obstacles["cpu"]
    session.set_pool("cpu", 1)
    assert sizes(session) == [1] and session.pool("cpu").phase is Phase.ACTIVE


def test_a_job_ended_by_the_budget_is_never_replaced(start):
    session = start(budget=Budget(1, NODE_HOURS))
    session.set_pool("cpu", 1, most=2)
    session.wait(HOUR + MINUTE, steps=4)
    waiting = session.submit(abs, -1)

    session.wait(HOUR, steps=10)

    assert len(session.backend.jobs) == 1 and not session.live() and not waiting.done()


def test_an_adaptive_pool_whose_work_cannot_run_is_not_bought_again(start):
    session = start(idle_timeout=10 * MINUTE)
    session.set_pool("cpu", 1, most=1)
    (worker,) = session.workers("cpu")
    session.scheduler.handle_worker_status_change(Status.paused, worker.address, "full")
    waiting = [session.submit(abs, number) for number in range(3)]

    session.wait(HOUR, steps=30)

    assert len(session.backend.jobs) == 1 and not session.live() and session.pool("cpu").ended
    assert "3 tasks cannot run" in session.snapshot().stalled and not any(future.done() for future in waiting)


def test_an_idle_adaptive_pool_comes_back_for_the_next_task(start):
    session = start(idle_timeout=10 * MINUTE)
    session.set_pool("cpu", 1, most=1)
    session.wait(20 * MINUTE, steps=10)
    assert not session.live()

    future = session.submit(abs, -1)
    session.wait(2, steps=2)
    assert session.gather(future) == 1


@pytest.mark.parametrize("limit", ["budget", "idle", "lifetime"])
@pytest.mark.parametrize("broken", ["room", "new_file"])
def test_a_limit_holds_when_the_keeper_fails_and_status_says_so(start, limit, broken):
    limits = {"budget": {"budget": Budget(1, NODE_HOURS)}, "idle": {"held_timeout": HOUR}}
    session = start(**limits.get(limit, {}))
    session.set_pool("cpu", 1, lifetime=HOUR if limit == "lifetime" else None)
    held = session.scatter(1)
    setattr(session.scheduler.keeper.disk, broken, None)

    session.wait(HOUR + MINUTE, steps=61)

    assert not session.live() and session.pool("cpu").ended, held
    told = " ".join(session.snapshot().notes) + session.warnings()
    assert ("The scheduler fails at" if broken == "room" else "Not kept: 1 result") in told


def test_a_check_that_fails_stops_no_other_and_shows_until_it_works_again(start):
    session = start(idle_timeout=10 * MINUTE)
    session.set_pool("cpu", 1, lifetime=HOUR)
    expiring, session.api.limits._expiring = session.api.limits._expiring, None

    session.wait(1)
    assert "fails at checking lifetimes" in session.snapshot().notes[0]
    session.api.limits._expiring = expiring
    session.wait(1)
    assert session.snapshot().notes == []
    session.api.limits._expiring = None
    session.wait(12 * MINUTE, steps=12)
    assert not session.live()


@pytest.mark.parametrize("waker", ["task", "pool-up", "wait"])
def test_a_pool_wakes_in_the_jobs_that_it_slept_in_and_can_then_shrink(start, waker):
    session = start(sleep_after=MINUTE)
    session.set_pool("cpu", 1)
    session.set_pool("cpu", 2)
    held = session.scatter("held")
    session.wait(2 * MINUTE)
    assert not session.live() and session.pool("cpu").phase is Phase.ASLEEP

    if waker == "task":
        future = session.submit(len, held)
        session.wait(2, steps=2)
        assert session.gather(future) == 4
    else:
        session.set_pool("cpu", 2) if waker == "pool-up" else session.wish(Wake())
        session.wait(2, steps=2)

    assert sizes(session) == [1, 1] and session.pool("cpu").phase is Phase.ACTIVE
    assert not session.set_pool("cpu", 1)[0].refusal
    assert sizes(session) == [1] and session.gather(held) == "held"


def test_one_pools_held_timeout_leaves_another_asleep(start):
    session = start(sleep_after=MINUTE, held_timeout=HOUR)
    session.set_pool("holding", 1)
    unpicklable = session.submit(threading.Lock, resources={"pool-holding": 1})
    session.run(unpicklable._state.wait())
    session.set_pool("cpu", 1)

    session.wait(HOUR + 10 * MINUTE, steps=14)
    assert not session.live() and session.pool("holding").ended

    future = session.submit(abs, -1)
    session.wait(2, steps=2)
    assert session.gather(future) == 1


def test_a_command_that_stands_in_for_the_scheduler_passes_no_ceiling(start):
    session = start(sleep_after=MINUTE)
    session.backend.ceiling = 2
    session.set_pool("cpu", 1)
    session.set_pool("cpu", 2)
    session.wait(2 * MINUTE)
    session.backend.nodes_elsewhere, session.backend.is_signed_out = 1, True

    session.wish(Wake())
    assert len(session.snapshot().unsent) == 2
    assert "would pass a ceiling" in session.stand_in().refusal
    session.backend.is_signed_out = False
    session.wait(40, steps=4)

    assert sizes(session) == [1]


def test_a_job_that_waited_for_a_sign_in_is_put_to_the_gate_again(start):
    session = start(sleep_after=10 * MINUTE)
    session.backend.ceiling = 2
    session.set_pool("cpu", 2)
    session.wait(11 * MINUTE)
    session.backend.is_signed_out = True
    session.wish(Wake())
    assert session.snapshot().unsent
    session.backend.nodes_elsewhere, session.backend.is_signed_out = 1, False

    session.wait(10, steps=5)

    assert not session.live() and "would pass a ceiling" in session.snapshot().obstacles["cpu"]


def test_a_damaged_kept_file_is_computed_again_and_never_served(start):
    session = start(sleep_after=MINUTE)
    session.set_pool("cpu", 1)
    zeros = session.submit(bytes, 1000)
    session.gather(zeros)
    session.wait(2 * MINUTE)
    (file,) = session.scheduler.keeper.files.values()
    path = session.scheduler.keeper.disk.path(file)
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)

    assert session.run(session.scheduler.keeper.read([zeros.key])) == {}
    session.wait(2, steps=2)
    assert session.gather(zeros) == bytes(1000) and "cannot be read" in session.warnings()


def test_a_refused_end_leaves_the_pool_as_it_was(start):
    session = start(keep_limit=0)
    session.set_pool("cpu", 1)
    held, before = session.scatter(1), session.pool("cpu")

    assert "--keep-limit is off" in session.end_pool("cpu").refusal

    assert session.pool("cpu") == before and session.gather(session.submit(abs, held)) == 1


def test_a_pool_buys_nothing_while_it_drains_and_ends_though_its_command_has_gone(start):
    session = start()
    session.set_pool("cpu", 1)
    session.set_pool("cpu", 2)
    RELEASED.clear()
    running = session.submit(wait_for_release)
    idle = next(name for name, job in session.live().items() if not busy(session, job))
    ending = session.loop.create_task(
        session.api.wishes.grant(EndPool(pool="cpu", detail="Bye.", timeout=30))
    )
    session.run(asyncio.sleep(0))
    assert session.pool("cpu").phase is Phase.DRAINING

    async def lose_a_job():
        await session.scheduler.end_jobs([session.state.jobs[idle]], "eviction", "It was pre-empted.")
        session.api.step()

    session.run(lose_a_job())
    RELEASED.set()
    session.run(ending)
    session.wait(MINUTE)

    assert len(session.backend.jobs) == 2 and not session.live() and session.gather(running)


def busy(session, job):
    return any(session.scheduler.workers[worker.address].processing for worker in job.workers)


def wait_for_release():
    return RELEASED.wait(60)


async def wait_off_the_loop():
    return await asyncio.to_thread(wait_for_release)


class Unwelcome:
    """A result that no other worker can unpickle, as when its package is missing there."""

    def __reduce__(self):
        return __import__, ("a_package_that_is_missing",)


def test_a_result_that_the_receiver_cannot_read_is_kept_and_holds_back_no_other(start):
    session = start()
    session.set_pool("big", 1)
    unwelcome, number = session.submit(Unwelcome), session.submit(abs, -7)
    session.gather(number)
    session.set_pool("cpu", 1)

    assert not session.end_pool("big").refusal

    (receiver,) = session.workers("cpu")
    assert dict(receiver.data) == {number.key: 7}
    assert list(session.scheduler.keeper.files) == [unwelcome.key]


def test_results_are_kept_when_the_receiver_does_not_answer(start, monkeypatch):
    monkeypatch.setattr(transfer, "ANSWER_TIME", 0.1)
    session = start()
    session.set_pool("big", 1)
    held = session.scatter("held")
    session.set_pool("cpu", 1)
    session.workers("cpu")[0].handlers["amldask_receive"] = lambda **request: asyncio.Event().wait()

    assert not session.end_pool("big").refusal

    assert session.scheduler.keeper.holds(held.key) and session.gather(held) == "held"


def test_a_lifetime_keeps_results_even_where_another_pool_seems_to_have_room(start):
    session = start()
    session.set_pool("big", 1, lifetime=HOUR)
    held = session.scatter("held")
    session.set_pool("cpu", 1)

    session.wait(HOUR - 100)
    assert held.key in session.scheduler.keeper.files and sizes(session, "big") == [1]
    session.wait(100, steps=2)
    assert sizes(session, "big") == [] and session.gather(held) == "held"


def test_a_job_whose_worker_closes_as_it_starts_fails(start):
    session = start()
    session.boots = False
    session.set_pool("cpu", 2)
    ((name, job),) = session.live().items()
    job.status = "Running"
    for rank in range(2):
        session.run(session._boot(name, job, rank))
    session.run(job.workers.pop().close())

    session.wait(3 * MINUTE, steps=6)

    assert not session.live() and "closed while the job was starting" in session.warnings()


POOL = st.sampled_from(["cpu", "big"])


class Phases(RuleBasedStateMachine):
    """Commands, clients, Azure and time act on two pools in any order."""

    session = None

    @initialize(
        budget=st.sampled_from([None, 3, 30]),
        ceiling=st.sampled_from([None, 2, 3]),
        sleep_after=st.sampled_from([None, 10 * MINUTE]),
    )
    def start(self, budget, ceiling, sleep_after):
        usage.path(SESSION).unlink(missing_ok=True)
        budget = budget and Budget(budget, NODE_HOURS)
        self.session = InProcess(
            idle_timeout=HOUR, held_timeout=2 * HOUR, budget=budget, sleep_after=sleep_after
        )
        self.session.backend.ceiling = ceiling
        self.session.backend.on_submit = self.check_purchase
        self.faults = []
        self.wishes = []
        self.values = {}
        self.unrunnable = []

    def check_purchase(self, name, job):
        """It runs in the scheduler's thread, where an error would only be logged."""
        state, backend = self.session.state, self.session.backend
        pool, budget = state.pools[job.pool], state.limits.budget
        nodes = sum(job.nodes for job in state.active())
        has_work = any(not future.done() for future in self.values)
        faults = {
            "past the ceiling": backend.ceiling and nodes > backend.ceiling,
            "past the budget": budget and cost.budget_left(budget, state.jobs.values(), state.now()) <= 0,
            "past the lifetime": pool.deadline and state.now() >= pool.deadline,
            "past the target": state.staying(pool) > pool.target.maximum,
            "in the wrong phase": pool.phase not in (Phase.ACTIVE, Phase.WAKING),
            "with no work that can run": state.staying(pool) > pool.target.minimum and not has_work,
        }
        self.faults += [f"{name} was bought {fault}" for fault, is_so in faults.items() if is_so]

    @rule(
        pool=POOL,
        nodes=st.integers(0, 2),
        more=st.sampled_from([None, 1]),
        lifetime=st.sampled_from([None, HOUR]),
    )
    def set_pool(self, pool, nodes, more, lifetime):
        before = self.session.pool(pool)
        reply, wish = self.session.set_pool(pool, nodes, more and nodes + more, lifetime)
        self.wishes.append(wish)
        assert not reply.refusal or self.session.pool(pool).wanted == before.wanted

    @rule(pool=POOL)
    def end_pool(self, pool):
        assert not self.session.end_pool(pool).refusal
        assert not self.session.state.staying(self.session.pool(pool))

    @precondition(lambda self: self.wishes)
    @rule()
    def take_back(self):
        self.session.take_back(self.wishes.pop())

    @precondition(lambda self: self.session.scheduler.running)
    @rule()
    def scatter(self):
        value = os.urandom(4)
        self.values[self.session.scatter(value)] = value

    @rule(number=st.integers(1, 9))
    def submit(self, number):
        self.values[self.session.submit(abs, -number)] = number
        self.wait(2)

    @rule()
    def submit_what_no_pool_can_run(self):
        self.unrunnable.append(self.session.submit(abs, 0, resources={"GPU": 1}))

    @precondition(lambda self: self.session.live())
    @rule(index=st.integers(0, 3))
    def evict(self, index):
        """Only here may a result be lost."""
        names = list(self.session.live())
        name = names[index % len(names)]
        there = {key for worker in self.session.backend.jobs[name].workers for key in worker.data}
        for future in [future for future in self.values if future.key in there]:
            del self.values[future]
            self.session.run(self.session.client.cancel(future))
        self.session.evict(name)

    @rule(boots=st.booleans())
    def nodes_come_or_not(self, boots):
        self.session.boots = boots

    @rule(seconds=st.sampled_from([30, 15 * MINUTE, 70 * MINUTE]))
    def wait(self, seconds):
        """No step passes the moment before the budget or a lifetime at which results are kept."""
        session = self.session
        until = session.time + seconds
        while session.time < until:
            self.finish_tasks()
            deadlines = [job.deadline - session.time for job in session.state.active() if job.deadline]
            nearest = min([*deadlines, session.api.limits.countdown.get("budget", HOUR)])
            session.wait(min(until - session.time, max(nearest - 100, 20), 20 * MINUTE))

    def finish_tasks(self):
        async def finish():
            while any(worker.processing for worker in self.session.scheduler.workers.values()):
                await asyncio.sleep(0.002)

        self.session.run(finish())

    @invariant()
    def no_purchase_was_wrong_and_no_check_fails(self):
        assert not self.faults and not self.session.scheduler.failing

    @invariant()
    def no_held_result_is_lost(self):
        self.finish_tasks()
        done = [future for future in self.values if future.status != "pending"]
        assert all(self.session.scheduler.tasks[future.key].state == "memory" for future in done)
        assert self.session.gather(done) == [self.values[future] for future in done]

    def teardown(self):
        """Left alone, every pool ends or sleeps, and stays so."""
        if self.session is None:
            return
        try:
            self.session.boots = True
            self.wait(3 * HOUR)
            assert not self.session.live()
            self.no_held_result_is_lost()
            self.no_purchase_was_wrong_and_no_check_fails()
        finally:
            self.session.close()


Phases.TestCase.settings = settings(
    max_examples=int(os.environ.get("TEST_EXAMPLES", 12)), stateful_step_count=20
)
TestPhases = Phases.TestCase
