"""Renders the job YAML and the entrypoint. The same JobSpec and templates give the same text."""

from __future__ import annotations

import base64
import json
import re
import shlex
import traceback
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

import amldask.node
from amldask.assets import asset_folder
from amldask.errors import AmlDaskError
from amldask.jobs.spec import JobSpec
from amldask.settings import set_aside
from amldask.settings.files import parse_yaml, read_text

JOB, ENTRYPOINT, COMPONENT = "job.yaml.j2", "entrypoint.sh.j2", "component.yaml.j2"
#: Among a component's code, since it can have no variables and no input of ours.
VARIABLES_FILE, ARCHIVE_FILE = "amldask-job/variables.sh", "amldask-job/environment.tar.zst"
#: An override reaches the template that it replaces as `amldask/NAME`.
OURS = "amldask/"
#: Linux starts no program that has a longer variable.
MAX_VARIABLE = 128 * 1024
#: Unbounded, a mount's cache fills the disk that workers spill to.
MOUNT_CACHE = "4GB"
#: Milliseconds. Unbounded, a node would never see that another has changed a file.
ATTRIBUTE_CACHE = "1000"
#: Of `amldask.node`. Each imports only those before it.
LAUNCHER_MODULES = (
    "messages",
    "layout",
    "prepare",
    "imports",
    "shared",
    "survey",
    "manifest",
    "relocate",
    "archive",
    "layers",
    "effects",
    "caller",
    "probe",
    "project",
    "rules",
    "strays",
    "watch",
    "folders",
    "worker",
    "launcher",
)
STANDALONE_MODULES = ("repeat", "script", "results", "job_rules", "child", "host", "standalone")


def render_entrypoint(job: JobSpec) -> str:
    return _render(ENTRYPOINT, job)


def render_job(job: JobSpec) -> str:
    if job.component:
        _variables(job)  # It refuses what is too long.
        return _render(COMPONENT, job, entrypoint=render_entrypoint(job))
    text = _render(JOB, job, entrypoint=render_entrypoint(job), variables=_variables(job))
    if job.settings.templates_dir:
        _check_override(text, job)
    return text


def variables_file(job: JobSpec) -> str:
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in _variables(job).items()]
    return "".join(lines) + f'export AMLDASK_NODE_ARCHIVE="$PWD/{ARCHIVE_FILE}"\n' * bool(job.archive)


def _variables(job: JobSpec) -> dict[str, str]:
    # With no `$` left in it, Azure ML finds nothing in the JSON to evaluate.
    spec = json.dumps(job.for_launcher, sort_keys=True, separators=(",", ":")).replace("$", "\\u0024")
    variables = dict(sorted(set_aside.for_job(job.settings.env).items()))
    if job.inputs or job.outputs:
        variables.setdefault("DATASET_MOUNT_CACHE_SIZE", MOUNT_CACHE)
    is_probed = job.project_mount or job.results_mount
    if is_probed:
        variables.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")  # A mount need have no locks.
    if job.outputs:
        variables.setdefault("DATASET_MOUNT_ATTRIBUTE_CACHE_TTL", "0" if is_probed else ATTRIBUTE_CACHE)
    if job.settings.prologue:
        variables["AMLDASK_NODE_PROLOGUE"] = "\n".join(job.settings.prologue)
    variables["AMLDASK_NODE_SPEC"] = spec
    sources = {
        "AMLDASK_NODE_PROLOGUE": "the prologue",
        "AMLDASK_NODE_SPEC": "--pip, your Dask config and a script's arguments",
    }
    for name, value in variables.items():
        if len(f"{name}={value}".encode()) >= MAX_VARIABLE:
            raise AmlDaskError(
                f"A node takes at most {MAX_VARIABLE // 1024} KiB for {sources.get(name, '--env ' + name)}. "
                "Shorten it, or send it as a file with --code."
            )
    return variables | {"AMLDASK_NODE_LAUNCHER": packed_launcher(bool(job.script))}


@cache
def packed_launcher(standalone: bool = False) -> str:
    """The launcher's modules, unchanged, in one compressed script."""
    folder = Path(amldask.node.__file__).parent
    names = LAUNCHER_MODULES + STANDALONE_MODULES * standalone
    sources = {name: (folder / f"{name}.py").read_text("utf-8") for name in names}
    script = (folder / "bootstrap.py").read_text("utf-8") + f"\nstart({sources!a})\n"
    return base64.b64encode(zlib.compress(script.encode(), 9)).decode()


@cache
def _ours(name: str) -> str | None:
    path = asset_folder("templates") / name.removeprefix(OURS)
    return read_text(path) if path.is_file() else None


@lru_cache(1)
def _environment(source: Callable[[str], Any]) -> jinja2.Environment:
    loader, undefined = jinja2.FunctionLoader(source), jinja2.StrictUndefined
    environment = jinja2.Environment(
        loader=loader, undefined=undefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"quote": _quoted, "yaml": _block}
    return environment


def _render(name: str, job: JobSpec, **values: Any) -> str:
    folder = job.settings.templates_dir
    if (
        folder
        and not job.overrides
        and not any((folder / each).is_file() for each in (JOB, ENTRYPOINT, COMPONENT))
    ):
        raise AmlDaskError(f"templates_dir {folder} holds neither {JOB} nor {ENTRYPOINT}. Check the path.")

    def source(wanted: str) -> tuple[str, str, None] | str | None:
        path = (folder or Path()) / wanted
        if not wanted.startswith(OURS) and wanted not in job.overrides and path.is_file():
            job.overrides[wanted] = read_text(path)
        return (job.overrides[wanted], str(path), None) if wanted in job.overrides else _ours(wanted)

    environment = _environment(source if folder else _ours)
    try:
        return environment.get_template(name).render(job=job, **values)
    except RecursionError:
        raise AmlDaskError(
            f'{folder}/{name} extends or includes itself. Ours is {{% extends "{OURS}{name}" %}}.'
        ) from None
    except Exception as error:  # An override's expressions can raise anything.
        if not folder or isinstance(error, AmlDaskError):
            raise
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if Path(each.filename).parent == folder
        ]
        where = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else folder / name
        reason = (
            f"no template {error}" if isinstance(error, jinja2.TemplateNotFound) else str(error).rstrip(".")
        )
        raise AmlDaskError(f"{where}: {reason}. Correct the template.") from None


def _quoted(value: Any) -> str:
    if re.fullmatch(r"[A-Za-z0-9+/=]*", str(value)):  # Such as the launcher, which PyYAML is slow to scan.
        return f'"{value}"'
    return yaml.safe_dump(str(value), default_style='"', width=2**31).rstrip("\n")


def _block(value: Any) -> str:
    return (
        _quoted(value)
        if isinstance(value, str)
        else yaml.safe_dump(value, sort_keys=False, width=2**31).strip()
    )


def _check_override(text: str, job: JobSpec) -> None:
    """An override may add what it likes, but not make a job that cannot be found or that bills idle nodes."""
    where = f"The job rendered from {job.settings.templates_dir}"
    document = parse_yaml(text, where)  # It refuses a repeated key, which would undo ours or be dropped.
    document = document if isinstance(document, dict) else {}
    if "name" in document:
        raise AmlDaskError(f"{where} has a name, so it could be submitted only once. Remove that line.")
    needed: dict[tuple[str, ...], Any] = {("properties", key): value for key, value in job.labels.items()}
    needed |= {("resources", "instance_count"): job.nodes, ("distribution", "process_count_per_instance"): 1}
    needed |= {("environment_variables", key): value for key, value in _variables(job).items()}
    needed |= {("limits", "timeout"): job.timeout} if job.timeout else {}
    keys = {"compute": not job.serverless, "code": job.script, "outputs": job.outputs}
    lacking = [key for key in ("command", "environment", *keys) if keys.get(key, 1) and not document.get(key)]
    for (section, key), value in needed.items():
        if not isinstance(table := document.get(section), dict) or table.get(key) != str(value):
            lacking.append(f"{section}.{key}")
    if lacking:
        raise AmlDaskError(f'{where} lacks {lacking[0]}. Start it with {{% extends "{OURS}{JOB}" %}}.')
