"""What a session cost: its closing line, its report, and the workspace's account of the same jobs."""

import json
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from amldask import AMLCluster, connect
from amldask.accounts.advice import advise, choose
from amldask.accounts.measured import Measured
from amldask.accounts.report import events, spend
from amldask.backends.base import Compute
from amldask.model.account import closing_line
from amldask.model.job import Job, Price
from amldask.store.task_times import TracedTask
from amldask.store.timeline import Load, Stretch
from tests.browser import RENDERED, chromium
from tests.support import session_status, until, warnings_sent, write

LINE = r"{}: [\dms]+, ([\d.]+) node-hours, {}, workers busy for (\d+)% of it\."
MARKUP = "<img src=x onerror=console.log(1)></script><b>"
#: Added to the page, it writes there what Bokeh has drawn.
PROBE = """<script>setTimeout(() => {
  const plots = Object.values(Bokeh.index.roots)[0].child_views;
  const drawn = plots.map(plot => [plot.model.title.text, plot.has_finished(), plot.frame.bbox.width]);
  document.title = "DRAWN " + JSON.stringify(drawn);
}, 5000)</script>"""


def test_a_sessions_line_report_and_usage_agree(azure, task):
    flags = ("--nodes", 2, "--nworkers", 1, "--nthreads", 1, "--budget", "1USD")
    (first,) = task.json("pool-up", "--session", "s", *flags)["jobs"]
    with connect() as client:
        azure.jobs[first].evict()
        until(lambda: len(azure.jobs) == 2)
        client.wait_for_workers(2)
        client.submit(time.sleep, 3, key=MARKUP).result()
        assert client.submit(exec, f"raise ValueError({MARKUP!r})", key=f"{MARKUP}-1").exception()
        assert re.match(r"amldask, session s at \d\d:\d\d:\d\d ", warnings_sent(client))
    assert "still running" in task("report", "--output", "-").stdout

    last = task("down").stderr.splitlines()[-1]

    hours, busy = map(float, re.fullmatch(LINE.format("Session s", r"about [\d.]+ USD"), last).groups())
    assert busy / 100 * hours * 3600 == pytest.approx(3, abs=1.5)
    history = task.json("status")["recent"][0]["history"]
    assert hours == pytest.approx(sum(job["node_hours"] for job in history), abs=0.006)
    (row,) = task.json("usage", "--by", "session")["rows"]
    assert (row["key"], row["jobs"], row["cost"]["currency"]) == ("s", 2, "USD")
    own = sum(job["node_hours"] for job in history)
    assert abs(row["node_hours"] - own) * 3600 / 2 < 2 * 5  # Two nodes in each job, and 5 s for each job.
    assert task.json("report")["output"] == "s.html"
    page = Path("s.html").read_text()
    write("probed.html", "").write_text(page.replace("</body>\n</html>", PROBE))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with chromium(*RENDERED, "--dump-dom", "--enable-logging=stderr", "probed.html", **pipes) as browser:
        shown, log = browser.communicate(timeout=180)
    drawn = json.loads(re.search("<title>DRAWN (.*?)</title>", shown)[1])
    assert len(drawn) == 4 and all(finished and width > 300 for _, finished, width in drawn)
    assert "Spend in USD, against the budget" in drawn[2]
    said = [line for line in log.splitlines() if "CONSOLE" in line and "source: chrome://" not in line]
    assert not [line for line in said if "setting log level" not in line]
    assert "<td>Eviction</td>" in shown and re.search(r"is 1 node of \w+ \(\w+\).*equally fast.* USD", shown)
    assert (
        shown.count("&lt;img src=x") >= 3
        and "<img" not in shown.rpartition("<body>")[2].partition("<script")[0]
    )


def test_run_and_close_end_with_the_line_of_what_they_added(task, capsys):
    with AMLCluster(session="s") as cluster:
        script = write("job.py", "import amldask, time; amldask.connect().submit(time.sleep, 1).result()")
        last = task("run", script, "--session", "s", "--nworkers", 1).stderr.splitlines()[-1]
        assert int(re.fullmatch(LINE.format("Pool cpu of session s", "no cost"), last)[2]) > 0
        assert "The run had ended" in session_status(task)["history"][0]["detail"]
        assert "no record of a session t. It has: s." in task("report", "--session", "t", code=1).stderr
        cluster.close()
    assert re.fullmatch(LINE.format("Session s", "no cost"), capsys.readouterr().err.splitlines()[-1])


def test_the_workers_of_anothers_tls_session_are_unknown(azure, task, monkeypatch):
    azure.run_jobs = False
    task("pool-up", "--tls", "--nodes", 2, "--no-wait")
    monkeypatch.setenv("AMLDASK_HOME", str(Path("another").absolute()))
    monkeypatch.setenv("AMLDASK_OWNER", "another")
    (pool,) = session_status(task, "--all-users")["pools"]
    assert (pool["nodes"], pool["nodes_joined"], pool["workers"]) == (2, None, None)
    assert re.search(r"unknown of 2 +unknown", task("status", "--all-users").stdout)


def job(start, end, nodes=1, busy=None, **more):
    hours, price = nodes * (end - start) / 3600, Price(2.0, "USD")
    times = {"submitted": start, "ended": end, "node_hours": hours, "busy_hours": busy}
    return Job(session="s", pool="cpu", nodes=nodes, **{"price": price, "reason": "user"} | times | more)


def test_the_figures_of_known_jobs():
    jobs = [job(0, 3600, 2, busy=1), job(1800, 5400, busy=0.5)]
    expected = "S: 1h30m, 3.00 node-hours, about 6.00 USD, workers busy for 50% of it."
    assert closing_line("S", jobs, 9000) == expected
    unknown = [*jobs, job(0, 3600, price=None)]
    assert closing_line("S", unknown, 9000).endswith("over 6.00 USD, busy share unknown.")
    assert spend(jobs, "USD", 9000) == ([0, 1800, 3600, 5400], pytest.approx([0, 2, 5, 6]))
    ends = [job(0, 60, reason="budget", detail="Spent."), job(0, 61, 2, reason="budget", detail="Spent.")]
    ends += [job(0, 99, reason="idle", slept=True), jobs[0]]
    assert [(each.kind, each.nodes) for each in events(ends)] == [("Budget", 3), ("Sleep", 1), ("Ended", 2)]


@pytest.mark.parametrize(
    ("working", "idle", "words"),
    [
        ({"work_nodes": 1.5, "busy_threads": 3, "memory_nodes": 2}, 0, "no change"),
        ({"work_nodes": 1, "busy_threads": 2, "memory_share": 0.9}, 0, "reached 90% of its memory limit"),
        ({"work_nodes": 4, "busy_threads": 8}, 0, "More nodes may be faster"),
        ({"work_nodes": 4, "busy_threads": 8}, 1800, "no task for 30m, 75% of its node-hours"),
        ({}, 0, "No task was seen"),
    ],
)
def test_advice_is_only_what_the_figures_support(working, idle, words):
    loads = [(0, 600, working), *[(600, 600 + idle, {})] * bool(idle)]
    stretches = [Stretch(start=a, end=b, pools={"cpu": Load(nodes=4, threads=8, **x)}) for a, b, x in loads]
    (sentence,) = advise(Measured("s", [], stretches), 600)
    assert words in sentence


def test_a_pool_whose_tasks_fell_between_the_samples_was_needed():
    stretch = Stretch(start=0, end=9, pools={"cpu": Load(nodes=1, threads=2)})
    measured = Measured("s", [], [stretch], trace=[TracedTask("cpu", 1, 0.01, [], 1)])
    assert "No task was seen" not in " ".join(advise(measured, 9))


def chains(width, length=10, seconds=10.0):
    """The trace of so many chains of tasks, side by side."""
    places = range(width * length)
    return [TracedTask("cpu", place, seconds, [place - width] * (place >= width), 1) for place in places]


OWN = Compute("cpu", "small", cores=2, memory=8 * 2**30, price=Price(1.0, "USD"))
LARGE = Compute("big", "large", cores=8, memory=32 * 2**30, price=Price(3.0, "USD"))


@pytest.mark.parametrize(
    ("trace", "load", "other", "expected"),
    [
        (chains(1), {}, LARGE, ("cpu", 1)),
        (chains(4), {}, LARGE, ("cpu", 2)),
        (chains(8), {}, LARGE, ("big", 1)),
        (chains(8), {}, replace(LARGE, quota_nodes=0), ("cpu", 4)),
        (chains(8), {}, replace(LARGE, low_priority=True), ("cpu", 4)),
        (chains(8), {"memory_share": 0.5}, replace(LARGE, memory=16 * 2**30), ("cpu", 4)),
        (chains(1), {"memory_nodes": 1.1}, LARGE, ("cpu", 2)),
    ],
)
def test_the_advice_is_the_cheapest_that_is_as_fast_holds_the_memory_and_fits_the_quota(
    trace, load, other, expected
):
    stretches = [Stretch(start=0, end=100, pools={"cpu": Load(nodes=8, threads=16, **load)})]
    measured = Measured("s", [job(0, 100, nodes=8)], stretches, trace=trace, computes=[OWN, other])
    choice = choose(measured, "cpu", 100)
    assert (choice.compute.name, choice.nodes, choice.extra_seconds) == (*expected, 0)
