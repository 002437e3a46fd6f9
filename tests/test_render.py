"""The rendered job: valid for the SDK, repeatable, safe for any value, and open to overrides."""

import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from azure.ai.ml import load_job
from hypothesis import example, given, settings
from hypothesis import strategies as st

from amldask import AmlDaskError, connect
from amldask.jobs import private
from amldask.jobs.render import ENTRYPOINT, JOB, render_entrypoint, render_job
from amldask.session.rendering import job_for
from amldask.settings import load_settings
from tests.needs import need_program
from tests.support import exported, write

ADDRESS = "tcp://10.0.1.4:8786"
MOUNTS = {"/data": "azureml://datastores/store/paths/a b", "/models": "azureml:weights"}
AWKWARD = [
    *(
        "it's",
        '"quoted"',
        "two  words ",
        "$HOME",
        "${HOME}",
        "$(touch ran)",
        "`touch ran`",
        "a\nb\r\n",
        "\\n\\",
    ),
    *(
        "{{ 7*7 }}",
        "{% raw %}",
        "{inputs.x}",
        "30:10",
        "off",
        "null",
        "007",
        "",
        "# no",
        "file:x",
        "é😀\x85\u2028",
    ),
]


def described(**given):
    return replace(job_for(load_settings(scheduler=ADDRESS, **given)), private_file="/private.zip")


def loaded(text):
    return load_job(io.StringIO(text))


def test_the_sdk_loads_a_plain_job(task):
    done = task("render", "--scheduler", ADDRESS, "--session", "s", "--nodes", 3, "--output", "job.yaml")
    job = load_job("job.yaml")

    assert done.stdout == "" and "rendered offline" in Path("job.yaml").read_text()
    assert (job.name, job.code, job.compute, job.resources.instance_count) == (None, None, "cpu", 3)
    assert (job.distribution.type, job.distribution.process_count_per_instance) == ("pytorch", 1)
    labels = {"dask_session": "s", "dask_pool": "cpu", "dask_role": "worker"}
    assert labels.items() <= job.tags.items() and labels.items() <= job.properties.items()
    assert (job.environment_variables["DASK_SCHEDULER"], job.environment_variables["DASK_POOL"]) == (
        ADDRESS,
        "cpu",
    )
    assert (
        "so the job has none" in done.stderr and os.stat(job.inputs["private_file"].path).st_mode & 0o77 == 0
    )
    assert job.command == task("render", "--scheduler", ADDRESS, "--script").stdout
    assert job.environment.conda_file["dependencies"][0] == "python={}.{}".format(*sys.version_info)


def test_the_sdk_loads_a_job_with_everything():
    spec = described(pool="007", mounts=MOUNTS, lifetime="1h", tags={"centre": "4711"}, environment="env:3")
    text = render_job(replace(spec, scheduler_id="Scheduler-1"))
    job = loaded(text)

    assert "bound to one running scheduler" in text
    assert (job.compute, job.environment, job.limits.timeout, job.tags["centre"]) == (
        "007",
        "env:3",
        3720,
        "4711",
    )
    assert [each.path for each in job.inputs.values()][1:] == [MOUNTS["/data"], "weights@latest"]
    assert "='${{inputs.mount_1}}'" in job.command


def test_the_same_input_gives_the_same_text_and_no_azure_is_imported(cli):
    write("environment.yml", "dependencies: [gdal]\nvariables: {<<: {A: a, B: b, C: c, D: d}}")
    write("amldask.yaml", "lifetime: 1h\ntags: {b: 1, a: 2}\nenvironment: environment.yml")
    flags = [("--env", "A=1"), ("--env", "B=2"), ("--pip", "x==1"), ("--pip", "y"), ("--scheduler", ADDRESS)]
    texts = set()
    for seed, order in enumerate((flags, flags[::-1])):
        variables = os.environ | {"PYTHONHASHSEED": str(seed + 1), "PYTHONPROFILEIMPORTTIME": "1"}
        done = cli("render", *(word for pair in order for word in pair), env=variables)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert "jinja2" in imported and not imported & {"azure", "distributed", "pandas"}
        texts.add(done.stdout)
    assert len(texts) == 1


@pytest.mark.parametrize("given", [{"tls": "off"}, {"mounts": MOUNTS}])
def test_the_entrypoint_is_posix_sh_and_execs_the_workers(given):
    script = write("entrypoint.sh", render_entrypoint(described(**given)))
    checked = subprocess.run(
        [need_program("shellcheck"), "--shell=sh", script], capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout) == (0, "")

    write("python", "#!/bin/sh\necho $$ $python").chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:/usr/bin:/bin", "python": "untouched"}
    with subprocess.Popen([need_program("dash"), script], env=variables, stdout=subprocess.PIPE) as shell:
        assert shell.stdout.read() == b"%d untouched\n" % shell.pid


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*AWKWARD, "$", "{", "}", "[", "${{x}}", "\0"]) | st.text(), max_size=4).map(
        "".join
    )
)
@example("${{inputs.x}}")
@example("$[[x]]")
@example("\udc80")
def test_any_value_is_rendered_intact_or_refused_by_name(text):
    values = {
        "env": {"A": text},
        "tags": {"a" + text[:50]: text},
        "prologue": [text],
        "local_directory": text,
    }
    if "${{" in text or "$[[" in text or "\0" in text or "\udc80" in text:
        for key, value in values.items():
            with pytest.raises(AmlDaskError, match=f"^--{key.replace('_', '-')}: .*(evaluate|NUL)"):
                load_settings(**{key: value})
        return
    spec = replace(described(**values), dask_config={"array": {"note": "${{x}}" + text}})
    job = loaded(render_job(spec))

    variables = exported(content := private.content(spec, None))
    assert variables["A"] == variables["AMLDASK_NODE_PROLOGUE"] == job.tags["a" + text[:50]] == text
    launcher = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("spec.json"))
    assert (launcher["local_directory"], launcher["config"]) == (text, spec.dask_config)
    assert job.command == render_entrypoint(described())


def test_a_value_too_long_for_a_node_is_refused_by_name():
    with pytest.raises(AmlDaskError, match="at most 128 KiB for --env BIG"):
        render_job(described(env={"BIG": "é" * 70_000}))


@pytest.mark.parametrize("backend", ["azure", "local"])
def test_awkward_values_and_a_crlf_override_reach_a_real_node(azure, task, backend):
    override = (
        '{% extends "amldask/entrypoint.sh.j2" %}\n{% block setup %}\nexport SITE=café\n{% endblock %}\n'
    )
    Path("ours").mkdir()
    Path("ours", ENTRYPOINT).write_text(override, "utf-8-sig", newline="\r\n")
    prologue = ["SAID='it'\\''s \"$HOME\"\n{inputs.x}'", "export SAID"]
    write("amldask.yaml", json.dumps({"templates_dir": "ours", "prologue": prologue, "backend": backend}))
    variables = {f"V{index}": text for index, text in enumerate(AWKWARD)}
    flags = [word for pair in variables.items() for word in ("--env", "=".join(pair))]
    scratch = Path('it\'s a "$HOME"\n`dir`').absolute()

    task("pool-up", "--nworkers", 1, "--local-directory", scratch, *flags)

    expected = variables | {"SAID": 'it\'s "$HOME"\n{inputs.x}'}
    with connect() as client:
        on_node = client.submit(lambda: dict(os.environ)).result()
        on_scheduler = client.run_on_scheduler(lambda: dict(os.environ))
        (folder,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
    assert {name: on_node[name] for name in expected} == expected and on_node["SITE"] == "café"
    assert {name: on_scheduler[name] for name in expected} == expected
    assert Path(folder).is_relative_to(scratch)


def extending(name, blocks):
    return f'{{% extends "amldask/{name}" %}}\n' + "".join(
        f"{{% block {block} %}}{text}{{% endblock %}}\n" for block, text in blocks.items()
    )


def test_overrides_add_to_both_templates():
    blocks = {"resources": "  shm_size: 8g", "extra": "identity: {type: managed}"}
    write(f"ours/{JOB}", extending(JOB, blocks))
    write(f"ours/{ENTRYPOINT}", extending(ENTRYPOINT, {"setup": "echo pool {{ job.pool }}"}))

    job = loaded(render_job(described(templates_dir="ours")))

    assert (job.resources.shm_size, job.identity.type) == ("8g", "managed_identity")
    assert "echo pool cpu" in job.command.splitlines()


def test_a_whole_copy_of_our_template_saved_on_windows_gives_the_same_job():
    Path("ours").mkdir()
    for name in (JOB, ENTRYPOINT):
        ours = Path(__file__).parent.parent / "templates" / name
        Path("ours", name).write_text(ours.read_text(), "utf-16", newline="\r\n")
    options = {
        "mounts": MOUNTS,
        "lifetime": "1h",
        "env": dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", AWKWARD, strict=False)),
    }
    text = render_job(described(templates_dir="ours", **options))
    assert text == render_job(described(**options)) and "\r" not in yaml.safe_load(text)["command"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a: 1\n{% if %}", f"ours/{JOB}, line 2: Expected an expression"),
        ("a: 1\n\n{{ job.colour }}", f"ours/{JOB}, line 3: .* has no attribute 'colour'"),
        ("{{ job.nodes + 'x' }}", f"ours/{JOB}, line 1: unsupported operand"),
        ("{% include 'absent' %}", "line 1: no template absent"),
        (f'{{% extends "{JOB}" %}}', f'extends or includes itself. Ours is {{% extends "amldask/{JOB}"'),
        ("a: [", "not valid YAML"),
        ("", "lacks command"),
        ("command: x\ncompute: x\nenvironment: x", "lacks properties.dask_session"),
        (extending(JOB, {"extra": "name: fixed"}), "could be submitted only once"),
        (
            extending(JOB, {"extra": "environment_variables: {A: b}"}),
            "'environment_variables' repeats the key",
        ),
        (extending(JOB, {"resources": "  instance_count: 9"}), "'instance_count' repeats the key"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_faulty_override_is_refused_with_the_cause(template, message):
    write(f"ours/{JOB}", template)
    with pytest.raises(AmlDaskError, match=message):
        render_job(described(templates_dir="ours"))


def test_a_folder_without_templates_is_refused():
    with pytest.raises(AmlDaskError, match="holds neither"):
        render_job(described(templates_dir="."))
