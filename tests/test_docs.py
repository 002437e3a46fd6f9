"""The docs' commands run, their links lead somewhere, and the reference is what the code says."""

import os
import re
import runpy
import shlex
import shutil
import sys
from subprocess import run

import pytest

from amldask.cli.tasks import namespace
from tests.support import BIN, ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def steps(text, programs):
    """The lines of its shell blocks that call amldask, and if asked, its whole Python programs."""
    found = []
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", text):
        if language == "sh":
            lines = block.replace("\\\n", "").splitlines()
            words = (shlex.split(line.partition(" > ")[0], comments=True) for line in lines)
            found += [each for each in words if each[:1] in (["amldask"], ["scripts/rehearse"])]
        elif programs and "AMLCluster" in block:
            found.append([sys.executable, "-c", block])
    return found


#: A page runs from top to bottom, and the guide a section at a time.
PARTS = {page.name: steps(page.read_text(), False) for page in PAGES if page.stem != "guide"}
for section in (ROOT / "docs" / "guide.md").read_text().split("\n## "):
    PARTS["guide.md: " + section.partition("\n")[0]] = steps(section, True)


@pytest.mark.parametrize("part", [part for part in PARTS if PARTS[part]])
def test_its_commands_run(part, azure, task, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    os.symlink(ROOT / "scripts", "scripts")
    write("analysis.py", "import amldask; assert amldask.connect().submit(abs, -1).result() == 1")
    write(".amlignore", "examples\nscripts")
    azure.node_variables["CUDA_VISIBLE_DEVICES"], azure.anaconda_refuses = "0", True
    monkeypatch.setenv("AMLDASK_CONFIG", str(write("small.yaml", "pools: {cpu: {nthreads: 8}}").absolute()))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for words in PARTS[part]:
        if words[0] == "amldask":
            output = task(*words[1:]).stdout
            assert "matches pandas" in output or not {"run", "examples/flights.py"} <= set(words)
        else:
            assert "go on billing" not in task.checked(run(words, capture_output=True, text=True), 0).stderr
    if not part.startswith("guide.md"):
        task("down", "--all")
    assert azure.live_jobs() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_tasks_and_flags_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for name, rest in re.findall(r"`amldask ([a-z][\w-]*)([^`]*)`", text):
        known = {f"--{each.names[0]}" for each in namespace.tasks[name].get_arguments()}
        assert set(re.findall(r"--[a-z][\w-]*", rest)) <= known, (name, rest)


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/reference.py"
