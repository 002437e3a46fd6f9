"""Packages, environments, variables and Dask's configuration reach the nodes, or the difference is named."""

import ast
import io
import json
import os
import site
import venv
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import dask.config
import pytest
from azure.ai.ml import load_job

from amldask import AmlDaskError, connect
from amldask.jobs.private import LAUNCHER_MODULES, STANDALONE_MODULES
from amldask.jobs.render import render_job
from amldask.model.session import SchedulerRecord
from amldask.session.builder import Machines, build, choose_stack
from amldask.settings import load_settings
from amldask.settings.dask_config import shared_dask_config
from amldask.software.image import image
from amldask.software.image.versions import PYTHON
from tests.needs import need
from tests.standin.runner import node_python
from tests.standin.server import WORKSPACE_ID
from tests.support import ROOT, node_spec, write

VERSIONS = {"pandas": "2.2.3", "distributed": "2026.1.0", "dask": "2026.1.0", "lz4": "4.3.3"}


def environment(versions=VERSIONS, **given):
    """The environment of the job, as the SDK reads it, for a scheduler on Python 3.12."""
    settings = load_settings(**given)
    scheduler = SchedulerRecord(address="tcp://10.0.1.4:8786", tls=settings.tls)
    job = build(
        settings, "s", scheduler, Machines(gpu=False), choose_stack(settings, False, "3.12", versions)
    )
    return load_job(io.StringIO(render_job(job))).environment


def pip_lines(**given):
    return environment(**given).conda_file["dependencies"][-1]["pip"]


def conda_file(*dependencies):
    return str(write("environment.yml", json.dumps({"dependencies": dependencies})))


def pretend_node_has(azure, name, version):
    """Nodes find this record of a package before the real one."""
    record = write(f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    azure.node_variables["PYTHONPATH"] = f"{record.parents[1].absolute()}:{os.environ['PYTHONPATH']}"


def test_the_default_environment_pins_what_is_installed_here():
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    names = "adlfs cloudpickle dask distributed fsspec lz4 msgpack netcdf4 numpy pandas pyarrow scipy tornado"
    expected = [f"{name}=={installed[name]}" for name in f"{names} xarray zarr".split() if name in installed]
    assert pip_lines(versions=None) == expected


def test_the_order_of_packages_never_costs_a_new_image():
    first = environment(pip=["b==1", "A_a==2"])
    second = environment(dict(reversed(VERSIONS.items())), pip=["a-a == 2", "b==1"], nodes=5, env=["A=b"])
    assert (first.image, first.conda_file["dependencies"][:2]) == (image.CPU_IMAGE, ["python=3.12", "pip"])
    assert first.version == second.version != environment(pip=["b==2", "a-a==2"]).version


def test_pip_adds_packages_and_a_bare_name_gets_the_local_version():
    write("requirements.txt", "--pre\nToolz\nrich==1\nzict\nzict<3")
    assert pip_lines(pip=["requirements.txt", "rich>=2", "pandas[excel]==2.1", "elsewhere"]) == [
        *(
            "--pre",
            "dask==2026.1.0",
            "distributed==2026.1.0",
            "elsewhere",
            "lz4==4.3.3",
            "pandas[excel]==2.1",
        ),
        *("rich>=2", f"toolz=={metadata.version('toolz')}", "zict", "zict<3"),
    ]


@pytest.mark.parametrize(
    "item", ["model-1.0-py3-none-any.whl", "./lib", "env.yml", "env.yaml", "git+https://example.org/a", "a b"]
)
def test_pip_never_takes_a_file_for_a_package_of_that_name(item):
    write("env.yaml", "")
    with pytest.raises(AmlDaskError, match="--pip: nodes cannot install"):
        pip_lines(pip=[item])
    assert "ruamel-yaml==1" in pip_lines(pip=["ruamel.yaml==1"])


REGISTRY = "azureml://registries/azureml/environments/sklearn"


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((name, "env:3") for name in ("env:3", "azureml:env:3")),
        *(
            (name, "env@latest")
            for name in ("env", "azureml:env", "env@latest", "azureml:env@latest", "env:latest")
        ),
        *((REGISTRY + end, REGISTRY + end) for end in ("/versions/2", "/labels/latest")),
        (REGISTRY, REGISTRY + "/labels/latest"),
        (f"{WORKSPACE_ID}/environments/env/versions/3",) * 2,
        ("example.org:5000/team/image:1.2",) * 2,
        ("docker://python:3.12", "python:3.12"),
    ],
)
def test_an_environment_in_any_spelling(given, meant):
    found = environment(environment=given)
    assert getattr(found, "image", found) == meant


@pytest.mark.parametrize(
    "given", ["requirements.txt", "docker/Dockerfile", "./env", "https://example.org/a", "a b"]
)
def test_what_is_no_environment_is_refused(given):
    with pytest.raises(AmlDaskError, match="is not a registered name"):
        environment(environment=given)


def test_a_conda_file_is_completed_and_keeps_its_own_choices():
    path = conda_file("python>=3.9", "conda-forge::pandas=2.1", "dask", {"pip": ["tqdm==1", "rich==1"]})
    assert environment(environment=path, pip=["rich==2"]).conda_file["dependencies"] == [
        *("python=3.12", "conda-forge::pandas=2.1", "dask", "pip"),
        {"pip": ["tqdm==1", "dask==2026.1.0", "distributed==2026.1.0", "lz4==4.3.3", "rich==2"]},
    ]
    for line in ("python=3.12.4=h2_0", "python 3.12.*", "python==3.12"):
        path = conda_file(line, "dask-core=2026.1", "distributed >=2025")
        assert environment(environment=path).conda_file["dependencies"][0] == line


@pytest.mark.parametrize(
    "line",
    ["python=3.10", "python=3.1", "python <3.12", "dask-core=2023.2.0", {"pip": ["distributed<2026"]}],
    ids=str,
)
def test_a_conda_file_that_cannot_match_the_scheduler_is_refused_before_a_build(line):
    with pytest.raises(AmlDaskError, match="asks for .* but the scheduler runs .* Drop that line"):
        environment(environment=conda_file(line))


@pytest.mark.shared_folder
def test_another_python_and_another_pandas_are_named_before_any_task(azure, task):
    pretend_node_has(azure, "pandas", "1.5.3")
    pretend = "import asyncio, runpy, sys; sys.version_info = (3, 9, 0); "
    pretend += "sys.path.insert(0, sys.argv[1]); runpy._run_module_as_main('__main__', False)"
    older = f'#!/bin/sh\nexec {node_python()} -c "{pretend}" "$1"'
    write("python", older).chmod(0o755)
    azure.node_variables["AMLDASK_NODE_PYTHON"] = os.path.abspath("python")

    said = task("pool-up", "--environment", "amlhpc-ubuntu2204", "--install-at-boot", code=1).stderr

    assert f"Python {PYTHON} (the node has 3.9)" in said and "leave out --environment" in said
    assert f"pandas=={metadata.version('pandas')} (the node has 1.5.3)" in said
    assert "installing" not in said and azure.live_jobs() == []


def test_an_old_python_can_read_the_launcher_and_so_say_that_it_is_old():
    for name in ("bootstrap", *LAUNCHER_MODULES, *STANDALONE_MODULES):
        tree = ast.parse((ROOT / "amldask" / "node" / f"{name}.py").read_text(), feature_version=(3, 8))
        at_import = [node for line in tree.body if isinstance(line, ast.Assign) for node in ast.walk(line)]
        assert not any(isinstance(node, ast.BitOr) for node in at_import)


@pytest.mark.shared_folder
def test_nothing_is_installed_unless_allowed_and_lesser_differences_are_warnings(azure, task):
    pretend_node_has(azure, "pandas", "1.5.3")
    pretend_node_has(azure, "numpy", "1.26.4")
    given = ("pool-up", "--nworkers", 1, "--environment", "amlhpc-ubuntu2204:1")

    said = task(*given, "--pip", "absent==1", code=1).stderr
    assert "absent==1 (the node has none)" in said and "pass --install-at-boot" in said

    (warning,) = [line for line in task(*given, "--pip", "numpy<2").stderr.splitlines() if "Warning" in line]
    assert "(the node has 1.5.3)" in warning
    assert f"numpy=={metadata.version('numpy')} (the node has 1.26.4)" in warning
    assert not any("installing" in job.log() for job in azure.jobs.values())


@pytest.mark.filterwarnings("ignore:Mismatched versions")
@pytest.mark.shared_folder
def test_nodes_install_a_wheel_at_boot_and_need_no_index_once_they_match(azure, task):
    need(find_spec("pip"), "pip is not installed in this environment")
    venv.create("image", symlinks=True)
    write(next(Path("image").glob("lib/python*/site-packages")) / "ours.pth", site.getsitepackages()[0])
    azure.node_variables["AMLDASK_NODE_PYTHON"] = os.path.abspath("image/bin/python")
    azure.shared_folders += site.getsitepackages()[:1]
    os.mkdir("store")
    with zipfile.ZipFile("store/tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    source, place = "azureml://datastores/store/paths/wheels", os.path.abspath("wheels")
    azure.datastores[source] = os.path.abspath("store")
    write("requirements.txt", f"--no-index\n--find-links {place}\ntiny==1.0")
    given = {"environment": "amlhpc-ubuntu2204:1", "pip": "requirements.txt", "mounts": {place: source}}
    write("amldask.yaml", json.dumps(given | {"install_at_boot": True, "nworkers": 1}))
    pretend_node_has(azure, "pandas", "1.5.3")  # No wheel can mend this, which must not cost the node.

    assert "(the node has 1.5.3). pip could not install that" in task("pool-up").stderr
    with connect() as client:
        assert client.submit(lambda: __import__("tiny").ANSWER).result() == 42

    del azure.node_variables["PYTHONPATH"]
    assert task.json("pool-up", "--nodes", 2)["workers"] == 2
    assert ["installing" in job.log() for job in azure.jobs.values()] == [True, False]


def test_variables_the_prologue_and_dasks_config_take_effect_and_no_key_travels(azure, cli, monkeypatch):
    config = """
        distributed:
          comm: {tls: {client: {key: PRIVATE-KEY}, ciphers: PRIVATE-CHOICE}}
          scheduler: {worker_ttl: 17 minutes}
          worker: {daemon: false, memory: {target: 0.31}, resources: {FAST_DISK: 2}}
          nanny:
            pre-spawn-environ: {MALLOC_TRIM_THRESHOLD_: 12345, lower_case: kept}
            environ: {AZURE_STORAGE_ACCOUNT_KEY: PRIVATE-ACCOUNT}
        coiled: {account: PRIVATE-TOOL}
    """
    write(Path.home() / ".config/dask/mine.yaml", config)
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__SPILL", "0.41")
    monkeypatch.setenv("DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MKL_NUM_THREADS", "5")
    write("amldask.yaml", "prologue: ['ulimit -n 999', 'export PLACE=$AMLDASK_NODE_ROLE']")
    variables = ("--env", "OMP_NUM_THREADS=3", "--env", "HF_TOKEN=t", "--env", "TOKENIZERS_PARALLELISM=0")

    said = cli("pool-up", "--nworkers", 1, *variables).stderr

    def on_worker():
        import multiprocessing
        import resource

        import psutil
        from distributed import get_worker

        child = multiprocessing.get_context("spawn").Process(target=int)
        child.start(), child.join()
        memory, files = get_worker().memory_manager, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        at_start = psutil.Process().environ()
        return at_start, (memory.memory_target_fraction, memory.memory_spill_fraction, child.exitcode, files)

    with connect() as client:
        at_start, effects = client.submit(on_worker, resources={"FAST_DISK": 2}).result(timeout=60)
        on_scheduler = client.run_on_scheduler(
            lambda dask_scheduler: (
                dask_scheduler.worker_ttl,
                os.environ["PLACE"],
                os.environ["OMP_NUM_THREADS"],
            )
        )
    assert effects == (0.31, 0.41, 0, 999) and on_scheduler == (17 * 60, "scheduler", "3")
    expected = {
        "OMP_NUM_THREADS": "3",
        "MKL_NUM_THREADS": "5",
        "OPENBLAS_NUM_THREADS": "3",
        "NUMBA_NUM_THREADS": "3",
        "PLACE": "worker",
    }
    assert (expected | {"MALLOC_TRIM_THRESHOLD_": "12345", "lower_case": "kept"}).items() <= at_start.items()
    (job,) = azure.jobs.values()
    assert "PRIVATE-" not in json.dumps([job.definition, node_spec(job)]) and "Warning" not in said


def test_config_set_in_python_is_shared_and_dasks_defaults_are_not():
    before = shared_dask_config()
    changes = {"array.chunk_size": "7MiB", "distributed.scheduler.default-task-durations.my_step": "1h"}
    with dask.config.set(changes | {"dataframe.unsendable": object(), "temporary-directory": "/here"}):
        shared = shared_dask_config()
    assert len(json.dumps(before)) < 200 and shared.keys() <= before.keys() | {"array", "distributed"}
    assert shared["array"] == {"chunk-size": "7MiB"}
    assert shared["distributed"]["scheduler"]["default-task-durations"] == {"my_step": "1h"}


def test_a_prologue_that_fails_on_a_node_is_named(azure, task):
    write("amldask.yaml", "prologue: ['[ $AMLDASK_NODE_ROLE = scheduler ] || module load gdal']")
    said = task("pool-up", code=1).stderr
    assert "module: command not found" in said and "The prologue ended the node with status 127" in said
    assert azure.live_jobs() == []
