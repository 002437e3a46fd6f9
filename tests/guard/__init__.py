"""Keeps tests and benchmarks, and every process that they start, off the network.

Two layers: a network namespace with nothing but loopback, where the system allows one, and an audit hook
in every Python process (`sitecustomize.py`), which also notes each attempt.
"""

import ctypes
import fcntl
import os
import runpy
import socket
import struct
import sys
from pathlib import Path

HERE = Path(__file__).parent
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def enter_namespace():
    """Moves this thread, and all that it starts, to a new network namespace. False if not allowed."""
    if sys.platform != "linux":
        return False
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    user, group = os.geteuid(), os.getegid()
    if unshare(CLONE_NEWNET) != 0:
        restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        if restricted.exists() and restricted.read_text().strip() == "1":
            return False  # The call would succeed and leave a namespace whose loopback cannot be raised.
        if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return False
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    return True


def install():
    """Turns both layers on. Returns whether the namespace could be made."""
    isolated = enter_namespace()
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if str(HERE) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), *paths])
        runpy.run_path(str(HERE / "sitecustomize.py"))["forbid_network"]()
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            del os.environ[name]
    return isolated
