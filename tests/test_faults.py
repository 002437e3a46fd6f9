"""Random operations under random faults never make a duplicate job, a lost job or a false "done"."""

import json
import os
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support import kill, own_processes, seeds_of_commit, until, write

SHARDS, SEQUENCES, REAL_SEQUENCES = 8, 25, 3
(TODAYS,) = seeds_of_commit(range(SHARDS), 1)
SEEDS = [pytest.param(seed, marks=() if seed == TODAYS else pytest.mark.slow) for seed in range(SHARDS)]
POOLS = ("cpu", "big")
REQUESTS = [
    ("PUT", "/jobs/"),
    ("GET", "/jobs$"),
    ("GET", "/jobs/"),
    ("POST", "/cancel"),
    ("GET", "/computes/"),
    ("*", ""),
]


class Model:
    """Drives one session. The stand-in's jobs are the truth that each command's word is held against."""

    def __init__(self, azure, task, seed):
        self.azure, self.task, self.random = azure, task, random.Random(seed)
        self.session = f"s{seed}"
        #: The most nodes that any command has asked of each pool since it was last empty.
        self.asked = Counter()
        self.story = []

    def pool_up(self, most=3):
        pool, nodes = self.random.choice(POOLS), self.random.randint(1, most)
        self.asked[pool] = max(self.asked[pool], nodes)
        return ["pool-up", "--pool", pool, "--nodes", max(nodes, self.asked[pool]), "--no-wait"]

    def operation(self, most=3):
        down = ["down", "--timeout", 1, "--keep-scheduler", *self.random.choice([[], ["--pool", "cpu"]])]
        return (
            self.pool_up(most) if self.random.random() < 0.7 else self.random.choice([down, down, ["status"]])
        )

    def inject(self, running):
        """Returns options for the command. `running` will hold its process."""
        azure, pick = self.azure, self.random.choice
        record = Path(os.environ["AMLDASK_HOME"], "sessions", self.session, "record.json")
        fault = pick(
            [
                "http",
                "http",
                "lost reply",
                "kill",
                "kill",
                "sign-out",
                "hang",
                "disk",
                "record",
                "twice",
                "none",
            ]
        )
        method, pattern = pick(REQUESTS)
        if fault == "http":
            azure.fail(method, pattern, pick([429, 500, 503, "drop", "drop", 401, 403]), skip=pick([0, 0, 1]))
        elif fault == "lost reply":
            azure.fail(*pick([("PUT", "/jobs/"), ("POST", "/cancel")]), "lose")
        elif fault == "kill":  # The request is still handled, as one already on the wire would be.
            azure.fail(method, pattern, lambda: until(lambda: running)[0].kill(), skip=pick([0, 0, 1, 3]))
        elif fault == "sign-out":
            azure.fail(method, pattern, lambda: setattr(azure, "signed_out", True))
        elif fault == "hang":
            azure.cancel_delay = 3600
        elif fault == "record" and record.exists():
            pick([lambda: record.write_text(record.read_text()[:40]), lambda: shutil.rmtree(record.parent)])()
        self.story.append((fault, method, pattern))
        return fault

    def step(self, command):
        running = []
        fault = self.inject(running)
        for _ in range(2 if fault == "twice" else 1):
            running.append(
                self.task.start(*command, "--session", self.session, "--json", full_disk=fault == "disk")
            )
        if fault == "kill" and self.random.random() < 0.4:
            time.sleep(self.random.uniform(0, 0.3))
            running[0].kill()
        results = [process.finish() for process in running]
        self.story.append((command, [(done.returncode, done.stdout, done.stderr) for done in results]))
        for done in results:
            self.check(command, done)
        self.azure.faults.clear()
        self.azure.signed_out, self.azure.cancel_delay = False, 0

    def jobs(self, pool=None):
        mine = [
            job for job in self.azure.live_jobs() if job.definition["tags"]["dask_session"] == self.session
        ]
        return [job for job in mine if pool in (None, job.cluster)]

    def check(self, command, done):
        assert done.returncode in (0, 1, -9) and "Traceback" not in done.stderr, self.story
        for pool in POOLS:
            assert (
                sum(job.count for job in self.jobs(pool) if not job.cancel_requested) <= self.asked[pool]
            ), self.story
        if command[0] == "down" and done.stdout and done.returncode != -9:
            result = json.loads(done.stdout)
            left = {job.name for job in self.jobs("cpu" if "--pool" in command else None)}
            assert not left & set(result["ended"]), self.story
            assert not (left and done.returncode == 0), self.story
            assert (
                left <= set(result["remaining"])
                or "may have other jobs" in done.stderr
                or "Nothing was ended" in done.stderr
            ), self.story

    def sequence(self, number):
        self.story, self.asked = [number], Counter()
        self.azure.list_lag = self.random.choice([0, 0, 3600]) if self.scheduler() else 0
        self.step(self.pool_up())
        if self.random.random() < 0.5:
            self.step(self.operation())
        if number % 12 == 11:
            self.azure.list_lag = 0
            for process in self.scheduler():
                kill(process)
        last = ["down", "--timeout", 1, *([] if number % 12 in (5, 11) else ["--keep-scheduler"])]
        self.step(last)
        if self.jobs() or self.story[-1][1][0][0]:
            self.azure.list_lag = 0
            self.task("down", "--session", self.session, "--keep-scheduler")
        assert self.jobs() == [], self.story
        for job in list(self.azure.jobs):  # Only so that listings stay one page long.
            if job != "bystander" and len(self.azure.jobs) > 20:
                self.azure.jobs[job].definition["properties"] = {}

    def scheduler(self):
        return [process for process in own_processes() if "amldask.scheduler" in process.cmdline()]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", SEEDS)
def test_after_any_sequence_down_leaves_no_live_job_or_names_it(azure, task, seed):
    azure.run_jobs, azure.cancel_delay, task.poll_interval = False, 0, 0.03
    labels = {"dask_session": "bystander", "dask_owner": "someone", "dask_role": "worker"}
    bystander = azure.add_job("bystander", status="Running", tags=labels, properties=labels)
    model = Model(azure, task, seed)
    for number in range(SEQUENCES):
        model.sequence(number)
    task("down", "--all")
    assert azure.live_jobs() == [bystander] and len(azure.jobs) > SEQUENCES // 2
    until(lambda: not own_processes())


def test_with_real_nodes_a_pool_heals_to_its_target_and_down_leaves_nothing(azure, task):
    azure.cancel_delay, task.poll_interval = 0, 0.05
    model = Model(azure, task, seed=SHARDS)
    write("amldask.yaml", "nworkers: 1\nnthreads: 1")

    def at_its_target():
        before = {job.name for job in model.jobs()}
        pools = [pool for each in task.json("status")["sessions"] for pool in each["pools"]]
        shown = {job["name"] for pool in pools for job in pool["jobs"]}
        assert before & {job.name for job in model.jobs()} <= shown, model.story
        return all(pool["nodes_joined"] == pool["nodes"] == pool["target_nodes"] for pool in pools)

    for number in range(REAL_SEQUENCES):
        model.story, model.asked = [number], Counter()
        model.step(model.pool_up(most=2))
        task(*model.pool_up(most=2)[:-1], "--session", model.session)
        job = model.random.choice(model.jobs())
        model.azure.fail(*model.random.choice(REQUESTS[:3]), model.random.choice([500, "lose", "drop"]))
        model.random.choice([job.evict, job.evict, job.cancel, job.nodes[0].kill])()
        until(lambda job=job: job not in model.jobs())
        model.step(model.operation(most=2))
        until(at_its_target)
        model.check(["status"], task("status"))
        task("down", "--session", model.session, "--keep-scheduler")
        assert model.jobs() == [], model.story
    task("down")
    until(lambda: not own_processes())


def test_two_first_commands_at_once_make_one_session_and_one_job(azure, task):
    azure.run_jobs = False
    both = [task.start("pool-up", "--no-wait", "--json") for _ in range(2)]
    first, second = (json.loads(process.finish().stdout) for process in both)
    assert first == second and len(azure.jobs) == 1


def test_a_record_of_a_later_release_is_never_overwritten(azure, task):
    path = Path(os.environ["AMLDASK_HOME"], "sessions", "s", "record.json")
    path.parent.mkdir(parents=True)
    path.write_text(text := '{"format": 99, "session": "s"}')
    assert "from a later amldask" in task("pool-up", "--session", "s", code=1).stderr
    task("down", "--session", "s")
    assert path.read_text() == text and not azure.jobs
