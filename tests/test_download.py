"""What a standalone job keeps of its script's files, and how `submit` and `download` bring them back."""

import json
import os
from pathlib import Path

import pytest

from amldask.software import project_files
from tests.needs import need
from tests.standin import artifacts
from tests.standin.nodes import disks_allowed, fuse_allowed
from tests.support import submit_file, until, write
from tests.test_submit import STORE, laptop  # noqa: F401

pytestmark = pytest.mark.usefixtures("laptop")
ERRORS = "outputs/amldask-errors.jsonl"
REPORT = "outputs/dask-report.html"
#: Precedes each script. `there` runs a function on the second node, and gives its result or its error.
START = """
import os, shutil, sys, time
from pathlib import Path
from distributed import Client

client = Client()
workers = client.scheduler_info()["workers"]
second = [address for address, worker in workers.items() if worker["name"].endswith("-1-0")]

def there(function, *arguments):
    future = client.submit(function, *arguments, workers=second, pure=False)
    return future.exception() or future.result()

def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
"""


def script(text):
    path = write("main.py", text)
    path.write_text(START + path.read_text())
    return path


def held(folder):
    """The text of each file, but for Dask's report, the list of errors and the folder's mark."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {
        name: path.read_text()
        for name, path in paths.items()
        if name not in (REPORT, ERRORS, project_files.RESULTS)
    }


def test_every_file_of_a_failed_script_comes_back_and_all_nodes_share_outputs(azure, task, monkeypatch):
    need(disks_allowed(), "this user may not make a mount namespace")
    azure.mount_large_write_delay = 1
    for name in ("results/old.txt", "notes.txt", "same.txt", "gone.txt", "outputs/sent.txt"):
        write(f"project/{name}", "sent")
    moved = 'export AMLDASK_NODE_CODE="$PWD-1" AZUREML_CR_EXECUTION_WORKING_DIR_PATH="$PWD-1"'
    moved = f'if [ "$RANK" = 1 ]; then {moved}; mv "$PWD" "$PWD-1"; fi'
    write("amldask.yaml", json.dumps({"code": "project", "prologue": [moved]}))
    main = script("""
        import dask, dask.dataframe as dd, pandas as pd
        print(there(lambda: sorted(name for name in os.listdir() if name.endswith(".txt"))))
        table = dd.from_pandas(pd.DataFrame({"x": range(4)}), npartitions=4)
        parts = table.to_csv("outputs/part-*.csv", index=False, header=False, compute=False)
        dask.compute(parts[:2], workers=second), dask.compute(parts[2:])
        there(put, "outputs/deep/task.txt", "task")
        print(len(list(Path("outputs").glob("part-*"))), Path("outputs/deep/task.txt").read_text())
        put("outputs/large", "x" * 5_000_000)
        print(there(lambda: len(Path("outputs/large").read_text())))
        for name in ("results/model.bin", "logs/train.log", ".hidden/.state", "made.py", "amldask-mine"):
            put(name, name)
        os.symlink("results/model.bin", "latest")
        with open("notes.txt", "a") as notes:
            notes.write(" and more")
        os.remove("gone.txt")
        for name in ("same.txt", os.path.abspath("same.txt"), "outputs/sent.txt"):
            print(there(Path(name).read_text))
        for name in ("notes.txt", "logs/train.log", "gone.txt"):
            print(there(Path(name).read_text))
        print(there(put, "results/lost.txt", ""))
        sys.exit(3)
    """)

    done = task("submit", main, "--nodes", 2, "--session", "first", code=3)

    *answers, changed, new, removed, lost = done.stdout.splitlines()
    assert answers == ["['gone.txt', 'notes.txt', 'same.txt']", "4 task", "5000000", "sent", "sent", "sent"]
    assert "another version" in changed and "train.log" in new and "gone.txt" in removed
    assert "lost.txt" in lost and "under outputs/" in lost
    own = ("results/model.bin", "logs/train.log", ".hidden/.state", "made.py", "amldask-mine")
    expected = {name: name for name in own} | {"latest": own[0], "notes.txt": "sent and more"}
    expected |= {f"outputs/part-{number}.csv": f"{number}\n" for number in range(4)}
    expected |= {"outputs/deep/task.txt": "task", "outputs/sent.txt": "sent"}
    expected |= {"outputs/large": "x" * 5_000_000}
    assert held("amldask-results/first") == expected

    monkeypatch.setenv("AMLDASK_HOME", os.path.abspath("elsewhere"))
    result = task.json("download", "--output", "project/copy")
    assert (result["session"], result["files"]) == ("first", sorted([*expected, REPORT, ERRORS]))
    assert held(result["output"]) == expected
    assert not [path for path in project_files.files(Path.cwd()) if {"copy", "first"} & set(path.parts)]


@pytest.mark.parametrize("fault", ["refused", pytest.param("no renames", marks=pytest.mark.slow)])
def test_with_a_bad_mount_the_job_runs_and_fails_for_each_file_that_it_cannot_keep(azure, task, fault):
    need(fuse_allowed(), "this user may not make a FUSE mount")
    azure.refused_datastores = {"workspaceblobstore"} if fault == "refused" else set()
    azure.mount_refuses_renames = fault == "no renames"
    write("project/results/old.txt", "sent"), write("project/outputs/mine.txt", "sent")
    main = script("""
        print(there(put, "outputs/task.txt", ""))
        put("outputs/new.txt", "mine"), os.replace("outputs/new.txt", "outputs/mine.txt")
        put("outputs/dask-report.html", "my own")
        put("odd\\\\name", ""), put("kept.txt", "kept")
        there(os.system, "echo unseen > results/compiled.bin")
    """)

    done = task("submit", main, "--nodes", 2, "--code", "project", "--session", "bad", code=1)

    assert "task.txt" in done.stdout and "shared_path" in done.stdout
    assert ("with that mount" if fault == "refused" else "a rename") in done.stdout
    error = done.stderr.partition("Error: ")[2]
    assert "odd" in error and "results/compiled.bin" in error
    assert [job.status for job in azure.jobs.values()] == ["Failed"] * (2 if fault == "refused" else 1)
    assert held("amldask-results/bad") == {"outputs/mine.txt": "mine", "kept.txt": "kept"}
    assert Path("amldask-results/bad", REPORT).read_text() == "my own"


@pytest.mark.slow
def test_a_restarted_job_has_none_of_its_earlier_files_and_zarr_stores_are_whole(azure, task):
    need(disks_allowed(), "this user may not make a mount namespace")
    write("amldask.yaml", f"outputs: {{/results: {STORE}/out}}\npip: [zarr]")
    main = script("""
        import numpy, zarr
        if not os.path.exists("/results/begun"):
            put("outputs/earlier", ""), put("/results/begun", ""), print("begun", flush=True)
            time.sleep(600)
        for store in ("/results/a.zarr", "outputs/b.zarr", "c.zarr"):
            array = zarr.create_array(os.path.abspath(store), shape=4, chunks=2, dtype=int)
            print(type(there(array.__setitem__, slice(4), numpy.arange(4))).__name__, array[:].sum())
        print(os.listdir("outputs"))
    """)
    running = task.start("submit", main, "--nodes", 2, "--session", "again")
    until(lambda: next((job for job in azure.live_jobs() if "] begun" in job.log()), None)).evict(True)

    lines = running.finish().stdout.splitlines()
    assert lines[-4:] == ["NoneType 6", "NoneType 6", "RuntimeError 0", "['b.zarr']"]
    outputs = sorted(os.listdir("amldask-results/again/outputs"))
    assert outputs == ["amldask-errors.jsonl", "b.zarr", "dask-report.html"]


def test_a_mount_that_needs_an_identity_is_asked_for_only_where_a_refusal_can_be_mended(azure, task):
    azure.run_jobs = False
    write("a.py", "")
    for azure.identity_datastore, flags in ((False, ()), (True, ()), (True, ("--spot", "--no-tls"))):
        task("submit", "a.py", "--nodes", 2, "--no-wait", *flags)
    keyed, *others = (job.definition for job in azure.jobs.values())
    assert keyed["environmentVariables"]["DATASET_MOUNT_ATTRIBUTE_CACHE_TTL"] == "0"
    assert list(keyed["outputs"]) == ["results"] and not any(job.get("outputs") for job in others)
    assert "only nodes with an identity" in others[1]["environmentVariables"]["AMLDASK_NODE_PER_JOB"]


def test_runs_of_a_rendered_file_keep_their_files_apart_and_at_the_end_of_their_lifetime(azure, task):
    main = write("a.py", "import os, time; open(os.environ['AZUREML_RUN_ID'], 'w'); time.sleep(600)")
    text = task.json("render", "--standalone", main, "--lifetime", "15s")["text"]
    jobs = [submit_file(azure, text, name) for name in ("one", "two")]
    assert "has not ended" in task("download", code=1).stderr
    until(lambda: not azure.live_jobs())
    for job in jobs:
        assert "lifetime ended" in job.log() and "prepare.Stop" not in job.log()

    assert "--session one" in task("download", "--session", "rendered").stderr
    assert held("amldask-results/rendered") == {"two": ""}
    assert held(task.json("download", "--session", "one")["output"]) == {"one": ""}
    said = task("download", "--session", "one", "--output", "amldask-results/rendered", code=1).stderr
    assert "holds the files of job two" in said


def test_beyond_a_gibibyte_the_files_are_kept_and_submit_prints_the_command(azure, task):
    main = write("a.py", "open('small', 'w').write('small'); open('large', 'w').truncate(2**30 + 1)")
    done = task("submit", main, "--session", "big")
    assert "amldask download --session big" in done.stderr
    assert held("amldask-results/big") == {"small": "small"}
    (kept,) = artifacts.folder_of(*azure.jobs.values()).rglob("large")
    assert kept.stat().st_size == 2**30 + 1

    kept.unlink()
    assert "'large'" in task("download", code=1).stderr.partition("Error: ")[2]


def test_download_resumes_stays_in_its_folder_and_overwrites_nothing_that_differs(azure, task, monkeypatch):
    """The job is one of the last release, which left no list of its files."""
    monkeypatch.setenv("AMLDASK_OWNER", "ada")
    assert "no standalone job" in task("download", code=1).stderr
    labels = {"dask_session": "old", "dask_owner": "ada", "dask_script": "a.py", "dask_role": "worker"}
    stored = artifacts.folder_of(azure.add_job("job-1", "Failed", labels, labels))
    large = "".join(f"{number:9}\n" for number in range(1_000_000))
    texts = {"large": large, "empty": "", "edited": "one", "alike": "one", "linked/a": "", "é #?%20": "odd"}
    for name, text in texts.items():
        (stored / name).parent.mkdir(parents=True, exist_ok=True)
        (stored / name).write_text(text)
    write(stored.parent / "outputs-other/a", "not ours")
    odd = ["../../../up", "/absolute", "a\\..\\b"]
    azure.odd_artifacts = [f"ExperimentRun/dcid.job-1/outputs/{name}" for name in odd]
    write("here/outputs/edited", "two"), write("here/outputs/alike", "one"), os.mkdir("outside")
    os.symlink(os.path.abspath("outside"), "here/outputs/linked")

    azure.fail("GET", "/outputs/large", 404, skip=1)
    assert "'outputs/large'" in task("download", "--output", "here", code=1).stderr
    assert not os.path.exists("here/outputs/large")
    azure.requests.clear()
    result = task.json("download", "--output", "here", code=1)

    assert all(name in result["error"] for name in ("edited", "linked/a", "../up", "/absolute", "..\\\\b"))
    assert result["files"] == [f"outputs/{name}" for name in ("alike", "empty", "large", "é #?%20")]
    del texts["linked/a"]
    assert held("here/outputs") == texts | {"edited": "two"}
    assert sorted(os.listdir()) == ["here", "outside"] and not os.listdir("outside")
    assert os.listdir("here") == ["outputs"]  # A folder of the user's own is not marked.
    asked = azure.seen("GET", "/outputs/(large|é)")
    assert asked and not any("=0-" in request.headers["x-ms-range"] for request in asked)

    azure.odd_artifacts = []
    azure.identity_datastore = True
    task("download")
    write(artifacts.folder_of(job := azure.add_job("job-2", "Completed", labels, labels)) / "new", "new")
    assert held(task.json("download", "--session", "old")["output"]) == {"outputs/new": "new"}
    assert sorted(os.listdir("amldask-results")) == ["old", f"old.{job.name}"]


def test_tasks_follow_the_scripts_folder_and_a_restarted_worker_is_set_up_again(azure, task):
    script = """
        import os, amldask
        client = amldask.connect()
        client.run(lambda: os.environ.update(MODE="exact"))
        client.restart_workers(list(client.nthreads()))
        os.chdir("sub")
        def look():
            return os.getenv("MODE"), open("name.txt").read()
        print({client.submit(look, workers=[worker], pure=False).result() for worker in client.nthreads()})
    """
    write("name.txt", "top"), write("sub/name.txt", "below")
    done = task("submit", write("main.py", script), "--code", ".", "--nodes", 2, "--nworkers", 1)
    assert done.stdout == "{('exact', 'below')}\n"
