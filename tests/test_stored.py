"""What a release stored opens whole in every later one. These samples are never edited, only added to."""

import json
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from amldask import AmlDaskError, DaskManager, connect
from amldask.manager import checkpoint, identity
from amldask.model.spec import SPEC_FORMAT, load_spec
from amldask.store import checked, files, kept, record, runs, task_times, timeline, usage
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE
from tests.support import ROOT, exported, private_file, session_status, write

RECORD_1 = {
    "format": 1,
    "session": "old",
    "owner": "ada@login",
    "workspace": {"subscription": SUBSCRIPTION, "resource_group": GROUP, "name": WORKSPACE},
    "credential": "auto",
    "created": 1798000000.0,
    "ended": None,
    "scheduler": {
        "address": "tcp://127.0.0.1:1",
        "id": "Scheduler-1",
        "own": True,
        "dashboard_port": 8787,
        "key_url": None,
    },
    "jobs": {
        "job-1": {
            "pool": "cpu",
            "nodes": 2,
            "submitted": 1798000001.0,
            "final": True,
            "deadline": 1798003601.0,
            "node_hours": 1.5,
            "ended": 1798002701.0,
            "reason": "idle",
            "detail": "No task ran for 1h.",
        }
    },
    "run": {"script": "job.py", "pid": 1, "started": 1798000000.0, "exit_code": 3},
}
STORED = {"files": {"/project/amldask.yaml": {"budget": [40.0, "node-hours"]}}, "created": 1798000000.0}
RECORD_2 = {key: RECORD_1[key] for key in ("session", "owner", "workspace", "created", "scheduler")} | {
    "format": 2,
    "private": False,
    "settings": STORED | {"values": {"tls": True, "env": {}}, "sources": {"tls": "--tls"}},
    "limits": STORED
    | {
        "values": {"idle_timeout": None, "held_timeout": 60.0, "budget": [100.0, "node-hours"]},
        "sources": {"budget": "--budget"},
    },
    "pools": {
        "cpu": {
            "name": "cpu",
            "settings": STORED
            | {"values": {"nodes": 2, "env": {"A": "1"}, "worker_ports": [31000, 31009]}, "sources": {}},
            "target": [2, 2],
        }
    },
    "jobs": {},
}
#: A job that ended, and one that still billed when its scheduler died. The last line was torn.
USAGE_2 = """
{"job":{"name":"job-1","session":"old","pool":"cpu","nodes":2,"state":"final","submitted":1798000001.0,\
"node_hours":1.5,"ended":1798002701.0,"reason":"idle","detail":"No task ran for 1h."}}
{"job":{"name":"job-2","session":"old","pool":"cpu","nodes":2,"state":"running","submitted":1798003000.0,\
"started":1798003100.0,"price":[0.1,"USD"]}}
{"billing_until":1798004000.0}
{"billing_unt"""
LABELS_1 = {
    "dask_session": "old",
    "dask_pool": "cpu",
    "dask_role": "worker",
    "dask_owner": "ada@login",
    "dask_scheduler": "tcp://127.0.0.1:1",
    "dask_scheduler_id": "Scheduler-1",
    "dask_format": "1",
}
ITEMS = [1, ("a", 2.5, {"k": None})]
#: `repr` over those items.
CHECKPOINT_1 = bytes.fromhex(
    "616d6c6461736b20636865636b706f696e7420310abcaea5787783b78a00be3d1b21644c2ce3404b273ba32de27ffee7"
    "edae8bc10c040000000000000045686bcf72657072b488d68adca6c47a9b6705ce9a9673fa1592fb6e1a991cf259f83d"
    "b4bc684ba41000000000000000023157f680049505000000000000008c0131942e2ffa5516a12feb4a1e1c0571a527c5"
    "b1bf11bdfb97f973aa1adac7d37151781326000000000000004bcd647c8004951b000000000000008c17282761272c20"
    "322e352c207b276b273a204e6f6e657d29942e"
)
#: The same, with the version "first".
CHECKPOINT_2_VERSIONED = bytes.fromhex(
    "616d6c6461736b20636865636b706f696e7420320a62696e64696e672e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e"
    "2e2e2e6200000000000000a2931ea07b2266756e6374696f6e223a207b7d2c20226974656d73223a207b7d2c20226c6f6164"
    "657273223a205b5d2c20226e616d65223a202272657072222c2022707974686f6e223a2022332e3131222c20227665727369"
    "6f6e223a20226669727374227db488d68adca6c47a9b6705ce9a9673fa1592fb6e1a991cf259f83db4bc684ba41000000000"
    "000000023157f680049505000000000000008c0131942e2ffa5516a12feb4a1e1c0571a527c5b1bf11bdfb97f973aa1adac7"
    "d37151781326000000000000004bcd647c8004951b000000000000008c17282761272c20322e352c207b276b273a204e6f6e"
    "657d29942e"
)
#: `partial(pow, exp=2)` over [3].
CHECKPOINT_2 = bytes.fromhex(
    "616d6c6461736b20636865636b706f696e7420320a62696e64696e672e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e2e"
    "2e2e2e4f0100000000000088df0d457b2266756e6374696f6e223a207b2273656c66223a2022616333313935366564343234"
    "6336643633376530336235336335623463353663222c202274686520617267756d656e7420657870223a2022626432343466"
    "3434653934306532613535393765373761323736366435326135222c202274686520617267756d656e7473206f6620746865"
    "207061727469616c223a20223762343732313738633635643061383533373534646363346262306362616632222c20227468"
    "65206f72646572206f6620746865207061727469616c2773206b6579776f726473223a202235656562626163636531396530"
    "38396161323337356466633136663763663832227d2c20226974656d73223a207b7d2c20226c6f6164657273223a205b5d2c"
    "20226e616d65223a2022706f77222c2022707974686f6e223a2022332e3131222c202276657273696f6e223a206e756c6c7d"
    "c292e9b957d3254c399b3115186532d454d4bbbeea74fb0a2a4fb59d86da7d8d0500000000000000a1cc5e0b80044b092e"
)


def test_a_record_of_format_1_opens_whole_and_keeps_keys_that_are_not_known():
    stored = RECORD_1 | {"added_later": [1]}
    path = write(Path(files.session_folder("old"), "record.json"), json.dumps(stored))
    record.edit("old", lambda unchanged: None)
    written = json.loads(path.read_text())
    job = {key: value for key, value in stored.pop("jobs")["job-1"].items() if key != "final"}
    assert written.pop("jobs")["job-1"].items() >= (job | {"state": "final"}).items()
    for part in ("scheduler", "run"):
        assert written.pop(part).items() >= stored.pop(part).items()
    assert written.items() >= (stored | {"format": record.FORMAT}).items()


def test_a_session_of_format_2_is_resumed_whole(azure, task):
    azure.hold = True
    write(Path(files.session_folder("old"), "record.json"), json.dumps(RECORD_2))
    write(usage.path("old"), USAGE_2)

    task("pool-up", "--session", "old", "--no-wait")

    (job,), status = azure.jobs.values(), session_status(task)
    assert (job.count, exported(private_file(job))["A"], len(azure.secrets)) == (2, "1", 1)
    assert status["limits"] == {"idle_timeout": None, "held_timeout": 60, "budget": "100 node-hours"}
    assert status["node_hours"] == 2 and [each["name"] for each in status["history"]] == ["job-1", "job-2"]


def test_what_a_sleeping_session_of_format_2_stored_opens_whole():
    folder = shutil.copytree(ROOT / "tests/samples/session-of-format-2", files.session_folder("old"))
    before = json.loads((folder / "record.json").read_text())["pools"]["cpu"]

    record.edit("old", lambda unchanged: None)

    stored = record.read("old")
    pool = stored.pools["cpu"]
    assert (stored.format, pool.phase, pool.slept) == (record.FORMAT, "asleep", before["slept"])
    now = pool.model_dump(mode="json")
    for key in before.keys() - {"asleep", "waking", "ended", "decision"}:
        assert (now | now["wanted"])[key] == before[key], key
    assert pool.job_spec.settings.env == {"A": "1"} and pool.job_spec.nodes == 1
    (job,) = record.all_jobs(stored).values()
    assert job.slept and job.node_hours > 0
    assert timeline.read("old", stored.created)[0].pools["cpu"].threads > 0


def test_a_job_spec_of_a_later_release_is_refused():
    with pytest.raises(AmlDaskError, match="A later amldask"):
        load_spec({"format": SPEC_FORMAT + 1})


def test_jobs_with_labels_of_format_1_are_found_and_ended(azure, task):
    azure.add_job("job-2", "Running", LABELS_1, LABELS_1)
    assert task.json("down", "--owner", "ada@login")["ended"] == ["job-2"]


def test_a_checkpoint_of_format_1_resumes_and_is_bound_wherever_that_is_cut_short():
    path = Path("sweep")
    path.write_bytes(CHECKPOINT_1)
    with pytest.raises(AmlDaskError, match="checkpoint of repr, not abs"):
        DaskManager().map(abs, [1], checkpoint=path)
    assert path.read_bytes() == CHECKPOINT_1
    assert DaskManager().map(repr, ITEMS, checkpoint=path) == list(map(repr, ITEMS))
    bound = path.read_bytes()
    assert bound.startswith(CHECKPOINT_1.replace(b"checkpoint 1", b"checkpoint 2"))
    added = bound[len(CHECKPOINT_1) :]
    for length in (0, 1, 40, 50, len(added) - 1, len(added)):
        path.write_bytes(CHECKPOINT_1 + added[:length])
        assert DaskManager().map(repr, ITEMS, checkpoint=path) == list(map(repr, ITEMS))
        assert path.read_bytes() == bound
    path.write_bytes(CHECKPOINT_1)
    assert DaskManager().map(id, ITEMS, checkpoint=path, checkpoint_version="1") == list(map(repr, ITEMS))


def test_a_checkpoint_of_format_1_belongs_to_the_first_function_that_resumes_it():
    class Gain:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, item):
            return item * self.gain

    name, digest = identity.of_function(Gain(2))
    (key,) = identity.of_items([1])
    records = checkpoint._record(digest, name.encode()) + checkpoint._record(key, pickle.dumps("stored"))
    Path("sweep").write_bytes(b"amldask checkpoint 1\n" + records)
    assert DaskManager().map(Gain(2), [1, 2], checkpoint="sweep") == ["stored", 4]
    with pytest.raises(AmlDaskError, match="self.gain differs"):
        DaskManager().map(Gain(10), [1, 2], checkpoint="sweep")


def test_a_checkpoint_of_format_2_resumes():
    path = Path("sweep")
    path.write_bytes(CHECKPOINT_2_VERSIONED)
    assert DaskManager().map(id, ITEMS, checkpoint=path, checkpoint_version="first") == list(map(repr, ITEMS))
    assert path.read_bytes() == CHECKPOINT_2_VERSIONED
    path.write_bytes(CHECKPOINT_2)
    if sys.version_info[:2] == (3, 11):
        assert DaskManager().map(partial(pow, exp=2), [3], checkpoint=path) == [9]
    else:
        with pytest.raises(AmlDaskError, match="made with Python 3.11"):
            DaskManager().map(partial(pow, exp=2), [3], checkpoint=path)
    assert path.read_bytes() == CHECKPOINT_2


def test_a_session_with_kept_files_of_format_1_opens(task):
    """It has a dataset, a failed run that can be resumed, and that run's error and times."""
    shutil.copytree(ROOT / "tests/samples/session-with-kept-files-1", files.session_folder("s"))
    runs.touch("s")
    assert [about["key"] for _, _, about in kept.resumable("s")] == ["squared"]
    assert runs.read("s").arguments == ["one"] and checked.read_about(runs.notes_path("s", 0))["notes"]
    assert task_times.read_times("s").kinds["squared"].tasks == 1 and len(task_times.read_trace("s")) == 2
    assert "ZeroDivisionError" in task("replay", "broken", "--session", "s", code=1).stderr

    task("scheduler-up", "--session", "s")
    with connect() as client:
        assert client.get_dataset("numbers").result() == [0, 1, 2]
