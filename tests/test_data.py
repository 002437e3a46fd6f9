"""Data on the nodes: blob storage through the cluster's identity, mounts, and scratch space."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import fsspec.config
import psutil
import pytest

from amldask import AMLCluster, AmlDaskError, connect, data_path
from amldask.backends.azure import datastores
from amldask.backends.azure.access import Cloud
from amldask.backends.azure.backend import AzureBackend
from amldask.control.client import SchedulerClient
from amldask.node.prepare import Stop, link_mounts, make_scratch
from amldask.settings import Workspace
from tests.needs import need, need_program
from tests.standin.nodes import disks_allowed
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE, WORKSPACE_ID
from tests.support import free_port, own_processes, until, workers_of, write

ROUND_TRIP = """
    import sys
    import adlfs, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd, xarray as xr
    from amldask import connect

    options = {"account_name": "devstoreaccount1", "account_host": sys.argv[1], "anon": False}
    options["use_listings_cache"] = False  # Or adlfs shows the store as it was before the write.
    adlfs.AzureBlobFileSystem(**options).mkdir("science")
    with connect():
        table = pd.DataFrame({"station": np.arange(1000) % 7, "rain": np.arange(1000) / 8})
        dd.from_pandas(table, npartitions=4).to_parquet("abfs://science/rain", storage_options=options)
        back = dd.read_parquet("abfs://science/rain", storage_options=options)
        pd.testing.assert_frame_equal(back.compute(), table)

        grid = xr.Dataset({"heat": (("day", "cell"), da.arange(400.0, chunks=100).reshape(20, 20))})
        grid.to_zarr("abfs://science/heat.zarr", storage_options=options, consolidated=False)
        opened = xr.open_zarr("abfs://science/heat.zarr", storage_options=options, consolidated=False)
        xr.testing.assert_identical(opened.compute(), grid.compute())
        print(back.rain.sum().compute(), float(opened.heat.mean()))
"""
STORE = "azureml://datastores/workspaceblobstore/paths"
BY_DATA_PATH = """
    import dask.array as da, fsspec, xarray as xr
    from amldask import connect, data_path

    client = connect()
    grid = xr.Dataset({"heat": (("day", "cell"), da.arange(40.0, chunks=20).reshape(4, 10))})
    grid.to_zarr(data_path("/results/t.zarr"), consolidated=False)
    back = xr.open_zarr(data_path("/results/t.zarr"), consolidated=False, chunks=None)
    xr.testing.assert_identical(back.load(), grid.compute())

    with fsspec.open_files(data_path("/data/clim/*.nc")) as files:
        by_url = xr.combine_by_coords([xr.load_dataset(file.read()) for file in files])
    by_mount = client.submit(xr.open_mfdataset, "/data/clim/*.nc").result()
    print(float(by_url.rain.sum()), float(by_mount.rain.sum()))
"""


@pytest.fixture
def azurite(azure):
    """Blob storage on loopback, which takes the stand-in's tokens. Yields the account's host and path."""
    port = free_port()
    command = [need_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += [
        "--disableTelemetry",
        "--inMemoryPersistence",
        "--skipApiVersionCheck",
        "--debug",
        "azurite.log",
    ]
    command += ["--oauth", "basic", "--cert", azure.certificate, "--key", azure.certificate, "--silent"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            until(lambda: server.poll() is not None or SchedulerClient(f"tcp://127.0.0.1:{port}").listening())
            assert server.poll() is None
            yield f"127.0.0.1:{port}/devstoreaccount1"
        finally:
            server.kill()


def test_parquet_and_zarr_go_in_and_out_through_the_clusters_own_identity(azure, azurite, task):
    identity = {"clientId": "cpu-identity", "principalId": "principal"}
    azure.computes["cpu"]["identity"] = {"type": "UserAssigned", "userAssignedIdentities": {"/id": identity}}

    done = task("run", write("round_trip.py", ROUND_TRIP), "--nworkers", 1, "--", azurite)

    assert done.stdout.split() == ["62437.5", "199.5"]
    log, (job,) = Path("azurite.log").read_text(), azure.jobs.values()
    tokens = [token for token, client in azure.tokens.items() if client == "cpu-identity"]
    by_workers = "\n".join(line for line in log.splitlines() if any(token in line for token in tokens))
    for method in ("PUT", "GET"):
        for blob in ("rain/part.3.parquet", "heat.zarr/heat/(c/)?3.0"):
            assert re.search(rf"RequestMethod={method} \S+{blob}", by_workers)
    assert '"authorization":"SharedKey' not in log
    assert not any(token in json.dumps(job.definition) for token in azure.tokens)


def test_datastore_paths_data_assets_and_outputs_are_mounted_on_every_node(azure, task):
    sources = {"rain": "azureml://datastores/store/paths/rain fall/", "maps": "azureml:maps:3"}
    mounts = {os.path.abspath(f"mnt/{name}"): source for name, source in sources.items()}
    for name, uri in (sources | {"maps": f"{WORKSPACE_ID}/data/maps/versions/3"}).items():
        azure.datastores[uri] = write(f"store/the {name}/about.txt", name).parent.absolute()
    results = os.path.abspath("mnt/results")
    outputs = {results: "azureml://datastores/workspaceblobstore/paths/results"}
    write("amldask.yaml", json.dumps({"mounts": mounts, "outputs": outputs}))

    said = task("pool-up", "--nodes", 2, "--nworkers", 1).stderr

    with connect() as client:
        found = client.run(lambda: [Path(place, "about.txt").read_text() for place in mounts])
        client.run(lambda dask_worker: Path(results, dask_worker.name).touch())
    assert len(os.listdir(azure.storage / "workspaceblobstore/results")) == 2
    assert list(found.values()) == [["rain", "maps"]] * 2 and "experimental" not in said
    (job,) = azure.jobs.values()
    inputs = job.definition["inputs"]
    assert {inputs[name]["mode"] for name in inputs.keys() - {"private_file"}} == {"ReadOnlyMount"}


def test_a_local_pool_mounts_a_folder_of_this_machine(task):
    place, folder = os.path.abspath("mnt"), write("store/about.txt", "rain").parent.absolute()
    write("amldask.yaml", json.dumps({"mounts": {place: "azureml:rain:1"}}))
    assert "needs a folder's full path" in task("pool-up", code=1).stderr
    write("amldask.yaml", json.dumps({"mounts": {place: str(folder)}}))
    task("pool-up", "--nworkers", 1)
    with connect() as client:
        assert client.submit(Path(place, "about.txt").read_text).result() == "rain"


def test_a_mount_replaces_nothing_that_is_there():
    first, second = (str(write(f"{name}/file", name).parent.absolute()) for name in ("first", "second"))
    place = os.path.abspath("link")
    for _ in range(2):
        link_mounts({place: first}, "mounts")
    for taken in (place, first):
        with pytest.raises(Stop, match=f"Cannot mount data at {taken}, which exists"):
            link_mounts({taken: second}, "mounts")
    with pytest.raises(Stop, match="Cannot mount data at .*new: .*No such file"):
        link_mounts({os.path.abspath("new"): None}, "mounts")
    assert Path(place, "file").read_text() == "first"


@pytest.mark.shared_folder
def test_scratch_at_a_regular_file_is_the_first_and_only_error(azure, task):
    path = write("scratch", "").absolute()
    said = task("pool-up", "--local-directory", path, code=1).stderr
    (job,) = azure.jobs.values()
    _, only_line = job.log().strip().splitlines()  # The first says the same as data.
    assert f"Cannot keep scratch data in {path} (not a folder)" in only_line and only_line in said


def test_scratch_falls_back_when_the_working_folder_refuses(monkeypatch):
    monkeypatch.setenv("AZUREML_CR_EXECUTION_WORKING_DIR_PATH", str(Path.cwd()))
    assert Path(make_scratch(None, "node-")).parent == Path.cwd()
    assert Path(make_scratch("~/spill", "node-")).parent == Path.home() / "spill"
    monkeypatch.setenv("AZUREML_CR_EXECUTION_WORKING_DIR_PATH", str(write("file", "").absolute()))
    monkeypatch.setattr("tempfile.tempdir", str(Path.home()))
    assert Path(make_scratch(None, "node-")).parent == Path.home()


def test_a_node_that_stops_leaves_its_neighbours_spilled_data(task):
    parent = Path("scratch").absolute()
    for pool in ("stays", "goes"):
        task("pool-up", "--pool", pool, "--nworkers", 1, "--local-directory", parent)

    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    with connect() as client:
        survivor = workers_of(client, "-stays-")
        futures = client.scatter([bytes([number]) * 10_000 for number in range(5)], workers=survivor)
        assert list(client.run(spill, workers=survivor).values()) == [5]
        assert len(list(parent.iterdir())) == 2

        task("down", "--pool", "goes")

        assert len(list(parent.iterdir())) == 1
        assert client.gather(futures) == [bytes([number]) * 10_000 for number in range(5)]
    (launcher,) = [each for each in own_processes() if "local_job.py" in " ".join(each.parent().cmdline())]
    with suppress(psutil.NoSuchProcess):  # A cancel may arrive at any moment of the node's own stop.
        while launcher.status() != psutil.STATUS_ZOMBIE:
            launcher.terminate()
            time.sleep(0.001)
    assert list(parent.iterdir()) == []


@pytest.fixture
def fsspec_defaults(monkeypatch):
    """Takes back what `data_path` tells fsspec in this process."""
    monkeypatch.setenv("FSSPEC_AZ", "{}")
    monkeypatch.setenv("AZURE_CLIENT_ID", "login-identity")
    monkeypatch.setitem(fsspec.config.conf, "az", {})


def test_data_path_reaches_an_output_and_an_asset_from_the_caller_and_from_nodes(azure, task):
    import xarray as xr

    need(disks_allowed(), "this user may not make a mount namespace")
    azure.other_datastores["lake"] = {"datastoreType": "AzureDataLakeGen2"}
    azure.data_assets["clim", "1"] = "azureml://datastores/lake/paths/clim/"
    (azure.storage / "lake/clim").mkdir(parents=True)
    for year in (1990, 1991):
        rain = xr.Dataset({"rain": ("year", [year / 10])}, {"year": [year]})
        rain.to_netcdf(azure.storage / f"lake/clim/{year}.nc")
    write("amldask.yaml", f"mounts: {{/data/clim: 'azureml:clim'}}\noutputs: {{/results: {STORE}/out}}")

    done = task("run", write("script.py", BY_DATA_PATH), "--nworkers", 1)

    assert done.stdout.split() == ["398.1", "398.1"] and "Loop is not running" not in done.stderr
    by_node = [put.path for put in azure.seen("PUT", "/out/t.zarr/") if azure.caller(put) == "cpu-identity"]
    assert len(by_node) == 2 and not os.path.exists("/results")


def test_data_path_follows_places_datastores_and_assets(azure, fsspec_defaults):
    azure.other_datastores = {"lake": {"datastoreType": "AzureDataLakeGen2"}, "far": {"accountName": "far"}}
    azure.data_assets = {("maps", "3"): f"{STORE}/old%20maps/", ("maps", "4"): f"{STORE}/maps"}
    pools = {"gpu": {"mounts": {"/maps": "azureml:maps:3", "/both": f"{STORE}/b"}}}
    mounts = {"/data/": "azureml://datastores/lake/paths/", "/both": f"{STORE}/a"}
    write("amldask.yaml", json.dumps({"mounts": mounts, "pools": pools}))

    for given, url in {
        "/data": "lake",
        Path("/data/clim/*.nc"): "lake/clim/*.nc",
        "/maps//./a.tif": "workspaceblobstore/old maps/a.tif",
        f"{STORE}/a b/": "workspaceblobstore/a b",
        "azureml:maps:3/a": "workspaceblobstore/old maps/a",
        "azureml:maps": "workspaceblobstore/maps",
        "azureml:maps@latest/a": "workspaceblobstore/maps/a",
    }.items():
        assert data_path(given) == f"az://{url}"
    assert len(azure.seen("GET", "/datastores/lake")) == 1
    for given, said in {
        "/database": "in no place .* Did you mean '/data'",
        "/both/x": "paths/b/x in pool gpu and .*paths/a/x in pool cpu",
        "/data/../x": "without `..`",
        f"{STORE}/%2e%2e/x": "without `..`",
        f"{STORE}/x?sig=secret": r"sig=\.\.\.",
        "data": "Give a place",
        None: "Give a place",
        "azureml:maps:9": "no data asset maps:9",
        "azureml:charts": "no data asset charts",
        "azureml://datastores/absent/paths/x": "no datastore absent",
        "azureml://datastores/workspaceworkingdirectory/paths/x": "is AzureFile .* inside tasks",
        "azureml://datastores/far/paths/x": "outside Azure's public cloud",
    }.items():
        with pytest.raises(AmlDaskError, match=said):
            data_path(given)


def test_in_the_public_cloud_a_data_url_names_its_account():
    backend = AzureBackend(Workspace(SUBSCRIPTION, GROUP, WORKSPACE))
    backend.access.once("cloud", Cloud)
    for source in ("abfss://box@far.dfs.core.windows.net/a/", "https://far.blob.core.windows.net/box/a"):
        found = datastores.locate(backend.arm, source)
        assert found == {
            "root": "az://box@far.dfs.core.windows.net/a",
            "options": {"use_listings_cache": False},
        }
    with pytest.raises(AmlDaskError, match="has no URL") as refusal:
        datastores.locate(backend.arm, "https://far.blob.core.windows.net/box/a?sv=1&sig=secret")
    assert "secret" not in str(refusal.value)


def test_data_path_knows_an_open_clusters_places_and_so_do_its_tasks(task):
    here = Path.cwd()
    write("amldask.yaml", json.dumps({"outputs": {f"{here}/out": f"{here}/overridden"}}))
    with AMLCluster(nodes=1, nworkers=1, outputs={f"{here}/out": f"{here}/results"}) as cluster:
        cluster.add_pool("other", nodes=0, mounts={f"{here}/in": str(Path.home())})
        wanted = {f"{here}/out/a/b": f"{here}/results/a/b", f"{here}/in/c": str(Path.home() / "c")}
        assert list(map(data_path, wanted)) == list(wanted.values()) and Path("results/a").is_dir()
        with cluster.get_client() as client:
            assert client.gather(client.map(data_path, list(wanted))) == list(wanted.values())
            with pytest.raises(AmlDaskError, match="this is the local backend"):
                client.submit(data_path, "azureml:maps:3").result()
    assert data_path(f"{here}/out") == f"{here}/overridden"


def test_in_a_submitted_script_a_place_is_its_own_data_path(azure, task):
    need(disks_allowed(), "this user may not make a mount namespace")
    write("amldask.yaml", f"outputs: {{/results: {STORE}/out}}")
    script = """
        import amldask, pathlib
        pathlib.Path(amldask.data_path("/results/runs/7")).write_text(amldask.data_path("/results/"))
        try:
            amldask.data_path("azureml:maps:3")
        except amldask.AmlDaskError as error:
            print(error)
    """
    done = task("submit", write("script.py", script), "--nworkers", 1)
    assert "Put it in `mounts`" in done.stdout
    assert (azure.storage / "workspaceblobstore/out/runs/7").read_text() == "/results"
