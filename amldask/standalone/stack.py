"""Chooses the Python and the packages of a standalone job, which nothing on this machine has to match."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.checks import preflight
from amldask.errors import AmlDaskError
from amldask.model.spec import Software
from amldask.model.words import Say
from amldask.session import builder
from amldask.settings import Settings
from amldask.settings.header import Header
from amldask.settings.layers import is_pylock
from amldask.software.image import conda, conflicts, declared, image, locks, requirements, supported
from amldask.software.image.image import package_name
from amldask.software.image.supported import VersionDemand
from amldask.software.image.versions import PYTHON, installed_versions
from amldask.standalone.snapshot import CodeSnapshot

#: What amldask's own parts need on the first node, by the word that shows a script to use them.
OWN_NEEDS = {"DaskManager": "pydantic", "shared_path": "adlfs", "data_path": "adlfs"}
FOR_THE_REPORT = "bokeh"


def under_header(settings: Settings, header: Header, task: str, local: bool, say: Say) -> Settings:
    """The settings, less an `environment` of the file's, which a header's Python and packages outrank."""
    if not header.names_software:
        return settings
    is_explicit = "environment" in settings.origin.given
    is_only_python = header.dependencies is None and declared.allows_this_python(header)
    if local:
        declared.check_here(header, "with no workspace the job runs in this environment", task)
    elif settings.environment == image.HERE and (is_explicit or is_only_python):
        declared.check_here(header, "`--environment here` gives the nodes a copy of this environment", task)
    elif settings.environment and not is_explicit and header.dependencies is not None:
        say(f"The nodes get the Python and packages of {header.path}, not the settings' environment.")
        return settings.model_copy(update={"environment": None})
    elif settings.environment == image.HERE:
        say(f"The nodes get the Python of {header.path} in a new image, not a copy of this environment.")
        return settings.model_copy(update={"environment": None})
    return settings


def choose(settings: Settings, snapshot: CodeSnapshot, machines: builder.Machines, say: Say) -> builder.Stack:
    """The versions that are installed here, unless the script, a lock or the user's lines ask for others."""
    header = Header(snapshot.header.path) if machines.share else snapshot.header
    if settings.environment == image.HERE:
        return builder.choose_stack(settings, machines.gpu)
    own = {FOR_THE_REPORT, *(name for word, name in OWN_NEEDS.items() if snapshot.mentions(word))}
    versions = installed_versions()
    versions |= {name: version for name in own if (version := requirements.installed_version(name))}
    lock_files = locks.among(settings.pip)
    if header.dependencies is not None or lock_files:
        _mention_lock(header, lock_files, say)
        return _unmatched(settings, header, own, machines.gpu)
    if preflight.builds_image(settings) and not header.requires_python:
        stack = None
        with suppress(AmlDaskError):  # They ask for another Python or Dask. Any other mistake raises again.
            stack = builder.choose_stack(settings, machines.gpu, versions=versions)
        if stack:
            preflight.check_packages(settings)
            return stack
    return _unmatched(settings, header, set(versions), machines.gpu)


def _mention_lock(header: Header, given: list[Path], say: Say) -> None:
    if not given and Path(f"{header.path}.lock").exists():
        say(
            f"The nodes get the newest versions that the header allows. For those of {header.path}.lock, run "
            f"`uv export --script {shlex.quote(str(header.path))} -o pylock.toml` and give --pip pylock.toml."
        )


def _unmatched(settings: Settings, header: Header, helpful: set[str], gpu: bool) -> builder.Stack:
    """`helpful` names packages that an image gets in any version, if nothing else asks for them."""
    is_built = preflight.builds_image(settings)
    conda_file = (
        conda.read_conda_file(Path(settings.environment)) if is_built and settings.environment else None
    )
    lock_files = locks.among(settings.pip)
    pythons = supported.pythons(list(_python_demands(header, lock_files, conda_file)), near=PYTHON)
    python = _first_locked(list(pythons), lock_files) if is_built or lock_files else None
    lines = _lines(settings, header, python)
    dask = supported.dask_line(list(_dask_demands(lines, conda_file, python)), capped=is_built)
    options = [line for line in lines if line.startswith("-")]
    required = {dask, *lines}.difference(options)
    advised = helpful.difference(image.DASK, map(package_name, required)) if is_built else set()
    software = Software(
        python, sorted(required), sorted(advised), list(dict.fromkeys(options)), (), header.requires_python
    )
    if not is_built or python is None:
        locks.refuse_other_lock(str(settings.environment))
        return builder.Stack(software, image.named_environment(str(settings.environment)))
    conflicts.refuse_conflicts(software.required, ours=())
    return builder.Stack(software, image.built_environment(software, gpu, conda_file, pythons[python]))


def _python_demands(header: Header, lock_files: list[Path], conda_file: Any) -> Iterator[VersionDemand]:
    if wanted := header.requires_python:
        yield supported.pip_demand(f"{header.where('requires-python')} asks for Python {wanted}", wanted)
    for path in lock_files:
        if wanted := locks.requires_python(path):
            yield supported.pip_demand(f"{path} is for Python {wanted}", wanted)
    for line in conda_file["dependencies"] if conda_file and "dependencies" in conda_file else ():
        if isinstance(line, str) and package_name(line) == "python":
            yield supported.conda_demand(f"The conda file asks for {line}", line)


def _dask_demands(lines: dict[str, str], conda_file: Any, python: str | None) -> Iterator[VersionDemand]:
    from packaging.requirements import Requirement

    lines = dict(lines)
    for item in (conda_file or {}).get("dependencies", ()):
        if isinstance(item, dict):
            lines |= dict.fromkeys(item["pip"], "The conda file")
        elif package_name(item).removesuffix("-core") in image.DASK:
            yield supported.conda_demand(f"The conda file asks for {item}", item)
    for line, origin in lines.items():
        if package_name(line) not in image.DASK or not image.applies(line, python):
            continue
        if specifiers := str(Requirement(line).specifier):
            yield supported.pip_demand(f"{origin} asks for {line}", specifiers)


def _first_locked(pythons: list[str], lock_files: list[Path]) -> str:
    """The first Python that the locks have every package for. One that pip wrote suits only one."""
    errors = []
    for python in pythons:
        try:
            for path in lock_files:
                locks.pip_lines(path, python)
        except AmlDaskError as error:
            errors.append(error)
        else:
            return python
    raise errors[0]


def _lines(settings: Settings, header: Header, python: str | None) -> dict[str, str]:
    """pip's lines, each with who asks for it. The header replaces the file's plain lines on its packages."""
    added = [
        line for line in requirements.requirement_lines(settings.pip, python) if image.applies(line, python)
    ]
    lock_files = locks.among(settings.pip)
    if not lock_files:
        declared.refuse_other_sources(header)
    read = declared.wanted if lock_files else declared.for_nodes
    own = {str(requirement): origin for requirement, origin in read(header, python)}
    explicit = [
        item for item in settings.pip if is_pylock(item) or item in settings.origin.given.get("pip", ())
    ]
    kept = set(map(package_name, requirements.requirement_lines(explicit, python)))
    replaced = set(map(package_name, own)) - kept
    lines = {line: "--pip" for line in added if package_name(line) not in replaced}
    conflicts.refuse_contradictions(own | lines)
    if not lock_files:
        return own | lines
    for line, origin in own.items():
        if package_name(line) not in kept:
            raise AmlDaskError(f"{origin} asks for {line}, which {lock_files[0]} lacks. Export that again.")
    return lines
