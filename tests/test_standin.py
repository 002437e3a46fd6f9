"""The stand-in is no kinder than Azure: a node has what its job asks for, and nothing else."""

import hashlib
import os
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from azure.core.exceptions import HttpResponseError

from amldask import connect
from amldask.backends.azure.access import Access
from amldask.settings import Workspace
from tests.needs import need
from tests.standin.nodes import disks_allowed, fuse_allowed
from tests.standin.runner import BUILD_LOG, FINAL
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE
from tests.support import ROOT, submit_file, until, write

PYTHON = "python={}.{}".format(*sys.version_info)
SHARE = "azureml://datastores/workspaceworkingdirectory/paths/Users/ada/project"
#: The node's script can `wait_for` a file in the folder that it shares with the test, and `say` one.
STEPS = """
import os, pathlib, sys, time
out, mirror, steps = map(pathlib.Path, sys.argv[1:])
def say(name):
    (steps / name).touch()
def wait_for(name, folder=steps):
    deadline = time.monotonic() + 90
    while not (folder / name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.02)
"""


def submitted(azure, name, command, *lines, environment="azureml:amlhpc-ubuntu2204:1"):
    text = f"type: command\ncompute: azureml:cpu\nexperiment_name: e\nenvironment: {environment}\n"
    text += "\n".join(["resources: {instance_count: 1}", f"command: {command}", *lines])
    return submit_file(azure, text, name)


def finished(azure, name, command, *lines, **options):
    job = submitted(azure, name, command, *lines, **options)
    until(lambda: job.status in FINAL)
    return job


@pytest.fixture
def project():
    """A folder of the file share, which is behind a link as on a ComputeInstance."""
    folder = Path("share/code/Users/ada/project").absolute()
    folder.mkdir(parents=True)
    (Path.home() / "cloudfiles").symlink_to(Path("share").absolute())
    return folder


def on_the_share(azure, script, cache=0):
    """Starts a job that has the project as its output `out` and as its input `mirror`."""
    steps = write("steps/script.py", STEPS + textwrap.dedent(script)).parent.absolute()
    azure.shared_folders.append(steps)
    lines = [f"inputs: {{mirror: {{type: uri_folder, mode: ro_mount, path: '{SHARE}'}}}}"]
    lines.append(f"outputs: {{out: {{type: uri_folder, mode: rw_mount, path: '{SHARE}'}}}}")
    if cache is not None:
        lines.append(f"environment_variables: {{DATASET_MOUNT_ATTRIBUTE_CACHE_TTL: '{cache}'}}")
    command = f"python {steps}/script.py ${{{{outputs.out}}}} ${{{{inputs.mirror}}}} {steps}"
    return submitted(azure, f"job{len(azure.jobs)}", command, *lines)


def reached(job, step):
    until(lambda: Path("steps", step).exists() or job.status in FINAL)
    assert Path("steps", step).exists(), job.log()


def completes(job):
    until(lambda: job.status in FINAL)
    assert job.status == "Completed", job.log()


def need_fuse():
    need(fuse_allowed(), "this user may not mount a FUSE file system")


def test_a_node_has_its_own_packages_and_its_own_disk(azure, task):
    need(disks_allowed(), "this user may not make a mount namespace")
    mine = [write("data.csv", "1").absolute(), ROOT / "README.md", Path(pytest.__file__)]
    task("pool-up", "--nodes", 2, "--nworkers", 1, "--pip", "rich")

    def look():
        Path("/tmp/mine").touch(exist_ok=False)
        names = [
            name for name in ("rich", "pygments", "numpy", "pytest", "amldask", "pip") if find_spec(name)
        ]
        return names, [path for path in mine if os.access(path, os.F_OK)], os.access("/usr/bin", os.W_OK)

    with connect() as client:
        assert [client.run(look, workers=[each])[each] for each in client.nthreads()] == [
            (["rich", "pygments", "numpy"], [], False)
        ] * 2


@pytest.mark.parametrize(
    "dependencies, said",
    [
        (f"{PYTHON}, {{pip: [pandas, numpy<1]}}", "The user requested numpy<1"),
        (f"{PYTHON}, {{pip: [dask, toolz==0.1]}}", "toolz==0.1"),
        (f"{PYTHON}, {{pip: [amldask]}}", "No matching distribution found for amldask"),
        ("python=2.7", "ResolvePackageNotFound: python=2.7"),
    ],
)
def test_a_build_fails_with_its_log_where_azure_puts_it(azure, dependencies, said):
    environment = f"{{image: example/base, conda_file: {{dependencies: [{dependencies}]}}}}"
    job = finished(azure, "job", "'true'", environment=environment)

    access = Access(Workspace(SUBSCRIPTION, GROUP, WORKSPACE))
    (path, url), *others = access.ml.jobs._runs_operations.get_run_details("job").log_files.items()
    assert (job.status, path, others) == ("Failed", f"azureml-logs/{BUILD_LOG}", [])
    assert said in (text := access.download(url).text())
    part = access.download(url, {"Range": "bytes=5-"})
    assert (part.text(), part.headers["Content-Range"]) == (text[5:], f"bytes 5-{len(text) - 1}/{len(text)}")
    assert azure.log_bytes == 2 * len(text) - 5
    with pytest.raises(HttpResponseError, match="InvalidRange"):
        access.download(url, {"Range": f"bytes={len(text)}-"})


@pytest.mark.parametrize("by_identity", [False, True])
def test_the_sdk_uploads_code_and_inputs_once_and_they_reach_the_node(azure, by_identity):
    azure.identity_datastore = by_identity
    write("project/main.py", "import lib.part")
    write("project/lib/part.py", "print('from the code')")
    write("tables/a b.json", "{not json")
    Path("archive").write_bytes(
        large := os.urandom(70 * 2**20 if by_identity else 100)
    )  # Large goes in blocks.
    inputs = "inputs:\n one: {type: uri_file, mode: download, path: archive}\n two: {path: tables}"
    command = "python main.py; sha256sum ${{inputs.one}}; cat ${{inputs.two}}/*"

    jobs = [finished(azure, "first", command, "code: project", inputs)]
    uploads = len(azure.seen("PUT", "^/account"))
    jobs.append(finished(azure, "second", command, "code: project", inputs))

    for job in jobs:
        first, second, third = job.log().splitlines()
        assert (first, second.split()[0], third) == (
            "from the code",
            hashlib.sha256(large).hexdigest(),
            "{not json",
        )
    assert len(azure.seen("PUT", "^/account")) == uploads
    assert bool(azure.seen("POST", "listSecrets")) != by_identity
    assert any(each.query.get("comp") == "blocklist" for each in azure.requests) == by_identity


def test_an_input_that_does_not_exist_fails_the_job(azure):
    job = finished(
        azure, "job", "'true'", "inputs: {a: {type: uri_folder, path: 'azureml://datastores/s/paths/p'}}"
    )
    assert job.status == "Failed" and "NotFound" in job.error


def test_the_file_share_is_the_folder_in_the_users_home(azure, project):
    write(project / "in", "from the instance")
    completes(on_the_share(azure, "(out / 'copy').write_text((mirror / 'in').read_text())"))
    assert (project / "copy").read_text() == "from the instance"
    datastores = Access(Workspace(SUBSCRIPTION, GROUP, WORKSPACE)).ml.datastores
    assert datastores.get("workspaceworkingdirectory").type == "AzureFile"


def test_a_refused_or_absent_share_fails_the_job_before_it_has_a_log(azure, project):
    azure.refused_datastores = {"workspaceworkingdirectory"}
    refused = on_the_share(azure, "")
    until(lambda: refused.status == "Failed")
    azure.refused_datastores = set()
    (Path.home() / "cloudfiles").unlink()
    absent = on_the_share(azure, "")
    until(lambda: absent.status == "Failed")
    assert "StreamAccess.Authentication" in refused.error and "StreamAccess.NotFound" in absent.error
    assert not list(azure.folder.glob("jobs/*/std_log*"))


@pytest.mark.parametrize("cache", [None, 50])
def test_a_writable_mount_caches_for_as_long_as_the_job_says(azure, project, cache):
    need_fuse()
    write(project / "file", "old")
    script = f"""
        assert (out / "file").read_text() == "old" and not (out / "late").exists()
        say("read")
        wait_for("late", out)
        time.sleep(0.1)
        seen = (out / "file").stat().st_size, (out / "file").read_text()
        assert seen == {(5, "newer") if cache else (3, "old")}, seen
    """
    job = on_the_share(azure, script, cache)
    reached(job, "read")
    write(project / "file", "newer")
    write(project / "late", "")
    completes(job)


def test_a_slow_mount_shows_changes_only_to_their_node_and_a_cancel_loses_them(azure, project):
    need_fuse()
    azure.mount_write_delay = 3600
    for name in ("gone", "folder/moved", "longer"):
        write(project / name, name)
    script = """
        import sqlite3
        (out / "gone").unlink()
        (out / "folder").rename(out / "renamed")
        with open(out / "longer", "a") as file:
            file.write("!")
        with sqlite3.connect(out / "renamed/table") as table:
            table.execute("create table numbers as select 7")
        assert sqlite3.connect(out / "renamed/table").execute("select * from numbers").fetchall() == [(7,)]
        assert sorted(path.name for path in out.rglob("*")) == ["longer", "moved", "renamed", "table"]
        assert (out / "longer").read_text() == "longer!" and (mirror / "longer").read_text() == "longer"
        say("written")
        wait_for("never")
    """
    job = on_the_share(azure, script)
    reached(job, "written")
    servers = [server.pid for server in job.mounts.servers]
    job.cancel()
    until(lambda: job.status == "Canceled")
    assert sorted(path.name for path in project.rglob("*")) == ["folder", "gone", "longer", "moved"]
    assert servers and not any(map(psutil.pid_exists, servers))


def test_late_changes_arrive_in_order_and_large_files_later(azure, project):
    need_fuse()
    azure.mount_write_delay = 0.1
    azure.mount_large_write_delay = 3600
    write(project / "old/file", "kept")
    script = """
        (out / "large").write_bytes(bytes(4 * 2**20 + 1))
        (out / "old").rename(out / "new")
        (out / "part").write_bytes(bytes(4 * 2**20))
        (out / "part").rename(out / "small")
        wait_for("small", mirror)
        (out / "last").touch()
    """
    completes(on_the_share(azure, script))
    assert sorted(path.name for path in project.rglob("*")) == ["file", "last", "new", "small"]
    assert (project / "small").stat().st_size == 4 * 2**20 and (project / "new/file").read_text() == "kept"


def test_a_mount_can_cache_missing_names_and_refuse_renames(azure, project):
    need_fuse()
    azure.mount_caches_missing = True
    azure.mount_refuses_renames = True
    script = """
        assert not (out / "late").exists() and not (mirror / "late").exists()
        say("looked")
        wait_for("written")
        for mount in (out, mirror):
            assert not (mount / "late").exists() and os.listdir(mount) == ["other"]
        (out / "mine").write_text("mine")
        (out / "mine").rename(out / "moved")
    """
    job = on_the_share(azure, script)
    reached(job, "looked")
    for path in (project / "late", project / "other", "steps/written"):
        write(path, "")
    until(lambda: job.status in FINAL)
    assert "Function not implemented" in job.log().splitlines()[-1], job.log()
    assert sorted(os.listdir(project)) == ["late", "mine", "other"]
