"""`run` gives a script a session, and ends what it created however the script ends."""

import json
import signal
from pathlib import Path

import pytest

from amldask import connect
from tests.support import own_processes, until, write


def test_the_script_gets_its_arguments_its_modules_and_its_exit_code(task):
    write("job/helper.py", "from package.inner import FACTOR\ndef scaled(x): return x * FACTOR")
    write("job/package/__init__.py", "")
    write("job/package/inner.py", "FACTOR = 6")
    write("job/unused.py", "")
    script = """
        import json, sys, importlib.util
        from distributed import Client
        from amldask import connect
        import helper
        with connect() as client, Client() as plain:
            unused = client.submit(importlib.util.find_spec, "unused").result()
            same = plain.scheduler.address == client.scheduler.address
            print(json.dumps([sys.argv[1:], client.submit(helper.scaled, 7).result(), unused, same]))
        sys.exit(3)
    """
    bystander = task.json("scheduler-up")["session"]
    arguments = ["two words", "--nodes", "$HOME", "it's", ""]

    done = task("run", write("job/main.py", script), "--nworkers", 1, "--", *arguments, code=3)

    assert json.loads(done.stdout) == [arguments, 42, None, True]
    assert [each["session"] for each in task.json("status", "--all")["sessions"]] == [bystander]
    until(lambda: len(own_processes()) == 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_script_and_the_session(task, number):
    running = task.start(
        "run", write("slow.py", "import time; open('began', 'w'); time.sleep(600)"), "--nworkers", 1
    )
    until(Path("began").exists)
    running.send_signal(number)
    assert running.finish().returncode == 128 + number
    until(lambda: not own_processes())


def test_on_a_named_session_it_ends_only_what_it_added(task):
    (kept,) = task.json("pool-up", "--session", "s", "--nworkers", 1)["jobs"]
    result = task.json("run", write("hello.py", "print('hello')"), "--session", "s", "--nodes", 2)
    assert (len(result["jobs"]), result["exit_code"]) == (1, 0)
    (pool,) = task.json("status")["sessions"][0]["pools"]
    assert [job["name"] for job in pool["jobs"]] == [kept]
    with connect() as client:
        assert client.submit(lambda: 1).result() == 1


def test_a_detached_run_leaves_its_output_and_exit_code(azure, task):
    script = """
        import os, sys, time
        print("working")
        while not os.path.exists("go"):
            time.sleep(0.05)
        sys.exit(4)
    """
    name = task("run", write("long.py", script), "--detach", "--nworkers", 1).stdout.strip()
    following = task.start("logs", "--follow")
    until(lambda: "working" in task("logs").stdout)
    assert task.json("status")["sessions"][0]["run"]["state"] == "running"

    Path("go").touch()

    assert "working" in following.finish().stdout
    assert task.json("status", "--session", name)["sessions"][0]["run"]["exit_code"] == 4
    assert "long.py ended with exit code 4" in task("status").stdout
    assert azure.live_jobs() == []
