"""Turns settings into the description of a pool's job. It reads the user's files and creates nothing."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from amldask.errors import AmlDaskError
from amldask.model.spec import JobSpec, Software
from amldask.settings import Settings
from amldask.settings.dask_config import shared_dask_config
from amldask.settings.layers import is_conda_file
from amldask.software.image import conda, image, requirements
from amldask.software.image.versions import PYTHON, installed_versions, other_dask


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
    if given == image.HERE:
        needs = _for_a_copy(settings, python, versions)
        environment = {"image": image.GPU_IMAGE if gpu else image.CPU_IMAGE}
    else:
        lines, built = requirements.requirement_lines(settings.pip), given is None or is_conda_file(given)
        if matched:
            needs = image.choose_software(python, versions, lines)
        else:
            needs = image.unmatched_software(versions if built else (), lines)
        if given is None or built:
            environment = image.built_environment(
                needs, gpu, conda.read_conda_file(Path(given)) if given else None
            )
        else:
            environment = image.named_environment(given)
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
