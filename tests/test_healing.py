"""A fixed pool replaces lost nodes, within bounds, and nothing waits for nodes that cannot come."""

import json
import os
import threading

import pytest

from amldask import connect
from tests.standin.server import WORKSPACE_ID
from tests.support import (
    node_spec,
    own_processes,
    plain_scheduler,
    session_status,
    submit_file,
    until,
    warnings_sent,
    write,
)

WAITS = """
    import time, amldask
    client = amldask.connect()
    future = client.submit(time.sleep, 600)
    while not any(client.processing().values()):
        time.sleep(0.05)
    open("began", "w")
    future.result()
"""


def pool(task):
    return next(iter(session_status(task)["pools"]), {})


def running(task, nodes):
    until(lambda: [*map(pool(task).get, ("state", "nodes_joined"))] == ["running", nodes])


def test_lost_jobs_are_replaced_in_their_shape_and_inside_the_first_deadline(azure, task):
    task("pool-up", "--nodes", 2, "--nworkers", 1, "--lifetime", "1h")
    task("pool-up", "--nodes", 3)
    evicted, failed = azure.jobs.values()
    with connect() as client:
        evicted.evict(), failed.nodes[0].kill()
        until(lambda: len(azure.jobs) == 4)
        running(task, 3)
        assert client.submit(abs, -1).result() == 1 and "lost node" in warnings_sent(client)

    specs = list(map(node_spec, azure.jobs.values()))
    assert (
        sorted(job.count for job in azure.live_jobs()) == [1, 2] and len({s["deadline"] for s in specs}) == 1
    )
    history = {job["name"]: job["reason"] for job in session_status(task)["history"]}
    assert history == {evicted.name: "eviction", failed.name: "failure"} and pool(task)["target_nodes"] == 3


def test_cancelled_added_and_rendered_jobs_and_those_under_no_replace_are_not(azure, task):
    address = task.json("pool-up", "--session", "s", "--nworkers", 1)["scheduler"]
    task("pool-up", "--pool", "big", "--nworkers", 1, "--nthreads", 1, "--no-replace")
    submit_file(azure, task("render").stdout, "rendered")
    task("-p", "cpu", "-s", address, "--session", "s", program="dask-up")
    running(task, 3)
    assert pool(task)["target_nodes"] == 3
    cancelled, *others = azure.jobs.values()
    with connect() as client:
        cancelled.cancel()
        for job in others:
            job.evict()
        until(lambda: not client.nthreads())
        future = client.submit(abs, -1)
        until(lambda: "cannot run: the session has no live pool. Job " in warnings_sent(client))
        assert len(azure.jobs) == 4 and session_status(task)["pools"] == []

        assert task.json("pool-up")["nodes"] == 1 and future.result() == 1


def test_replacing_stops_after_three_that_cannot_start_and_ends_a_run_with_the_reason(azure, task):
    run = task.start("run", write("waits.py", WAITS), "--nworkers", 1, "--json")
    until(lambda: os.path.exists("began"))
    azure.node_variables["AMLDASK_NODE_PROLOGUE"] = "echo no driver; exit 1"
    azure.live_jobs()[0].evict()

    done = run.finish()

    result = json.loads(done.stdout)
    assert done.returncode == result["exit_code"] == 1 and len(azure.jobs) == 4
    assert "no longer replaced" in result["error"] and "no driver" in result["error"]
    until(lambda: not own_processes())


@pytest.mark.parametrize(
    "fate, flags, reason",
    [
        ("cancel", [], "cancelled outside amldask"),
        ("evict", ["--no-replace"], "preempted"),
        ("evict", ["--scheduler"], "preempted"),
        ("budget", [], "budget of 0.0001 node-hours is spent"),
    ],
)
def test_a_run_ends_when_its_tasks_can_get_no_node(azure, task, fate, flags, reason):
    flags = flags + [plain_scheduler()] * ("--scheduler" in flags)
    run = task.start("run", write("waits.py", WAITS), "--session", "s", "--nworkers", 1, *flags)
    until(lambda: os.path.exists("began"))
    if fate == "budget":
        task("scheduler-up", "--session", "s", "--budget", "0.0001node-hours")
    else:
        getattr(azure.live_jobs()[0], fate)()

    done = run.finish()

    assert done.returncode == 1 and reason in done.stderr.partition("waits.py was stopped")[2], done.stderr
    assert len(azure.jobs) == 1 and azure.live_jobs() == []


def test_a_run_outlives_its_pools_lifetime_only_while_it_needs_no_worker(task):
    script = """
        import time, amldask
        client = amldask.connect()
        while client.nthreads():
            time.sleep(0.05)
        print("still here", flush=True)
        client.submit(abs, -1).result()
    """
    done = task("run", write("late.py", script), "--nworkers", 1, "--lifetime", "15s", code=1)
    assert done.stdout == "still here\n" and "lifetime is over" in done.stderr.partition("was stopped")[2]


def test_a_run_heals_its_pool_for_a_scheduler_that_has_no_sign_in(azure, task, monkeypatch):
    with monkeypatch.context() as signed_out:
        signed_out.setenv("MSI_SECRET", "expired")
        task("scheduler-up", "--session", "s", "--host", "127.0.0.1")
    script = """
        import os, time, amldask
        client = amldask.connect()
        open("began", "w")
        while client.nthreads():
            time.sleep(0.05)
        print(client.submit(abs, -1).result())
    """
    run = task.start("run", write("job.py", script), "--session", "s", "--nworkers", 1)
    until(lambda: os.path.exists("began"))
    azure.live_jobs()[0].evict()

    assert run.finish().stdout == "1\n"
    assert len(azure.jobs) == 2 and azure.live_jobs() == []


def test_no_replacement_passes_a_ceiling_that_was_lowered(azure, task):
    config = write("amldask.yaml", "limits: {nodes: 2}")
    task("pool-up", "--nodes", 2, "--nworkers", 1)
    config.write_text("limits: {nodes: 1}")
    azure.live_jobs()[0].evict()
    until(lambda: "ceiling" in " ".join(session_status(task)["notes"]))
    assert (len(azure.jobs), pool(task)["state"], pool(task)["target_nodes"]) == (1, "stalled", 2)

    config.write_text("limits: {nodes: 2}")
    running(task, 2)


def test_a_failed_command_leaves_a_pool_that_was_waking_to_wake(azure, task):
    task("pool-up", "--nworkers", 1, "--sleep-after", 1)
    until(lambda: not azure.live_jobs())
    task("scheduler-up", "--sleep-after", "off")
    asked, over = len(azure.requests), threading.Event()
    with connect() as client:
        # A scheduler buys only once it has read the team's ceilings.
        azure.fail("GET", WORKSPACE_ID + "$", lambda: over.wait(90) and None)
        waiting = client.submit(abs, -1)
        until(lambda: any(request.path == WORKSPACE_ID for request in azure.requests[asked:]))
        azure.fail("PUT", "/jobs/", 403, times=1000)
        task("pool-up", "--nodes", 3, code=1)
        azure.faults.clear(), over.set()
        assert waiting.result(timeout=120) == 1
    assert pool(task)["target_nodes"] == 1


def test_a_failed_command_leaves_a_lost_node_to_be_replaced(azure, task):
    task("pool-up", "--nworkers", 1)
    (first,) = azure.jobs.values()
    azure.fail("PUT", "/jobs/", 403, times=1000)
    first.evict()
    until(lambda: session_status(task)["history"])
    task("pool-up", "--nodes", 3, code=1)
    azure.faults.clear()
    with connect() as client:
        assert client.submit(abs, -1).result(timeout=120) == 1
    assert pool(task)["target_nodes"] == 1
