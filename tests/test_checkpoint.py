"""A map resumes from its checkpoint, says what has no result, and waits for nodes that are coming."""

import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from amldask import AmlDaskError, DaskManager, connect
from tests.support import until, write

SWEEP = """
    import dataclasses, os, pathlib, sys, time
    import numpy as np, pandas as pd
    from amldask import DaskManager, connect

    @dataclasses.dataclass
    class Point:
        number: int
        rest: object = None

    def evaluate(point, here=pathlib.Path.cwd()):
        with open(here / "starts", "a") as file:
            print(point.number, file=file)
        while point.number == 20 and not (here / "go").exists():
            time.sleep(0.05)
        return Point(point.number**2)

    rest = [{"a", "b", "c"}, {"x": np.arange(3), "y": pd.DataFrame({"z": ["t"]})}, pathlib.Path("p"), abs]
    items = [Point(number, rest) for number in range(int(sys.argv[1]))]
    with connect() as client:
        results = DaskManager(client).map(evaluate, items[:: int(sys.argv[2])], checkpoint="sweep")
    assert results == [Point(point.number**2) for point in items[:: int(sys.argv[2])]]
"""


def test_a_killed_sweep_runs_only_what_is_missing(task):
    task("pool-up", "--nworkers", 1)
    script = write("sweep.py", SWEEP)
    first = subprocess.Popen([sys.executable, script, "30", "1"])
    pickled_name = b"\x05Point"
    until(lambda: Path("sweep").exists() and Path("sweep").read_bytes().count(pickled_name) == 20)
    with pytest.raises(AmlDaskError, match="Another map is using"):
        DaskManager().map(abs, [1], checkpoint="sweep")
    first.kill(), first.wait()
    until(lambda: "20" in Path("starts").read_text().split())
    write("go", ""), Path("starts").unlink()

    subprocess.run([sys.executable, script, "40", "-1"], check=True)

    assert sorted(map(int, Path("starts").read_text().split())) == list(range(20, 40))


class Counting:
    def __init__(self):
        self.calls, self.broken = [], set()

    def __call__(self, item):
        self.calls.append(item)
        if item in self.broken:
            raise ValueError(f"no {item}\n  at all")
        return None if item == 0 else repr(item)


def test_items_are_known_by_value_and_only_failures_run_again(caplog):
    manager, func = DaskManager(), Counting()
    func.broken = {3}
    assert manager.map(func, [0, 1, 1, 3], checkpoint="file", checkpoint_version="1") == [
        None,
        "1",
        "1",
        None,
    ]
    assert list(manager.failures) == [3]
    func.calls, func.broken = [], {4}
    caplog.clear()

    results = manager.map(
        func, [1.0, 3, 1, 1, 1, 0, True, 4], checkpoint=Path("file"), checkpoint_version="1"
    )

    assert results == ["1.0", "3", "1", "1", "1", None, "True", None]
    assert func.calls == [1.0, 3, 1, True, 4] and "Item 7 (4) raised" in caplog.text
    assert "Reusing 3 of 8 results from the checkpoint" in caplog.text
    ((index, (reason, traceback, worker)),) = manager.failures.items()
    assert (index, reason, worker) == (7, "it raised ValueError: no 4", None) and "__call__" in traceback
    assert manager.map(abs, [1]) and manager.failures == {}


def test_a_checkpoint_that_is_cut_anywhere_loses_only_its_end():
    DaskManager().map(Counting(), [1, 2], checkpoint="whole")
    whole, redone = Path("whole").read_bytes(), []
    for length in (0, *range(whole.index(b"\n") + 1, len(whole) + 1)):
        Path("cut").write_bytes(whole[:length])
        assert DaskManager().map(func := Counting(), [1, 2], checkpoint="cut") == ["1", "2"]
        assert Path("cut").read_bytes() == whole
        redone.append(len(func.calls))
    assert redone == sorted(redone, reverse=True) and set(redone) == {0, 1, 2}


def test_a_file_that_is_not_this_functions_checkpoint_is_left_untouched():
    def defined(body):
        exec(f"def func(item): return {body}", found := {})
        return found["func"]

    manager = DaskManager()
    manager.map(defined("item + 1"), [1], checkpoint="one")
    manager.map(partial(pow, 2), [1], checkpoint="partial")
    for path, func, message in (
        ("one", defined("item + 2"), "func as it was before it changed"),
        ("one", lambda item: item + 1, "checkpoint of func, not"),
        ("partial", partial(pow, 3), "checkpoint of pow"),
        (write("data.csv", "a,b\n"), abs, "is no checkpoint"),
        (write("later", "amldask checkpoint 3\n"), abs, "that this release of amldask can read"),
        (write("note", "a"), abs, "is no checkpoint"),
    ):
        before = Path(path).read_bytes()
        with pytest.raises(AmlDaskError, match=message):
            manager.map(func, [1], checkpoint=path)
        assert Path(path).read_bytes() == before
    for path, items, message in (
        (".", [1], "not a file"),
        ("no/file", [1], "Cannot use"),
        (1, [1], "path"),
        ("az://store/sweep", [1], "az://store/sweep is a URL"),
        ("new", [threading.Lock()], "item 0"),
    ):
        with pytest.raises(AmlDaskError, match=message):
            manager.map(abs, items, checkpoint=path)
    assert not Path("new").exists()


def test_a_full_disk_costs_the_map_no_result(caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        assert DaskManager().map(bytes, [1, 2**20, 2], checkpoint="file") == [
            bytes(1),
            bytes(2**20),
            bytes(2),
        ]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "lacks item 1" in caplog.text and Path("file").stat().st_size < 1000


def test_a_map_waits_for_queued_nodes_and_names_each_failure(azure, task, caplog):
    def evaluate(item):
        return {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "die": lambda: os._exit(1)}.get(
            item, os.getpid
        )()

    azure.hold = True
    task("pool-up", "--nworkers", 1, "--no-wait")
    with connect() as client, ThreadPoolExecutor(1) as thread:
        manager = DaskManager(client)
        assert manager.map(evaluate, ["ok"], timeout=0.3) == [None]
        assert manager.failures == {0: ("the timeout ran out", None, None)}
        assert "No worker is here yet" in caplog.text
        mapping = thread.submit(manager.map, evaluate, ["ok", "raise", "hang", "die"], item_timeout=2)
        azure.hold = False
        assert mapping.result()[0] not in (None, os.getpid())
        reasons = {index: failure.reason for index, failure in manager.failures.items()}
        assert reasons == {
            1: "it raised ZeroDivisionError: division by zero",
            2: "its item_timeout ran out",
            3: "its worker died",
        }
        assert {failure.worker for failure in manager.failures.values()} == set(manager.worker_names)
