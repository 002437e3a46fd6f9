"""A node's boot and its last words. CI runs these on the oldest and the newest Python too."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml
from distributed import Client

from amldask.control import tls
from amldask.jobs.render import render_job
from amldask.model.session import SchedulerRecord
from amldask.node.host import claim_port
from amldask.node.messages import EXIT_MARK
from amldask.node.prepare import Stop
from amldask.session.builder import Machines, build
from amldask.settings import load_settings
from tests.support import BREAKS_SET_UP, free_port, plain_scheduler


def boot(address, deadline=None, **given):
    """Runs a rendered job's command, as a node does."""
    settings = load_settings(nworkers=1, tls="off", **given)
    spec = build(settings, "s", SchedulerRecord(address=address), Machines(gpu=False), deadline=deadline)
    job = yaml.safe_load(render_job(spec))
    variables = os.environ | job["environment_variables"] | {"AMLDASK_NODE_PYTHON": sys.executable}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["sh", "-c", job["command"]], env=variables, text=True, **pipes)


def last_words(node):
    lines = node.communicate()[0].splitlines()
    (index,) = [index for index, line in enumerate(lines) if line.startswith(EXIT_MARK)]
    said = json.loads(lines[index].removeprefix(EXIT_MARK))
    assert lines[index + 1].endswith(said["detail"]) and said["format"] == 1
    assert said["code"] == node.returncode
    return said["code"], said["reason"]


def test_workers_are_forked_from_the_launcher_which_says_that_it_was_signalled():
    node = boot(address := plain_scheduler())
    with Client(address) as client:
        server = psutil.Process(client.submit(os.getppid).result(timeout=90))
        assert server.ppid() == node.pid and server.cmdline() == psutil.Process(node.pid).cmdline()
        assert client.submit(lambda: "amldask_node.launcher" in sys.modules).result()
    node.send_signal(signal.SIGTERM)
    assert last_words(node) == (0, "signal")


@pytest.mark.parametrize(
    "given, expected",
    [
        ({"deadline": time.time()}, (0, "lifetime")),
        ({"prologue": ["printf unfinished", "(exit 3)"]}, (3, "failure")),
        ({"pip": ["absent==1"]}, (1, "failure")),
        ({"death_timeout": 1}, (1, "scheduler")),
    ],
)
def test_a_node_that_ends_gives_its_reason_as_data(given, expected):
    assert last_words(boot(f"tcp://127.0.0.1:{free_port()}", **given)) == expected


def test_jobs_that_share_a_machine_choose_different_ports_before_either_listens():
    with socket.create_server(("127.0.0.1", 0)) as foreign:
        last = foreign.getsockname()[1]
        ports = range(last, last - 16, -1)
        first, claim = claim_port("127.0.0.1", ports)
        second, other = claim_port("127.0.0.1", ports)
        with claim, other:
            assert last > first > second
            with pytest.raises(Stop, match="all taken"):
                claim_port("127.0.0.1", range(last, second - 1, -1))
        port, again = claim_port("127.0.0.1", ports)
        with again:
            assert port == first


def test_a_broken_tls_connection_breaks_no_other(tmp_path):
    """It can fail only with OpenSSL 3.2 or later, which the Pythons from conda-forge have."""
    (key := tmp_path / "key.pem").write_text(tls.new_key())
    security = tls.security(key)
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]

    def connected():
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            theirs = thread.submit(client.wrap_socket, socket.create_connection(listener.getsockname()))
            return server.wrap_socket(listener.accept()[0], server_side=True), theirs.result()

    (sound, living), (broken, dying) = connected(), connected()
    with sound, living, broken:
        dying.close()
        with pytest.raises(OSError):
            while True:
                broken.send(b"x")
        sound.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            sound.recv(1)


#: A nanny's preload. As on a busy machine, a worker has exited before its nanny goes on from terminating it.
LATE_NANNY = """
from contextlib import suppress
from distributed.process import AsyncProcess

async def terminate(process, usual=AsyncProcess.terminate):
    await usual(process)
    with suppress(ValueError):  # It is closed once it has exited.
        await process.join()

AsyncProcess.terminate = terminate
"""


@pytest.mark.parametrize(
    "method, nanny", [("forkserver", [LATE_NANNY]), ("spawn", [])], ids=["late", "spawn"]
)
def test_a_node_whose_workers_cannot_be_set_up_fails_with_the_error(monkeypatch, method, nanny):
    monkeypatch.setenv("DASK_DISTRIBUTED__NANNY__PRELOAD", repr(nanny))
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", repr([BREAKS_SET_UP]))
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD", method)
    node = boot(plain_scheduler(), deadline=time.time() + 45)

    said = json.loads(node.communicate()[0].rpartition(EXIT_MARK)[2].partition("\n")[0])

    assert (node.returncode, said["code"], said["reason"]) == (1, 1, "failure")
    assert "set-up failed with KeyError('dashboard')" in said["detail"]
