"""Draws the manual's picture of a report, from a run on the stand-in.

python -m scripts.picture
"""

from pathlib import Path

from benchmarks import setting
from tests import guard
from tests.browser import RENDERED, chromium
from tests.support import ROOT, Cli, until, write

ANALYSIS = """
import time, amldask, numpy
def step(seconds):
    time.sleep(seconds)
    return numpy.ones(2_000_000)
client = amldask.connect()
held = client.map(step, [1 + n / 100 for n in range(30)])
client.gather(client.map(len, held))
del held
open("halfway", "w").close()
client.gather(client.map(len, client.map(step, [2 + n / 100 for n in range(6)])))
time.sleep(8)
client.gather(client.map(len, client.map(step, [1.5 + n / 100 for n in range(24)])))
"""


def draw_report():
    with setting.private_machine(azure=True) as azure:
        azure.run_jobs, azure.queue_delay, cli = True, 3, Cli()
        flags = ("--nodes", 2, "--nworkers", 1, "--nthreads", 2, "--memory-limit", "1GiB")
        script = write("analysis.py", ANALYSIS)
        running = cli.start("run", script, "--session", "analysis", "--budget", "0.005USD", *flags)
        until(Path("halfway").exists)
        azure.live_jobs()[0].evict()
        running.communicate()
        cli("report")
        picture = f"--screenshot={ROOT / 'docs' / 'images' / 'report.png'}"
        with chromium(*RENDERED, picture, "--window-size=1000,1120", "analysis.html") as browser:
            browser.wait(120)


if __name__ == "__main__":
    guard.install()
    draw_report()
