import gc
import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests import guard
from tests.forked import ForkedCli, Zygote, forking_schedulers
from tests.standin import StandIn
from tests.support import FOREIGN, Cli, commit, own_processes, seeds_of_commit

ISOLATED = guard.install()

#: Dask's profiler and its clock wake each process 150 times a second, which is most of what a waiting one
#: costs, and NumPy would start a thread for each core.
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__DISK": "False",
    "OPENBLAS_NUM_THREADS": "1",
}
os.environ.update(QUIET)
gc.set_threshold(20_000)  # Looking for garbage at every 700 objects takes a fifth of the imports' time.
#: What a Nanny leaves in its process. A fixed seed would hide keys that differ between processes.
FROM_A_NANNY = ("PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_")
# A shell's background job ignores Ctrl-C, and nohup a hang-up. So would every process that a test signals.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

#: These start first, and the quick ones last so that no process is left alone with a long test.
SLOW = (
    "test_faults",
    "test_rehearse",
    "test_docs",
    "test_adaptive",
    "test_main_job",
    "test_enforced",
    "test_limits",
    "test_hung",
    "test_tls",
)


#: The tests whose seeds come from the commit.
SEEDED = ("test_the_same_answer_as_in_one_process", "test_after_any_sequence")
#: How many of the other slow tests each commit picks.
PICKED = 2
#: Tests that start no cluster are in these files, and use none of the fixtures that run commands.
QUICK = (
    "binding",
    "decide",
    "files",
    "guard",
    "package",
    "policy",
    "pools",
    "progress",
    "remember",
    "render",
    "settings",
    "software",
    "stored",
)


def pytest_configure(config):
    if os.environ.get("CI") and hasattr(config, "workerinput"):
        # Linux shares the cores out by session, and each node and scheduler has its own. In one session, all
        # the stand-ins together would get a single share. Elsewhere, Ctrl-C has to reach this process.
        os.setsid()
    config.addinivalue_line("markers", "quick: starts no cluster; together these take under a minute")
    config.addinivalue_line(
        "markers", "slow: further seeds, cases or examples, which scripts/test leaves out by default"
    )
    config.addinivalue_line("markers", "picked: a slow test that runs by default at this commit")
    config.addinivalue_line("markers", "shared_folder: the stand-in's nodes see this test's tmp_path")


def is_seeded(test):
    return any(name in test.nodeid for name in SEEDED)


def pick_slow_tests(items):
    """So that over time CI runs them all."""
    slow = {item.nodeid: item for item in items if item.get_closest_marker("slow") and not is_seeded(item)}
    for name in seeds_of_commit(sorted(slow), min(PICKED, len(slow))):
        slow[name].add_marker("picked")


def turn(item):
    is_long = item.path.stem in SLOW or item.get_closest_marker("slow")
    return 0 if is_long else 2 if item.get_closest_marker("quick") else 1


def pytest_terminal_summary(terminalreporter):
    reports = [report for kind in ("passed", "failed") for report in terminalreporter.stats.get(kind, ())]
    seeded = sorted(report.nodeid for report in reports if "picked" in report.keywords or is_seeded(report))
    if seeded:
        terminalreporter.write_line(f"Seeds, from TEST_COMMIT={commit()}:")
        terminalreporter.write_line("\n".join(seeded))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    pick_slow_tests(items)
    for item in items:
        commands = {"task", "cli", "azure"} & set(item.fixturenames)
        if item.path.stem.removeprefix("test_") in QUICK and not commands:
            item.add_marker("quick")
    items.sort(key=turn)


def pytest_collection_finish():
    gc.freeze()  # So that no collection of garbage walks the modules that the tests have imported.


@pytest.fixture(autouse=True)
def private_machine(tmp_path, monkeypatch):
    """Gives each test its own home, state and folder, and fails it if anything tried to dial out."""
    for name in list(os.environ):
        if name.startswith((*FOREIGN, *FROM_A_NANNY, "MLFLOW_")) and name not in QUIET:
            monkeypatch.delenv(name)
    for name in ("home", "work", "guard"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AMLDASK_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GUARD_LOG", str(refusals := tmp_path / "guard" / "refused.log"))
    monkeypatch.chdir(tmp_path / "work")
    yield
    if dask := sys.modules.get("dask"):  # It leaves this set when clients close out of order.
        dask.config.config.pop("scheduler", None)
    for process in own_processes():
        if not is_multiprocessing_helper(process):
            with suppress(psutil.Error):
                process.kill()
    assert not refusals.exists(), refusals.read_text()


def is_multiprocessing_helper(process):
    """Python keeps one resource tracker for this whole process, whichever test first needed it."""
    with suppress(psutil.Error):
        return process.ppid() == os.getpid() and "multiprocessing." in " ".join(process.cmdline())


@pytest.fixture
def quick_polls(monkeypatch):
    """For what this process itself asks of the stand-in."""
    monkeypatch.setattr("amldask.backends.azure.backend.AzureBackend.poll_interval", 0.2)


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture(scope="session")
def zygote(tmp_path_factory):
    with Zygote(tmp_path_factory.mktemp("zygote")) as running:
        yield running


@pytest.fixture
def task(zygote, monkeypatch):
    """Like `cli`, but each command's process is forked from one that has done the slow imports."""
    forked = ForkedCli(zygote)
    monkeypatch.setattr(
        "amldask.store.files.start_detached", forking_schedulers(zygote.socket, zygote.variables)
    )
    yield forked
    forked.kill_all()


@pytest.fixture
def azure(private_machine, tmp_path, monkeypatch, request):
    """The stand-in, with this process and its children set up as on the workspace's ComputeInstance."""
    standin = StandIn(tmp_path / "azure")
    if request.node.get_closest_marker("shared_folder"):
        standin.shared_folders.append(tmp_path)
    for name, value in standin.variables().items():
        monkeypatch.setenv(name, value)
    yield standin
    standin.close()
