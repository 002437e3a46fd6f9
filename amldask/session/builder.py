"""Makes every job's spec: a pool's, a standalone one and a rendered one. It reads files and creates none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from amldask.backends.base import Compute
from amldask.errors import AmlDaskError
from amldask.model.session import SchedulerRecord
from amldask.model.spec import JobSpec, Software
from amldask.node.messages import Project, Script, Shared
from amldask.settings import Settings
from amldask.settings.dask_config import shared_dask_config
from amldask.settings.layers import is_conda_file
from amldask.software.image import conda, image, locks, requirements
from amldask.software.image.versions import PYTHON, installed_versions, other_dask


def guess_gpu(settings: Settings) -> bool:
    """For when no VM size can be asked."""
    return "gpu" in settings.pool.lower() if settings.gpu is None else settings.gpu


def lifetime(settings: Settings) -> float | None:
    """The pool's lifetime within the team's ceiling, which also stands in where the user gave none."""
    return min(filter(None, (settings.lifetime, settings.limits.lifetime)), default=None)


@dataclass(frozen=True)
class Machines:
    """What is known of the nodes. Offline, that is only a guess at their GPUs."""

    gpu: bool
    compute: Compute | None = None
    fallback: Compute | None = None
    #: How many nodes share this machine, on the local backend.
    share: int | None = None


@dataclass(frozen=True)
class Places:
    """What tasks get of the caller's."""

    shared: Shared | None = None
    #: The datastore path of `shared`, for nodes that reach it as a mount.
    shared_mount: str | None = None
    directory: str | None = None
    project: Project | None = None


@dataclass(frozen=True)
class Standalone:
    """What a job has that runs its own scheduler and a script."""

    script: Script
    code: str
    component: str | None = None
    results_mount: str | None = None
    results_problem: str = ""


class Stack(NamedTuple):
    """What the nodes must have installed, and the job's `environment` value."""

    software: Software
    environment: str | dict[str, Any]


def build(
    settings: Settings,
    session: str,
    scheduler: SchedulerRecord,
    machines: Machines,
    stack: Stack | None = None,
    folders: Places | None = None,
    standalone: Standalone | None = None,
    deadline: float | None = None,
) -> JobSpec:
    """Without a `stack`, the nodes get the versions that are installed here."""
    software, environment = stack or choose_stack(settings, machines.gpu)
    compute = machines.compute
    is_serverless = bool(standalone and settings.serverless and not machines.share)
    is_split = bool(settings.max_nodes or settings.at_least)
    return JobSpec(
        settings=settings,
        session=session,
        nodes=1 if is_split else settings.nodes,
        scheduler=scheduler.address,
        scheduler_id=scheduler.id,
        tls=scheduler.tls,
        key_url=scheduler.key_url,
        is_guest=not scheduler.own,
        software=software,
        environment=environment,
        dask_config=shared_dask_config(),
        lifetime=lifetime(settings),
        deadline=deadline,
        gpu=machines.gpu,
        share=machines.share,
        shared_memory=compute.shared_memory if compute else None,
        identities=[*compute.identities] if compute else [],
        managed_identity=bool(is_serverless and compute and compute.has_identity),
        fallback=_on_fallback(machines.fallback),
        **vars(folders or Places()),
        **(vars(standalone) if standalone else {}),
    )


def rebuild(spec: JobSpec, settings: Settings, scheduler: SchedulerRecord, machines: Machines) -> JobSpec:
    """For a live pool, whose nodes must be alike. So its packages and folders are not read again."""
    fallback = _on_fallback(machines.fallback)
    return replace(spec, settings=settings, tls=scheduler.tls, share=machines.share, fallback=fallback)


def _on_fallback(compute: Compute | None) -> dict[str, Any]:
    if compute is None:
        return {}
    return {
        "compute": compute.name,
        "shared_memory": compute.shared_memory,
        "identities": [*compute.identities],
    }


def choose_stack(
    settings: Settings,
    gpu: bool,
    python: str | None = PYTHON,
    versions: Mapping[str, str] | None = None,
) -> Stack:
    """Versions that are not given are those found here."""
    versions = installed_versions() if versions is None else versions
    given = settings.environment
    if given == image.HERE:
        stock = image.GPU_IMAGE if gpu else image.CPU_IMAGE
        return Stack(_for_a_copy(settings, python, versions), {"image": stock})
    lines = requirements.requirement_lines(settings.pip, python)
    is_built = given is None or is_conda_file(given)
    software = image.choose_software(python, locks.beside(settings.pip, lines, versions), lines)
    if given and not is_built:
        locks.refuse_other_lock(given)
        return Stack(software, image.named_environment(given))
    conda_file = conda.read_conda_file(Path(given)) if given else None
    return Stack(software, image.built_environment(software, gpu, conda_file))


def _for_a_copy(settings: Settings, python: str | None, versions: Mapping[str, str]) -> Software:
    problem = other_dask(versions) or (
        python not in (None, PYTHON) and f"The scheduler runs Python {python}, not {PYTHON}."
    )
    if problem:
        raise AmlDaskError(
            f"Nodes cannot run a copy of this environment. {problem} Start a new session from it."
        )
    if lacking := requirements.not_installed(settings.pip):
        raise AmlDaskError(
            f"With `environment: here` nodes get what is installed here, and that lacks {lacking[0]}, which "
            "--pip names. Install it, or leave out `environment: here` to have an image built."
        )
    return image.choose_software(python, {name: versions[name] for name in image.DASK}, [])
