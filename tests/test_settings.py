"""No setting is silently ignored: each is read from every place, in order, and takes effect."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from amldask import AMLCluster, AmlDaskError, connect
from amldask.checks.preflight import check_lifetime
from amldask.cli.init import starter_text
from amldask.cli.up import POOL_KEYS
from amldask.control.client import SchedulerClient
from amldask.session import builder
from amldask.settings import Settings, Workspace, load_settings, resolve_workspace, values
from amldask.settings.layers import ADDITIVE, flag
from amldask.settings.model import PoolSettings
from amldask.store import record
from tests.standin.server import GROUP, SUBSCRIPTION, WORKSPACE
from tests.support import exported, free_port, node_spec, private_file, scheduler_process, write

COUNTS = {"2": 2, "3": 3, "4": 4}
DURATIONS = {"90": 90, "1h30m": 5400, "2d": 172800}
WORDS = {word: word for word in ("one", "two", "three")}
SWITCHES = {"yes": True, "off": False, "true": True}
FOLDERS = {f"/{word}": Path(f"/{word}") for word in WORDS}
#: For each setting, what the file, the environment and an argument say, and what each means.
THREE_VALUES = {
    "replace": SWITCHES,
    **dict.fromkeys(["nodes", "at_least", "min_nodes", "max_nodes", "nworkers", "nthreads"], COUNTS),
    **dict.fromkeys(["port", "dashboard_port"], COUNTS),
    **dict.fromkeys(["lifetime", "death_timeout", "idle_timeout", "held_timeout"], DURATIONS),
    **dict.fromkeys(["subscription", "resource_group", "workspace", "owner", "session", "pool"], WORDS),
    **dict.fromkeys(["sleep_after", "keep_every", "fallback_after"], DURATIONS),
    "keep_limit": {"4GiB": 2**32, "5 kB": 5000, "off": 0},
    "keep_directory": FOLDERS,
    "working_folder": {"scratch": "scratch", "Auto": "auto", "SCRATCH": "scratch"},
    "fallback": WORDS,
    **dict.fromkeys(["environment", "local_directory", "vm_size"], WORDS),
    **dict.fromkeys(["gpu", "install_at_boot", "spot", "repeat_run"], SWITCHES),
    "tls": {"true": "vault", "False": "off", "Storage": "storage"},
    **dict.fromkeys(["code", "templates_dir"], FOLDERS),
    "backend": {"azure": "azure", "Local": "local", "AZURE": "azure"},
    "credential": {word: word for word in ("cli", "default", "environment")},
    "memory_limit": {"4GiB": 2**32, "500 MB": 5 * 10**8, "off": 0},
    "resources": {"a=1,b=2": {"a": 1, "b": 2}, "{c: 3}": {"c": 3}, "d=0.5": {"d": 0.5}},
    "worker_ports": {"2000:2010": (2000, 2010), "3000-3010": (3000, 3010), "4000:4000": (4000, 4000)},
    "prologue": {"[a, b]": ("a", "b"), "[ -f x ] && . x": ("[ -f x ] && . x",), "c": ("c",)},
    "host": {"10.0.0.1": "10.0.0.1", "10.0.0.2": "10.0.0.2", "localhost": "127.0.0.1"},
    "scheduler": {f"10.0.0.{number}:8786": f"tcp://10.0.0.{number}:8786" for number in (1, 2, 3)},
    "budget": {"40node-hours": (40, "node-hours"), "100usd": (100, "USD"), "off": None},
}


def error(**given):
    with pytest.raises(AmlDaskError) as caught:
        resolve_workspace(load_settings(**given))
    return str(caught.value)


def test_every_setting_has_a_case():
    assert {*THREE_VALUES, *ADDITIVE, "limits"} == set(Settings.model_fields)


@pytest.mark.parametrize("key", THREE_VALUES)
def test_an_argument_beats_the_environment_which_beats_the_file(key, monkeypatch):
    in_file, in_environment, argument = THREE_VALUES[key].items()
    assert not load_settings().given(key)

    write("amldask.yaml", f"{key}: {in_file[0]}")
    assert getattr(load_settings(), key) == in_file[1] and load_settings().given(key)
    monkeypatch.setenv(f"AMLDASK_{key.upper()}", in_environment[0])
    assert getattr(load_settings(), key) == in_environment[1]
    assert getattr(load_settings(**{key: argument[0]}), key) == argument[1]


@pytest.mark.parametrize("key", ["env", "tags", "mounts"])
def test_mappings_add_up_and_the_higher_place_wins_each_entry(key, monkeypatch):
    a, b, c, d = (("/" if key == "mounts" else "") + name for name in "abcd")
    layers = {
        key: dict.fromkeys([a, b, c, d], "file"),
        "pools": {"cpu": {key: dict.fromkeys([b, c, d], "pool")}},
    }
    write("amldask.yaml", json.dumps(layers))
    monkeypatch.setenv(f"AMLDASK_{key.upper()}", f"{{{c}: variable, {d}: variable}}")
    found = getattr(load_settings(**{key: [f"{d}=argument"]}), key)
    assert found == {a: "file", b: "pool", c: "variable", d: "argument"}


def test_packages_add_up(monkeypatch):
    write("amldask.yaml", "pip: [a]\npools: {cpu: {pip: b}}")
    monkeypatch.setenv("AMLDASK_PIP", "[c, d]")
    assert load_settings(pip=["e"]).pip == tuple("abcde")


def test_a_pools_section_lies_between_the_file_and_the_environment(monkeypatch):
    write("amldask.yaml", "nodes: 2\nnthreads: 2\npools: {GPU: {nodes: 3, nworkers: 3}, big: {max_nodes: 9}}")
    monkeypatch.setenv("AMLDASK_NWORKERS", "4")

    gpu, cpu, big = (load_settings(pool=name) for name in ("gpu", None, "big"))
    assert (gpu.nthreads, gpu.nodes, gpu.nworkers) == (2, 3, 4)
    assert (cpu.pool, cpu.nodes, cpu.max_nodes) == ("cpu", 2, None)
    assert (big.max_nodes, big.given("nodes")) == (9, False)
    assert load_settings(pool="big", nodes=5).max_nodes is None
    monkeypatch.setenv("AMLDASK_POOL", "gpu")
    assert load_settings().nodes == 3


def test_limits_only_ever_come_down(monkeypatch):
    write("amldask.yaml", "limits: {nodes: 8, lifetime: 2h}")
    monkeypatch.setenv("AMLDASK_LIMITS", "{nodes: 99, lifetime: 1h}")
    settings = load_settings(limits={"nodes": 50, "lifetime": "off"})

    assert (settings.limits.nodes, builder.lifetime(settings)) == (8, 3600)
    assert builder.lifetime(load_settings(lifetime="10m")) == 600
    for too_long in ("61m", "off"):
        with pytest.raises(AmlDaskError, match="ceiling of 1h"):
            check_lifetime(load_settings(lifetime=too_long))


def test_the_nearest_file_is_read_and_its_paths_start_from_it(monkeypatch):
    top = Path.cwd()
    write("amldask.yaml", "code: src\nenvironment: env.yml\npip: [r.txt, -r s.txt, tqdm]\ntemplates_dir: ~/t")
    write("a/b/amldask.yml", "nodes: 6")
    monkeypatch.chdir("a")

    settings = load_settings()
    assert (settings.code, settings.environment) == (top / "src", str(top / "env.yml"))
    assert settings.pip == (str(top / "r.txt"), str(top / "s.txt"), "tqdm")
    assert settings.templates_dir == Path.home() / "t"
    assert load_settings(code="here").code == top / "a" / "here"

    monkeypatch.chdir("b")
    assert (load_settings().nodes, load_settings().code) == (6, None)
    monkeypatch.setenv("AMLDASK_CONFIG", "../../amldask.yaml")
    assert load_settings().code.resolve() == top / "src"
    monkeypatch.setenv("AMLDASK_CONFIG", "absent.yaml")
    assert "Cannot read" in error()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "nodes: 1\nnthread: 2",
            "line 2, nthread: 'nthread' is not a setting here. Did you mean 'nthreads'?",
        ),
        ("ndoes:", "Did you mean 'nodes'?"),
        ("pool_s: {}", "Did you mean 'pools'?"),
        ("xyzzy: 1", "Choose from: at_least, backend, "),
        ("pools:\n  other:\n    livetime: 1h", "line 3, livetime: 'livetime' is not a setting here. Did you"),
        ("pools:\n  other:\n    nodes: many", "line 3, nodes: cannot use the value 'many'"),
        ("pools: {gpu: {budget: 1USD}}", "It belongs at the top level."),
        ("pools:\n  nodes: 3", "line 2, nodes: settings go under a pool's name"),
        ("pools:\nbig:\nnodes: 3", "line 2, big: 'big' is not a setting"),
        ("limits: {node: 3}", "Did you mean 'nodes'?"),
        ("limits: {nodes: 0}", "greater than or equal to 1"),
        ("tls: maybe", "give storage, vault or off"),
        ("spot: maybe", "give true or false"),
        ("lifetime: 4", "a lifetime of 4 has no unit. Give 4h, 4m or 4s"),
        ("limits: {lifetime: 8}", "a lifetime of 8 has no unit"),
        ("sleep_after: 999999999999999d", "give at most 36500d, or off"),
        ("backend: aws", "it must be 'local' or 'azure'"),
        ("memory_limit: 4", "with its unit"),
        ("lifetime: " + "9" * 400, "give seconds above zero"),
        ('code: "a\\0b"', "NUL"),
        ("env: {RANK: 1}", "RANK belongs to Azure ML"),
        ("tags: {dask_pool: x}", "amldask's own tags"),
        ("mounts: {data: x}", "absolute path"),
        ("mounts: {/data: x, /data/more: y}", "'/data/more' lies in '/data'"),
        ("mounts: {/data: x, /data/: y}", "lies in"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_the_file_is_named_with_its_line(text, message):
    write("amldask.yaml", text)
    assert message in error() and "amldask.yaml, line " in error()


def test_a_typo_elsewhere_is_an_error_too(task, monkeypatch):
    with pytest.raises(AmlDaskError, match="Did you mean 'nworkers'"):
        AMLCluster(nworker=2)
    assert "--nthread" in task("pool-up", "--nthread", 2, code=1).stderr
    monkeypatch.setenv("AMLDASK_IDLE_TIMOUT", "5m")
    assert re.search("AMLDASK_IDLE_TIMOUT.*'idle_timeout'", task("status", code=1).stderr)


def test_the_value_of_a_variable_is_never_repeated_in_a_message():
    assert "hunter2" not in error(env=["A=hunter2", "1B=hunter2"])
    assert "hunter2" not in error(prologue="login hunter2 ${{x}}")


@pytest.mark.parametrize("text", ["0", "0m", "-5", "1h30", "30:10", "1e3", "5 weeks", "h", ""])
def test_a_duration_is_never_guessed(text):
    with pytest.raises(ValueError, match="such as 90s"):
        values.duration(text)


@pytest.mark.parametrize("place", ["file", "environment", "flags"])
def test_each_setting_reaches_the_job_or_the_scheduler(azure, task, monkeypatch, place):
    azure.hold = True
    for name in ("SUBSCRIPTION", "CI_RESOURCE_GROUP", "CI_WORKSPACE"):
        monkeypatch.delenv(name)
    write("src/own_module.py", "")
    write(
        "ours/entrypoint.sh.j2", '{% extends "amldask/entrypoint.sh.j2" %}{% block setup %}: 7{% endblock %}'
    )
    chosen = {
        "backend": "azure",
        "subscription": SUBSCRIPTION,
        "resource_group": GROUP,
        "workspace": WORKSPACE,
        "credential": "managed-identity",
        "owner": "someone@example.org",
        "limits": "{lifetime: 9h}",
        "templates_dir": "ours",
        "session": "distinct",
        "host": "127.0.0.2",
        "port": free_port(),
        "dashboard_port": free_port(),
        "idle_timeout": "11m",
        "held_timeout": "12m",
        "sleep_after": "15m",
        "keep_every": "19m",
        "keep_limit": "16GB",
        "keep_directory": "kept",
        "repeat_run": True,
        "working_folder": "scratch",
        "fallback": "cpu",
        "fallback_after": "17m",
        "budget": "13node-hours",
        "tls": True,
        "pool": "big",
        "code": "src",
        "nodes": 3,
        "tags": "{centre: 4711}",
        "replace": True,
        "nworkers": 5,
        "nthreads": 6,
        "memory_limit": "7GB",
        "resources": "licence=8",
        "worker_ports": "31000:31050",
        "lifetime": "2h",
        "death_timeout": "14m",
        "environment": "amlhpc-ubuntu2204:1",
        "pip": "extra==1.5",
        "install_at_boot": True,
        "env": "COLOUR=teal",
        "prologue": "export SHAPE=round",
        "mounts": "{/data: azureml://datastores/store/paths/data}",
        "outputs": "{/results: azureml://datastores/store/paths/results}",
        "gpu": True,
        "local_directory": "/mnt/spill",
    }
    sizes_and_guests = {"at_least", "min_nodes", "max_nodes", "scheduler", "vm_size", "spot"}
    assert set(chosen) == Settings.model_fields.keys() - sizes_and_guests
    flags = []
    for key, value in chosen.items():
        if place == "flags" and key in (*POOL_KEYS, "backend", "subscription", "resource_group", "workspace"):
            flags += [flag(key)] if value is True else [flag(key), value]
        elif place == "environment":
            monkeypatch.setenv(f"AMLDASK_{key.upper()}", str(value))
        else:
            with open("amldask.yaml", "a") as file:
                print(f"{key}: {value}", file=file)

    result = task.json("pool-up", "--no-wait", *flags)

    (job,) = azure.jobs.values()
    definition, variables = job.definition, exported(private_file(job))
    spec = node_spec(job)
    assert (result["backend"], result["workspace"], job.cluster, job.count) == ("azure", WORKSPACE, "big", 3)
    assert spec == spec | {
        "session": "distinct",
        "scheduler": f"tls://127.0.0.2:{chosen['port']}",
        "nworkers": 5,
        "nthreads": 6,
        "memory_limit": 7 * 10**9,
        "resources": {"licence": 8},
        "ports": [31000, 31050],
        "death_timeout": 840,
        "install": True,
        "mounts": {"/data": None},
        "outputs": {"/results": None},
        "gpu": True,
        "local_directory": "/mnt/spill",
    }
    assert "extra==1.5" in spec["required"] and "amlhpc-ubuntu2204" in definition["environmentId"]
    assert definition["limits"]["timeout"] == "PT2H2M" and "\n: 7\n" in definition["command"]
    assert definition["inputs"]["mount_0"]["uri"] == "azureml://datastores/store/paths/data"
    assert (definition["tags"]["centre"], definition["tags"]["dask_owner"]) == ("4711", chosen["owner"])
    assert (variables["COLOUR"], variables["AMLDASK_NODE_PROLOGUE"]) == ("teal", chosen["prologue"])

    assert record.read("distinct").credential == "managed-identity"
    assert (scheduler_process().environ()["COLOUR"], scheduler_process().environ()["SHAPE"]) == (
        "teal",
        "round",
    )
    with connect("distinct") as client:
        assert f":{chosen['dashboard_port']}/" in client.dashboard_link
        assert client.run_on_scheduler(lambda: __import__("own_module").__name__) == "own_module"
        limits = json.loads(client.sync(client.scheduler.amldask_snapshot))["limits"]
    assert (limits["sleep_after"], limits["keep_every"], limits["keep_limit"]) == (900, 1140, 16e9)
    assert limits["keep_directory"] == os.path.abspath("kept")
    assert record.read("distinct").pools["big"].wanted.fallback[::2] == ("cpu", 1020)
    assert (limits["idle_timeout"], limits["held_timeout"], limits["budget"][0]) == (660, 720, 13)
    assert "ceiling of 9h" in task("render", "--session", "distinct", "--lifetime", "10h", code=1).stderr


def test_the_sizes_and_a_given_scheduler_take_effect_from_the_file(azure, task):
    azure.hold = True
    address = task.json("scheduler-up")["scheduler"]
    write("amldask.yaml", "pools: {big: {min_nodes: 0, max_nodes: 7}, cpu: {nodes: 3, at_least: 2}}")

    task("pool-up", "--pool", "big")
    (pool,) = SchedulerClient(address).snapshot().pools.values()
    assert pool.target == (0, 7)
    assert "--at-least has to wait" in task("pool-up", "--no-wait", code=1).stderr
    write("amldask.yaml", "scheduler: 10.0.1.4:8790")
    assert yaml.safe_load(task("render").stdout)["tags"]["dask_scheduler"] == "tcp://10.0.1.4:8790"


def azureml_config(path, name):
    write(path, json.dumps({"subscription_id": "s", "resource_group": "g", "workspace_name": name}))


def amlhpc_config(current):
    names = ("current", "named")
    profiles = {name: {"subscription": "s", "resource_group": "g", "workspace": name} for name in names}
    write(Path.home() / ".amlhpc/config.json", json.dumps({"current": current, "clusters": profiles}))


def test_each_source_of_the_workspace_beats_those_below_it(monkeypatch):
    def found():
        return resolve_workspace(load_settings())

    assert found() is None
    amlhpc_config(current=None)  # As `amlhpc deploy connect --no-current` leaves it.
    azureml_config("../.azureml/config.json", "above")
    assert found() == Workspace("s", "g", "above")
    azureml_config("config.json", "beside")
    assert found().name == "beside"
    amlhpc_config(current="current")
    assert found().name == "current"
    for name, value in {"SUBSCRIPTION": "s", "CI_RESOURCE_GROUP": "g", "CI_WORKSPACE": "instance"}.items():
        monkeypatch.setenv(name, value)
    assert found().name == "instance"
    monkeypatch.setenv("AMLHPC_CLUSTER", "named")
    assert found().name == "named"
    write("amldask.yaml", "subscription: a\nresource_group: b\nworkspace: c")
    assert found() == Workspace("a", "b", "c")
    assert resolve_workspace(load_settings(backend="local")) is None


def test_one_source_completes_another_only_where_they_agree(monkeypatch):
    monkeypatch.setenv("CI_RESOURCE_GROUP", "G")
    monkeypatch.setenv("CI_WORKSPACE", "ours")
    azureml_config("config.json", "theirs")
    assert "(from CI_RESOURCE_GROUP/CI_WORKSPACE). Set subscription" in error()
    azureml_config("config.json", "OURS")
    assert resolve_workspace(load_settings()) == Workspace("s", "G", "ours")


@pytest.mark.parametrize(
    "text", ['{"learning_rate": 0.1}', "[1, 2]", "", "not JSON", '{"subscription_id": "x"}']
)
def test_another_programs_config_json_is_passed_over_and_hides_nothing(text):
    write("config.json", text)
    assert resolve_workspace(load_settings()) is None
    azureml_config(".azureml/config.json", "ours")
    assert resolve_workspace(load_settings()).name == "ours"


def test_a_workspace_that_is_missing_or_damaged_is_never_a_local_run(monkeypatch):
    assert "found nothing" in error(backend="azure")
    assert "is not a valid workspace" in error(workspace="a/b")
    for text, message in {"": "not valid JSON", "{}": "names no", '{"subscription_id": "s"}': "only"}.items():
        write(".azureml/config.json", text)
        assert message in error()
    assert resolve_workspace(load_settings(subscription="a", resource_group="b", workspace="c"))
    amlhpc_config(current="current")
    monkeypatch.setenv("AMLHPC_CLUSTER", "absent")
    assert "no profile 'absent'; it has current, named" in error()


def test_the_starter_file_lists_every_setting_and_each_line_loads():
    lines = starter_text({}).splitlines()
    write("amldask.yaml", "\n".join(lines))
    assert load_settings().model_fields_set == set()

    keys = []
    for index, line in enumerate(lines):
        if found := re.match(r"# (?!pools)(\w+): ", line):
            keys.append(found[1])
            write("amldask.yaml", "\n".join([*lines[:index], line[2:], *lines[index + 1 :]]))
            assert load_settings().model_fields_set == {found[1]}
    assert sorted(keys) == sorted(Settings.model_fields)
    assert set(keys[keys.index("nodes") :]) == set(PoolSettings.model_fields)

    write("amldask.yaml", "\n".join(line.removeprefix("# ") for line in lines[1:]))
    assert load_settings(pool="gpu").lifetime == 4 * 3600


def test_init_fills_in_the_workspace_and_overwrites_nothing(task, monkeypatch):
    azureml_config("config.json", "007")
    assert task("init").stderr == "Wrote amldask.yaml.\n"
    os.remove("config.json")
    assert resolve_workspace(load_settings()) == Workspace("s", "g", "007")

    text = Path("amldask.yaml").read_text()
    assert "is left as it is" in task("init", code=1).stderr
    assert task("init", "--output", "-").stdout == text == Path("amldask.yaml").read_text()
    os.mkdir("below")
    monkeypatch.chdir("below")
    assert "amldask.yaml no longer applies" in task("init").stderr
