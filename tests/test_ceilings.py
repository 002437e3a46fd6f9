"""The ceilings in the workspace's tags: commands and schedulers keep to them, and `reap` enforces them."""

import json
import time

import pytest

from amldask import AMLCluster, AmlDaskError
from tests.standin.runner import iso_seconds
from tests.support import session_status, until, write

NODES, LIFETIME = "amldask-max-nodes", "amldask-max-lifetime"


def nodes(azure):
    return sum(job.count for job in azure.live_jobs())


def add(azure, name, count=1, age=60, creator="ada", owner="ada@a", session="old", status="Running"):
    labels = {"dask_session": session, "dask_owner": owner, "dask_role": "worker"}
    labels = {key: value for key, value in labels.items() if value}
    job = azure.add_job(name, status, tags=labels, properties=labels if owner else None)
    job.definition["resources"]["instanceCount"] = count
    job.creator, job.created = creator, time.time() - age
    return job


def test_no_file_or_flag_raises_them_and_all_of_a_users_sessions_count(azure, task):
    azure.run_jobs, azure.list_lag = False, 30
    azure.workspace["tags"] = {"AMLDASK-Max-Nodes": "4", LIFETIME: "2h"}
    assert LIFETIME in task("pool-up", "--lifetime", "off", code=1).stderr
    write("amldask.yaml", "limits: {nodes: 100, lifetime: 9d}\nowner: ada@a")
    add(azure, "a-colleagues", 3, owner="bo@b"), add(azure, "over", 3, status="Completed")
    add(azure, "on-another-machine", 1)
    assert LIFETIME in task("pool-up", "--lifetime", "3h", code=1).stderr
    assert NODES in task("pool-up", "--max-nodes", 5, code=1).stderr

    both = [task.start("pool-up", "--session", name, "--nodes", 2, "--no-wait") for name in "ab"]
    won, lost = sorted((each.finish() for each in both), key=lambda done: done.returncode)

    assert (won.returncode, lost.returncode, nodes(azure)) == (0, 1, 3 + 1 + 2)
    assert "1 in session old" in lost.stderr and NODES in lost.stderr
    job = azure.live_jobs()[-1]
    assert iso_seconds(job.definition["limits"]["timeout"]) == pytest.approx(7200 + 120, abs=60)
    winner = ("--session", job.definition["tags"]["dask_session"], "--no-wait")
    task("pool-up", *winner, "--pool", "big")
    assert NODES in task("pool-up", *winner, "--nodes", 3, code=1).stderr


def test_a_scheduler_buys_no_node_that_the_users_other_sessions_have_taken(azure, task):
    azure.run_jobs, azure.workspace["tags"] = False, {NODES: "3"}
    write("amldask.yaml", "owner: ada@a")
    (first,) = task.json("pool-up", "--min-nodes", 1, "--max-nodes", 3, "--no-wait", "--session", "s")["jobs"]
    other = add(azure, "other", 3)
    until(lambda: azure.jobs[first].status == "Running")
    azure.jobs[first].evict()

    until(lambda: NODES in " ".join(session_status(task, "--session", "s")["notes"]))
    assert azure.live_jobs() == [other]
    other.cancel()
    until(lambda: len(azure.jobs) == 3)


def test_a_stored_lifetime_is_cut_to_a_new_ceiling_and_nodes_are_counted_only_under_theirs(azure, task):
    azure.run_jobs = False
    task("pool-up", "--session", "s", "--no-wait", "--lifetime", "9d")
    azure.requests.clear()
    azure.workspace["tags"] = {LIFETIME: "2h"}
    task("pool-up", "--session", "s", "--no-wait", "--nodes", 2)
    assert iso_seconds(azure.live_jobs()[-1].definition["limits"]["timeout"]) <= 7200 + 120
    assert all("dask_session=s" in each.query["properties"] for each in azure.seen("GET", "/jobs$"))


@pytest.mark.parametrize(("tag", "text"), [(NODES, "ten"), (NODES, "0"), (LIFETIME, "8"), (LIFETIME, "")])
def test_a_tag_that_cannot_be_understood_is_named_and_nothing_is_bought_or_ended(azure, task, tag, text):
    azure.workspace["tags"], old = {tag: text}, add(azure, "old")
    for command in (["pool-up"], ["reap", "--yes"], ["doctor"]):
        done = task(*command, code=1)
        assert f"tag {tag} cannot be {text!r}" in done.stderr + done.stdout
    assert list(azure.jobs.values()) == [old] and not old.cancel_requested


def test_reap_ends_the_overdue_and_a_persons_newest_and_nothing_else(azure, task):
    azure.people = {"ada": "Ada", "namesake": "Ada", "bo": "Bo"}
    add(azure, "overdue", 3, age=7300), add(azure, "oldest", 2, age=300), add(azure, "older", 2, age=200)
    add(azure, "newer", 1, age=100, session="other")
    add(azure, "newest", 1, age=50).archived = True
    add(azure, "namesakes", 4, creator="namesake", owner="ada@b")
    add(azure, "amlhpcs", 5, creator="bo", owner=None)
    add(azure, "pipelines", 6, creator="app"), add(azure, "pipelines-overdue", 1, 7300, creator="app")
    add(azure, "training", 8, age=9000, session=None), add(azure, "done", 8, age=9000, status="Completed")
    doomed = {"overdue", "newer", "newest", "amlhpcs", "pipelines-overdue"}
    assert "has no ceiling" in task("reap", "--yes").stdout
    azure.workspace["tags"] = {NODES: "4", LIFETIME: "2h"}

    plan, unasked = task("reap", "--what-if"), task("reap", "--json", code=1)

    assert {line.split()[0] for line in plan.stdout.splitlines()[1:]} == doomed
    assert "application app" in plan.stderr and "2 nodes above" in plan.stderr
    assert set(json.loads(unasked.stdout)["remaining"]) == doomed and not azure.seen("POST")
    azure.fail("POST", "/newer/cancel", 403, times=float("inf"))
    partly = json.loads(task("reap", "--yes", "--json", code=1).stdout)
    assert (set(partly["ended"]), partly["remaining"]) == (doomed - {"newer"}, ["newer"])
    azure.faults.clear()
    assert task.json("reap", "--yes")["ended"] == ["newer"]
    assert {name for name, job in azure.jobs.items() if job.cancel_requested} == doomed


def test_waiting_for_workers_passes_no_ceiling_while_the_scheduler_is_signed_out(azure, task, monkeypatch):
    azure.workspace["tags"] = {NODES: "2"}
    write("amldask.yaml", "owner: ada@a")
    with monkeypatch.context() as signed_out:
        signed_out.setenv("MSI_SECRET", "expired")
        task("scheduler-up", "--session", "s", "--host", "127.0.0.1", "--sleep-after", 1)
    task("pool-up", "--session", "s", "--nodes", 2, "--nworkers", 1)
    until(lambda: not azure.live_jobs())
    other = add(azure, "other", 1)

    with AMLCluster.from_name("s") as cluster, pytest.raises(AmlDaskError, match="would pass a ceiling"):
        cluster.wait_for_workers(2)

    assert len(azure.jobs) == 2 and azure.live_jobs() == [other]
