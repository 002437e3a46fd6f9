"""A job's mounts: their faults, and the processes that serve those which a bind mount would flatter."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from tests.standin import mount_server, storage
from tests.standin.server import setup

CACHE_VARIABLE = "DATASET_MOUNT_ATTRIBUTE_CACHE_TTL"
#: Seconds.
FOR_EVER = 10**8
UNMOUNT_WAIT = 30


@setup
def switches(azure):
    """A job reads these as it starts, and they hold for all its mounts."""
    #: Seconds until storage has what a node wrote and closed, renamed or deleted: any file, and one above
    #: 4 MiB. A job that ends by itself delivers what is due within 30 s. Any other loses all that is unsent.
    azure.mount_write_delay = 0
    azure.mount_large_write_delay = 0
    #: When true, a name that a node found missing stays so, until that node makes it.
    azure.mount_caches_missing = False
    azure.mount_refuses_renames = False
    #: Names of datastores. A job that mounts one fails before its command starts.
    azure.refused_datastores = set()


class MountRefused(Exception):
    """Its text is the job's error."""


class Mounts:
    """Those of one start of a job, on all its nodes."""

    def __init__(self, azure, definition):
        self.azure = azure
        self.definition = definition
        self.refused = set(azure.refused_datastores)
        milliseconds = (definition.get("environmentVariables") or {}).get(CACHE_VARIABLE)
        self.faults = {
            "cache_seconds": int(milliseconds) / 1000 if str(milliseconds).isdecimal() else FOR_EVER,
            "write_delay": azure.mount_write_delay,
            "large_write_delay": azure.mount_large_write_delay,
            "caches_missing": azure.mount_caches_missing,
            "refuses_renames": azure.mount_refuses_renames,
        }
        self.servers = []

    def check(self):
        """Raises for a datastore that cannot be mounted, as Azure does before it writes any user log."""
        for section in ("inputs", "outputs"):
            for name, given in (self.definition.get(section) or {}).items():
                datastore = storage.datastore_of(self.azure, given.get("uri") or "")
                if datastore in self.refused and given.get("mode", "Mount").endswith("Mount"):
                    raise MountRefused(
                        f"Failed to mount URI {given['uri']} for {name}: "
                        "Error Code: ScriptExecution.StreamAccess.Authentication. "
                        "Error Message: Authentication failed when trying to access the stream. "
                        "Make sure you have correct permissions set up."
                    )
                if datastore == storage.SHARE and not storage.share_folder().is_dir():
                    raise MountRefused(storage.not_found(given["uri"]))

    def differ_from_bind(self, writable):
        return any(self.faults.values()) if writable else self.faults["caches_missing"]

    def serve(self, source, parent):
        """Starts a server for the folder, and returns the device to mount, which the caller closes."""
        plan = self.faults | {"source": str(source), "staging": tempfile.mkdtemp(prefix="mount-", dir=parent)}
        device = os.open("/dev/fuse", os.O_RDWR)
        command = [sys.executable, "-I", "-S", mount_server.__file__, str(device), json.dumps(plan)]
        self.servers.append(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[device], env={}, start_new_session=True
            )
        )
        return device

    def freeze(self):
        """Stops every mount at once, so that the files which a killed node leaves open are not sent."""
        for server in self.servers:
            server.send_signal(signal.SIGSTOP)

    def end(self, flush):
        """Ends the servers, which also frees any process that waits for one."""
        for server in self.servers:
            if flush:
                with suppress(subprocess.TimeoutExpired):
                    server.communicate(f"{UNMOUNT_WAIT}\n".encode(), timeout=UNMOUNT_WAIT)
            server.kill()
            server.wait()
            server.stdin.close()
        self.servers = []
