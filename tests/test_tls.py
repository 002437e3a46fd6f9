"""With no settings nobody else gets in, and the key is nowhere that a reader of the workspace could see."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import pytest
import yaml
from distributed import Client, get_client

from amldask import AMLCluster, connect
from amldask.control import tls as keys
from amldask.control.client import SchedulerClient
from amldask.control.ports import host_and_port
from amldask.errors import SchedulerError
from amldask.store import record
from tests.infra.lab import Lab
from tests.needs import need
from tests.standin.workspace import cluster
from tests.support import (
    BIN,
    command_of,
    kill,
    private_file,
    scheduler_process,
    session_status,
    submit_file,
    until,
    write,
)

LOGIN, NODE, STRANGER = "10.77.1.4", "10.77.2.4", "10.77.2.5"
#: Asks each of these addresses to run a function, in plain TCP and with this key. Prints who did.
CALLER = """
    import asyncio, json, os, pickle, sys
    from distributed.core import rpc
    from amldask.control import tls

    async def runs(address, options):
        try:
            async with rpc(address, connection_args=options, timeout=3) as server:
                call = server.run_function if address.endswith(":8786") else server.run
                reply = await asyncio.wait_for(call(function=pickle.dumps(os.getpid)), 10)
                return reply["status"] == "OK"
        except Exception as error:
            print(address, repr(error), file=sys.stderr)
            return False

    async def main(user, key, *places):
        secure = tls.security(key).get_connection_args("client")
        await runs("tcp://127.0.0.1:1", {})  # All is imported before the user changes.
        os.setuid(int(user))
        ways = (("tcp", {}), ("tls", secure))
        tries = [(f"{scheme}://{place}", options) for place in places for scheme, options in ways]
        outcomes = await asyncio.gather(*(runs(*attempt) for attempt in tries))
        print(json.dumps([address for (address, _), ran in zip(tries, outcomes) if ran]))

    asyncio.run(main(*sys.argv[1:]))
"""


def stored(azure):
    return sorted(azure.storage.rglob("*.zip"))


def key_in(job):
    archive = zipfile.ZipFile(BytesIO(private_file(job)))
    return archive.read("key.pem").decode() if "key.pem" in archive.namelist() else None


def test_neither_a_stranger_in_the_subnet_nor_another_login_runs_code(cli, monkeypatch):
    need(os.geteuid() == 0, "only root can stand for another login")
    monkeypatch.setenv("GUARD_ALLOW", "10.77.0.0/16")
    lab = Lab([LOGIN, NODE, STRANGER])
    try:
        flags = ("--backend", "local", "--host", LOGIN, "--session", "s")
        address = lab.run(LOGIN, BIN / "amldask", "scheduler-up", *flags).strip()
        assert address == f"tcp://{LOGIN}:8786"
        job = yaml.safe_load(cli("render", "--scheduler", address, "--nworkers", 1).stdout)
        variables = os.environ | job["environment_variables"] | {"AMLDASK_NODE_PYTHON": sys.executable}
        lab.start(NODE, "sh", "-c", command_of(job), env=variables)
        plain = f"import distributed; print(distributed.Client({address!r}).submit(abs, -7).result())"
        assert lab.run(LOGIN, sys.executable, "-c", plain) == "7\n"

        def let_in(machine, user, key):
            places = [f"{LOGIN}:8786", f"{NODE}:30000", f"{NODE}:30001"]
            return json.loads(
                lab.run(machine, sys.executable, write("caller.py", CALLER), user, key, *places)
            )

        other = write("other.pem", keys.new_key())
        assert len(let_in(STRANGER, 0, keys.key_path("s"))) == 3
        assert let_in(STRANGER, 0, other) == let_in(LOGIN, 65534, other) == []
        refused = lab.start(STRANGER, sys.executable, "-c", plain, stderr=subprocess.PIPE).communicate()[1]
        assert "RuntimeError: This scheduler takes only callers that have its session's key" in refused

        text = cli("render", "--scheduler", address, env=os.environ | {"AMLDASK_HOME": "elsewhere"}).stdout
        node = lab.start(
            NODE, "sh", "-c", command_of(yaml.safe_load(text)), env=variables, stdout=subprocess.PIPE
        )
        assert "This job has no key" in node.communicate(timeout=90)[0] and node.returncode == 1
    finally:
        lab.close()


def test_a_plain_client_works_for_its_own_user_whatever_others_send(azure, task):
    azure.computes["cpu"] = cluster("cpu") | {"identity": None}
    address = task.json("pool-up", "--nworkers", 2, "--nthreads", 1)["scheduler"]
    with ExitStack() as held:
        for sent in (b"", b"\x16", b"\x16\x03\x01\xff\xff", b"\xff" * 64, b"GET / HTTP/1.1\r\n\r\n"):
            held.enter_context(socket.create_connection(host_and_port(address))).sendall(sent)
        client = held.enter_context(Client(address))
        left, right = (client.scatter(n, workers=[worker]) for n, worker in enumerate(client.nthreads(), 1))
        total = client.submit(lambda a, b: a + b, left, right)
        assert total.result() == client.gather(total, direct=True) == 3
        assert client.submit(lambda: get_client().scatter(4).result()).result() == 4
        with pytest.raises(RuntimeError, match=r"direct=True needs .* amldask.connect\(\)"):
            client.scatter(5, direct=True)
        with pytest.raises(RuntimeError, match=r"An actor needs .* amldask.connect\(\)"):
            client.submit(dict, actor=True).result()
        worker = subprocess.run(
            [BIN / "dask", "worker", address, "--no-nanny"], capture_output=True, timeout=90
        )
        assert b"would be open to anyone" in worker.stderr and len(client.nthreads()) == 2
    with connect() as client:
        assert (
            client.submit(type("Own", (), {"add": lambda self: 1}), actor=True).result().add().result() == 1
        )
    with AMLCluster.from_name(session_status(task)["session"], shutdown_on_close=False) as attached:
        plain, keyed = Client(attached.scheduler_address), Client(attached)
        with plain, keyed:
            assert plain.submit(abs, -1).result() == keyed.scatter(1, direct=True).result() == 1
    with pytest.raises(OSError):
        Client(
            address.replace("tcp", "tls"), security=keys.security(write("o.pem", keys.new_key())), timeout=1
        )


def test_a_connection_that_its_caller_has_closed_belongs_to_nobody():
    from amldask.scheduler.callers import user_of

    with socket.create_server(("127.0.0.1", 0)) as server:
        caller = socket.create_connection(server.getsockname())
        with server.accept()[0] as accepted:
            assert asyncio.run(user_of(accepted)) == os.geteuid()
            caller.close()
            assert asyncio.run(user_of(accepted)) is None


def test_later_jobs_reuse_the_upload_and_down_deletes_every_copy(azure, task):
    azure.run_jobs = False
    flags = ("--session", "s", "--no-wait", "--lifetime", "1h")
    address = task.json("pool-up", *flags)["scheduler"]
    task("pool-up", "--nodes", 3, *flags)
    assert len(azure.jobs) == 2 and len(azure.seen("PUT", r"\.zip$")) == 1 and not azure.secrets

    task("-p", "cpu", "-s", address, program="dask-up")
    rendered = submit_file(azure, task("render").stdout, "rendered")
    key = keys.key_path("s").read_text()
    assert all(key_in(job) == key for job in azure.jobs.values()) and len(stored(azure)) == 3
    assert keys.key_path("s").stat().st_mode & 0o777 == 0o600
    visible = [json.dumps(job.definition) for job in azure.jobs.values()] + [task("status", "--json").stdout]
    visible.append(Path(os.environ["AMLDASK_HOME"], "sessions/s/record.json").read_text())
    assert not any(key.splitlines()[1] in text for text in visible)
    assert max(len(json.dumps(job.definition)) for job in azure.jobs.values()) < 6000

    task("down", "--session", "s")
    state = Path(os.environ["AMLDASK_HOME"])
    assert (
        rendered.status == "Canceled"
        and stored(azure) == [*state.rglob("*.zip"), *state.rglob("*.pem")] == []
    )


def test_a_rendered_pool_joins_and_another_scheduler_at_its_address_is_known_for_one(azure, task):
    address = task.json("scheduler-up", "--session", "s")["scheduler"]
    first, text = record.read("s").scheduler, task("render", "--scheduler", address, "--nworkers", 1).stdout
    submit_file(azure, text, "joins")
    with Client(address) as client:
        assert client.submit(abs, -1).result() == 1
    azure.hold = True
    late = submit_file(azure, text, "late")
    kill(scheduler_process())
    task("scheduler-up", "--session", "t", "--backend", "local", "--port", host_and_port(address)[1])
    for key in (None, keys.key_path("s")):
        with pytest.raises(SchedulerError, match="another scheduler has its address") as caught:
            SchedulerClient(first.address, first.id, key).ask("")
        assert caught.value.gone
    azure.hold = False
    until(lambda: late.status == "Failed")
    assert "Another scheduler now has the address" in late.log()


@pytest.mark.parametrize("how", ["flag", "tag"])
def test_with_a_vault_the_key_is_only_there_and_goes_even_with_no_local_state(azure, task, how):
    azure.run_jobs = how == "flag"
    if how == "tag":
        azure.workspace["tags"] = {"amldask-keys-vault": azure.workspace["properties"]["keyVault"]}
    task("pool-up", "--nworkers", 1, *(["--tls"] if how == "flag" else ["--no-wait"]))
    (job,) = azure.jobs.values()
    assert len(azure.secrets) == 1 and key_in(job) is None

    guest = task("-p", "cpu", "-s", session_status(task)["scheduler"], program="dask-up").stdout.split()[1]
    task("--session", guest, program="dask-down")
    assert len(azure.secrets) == len(stored(azure)) == 1

    kill(scheduler_process())
    shutil.rmtree(os.environ["AMLDASK_HOME"])
    azure.hold = True
    task("down", "--session", job.definition["tags"]["dask_session"])
    assert azure.secrets == {} and stored(azure) == []


def test_a_session_that_began_without_seeing_the_vaults_tag_buys_nothing(azure, task):
    task("scheduler-up")
    azure.workspace["tags"] = {"amldask-keys-vault": azure.workspace["properties"]["keyVault"]}
    assert "began without it" in task("pool-up", code=1).stderr and not azure.jobs


def test_nodes_that_cannot_use_storage_are_refused_before_anything_is_bought(azure, task):
    azure.run_jobs, azure.identity_datastore = False, True
    azure.computes["cpu"] = cluster("cpu") | {"identity": None}
    write("a.py", "import amldask; amldask.shared_path('x')")
    assert "could not use the script's shared_path" in task("submit", "a.py", "--no-tls", code=1).stderr
    write("a.py", "shared_path = 'a word, for which a job would get the mount'")
    for words in (("pool-up",), ("submit", "a.py"), ("submit", "a.py", "--spot")):
        said = task(*words, code=1).stderr
        assert "goes by identity" in said and "Storage Blob Data Contributor" in said and "--no-tls" in said
    write("amldask.yaml", "mounts: {/data: 'azureml://datastores/workspaceblobstore/paths/rain'}")
    assert "could not mount /data" in task("pool-up", "--no-tls", code=1).stderr and not azure.jobs
    os.remove("amldask.yaml")
    task("submit", "a.py", "--no-tls", "--no-wait")
    (job,) = azure.jobs.values()
    assert not job.definition.get("inputs") and not job.definition.get("outputs")


def test_storage_that_refuses_the_caller_is_one_error_and_leaves_nothing(azure, task):
    azure.storage_refuses = "AuthorizationFailure"
    said = task("pool-up", code=1).stderr
    assert said.count("private file") == 1 and "may still bill" not in said and not azure.jobs
    assert task.json("status")["sessions"] == []


def test_a_cluster_that_cannot_read_the_vault_is_explained(azure, task):
    azure.computes["anonymous"] = cluster("anonymous") | {"identity": None}
    assert "has no managed identity" in task("pool-up", "--tls", "--pool", "anonymous", code=1).stderr
    azure.vault_denies = {"login-identity"}
    assert "store the session's TLS key" in task("scheduler-up", "--tls", code=1).stderr
    azure.vault_denies = {"cpu-identity"}
    assert "may not get secrets" in task("pool-up", "--tls", code=1).stderr


def test_no_key_lies_on_the_share_in_a_code_folder_or_beside_the_yaml(task, monkeypatch):
    monkeypatch.setenv("AMLDASK_HOME", str(shared := Path.home() / "cloudfiles" / "state"))
    script = f"""
        import pathlib, distributed
        keys = list(pathlib.Path({str(shared)!r}).rglob("*.pem"))
        print(distributed.Client().submit(abs, -5).result(), keys)
    """
    assert task("run", "--tls", write("job.py", script), "--nworkers", 1).stdout == "5 []\n"

    made = task.json("render", "--standalone", "job.py", "--component", "--code", ".", "--output", "c.yaml")
    assert not Path(made["private_file"]).is_relative_to(Path.home().parent)
    assert "key.pem" in zipfile.ZipFile(made["private_file"]).namelist()
    assert [path.name for path in Path().rglob("*.zip")] == ["amldask.zip"]
    os.remove(made["private_file"])


def test_only_tls_off_opens_a_scheduler_and_its_job_needs_no_storage(azure, task):
    assert "can run code as you and as this machine's identity" in task("scheduler-up", "--no-tls").stderr
    assert "can run code" not in task("scheduler-up").stderr
    for flags in (["--tls"], ["--tls", "storage"]):
        assert "--tls off, which cannot change" in task("scheduler-up", *flags, code=1).stderr
    assert task.json("pool-up", "--nworkers", 1)["workers"] == 1
    with connect() as client:
        assert all(worker.startswith("tcp://") for worker in client.nthreads())
    task("down")
    assert not azure.seen(pattern="/account|listSecrets")


def test_a_resumed_session_stays_open_only_if_its_user_had_said_so(task):
    for name, flags in (("chosen", ["--tls=off"]), ("by-default", [])):
        task("scheduler-up", "--session", name, *flags)
        kill(scheduler_process())
        record.edit(name, lambda stored: stored.settings.values.update(tls=False))
        task("scheduler-up", "--session", name)
        assert record.read(name).scheduler.tls == ("off" if flags else "storage")
        task("down", "--session", name)


def test_a_standalone_scheduler_is_among_the_workers_ports_and_takes_no_plain_tcp(azure, task):
    script = """
        import distributed, time
        address = distributed.Client().scheduler.address
        try:
            distributed.Client(address.replace("tls", "tcp"), timeout=1)
        except OSError:
            print("only", address)
    """
    with socket.create_server(("127.0.0.1", 31010)):  # Something else has the last port, and never answers.
        flags = ("--nodes", 2, "--nworkers", 1, "--worker-ports", "31000:31010", "--spot", "--no-wait")
        task("submit", write("a.py", script), *flags)
        (job,) = azure.jobs.values()
        until(lambda: job.status in ("Completed", "Failed"), 180)
    assert "only tls://127.0.0.1:31009" in job.log() and len(stored(azure)) == 2
    task("status")
    assert [path.name for path in stored(azure)] == ["amldask.zip"]
