"""A job's definition holds none of the user's values, and no command shows one."""

import json
import os
from pathlib import Path

import pytest

from amldask import AmlDaskError, connect
from amldask.jobs.render import render_job
from amldask.session.rendering import job_for
from amldask.settings import load_settings
from amldask.standalone.rendering import rendered
from amldask.standalone.snapshot import CodeSnapshot
from tests.support import write

SECRET = "hunter2hunter2"
INDEX = f"--index-url https://ada:{SECRET}@packages.example.com/simple"
CONDA = f"dependencies: [gdal]\nvariables: {{API_TOKEN: {SECRET}}}"


def job(**given):
    return render_job(job_for(load_settings(scheduler="tcp://10.0.1.4:8786", **given)))


def test_values_reach_the_nodes_and_nothing_that_a_reader_or_a_command_shows(azure, cli, task):
    write("amldask.yaml", f"prologue: ['export FROM_PROLOGUE={SECRET}-3']")
    write(Path.home() / ".config/dask/a.yaml", f"array: {{note: {SECRET}-4}}")
    variables = {"DB_PASSWORD": f"{SECRET}-1", "DATABASE_URL": f"postgres://ada:{SECRET}-2@db/x", "A": "teal"}
    flags = [word for pair in variables.items() for word in ("--env", "=".join(pair))]
    started = cli("pool-up", "--nworkers", 1, *flags)
    with connect() as client:
        on_node = client.submit(lambda: (dict(os.environ), __import__("dask").config.get("array.note")))
        found, note = on_node.result()
    assert found | variables == found and (found["FROM_PROLOGUE"], note) == (f"{SECRET}-3", f"{SECRET}-4")
    assert not {"DASK_SCHEDULER", "DASK_POOL"} & found.keys()

    write("amldask.yaml", "prologue: ['echo $DB_PASSWORD $DATABASE_URL; false']")
    commands = [
        ("pool-up", "--pool", "big", *flags),
        ("pool-up", "--env", "DB_PASSWORD=other"),
        ("status",),
        ("status", "--json"),
        ("logs",),
        ("logs", "--node", "all"),
        ("render",),
        ("report", "--output", "report.html"),
    ]
    shown = [started, *(task(*words, code=None) for words in commands)]
    assert "[the value of DB_PASSWORD]" in shown[1].stderr
    texts = [done.stdout + done.stderr for done in shown] + [Path("report.html").read_text()]
    assert [text for text in texts if SECRET in text] == []
    definitions = json.dumps([job.definition for job in azure.jobs.values()])
    assert SECRET not in definitions and "teal" not in definitions


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"tls": "off", "env": {"DB_PASSWORD": SECRET}}, "DB_PASSWORD"),
        ({"tls": "off", "env": {"DATABASE_URL": f"postgres://ada:{SECRET}@db/x"}}, "DATABASE_URL"),
        ({"tls": "off", "env": {"STORE": f"AccountName=a;AccountKey={SECRET}=="}}, "STORE"),
        ({"tls": "off", "prologue": ["true", f"export HF_TOKEN='{SECRET}'"]}, "line 2 of the prologue"),
        ({"tls": "off", "prologue": [f"az login --password {SECRET}"]}, "line 1 of the prologue"),
        ({"tls": "off", "environment": "own:1", "pip": [INDEX]}, "A URL in --pip"),
        ({"pip": [INDEX]}, "A URL in --pip"),
        ({"pip": [f"tool @ git+https://{SECRET}@example.com/tool"]}, "A URL in --pip"),
        ({"environment": "environment.yml"}, "API_TOKEN of the conda file"),
        ({"mounts": {"/d": f"https://a.blob.core.windows.net/c?sv=1&sig={SECRET}"}}, "address of /d"),
        ({"tags": {"source": f"https://ada:{SECRET}@example.com"}}, "the tag source"),
    ],
)
def test_a_secret_that_would_be_public_is_refused_by_its_place(given, named):
    write("environment.yml", CONDA)
    with pytest.raises(AmlDaskError, match=f"{named}.* looks like a secret") as caught:
        job(**given)
    assert SECRET not in str(caught.value)


@pytest.mark.quick
def test_what_only_resembles_a_secret_or_stays_private_is_taken():
    variables = {"MAX_TOKENS": "512", "SSL_CERT_FILE": "/etc/ca.pem", "TOKENIZERS_PARALLELISM": "false"}
    prologue = ["export TOKEN=$(cat /run/token)", "curl https://ada:${TOKEN}@example.com"]
    mounts = {"/d": "abfss://data@account.dfs.core.windows.net/rain"}
    assert job(tls="off", env=variables, prologue=prologue, mounts=mounts, pip=["a @ git+ssh://git@x.org/a"])
    assert SECRET not in job(environment="own:1", install_at_boot=True, pip=[INDEX])


@pytest.mark.quick
def test_a_scripts_arguments_are_private_or_checked():
    arguments = ["--year", "2025", "--api-key", SECRET]
    assert SECRET not in render_job(
        rendered(load_settings(), write("a.py", ""), arguments, None, False, print)
    )
    with pytest.raises(AmlDaskError, match="argument 4 looks like a secret"):
        rendered(load_settings(tls="off"), Path("a.py"), arguments, None, False, print)


@pytest.mark.quick
def test_the_files_that_are_said_to_stay_behind_do(monkeypatch):
    staying = [f"secrets.{ending}" for ending in ("txt", "ini", "cfg", "py", "json", "env", "tar.gz")]
    staying += ["Secrets.yaml", "a.pem", "a.key", "credentials-prod.json", ".netrc", ".env", ".aws/config"]
    for name in (*staying, *(f"pack/{name}" for name in staying), "pack/__init__.py", "state/record.json"):
        write(f"project/{name}", "")
    monkeypatch.setenv("AMLDASK_HOME", os.path.abspath("project/state"))
    snapshot = CodeSnapshot(write("project/a.py", "import pack"), [], Path("project").absolute())
    assert sorted(snapshot.files) == ["a.py", "pack/__init__.py"]
