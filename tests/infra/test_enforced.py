"""The rules that the compiler computes, enforced on a real cluster whose machines are network namespaces."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.infra.lab import Lab
from tests.standin.server import WORKSPACE_ID
from tests.support import BIN, command_of, until

# The outsider sits in the instance's own subnet.
LOGIN, OUTSIDER, NODES = "10.77.1.4", "10.77.1.5", ["10.77.2.4", "10.77.3.4"]
MACHINES = {
    "instances": [LOGIN],
    "clusters": ["10.77.2.0/24", "10.77.3.0/24"],
    "public": ["10.77.0.0/22"],
    "ssh": [],
}
WORKER_PORTS = range(30000, 30101)

USER = """
import pathlib, sys
import dask.dataframe, distributed, pandas

client = distributed.Client(sys.argv[1])
def workers():
    client.wait_for_workers(4)
    return sorted(address.split(":")[1].strip("/") for address in client.nthreads())
def restart():
    client.restart()
    return workers()
def shuffle():
    frame = pandas.DataFrame({"key": [n % 97 for n in range(8000)], "value": range(8000)})
    parts = dask.dataframe.from_pandas(frame, npartitions=8).shuffle("key", shuffle_method="p2p")
    return int(parts.map_partitions(lambda part: part.groupby("key").value.sum()).compute().sum())
for line in sys.stdin:
    answer, step = line.split()
    pathlib.Path("partial").write_text(repr(globals()[step]()))
    pathlib.Path("partial").rename(answer)
"""

PROBE = """
import json, select, socket, sys
doors = {socket.socket(): tuple(door) for door in json.loads(sys.argv[1])}
for probe, door in doors.items():
    probe.setblocking(False)
    probe.connect_ex(door)
sys.stdin.readline()
answered = select.select([], list(doors), [], 0)[1]
print(json.dumps([doors[probe] for probe in answered]))
"""


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setenv("GUARD_ALLOW", "10.77.0.0/16")
    made = Lab([LOGIN, OUTSIDER, *NODES])
    yield made
    made.close()


def test_a_cluster_works_within_the_rules_needs_each_of_them_and_is_closed_to_outsiders(lab, bicep, cli):
    [rules] = bicep.evaluate(
        [f"daskRules('{WORKSPACE_ID}', json('{json.dumps(MACHINES)}'), defaultPorts(), defaultPriority())"]
    )
    scheduler = f"tcp://{LOGIN}:8786"
    lab.run(LOGIN, BIN / "amldask", "scheduler-up", "--backend", "local", "--host", LOGIN)
    job = yaml.safe_load(
        cli("render", "--scheduler", scheduler, "--pool", "cpu", "--nodes", 2, "--nworkers", 2).stdout
    )
    user = lab.start(LOGIN, sys.executable, "-c", USER, scheduler, stdin=subprocess.PIPE)
    asked = []

    def ask(step):
        asked.append(answer := Path(f"answer{len(asked)}"))
        print(answer, step, file=user.stdin, flush=True)
        return answer

    def heard(answer):
        until(lambda: answer.exists() or user.poll() is not None)
        return answer.read_text()

    def boot():
        for rank, node in enumerate(NODES):
            variables = {"RANK": str(rank), "AZUREML_RUN_ID": "job", "PATH": f"{BIN}:{os.environ['PATH']}"}
            lab.start(
                node, "bash", "-c", command_of(job), env=os.environ | job["environment_variables"] | variables
            )
        return ask("workers")

    def stalls_without(kind, act, sources, destinations, ports):
        """Without the rule the step is held up by that very flow, and it ends once the rule is back."""
        lab.enforce([rule for rule in rules if not rule["name"].endswith(kind)])
        answer = act()
        for source, destination, port in until(lab.refused):
            assert source in sources and destination in destinations and port in ports
        assert not answer.exists()
        lab.enforce(rules)
        tried.append(kind)
        return heard(answer)

    tried, four, total = [], repr(sorted(NODES * 2)), repr(sum(range(8000)))
    assert stalls_without("workers-to-scheduler", boot, NODES, [LOGIN], [8786]) == four
    assert stalls_without("workers-to-workers", lambda: ask("shuffle"), NODES, NODES, WORKER_PORTS) == total
    assert (
        stalls_without("scheduler-to-workers", lambda: ask("restart"), [LOGIN], NODES, WORKER_PORTS) == four
    )
    allows = [rule["name"] for rule in rules if rule["properties"]["access"] == "Allow"]
    assert [name for name in allows if not name.endswith((*tried, "management"))] == []

    # With every rule in place over the default deny, Dask needed nothing that was refused.
    assert heard(ask("shuffle")) == total
    assert lab.refused() == set()

    doors = [(LOGIN, port) for port in (8786, 8787, *range(8790, 8800))]
    doors += [(node, port) for node in NODES for port in WORKER_PORTS]
    # Over the default deny, and over Azure's own default, which admits the whole network.
    for otherwise in ("goto refuse", "accept"):
        lab.enforce(rules, otherwise)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        outsider = lab.start(OUTSIDER, sys.executable, "-c", PROBE, json.dumps(doors), **pipes)
        until(lambda: lab.refused() == {(OUTSIDER, *door) for door in doors})
        assert json.loads(outsider.communicate("\n")[0]) == []

    # It is the Deny rules that kept the outsider away.
    lab.enforce([rule for rule in rules if rule["properties"]["access"] == "Allow"], "accept")
    lab.run(OUTSIDER, sys.executable, "-c", f"import socket; socket.create_connection(('{LOGIN}', 8786), 60)")
