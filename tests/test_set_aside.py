"""Dask's own settings end no worker and no scheduler behind amldask's limits."""

import json
from pathlib import Path

import dask.config
import pytest

from amldask import connect
from amldask.settings.dask_config import shared_dask_config
from amldask.settings.set_aside import notice
from amldask.store import files
from tests.support import write

ENDINGS = """
    distributed:
      worker: {lifetime: {duration: 1h, restart: true}, memory: {target: 0.31}}
      scheduler: {idle_timeout: 2h, no-workers-timeout: 3h}
"""
LOG_FILE = {
    "version": 1,
    "handlers": {"file": {"class": "logging.FileHandler", "filename": "logs/dask.log"}},
    "loggers": {"distributed": {"level": "INFO", "handlers": ["file"]}},
}
LOG_INI = """
    [loggers]
    keys = root
    [handlers]
    keys = file
    [formatters]
    keys =
    [logger_root]
    handlers = file
    [handler_file]
    class = FileHandler
    args = ("logs/dask.log",)
"""


def configure(**texts):
    Path("logs").mkdir()
    write("log.ini", LOG_INI)
    for name, text in texts.items():
        write(Path.home() / f".config/dask/{name}.yaml", text)


def in_force():
    with connect(security=False) as client:
        scheduler = client.run_on_scheduler(
            lambda dask_scheduler: (dask_scheduler.idle_timeout, dask_scheduler.no_workers_timeout)
        )
        (worker,) = client.run(
            lambda dask_worker: (dask_worker.lifetime, dask_worker.memory_manager.memory_target_fraction)
        ).values()
    return (*scheduler, *worker)


def test_a_local_pool_sets_aside_what_files_say_and_says_so_once(cli):
    configure(endings=ENDINGS, logs=json.dumps({"distributed": {"logging": LOG_FILE}}))

    said = cli("pool-up", "--nworkers", 1).stderr

    assert in_force() == (None, None, None, 0.31)
    (line,) = [line for line in said.splitlines() if "set aside" in line]
    for words in ("lifetime.duration (use --lifetime)", "idle-timeout (use --idle-timeout)", "no-workers"):
        assert words in line
    assert "distributed.logging (" in line and "memory" not in line
    (log,) = files.home().glob("sessions/*/scheduler.log")
    assert "Register worker" in log.read_text() and "is up" in log.read_text()


def test_a_pool_on_azure_sets_aside_variables_and_a_logging_file(azure, cli, monkeypatch):
    configure(logs="distributed: {logging-file-config: log.ini, worker: {memory: {target: 0.31}}}")
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__IDLE_TIMEOUT", "2h")
    write("amldask.yaml", "prologue: ['export DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT=3h']")
    lifetime = ("--env", "DASK_DISTRIBUTED__WORKER__LIFETIME__DURATION=1h")
    logging = ("--env", f"DASK_LOGGING={LOG_FILE}")

    said = cli("pool-up", "--nworkers", 1, *lifetime, *logging).stderr

    assert in_force() == (None, None, None, 0.31)
    (line,) = [line for line in said.splitlines() if "set aside" in line]
    for words in ("lifetime.duration", "idle-timeout", "no-workers-timeout", "logging-file-config"):
        assert words in line


def test_a_standalone_job_honours_only_the_wait_for_workers(cli):
    configure(endings=ENDINGS, logs=json.dumps({"logging": LOG_FILE}))
    script = """
        import amldask
        client = amldask.connect()
        print(*client.run(lambda dask_worker: dask_worker.lifetime).values())
        print(client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.idle_timeout))
        print(client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.no_workers_timeout))
    """
    done = cli("submit", write("a.py", script), "--nworkers", 1)
    assert done.stdout.split() == ["None", "None", "10800"]
    (line,) = [line for line in done.stderr.splitlines() if "set aside" in line]
    assert "lifetime.duration" in line and "no-workers-timeout" not in line


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"distributed.worker.lifetime.duration": "45s"}, "lifetime.duration"),
        ({"distributed.admin.pdb-on-err": True}, "pdb-on-err"),
        ({"logging": LOG_FILE}, ": logging ("),
        ({"logging": {"version": 1, "formatters": {"mine": {"()": "mine.Format"}}}}, ": logging ("),
        ({"logging": {"distributed": "debug"}, "distributed.scheduler.worker-ttl": "1h"}, None),
    ],
)
def test_what_is_set_in_python_is_named_and_stays_behind(changes, named):
    write("mine.py", "")
    before = shared_dask_config()
    with dask.config.set(changes):
        said = notice({}, [])
        assert (shared_dask_config() == before) == bool(named)
    assert named in said if named else said is None
