"""What the safe defaults cost: TLS, and a job's private file.

python -m benchmarks.defaults
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

from benchmarks import setting
from benchmarks.keeping import row, spread
from benchmarks.peers import paired, repeating
from tests.standin import jobs
from tests.support import ROOT

ROUNDS, PAST_JOBS = 5, 1000
#: The last release whose jobs carried the launcher in a variable.
BEFORE = "09e734b"


def flights():
    sides = (partial(repeating, "flights", "amldask", AMLDASK_TLS=tls) for tls in ("storage", "off"))
    secure, plain = paired(ROUNDS, *sides)
    ratio = median(secure) / median(plain)
    figure = f"{spread(secure)} against {spread(plain)}, {ratio:.2f}x"
    row("the flights example, beside `tls: off`", figure, "at most 1.1x", ratio <= 1.1)


def listed_bytes(path=None):
    """What Azure sends for one `status`, when a job of this amldask's stands for each past one."""
    with setting.private_machine(azure=True) as azure:
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [path, os.environ["PYTHONPATH"]]))
        }

        def run(*words):
            subprocess.run(
                [sys.executable, "-m", "amldask", *words], env=variables, check=True, capture_output=True
            )

        run("pool-up", "--no-wait"), run("down")
        (job,) = map(jobs.resource, azure.jobs.values())
        azure.history = lambda start, number: [
            job | {"name": f"job-{n}"} for n in range(start, min(start + number, PAST_JOBS))
        ]
        sizes, answer = [], azure.answer

        def counted(request):
            reply = answer(request)
            sizes.append(len(json.dumps(reply[1], default=str)))
            return reply

        azure.answer = counted
        run("status")
        return sum(sizes)


def status():
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", BEFORE, "amldask", "templates"])
        subprocess.run(["tar", "x", "-C", release], input=archive, check=True)
        now, before = listed_bytes(), listed_bytes(release)
    figure = f"{now / 1e6:.1f} MB against {before / 1e6:.1f} MB, {now / before:.2f}x"
    row(
        f"`status` among {PAST_JOBS:,} past jobs, beside {BEFORE}", figure, "at most 0.25x", now <= before / 4
    )


if __name__ == "__main__":
    setting.isolate()
    flights()
    status()
