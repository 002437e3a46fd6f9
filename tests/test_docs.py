"""The docs' examples run and print what they show, their links work, and the reference is current."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from amldask.cli.tasks import namespace
from amldask.session import LOCAL_NOTICE
from tests.support import BIN, ROOT, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
#: `test_header.py` runs the files that these two show.
ELSEWHERE = ("one-file", "schedule")
GUIDES = [page for page in sorted((ROOT / "docs/guides").glob("*.md")) if page.stem not in ELSEWHERE]
RUN = [
    ROOT / "README.md",
    ROOT / "docs/quickstart.md",
    *(pytest.param(page, marks=pytest.mark.slow) for page in GUIDES),
]
#: Commands that set the reader's machine up, or that need real Azure.
NOT_RUN = ("pip ", "python -m ", "source ", "read ", "az ")
PASSWORD = "correct horse"


def name_of(page):
    return str(page.relative_to(ROOT))


def pattern(line):
    """Of a line of output. Times, names, paths and sizes differ from run to run, and a script's do not."""
    if not re.search(r"[Ss]ession|Pool |job|kept|File |running|amldask-results", line):
        return re.escape(line)
    words = re.sub(r"/home/ada\S*/|\S*\d\S*", "\0", line).split()
    return r"\s+".join(re.escape(word).replace("\0", r"\S*").removesuffix("s") + "s?" for word in words)


@pytest.fixture
def reader(azure, task, monkeypatch):
    """Runs one of a guide's commands, on a workspace that has what the guides speak of."""
    os.symlink(ROOT / "scripts", "scripts")
    write(".amlignore", "scripts")
    write(azure.storage / "workspaceblobstore/stations/north.csv", "height\n1345\n20\n")
    azure.data_assets["stations", "1"] = "azureml://datastores/workspaceblobstore/paths/stations/"
    azure.node_variables["CUDA_VISIBLE_DEVICES"] = "0"
    monkeypatch.setenv("AMLDASK_NWORKERS", "1")
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")

    def run(command, shown):
        program, *words = shlex.split(command.replace("$DB_PASSWORD", PASSWORD))
        if program in ("amldask", "invoke"):
            done = task(*words, *["--backend", "local"] * (LOCAL_NOTICE in shown), code=None)
        else:
            done = subprocess.run([program, *words], capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert bool(done.returncode) == ("Error: " in shown), output
        assert PASSWORD not in output and "Loop is not running" not in output
        for line in shown.splitlines():
            assert line == "..." or re.search(pattern(line.strip()), output), f"{line}\nis not in:\n{output}"

    return run


@pytest.mark.parametrize("page", RUN, ids=name_of)
def test_a_guides_examples_run(page, azure, reader, monkeypatch, tmp_path):
    if page.stem == "mlflow":  # The stand-in has no MLflow.
        store = {"MLFLOW_TRACKING_URI": (tmp_path / "runs").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
        for name, value in {"AMLDASK_BACKEND": "local", "MLFLOW_DISABLE_TELEMETRY": "true", **store}.items():
            monkeypatch.setenv(name, value)
    if page.stem == "quickstart":  # A copy of this environment takes long to pack, and has its own tests.
        monkeypatch.setenv("AMLDASK_CONFIG", str(write("empty.yaml", "").absolute()))
    for language, block in re.findall(r"(?ms)^```(python|yaml|console)\n(.*?)^```", page.read_text()):
        if name := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(name[1]).write_text(block)
        elif language == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
                if not command.startswith(NOT_RUN):
                    reader(command, shown)
        else:
            assert language == "yaml", "A program's first line names its file."
    assert azure.live_jobs() == []


def test_the_example_notebook_runs(azure, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("AMLDASK_NWORKERS", "1")
    cells = json.loads((ROOT / "examples/explore.ipynb").read_text())["cells"]
    manager, kernel = start_new_kernel()
    shown = []
    try:
        for cell in [cell for cell in cells if cell["cell_type"] == "code"]:
            reply = kernel.execute_interactive("".join(cell["source"]), output_hook=shown.append, timeout=120)
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    text = str([message["content"].get("data") for message in shown])
    assert "336776" in text and re.search(r"EWR +15\.1", text) and azure.live_jobs() == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_its_links_tasks_and_flags_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
    for name, rest in re.findall(r"(?m)(?:`|^\$ |^)amldask ([a-z]+(?:-[a-z]+)?)( -[^`\n]*|`)", text):
        known = {f"--{argument.names[0]}" for argument in namespace.tasks[name].get_arguments()}
        assert set(re.findall(r"--[a-z][\w-]*", rest.partition(" -- ")[0])) <= known, (name, rest)


def test_the_manual_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = [page.relative_to(ROOT / "docs") for page in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f"({page})" not in index] == [Path("README.md")]


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/reference.py"


def test_help_says_where_to_start_and_lists_every_task_but_none_of_invokes_shell_flags():
    text = subprocess.check_output([sys.executable, "-m", "amldask", "--help"], text=True)
    listed = re.findall(r"(?m)^  (\S+)", text)
    assert listed[:2] == ["init", "run"]
    assert sorted(name for name in listed if not name.startswith("-")) == sorted(namespace.task_names)
    assert "--debug" in listed and "--dry" not in listed


def test_help_has_the_common_flags_first():
    for words in (["--help", "run"], ["run", "--help"]):
        text = subprocess.check_output([sys.executable, "-m", "amldask", *words], text=True)
        assert re.findall(r"(?m)^(\w[\w ]+):$", text)[:2] == ["Common", "Size"]
        assert re.findall(r"(?m)^  (\S+)", text)[:4] == ["SCRIPT", "--pool", "--nodes", "--session"]
