"""Nodes run the code that the client has loaded. `test_parity.py` has the cases that need no error."""

import asyncio
import gc
import importlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import pytest
from distributed import Client, Event, wait

from amldask import AMLCluster, AmlDaskError, connect
from amldask.software.code import bundling
from tests.support import plain_scheduler, session_status, until, warnings_sent, write

SMALL = ("--nworkers", 1, "--nthreads", 2)
SHAPES = """
    import dataclasses, enum
    from pathlib import Path
    from distributed import Event
    class Kind(enum.Enum):
        A = 1
    @dataclasses.dataclass
    class Rec:
        kind: Kind
    def make(_): return Rec(Kind.A)
    def count(records): return sum(r.kind == Kind.A and isinstance(r, Rec) for r in records)
    def read_later():
        Event("started").set(), Event("go").wait()
        return Path(__file__).with_name("table.txt").read_text()
"""


@pytest.fixture
def load(monkeypatch):
    """Writes a module of the user's and imports or reloads it."""
    monkeypatch.syspath_prepend(Path.cwd())
    names = set()

    def load(name, source):
        write(f"{name}.py", source)
        names.add(name)
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]


def pids(client):
    return set(client.run(os.getpid).values())


def program(text, *arguments, **options):
    command = [sys.executable, write("program.py", text), *arguments]
    return subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def test_an_edit_restarts_only_what_imported_it_and_old_keys_give_nothing_old(azure, task, load):
    task("pool-up", *SMALL)
    mylib, unused = load("mylib", "def f(x): return x + 1\ndef g(x): return 1 // x"), load("unused", "A = 1")
    with connect() as client:
        first, named, broken = (
            client.submit(mylib.f, 5),
            client.submit(mylib.f, 0, key="k"),
            client.submit(mylib.g, 0),
        )
        lazy = dask.delayed(lambda: __import__("mylib").f(7), pure=True)()
        held, plain = client.compute(lazy), client.compute(dask.delayed(abs, pure=True)(-3))
        wait([first, named, broken, held, plain])
        before = pids(client)
        unused = load("unused", "A = 2")
        assert client.submit(lambda: unused.A).result() == 2 and pids(client) == before

        load("mylib", "def f(x): return x + 100\ndef g(x): return 0")
        assert client.submit(mylib.f, 5).result() == 105 and pids(client).isdisjoint(before)
        assert "Your change to mylib waits while the workers that imported it (1) restart" in warnings_sent(
            client
        )
        assert client.gather([first, named, held]) == [6, 1, 8] and len(azure.jobs) == 1
        broken.retry()
        assert broken.result() == 0
        with pytest.raises(AmlDaskError, match="still held under the same key: k. Release"):
            client.submit(mylib.f, 0, key="k")
        with pytest.raises(AmlDaskError, match="still held under the same key"):
            client.compute(lazy).result()
        assert client.compute(dask.delayed(abs, pure=True)(-3)).result() == 3
        del named, held
        assert client.submit(mylib.f, 0, key="k").result() == 100 and client.compute(lazy).result() == 107

        # The same size and time, which Python itself takes for the same file.
        times = os.stat("mylib.py")
        write("mylib.py", "def f(x): return x + 200\ndef g(x): return 0")
        os.utime("mylib.py", ns=(times.st_atime_ns, times.st_mtime_ns))
        importlib.reload(mylib)
        assert client.submit(mylib.f, 5).result() == mylib.f(5) == 205


def test_what_stands_in_the_way_of_a_change_is_named_and_nothing_is_lost(azure, task, load, monkeypatch):
    monkeypatch.setattr("amldask.model.protocol.WORK_TIME", 1)
    task("pool-up", *SMALL)
    source = (
        "class Thing:\n    value = {}\ndef f(*_): return Thing.value\ndef blocked(event): return event.wait()"
    )
    mylib = load("mylib", source.format(1))
    with connect() as client:
        thing, running = client.submit(mylib.Thing), client.submit(mylib.blocked, Event("go"))
        wait(thing)
        load("mylib", source.format(2))
        with pytest.raises(AmlDaskError, match="change to mylib.*1 task of blocked did not in 1s.*cancel"):
            client.submit(mylib.f)
        Event("go").set()
        assert running.result() and client.submit(lambda t: t.value, thing).result() == 2

        actor = client.submit(mylib.Thing, actor=True)
        wait(actor)
        load("mylib", source.format(3))
        with pytest.raises(AmlDaskError, match="an actor, which cannot be kept: Thing-.*Release it"):
            client.submit(mylib.f)
        assert actor.result().value == 2
        del actor
        until(lambda: len(client.futures) == 2)
        assert client.submit(mylib.f).result() == 3

        write("other/mylib.py", source.format(4))
        other = "import amldask, mylib\nprint(amldask.connect().submit(mylib.f).result())"
        said = subprocess.run(
            [sys.executable, "-c", other], cwd="other", capture_output=True, text=True
        ).stderr
        assert f"(process {os.getpid()} on " in said and "a different version of mylib" in said
        session = ("--session", session_status(task)["session"])
        assert "Another client" in task("run", *session, write("other/main.py", other), code=1).stderr

        load("mylib", "def f(*_): return 5")
        with pytest.raises(
            AmlDaskError, match="held result Thing-.* cannot be read.*'Thing'.*compute it again"
        ):
            client.submit(mylib.f, thing, running).result(timeout=60)
        with pytest.raises(AttributeError, match="'blocked'.*A reload leaves.*Put it back"):
            client.submit(mylib.blocked, None).result()
        assert client.submit(mylib.f, running).result() == 5
    assert subprocess.check_output([sys.executable, "-c", other], cwd="other", text=True) == "4\n"


def test_sync_changes_no_held_object_and_no_running_task_of_a_plain_client(azure, task, cli):
    write("lib/shapes.py", SHAPES), write("lib/table.txt", "old"), write("lib/notes.txt", "")
    write("lib/rate.py", "RATE = int(open(__file__.replace('rate.py', 'rate.txt')).read())")
    write("lib/rate.txt", "1")
    task("pool-up", *SMALL, "--code", "lib")

    def call(module, name, *arguments):
        found = getattr(__import__(module), name)
        return found(*arguments) if callable(found) else found

    with Client(session_status(task)["scheduler"]) as client:
        held = [client.submit(call, "shapes", "make", number) for number in range(10)]
        reading, before = client.submit(call, "shapes", "read_later"), pids(client)
        Event("started").wait()
        write("lib/notes.txt", "a thought")
        task("sync"), task("pool-up", "--code", "lib")
        assert client.submit(call, "shapes", "count", held).result() == 10 and pids(client) == before

        write("lib/shapes.py", SHAPES + "    # An edit.\n"), write("lib/table.txt", "new")
        syncing = cli.start("sync")
        until(lambda: "earlier work finishes on the old code (1 task of call)" in warnings_sent(client))
        Event("go").set()
        assert "Your change to shapes waits" in syncing.communicate()[1] and not syncing.returncode
        assert reading.result() == "old" and pids(client).isdisjoint(before)
        assert client.submit(call, "shapes", "count", held, pure=False).result() == 10

        rate = dask.delayed(call, pure=True)("rate", "RATE")
        old = rate.persist()
        assert old.compute() == 1
        write("lib/rate.txt", "2")
        task("sync")
        again = rate.persist()
        with pytest.raises(AmlDaskError, match="still held under the same key"):
            (again + 0).compute()
        del old, again
        until(lambda: gc.collect() >= 0 and rate.key not in client.futures)
        assert rate.compute() == 2 and len(azure.jobs) == 1


def test_sync_leaves_a_client_what_it_has_loaded_until_it_goes(azure, task, load):
    task("pool-up", *SMALL)
    mylib, address = load("mylib", "def f(): return 1"), session_status(task)["scheduler"]

    def lazily():
        return __import__("mylib").f()

    with connect() as client:
        assert client.submit(mylib.f).result() == 1
        write("mylib.py", "def f(): return 2")
        with Client(address, set_as_default=False):
            assert "would get that version and not the new one" in task("sync", code=1).stderr
        assert "has loaded another version of mylib" in task("sync").stderr
        assert client.submit(lazily).result() == 1
    with Client(address) as client:
        until(lambda: client.submit(lazily, pure=False).result() == 2)


KEY = """
    open("early.py", "w").write("import amldask\\nLATER = 1")
    import early
    import sys, mylib, dask, amldask
    with amldask.connect() as client:
        print(client.submit(mylib.f, 1).key, dask.delayed(mylib.f, pure=True)(1).key)
"""
LATE = """
    import mylib
    open("mylib.py", "w").write("RATE = 30\\ndef f(x): return x * RATE")
    import amldask, importlib
    client = amldask.connect()
    try:
        print(client.submit(mylib.f, 1).result())
    except amldask.AmlDaskError as error:
        print(error)
    print(client.submit(importlib.reload(mylib).f, 1).result())
"""


def test_a_worker_that_is_slow_to_exit_costs_no_other_its_place(task, load):
    task("pool-up", "--nworkers", 2)
    mylib = load("mylib", "def f(): return 1")
    with connect() as client:
        client.run(mylib.f)
        client.run(
            lambda: threading.Thread(target=time.sleep, args=[2], daemon=False).start(),
            workers=[min(client.nthreads())],
        )
        load("mylib", "def f(): return 2")
        assert list(client.run(mylib.f).values()) == [2, 2]


def test_a_tasks_own_client_sends_nothing(task, load):
    task("pool-up", *SMALL)
    source = "def inner(): return 3\ndef outer():\n    import amldask\n"
    mylib = load("mylib", source + "    return amldask.connect(set_as_default=False).submit(inner).result()")
    with connect() as client:
        assert client.submit(mylib.outer).result(timeout=100) == 3 and "waits" not in warnings_sent(client)


def test_keys_follow_content_and_an_edit_that_was_not_seen_is_refused(task):
    task("pool-up", *SMALL)
    keys = []
    for rate in (1, 2, 1):
        write("mylib.py", f"RATE = {rate}\ndef f(x): return x * RATE")
        keys.append(program(KEY).communicate()[0].split())
    assert keys[0] == keys[2] and set(keys[0]).isdisjoint(keys[1])
    refusal, answer = program(LATE).communicate()[0].splitlines()
    assert "mylib.py has changed since" in refusal and "importlib.reload(mylib)" in refusal and answer == "30"


def test_every_client_of_a_cluster_sends_its_modules(azure, load, monkeypatch):
    monkeypatch.setattr(bundling, "MAX_BYTES", 2**21)
    source = "import time\ndef f(): return time.sleep(0.2) or {}"
    mylib = load("mylib", source.format(1))

    async def without_waiting(cluster):
        async with Client(cluster, asynchronous=True, set_as_default=False) as client:
            futures = [client.submit(load("mylib", source.format(number)).f) for number in (2, 3)]
            return await client.gather(futures)

    with AMLCluster(nodes=1, nworkers=1) as cluster, Client(cluster) as client:
        assert client.submit(mylib.f).result() == 1
        write("lib/extra.py", "VALUE = 7")
        assert cluster.sync(code="lib") == [os.path.abspath("lib")] and cluster.sync() == []
        assert client.submit(lambda: __import__("extra").VALUE).result() == 7
        with pytest.raises(AmlDaskError, match="sync takes only code="):
            cluster.sync(nodes=2)

        write("heavy/__init__.py", "def f(): return 1"), write("heavy/weights.bin", "")
        os.truncate("heavy/weights.bin", 2**22)
        heavy = load("heavy", "")
        assert client.submit(abs, -1).result() == 1
        with pytest.raises(ImportError, match="heavy is too large.*weights.bin.*amlignore"):
            client.submit(heavy.f).result()

        async def later():
            async with AMLCluster.from_name(cluster.name, asynchronous=True) as same:
                return await without_waiting(same)

        assert asyncio.run(later()) == [2, 3]
        assert client.submit(mylib.f).result() == 3


def test_a_plain_scheduler_takes_code_and_restarts_only_what_holds_nothing(task):
    address, flags = plain_scheduler(), (*SMALL, "--code", "lib")
    write("lib/rate.py", "RATE = 1")
    task("pool-up", "--scheduler", address, *flags)
    with Client(address) as client:
        held = client.submit(lambda: __import__("rate").RATE)
        assert held.result() == 1
        write("lib/rate.py", "RATE = 2")
        assert "cannot keep their results" in task("pool-up", "--scheduler", address, *flags, code=1).stderr
        del held
        until(lambda: not client.who_has())
        task("pool-up", "--scheduler", address, *flags)
        assert client.submit(lambda: __import__("rate").RATE).result() == 2


def test_a_jupyter_kernel_gets_the_new_answer_after_an_edit(azure):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()

    def cell(text):
        shown = []
        reply = kernel.execute_interactive(text, output_hook=shown.append, timeout=120)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return [message["content"]["data"]["text/plain"] for message in shown if "data" in message["content"]]

    def save(path, text):
        write(path, text)
        os.utime(path, (next(times),) * 2)  # %autoreload goes by it.

    times = iter(range(int(time.time()), 2**40))
    try:
        save("helper.py", "EXTRA = 0")
        source = "RATE = {}\ndef f(x):\n    return x * RATE + {}\n"
        source += "def g():\n    import helper\n    return helper.EXTRA\n"
        save("mylib.py", source.format(1, 1))
        cell("%load_ext autoreload\n%autoreload 2")
        cell("import mylib\nfrom mylib import f\nfrom amldask import AMLCluster")
        cell("cluster = AMLCluster(nodes=1, nworkers=1)\nclient = cluster.get_client()")
        ask = "held = [client.submit(mylib.f, 5), client.submit(f, 5), client.submit(mylib.g)]"
        ask += "\nclient.gather(held)"
        assert cell(ask) == ["[6, 6, 0]"]
        save("mylib.py", source.format(1, 100))  # IPython patches the function alone.
        assert cell(ask) == ["[105, 105, 0]"]
        save("mylib.py", source.format(2, 100) + "assert RATE")  # IPython loads the module again.
        save("helper.py", "EXTRA = 9")
        assert cell(ask) == ["[110, 110, 9]"] and len(azure.jobs) == 1
        cell("cluster.close()")
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
