"""Turns settings into the description of a pool's job. It reads the user's files and creates nothing."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from amldask.environment import conda, requirements, software
from amldask.errors import AmlDaskError
from amldask.jobs.spec import JobSpec
from amldask.settings import Settings
from amldask.settings.dask_config import shared_dask_config
from amldask.settings.layers import is_conda_file

PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"


def installed_versions() -> dict[str, str]:
    """Of the packages that nodes should match, those that this Python has."""
    found = {name: requirements.installed_version(name) for name in software.PINNED}
    return {name: version for name, version in found.items() if version}


def other_dask(running: Mapping[str, str]) -> str | None:
    """Says so if a scheduler with these versions could not work with a copy of this environment."""
    for name in software.DASK:
        if running.get(name) != (installed := requirements.installed_version(name)):
            return (
                f"You have {name} {installed}, but the scheduler runs {running.get(name)}, and workers must "
                "match it."
            )
    return None


def guess_gpu(settings: Settings) -> bool:
    """For when no VM size can be asked."""
    return "gpu" in settings.pool.lower() if settings.gpu is None else settings.gpu


def lifetime(settings: Settings) -> float | None:
    """The pool's lifetime within the team's ceiling, which also stands in where the user gave none."""
    return min(filter(None, (settings.lifetime, settings.limits.lifetime)), default=None)


def describe(
    settings: Settings,
    session: str,
    scheduler: str,
    gpu: bool,
    python: str | None = PYTHON,
    versions: Mapping[str, str] | None = None,
    matched: bool = True,
) -> JobSpec:
    """A job that is bound to no scheduler's identity. Versions that are not given are those found here."""
    versions = installed_versions() if versions is None else versions
    given = settings.environment
    environment: str | dict[str, object]
    if given == software.HERE:
        needs = _for_a_copy(settings, python, versions)
        environment = {"image": software.GPU_IMAGE if gpu else software.CPU_IMAGE}
    else:
        lines, built = requirements.requirement_lines(settings.pip), given is None or is_conda_file(given)
        if matched:
            needs = software.choose_software(python, versions, lines)
        else:
            needs = software.unmatched_software(versions if built else (), lines)
        if given is None or built:
            environment = software.built_environment(
                needs, gpu, conda.read_conda_file(Path(given)) if given else None
            )
        else:
            environment = software.named_environment(given)
    return JobSpec(
        settings=settings,
        session=session,
        nodes=settings.nodes,
        scheduler=scheduler,
        software=needs,
        environment=environment,
        lifetime=lifetime(settings),
        dask_config=shared_dask_config(),
        gpu=gpu,
        tls=settings.tls,
    )


def _for_a_copy(settings: Settings, python: str | None, versions: Mapping[str, str]) -> software.Software:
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
    return software.choose_software(python, {name: versions[name] for name in software.DASK}, [])


def until(job: JobSpec, deadline: float | None) -> JobSpec:
    """The job as it is submitted now, with the time that is left."""
    return replace(job, deadline=deadline, lifetime=deadline and max(deadline - time.time(), 1))


def dump(job: JobSpec) -> dict[str, Any]:
    return dict(to_jsonable_python(vars(job) | {"settings": vars(job.settings)}))


def load(dumped: Mapping[str, Any]) -> JobSpec:
    settings, needs = Settings.model_validate(dumped["settings"]), software.Software(*dumped["software"])
    return JobSpec(**{**dumped, "settings": settings, "software": needs})
