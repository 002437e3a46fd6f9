"""Each undocumented name of Dask's that the scheduler uses still does what it is used for."""

import asyncio
import inspect
import pickle
import threading
from types import SimpleNamespace

import pytest
from distributed import Client, Nanny, Scheduler, Worker, wait
from distributed.active_memory_manager import RetireWorker
from distributed.comm import connect
from distributed.scheduler import WorkerStatusPlugin
from distributed.shuffle._core import SchedulerShuffleState, ShuffleRunSpec
from tornado.httpclient import AsyncHTTPClient

from amldask.scheduler import dask_internals
from amldask.scheduler.server import SessionScheduler
from amldask.session.client import SessionClient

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
    own = {"spawn", "warn", "end_jobs", "drop_workers", "has_outlived", "start_early_workers", "joined"}
    assert {n for n in vars(SessionScheduler) if n[0] != "_" and not hasattr(Scheduler, n)} == own


@pytest.mark.parametrize(
    ("ours", "dasks", "own"),
    [
        (SessionScheduler, Scheduler, {"_ask_nanny", "_is_early"}),
        (
            SessionClient,
            Client,
            {"_set_up", "_refuse_outdated", "_type_of", "_still_outdated", "_forward", "_try_to_send"},
        ),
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
async def test_stop_retiring(scheduler):
    manager = scheduler.extensions["amm"]
    manager.add_policy(leaving := RetireWorker("a")), manager.add_policy(other := RetireWorker("b"))
    dask_internals.stop_retiring(scheduler, ["a"])
    assert leaving not in manager.policies and other in manager.policies


@on_a_scheduler
async def test_forget_stolen(scheduler):
    kept = scheduler.extensions["stealing"].in_flight_tasks
    kept["worker"] += 0
    dask_internals.forget_stolen(scheduler, "worker")
    assert not kept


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
