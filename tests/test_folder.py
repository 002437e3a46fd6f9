"""Tasks use the caller's folder as one process would, on the file share, or fail with the fix."""

import glob
import inspect
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import pytest
from distributed import Client

from amldask import DaskManager, connect
from tests.needs import need
from tests.standin.nodes import disks_allowed, fuse_allowed
from tests.support import session_status, until, write
from tests.test_here import Environment

SMALL = ("--nworkers", 1, "--nthreads", 2)
PACKAGES = ("--pip", "joblib")
#: Each step prints its answer, or its error on one line.
ANALYSIS = """
    import os, sys, warnings
    import dask.array as da, dask.dataframe as dd, joblib, numpy as np, pandas as pd, xarray as xr
    from distributed import Client, LocalCluster

    def csv():
        return dd.read_csv("data/x.csv", blocksize=200).v.sum().compute()
    def netcdf():
        return xr.open_dataset("data/grid.nc", chunks={"x": 10}).t.sum().compute().item()
    def zarr():
        return xr.open_zarr("in.zarr").t.sum().compute().item()
    def model():
        return client.submit(lambda: joblib.load("model.joblib")["gain"]).result()
    def parquet():
        dd.from_pandas(pd.DataFrame({"v": range(100)}), npartitions=4).to_parquet("out/table")
        return pd.read_parquet("out/table").v.sum(), dd.read_parquet("out/table").v.sum().compute()
    def to_csv():
        dd.from_pandas(pd.DataFrame({"v": range(100)}), npartitions=4).to_csv("out/part-*.csv")
        return dd.read_csv("out/part-*.csv").v.sum().compute()
    def to_zarr():
        xr.Dataset({"t": (("x",), da.ones(1000, chunks=100))}).to_zarr("out/t.zarr")
        return xr.open_zarr("out/t.zarr", chunks=None).t.sum().item()
    def to_netcdf():
        client.submit(lambda: xr.Dataset({"t": ("x", [4])}).to_netcdf("made.nc")).result()
        return xr.open_dataset("made.nc").t.item()

    if __name__ == "__main__":
        warnings.simplefilter("ignore")
        os.mkdir("data")
        pd.DataFrame({"v": range(100)}).to_csv("data/x.csv")
        ones = xr.Dataset({"t": (("x", "y"), np.ones((40, 40)))})
        ones.to_netcdf("data/grid.nc")
        ones.chunk(10).to_zarr("in.zarr", compute=False)
        ones.to_zarr("in.zarr", mode="r+")
        joblib.dump({"gain": 3}, "model.joblib")
        here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        client = Client(LocalCluster(n_workers=1, **here)) if sys.argv[1:] else Client()
        for step in (csv, netcdf, zarr, model, parquet, to_csv, to_zarr, to_netcdf):
            try:
                print(step.__name__, np.array(step()).tolist())
            except Exception as error:
                print(step.__name__, "failed:", " ".join(str(error).split()))
"""


@pytest.fixture(autouse=True)
def own_disks():
    need(disks_allowed(), "this user may not make a mount namespace")


@pytest.fixture
def share(azure, tmp_path, monkeypatch):
    """The test works in a project on the share, which is a link as on a ComputeInstance."""
    (project := tmp_path / "mounts/code/Users/ada/rain").mkdir(parents=True)
    (Path.home() / "cloudfiles").symlink_to(tmp_path / "mounts")
    monkeypatch.chdir(project)
    return project


def folder_status(task):
    return session_status(task)["pools"][0]["working_folder"]


def failure(client, function, *arguments):
    error = client.submit(function, *arguments, pure=False).exception(timeout=120)
    assert error is not None
    return str(error)


def test_on_the_share_a_script_gives_what_a_local_cluster_gives(share, task, tmp_path):
    script = write("analysis.py", ANALYSIS).absolute()
    right = subprocess.check_output([sys.executable, script, "local"], cwd=tmp_path / "work", text=True)
    assert "failed" not in right and "zarr 1600.0" in right

    assert task("run", script, "--nodes", 2, "--nworkers", 1, *PACKAGES).stdout == right
    assert not glob.glob(".amldask*") and not glob.glob("amldask*")


def test_off_the_share_each_step_fails_with_the_fix(azure, task):
    (Path.home() / "cloudfiles/code").mkdir(parents=True)
    lines = task(
        "run", write("analysis.py", ANALYSIS), "--nodes", 2, "--nworkers", 1, *PACKAGES
    ).stdout.splitlines()
    assert len(lines) == 8
    for line in lines:
        assert " failed: " in line and "shared_path" in line and "~/cloudfiles/code" in line, line


def test_off_the_share_no_task_misses_or_loses_a_file_in_silence(azure, task, tmp_path):
    import numpy as np
    import zarr

    write("data/a.csv", "1"), write("data/b.csv", "2"), write("matplotlibrc", ""), write(".env", "")
    write("sub/only_here.txt", "")
    store = str(tmp_path / "elsewhere" / "store")
    zarr.create_array(store, shape=(4,), chunks=(2,), dtype="i4")[:] = np.arange(1, 5)
    write(
        "amldask.yaml",
        "outputs: {%s: azureml://datastores/workspaceblobstore/paths/out}" % (tmp_path / "results"),
    )
    task("pool-up", *SMALL, "--pip", "matplotlib")
    assert folder_status(task) == {"access": "none", "problem": None}
    here = os.getcwd()

    def swallowing():
        try:
            return open("data/a.csv").read()
        except Exception:
            return "a default"

    def in_a_thread():
        from concurrent.futures import ThreadPoolExecutor

        ThreadPoolExecutor(1).submit(Path("lost.txt").write_text, "").exception()

    def as_usual():
        import shutil

        import matplotlib

        metadata.entry_points(), metadata.version("dask"), list(pkgutil.iter_modules())
        inspect.stack(), Path(here, "data/a.csv").resolve(), os.stat(here)
        with tempfile.TemporaryDirectory() as folder:
            os.makedirs(f"{folder}/data/deep")
            Path(folder, "data/deep/x").write_text("")
            shutil.rmtree(f"{folder}/data")
        try:
            Path("absent.txt").read_text()
        except FileNotFoundError:
            return matplotlib.matplotlib_fname().endswith("mpl-data/matplotlibrc"), glob.glob("absent/*")

    with connect() as client:
        for reading in (
            lambda: glob.glob("data/*.csv"),
            lambda: glob.glob("*/a.csv"),
            lambda: list(Path(here, "data").glob("*.csv")),
            lambda: list(os.walk("data")),
            lambda: os.listdir(),
            lambda: os.path.exists("data/a.csv"),
            lambda: Path(".env").read_text(),
            lambda: __import__("fsspec").open_files("data/*.csv"),
            lambda: __import__("pyarrow.csv").csv.read_csv("data/a.csv"),
            lambda: Path("../elsewhere/store/zarr.json").read_text(),
            lambda: zarr.open(store, mode="r")[:],
            swallowing,
        ):
            assert "is on your machine and not on its node. Use amldask.shared_path" in failure(
                client, reading
            )
        array = zarr.open(store)
        for writing in (
            lambda: Path("new.txt").touch(),
            lambda: os.makedirs(f"{here}/out"),
            lambda: __import__("pyarrow").OSFile("compiled.bin", "w").close(),
            lambda: __import__("pyarrow.fs").fs.LocalFileSystem().create_dir(f"{here}/deep/er"),
            lambda: __import__("pyarrow").OSFile(f"{here}/deep/er/second.bin", "w").close(),
            lambda: array.__setitem__(slice(0, 2), 7),
            in_a_thread,
        ):
            assert "where you would never see it" in failure(client, writing)
        half = zarr.create_array(str(tmp_path / "results" / "t.zarr"), shape=(2,), dtype="i4")
        assert "amldask.data_path(" in failure(client, half.__setitem__, slice(None), 7)
        assert client.submit(as_usual).result() == (True, [])
        with pytest.raises(RuntimeError, match="data/a.csv"):
            client.run(swallowing)
        manager = DaskManager(client)
        assert manager.map(lambda item: swallowing() if item else "fine", [1, 0]) == [None, "fine"]
        assert "shared_path" in manager.failures[0].traceback
        os.chdir("sub")
        assert f"{here}/sub/only_here.txt" in failure(client, os.path.exists, "only_here.txt")


def test_a_scratch_folder_takes_litter_and_still_hides_nothing(azure, task):
    write("data.csv", "")
    task("pool-up", *SMALL, "--working-folder", "scratch")

    def litter():
        Path("cache.txt").write_text("mine")
        __import__("pyarrow").OSFile("compiled.bin", "w").close()
        return Path("cache.txt").read_text()

    with connect() as client:
        assert client.submit(litter).result() == "mine"
        assert "not on its node" in failure(client, open, "data.csv")


def test_the_project_is_at_both_its_paths_and_tasks_start_in_their_clients_folder(
    share, azure, task, monkeypatch
):
    write("amldask.yaml", "nworkers: 1"), write("name.txt", "top"), write("one/name.txt", "one")
    write("two/name.txt", "two"), write("../other/name.txt", "other")
    write(
        "tables.py",
        "from pathlib import Path\ndef read(): return (Path(__file__).parent / 'two/name.txt').read_text()",
    )
    monkeypatch.syspath_prepend(share)
    os.chdir("one")
    assert "local_directory is" in task("pool-up", "--local-directory", share / "spill", code=1).stderr
    task("pool-up")
    assert folder_status(task) == {"access": "read and write", "problem": None}
    assert "Your folder on cpu: shared" in task("status").stdout
    linked = Path.home() / "cloudfiles/code/Users/ada/rain"
    import tables

    def name(path="name.txt"):
        return Path(path).read_text()

    with connect() as client, Client(session_status(task)["scheduler"], set_as_default=False) as plain:
        assert client.gather(client.map(name, ["name.txt", "../name.txt", linked / "two/name.txt"])) == [
            "one",
            "top",
            "two",
        ]
        assert client.submit(os.path.abspath, "x").result() == str(share / "one/x")
        assert "Nodes share only" in failure(client, name, "../../other/name.txt")
        os.chdir("../two")
        assert client.submit(name).result() == "two" and list(client.run(name).values()) == ["two"]
        assert plain.submit(name, pure=False).result() == "one"
        write("../tables.py", "raise SystemExit('imported from the mount')")
        assert client.submit(tables.read).result() == "two"
    del sys.modules["tables"]
    assert sorted(os.listdir(share)) == ["amldask.yaml", "name.txt", "one", "tables.py", "two"]

    os.chdir(share.parent.parent)
    assert "Users/ hold everybody's files" in task("pool-up", "--pool", "big", *SMALL).stderr
    assert [bool(job.definition.get("outputs")) for job in azure.jobs.values()] == [True, False]


def exchange(client):
    """Each side reads what the other has just written, again and again. Returns the first error."""
    import pyarrow

    def copy(compiled):
        text = Path("in.txt").read_text() + "".join(sorted(glob.glob("extra-*")))
        with pyarrow.OSFile("out.bin", "w") if compiled else open("out.bin", "wb") as file:
            file.write(text.encode() * (1 if compiled else 2**20))

    errors = []
    for number, compiled in enumerate((False, True, False)):
        write("in.txt", f"{number}...."), write(f"extra-{number}", "")
        right = (Path("in.txt").read_text() + "".join(sorted(glob.glob("extra-*")))).encode()
        if error := client.submit(copy, compiled, pure=False).exception(timeout=120):
            assert "shared_path" in str(error)
            errors.append(str(error))
        else:
            assert Path("out.bin").read_bytes() == right * (1 if compiled else 2**20)
    return errors


def test_no_imperfect_mount_gives_a_wrong_answer(share, azure, task):
    need(fuse_allowed(), "this user may not mount a file system")
    faults = {
        "mount_large_write_delay": (0.5, "read and write", ""),
        "mount_write_delay": (0.5, "read", "does not see at once, from a node, a new file"),
        "mount_refuses_renames": (True, "read", "a rename, which was refused"),
        "mount_caches_missing": (True, "none", "a name that was missing a moment ago"),
    }
    for fault, (value, access, problem) in faults.items():
        usual = getattr(azure, fault)
        setattr(azure, fault, value)
        said = task("pool-up", *SMALL).stderr
        setattr(azure, fault, usual)
        assert folder_status(task)["access"] == access and problem in said
        with connect() as client:
            errors = exchange(client)
            assert len(errors) == (3 if problem else 0) and all(problem in error for error in errors)
            assert access == "none" or client.submit(Path("in.txt").read_text).result() == "2...."
        task("down", "--pool", "cpu")
    assert not glob.glob(".amldask*")


def test_a_refused_mount_costs_one_more_job_and_never_the_pool(share, azure, task):
    write("a.txt", "")
    azure.refused_datastores = {"workspaceworkingdirectory"}
    assert "Azure ML failed a job with that mount" in task("pool-up", *SMALL).stderr
    assert [bool(job.definition.get("outputs")) for job in azure.jobs.values()] == [True, False]
    with connect() as client:
        assert "Nodes can not use the file share" in failure(client, Path("a.txt").read_text)

    azure.fail("PUT", "/jobs/", 400)
    assert "rejected a job with that mount" in task("pool-up", *SMALL, "--pool", "big").stderr
    azure.refused_datastores.add("workspaceblobstore")
    write("amldask.yaml", "outputs: {/results: azureml://datastores/workspaceblobstore/paths/out}")
    assert "failed before its workers were ready" in task("pool-up", *SMALL, "--pool", "gpu", code=1).stderr
    assert len(azure.jobs) == 5


def test_nothing_of_a_copy_lands_in_the_mount_though_it_came_from_there(share, azure):
    here = Environment("distributed")
    here.editable(".")
    write("pyproject.toml", ""), write("rain/__init__.py", "DROPS = 1"), write("data.txt", "wet")
    write("amldask.yaml", "environment: here\nnworkers: 1")

    def files():
        found = (path for path in share.rglob("*") if "__pycache__" not in path.parts)
        return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in found if not path.is_dir()}

    def state():
        import rain

        return (
            rain.DROPS,
            Path("data.txt").read_text(),
            os.path.realpath(sys.prefix).startswith(os.path.realpath(".")),
        )

    before = files()
    here.amldask("pool-up")
    with connect() as client:
        assert files() == before
        write("rain/__init__.py", "DROPS = 2")
        assert client.submit(state).result() == (1, "wet", False)
        (share / "rain/gone.py").touch(), here.amldask("sync"), (share / "rain/gone.py").unlink()
        before = files()
        here.amldask("sync")
        assert client.submit(state).result() == (2, "wet", False)
    here.amldask("down")
    assert files() == before


def test_a_local_task_never_takes_another_clients_folder_for_its_own(task, monkeypatch):
    def wait_for(path):
        Path("started").touch()
        while not os.path.exists(path):
            time.sleep(0.01)

    first = write("note.txt", "first").absolute().parent
    write("second/note.txt", "second")
    task("pool-up", "--nworkers", 1, "--nthreads", 2)
    with connect() as client:
        waiting = client.submit(wait_for, first / "go")
        until((first / "started").exists)
        monkeypatch.chdir("second")
        with pytest.raises(RuntimeError, match="used a relative path"):
            client.submit(Path("note.txt").read_text, pure=False).result()
        (first / "go").touch()
        waiting.result()
        assert client.submit(Path("note.txt").read_text, pure=False).result() == "second"
