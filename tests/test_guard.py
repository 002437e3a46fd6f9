import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.conftest import ISOLATED
from tests.needs import need


def test_a_child_process_is_refused_and_the_attempt_is_noted():
    # Raising the audit event by hand shows the hook at work without opening any socket.
    code = "import sys; sys.audit('socket.connect', None, ('203.0.113.1', 80))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "the test guard forbids reaching 203.0.113.1" in child.stderr
    log = Path(os.environ["GUARD_LOG"])
    assert "203.0.113.1" in log.read_text()
    log.unlink()


def test_loopback_works():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        assert server.accept()[1][0] == "127.0.0.1"


def test_the_namespace_has_no_route_out():
    need(ISOLATED, "this system does not allow network namespaces")
    assert Path("/proc/thread-self/net/route").read_text().splitlines()[1:] == []
