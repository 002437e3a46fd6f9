"""The memory and time that `amldask download` takes, from the stand-in.

    python -m benchmarks.download [one] [some] [many]

It needs 4 GB of disk, and exits 1 if a file is wrong or missing.
"""

import filecmp
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import setting
from benchmarks.keeping import row
from tests import guard
from tests.standin import artifacts
from tests.support import BIN

TOTAL = 2 * 10**9
BLOCK = 200_000
FILES = {"one": 1, "some": 100, "many": 10_000}
#: Runs a command and prints its peak memory in KiB. A child of this large process would start at our peak.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def fill(folder, count):
    folder.mkdir(parents=True)
    names = [f"part-{number}" for number in range(count)]
    for name in names:
        with open(folder / name, "wb") as file:
            for _ in range(TOTAL // count // BLOCK):
                file.write(os.urandom(BLOCK))
    return names


def download(count):
    with setting.private_machine(azure=True) as azure:
        stored = artifacts.folder_of(azure.add_job("job"))
        names = fill(stored, count)
        command = [BIN / "amldask", "download", "--session", "job", "--output", "here"]
        began = time.monotonic()
        peak = int(subprocess.check_output([sys.executable, "-c", MEASURED, *command])) * 1024 / 1e6
        seconds = time.monotonic() - began
        alike, _, _ = filecmp.cmpfiles(stored, Path("here/outputs"), names, shallow=False)
        assert alike == names, "A file is wrong or missing."
    work = f"peak memory of `download`, 2 GB in {count:,} file{'s' if count > 1 else ''}"
    row(work, f"{peak:.0f} MB, in {seconds:.0f} s", "under 200 MB", peak < 200)


if __name__ == "__main__":
    guard.install()
    for part in sys.argv[1:] or FILES:
        download(FILES[part])
