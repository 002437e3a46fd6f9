"""`environment: here` and `sync`, with a scientific environment: python -m benchmarks.environment"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from amldask.node.archive import unpack
from benchmarks import setting
from benchmarks.peers import in_turn, timed
from tests.needs import TOOLS
from tests.support import ROOT

PACKAGES = ("pandas", "pyarrow", "scipy", "xarray", "zarr", "flox", "netcdf4", "matplotlib", "scikit-learn")
SMALL = "tabulate"
WHEELS, PREFIX = TOOLS / "science-wheels", (TOOLS / "science").resolve()
PYTHON = PREFIX / "bin" / "python"
OFFLINE = ("install", "--quiet", "--disable-pip-version-check", "--no-index", "--find-links", WHEELS)
PACK = """
import pathlib, sys
from amldask.software.copy.archive import Contents
contents = Contents()
size = contents.pack(pathlib.Path(sys.argv[1]), lambda done: None)[1]
# Not ru_maxrss, which starts at the parent's peak.
print(contents.bytes, size, int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024)
"""


def install(prefix):
    subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
    return timed(prefix / "bin" / "pip", *OFFLINE, "amldask", *PACKAGES)


def amldask(*words):
    return timed(PYTHON, "-m", "amldask", *words)


def row(work, ours, theirs, target):
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"| {work} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f}x | {target} |", flush=True)


def packing(times):
    """Further copies of the packages are hard links, which are read and packed like any file."""
    (site,) = PREFIX.glob("lib/*/site-packages")
    for number in range(times - 1):
        shutil.copytree(site, PREFIX / "copies" / str(number), copy_function=os.link)
    try:
        with setting.private_machine():
            said = subprocess.check_output([PYTHON, "-c", PACK, "archive"], text=True)
    finally:
        shutil.rmtree(PREFIX / "copies", ignore_errors=True)
    print(
        "Packing {:,.0f} MB to {:,.0f} MB took {:.0f} MB of memory.".format(
            *(int(n) / 1e6 for n in said.split())
        )
    )


def session(pip_seconds):
    with setting.private_machine(azure=True) as azure:
        amldask("scheduler-up")

        def pool_up(*flags):
            amldask("down", "--keep-scheduler")
            return amldask("pool-up", "--no-wait", *flags)

        first = pool_up("--environment", "here")
        (archive,), uploads = azure.storage.glob("*/amldask/environments/*"), len(azure.seen("PUT", "zst"))
        copied, built = in_turn(5, lambda: pool_up("--environment", "here"), pool_up)
        assert len(azure.seen("PUT", "zst")) == uploads
        row("`pool-up`, unchanged, beside one with an image", copied, built, "1.3x, and no upload")

        unpacked = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                unpack(str(archive), archive.name.partition(".")[0], folder)
                unpacked.append(time.perf_counter() - began)
        row("a node's unpack, beside `pip install`", unpacked, [pip_seconds], "0.25x")

        azure.run_jobs, synced = True, []
        amldask("down", "--keep-scheduler")
        amldask("pool-up", "--environment", "here", "--nworkers", 1)
        for _ in range(3):
            timed(PYTHON, "-m", "pip", *OFFLINE, SMALL)
            size = sum(path.stat().st_size for path in PREFIX.glob(f"lib/*/*/{SMALL}*/*") if path.is_file())
            synced.append(amldask("sync"))
            timed(PYTHON, "-m", "pip", "uninstall", "--yes", SMALL)
            amldask("sync")
        sent = max(path.stat().st_size for path in Path("state").rglob("*.zst"))
        row("`sync`, beside the first pack and upload", synced, [first - statistics.median(built)], "0.1x")
        print(f"`sync` sent {sent:,} bytes for a package of {size:,}.")


def main():
    wanted = [ROOT, *PACKAGES, SMALL]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", WHEELS, *wanted], check=True
    )
    setting.isolate()
    print("| Work | amldask | Beside | Ratio | At most |\n|-|-|-|-|-|")
    session(install(PREFIX))
    packing(1), packing(10)


if __name__ == "__main__":
    main()
