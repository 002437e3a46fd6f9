"""A program gives the answer that it gives in one process, or an error that names the fix.

A seed picks a program of `tests/parity/programs` and what disturbs the session between its steps.
`scripts/parity 200` runs that many seeds.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from amldask.control.client import SchedulerClient
from tests.parity.harness import MARK, UNLOADED_EDIT
from tests.support import BIN, kill, scheduler_process, seeds_of_commit, session_status, until, write

FOLDER = Path(__file__).with_name("parity")
PROGRAMS = sorted(FOLDER.glob("programs/*.py"))
USUAL_SEEDS = seeds_of_commit(range(200), 2)
SEEDS = range(int(os.environ["PARITY_SEEDS"])) if "PARITY_SEEDS" in os.environ else USUAL_SEEDS
#: The share of the seeds whose scheduler is killed, and whose program is then resumed.
RESUMED = 0.2
#: The only errors that may stand for an answer, each with the disturbance or the place that excuses it.
EXCUSED = {
    "evict": re.compile(r"was lost with its node.*Scatter it again", re.DOTALL),
    "off the share": re.compile(r"Use amldask.shared_path"),
}


def start(program, mode, folder):
    folder.mkdir(exist_ok=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, FOLDER / "harness.py", mode, program], cwd=folder, text=True, **pipes
    )


def start_run(program, *flags):
    """Its errors go to a file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [BIN / "amldask", "run", FOLDER / "harness.py", *map(str, flags), "--", "session", program]
    with open(Path.home() / "run.log", "w") as log:
        return subprocess.Popen(command, text=True, stderr=log, **pipes)


def messages(process):
    for line in process.stdout:
        if line.startswith(MARK):
            yield json.loads(line.removeprefix(MARK))


class Disturbances:
    """Each gets the files that the program has loaded."""

    def __init__(self, azure, task, picks):
        self.azure, self.task, self.picks = azure, task, picks
        self.scheduler = SchedulerClient(session_status(task)["scheduler"])

    def nothing(self, files):
        pass

    def sleep(self, files):
        self.task("scheduler-up", "--sleep-after", 1)
        until(lambda: all(pool.phase == "asleep" for pool in self.scheduler.snapshot().pools.values()))
        self.task("scheduler-up", "--sleep-after", "off")

    def evict(self, files):
        snapshot = self.scheduler.snapshot()
        if jobs := [name for name, workers in snapshot.workers.items() if workers.count]:
            self.azure.jobs[name := self.picks.choice(jobs)].evict()
            until(lambda: not self.scheduler.snapshot().workers_of(snapshot.jobs[name]).count)

    def grow(self, files):
        self.task("pool-up", "--nodes", 2)

    def shrink(self, files):
        """It is refused where both nodes are one job."""
        self.task("pool-up", "--nodes", 1, code=None)

    def edit(self, files):
        write("notes.txt", str(self.picks.random()))
        for file in files:
            with open(file, "a") as source:
                source.write(UNLOADED_EDIT)

    def sync(self, files):
        self.task("sync")

    def edit_and_sync(self, files):
        self.edit(files)
        self.sync(files)

    def failed_command(self, files):
        self.azure.fail("PUT", "/jobs/", 403, times=100)
        self.task("pool-up", "--nodes", 3, code=1)
        self.azure.faults.clear()

    ALL = (nothing, sleep, sleep, evict, evict, grow, shrink, edit, sync, edit_and_sync, failed_command)


def kill_and_resume(program, flags, picks):
    """Runs it under `run`, kills the scheduler at a step unless it fails sooner, and resumes it."""
    flags = ("--keep-every", 0.1, *flags)
    running = start_run(program, *flags)
    steps = picks.randint(1, program.read_text().count("step()"))
    for kind, _ in messages(running):
        steps -= kind == "step"
        if not steps:
            time.sleep(picks.random() * 1.5)
            kill(scheduler_process())
            running.terminate()
            break
        if kind == "step":
            print(file=running.stdin, flush=True)
    assert running.wait()
    for made in Path.cwd().iterdir():  # In one process too, the program could not write some of these twice.
        if made.suffix == ".zarr" or made.name in ("data", "out"):
            shutil.rmtree(made)
    return start_run(program, "--resume", *flags)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_answer_as_in_one_process(azure, task, tmp_path, monkeypatch, seed):
    program, picks = PROGRAMS[seed % len(PROGRAMS)], random.Random(seed)
    alone = start(program, "alone", tmp_path / "alone")
    packages = [word for name in ("xarray", "joblib") if name in program.stem for word in ("--pip", name)]
    excuses = []
    if picks.random() < 0.7:
        (project := Path.home() / "cloudfiles/code/Users/ada/project").mkdir(parents=True)
        monkeypatch.chdir(project)
    elif program.stem.startswith("files_"):
        excuses.append("off the share")
    write("notes.txt", "")
    code = picks.choice([(), ("--code", ".")])
    flags = ("--nworkers", picks.choice([1, 2]), "--nthreads", 1, *packages, *code)
    right = list(messages(alone))
    assert alone.wait() == 0 and right

    story, got = [], []
    if picks.random() < RESUMED:
        story.append("kill and resume")
        monkeypatch.setenv("AMLDASK_SESSION", "s")  # No command joins a run's session unless it names it.
        running = kill_and_resume(program, flags, picks)
    else:
        task("pool-up", *flags)
        running = start(program, "session", Path.cwd())
    for kind, value in messages(running):
        if kind == "step":
            for disturb in picks.choices(Disturbances.ALL, k=picks.choice([1, 1, 2])):
                story.append(disturb.__name__)
                print(program.stem, story)
                disturb(Disturbances(azure, task, picks), value)
            print(file=running.stdin, flush=True)
        else:
            got.append([kind, value])
    running.wait()

    if story == ["kill and resume"] and not got and "save(" in program.read_text():
        assert (
            "cannot be resumed, since this has changed:\n  the module"
            in (Path.home() / "run.log").read_text()
        )
        return
    if got and got[-1][0] == "error":
        assert any(EXCUSED[name].search(got[-1][1]) for name in EXCUSED.keys() & {*story, *excuses}), (
            got,
            story,
        )
        got, right = got[:-1], right[: len(got) - 1]
    assert got == right, (program.stem, story)
