"""Runs a command on a disk of its own: `container.py PLAN COMMAND...`, with the plan as JSON.

It sees the system's folders, read-only, and what the plan names.
"""

import ctypes
import json
import os
import sys

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 1, 32, 4096, 16384, 1 << 18
#: nosuid, nodev and noexec, which only the real root may take off a mount.
LOCKED = 14
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")


def call(name, *arguments):
    encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*encoded):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def bind(source, target, writable):
    os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        open(target, "w").close()
    call("mount", source, target, None, BIND | RECURSIVE, None)
    if not writable:
        call(
            "mount", None, target, None, REMOUNT | BIND | READ_ONLY | os.statvfs(target).f_flag & LOCKED, None
        )


def mount_served(device, target, writable):
    """Mounts a FUSE device. Only its server may keep it open, so that the server's end is the mount's."""
    os.makedirs(target, exist_ok=True)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
    call("mount", "datastore", target, "fuse", 0 if writable else READ_ONLY, options)
    os.close(device)


def enter(root, folder, binds, served, hidden, shared_memory):
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    call("mount", None, "/", None, RECURSIVE | PRIVATE, None)
    for path in filter(os.path.exists, SYSTEM):
        bind(path, root + path, False)
    for path in ("/dev", "/proc", "/sys"):
        bind(path, root + path, True)
    call("mount", "tmpfs", root + "/dev/shm", "tmpfs", 0, f"size={shared_memory}")
    for source, target, writable in binds:
        bind(source, root + target, writable)
    for device, target, writable in served:
        mount_served(device, root + target, writable)
    for path in filter(os.path.isdir, (root + each for each in hidden)):
        call("mount", "tmpfs", path, "tmpfs", READ_ONLY, None)
    os.chroot(root)
    os.chdir(folder)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
