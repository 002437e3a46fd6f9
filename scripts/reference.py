"""Writes docs/reference.md from the tasks, the settings and the public names.

python scripts/reference.py
"""

import inspect
import re
from pathlib import Path

import amldask
from amldask.cli.init import EXAMPLES
from amldask.cli.task_help import grouped
from amldask.cli.tasks import namespace
from amldask.settings.layers import flag
from amldask.settings.model import PoolSettings, Settings

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
START = """\
# Reference

[Tasks](#tasks), [settings](#settings) and [Python](#python). JSON keys are in [Scripting](scripting.md).
`python scripts/reference.py` writes this page from the code.

## Tasks

`amldask TASK` once installed and `invoke TASK` in a checkout are the same, and tasks chain. Every task takes
`--backend`, `--subscription`, `--resource-group` and `--workspace`. A flag with no `VALUE` is off by default.

For completion in bash, zsh or fish, source the output of `amldask --print-completion-script bash`."""
SETTINGS = """\
## Settings

Highest first: a flag or argument; `AMLDASK_<KEY>`; a script's `[tool.amldask]`; the pool's section under
`pools:`; the top of `amldask.yaml` (`$AMLDASK_CONFIG`, else the nearest from the current folder upward); the
default. `env`, `tags`, `mounts`, `outputs` and `pip` add up over those layers, and `limits` only come down.
A duration is seconds, or `90s`, `30m`, `8h`, `2d`, or `off`. A size is such as `4GiB` or `500MB`.

Files may be UTF-8 or UTF-16, with any line endings. One that is above 256 KiB, is nested more than 20 deep,
expands to more than 20,000 values or repeats a key is refused.

Where the workspace is not set, it is looked for in amlhpc's places (`AMLHPC_CLUSTER`; `SUBSCRIPTION`,
`CI_RESOURCE_GROUP` and `CI_WORKSPACE`; `~/.amlhpc/config.json`) and then in Azure ML's `config.json`.

| Key | Type | Default | Example | Per pool | Meaning |
|-|-|-|-|-|-|"""
TYPES = {
    "whole number": "nodes at_least min_nodes max_nodes nworkers nthreads port dashboard_port",
    "duration": "lifetime death_timeout fallback_after idle_timeout held_timeout sleep_after keep_every",
    "size": "memory_limit keep_limit",
    "true or false": "install_at_boot gpu replace repeat_run spot",
    "list": "pip prologue",
    "mapping": "resources env mounts outputs tags limits",
    "folder": "local_directory templates_dir keep_directory code",
    "choice": "working_folder backend credential tls",
    "amount": "budget",
    "range": "worker_ports",
    "name": "fallback subscription resource_group workspace owner session pool vm_size",
    "text": "environment scheduler host",
}
#: After the task's name.
TASK_EXAMPLES = {
    "deploy-network": "--what-if",
    "deploy-workspace": "--resource-group dask --location westeurope --parameters sample",
    "doctor": "--pool gpu --nodes 2",
    "init": "--output -",
    "scheduler-up": "--session study --budget 50USD",
    "pool-up": "--pool cpu --nodes 4",
    "render": "--standalone analysis.py --output job.yaml",
    "run": "analysis.py --nodes 4 -- --year 2025",
    "submit": "analysis.py --nodes 4 --lifetime 4h",
    "download": "--session study --output results",
    "sync": "--session study",
    "status": "--all",
    "logs": "--node 0 --follow",
    "down": "--pool gpu",
    "errors": "--session study",
    "replay": "load-7f3a --pdb",
    "report": "--session study",
    "usage": "--since 2026-09-01 --by tag:project",
    "reap": "--what-if",
}
#: Every public name.
PYTHON_EXAMPLES = {
    "connect": 'client = amldask.connect("study")',
    "shared_path": 'table.to_parquet(amldask.shared_path("runs/7"))',
    "data_path": 'dd.read_parquet(amldask.data_path("azureml:maps:3/roads"))',
    "AMLCluster": 'cluster = AMLCluster(pool="cpu", nodes=2)',
    "AMLCluster.from_name": 'cluster = AMLCluster.from_name("study")',
    "AMLCluster.get_client": "client = cluster.get_client()",
    "AMLCluster.scale": "cluster.scale(nodes=4)",
    "AMLCluster.add_pool": 'cluster.add_pool("gpu", nodes=1)',
    "AMLCluster.adapt": 'cluster.adapt(pool="gpu", minimum_nodes=0, maximum_nodes=2)',
    "AMLCluster.wait_for_workers": 'cluster.wait_for_workers(8, timeout="20m")',
    "AMLCluster.sync": 'cluster.sync(code=".")',
    "AMLCluster.job_yaml": 'print(cluster.job_yaml("gpu"))',
    "AMLCluster.get_logs": 'print(cluster.get_logs()["Scheduler"])',
    "AMLCluster.scheduler_address": "Client(cluster.scheduler_address)",
    "AMLCluster.dashboard_link": "print(cluster.dashboard_link)",
    "AMLCluster.close": "cluster.close()",
    "DaskManager": "manager = DaskManager(amldask.connect())",
    "DaskManager.register": "data = manager.register(load_data)",
    "DaskManager.map": 'manager.map(evaluate, items, using=[load_data], item_timeout="10m")',
    "DaskManager.failures": "print(manager.failures[3].reason)",
    "DaskManager.worker_names": "print(manager.worker_names)",
    "DaskManager.num_workers": "print(manager.num_workers)",
    "DaskManager.close": "manager.close()",
    "AmlDaskError": "except amldask.AmlDaskError as error: ...",
}


def tasks():
    fields = Settings.model_fields
    everywhere = ("backend", "subscription", "resource_group", "workspace")
    for name, task in namespace.tasks.items():
        yield f"\n### {name}\n\n{inspect.getdoc(task.body)}\n\n`amldask {name} {TASK_EXAMPLES[name]}`\n"
        settings = []
        for argument in (argument for group in grouped(task).values() for argument in group):
            key = argument.attr_name or argument.name
            if key in fields and argument.help == fields[key].description:
                settings += [f"`{flag(key)}`"] * (key not in everywhere)
            else:
                shown = (
                    key.upper() if argument.positional else flag(key) + " VALUE" * (argument.kind is not bool)
                )
                yield f"- `{shown}`: {argument.help}"
        if settings:
            yield f"- [Settings](#settings): {', '.join(settings)}"


def settings():
    types = {key: name for name, keys in TYPES.items() for key in keys.split()}
    examples = {key: value for section in EXAMPLES.values() for key, value in section.items()}
    for key, field in Settings.model_fields.items():
        stated = re.search(r" \(default: (.*?)\)", field.description)
        default = stated[1] if stated else "false" if field.default is False else "none"
        meaning = field.description.replace(stated[0], "") if stated else field.description
        per_pool = "yes" * (key in PoolSettings.model_fields)
        yield f"| `{key}` | {types[key]} | {default} | `{examples[key]}` | {per_pool} | {meaning} |"


def signature(thing):
    if isinstance(thing, property):
        return f": {inspect.signature(thing.fget).return_annotation}"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return ""
    found = inspect.signature(thing)
    found = found.replace(parameters=[value for name, value in found.parameters.items() if name != "self"])
    return re.sub(r"(: |-> )'(.*?)'", r"\1\2", str(found))


def python():
    public = {name for name in amldask.__all__ if name != "AmlDaskError"}
    members = {f"{name}.{key}" for name in public for key in vars(getattr(amldask, name)) if key[0] != "_"}
    assert public | members <= PYTHON_EXAMPLES.keys(), "Each public name needs an example."
    for name, example in PYTHON_EXAMPLES.items():
        owner, _, member = name.partition(".")
        thing = getattr(amldask, owner)
        thing = getattr(thing, member) if member else thing
        yield f"\n{'####' if member else '###'} {name}\n\n`{name}{signature(thing)}`\n"
        yield f"{inspect.getdoc(thing)}\n\n```python\n{example}\n```"


def page():
    lines = [START, *tasks(), "", SETTINGS, *settings(), "\n## Python", *python()]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
