"""`environment: here` and `sync`: nodes run a copy of the caller's environment, on a bare image."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from amldask import connect
from tests.needs import need
from tests.standin.images import linked, resolve
from tests.standin.nodes import disks_allowed
from tests.support import ROOT, submit_file, until, write

SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
TOOLS = (
    "import os, sys; 'TEST_TOOLS' in os.environ and any(name in str(sys.orig_argv[1:]) for name in "
    "('amldask', 'pip')) and sys.path.extend(os.environ['TEST_TOOLS'].split(os.pathsep))"
)


class Environment:
    """A virtual environment with these packages.

    amldask and pip are on the import path only of the processes that run them, so they are not copied.
    """

    def __init__(self, *packages):
        need(sys.base_prefix not in ("/usr", "/usr/local"), "this is a system Python, which is not copied")
        self.prefix = Path("env").absolute()
        shutil.copytree(
            linked(resolve(packages, sys.path)), self.prefix, symlinks=True, copy_function=os.link
        )
        self.site = self.prefix / SITE
        write(self.site / "tools.pth", TOOLS)
        tools = os.pathsep.join([str(ROOT), *site.getsitepackages()])
        self.variables = os.environ | {"TEST_TOOLS": tools}
        self.variables["PATH"] = f"{self.prefix}/bin:{os.environ['PATH']}"

    def run(self, *command, code=0):
        done = subprocess.run(list(map(str, command)), env=self.variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def amldask(self, *words, code=0):
        return self.run("python", "-m", "amldask", *words, code=code)

    def install(self, name, version, **modules):
        """With pip itself, from a wheel."""
        wheel, about = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
        with zipfile.ZipFile(wheel, "w") as file:
            for module, text in modules.items():
                file.writestr(f"{name}/{module}.py", text)
            file.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            file.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            file.writestr(f"{about}/RECORD", "")
        self.run("python", "-m", "pip", "install", "--no-index", "--disable-pip-version-check", wheel)

    def editable(self, folder):
        write(self.site / "__editable__.project.pth", str(Path(folder).absolute()))


def uploads(azure):
    return sorted(azure.storage.glob("workspaceblobstore/amldask/environments/*"))


def test_a_copy_reaches_the_nodes_and_sync_keeps_live_and_later_ones_up_to_date(azure):
    need(disks_allowed(), "this user may not make a mount namespace")
    here = Environment("distributed")
    here.install("tiny", "1.0", __init__="VERSION = 1", old="")
    here.editable("project/src")
    write("project/.git/HEAD", ""), write("project/.gitignore", "_version.py\nscratch.py")
    write("project/src/rain/__init__.py", "from ._version import NUMBER\nDROPS = 1")
    write("project/src/rain/_version.py", "NUMBER = 7")
    for secret in ("env/pip.conf", "env/.netrc", "project/src/rain/.env", "project/src/rain/service.key"):
        write(secret, "# SECRET")
    write("project/src/rain/scratch.py", "SECRET")
    write("amldask.yaml", "environment: here\nnworkers: 1")

    def state():
        from importlib.util import find_spec

        import rain
        import tiny

        return tiny.VERSION, rain.DROPS + rain.NUMBER, bool(find_spec("added")), sys.prefix

    assert "Packing the environment" in here.amldask("pool-up").stderr
    (job,) = azure.jobs.values()
    assert "condaFile" not in job.environment and not azure.images
    assert b"SECRET" not in b"".join(
        path.read_bytes() for path in job.folder.glob("node-*/mnt/**/project/**/*") if path.is_file()
    )
    with connect() as client:
        first = client.submit(state)
        assert first.result() == (1, 8, False, str(here.prefix))
        assert client.submit(lambda: sorted(os.listdir(sys.prefix))).result() == [
            "bin",
            "lib",
            "lib64",
            "pyvenv.cfg",
        ]
        held = client.scatter([b"kept" * 1000])
        assert json.loads(here.amldask("sync", "--json").stdout)["changed"] == []

        here.install("added", "1.0", __init__="")
        here.install("tiny", "2.0", __init__="VERSION = 2")
        write("project/src/rain/__init__.py", "from ._version import NUMBER\nDROPS = 2")
        done = here.amldask("sync", "--json")

        assert json.loads(done.stdout)["changed"] == [
            os.path.abspath("project/src"),
            "added==1.0",
            "tiny==2.0",
        ]
        assert "Your change to rain, tiny waits" in done.stderr
        assert client.submit(state).result()[:3] == (2, 9, True)
        assert client.gather(held) == [b"kept" * 1000] and len(azure.jobs) == 1

        # A command that fails with a new copy leaves the sleeping pool all that was synced.
        here.amldask("scheduler-up", "--sleep-after", 1)
        until(lambda: not azure.live_jobs())
        here.amldask("scheduler-up", "--sleep-after", "off")
        azure.fail("PUT", "/jobs/", 403, times=100)
        assert "Could not submit" in here.amldask("pool-up", code=1).stderr
        azure.faults.clear()
        assert client.submit(state, pure=False).result()[:3] == (2, 9, True)
        before = uploads(azure), len(azure.jobs)

        here.amldask("pool-up", "--nodes", 2)
        assert [each[:3] for each in client.run(state).values()] == [(2, 9, True)] * 2
        gone = client.submit(lambda: __import__("tiny.old")).exception()
        assert isinstance(gone, ModuleNotFoundError)

        # The scheduler's own submission names the first upload, and its node catches up too.
        azure.live_jobs()[0].evict()
        until(lambda: len(azure.jobs) == before[1] + 2 and len(client.nthreads()) == 2)
        assert [each[:3] for each in client.run(state).values()] == [(2, 9, True)] * 2
        assert uploads(azure) == before[0]

    (record,) = here.site.glob("distributed-*.dist-info")
    record.rename(here.site / "distributed-2099.1.0.dist-info")
    (here.site / "distributed-2099.1.0.dist-info/METADATA").unlink()  # It is a link to the real one.
    write(here.site / "distributed-2099.1.0.dist-info/METADATA", "Name: distributed\nVersion: 2099.1.0\n")
    assert "You have distributed 2099.1.0, but the scheduler runs" in here.amldask("sync", code=1).stderr


def test_uploads_are_whole_reused_and_checked_and_a_rendered_job_works(azure, task):
    here = Environment("distributed")
    given = ("--environment", "here", "--nworkers", 1)
    azure.fail("PUT", "/environments/.*zst", 403, skip=1, times=1000)
    assert "Could not upload" in here.amldask("pool-up", *given, code=1).stderr
    assert uploads(azure) == [] and not azure.jobs and task.json("status")["sessions"] == []
    azure.faults.clear()

    here.amldask("pool-up", *given, "--no-wait")
    (archive,), before = uploads(azure), len(azure.seen("PUT", "zst"))
    os.utime(here.prefix / "pyvenv.cfg")
    archive.write_bytes(archive.read_bytes()[::-1])
    said = here.amldask("pool-up", *given, "--pool", "big", code=1).stderr
    assert "so it is damaged or replaced" in said and "Packing" not in said
    assert len(azure.seen("PUT", "zst")) == before

    assert (
        "lacks absent" in here.amldask("pool-up", *given, "--pool", "gpu", "--pip", "absent", code=1).stderr
    )
    here.amldask("render", *given, "--output", "job.yaml")
    assert 'path: "./environment-' in (text := Path("job.yaml").read_text())
    job = submit_file(azure, text, "rendered")
    with connect() as client:
        until(
            lambda: any("rendered" in each["name"] for each in client.scheduler_info(-1)["workers"].values())
        )
    assert "unpacked the environment" in job.log()


def test_what_cannot_be_copied_is_refused_before_anything_is_bought_and_init_knows(azure):
    here = Environment()
    assert "\nenvironment: here\n" in here.amldask("init", "--output", "-").stdout
    write(here.site / "weights.bin", "")
    os.truncate(here.site / "weights.bin", 21 * 2**30)
    said = here.amldask("pool-up", "--environment", "here", code=1).stderr
    assert "larger than 20 GiB" in said and "weights.bin" in said and "--pip" in said
    assert "\nenvironment:" not in here.amldask("init", "--output", "-").stdout
    assert not azure.jobs and not uploads(azure)

    check = "import sys, platform; {}; from amldask.software.copy.here import obstacle; print(obstacle())"
    for change, cause in (
        ("sys.base_prefix = '/usr'", "the system's Python"),
        ("platform.machine = lambda: 'aarch64'", "Linux on aarch64"),
    ):
        assert cause in here.run("python", "-c", check.format(change)).stdout


ANALYSIS = """
    import dask.dataframe as dd, pandas as pd, xarray as xr
    from amldask import connect, shared_path
    from heat import readings

    client, data = connect(), readings()
    means = data.groupby("month").mean()
    assert client.submit(lambda: __import__("flox").__name__).result() == "flox"
    means.chunk(month=2).to_zarr(shared_path("heat.zarr"), consolidated=False)
    back = xr.open_zarr(shared_path("heat.zarr"), consolidated=False).compute()
    xr.testing.assert_equal(back, data.compute().groupby("month").mean())
    print(float(back.heat.sum()), client.submit(lambda: float(readings().heat.sum())).result())

    dd.from_pandas(pd.DataFrame({"a": range(100)}), npartitions=3).to_csv(url := shared_path("runs/a-*.csv"))
    last = client.submit(pd.read_csv, url.replace("*", "2")).result()
    print(dd.read_csv(url).a.sum().compute(), last.a.max())
"""


@pytest.mark.timeout(480)
@pytest.mark.slow
def test_an_editable_project_groups_with_flox_and_reads_back_what_it_wrote():
    need(disks_allowed(), "this user may not make a mount namespace")
    here = Environment("distributed", "xarray", "flox", "zarr", "adlfs", "pyarrow")
    here.editable("src")
    readings = """
        import dask.array as da, numpy as np, xarray as xr
        def readings():
            values = da.arange(240.0, chunks=60).reshape(12, 20)
            month = ("day", np.arange(12) % 4)
            return xr.Dataset({"heat": (("day", "cell"), values)}, coords={"month": month})
    """
    write("src/heat/__init__.py", readings)
    write("amldask.yaml", "environment: here\nnworkers: 2")

    done = here.run(
        ROOT / "scripts/rehearse", "python", "-m", "amldask", "run", write("analysis.py", ANALYSIS)
    )

    assert done.stdout.split() == ["9560.0", "28680.0", "4950", "99"]
