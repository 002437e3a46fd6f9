"""What every benchmark runs in: compiled bytecode, no network, and state of its own."""

import compileall
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from tests import guard
from tests.needs import TOOLS
from tests.standin import StandIn
from tests.support import ROOT, own_processes

PEERS = TOOLS / "peers" / "bin"
#: The peers get the same of these as we have, since Dask imports them where it finds them.
SHARED = ("dask", "distributed", "azure-ai-ml", "numpy", "pandas", "pyarrow")


def install_peers():
    wanted = ["amlhpc==0.7.0", "dask-jobqueue", *(f"{name}=={version(name)}" for name in SHARED)]
    stamp = PEERS.parent / "installed"
    contents = str([sys.version, *wanted])
    if not stamp.exists() or stamp.read_text() != contents:
        subprocess.run([sys.executable, "-m", "venv", "--clear", PEERS.parent], check=True)
        subprocess.run([PEERS / "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(contents)


def isolate():
    for folder in (ROOT / "amldask", ROOT / "tests" / "guard", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2, workers=0)
    guard.install()


@contextmanager
def private_machine(azure=False):
    """Yields the stand-in, if asked for, and afterwards ends every process that was started inside."""
    before, here = dict(os.environ), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(HOME=folder, AMLDASK_HOME=f"{folder}/state", GUARD_LOG=f"{folder}/refused.log")
        standin = StandIn(Path(folder, "azure")) if azure else None
        if standin:
            standin.delay, standin.cancel_delay, standin.run_jobs = 0.05, 0.3, False
            os.environ.update(standin.variables())
        try:
            yield standin
        finally:
            for process in own_processes():
                with suppress(psutil.Error):
                    process.kill()
            if standin:
                standin.close()
            os.chdir(here)
            os.environ.clear()
            os.environ.update(before)
