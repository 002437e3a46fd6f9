"""One process for each GPU. No GPU is needed: nodes get CUDA_VISIBLE_DEVICES or a stand-in nvidia-smi."""

import os
import sys
from pathlib import Path

import pytest

from amldask import connect
from amldask.node.prepare import visible_gpus
from amldask.software.image.image import CPU_IMAGE, GPU_IMAGE
from tests.needs import TOOLS, need
from tests.standin.workspace import cluster
from tests.support import write

UUIDS = ["GPU-84fd49f2-48ad-50e8-9f2e-3bf0dfd47ccb", "GPU-d6ac2d46-159b-5895-a854-cb745962ef0f"]


def nvidia_smi(output, status=0):
    """The folder of a program that answers the one query that nodes make."""
    script = f"""\
        #!/bin/sh
        [ "$*" = "--query-gpu=index --format=csv,noheader" ] || exit 2
        printf '{output}'
        exit {status}
    """
    write("bin/nvidia-smi", script).chmod(0o755)
    return Path("bin").absolute()


def workers(client):
    """The devices, GPU resource and threads of each worker, by its rank and process."""

    def about(dask_worker):
        state, devices = dask_worker.state, os.environ.get("CUDA_VISIBLE_DEVICES")
        return dask_worker.name[-3:], (devices, state.total_resources.get("GPU"), state.nthreads)

    return dict(client.run(about).values())


def images(azure):
    return [each["image"] for each in azure.environments.values()][1:]


def test_a_gpu_pool_needs_no_more_flags(azure, task):
    said = task("pool-up", "--pool", "gpu", "--nodes", 2).stderr

    assert "2 nodes x 2 processes x 1 thread = 4 workers" in said and "Warning" not in said
    assert images(azure) == [GPU_IMAGE]
    with connect() as client:
        each_node = {0: ("0,1", 1, 1), 1: ("1,0", 1, 1)}
        assert workers(client) == {f"{rank}-{index}": each_node[index] for rank in (0, 1) for index in (0, 1)}
        device = client.submit(lambda: os.environ["CUDA_VISIBLE_DEVICES"][0], resources={"GPU": 1})
        assert device.result() in "01"


@pytest.mark.parametrize("devices", [["2", "3"], UUIDS], ids=["numbers", "UUIDs"])
def test_each_process_sees_another_of_the_listed_devices_first(azure, task, devices):
    azure.node_variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    task("pool-up", "--pool", "gpu")
    with connect() as client:
        assert workers(client) == {"0-0": (",".join(devices), 1, 1), "0-1": (",".join(devices[::-1]), 1, 1)}


def test_local_nodes_share_the_machines_gpus_out(task, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    task("pool-up", "--pool", "gpu", "--nodes", 2)
    with connect() as client:
        assert workers(client) == {"0-0": ("2", 1, 1), "1-0": ("3", 1, 1)}


def test_a_local_pool_called_gpu_runs_on_a_machine_without_any(task, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Warning: nvidia-smi shows no GPU" in task("pool-up", "--pool", "gpu", "--nworkers", 1).stderr
    with connect() as client:
        assert workers(client)["0-0"][1] is None


def test_a_node_without_the_gpus_that_were_asked_for_fails(azure, task):
    azure.node_variables["CUDA_VISIBLE_DEVICES"] = ""
    write("amldask.yaml", "gpu: true")
    assert "set to use GPUs, but nvidia-smi shows none" in task("pool-up", code=1).stderr


def test_the_image_follows_the_vm_size_and_not_the_pools_name(azure, task):
    azure.hold, azure.subscription_readable = True, False
    azure.computes |= {"train": cluster("train", "Standard_NC48ads_A100_v4"), "no-gpu": cluster("no-gpu")}
    write("amldask.yaml", "pools: {gpu: {gpu: false, pip: other}}")
    for pool in ("train", "no-gpu", "gpu"):
        task("pool-up", "--pool", pool, "--no-wait")
    assert images(azure) == [GPU_IMAGE, CPU_IMAGE, CPU_IMAGE]


def test_which_devices_a_node_counts(monkeypatch):
    for listed, expected in {"": [], "-1": [], "NoDevFiles": [], "1, 0": ["1", "0"], "0,-1,1": ["0"]}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        assert visible_gpus() == expected
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", "bin")
    assert visible_gpus() == []
    nvidia_smi(r"0\n1\n2\n")
    assert visible_gpus() == ["0", "1", "2"]
    nvidia_smi("No devices were found", status=6)
    assert visible_gpus() == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="dask-cuda needs Python 3.11")
def test_dask_cudas_worker_is_used_where_the_environment_has_it(azure, task):
    """The real package, with its own switches for machines that lack the devices."""
    need((TOOLS / "dask-cuda/dask_cuda").is_dir(), "dask-cuda is not installed; .ci/run shows how to get it")
    azure.shared_folders.append(TOOLS.absolute() / "dask-cuda")
    azure.node_variables |= {
        "PYTHONPATH": f"{TOOLS.absolute() / 'dask-cuda'}:{os.environ['PYTHONPATH']}",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC": "1",
        "DASK_CUDA_TEST_SINGLE_GPU": "1",
    }

    task("pool-up", "--pool", "gpu", "--worker-ports", "31000:31003", "--resources", "licence=2")

    with connect() as client:
        assert workers(client) == {"0-0": ("2,3", 1, 1), "0-1": ("3,2", 1, 1)}
        plugins = client.run(
            lambda dask_worker: [type(each).__module__ for each in dask_worker.plugins.values()]
        )
        assert all("dask_cuda.plugins" in modules for modules in plugins.values())
        assert client.submit(lambda: 7, resources={"GPU": 1, "licence": 2, "pool-gpu": 1}).result() == 7
        joined = client.scheduler_info(n_workers=-1)["workers"]
    addresses = [*joined, *(worker["nanny"] for worker in joined.values())]
    assert sorted(addresses) == [f"tls://127.0.0.1:{port}" for port in range(31000, 31004)]
