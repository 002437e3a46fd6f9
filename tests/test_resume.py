"""A run that fails is resumed, and datasets outlast a scheduler that is killed."""

import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from amldask import AmlDaskError, connect
from amldask.store import kept
from tests.support import kill, scheduler_process, seeds_of_commit, session_status, until, write

SMALL = ("--nworkers", 1, "--nthreads", 1)
#: Each task notes its name. The script waits until `{last}` is kept, and fails unless `go` exists.
SCRIPT = """
import os, time
import amldask, dask, dask.array as da, numpy as np
from helper import ran

client = amldask.connect()
{body}
if not os.path.exists("go"):
    client.gather(held)
    kept = lambda dask_scheduler, keys: all(key in dask_scheduler.keeper.files for key in keys)
    while not client.run_on_scheduler(kept, keys=[future.key for future in {last}]):
        time.sleep(0.05)
    {failure}
print("answer", {answer})
"""


def script(body, last, answer, failure="raise RuntimeError('It broke.')"):
    write(
        "helper.py", "def ran(name):\n    with open('ran.log', 'a') as log:\n        print(name, file=log)\n"
    )
    return write("job.py", SCRIPT.format(body=body, last=last, answer=answer, failure=failure))


def runs():
    return Counter(Path("ran.log").read_text().split())


FILES = """
def square(number):
    ran(f"square{number}")
    return number**2

def fill(name):
    ran(name)
    np.save(name, np.ones(3))

def in_scratch():
    from distributed import get_worker
    ran("scratch")
    np.save(path := os.path.join(get_worker().local_directory, "part.npy"), np.ones(2))
    return path

def compiled():
    import ctypes
    library = ctypes.CDLL(None)
    library.write(library.creat(b"compiled.bin", 0o600), bytes(5000), 5000)
    return 1

np.save("made-anew.npy", np.zeros(3))
noise = da.random.default_rng(1).integers(0, 9, 100, chunks=50).persist()
squares = client.map(square, range(3))
files = client.map(fill, ["intact.npy", "made-anew.npy", "deleted.npy"])
on_node = [client.submit(in_scratch), client.submit(compiled)]
held = squares + files + on_node
client.publish_dataset(noise=noise)
"""
ANSWER = """sum(client.gather(held)[:3]), [np.load(name).sum().item() for name in
    ("intact.npy", "made-anew.npy", "deleted.npy", on_node[0].result())], noise.sum().compute(),
    os.path.getsize("compiled.bin")"""


def test_a_failed_run_is_resumed_only_unchanged_and_is_right_for_tasks_that_write(task, monkeypatch):
    job = script(FILES, "squares + files", ANSWER)
    flags = ("--session", "s", "--keep-every", 0.1, "--env", "COLOUR=teal", *SMALL)
    failed = task("run", job, *flags, "--", "a b", code=1)
    assert failed.stderr.splitlines()[-1].endswith("run: amldask run --resume --session s")
    assert "still has its kept results" in task("status").stderr

    unchanged = Path("helper.py").read_text()
    write("helper.py", unchanged + "# edited")
    refusal = task("run", job, "--resume", "--session", "s", "--env", "COLOUR=red", code=1).stderr
    for difference in ("the module helper.py", "the arguments: none, and they were 'a b'", "`env`: COLOUR"):
        assert difference in refusal
    assert (
        "teal" not in refusal
        and "has no run to resume" in task("run", "--resume", "--session", "t", code=1).stderr
    )

    write("helper.py", unchanged)
    write("go", "")
    os.remove("deleted.npy")
    os.remove("compiled.bin")
    folder = Path.cwd()
    monkeypatch.chdir("..")
    done = task("run", "--resume", "--session", "s")
    os.chdir(folder)

    assert re.fullmatch(r"answer 5 \[3.0, 3.0, 3.0, 2.0\] \d+ 5000\n", done.stdout)
    assert sorted(name for name, times in runs().items() if times > 1) == [
        "deleted.npy",
        "made-anew.npy",
        "scratch",
    ]
    assert "Reused 4 of the 6 results" in done.stderr
    assert (
        not kept.holds_anything("s")
        and "has no run to resume" in task("run", "--resume", "--session", "s", code=1).stderr
    )


IN_STORAGE = """
import fsspec

def save(path):
    with fsspec.open(path, "wb") as file:
        file.write(os.urandom(8))
    return os.urandom(8).hex()

def on_node():
    np.save("/tmp/part.npy", np.ones(2))
    return "/tmp/part.npy"

paths = [amldask.shared_path(name) for name in ("intact", "deleted")]
if os.path.exists("go"):
    fsspec.core.url_to_fs(paths[1])[0].rm(paths[1])
saved = client.map(save, paths)
held = [*saved, client.submit(on_node)]
print(*client.gather(saved), flush=True)
"""


def test_after_a_killed_scheduler_only_tasks_whose_files_are_gone_run_again(azure, cli, task):
    killing = "os.kill(client.run_on_scheduler(os.getpid), 9); os._exit(3)"
    job = script(IN_STORAGE, "saved", "client.submit(np.load, held[2]).result().sum()", killing)
    failed = task("run", job, "--session", "s", "--keep-every", 0.1, *SMALL, code=3)
    assert "--resume --session s" in failed.stderr.splitlines()[-1] and not azure.live_jobs()
    write("go", "")

    # A forked scheduler would not trust the stand-in's certificate.
    done = cli("run", job, "--session", "s", "--resume", *SMALL)

    before, after = failed.stdout.split(), done.stdout.split()
    assert (after[0] == before[0], after[1] == before[1], after[2:]) == (True, False, ["answer", "2.0"])


def test_a_run_that_was_itself_killed_is_resumed_and_its_session_ended(task):
    job = script(
        "held = client.map(ran, 'ab')", "held", "client.gather(held)", "os.kill(os.getppid(), 9); os._exit(1)"
    )
    task("run", job, "--session", "s", "--keep-every", 0.1, *SMALL, code=None)
    write("go", "")
    assert "Reused 2 of the 2 results" in task("run", job, "--resume", "--session", "s", *SMALL).stderr
    assert runs() == {"a": 1, "b": 1} and task.json("status")["sessions"] == []


def test_a_keep_directory_that_a_stop_empties_is_refused(azure, task):
    for folder in ("/mnt/kept", "/dev/shm/kept"):
        assert (
            "emptied when this machine stops"
            in task("scheduler-up", "--keep-directory", folder, code=1).stderr
        )


def content(name, version):
    return [random.Random(f"{name} {version} {part}").randbytes(300_000) for part in range(4)]


KILLS = range(int(os.environ["KILL_SEEDS"])) if "KILL_SEEDS" in os.environ else seeds_of_commit(range(100), 1)


@pytest.mark.parametrize("seed", KILLS)
def test_a_kill_at_any_moment_of_keeping_gives_no_wrong_or_partial_value(task, seed):
    picks = random.Random(seed)
    task("pool-up", "--session", "s", "--keep-every", 0.1, *SMALL)
    scheduler = scheduler_process()
    with connect() as client:
        client.publish_dataset(whole=(0, client.scatter(content("whole", 0))))
        published = {}
        for version in range(picks.randint(1, 4)):
            for name in "ab":
                make = lambda part, n=name, v=version: random.Random(f"{n} {v} {part}").randbytes(300_000)  # noqa: E731
                futures = client.map(make, range(4), pure=False)
                client.publish_dataset((version, futures), name=name, override=True)
                published[name] = version
        time.sleep(picks.random() * 0.06)
        scheduler.send_signal(signal.SIGKILL)
        kill(scheduler)
        client.close(timeout=1)

    task("scheduler-up", "--session", "other")
    assert "amldask scheduler-up --session s" in task("down").stderr
    task("scheduler-up", "--session", "s")
    with connect() as client:
        for name, version in {"whole": 0, **published}.items():
            try:
                stored_version, futures = client.get_dataset(name)
            except AmlDaskError as error:
                assert name != "whole" and f"Dataset {name!r} cannot be used" in str(error)
            else:
                assert (stored_version, client.gather(futures)) == (version, content(name, version))
        assert session_status(task)["pools"] == []
    assert "the datasets 'a', 'b', 'whole' of session s are discarded" in task("down").stderr
    until(lambda: not list(Path(os.environ["AMLDASK_HOME"]).glob("**/amldask-kept-*")))
