"""`amldask init`: a commented amldask.yaml to start from."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path

from amldask.cli.command import Flag, command
from amldask.cli.output import say, write_output
from amldask.errors import AmlDaskError
from amldask.settings import Settings
from amldask.settings.layers import config_file
from amldask.settings.workspace import workspace_parts

#: Every setting, in the order of the file, with a value that shows its form.
EXAMPLES = {
    "The workspace. With none, pools are processes on this machine.": {
        "subscription": "00000000-0000-0000-0000-000000000000",
        "resource_group": "my-group",
        "workspace": "my-workspace",
        "backend": "local",
        "credential": "cli",
        "owner": "me@example.org",
    },
    "The session.": {
        "session": "analysis",
        "idle_timeout": "1h",
        "held_timeout": "8h",
        "sleep_after": "15m",
        "keep_every": "10m",
        "keep_limit": "50GiB",
        "keep_directory": "~/kept",
        "repeat_run": "false",
        "budget": "40node-hours",
        "tls": "vault",
        "host": "10.0.1.4",
        "port": "8786",
        "dashboard_port": "8787",
        "scheduler": "tcp://10.0.1.4:8786",
        "code": "src",
    },
    "For `submit`, which then needs no cluster.": {"vm_size": "Standard_D8ds_v4", "spot": "true"},
    "For a platform team.": {"limits": "{nodes: 16, lifetime: 2d}", "templates_dir": "templates"},
    "Pools. Each key from `nodes` down may also stand under `pools:`, for one pool.": {
        "pool": "cpu",
        "nodes": "2",
        "at_least": "1",
        "min_nodes": "0",
        "max_nodes": "8",
        "replace": "false",
        "fallback": "cpu-dedicated",
        "fallback_after": "10m",
        "nworkers": "8",
        "nthreads": "4",
        "memory_limit": "4GiB",
        "resources": "{licence: 1}",
        "gpu": "true",
        "lifetime": "8h",
        "death_timeout": "5m",
        "worker_ports": "30000:30100",
        "local_directory": "/mnt/scratch",
        "working_folder": "scratch",
        "environment": "environment.yml",
        "pip": "[scikit-learn, requirements.txt]",
        "install_at_boot": "true",
        "env": "{OMP_NUM_THREADS: 4}",
        "prologue": "[ulimit -n 8192]",
        "mounts": "{/data: azureml://datastores/workspaceblobstore/paths/data}",
        "outputs": "{/results: azureml://datastores/workspaceblobstore/paths/results}",
        "tags": "{cost-centre: 4711}",
    },
}


def starter_text(known: dict[str, str]) -> str:
    """Everything is commented out, except what is known."""
    lines = ["# Settings for amldask. A flag or an AMLDASK_<KEY> variable overrides what stands here."]
    for section, examples in EXAMPLES.items():
        lines += ["", f"## {section}"]
        for key, example in examples.items():
            about = (Settings.model_fields[key].description or "").replace(" Repeat for more.", "")
            lines += ["", *textwrap.wrap(about, 100, initial_indent="## ", subsequent_indent="## ")]
            lines.append(f"{key}: {_plain(known[key])}" if key in known else f"# {key}: {example}")
    return "\n".join([*lines, "", "# pools:", "#   gpu: {nodes: 1, lifetime: 4h}", ""])


def _plain(value: str) -> str:
    return value if value == "here" else json.dumps(value)


@command(flags={"output": Flag("The file to write, or - for stdout (default: amldask.yaml).")})
def init(settings: Settings, output: str | None) -> None:
    """Write a commented amldask.yaml, with the workspace filled in if one is found."""
    from amldask.software.copy.archive import can_be_copied

    output = output or "amldask.yaml"
    if output != "-" and Path(output).exists():
        raise AmlDaskError(f"{output} exists, and is left as it is. Use --output - to see every setting.")
    known = {"backend": "local"} if settings.backend == "local" else workspace_parts(settings)[0]
    before = config_file()
    known = dict(known) | ({"environment": "here"} if can_be_copied() else {})
    write_output(output, starter_text(known | {"sleep_after": "15m"}))
    if output != "-":
        say(f"Wrote {output}.")
    if before and before != config_file():
        say(f"Warning: only the nearest file is read, so {before} no longer applies here.")
