"""Failed tasks are listed once their session has ended, and can be run again here."""

import json
import os
import subprocess
from pathlib import Path

from amldask.node.failure_list import OF_ONE_CAUSE, FailureList
from amldask.store import failures
from tests.support import BIN, write

MODULE = """
import os

def parse(values, number):
    total = values.sum()
    if number % 2:
        raise ValueError(f"row {number} is \\x1b[2Jbad", os.environ.get("DB_PASSWORD"))
    return total
"""
SCRIPT = """
import os
import amldask, dask, numpy as np
from distributed import wait
from rows import parse

client = amldask.connect()
values = client.submit(np.arange, 1000)
large = client.submit(np.ones, 9_000_000)
futures = [client.submit(parse, values, number, key=("parse", number)) for number in range(4)]
futures.append(client.submit(lambda array: 1 / 0, large, key="too-large"))
futures.append(client.submit(abs, futures[1], key="only-follows"))
wait(futures)
wait(client.submit(lambda array: os._exit(1), values, key="fatal"))
dask.delayed(parse)(dask.delayed(np.ones)(7), 5, dask_key_name="last").compute()
"""


def test_an_ended_runs_errors_are_listed_and_replayed(task, monkeypatch):
    write("rows.py", MODULE)
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    ran = task(
        "run",
        write("job.py", SCRIPT),
        "--env",
        "DB_PASSWORD=opensesame",
        "--session",
        "s",
        "--nworkers",
        1,
        "--nthreads",
        1,
        code=1,
    )
    assert "`amldask errors --session s` lists the tasks that failed" in ran.stderr

    errors = {entry["key"]: entry for entry in task.json("errors")["errors"]}
    assert errors.keys() == {"('parse', 1)", "('parse', 3)", "too-large", "fatal", "last"}
    assert errors["last"].keys() == {"key", "error", "traceback", "worker", "time"}
    assert "raise ValueError" in errors["last"]["traceback"] and errors["last"]["worker"].startswith("s-cpu-")
    shown = task("errors", "--session", "s").stdout
    assert "3 tasks: ValueError('row " in shown and "Its worker died" in shown and "\x1b" not in shown
    assert "[the value of DB_PASSWORD]" in shown and "opensesame" not in failures.list_path("s").read_text()
    assert {path.stat().st_mode & 0o077 for path in failures.folder("s").iterdir()} == {0}

    monkeypatch.chdir("..")
    replayed = task("replay", "(parse, 3)", "--json", code=1)
    assert json.loads(replayed.stdout)["key"] == "('parse', 3)" and "row 3 is" in replayed.stderr
    debugged = subprocess.run(
        [BIN / "amldask", "replay", "last", "--pdb"], input="p total\nq\n", capture_output=True, text=True
    )
    assert debugged.returncode == 1 and "(Pdb) np.float64(7.0)" in debugged.stdout
    assert "too large, at 68.7 MiB where the limit is 64 MiB" in task("replay", "too", code=1).stderr
    assert "Several failed tasks begin with" in task("replay", "parse", code=1).stderr
    assert "No task 'only-follows' has failed" in task("replay", "only-follows", code=1).stderr
    write("work/rows.py", "def parse(values, number): return values.sum()")
    assert task.json("replay", "last")["error"] is None


def test_a_submitted_jobs_errors_are_listed_once_it_is_downloaded(azure, task, monkeypatch):
    job = write("job.py", "from distributed import Client\nClient().submit(int, 'x', key='number').result()")
    task("submit", job, "--session", "s", "--nworkers", 1, code=1)
    assert "invalid literal" in task("errors").stdout
    assert "a submitted job stores none" in task("replay", "number", code=1).stderr

    monkeypatch.setenv("AMLDASK_HOME", str(Path("another").absolute()))
    assert "first run `amldask download`" in task("errors", "--session", "s", code=1).stderr
    task("download", "--session", "s", "--output", "elsewhere")
    assert [entry["key"] for entry in task.json("errors", "--session", "s")["errors"]] == ["number"]


def test_a_flood_of_one_error_hides_no_other_and_stored_inputs_stay_within_their_limits():
    lines = []
    listed = FailureList(lines.append)
    for number in range(5000):
        listed.add(number, f"KeyError({number})", '  File "/a/b.py", line 3, in f\n', "worker")
    listed.add("other", "OSError()", "", "worker")
    assert len(lines) == OF_ONE_CAUSE + 1 and json.loads(lines[-2])["is_last"]

    failures.folder("s").mkdir(parents=True)
    for number in range(10):
        with open(path := failures.folder("s") / f"{number}.task", "wb") as file:
            file.truncate(failures.TASK_BYTES)
        os.utime(path, (number, number))
    failures.make_room("s", 1)
    assert sorted(path.stem for path in failures.folder("s").iterdir()) == list("3456789")


def test_inputs_whose_worker_dies_as_it_sends_them_are_computed_again_and_stored(task):
    script = """
        import os, amldask, distributed
        class DiesOnce:
            def __reduce__(self):
                if not os.path.exists("died"):
                    open("died", "w")
                    os._exit(1)
                return int, (7,)
        client = amldask.connect()
        def fails(value):
            raise KeyError(type(value).__name__)
        distributed.wait(client.submit(fails, client.submit(DiesOnce), key="fails"))
    """
    task("run", write("job.py", script), "--nworkers", 1)
    assert os.path.exists("died") and "KeyError: 'int'" in task("replay", "fails", code=1).stderr
