"""What every reader of the workspace can see of a job, and the refusal of a secret there."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from amldask.errors import AmlDaskError
from amldask.model.spec import JobSpec
from amldask.settings.dask_config import leaves
from amldask.settings.sensitive import holds_secret, is_secret

#: Variables that Azure ML reads before the job's command starts.
READ_BY_AZURE = re.compile(
    r"DATASET_MOUNT_\w+|DATASET_RESERVED_FREE_DISK_SPACE|RSLEX_\w+|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES)"
)
#: `NAME=VALUE`, `--name=VALUE` or `--name VALUE` in a shell line, unless the shell works the value out.
ASSIGNMENT = re.compile(r"""(\w[\w-]*(?==)|--[\w-]+)[= ]["']?([^\s"'$`-][^\s"']*)""")


def read_by_azure(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in sorted(env) if READ_BY_AZURE.fullmatch(name)}


def refuse_secrets(job: JobSpec) -> None:
    """A local job has no readers."""
    if job.share:
        return
    for what, fix in _secrets(job):
        raise AmlDaskError(
            f"{what} looks like a secret, and every reader of the workspace would see it. {fix}"
        )


def _secrets(job: JobSpec) -> Iterator[tuple[str, str]]:
    """Where each is, never what it is, and what to do."""
    settings = job.settings
    yield from _in_image(job.environment)
    for place, source in {**settings.mounts, **settings.outputs}.items():
        if holds_secret(source) and not job.component:
            yield f"The address of {place}", "Register it as a datastore, and mount that."
    for tag, value in settings.tags.items():
        if holds_secret(value):
            yield f"The value of the tag {tag}", "Remove it."
    for name, value in read_by_azure(settings.env).items():
        if is_secret(name, value):
            yield name, "Azure ML reads variables of that name from the job itself, so choose another."
    if job.tls == "off":
        for what in _in_private_file(job):
            yield what, "Leave TLS on, which keeps it out of the job, or have tasks read it from Key Vault."


def _in_image(environment: Any) -> Iterator[tuple[str, str]]:
    """Azure ML builds an image from the job's own definition."""
    conda = environment.get("conda_file", {}) if isinstance(environment, dict) else {}
    for name, value in (conda.get("variables") or {}).items():
        if is_secret(name, str(value)):
            yield f"The variable {name} of the conda file", "Give it with --env."
    if holds_secret(str(environment)):
        yield (
            "A URL in --pip or --environment",
            "Install the package here and use `environment: here`, or have nodes install it: name an "
            "--environment and add --install-at-boot.",
        )


def _in_private_file(job: JobSpec) -> Iterator[str]:
    yield from (name for name, value in job.settings.env.items() if is_secret(name, value))
    for number, line in enumerate(job.settings.prologue, 1):
        if holds_secret(line) or any(is_secret(*pair) for pair in ASSIGNMENT.findall(line)):
            yield f"Part of line {number} of the prologue"
    if any(map(holds_secret, job.software.pip_lines)):
        yield "A URL in --pip"
    for path, value in leaves(job.dask_config):
        if holds_secret(str(value)):
            yield f"Dask's setting {'.'.join(path)}"
    arguments = job.script["arguments"] if job.script else []
    for number, argument in enumerate(arguments, 1):
        before = arguments[number - 2] if number > 1 else ""
        name, _, value = argument.partition("=")
        if is_secret(name, value) or is_secret(before if before.startswith("-") else "", argument):
            yield f"The script's argument {number}"
