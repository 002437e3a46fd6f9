"""A script's PEP 723 header: its Python, its packages and its settings."""

import codecs
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

from amldask import AmlDaskError
from amldask.node.prepare import Stop, check_python_range
from amldask.session.script_needs import provide_for
from amldask.settings.header import read_header
from amldask.settings.layers import config_file, read_settings
from amldask.software.image import supported
from amldask.software.image.requirements import requirement_lines
from amldask.software.image.versions import PYTHON
from amldask.standalone import rendering
from tests.needs import need
from tests.standin.images import linked, resolve
from tests.standin.nodes import disks_allowed
from tests.support import ROOT, write
from tests.test_submit import laptop  # noqa: F401

DASK = f"distributed>={supported.OLDEST_DASK},<={supported.NEWEST_DASK}"
NEXT = f"3.{sys.version_info[1] + 1}"
WORKSPACE = "subscription: s\nresource_group: g\nworkspace: w\n"
CLEAN = """\
#!/usr/bin/env python
# /// script
# requires-python = "==3.12.*"
# dependencies = [
#   "xarray",
#   "zarr<3",  # The café's files are old.
#   "s3fs",
# ]
#
# [tool.amldask]
# nodes = 4
# budget = "20node-hours"
# ///
print("hello")
"""
quick = pytest.mark.quick


def script(toml, body="print('hello')"):
    """The header's first key is on line 2."""
    lines = [f"# {line}".rstrip() for line in textwrap.dedent(toml).strip().splitlines()]
    return write("job.py", "\n".join(["# /// script", *lines, "# ///", textwrap.dedent(body)]))


def settings_of(path, **flags):
    return read_settings(config_file(), flags, Path(path))


def job_of(path, said=None, **flags):
    """What `render --standalone` makes."""
    say = [].append if said is None else said.append
    return rendering.rendered(settings_of(path, **flags), Path(path), [], None, False, say)


def packages(job):
    """The conda lines and the pip lines of a job's image."""
    *conda, pip = job.environment["conda_file"]["dependencies"]
    return conda, pip["pip"]


def refusal(path, **flags):
    with pytest.raises(AmlDaskError) as refused:
        job_of(path, **flags)
    assert not Path("job-code").exists()
    return str(refused.value)


@quick
@pytest.mark.parametrize("file", ["", "environment: here", "environment: team:3", "pip: [zarr==3.1.6]"])
def test_the_nodes_get_the_header_and_nothing_of_this_machine(file):
    write("amldask.yaml", file)
    job = job_of(write("job.py", CLEAN))
    assert packages(job) == (["python=3.12", "pip"], ["bokeh", DASK, "s3fs", "xarray", "zarr<3"])
    assert (job.nodes, job.lifetime, job.archive) == (4, 5 * 3600, None)


@quick
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + CLEAN.partition("\n")[2].encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.replace("#!/usr/bin/env python", "# coding: latin-1").encode("latin-1"),
        CLEAN.replace("#!/usr/bin/env python", '"""A job."""\nimport os\n# A comment.').encode(),
        CLEAN.replace('"', "'").replace("# ///\n", "# ///\n# A comment.\n").encode(),
        CLEAN.replace("[tool.amldask]", "name = 'job'\n# [tool.ruff]\n# x = 1\n# [tool.amldask]").encode(),
        (CLEAN + 'TEMPLATE = """\n# /// script\n# dependencies = ["other"]\n# ///\n"""\n').encode(),
    ],
    ids=["crlf", "bom", "spaces", "latin-1", "later", "quotes", "others", "in a string"],
)
def test_a_header_as_people_save_it_gives_the_same_job(saved):
    Path("job.py").write_bytes(saved)
    job = job_of("job.py")
    assert packages(job) == (["python=3.12", "pip"], ["bokeh", DASK, "s3fs", "xarray", "zarr<3"])
    assert job.nodes == 4


@quick
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("print(", "# /// script\n# ///\nprint(", "line 14: a second header, after that on line 2"),
        ("# /// script", "#/// Script", "line 2: a header's first line is"),
        ("# ///\n", "", "line 13: the header of line 2 stops here"),
        ("#\n", "\n", "line 9: the header of line 2 stops here"),
        ("# nodes", "#nodes", "line 11: the header of line 2 stops here"),
        ('"xarray",', '"xarray"', "line 6: not valid TOML"),
        ('"20node-hours"', "“20USD”", "line 12: not valid TOML"),
        ("nodes = 4", "nodes =\xa04", "no-break or other special space"),
        ("20node-hours", "20USD", "cannot keep to 20 USD (job.py, line 12, budget). Give --budget"),
        ("nodes = 4", "nodes = 4\n# nodes = 5", "line 12: not valid TOML"),
        ("nodes = 4", "nodes = " + "[" * 5000, "nested too deeply"),
        ("nodes = 4", "nodes = 4 # " + "x" * 70_000, "larger than 64 KiB"),
        ('"==3.12.*"', "3.12", "line 3: requires-python cannot be '3.12'"),
        ("==3.12.*", "<3.10", "line 3 asks for Python <3.10. Nodes can run Python 3.10 to 3.15"),
        ("==3.12.*", ">=4", "line 3 asks for Python >=4"),
        ("requires-python", "requires_python", "line 3: a header has no key 'requires_python'. Did you"),
        ("[tool.amldask]", "[tools.amldask]", "line 10: a header has no key 'tools'"),
        ("[tool.amldask]", "[tool.aml-dask]", "line 10: no tool is 'aml-dask'"),
        ("[tool.amldask]", "", "line 11: a header has no key 'nodes'. Settings go under"),
        ("nodes = 4", "dependencies = []", "line 11: dependencies has fallen under [tool.amldask]"),
        ("nodes = 4", "node = 4", "line 11, node: 'node' is not a setting here. Did you mean 'nodes'?"),
        ("nodes = 4", "nodes = 4.5", "line 11, nodes: cannot use the value '4.5'"),
        ("nodes = 4", "lifetime = 8", "line 11, lifetime: a lifetime of 8 has no unit"),
        ('"s3fs"', "3", "line 4: expected a list of requirements"),
        ("s3fs", "s3fs=2025", "line 7: 's3fs=2025' is no requirement"),
        ("s3fs", "./lib", "line 7: './lib' is no requirement"),
        ("s3fs", "requirements.txt", "line 7: 'requirements.txt' is no requirement"),
        ("s3fs", r"a @ https://example.org/a\n--pre", "line 7: 'a @ https"),
        ("s3fs", "a @ https://example.org/${{inputs.x}}", "line 7: 'a @ https"),
        ("s3fs", "a @ file:///home/ada/a", "line 7: nodes cannot install"),
        ("s3fs", "a @ https://ada:secret@example.org/a.whl", "looks like a secret"),
        ("s3fs", "zarr>=3", "line 6 asks for zarr<3, and job.py, line 7 for zarr>=3"),
        ("s3fs", "dask[array]==2023.9.0", "line 7 asks for dask[array]==2023.9.0. Nodes need dask and"),
        ("s3fs", "amldask<0.1", "line 7 asks for amldask<0.1, and this is"),
        ("# ///\n", "# [tool.uv.sources]\n# s3fs = {index = 'ours'}\n# ///\n", "line 13: the nodes' image"),
        ("# ///\n", "# [tool.uv]\n# exclude-newer = '2025-01-01'\n# ///\n", "`uv export --script job.py"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(old, new, words):
    assert old in CLEAN
    assert words in refusal(write("job.py", CLEAN.replace(old, new, 1)))


@quick
@pytest.mark.parametrize(
    ("wanted", "line"),
    [
        (">=3.8", f"python={PYTHON}"),
        ("<3.11", "python=3.10"),
        ("==3.13.2", "python=3.13.2"),
        (">=3.12.3,<3.12.6", "python>=3.12.3,<=3.12.5"),
    ],
)
def test_the_python_is_ours_or_the_nearest_that_is_allowed(wanted, line):
    write("amldask.yaml", "environment: here")
    job = job_of(script(f"requires-python = '{wanted}'\ndependencies = []"))
    assert packages(job)[0] == [line, "pip"]


@quick
def test_markers_urls_dask_and_amldask_are_taken_as_a_node_needs_them(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    toml = """
        requires-python = "==3.13.*"
        dependencies = [
          "Dask[array]==2026.1.1", "amldask[examples]", "tool @ git+https://example.org/tool@v1",
          "appnope; platform_system == 'Darwin'", "uvloop; platform_system == 'Linux'",
          "old; python_version < '3.13'", "new; python_version >= '3.13'",
        ]
        tool.uv.link-mode = "copy"
    """
    assert packages(job_of(script(toml, "import amldask; amldask.shared_path('a')"), pip="rich==13"))[1] == [
        *("adlfs", "bokeh", "dask[array]==2026.1.1", DASK, "matplotlib", "new", "nycflights13", "pandas"),
        *("pyarrow", "rich==13", "tool @ git+https://example.org/tool@v1", "uvloop"),
    ]


@quick
def test_a_flag_adds_to_the_header_and_may_not_contradict_it():
    path = write("job.py", CLEAN)
    assert "line 6 asks for zarr<3, and --pip for zarr==3.0" in refusal(path, pip="zarr==3.0")
    write("old.yml", "dependencies: [python=3.10]")
    assert "Python ==3.12.*; The conda file asks for python=3.10" in refusal(path, environment="old.yml")
    assert "zarr<3 (you have" in refusal(path, environment="here")
    assert "zarr<3 (you have" in refusal(path, environment="Here")
    write("gdal.yml", "dependencies: [gdal]")
    assert packages(job_of(path, environment="gdal.yml"))[0] == ["python=3.12", "gdal", "pip"]

    named = job_of(path, environment="team:3")
    assert named.environment == "azureml:team:3"
    assert "zarr<3" in named.for_launcher["required"]
    assert named.for_launcher["requires_python"] == "==3.12.*"
    check_python_range(f"=={PYTHON}.*")
    with pytest.raises(Stop, match=f"asks for Python >={NEXT}, and the node has {PYTHON}"):
        check_python_range(f">={NEXT}")


@quick
def test_a_script_for_a_later_python_travels_with_its_modules():
    write("helper.py", "")
    body = "import os, helper as h\nsyntax of $ a later Python"
    assert "not valid Python" in refusal(script("requires-python = '>=3.10'", body))
    if NEXT in supported.PYTHONS:
        said = []
        job_of(script(f"requires-python = '>={NEXT}'", body), said)
        assert Path("job-code/helper.py").exists()
        assert f"Python {PYTHON} cannot read" in said[0]


@quick
def test_an_import_that_the_header_lacks_is_named():
    said = []
    job_of(script("dependencies = []", "import pytest"), said)
    assert any("Add pytest to the dependencies in its header" in line for line in said)


@quick
def test_its_settings_stand_between_the_variables_and_the_file(monkeypatch):
    file = "max_nodes: 9\nvm_size: Standard_D8ds_v4\nenv: {A: file}\npools: {gpu: {nthreads: 3, nworkers: 3}}"
    write("amldask.yaml", file)
    toml = """
        [tool.amldask]
        pool = "gpu"
        nodes = 4
        nworkers = 2
        idle-timeout = "5m"
        lifetime = "1h"
        env = {RATIO = 3.10, FAST = true}
        pip = ["more.txt"]
    """
    os.mkdir("jobs")
    path = script(toml).rename("jobs/job.py")
    monkeypatch.setenv("AMLDASK_LIFETIME", "2h")
    found = settings_of(path, idle_timeout="1m")
    assert (found.pool, found.nodes, found.max_nodes, found.serverless) == ("gpu", 4, None, False)
    assert (found.nthreads, found.nworkers, found.lifetime, found.idle_timeout) == (3, 2, 7200, 60)
    assert found.env == {"A": "file", "RATIO": "3.10", "FAST": "true"}
    assert found.pip == (os.path.abspath("jobs/more.txt"),)
    assert found.origin.sources["nodes"] == "jobs/job.py, line 4, nodes"
    assert rendering.chosen(settings_of(path, spot=True)).serverless

    path = script("tool.amldask.spot = true\ntool.amldask.nodes = 1")
    assert rendering.chosen(settings_of(path)).serverless
    assert not rendering.chosen(settings_of(path, pool="cpu")).serverless


@quick
@pytest.mark.parametrize(
    "line",
    [
        *(f"{key} = 'x'" for key in ("subscription", "resourceGroup", "WORKSPACE", "credential", "owner")),
        *(f"{key} = 'x'" for key in ("backend", "scheduler", "host", "session", "templates-dir")),
        "worker_ports = '40000:40100'",
        "limits = {nodes = 100}",
        "limits.lifetime = 'off'",
        "pools.cpu.nodes = 100",
        *(f"tls = {value}" for value in ("false", "'off'", "0", "'storage'")),
        *(f"budget = '{value}'" for value in ("11node-hours", "off", "1USD")),
        "env = {AMLDASK_LIMITS = '{nodes: 100}'}",
        "env = {AZURE_CLIENT_ID = 'another'}",
        "env = ['DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=False']",
        "env = {API_TOKEN = 'abcdefgh'}",
        "code = '~'",
    ],
)
def test_it_cannot_choose_the_workspace_weaken_tls_or_lift_a_limit(line):
    write("amldask.yaml", "tls: vault\nbudget: 10node-hours")
    with pytest.raises(AmlDaskError, match=r"^job.py, line 3, [\w-]+: a script (can|has one pool)"):
        settings_of(script(f"[tool.amldask]\n{line}"))


@quick
def test_it_may_tighten_and_ceilings_hold_over_it():
    path = script("[tool.amldask]\ntls = 'storage'\nbudget = '1000node-hours'\nnodes = 4")
    assert not settings_of(path).given("tls"), "or it would outrank the workspace's vault"
    write("amldask.yaml", "tls: off\nbudget: 2000node-hours\nlimits: {nodes: 3, lifetime: 1h}")
    assert "ceiling of 3" in refusal(path)
    job = job_of(path, nodes=3)
    assert (job.tls, job.lifetime) == ("storage", 3600)
    write("amldask.yaml", "budget: 1node-hours")
    assert settings_of(path, budget="5node-hours").budget.amount == 5


@quick
def test_a_rendered_job_takes_a_lifetime_in_place_of_a_budget_in_money():
    assert job_of(script("tool.amldask.budget = '20USD'"), lifetime="2h").lifetime == 7200


@quick
def test_run_names_each_difference_and_a_command_that_mends_it():
    toml = f"""
        requires-python = ">={NEXT}"
        dependencies = ["dask<2", "absent", "amldask", "toolz", "other; os_name == 'nt'"]
    """
    path = script(toml)
    with pytest.raises(AmlDaskError) as refused:
        provide_for(path, settings_of(path))
    problem, command = str(refused.value).split("\n")
    assert f"Python >={NEXT} (you have {platform.python_version()}), dask<2 (you have 20" in problem
    assert "absent (you have none), and `run`" in problem
    words = shlex.split(command)
    assert words[:7] == [
        "uv",
        "run",
        "--no-project",
        "--python",
        f">={NEXT}",
        "--with-requirements",
        "job.py",
    ]
    assert words[-3:] == ["amldask", "run", "job.py"]


@quick
def test_run_gives_an_image_the_headers_packages_in_the_versions_here():
    path = script("dependencies = ['rich>=1', 'amldask']")
    assert provide_for(path, settings_of(path)).pip == ()
    write("amldask.yaml", WORKSPACE + "pip: [rich==1]")
    assert requirement_lines(provide_for(path, settings_of(path)).pip) == [
        f"rich=={metadata.version('rich')}"
    ]
    assert provide_for(path, settings_of(path, environment="here")).pip == ("rich==1",)


@quick
def test_a_script_with_no_header_has_an_empty_one():
    header = read_header(write("job.py", "# /// other\n# text\n# ///\n    # /// script\n"))
    assert not header.names_software
    assert header.settings() == {}


@quick
def test_the_supported_dask_is_that_of_the_project():
    assert f'"{DASK}"' in (ROOT / "pyproject.toml").read_text()


def test_the_commands_read_it_and_buy_nothing_for_one_that_does_not_hold(laptop, task):  # noqa: F811
    laptop.workspace["tags"] = {"amldask-max-nodes": "3"}
    path = script("dependencies = ['absent']\ntool.amldask.nodes = 4")
    assert "amldask-max-nodes" in task("submit", path, code=1).stderr
    assert "uv run" in task("run", path, code=1).stderr
    assert "uv run" in task("submit", path, "--backend", "local", code=1).stderr
    assert "instance_count: 4" in task("render", "--standalone", path).stdout
    path = script("tool.amldask.nodes = 9\ntool.amldask.spot = true")
    write("amldask.yaml", "limits: {nodes: 8}")
    assert "9 nodes would pass" in task("run", path, "--backend", "local", code=1).stderr
    assert not laptop.jobs


def test_the_example_runs_on_serverless_nodes_from_a_python_that_has_only_amldask(laptop, monkeypatch):  # noqa: F811
    need(disks_allowed(), "this user may not make a mount namespace")
    declared = re.search(r"(?s)\ndependencies = \[(.*?)\n\]", (ROOT / "pyproject.toml").read_text())[1]
    python = linked(resolve(re.findall('"(.*)"', declared), sys.path)) / "bin" / "python"
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{ROOT}")
    shutil.copy(ROOT / "examples/one_file.py", ".")
    write("amldask.yaml", "environment: here")

    done = subprocess.run([python, "-m", "amldask", "submit", "one_file.py"], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "Pi is about 3.14.\n"), done.stderr
    assert [path.read_text() for path in Path("amldask-results").glob("*/pi.txt")] == ["3.14\n"]
    (job,) = laptop.jobs.values()
    assert (job.cluster, job.count) == (None, 2)
    assert "numpy>=2" in job.environment["condaFile"]
    assert "2 nodes x 1 process, on Standard_D2ds_v4" in done.stderr
    assert "\x1b" not in done.stderr and "Uploading" not in done.stderr
