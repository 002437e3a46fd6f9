"""Ordinary projects: their modules, their requirements, and what their tasks and scripts do."""

import json
import os
import resource
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import dask
import dask.array as da
import pytest
from distributed import Client, get_worker

from amldask import AMLCluster, AmlDaskError, connect, shared_path
from amldask.control.ports import plain_address
from amldask.settings.dask_config import shared_dask_config
from amldask.software.code import bundling
from amldask.software.image.conda import read_conda_file
from amldask.software.image.requirements import requirement_lines
from tests.support import until, workers_of, write
from tests.test_software import VERSIONS, conda_file, pip_lines

TOOLZ = f"toolz=={metadata.version('toolz')}"
WHEEL = "https://example.org/Some_Tool-1.0-py3-none-any.whl"


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("--require-hashes\nsix==1.16.0 \\\n    --hash=sha256:aa \\\n    --hash=sha256:bb", ["six==1.16.0"]),
        (
            "-e git+https://example.org/t.git@v1#egg=tool",
            ["tool @ git+https://example.org/t.git@v1#egg=tool"],
        ),
        ("toolz @ file:///tmp/build/80754af9/toolz_1644875935023/work", [TOOLZ]),
        (WHEEL, [f"some-tool @ {WHEEL}"]),
        ("-c constraints.txt\npartd>=1", ["partd>=1", "toolz<9"]),
        (
            "-i https://example.org/simple --pre\n--only-binary=:all:",
            ["-i https://example.org/simple", "--pre", "--only-binary :all:"],
        ),
        (
            "--extra-index-url https://${TOKEN}@example.org",
            ["--extra-index-url https://${TOKEN}@example.org"],
        ),
    ],
)
def test_requirements_as_tools_write_them(text, meant, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    write("constraints.txt", "toolz<9\nunrelated==1")
    lines = requirement_lines([str(write("requirements.txt", text))])
    assert [line.replace(" @ ", "@ ") for line in lines] == [line.replace(" @ ", "@ ") for line in meant]


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "-e lib",
        ".[test]",
        "absent @ file:///tmp/build/absent/work",
        "uv.lock",
        "pyproject.toml",
        "Pipfile",
        "amldask",
        "amldask>=0.0.1",
    ],
)
def test_what_no_build_can_install_is_refused_with_the_alternative(line):
    for item in (line, str(write("requirements.txt", line))):
        with pytest.raises(AmlDaskError, match="nodes cannot install.*`environment: here`"):
            requirement_lines([item])


def test_a_line_that_leaves_the_version_open_keeps_our_pin():
    pin = f"pandas=={VERSIONS['pandas']}"
    assert pip_lines(pip=['pandas==1.5; python_version < "3.9"']) == pip_lines()
    assert pin in pip_lines(pip=["pandas>=2"]) and pin not in pip_lines(pip=["pandas<2"])
    for line in ("pandas", "pandas>=2", {"pip": ["pandas==1.5; sys_platform == 'win32'"]}):
        assert pin in pip_lines(environment=conda_file(line))


@pytest.mark.parametrize("last", ["  - pip - six", "    - -e ."])
def test_a_bad_conda_line_is_named_by_its_own_number(last):
    path = write("environment.yml", f"name: a\ndependencies:\n  - numpy\n  - pip:\n    - six\n\n{last}\n")
    with pytest.raises(AmlDaskError, match="environment.yml, line 7: "):
        read_conda_file(path)


def test_an_ignored_module_travels_only_if_another_imports_it():
    write(".git/HEAD", ""), write(".gitignore", "_version.py\nproto/\nprivate.py\n.*ignore")
    write("rain/__init__.py", "from . import _version\nimport rain.proto.drop")
    for name in ("_version", "proto/__init__", "proto/drop", "private"):
        write(f"rain/{name}.py", "")
    for bundle in (
        bundling.pack_folder(Path("rain")),
        *bundling.pack_imports(write("main.py", "import rain")),
    ):
        names = bundle["files"]
        assert sorted(Path(name).stem for name in names) == ["__init__", "__init__", "_version", "drop"]


def test_dasks_config_names_no_file_that_nodes_lack():
    write("setup_worker.py", "def dask_setup(worker): pass")
    with dask.config.set({"distributed.worker.preload": ["setup_worker.py", "installed.module"]}):
        text, module = shared_dask_config()["distributed"]["worker"]["preload"]
    assert "def dask_setup" in text and module == "installed.module"
    with (
        dask.config.set({"distributed.worker.preload": ["gone.py"]}),
        pytest.raises(AmlDaskError, match="gone.py"),
    ):
        shared_dask_config()


def test_a_section_with_every_line_commented_out_does_not_travel(cli):
    write(
        Path.home() / ".config/dask/a.yaml",
        "distributed:\n  worker:\n    # daemon: false\n  scheduler:\n    worker-ttl: null\n",
    )
    private = cli.json("render", "--scheduler", "tcp://10.0.0.4:8786")["private_file"]
    config = json.loads(zipfile.ZipFile(private).read("spec.json"))["config"]
    assert config["distributed"]["scheduler"] == {"worker-ttl": None}
    assert config["distributed"].get("worker", {}) is not None


def test_tasks_do_what_they_do_on_a_local_cluster_and_a_missing_module_fails_only_them(
    azure, task, monkeypatch
):
    write("setup_worker.py", "def dask_setup(worker):\n    worker.prepared = True")
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", '["setup_worker.py"]')
    write("amldask.yaml", "prologue: ['ulimit -Sn 1024']")
    for name in ("statistics", "logging", "fractions"):
        write(f"src/rain/{name}.py", "raise SystemExit('shadowed')")
    write("only_here/private_tool.py", "def work(): return 1")
    task("pool-up", "--nworkers", 2, "--code", "src/rain")

    def ordinary():
        import multiprocessing
        import statistics

        print("a line from a task")
        with multiprocessing.Pool(1) as pool:
            squares = pool.map(abs, [-2])
        files = resource.getrlimit(resource.RLIMIT_NOFILE)
        return squares, statistics.mean([1, 3]), files[0] >= min(files[1], 65536), get_worker().prepared

    def through_rich():
        from rich.markup import escape

        return lambda: escape("")

    with connect() as client:
        workers = set(client.nthreads())
        assert client.submit(ordinary).result() == ([2], 2, True, True)
        until(lambda: "a line from a task" in task("logs", "--node", 0).stdout)

        monkeypatch.syspath_prepend("only_here")
        from private_tool import work

        plain = Client(plain_address(client.scheduler.address), set_as_default=False)
        for function, module, place in (
            (through_rich, "rich", "on the nodes"),
            (through_rich(), "rich", "on the nodes"),
            (work, "private_tool", "in the scheduler's process"),
        ):
            with pytest.raises(ModuleNotFoundError, match=f"'{module}' {place}.*--pip.*--code"):
                plain.submit(function).result(timeout=60)
        plain.close()
        assert client.submit(work).result() == 1
        del sys.modules["private_tool"]
        assert client.submit(abs, -1).result() == 1 and set(client.nthreads()) == workers

        with pytest.raises(RuntimeError, match="A task wrote .*part-"):
            client.gather(client.map(lambda n: Path(f"part-{n}.txt").write_text("lost"), range(8)))


def test_local_workers_share_the_users_folder_and_sync_sends_edits():
    write("data/x.csv", "a,b"), write("lib/factor.py", "VALUE = 1")

    def work():
        import factor

        return Path("data/x.csv").read_text(), factor.VALUE

    with AMLCluster(nodes=1, nworkers=1, code="lib") as cluster, cluster.get_client() as client:
        url = shared_path("runs/one.txt")
        client.submit(Path(url).write_text, "kept").result()
        assert client.submit(work).result() == ("a,b", 1) and cluster.sync() == []
        write("lib/factor.py", "VALUE = 22")
        assert cluster.sync() == [os.path.abspath("lib")]
        assert client.submit(work, pure=False).result() == ("a,b", 22)
    assert Path(shared_path("runs/one.txt")).read_text() == "kept"
    for name in ("", "/etc/passwd", "../a", "a?b", "s3://bucket/a"):
        with pytest.raises(AmlDaskError, match="Give a relative name"):
            shared_path(name)


def test_a_script_that_makes_its_own_cluster_uses_the_pool_or_is_told(task):
    script = """
        import statistics
        from distributed import Client, LocalCluster
        if __name__ == "__main__":
            print(statistics.mean([1, 3]), *Client(n_workers=4, processes=False).nthreads().values())
            LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0").close()
            1 / 0
    """
    write("rain/__init__.py", ""), write("rain/statistics.py", "raise SystemExit('shadowed')")
    done = task("run", write("rain/main.py", script), "--nworkers", 1, "--nthreads", 3, code=None)
    assert (done.returncode, done.stdout) == (1, "2 3\n")
    assert "ignores n_workers, processes" in done.stderr and "while the pool's nodes bill" in done.stderr
    assert done.stderr.partition("Traceback")[2].count("File ") == 1


def test_a_notebook_is_no_script(azure, task):
    write("analysis.ipynb", json.dumps({"cells": [], "nbformat": 4}))
    assert "is a notebook" in task("run", "analysis.ipynb", code=1).stderr and not azure.jobs


def test_the_guides_way_to_keep_work_on_a_pool_or_off_it(task):
    for pool in ("cpu", "other"):
        task("pool-up", "--pool", pool, "--nworkers", 1)

    def where(block):
        return block * 0 + ("-other-" in get_worker().name)

    with connect() as client, dask.config.set({"optimization.fuse.active": False}):
        assert workers_of(client, "-other-")
        for pool, expected in (("other", 8), ("cpu", 0)):
            with dask.annotate(resources={f"pool-{pool}": 1}):
                marked = da.zeros(8, chunks=1).map_blocks(where, dtype=float, meta=da.zeros(0)._meta)
            assert (marked + 0).sum().compute(optimize_graph=False) == expected
