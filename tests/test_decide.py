"""Whatever happens to a pool, its decisions make no duplicate, forget no job and pass no ceiling."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from amldask.model import policy
from amldask.model.decide import Allowance, decide
from amldask.model.job import MOVES, Job, State, merged
from amldask.model.pool import Pool, Target, Wanted

JOB = st.integers(0, 20)


class OnePool(RuleBasedStateMachine):
    """It acts on each decision as the scheduler does, and lets anything happen to the jobs in between."""

    def __init__(self):
        super().__init__()
        self.pool, self.jobs, self.now = Pool(name="cpu"), [], 1000.0
        self.ceiling = self.refusal = None
        self.ready = 0
        #: The most that the user's last request, and what others have added since, allow.
        self.allowed = 0
        self.never_replaced, self.bought_since_a_join = set(), 0

    def active(self):
        return [job for job in self.jobs if job.active]

    def nodes(self):
        return sum(job.nodes for job in self.active())

    def pick(self, index, *states):
        found = [job for job in self.jobs if job.state in states]
        return found[index % len(found)] if found else None

    def end(self, job, reason):
        job.end(reason, "why", self.now)
        self.pool = self.pool.after_end(
            job, sum(j.nodes for j in self.active() if j.state is not State.DRAINING)
        )
        if not self.pool.wanted.adaptive and (
            reason == "user" or not job.replaceable or not self.pool.wanted.replace
        ):
            self.never_replaced.add(job.name)

    def decision(self, jobs):
        nodes = tuple(
            policy.NodeView(
                job.name, self.now - job.submitted, bool(job.joined), job.state is State.DRAINING, 0, 1e4
            )
            for job in self.active()
            if job.nodes == 1
        )
        work = (policy.Work(self.ready, 0, 0, 60.0, 0),) if self.ready else ()
        room = None if self.ceiling is None else self.ceiling - self.nodes()
        load = policy.PoolView(0, 0, 1, 0, nodes, work)
        return decide(self.pool, jobs, self.now, Allowance(self.refusal, room), load)

    def act(self, decision):
        for nodes, lineage in decision.submit:
            job = Job(pool="cpu", nodes=nodes, replaces=lineage, replaceable=True, submitted=self.now)
            self.jobs.append(job)
            assert self.ceiling is None or self.nodes() <= self.ceiling
            assert self.nodes() <= self.allowed
            assert not (self.refusal or self.pool.ended) and self.now < (self.pool.deadline or 1e18)
            self.bought_since_a_join += 1
        for job in self.jobs:
            if job.name in decision.cancel:
                assert not job.joined
                self.end(job, "idle")
            elif job.name in decision.drain:
                assert job.active and job.state is not State.DRAINING
                job.move(State.DRAINING)
        self.now += 1

    @rule(low=st.integers(0, 4), more=st.integers(0, 3), flags=st.tuples(*[st.booleans()] * 4))
    def ask(self, low, more, flags):
        adaptive, one_node_jobs, replace, lifetime = flags
        wanted = Wanted(
            target=Target(low, low + more * adaptive),
            adaptive=adaptive,
            one_node_jobs=adaptive or one_node_jobs,
            replace=replace,
            deadline=self.now + 3600 if lifetime else None,
        )
        self.pool = self.pool.renewed("cpu", wanted, is_live=False)
        self.allowed = self.pool.target.maximum
        self.bought_since_a_join, self.never_replaced = 0, set()
        self.act(self.decision(self.active()))

    @rule()
    def step(self):
        self.act(self.decision(self.jobs))
        again = self.decision(self.jobs)
        assert not again.submit or self.pool.wanted.adaptive, "the same loss was replaced twice"

    @rule(nodes=st.integers(1, 2))
    def someone_adds_a_job(self, nodes):
        self.jobs.append(Job(pool="cpu", nodes=nodes, submitted=self.now))
        self.pool = self.pool.grown(nodes)
        self.allowed += 0 if self.pool.wanted.adaptive else nodes

    @rule(index=JOB)
    def a_job_joins(self, index):
        if job := self.pick(index, State.REQUESTED, State.LOST):
            job.move(State.STARTING), job.move(State.RUNNING)
            job.joined, self.bought_since_a_join = job.joined or self.now, 0
            self.pool = self.pool.after_join(job)

    @rule(index=JOB)
    def a_job_is_lost(self, index):
        if job := self.pick(index, State.RUNNING):
            job.move(State.LOST)

    @rule(index=JOB, reason=st.sampled_from(["failure", "failure", "eviction", "eviction", "user"]))
    def a_job_ends(self, index, reason):
        if job := self.pick(index, State.REQUESTED, State.RUNNING, State.LOST):
            before = self.pool.target.maximum
            self.end(job, reason)
            if job.name in self.never_replaced:  # The target makes room for no more than are left.
                assert self.pool.target.maximum <= max(before - job.nodes, self.nodes())

    @rule(index=JOB, moved=st.booleans())
    def a_drain_ends(self, index, moved):
        if job := self.pick(index, State.DRAINING):
            self.end(job, "idle") if moved else job.move(State.RUNNING if job.joined else State.REQUESTED)

    @rule(ceiling=st.none() | st.integers(1, 5), spent=st.booleans(), ready=st.sampled_from([0, 500]))
    def things_change(self, ceiling, spent, ready):
        self.ceiling, self.refusal, self.ready = ceiling, "The budget is spent." if spent else None, ready

    @rule(seconds=st.sampled_from([30, 700, 4000]))
    def time_passes(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.jobs)
    @rule()
    def a_limit_ends_it(self):
        self.pool = self.pool.finished("No task ran.")
        for job in self.active():
            self.end(job, "idle")

    @invariant()
    def no_lineage_has_two_jobs(self):
        lineages = [job.lineage for job in self.active() if not self.pool.wanted.adaptive and job.replaces]
        originals = {job.name for job in self.active()}
        assert not originals & set(lineages)

    @invariant()
    def the_target_is_reached_or_on_its_way_or_explained(self):
        decision, (low, high) = self.decision(self.jobs), self.pool.target
        staying = sum(job.nodes for job in self.active() if job.state is not State.DRAINING)
        trying_one = self.pool.crashes and self.active()
        if self.nodes() < low:
            assert decision.submit or decision.obstacle or trying_one or decision.reason
        if staying > high and not self.pool.wanted.adaptive:
            left = staying - sum(job.nodes for job in self.jobs if job.name in decision.drain)
            assert left == high or decision.obstacle

    @invariant()
    def trying_is_bounded(self):
        assert self.bought_since_a_join <= 7 + 10 + 3 or self.ready


OnePool.TestCase.settings = settings(max_examples=150, stateful_step_count=40)
TestOnePool = OnePool.TestCase


def test_every_state_leads_to_final_and_nothing_leaves_it():
    assert MOVES.keys() == set(State) and not MOVES[State.FINAL]
    assert all(State.ENDING in MOVES[state] for state in set(State) - {State.ENDING, State.FINAL})


def test_of_two_copies_the_first_reason_and_the_higher_spend_stand():
    running = Job(state=State.RUNNING, started=0.1, nodes=2)
    first, second = running.model_copy(), running.model_copy(update={"started": None})
    first.end("idle", "", 1800.1), second.end("user", "", 1900), second.move(State.FINAL)
    for job in (merged(first, second), merged(second, first), merged(merged(second, first), running)):
        assert (job.reason, job.node_hours, job.state) == ("idle", 1, State.FINAL)
