"""Workspaces as people have them: a job starts there, or is refused before anything is bought."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from amldask import AmlDaskError, shared_path
from amldask.backends import open_backend
from amldask.backends.azure.access import Access
from amldask.session import shared
from amldask.session.lookup import Lookup
from amldask.session.script_needs import provide_for
from amldask.settings import Workspace, load_settings
from amldask.standalone.submit import Submission
from tests.standin import resources, storage
from tests.standin.runner import FINAL
from tests.standin.server import GROUP, GROUP_ID, SUBSCRIPTION, WORKSPACE
from tests.support import BIN, ROOT, node_spec, until, write

HERE = Workspace(SUBSCRIPTION, GROUP, WORKSPACE)
REGISTRY = f"{GROUP_ID}/providers/Microsoft.ContainerRegistry/registries/crscience"
BLOB_ROLE = "storageBlobDataContributor"
SERVERLESS = {"vm_size": "Standard_D2ds_v4"}


@pytest.fixture
def idle(azure):
    azure.run_jobs = False
    return azure


def started(azure, text="print(1)", **settings):
    """Submits a script from this process, and returns its job, which Azure must not have failed."""
    work = Submission(Lookup(load_settings(**settings)), write("job.py", text), [], [].append)
    work.send(will_follow=False)
    job = azure.jobs[work.name]
    until(lambda: job.status in (*FINAL, "Running") or job.error)
    assert (job.status, job.error) == ("Running", None)
    return job


def refused(azure, **settings):
    before = len(azure.jobs)
    with pytest.raises(AmlDaskError) as refusal:
        started(azure, **settings)
    assert len(azure.jobs) == before
    return str(refusal.value)


def test_nodes_that_could_not_pull_a_built_image_are_refused(idle):
    idle.workspace["properties"]["containerRegistry"] = REGISTRY
    registry = resources.put(idle, REGISTRY, {"properties": {"adminUserEnabled": False}})
    assert "enableServerless" in refused(idle, **SERVERLESS)
    started(idle, environment="docker://example.org/dask", **SERVERLESS)
    idle.computes["cpu"]["identity"] = None
    assert "Give it a managed identity" in refused(idle)

    idle.workspace["identity"] = {
        "userAssignedIdentities": {"team": {"clientId": "c", "principalId": "team"}}
    }
    assert f"--assignee team --role AcrPull --scope {REGISTRY}" in refused(idle, **SERVERLESS)
    resources.assign(idle, GROUP_ID, "team", "acrPull")
    started(idle, **SERVERLESS)

    del idle.workspace["identity"]
    registry["properties"]["adminUserEnabled"] = True
    started(idle, **SERVERLESS)


@pytest.mark.parametrize("closed", ["workspace", "storage"])
def test_serverless_nodes_need_a_subnet_to_reach_a_private_workspace(idle, closed):
    fields = idle.workspace["properties"]
    fields["imageBuildCompute"] = "cpu"
    private = fields if closed == "workspace" else storage.add_account(idle)["properties"]
    private["publicNetworkAccess"] = "Disabled"
    assert "custom_subnet" in refused(idle, **SERVERLESS)
    fields["serverlessComputeSettings"] = {"serverlessComputeCustomSubnet": "a subnet"}
    started(idle, **SERVERLESS)


def test_a_job_whose_nodes_have_no_blob_role_mounts_the_shared_place(idle):
    storage.add_account(idle)
    uses_it = "import amldask; amldask.shared_path('a')"
    job = started(idle, uses_it)
    assert "shared" in job.definition["outputs"]
    assert not node_spec(job)["shared"]["root"].startswith("az://")
    resources.assign(idle, storage.ACCOUNT_ID, "cpu-identity", BLOB_ROLE)
    assert node_spec(started(idle, uses_it))["shared"]["root"].startswith("az://")


def test_shared_path_and_run_name_the_role_that_the_caller_or_the_pool_lacks(idle, monkeypatch):
    shared._look_up.cache_clear()  # An earlier test's workspace had the same name.
    monkeypatch.setenv("FSSPEC_AZ", "{}")
    monkeypatch.setenv("AZURE_CLIENT_ID", "login-identity")
    storage.add_account(idle)
    write("helper.py", "from amldask import shared_path")
    script = write("job.py", "import helper")
    with pytest.raises(AmlDaskError, match="login-identity has no role .* Storage Blob Data Contributor"):
        shared_path("a")

    resources.assign(idle, storage.ACCOUNT_ID, "login-identity", BLOB_ROLE)
    with pytest.raises(AmlDaskError, match="shared_path .* cluster cpu .* --assignee cpu-identity"):
        provide_for(script, load_settings())
    provide_for(write("other.py", "import amldask; shared_path = 1"), load_settings())
    resources.assign(idle, storage.ACCOUNT_ID, "cpu-identity", BLOB_ROLE)
    provide_for(script, load_settings())


def test_a_job_that_azure_restarts_shows_its_later_output_and_brings_its_later_files(azure, task):
    azure.shared_folders.append(mark := write("marks/none", "").parent.absolute())
    script = f"""
        import pathlib, time
        again = pathlib.Path({str(mark)!r}, "again").exists()
        pathlib.Path("outputs/retry_002").mkdir()
        for name in ("result.txt", "outputs/retry_002/own.txt", f"outputs/{{again}}.txt"):
            pathlib.Path(name).write_text(str(again))
        print("again" if again else "first")
        time.sleep(0 if again else 600)
    """
    running = task.start("submit", write("job.py", script), "--nworkers", 1)
    job = until(lambda: next((job for job in azure.live_jobs() if "] first" in job.log()), None))
    write(mark / "again", "")
    job.evict(restart=True)

    done = running.finish()

    assert (done.returncode, done.stdout) == (0, "first\nagain\n"), done.stderr
    (folder,) = Path("amldask-results").iterdir()
    files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.txt")}
    assert files == dict.fromkeys(["result.txt", "outputs/retry_002/own.txt", "outputs/True.txt"], "True")
    backend = open_backend(HERE)
    place = backend.log_files(job.name)["0"]
    whole = b"".join(path.read_bytes() for path in job.logs())
    for start in (10, len(whole) - 10, len(whole), -10, 10 - len(whole)):
        assert b"".join(backend.read_log(place, start)) == whole[start:]


def test_cancelling_a_job_that_has_completed_changes_nothing(azure):
    azure.add_job("done")
    backend = open_backend(HERE)
    backend.cancel("done")
    assert backend.get("done").status == "Completed"


def test_the_example_schedule_is_made_by_the_sdk_with_a_time_limit_on_each_step(azure, monkeypatch):
    from azure.ai.ml.entities._load_functions import load_schedule  # As `az ml schedule create` does.

    shutil.copytree(ROOT / "examples/pipeline", "example")
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    subprocess.run(["example/render.sh"], check=True)

    Access(HERE).ml.schedules.begin_create_or_update(load_schedule("example/schedule.yaml")).result(60)

    made = azure.schedules["rain-nightly"]["properties"]
    assert (made["trigger"]["expression"], made["trigger"]["timeZone"]) == ("30 2 * * *", "UTC")
    steps = made["action"]["jobDefinition"]["jobs"].values()
    assert [step["limits"]["timeout"] for step in steps] == ["PT1H2M", "PT1H2M"]
    assert all(storage.locate(azure, step["inputs"]["private_file"]["uri"]).is_file() for step in steps)
