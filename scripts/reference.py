"""Writes docs/reference.md from the tasks, the settings and the public names.

python scripts/reference.py
"""

import inspect
import re
from pathlib import Path

import amldask
from amldask.cli.tasks import namespace
from amldask.settings.model import PoolSettings, Settings

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
METHODS = ("from_name", "scale", "add_pool", "adapt", "wait_for_workers", "job_yaml", "get_logs")
START = """\
# Reference

`python scripts/reference.py` writes this page from the code. JSON keys are in [Scripting](scripting.md).

## Tasks

`amldask TASK` once installed and `invoke TASK` in a checkout are the same, and tasks chain. Every task takes
`--backend`, `--subscription`, `--resource-group` and `--workspace`."""
SETTINGS = """\
## Settings

Highest first: a flag or argument; `AMLDASK_<KEY>`; the pool's section under `pools:`; the top of
`amldask.yaml` (`$AMLDASK_CONFIG`, else the nearest from the current folder upward); the default. `env`,
`tags`, `mounts` and `pip` add up over those layers, and `limits` only come down. Durations are seconds or
`90s`, `30m`, `8h`, `2d`; `off` disables a limit. `amldask init` writes a file that shows each key's form.

Files may be UTF-8 or UTF-16, with any line endings. One that is above 256 KiB, is nested more than 20 deep,
expands to more than 20,000 values or repeats a key is refused.

Where the workspace is not set, it is looked for in amlhpc's places (`AMLHPC_CLUSTER`; `SUBSCRIPTION`,
`CI_RESOURCE_GROUP` and `CI_WORKSPACE`; `~/.amlhpc/config.json`) and then in Azure ML's `config.json`.

| Key | Per pool | Meaning |
|-|-|-|"""


def flag(name):
    return f"`--{name.replace('_', '-')}`"


def tasks():
    common = ("backend", "subscription", "resource_group", "workspace")
    for name, task in namespace.tasks.items():
        yield f"\n### {name}\n\n{inspect.getdoc(task.body)}\n"
        helps = {each.attr_name or each.name: each.help for each in task.get_arguments()}
        fields = Settings.model_fields
        keys = [key for key in helps if key in fields and helps[key] == fields[key].description]
        yield from (f"- {flag(key)}: {text}" for key, text in helps.items() if key not in keys)
        if keys := [key for key in keys if key not in common]:
            yield f"- [Settings](#settings): {', '.join(map(flag, keys))}"


def described(name, thing, level):
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()
    ]
    signature = inspect.Signature([each for each in parameters if each.name != "self"])
    return f"\n{'#' * level} `{name}{signature}`\n\n{inspect.getdoc(thing)}"


def page():
    lines = [START, *tasks(), "", SETTINGS]
    for key, field in Settings.model_fields.items():
        lines.append(f"| `{key}` | {'yes' * (key in PoolSettings.model_fields)} | {field.description} |")
    lines += [
        "\n## Python",
        described("connect", amldask.connect, 3),
        described("shared_path", amldask.shared_path, 3),
        described("data_path", amldask.data_path, 3),
        described("AMLCluster", amldask.AMLCluster, 3),
    ]
    lines += [described(name, getattr(amldask.AMLCluster, name), 4) for name in METHODS]
    lines.append("\n### `DaskManager(client=None)`\n\nSee [DaskManager](manager.md).")
    lines.append(f"\n### `AmlDaskError`\n\n{inspect.getdoc(amldask.AmlDaskError)}")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
