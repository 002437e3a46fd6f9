"""What `client.run` did on the workers is done again on later ones. `test_parity.py` has more."""

import os
import threading
from pathlib import Path

import joblib
import pytest

from amldask import DaskManager, connect, shared_path
from tests.support import session_status, until, warnings_sent

SMALL = ("--nworkers", 1, "--nthreads", 1)


def sleep(task, client):
    task("scheduler-up", "--sleep-after", 1)
    until(lambda: not client.nthreads())
    task("scheduler-up", "--sleep-after", "off")


def new_worker(client):
    client.restart_workers(list(client.nthreads()))


def trail(client):
    return client.submit(lambda: os.environ.get("TRAIL", ""), pure=False).result(timeout=120)


def noting():
    def note(letter):
        os.environ["TRAIL"] = os.environ.get("TRAIL", "") + letter

    return note


def test_calls_are_repeated_in_order_but_not_those_that_change_shared_files(azure, task):
    task("pool-up", "--nworkers", 1, "--nthreads", 2, "--pip", "adlfs", "--pip", "joblib")
    note, url = noting(), shared_path("marker.txt")

    async def unawaited():
        note("w")

    def upload():
        import fsspec

        note("u")
        with fsspec.open(url, "w") as file:
            file.write("once")

    with connect() as client:
        for letter in "aba":
            client.run(note, letter)
        client.run(note, "x", workers=list(client.nthreads()))
        client.run(unawaited, wait=False)
        client.run(upload)
        client.run(lambda: note("r") or __import__("fsspec").open(url).open().read())
        client.run(lambda: note("f") or 1 / 0, on_error="ignore")
        assert "client.run(upload)" in warnings_sent(client) and "marker.txt, which all" in warnings_sent(
            client
        )

        sleep(task, client)
        assert list(client.run(note, "c").values()) == [None] and trail(client) == "barc"
        sleep(task, client)
        azure.hold = True
        threading.Timer(2, setattr, [azure, "hold", False]).start()
        with joblib.parallel_config("dask", n_jobs=-1, wait_for_workers_timeout=1):
            assert joblib.Parallel()([joblib.delayed(os.getenv)("TRAIL")]) == ["barc"]

        client.restart()
        assert trail(client) == ""
        task("scheduler-up", "--no-repeat-run")
        client.run(note, "d")
        new_worker(client)
        assert trail(client) == ""


def test_a_repeat_that_fails_fails_tasks_and_buys_nothing(task):
    task("pool-up", *SMALL)
    note, (needed, fatal) = noting(), (Path(name).absolute() for name in ("needed", "fatal"))
    needed.touch()

    def load_model():
        needed.read_text()
        if fatal.exists():
            os._exit(1)

    with connect() as client:
        client.run(load_model)
        client.run(lambda: note("s") or Path("results.txt").write_text(""))
        needed.unlink()
        new_worker(client)
        with pytest.raises(
            RuntimeError, match=r"client.run\(load_model\).*FileNotFoundError.*same call again"
        ):
            trail(client)
        manager = DaskManager(client)
        with pytest.raises(Exception, match="load_model"):
            manager.map(abs, [1])
        assert any("load_model" in text for text in session_status(task)["notes"])
        needed.touch()
        client.run(load_model)
        assert trail(client) == ""

        fatal.touch()
        new_worker(client)
        with pytest.raises(RuntimeError, match="load_model.*death of the worker's process"):
            trail(client)
        assert [len(pool["jobs"]) for pool in session_status(task)["pools"]] == [1]


def test_a_session_stays_awake_past_the_limit_of_calls_until_held_timeout(task):
    task("pool-up", *SMALL)
    with connect() as client:
        client.run(len, bytes(2**26))
        task("scheduler-up", "--sleep-after", 1)
        assert "The session will not sleep" in warnings_sent(client)
        assert any("does not sleep" in text for text in session_status(task)["notes"])
        new_worker(client)
        with pytest.raises(RuntimeError, match="More was sent with client.run.*client.restart"):
            trail(client)
        task("scheduler-up", "--held-timeout", 3)
        until(lambda: "(--held-timeout)" in warnings_sent(client))
        assert "Asleep" not in warnings_sent(client)
