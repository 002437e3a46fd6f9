"""Each undocumented name of Dask's that amldask uses still does what it is used for."""

import ast
import asyncio
import gc
import importlib
import inspect
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import cloudpickle
import dask
import dask.array as da
import pytest
from distributed import Client, Nanny, Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker, wait
from distributed.comm import connect
from distributed.comm.tcp import TLSListener
from distributed.core import Status, rpc
from distributed.deploy import Cluster
from distributed.scheduler import WorkerStatusPlugin
from distributed.shuffle._core import SchedulerShuffleState, ShuffleRunSpec
from distributed.shuffle._rechunk import ArrayRechunkSpec
from tornado.httpclient import AsyncHTTPClient

from amldask import AMLCluster, client_internals
from amldask.client_internals import HookedClient, HookedCluster
from amldask.node import dask_internals as on_nodes
from amldask.node import evaluation
from amldask.scheduler import dask_internals
from amldask.scheduler.dask_internals import HookedScheduler, RawListener
from amldask.scheduler.server import SessionScheduler
from amldask.session.client import SessionClient
from tests.support import ROOT, free_port, plain_scheduler

CLIENT_HOOKS = (
    "_before_start",
    "_on_connection",
    "_message_handlers",
    "_before_graph",
    "_before_call",
    "_run_options",
    "_holds_back",
)
PLACE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def on_a_scheduler(test):
    async def main():
        async with Scheduler(**PLACE) as scheduler:
            await asyncio.wait_for(test(scheduler), 60)

    return lambda: asyncio.run(main())


@pytest.mark.parametrize("name", [n for n in vars(SessionScheduler) if n[0] != "_" and hasattr(Scheduler, n)])
def test_an_overridden_method_takes_what_dask_passes(name):
    ours, theirs = (
        inspect.signature(getattr(each, name)).parameters for each in (SessionScheduler, Scheduler)
    )
    open_ended = any(each.kind is each.VAR_KEYWORD for each in ours.values())
    assert list(ours) == list(theirs) or open_ended


def test_the_overridden_methods_are_all_still_dasks():
    own = {"end_jobs", "drop_workers", "start_early_workers", "joined", "check_graph", "refusal"}
    own |= {"holder_of_kept", "before_failure"}
    assert {n for n in vars(SessionScheduler) if n[0] != "_" and not hasattr(Scheduler, n)} == own


@pytest.mark.parametrize(
    ("ours", "dasks", "own"),
    [
        (SessionScheduler, Scheduler, {"_is_early"}),
        (HookedScheduler, Scheduler, {"_released_to_waiting"}),
        (RawListener, TLSListener, set()),
        (HookedClient, Client, {*CLIENT_HOOKS, "_offer", "_fail_future"}),
    ],
)
def test_the_overridden_private_methods_are_all_still_dasks(ours, dasks, own):
    private = {name for name, value in vars(ours).items() if name[0] == "_" and inspect.isfunction(value)}
    assert {name for name in private if not hasattr(dasks, name)} == own


@on_a_scheduler
async def test_run_on_and_result_of_and_graphs_arriving(scheduler):
    async with Worker(scheduler.address, **PLACE) as worker:
        state, call = scheduler.workers[worker.address], {"function": pickle.dumps(dict)}
        assert dask_internals.result_of(await dask_internals.run_on(scheduler, state, call, 30)) == {}
    assert (await dask_internals.run_on(scheduler, state, call, 1))["status"] == "silent"
    assert not dask_internals.graphs_arriving(scheduler)


@on_a_scheduler
async def test_shuffle_participants(scheduler):
    assert "participating_workers" in SchedulerShuffleState.__annotations__
    assert (
        "run_spec" in SchedulerShuffleState.__annotations__ and "worker_for" in ShuffleRunSpec.__annotations__
    )
    shuffles = scheduler.extensions["shuffle"].active_shuffles
    shuffles["id"] = SimpleNamespace(
        participating_workers={"a"}, run_spec=SimpleNamespace(worker_for={0: "b"})
    )
    assert dask_internals.shuffle_participants(scheduler) == {"a", "b"}
    shuffles.clear()


@on_a_scheduler
async def test_put_plugin_first(scheduler):
    dask_internals.put_plugin_first(scheduler, "code", b"")
    assert list(scheduler.worker_plugins) == ["code", "shuffle"]


@on_a_scheduler
async def test_measuring_and_copying_a_result(scheduler):
    scheduler.stream_handlers["add-keys"] = lambda **message: None  # It would have them drop the unknown key.
    options = {"nthreads": 1, "memory_limit": "100GB", "dashboard": False}
    async with (
        Worker(scheduler.address, **options) as source,
        Worker(scheduler.address, **options) as receiver,
    ):
        source.update_data({"key": SimpleNamespace(content=bytes(5000))}, stimulus_id="test")
        assert on_nodes.serialised_size(source, "key") > 5000
        assert on_nodes.serialised_size(source, "absent") is None
        assert await on_nodes.copy_from(receiver, source.address, ["key", "absent"]) == ["key"]
        assert on_nodes.memory_limit(receiver) > 0


@on_a_scheduler
async def test_forget_stolen(scheduler):
    stealing = scheduler.extensions["stealing"]
    stealing.in_flight_tasks["worker"] += 0
    stealing.in_flight_occupancy["worker"] += 0
    dask_internals.forget_stolen(scheduler, "worker")
    assert not (stealing.in_flight_tasks or stealing.in_flight_occupancy)


@on_a_scheduler
async def test_keep_status_subscriber(scheduler):
    comms = [await connect(scheduler.address) for _ in range(2)]
    for comm in comms:
        await comm.write({"op": "subscribe_worker_status"})
        await comm.read()
        dask_internals.keep_status_subscriber(scheduler)
    assert sum(isinstance(each, WorkerStatusPlugin) for each in scheduler.plugins.values()) == 2
    async with Worker(scheduler.address, **PLACE):
        assert [(await comm.read())[0][0] for comm in comms] == ["add", "add"]


@on_a_scheduler
async def test_on_close(scheduler):
    called, closed = asyncio.Event(), asyncio.Future()

    async def hold(comm):
        dask_internals.on_close(comm, lambda: closed.set_result(comm.closed()))
        called.set()
        await closed

    scheduler.handlers["hold"] = hold
    comm = await connect(scheduler.address)
    await comm.write({"op": "hold"})
    await called.wait()
    comm.abort()
    assert await closed


def test_a_connection_whose_write_failed_is_freed():
    async def main():
        async with HookedScheduler(**PLACE) as scheduler:
            served = asyncio.Future()

            async def fail(comm):
                comm.stream.socket.shutdown(socket.SHUT_WR)
                await comm.write({})
                served.set_result(weakref.ref(comm))

            scheduler.handlers["fail"] = fail
            await (caller := await connect(scheduler.address)).write({"op": "fail"})
            freed = await asyncio.wait_for(served, 60)
            caller.abort()
        return freed

    freed = asyncio.run(main())
    gc.collect()
    assert freed() is None


def test_lazy_dashboard():
    async def main():
        async with Scheduler(dashboard=False, **PLACE) as scheduler:
            dask_internals.LazyDashboard(scheduler)
            url = f"http://127.0.0.1:{scheduler.http_server.port}/status"
            assert b"bokeh" in (await AsyncHTTPClient().fetch(url, request_timeout=90)).body

    asyncio.run(main())


@on_a_scheduler
async def test_the_state_that_limits_and_demand_read(scheduler):
    async with Client(scheduler.address, asynchronous=True) as client:
        futures = client.submit(abs, -1), client.submit(abs, -2, resources={"GPU": 1})
        while len(scheduler.tasks) < 2:
            await asyncio.sleep(0.01)
        assert {*scheduler.queued, *scheduler.unrunnable} == set(scheduler.tasks.values())
        assert await client.scheduler.adaptive_target() > 0
        async with Worker(scheduler.address, **PLACE):
            await futures[0]
            (worker,), prefix = scheduler.running, scheduler.task_prefixes["abs"]
            assert sum(group.states["memory"] for group in scheduler.task_groups.values()) == 1
            assert prefix.duration_average >= 0 and worker.executing is not None and worker.last_seen


@on_a_scheduler
async def test_an_unlisted_worker_holds_what_was_fetched(scheduler):
    async with (
        Worker(scheduler.address, **PLACE) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        good, bad = client.submit(bytes, 3), client.submit(lambda: [threading.Lock()])
        await wait([good, bad])
        data = await dask_internals.fetch(scheduler, worker.address, [good.key, bad.key])
        assert [dask_internals.is_unserialisable(data[each.key].header) for each in (good, bad)] == [
            False,
            True,
        ]
        scheduler.add_replica(
            scheduler.tasks[good.key], dask_internals.unlisted_worker(scheduler, "tcp://127.0.0.1:1")
        )
        await worker.close()
        assert (
            scheduler.get_who_has([good.key]) == {good.key: ["tcp://127.0.0.1:1"]} and not scheduler.workers
        )


@on_a_scheduler
async def test_fail(scheduler):
    async with Client(scheduler.address, asynchronous=True) as client:
        following = client.submit(abs, client.submit(abs, 1, key="first"))
        while following.key not in scheduler.tasks:
            await asyncio.sleep(0.01)
        dask_internals.fail(scheduler, [scheduler.tasks["first"]], pickle.dumps(KeyError("why")), "why")
        with pytest.raises(KeyError, match="why"):
            await following


@on_a_scheduler
async def test_a_nanny_says_whom_it_ended(scheduler):
    async with Nanny(scheduler.address, nthreads=1, **PLACE) as nanny:
        (worker,) = scheduler.workers.values()
        assert not (await dask_internals.memory_kills(scheduler, worker)).by_nanny
        assert nanny.memory_manager._last_terminated_pid == -1
        nanny.memory_manager._last_terminated_pid = worker.pid
        assert (await dask_internals.memory_kills(scheduler, worker)).by_nanny


@on_a_scheduler
async def test_workers_that_start_together_share_the_tasks_that_waited(scheduler):
    scheduler.stream_handlers["worker-status-change"] = lambda **_: None
    async with (
        Worker(scheduler.address, nthreads=1, **PLACE),
        Worker(scheduler.address, nthreads=1, **PLACE),
        Client(scheduler.address, asynchronous=True) as client,
    ):
        futures = client.map(abs, range(2))
        while len(scheduler.unrunnable) < len(futures):
            await asyncio.sleep(0.01)
        dask_internals.start_together(scheduler, scheduler.workers.values())
        assert [len(worker.processing) for worker in scheduler.workers.values()] == [1, 1]


# On nodes


@pytest.fixture(autouse=True)
def undo_wrapping(monkeypatch):
    """Puts back the functions that these tests wrap for the whole process."""
    wrapped = {
        "distributed.worker": ["_run_task_simple", "get_data_from_worker", "error_message"],
        "distributed.scheduler": ["error_message"],
        "distributed.protocol.core": ["pickle"],
        "dask.tokenize": ["_normalize_pickle"],
        "cloudpickle.cloudpickle": ["_get_or_create_tracker_id", "_class_setstate"],
    }
    for path, names in wrapped.items():
        module = importlib.import_module(path)
        for name in vars(module).keys() & names:
            monkeypatch.setattr(module, name, getattr(module, name))


def on_a_worker(test):
    @on_a_scheduler
    async def with_worker(scheduler):
        async with (
            Worker(scheduler.address, nthreads=1, **PLACE) as worker,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await test(scheduler, worker, client)

    return with_worker


def printed_by(program):
    """For what must precede Dask's import, or changes the process for good."""
    first = "from amldask.node import dask_internals as on_nodes\n"
    return subprocess.check_output([sys.executable, "-c", first + program], text=True).strip()


def preload(line):
    return [f"from amldask.node import dask_internals as on_nodes\ndef dask_setup(worker):\n    {line}"]


class Unpicklable:
    """It can be pickled, and raises as it is unpickled."""

    def __reduce__(self):
        return int, ("unreadable",)


def test_pass_on_config():
    assert printed_by("on_nodes.pass_on_config({'a': 7}); import dask; print(dask.config.get('a'))") == "7"


def test_machine_size_and_usual_split():
    cores, memory = on_nodes.machine_size()
    assert 1 <= cores <= os.cpu_count() and memory > 2**20
    assert on_nodes.usual_split(16) == (4, 4)


def test_keep_fork_server_modules():
    program = """if True:
        import dask, distributed.utils
        from multiprocessing import forkserver
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
        forkserver.set_forkserver_preload(["ours"])
        on_nodes.keep_fork_server_modules()
        distributed.utils.get_mp_context()
        print(*forkserver._forkserver._preload_modules)
    """
    assert printed_by(program) == "ours"


@on_a_scheduler
async def test_a_nannys_ports_and_its_closing(scheduler):
    nanny = Nanny(scheduler.address, nthreads=1, **PLACE)
    first = free_port()
    on_nodes.set_first_worker_ports(nanny, str(first))
    async with nanny:
        assert nanny.worker_address.endswith(f":{first}") and not on_nodes.is_closed(nanny)
        later = free_port()
        on_nodes.set_later_worker_ports(nanny, [later])
        await nanny.restart()
        assert nanny.worker_address.endswith(f":{later}")
    assert on_nodes.is_closed(nanny)


@on_a_scheduler
async def test_a_nanny_that_skips_its_own_measurements_still_watches_its_workers_memory(scheduler):
    nanny = Nanny(scheduler.address, nthreads=1, memory_limit="1GB", **PLACE)
    on_nodes.skip_own_measurements(nanny)
    async with nanny:
        running = {name for name, callback in nanny.periodic_callbacks.items() if callback.is_running()}
    assert running == {"memory_monitor", "shift_counters"}


@on_a_scheduler
async def test_start_nanny_raises_before_the_nanny_has_closed(scheduler):
    fails = preload("on_nodes.fail_start(worker, KeyError(7))")
    closes_slowly = "import asyncio\nasync def dask_teardown(nanny): await nanny.may_close.wait()"
    nanny = Nanny(scheduler.address, preload=fails, preload_nanny=closes_slowly, **PLACE)
    nanny.may_close = asyncio.Event()
    with pytest.raises(RuntimeError, match="Worker failed to start") as raised:
        await on_nodes.start_nanny(nanny)
    assert repr(raised.value.__cause__) == "KeyError(7)" and not on_nodes.is_closed(nanny)
    nanny.may_close.set()
    await nanny.finished()


@on_a_scheduler
async def test_fail_start(scheduler):
    with pytest.raises(RuntimeError) as raised:
        await Worker(scheduler.address, preload=preload("on_nodes.fail_start(worker, KeyError(7))"), **PLACE)
    assert repr(raised.value.__cause__) == "KeyError(7)" and not scheduler.workers


@on_a_scheduler
async def test_close_http_server_and_register_with(scheduler):
    line = "on_nodes.close_http_server(worker); on_nodes.register_with(worker, 'ours', 7)"
    async with Worker(scheduler.address, preload=preload(line), **PLACE) as worker:
        assert on_nodes.registered_with(scheduler.workers[worker.address], "ours") == 7
        assert not scheduler.workers[worker.address].services
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", worker.http_server.port)


@on_a_worker
async def test_running_tasks_and_a_tasks_metadata_and_times(scheduler, worker, client):
    told = {}

    class Listening(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **details):
            told.update(details if finish == "memory" else {})

    def look():
        on_nodes.set_task_metadata(get_worker(), "ours", {"a": 1})
        time.sleep(0.01)
        return on_nodes.running_tasks(get_worker())[threading.get_ident()]

    scheduler.add_plugin(Listening())
    assert await client.submit(look, key="look") == "look" and not on_nodes.running_tasks(worker)
    assert told["metadata"] == {"ours": {"a": 1}}
    assert 0.01 <= dask_internals.seconds_taken(told) <= time.time() - dask_internals.started_at(told) + 1


@on_a_worker
async def test_a_shuffles_own_tasks_and_folders(scheduler, worker, client):
    rows = client.persist(da.ones((4, 4), chunks=(2, 4)).rechunk((4, 2), method="p2p"))
    await wait(rows)
    stands = {task.prefix.name: dask_internals.stands_for_its_task(task) for task in scheduler.tasks.values()}
    assert sorted(name for name, does in stands.items() if not does) == [
        "rechunk-transfer",
        "shuffle-barrier",
    ]
    assert str(worker.data.slow.data.d.directory).startswith(on_nodes.own_folders(worker))
    assert 'f"shuffle-{' in inspect.getsource(ArrayRechunkSpec.create_run_on_worker)


@on_a_worker
async def test_a_result_is_added_published_and_read_as_it_was_fetched(scheduler, worker, client):
    future = client.submit(abs, -1, key="one")
    await future
    (value,) = (await dask_internals.fetch(scheduler, worker.address, ["one"])).values()
    assert client_internals.deserialise(value.header, value.frames) == 1
    dask_internals.add_result(scheduler, "added", scheduler.workers[worker.address], 8)
    scheduler.client_desires_keys(["added"], "holder")
    dask_internals.publish(scheduler, "name", value, ("added",))
    dask_internals.drop_client(scheduler, "holder")
    assert await client.get_dataset("name") == 1 and dask_internals.published(scheduler).keys() == {"name"}
    await client.unpublish_dataset("name")
    assert scheduler.tasks.keys() == {"one"}


@on_a_worker
async def test_read_graph(scheduler, worker, client):
    graphs = []
    scheduler.stream_handlers["update-graph"] = lambda **sent: graphs.append(dask_internals.read_graph(sent))
    future = client.submit(abs, -1)
    while not graphs:
        await asyncio.sleep(0.01)
    assert graphs[0][future.key]({}) == 1


@on_a_worker
async def test_wrap_tasks_and_around_submitting(scheduler, worker, client):
    on_nodes.wrap_tasks(worker, lambda run, annotations: (run(), annotations.get("ours")))
    assert await client.submit(abs, -1) == (1, None)
    on_nodes.around_submitting(client, lambda: dask.annotate(ours=7))
    assert await client.submit(abs, -2) == (2, 7)
    assert await client.compute(dask.delayed(abs)(-3)) == (3, 7)


@on_a_worker
async def test_wrap_run_and_error_reply(scheduler, worker, client):
    async def fail_with_the_result(run, **call):
        reply = await run(**call)
        return on_nodes.error_reply(KeyError(reply["result"]))

    on_nodes.wrap_run(worker, fail_with_the_result)
    with pytest.raises(KeyError, match="7"):
        await client.run(abs, -7)


@on_a_worker
async def test_on_run_everywhere_and_run_again(scheduler, worker, client):
    calls = []
    on_nodes.on_run_everywhere(scheduler, lambda call, replies: calls.append((call, len(replies))))
    await client.run(abs, 1, workers=[worker.address])
    await client.run(int, "no number", on_error="ignore")
    await client.run(os.mkdir, "made")
    ((call, replies),) = calls
    assert replies == 1 and "FileExistsError" in await on_nodes.run_again(worker, call)
    os.rmdir("made")
    assert await on_nodes.run_again(worker, call) == "" and os.path.isdir("made")


@on_a_worker
async def test_rewrite_errors_and_is_unreadable_graph(scheduler, worker, client):
    def cause_of_graph(error):
        return KeyError(str(error.__cause__)) if on_nodes.is_unreadable_graph(error) else error

    on_nodes.rewrite_errors(sys.modules["distributed.worker"], lambda error: KeyError("on the worker"))
    on_nodes.rewrite_errors(sys.modules["distributed.scheduler"], cause_of_graph)
    with pytest.raises(KeyError, match="on the worker"):
        await client.submit(int, "no number")
    with pytest.raises(KeyError, match="unreadable"):
        await client.submit(str, Unpicklable(), pure=False)


@on_a_worker
async def test_replace_tasks(scheduler, worker, client):
    on_nodes.replace_tasks(worker, lambda task: dict if task.key == "replaced" else None)
    assert await client.submit(abs, -1, key="replaced") == {}
    assert await client.submit(abs, -1) == 1


@on_a_scheduler
async def test_fail_unreadable_tasks(scheduler):
    async with Client(scheduler.address, asynchronous=True) as client:
        future = client.submit(abs, 1)
        while not scheduler.unrunnable and not scheduler.queued:
            await asyncio.sleep(0.01)
        (task,) = scheduler.tasks.values()
        task.run_spec = type(task.run_spec)(task.key, str, Unpicklable())
        async with Worker(
            scheduler.address, preload=preload("on_nodes.fail_unreadable_tasks(worker)"), **PLACE
        ):
            with pytest.raises(ValueError, match="unreadable"):
                await future


@on_a_worker
async def test_on_unreadable_result(scheduler, worker, client):
    reported = asyncio.Future()

    async def report(key, error):
        if not reported.done():
            reported.set_result(key)

    on_nodes.on_unreadable_result(report)
    results = [client.submit(Unpicklable, key="bad"), client.submit(abs, -1, key="good")]
    await wait(results)
    async with Worker(scheduler.address, **PLACE) as reader:
        waiting = client.submit(max, *results, workers=[reader.address])
        assert await reported == "bad"
        while "good" not in reader.data:
            await asyncio.sleep(0.01)
        await waiting.cancel()


@on_a_worker
async def test_run_on_scheduler(scheduler, worker, client):
    assert await on_nodes.run_on_scheduler(client.scheduler, pickle.dumps(abs), pickle.dumps([-1])) == 1
    with pytest.raises(OSError, match="TypeError"):
        await on_nodes.run_on_scheduler(client.scheduler, pickle.dumps(abs), pickle.dumps([]))


@on_a_worker
async def test_ignore_shutdown(scheduler, worker, client):
    on_nodes.ignore_shutdown(scheduler)
    await client.shutdown()
    async with Client(scheduler.address, asynchronous=True) as later:
        assert await later.submit(abs, -1) == 1


@on_a_worker
async def test_transitions_and_the_performance_report(scheduler, worker, client):
    began = time.time()
    on_nodes.record_tasks(scheduler)
    before = on_nodes.transitions(scheduler)
    await client.submit(abs, -1, key="recorded")
    assert on_nodes.transitions(scheduler) > before
    on_nodes.import_report_modules()
    assert "number of tasks: 1" in await on_nodes.performance_report(scheduler, began)


class Marking(WorkerPlugin):
    def setup(self, worker):
        worker.marked = True


@on_a_worker
async def test_set_later_workers_plugin(scheduler, worker, client):
    on_nodes.set_later_workers_plugin(scheduler, "marking", pickle.dumps(Marking()))
    async with Worker(scheduler.address, **PLACE) as later:
        assert later.marked and not hasattr(worker, "marked")
    on_nodes.set_later_workers_plugin(scheduler, "marking", None)
    async with Worker(scheduler.address, **PLACE) as last:
        assert not hasattr(last, "marked")


def test_on_client_threads():
    async def loop_thread():
        return threading.get_native_id()

    noted = []
    client = Client.__new__(Client)
    on_nodes.on_client_threads(client, noted.extend)
    client.__init__(plain_scheduler())
    with client:
        assert client.sync(loop_thread) in noted and threading.get_native_id() not in noted


# In what travels by value for DaskManager, which cannot import either module


@on_a_worker
async def test_a_loader_and_an_item_find_their_worker(scheduler, worker, client):
    """`_worker_cvar`, `execution_state` and `thread_state`. There are two, so Dask cannot guess which."""

    def on_a_thread_of_its_own():
        runner = evaluation.Runner()
        try:
            return runner.submit(evaluation.attempt, lambda: get_worker().address).result()
        finally:
            runner.stop()

    async with Worker(scheduler.address, **PLACE) as other:
        for chosen in (worker, other):
            loader = cloudpickle.dumps(lambda: get_worker().address)
            assert await evaluation.preload(chosen.id, loader, chosen) == ""
            assert evaluation.load(chosen.id, dict) == chosen.address
            found = await client.submit(on_a_thread_of_its_own, workers=[chosen.address], pure=False)
            assert found == (True, chosen.address)


@on_a_worker
async def test_the_dispatcher_reaches_a_worker_and_hears_why_it_left(scheduler, worker, client):
    """`worker_send`, `stream_handlers`, `running`, and the event of a worker that was asked to go."""
    events = []

    class Listening(SchedulerPlugin):
        def log_event(self, topic, msg):
            events.append((topic, msg))

    scheduler.add_plugin(Listening())
    heard = asyncio.Future()
    worker.stream_handlers["ours"] = lambda index: heard.set_result(index)
    scheduler.worker_send(worker.address, {"op": "ours", "index": 7})
    assert await heard == 7 and scheduler.running == {scheduler.workers[worker.address]}
    await worker.close()
    while scheduler.workers:
        await asyncio.sleep(0.01)
    assert any(topic == worker.address and msg.get("action") == "closing-worker" for topic, msg in events)


@on_a_scheduler
async def test_the_dispatcher_has_a_nanny_kill_its_worker(scheduler):
    """A nanny's `run`, `process.running`, `worker_address` and `pid`."""
    async with Nanny(scheduler.address, nthreads=1, **PLACE) as nanny:
        (first,) = scheduler.workers.values()
        assert nanny.process.running.is_set()
        call = {"function": pickle.dumps(evaluation.kill_worker), "args": pickle.dumps([first.address])}
        await scheduler.rpc(first.nanny).run(**call)
        while [worker.pid for worker in scheduler.running] in ([], [first.pid]):
            await asyncio.sleep(0.01)


# In the user's process


def test_wrap_pickle_tokens():
    values = [on_a_worker, Unpicklable, Marking()]
    before = [dask.base.tokenize(value) for value in values]
    client_internals.wrap_pickle_tokens(lambda usual: lambda value: (usual(value), "edited"))
    assert not {dask.base.tokenize(value) for value in values}.intersection(before)


def test_watch_classes():
    class Local:
        version = 1

    sent = []
    client_internals.watch_classes(sent.append, lambda kind: False)
    pickled = cloudpickle.dumps(Local)
    Local.version = 2
    assert sent == [Local] and pickle.loads(pickled).version == 2


@on_a_worker
async def test_scheduler_identity_and_send_on_stream(scheduler, worker, client):
    assert client_internals.scheduler_identity(client)["id"] == scheduler.id
    heard = asyncio.Future()
    scheduler.stream_handlers["ours"] = lambda client: heard.set_result(client)
    client_internals.send_on_stream(client, {"op": "ours"})
    assert await heard == client.id


@on_a_worker
async def test_run_on_workers(scheduler, worker, client):
    for arguments, result in (([-1], 1), ([], None)):
        found = await client_internals.run_on_workers(
            client.scheduler, pickle.dumps(abs), pickle.dumps(arguments)
        )
        assert found == {worker.address: result}


@on_a_worker
async def test_add_scheduler_plugin_and_add_worker_plugin(scheduler, worker, client):
    class Failing(WorkerPlugin):
        def setup(self, worker):
            raise KeyError(7)

    connection = client.scheduler
    plugins = []
    for replace in (False, False, True):
        await client_internals.add_scheduler_plugin(
            connection, "ours", pickle.dumps(SchedulerPlugin()), replace
        )
        plugins.append(scheduler.plugins["ours"])
    assert plugins[0] is plugins[1] is not plugins[2]
    assert await client_internals.add_worker_plugin(connection, "ours", pickle.dumps(Marking())) == {}
    errors = await client_internals.add_worker_plugin(connection, "ours", cloudpickle.dumps(Failing()))
    assert worker.marked and errors == {worker.address: "KeyError(7)"}


@on_a_worker
async def test_the_hooked_client_calls_its_hooks(scheduler, worker, client):
    heard = []

    class Listening(HookedClient):
        async def _before_start(self):
            heard.append("start")

        def _on_connection(self):
            heard.append("connection")

        def _message_handlers(self):
            return {"ours": lambda: heard.append("message")}

        def _before_graph(self, graph, wanted):
            heard.append([list(graph()), list(wanted)])

        async def _before_call(self):
            heard.append("call")

        def _holds_back(self, message):
            return message["op"] == "update-graph"

    async with Listening(scheduler.address, asynchronous=True) as hooked:
        assert hooked.rpc.connection_args == hooked.connection_args
        scheduler.client_send(hooked.id, {"op": "ours"})
        while "message" not in heard:
            await asyncio.sleep(0.01)
        future = hooked.submit(abs, -1, key="held")
        assert await hooked.run(int) == {worker.address: 0}
        await hooked.scatter(1)
        assert heard == ["start", "connection", "message", [["held"], ["held"]], "call", "call"]
        hooked._fail_future("held", KeyError(7))
        assert (await future.exception()).args == (7,) and "held" not in scheduler.tasks


def test_the_hooked_cluster_follows_a_scheduler():
    cluster = HookedCluster(asynchronous=False, quiet=True)
    cluster._start_loop()
    cluster.scheduler_comm = rpc(address := plain_scheduler())
    cluster.sync(cluster._follow_scheduler)
    assert cluster.status == Status.running and cluster.scheduler_info["address"] == address
    cluster._add_to_log("said")
    assert cluster._has_logged("said")
    assert cluster.sync(cluster._live_logs, True, False, False) == {"Cluster": "said"}
    cluster.sync(cluster._leave_scheduler)
    cluster._stop_loop()
    assert cluster.status == Status.closed
    assert "self._scaling_status()" in inspect.getsource(Cluster._widget)


@pytest.mark.parametrize(
    ("ours", "dasks"), [(SessionScheduler, Scheduler), (SessionClient, Client), (AMLCluster, Cluster)]
)
def test_no_other_subclass_takes_a_private_name_of_dasks(ours, dasks):
    def private_names(kind):
        return set(re.findall(r"(?:def |self\.|super\(\)\.)(_[a-z]\w*[a-z])\b", inspect.getsource(kind)))

    assert private_names(ours) and not private_names(ours) & private_names(dasks)


def test_no_other_module_takes_a_private_name_of_dasks():
    """It looks for imports, and for the attributes of anything but `self` that Dask's main classes have."""
    allowed = {"dask_internals.py", "client_internals.py"}
    modules = ["distributed.worker", "distributed.utils", "dask.tokenize", "cloudpickle.cloudpickle"]
    owners = [Client, Cluster, Nanny, Scheduler, Worker, *map(importlib.import_module, modules)]
    private = {name for owner in owners for name in dir(owner) if name[0] == "_" and name[1:2] != "_"}
    found = []
    for path in (ROOT / "amldask").rglob("*.py"):
        if any(map(path.match, allowed)):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                is_use = (node.module or "").startswith(("dask.", "distributed.")) and "._" in node.module
            elif isinstance(node, ast.Attribute):
                is_use = node.attr in private and ast.unparse(node.value) not in ("self", "super()")
            else:
                is_use = False
            if is_use:
                found.append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert found == []
