"""amldask as installed outside the checkout. scripts/check-wheel makes that environment and runs this."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, own_processes, until, write

INSTALLED = Path(os.environ["INSTALLED_BIN"])


def test_it_runs_a_script_and_finds_its_templates(azure, cli, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    where = subprocess.check_output([INSTALLED / "python", "-c", "import amldask; print(amldask.__file__)"])
    assert where.startswith(bytes(INSTALLED.parent))
    amldask = {"program": INSTALLED / "amldask"}
    script = write("job.py", "import amldask; print(amldask.connect().submit(abs, -7).result())")

    assert cli("run", script, "--backend", "local", "--nworkers", 1, **amldask).stdout == "7\n"
    assert "type: command" in cli("render", "--scheduler", "tcp://10.0.1.4:8786", **amldask).stdout
    assert cli.json("deploy-network", "--what-if", **amldask)["changes"]
    until(lambda: not own_processes())


@pytest.mark.skipif(not os.environ["INSTALLED_EXAMPLES"], reason="the examples' packages are not installed")
def test_it_runs_the_flights_on_two_nodes(azure, cli):
    script = shutil.copy(ROOT / "examples" / "flights.py", "flights.py")
    done = cli("run", script, "--nodes", 2, "--nworkers", 1, program=INSTALLED / "amldask")
    assert "matches pandas" in done.stdout and azure.jobs and not azure.live_jobs()
