"""Renders the job YAML and the entrypoint. The same JobSpec and templates give the same text."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from amldask.assets import asset_folder
from amldask.errors import AmlDaskError
from amldask.jobs import private, public
from amldask.model.spec import JobSpec
from amldask.node.messages import PRIVATE_VARIABLE
from amldask.settings.files import parse_yaml, read_text

JOB, ENTRYPOINT, COMPONENT = "job.yaml.j2", "entrypoint.sh.j2", "component.yaml.j2"
#: Among a component's code, since it can have no input that its step does not give.
LAUNCHER_FILE, ARCHIVE_FILE = "amldask-job/launcher.zip", "amldask-job/environment.tar.zst"
#: An override reaches the template that it replaces as `amldask/NAME`.
OURS = "amldask/"
#: Unbounded, a mount's cache fills the disk that workers spill to.
MOUNT_CACHE = "4GB"
#: Milliseconds. Unbounded, a node would never see that another has changed a file.
ATTRIBUTE_CACHE = "1000"


def render_entrypoint(job: JobSpec) -> str:
    text = _render(ENTRYPOINT, job)
    if PRIVATE_VARIABLE not in text:
        raise AmlDaskError(
            f"{job.settings.templates_dir}/{ENTRYPOINT} does not run the job's private file. Start it with "
            f'{{% extends "{OURS}{ENTRYPOINT}" %}}.'
        )
    return text


def render_job(job: JobSpec) -> str:
    """It raises for a value that is too long, and for a secret that the job would publish."""
    private.check_sizes(job)
    public.refuse_secrets(job)
    if job.component:
        return _render(COMPONENT, job, entrypoint=render_entrypoint(job))
    variables = _variables(job)
    text = _render(JOB, job, entrypoint=render_entrypoint(job), variables=variables)
    if job.settings.templates_dir:
        _check_override(text, job, variables)
    return text


def _variables(job: JobSpec) -> dict[str, str]:
    """Those that every reader of the workspace sees."""
    variables = _as_amlhpc(job) | public.read_by_azure(job.settings.env)
    if job.inputs or job.outputs:
        variables.setdefault("DATASET_MOUNT_CACHE_SIZE", MOUNT_CACHE)
    is_probed = job.project_mount or job.results_mount
    if is_probed:
        variables["HDF5_USE_FILE_LOCKING"] = "FALSE"  # A mount need have no locks.
    if job.outputs:
        variables.setdefault("DATASET_MOUNT_ATTRIBUTE_CACHE_TTL", "0" if is_probed else ATTRIBUTE_CACHE)
    # With no `$` left in it, Azure ML finds nothing in the JSON to evaluate.
    variables["AMLDASK_NODE_PER_JOB"] = private.compact(private.per_job(job)).replace("$", "\\u0024")
    if job.tls == "off":
        variables["AMLDASK_NODE_PACKED"] = private.as_variable(job)
    return variables


def _as_amlhpc(job: JobSpec) -> dict[str, str]:
    """For whoever reads a pool's job as amlhpc's. The entrypoint unsets them, as Dask would read them too."""
    if job.script:
        return {}
    return {
        "DASK_SCHEDULER": job.scheduler,
        "DASK_SESSION": job.session,
        "DASK_POOL": job.pool,
        "DASK_NWORKERS": str(job.settings.nworkers or 0),
        "DASK_NTHREADS": str(job.settings.nthreads or 0),
        "DASK_WORKER_PORTS": "{}:{}".format(*job.settings.worker_ports),
    }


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


def _check_override(text: str, job: JobSpec, variables: dict[str, str]) -> None:
    """An override may add what it likes, but not make a job that cannot be found or that bills idle nodes."""
    where = f"The job rendered from {job.settings.templates_dir}"
    document = parse_yaml(text, where)  # It refuses a repeated key, which would undo ours or be dropped.
    document = document if isinstance(document, dict) else {}
    if "name" in document:
        raise AmlDaskError(f"{where} has a name, so it could be submitted only once. Remove that line.")
    needed: dict[tuple[str, ...], Any] = {("properties", key): value for key, value in job.labels.items()}
    needed |= {("resources", "instance_count"): job.nodes, ("distribution", "process_count_per_instance"): 1}
    needed |= {("environment_variables", key): value for key, value in variables.items()}
    needed |= {("limits", "timeout"): job.timeout} if job.timeout else {}
    keys = {"compute": not job.serverless, "code": job.script, "outputs": job.outputs}
    lacking = [key for key in ("command", "environment", *keys) if keys.get(key, 1) and not document.get(key)]
    for (section, key), value in needed.items():
        if not isinstance(table := document.get(section), dict) or table.get(key) != str(value):
            lacking.append(f"{section}.{key}")
    if job.tls != "off" and "private_file" not in (document.get("inputs") or ()):
        lacking.append("inputs.private_file")
    if lacking:
        raise AmlDaskError(f'{where} lacks {lacking[0]}. Start it with {{% extends "{OURS}{JOB}" %}}.')
