"""scripts/rehearse, and what must run under it: the examples and the trial for real workspaces."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import need
from tests.standin.images import linked, resolve
from tests.standin.nodes import disks_allowed
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE
from tests.support import BIN, ROOT, own_processes, until, write

TRIAL = ROOT / "scripts" / "try-on-azure"


@pytest.fixture(autouse=True)
def activated(private_machine, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")


def rehearse(*command, code=0):
    done = subprocess.run([ROOT / "scripts" / "rehearse", *map(str, command)], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    until(lambda: not own_processes())
    return done


def test_it_exits_as_the_command_did_and_needs_only_amldasks_dependencies(monkeypatch):
    declared = re.search(r"(?s)\ndependencies = \[(.*?)\n\]", (ROOT / "pyproject.toml").read_text())[1]
    plain = linked(resolve(re.findall('"(.*)"', declared), sys.path))
    monkeypatch.setenv("PATH", f"{plain}/bin:/usr/bin:/bin")
    write("tests.py", "raise SystemExit('a file of the working folder was imported')")

    assert rehearse("python", "-c", "import pytest", code=1).stderr.endswith("named 'pytest'\n")
    assert rehearse("sh", "-c", "echo $CI_WORKSPACE; exit 7", code=7).stdout == WORKSPACE + "\n"
    rehearse("sh", "-c", "kill $$", code=143)
    assert "Cannot run absent" in rehearse("absent", code=127).stderr
    assert "usage" in rehearse(code=2).stderr
    monkeypatch.setenv("PATH", f"{linked({})}/bin:/usr/bin:/bin")
    assert "Activate the environment that has amldask" in rehearse("true", code=1).stderr


def test_it_shows_a_missing_package_and_a_local_path_and_leaves_real_sessions_alone(task, monkeypatch):
    need(disks_allowed(), "this user may not make a mount namespace")
    real = task.json("scheduler-up")["session"]
    write(
        "amldask.yaml", "workspace: real\ncredential: cli\nmounts: {/rain: azureml://datastores/s/paths/rain}"
    )
    write("samples/s/rain/today.txt", "wet")
    monkeypatch.setenv("REHEARSE_DATA", "samples")
    script = """
        import amldask, pathlib
        client, here = amldask.connect(), pathlib.Path("amldask.yaml").absolute()
        print(client.submit(pathlib.Path("/rain/today.txt").read_text).result())
        for work in (lambda: __import__("rich"), here.read_text):
            print(type(client.submit(work).exception()).__name__)
    """
    steps = f"amldask pool-up --nworkers 1 && python {write('script.py', script)}"

    done = subprocess.run([ROOT / "scripts" / "rehearse", "sh", "-c", steps], capture_output=True, text=True)

    assert done.stdout.splitlines()[-3:] == ["wet", "ModuleNotFoundError", "RuntimeError"], done.stderr
    assert "these jobs would go on billing" in done.stderr
    Path("amldask.yaml").unlink()
    (session,) = task.json("status")["sessions"]
    assert (session["session"], session["pools"]) == (real, [])
    until(lambda: len(own_processes()) == 1)


@pytest.mark.slow
def test_the_reduction_grows_to_two_nodes_and_back_losing_nothing():
    done = rehearse("python", ROOT / "examples" / "reduction.py")
    assert done.stdout.splitlines() == [
        "Sum: 499500; the leaves add up to 499500.",
        "Nodes: 1 -> 2 -> 1.",
        "Tasks: 999, of which 0 ran twice.",
    ], done.stderr
    assert "go on billing" not in done.stderr


@pytest.mark.slow
def test_the_evaluations_run():
    steps = 'amldask pool-up --session s --nworkers 2; python "$0/evaluations.py" s'
    assert "4 of 6 patterns gave a" in rehearse("sh", "-ec", steps, ROOT / "examples").stdout


@pytest.mark.slow
def test_the_trial_is_opt_in_checks_on_the_smallest_nodes_and_names_nothing(azure):
    assert subprocess.run([TRIAL], capture_output=True).returncode == 2 and not azure.requests
    azure.computes = dict(reversed(azure.computes.items()))

    done = subprocess.run(
        [TRIAL, "--yes", "--nworkers", "1", "--watch", "3"], stdout=subprocess.PIPE, text=True
    )

    job, serverless = azure.jobs.values()
    assert (serverless.cluster, serverless.status) == (None, "Completed")
    assert (done.returncode, job.cluster, job.count, azure.live_jobs()) == (0, "cpu", 2, [])
    assert done.stdout.count("| yes |") >= 17 and "not reached" not in done.stdout
    private = (SUBSCRIPTION, GROUP, WORKSPACE, job.name, "trial-", "127.0.0.1", "login", *azure.tokens)
    assert [text for text in private if text in done.stdout] == []


@pytest.mark.slow
def test_a_trial_that_fails_still_tears_down_and_prints_its_table(azure):
    done = subprocess.run([TRIAL, "--yes", "--pip", "absent==1"], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "run the command and join | NO |" in done.stdout
    assert "`down` leaves no job | yes" in done.stdout and len(azure.jobs) == 1 and azure.live_jobs() == []
