"""The packages that a script's header declares: as lines for the nodes, and against this environment."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING

from amldask.errors import AmlDaskError, excerpt
from amldask.node.prepare import unmet
from amldask.settings import values
from amldask.settings.header import Header
from amldask.software.image import image, requirements, supported

if TYPE_CHECKING:
    from packaging.requirements import Requirement

#: The keys of `[tool.uv]` that leave unchanged which packages are installed.
HARMLESS_TO_UV = re.compile(
    r"required-version|compile-bytecode|link-mode|(no-)?cache.*|native-tls|python-.*|concurrent-.*|preview.*"
    r"|managed|package|offline|system-certs"
)
#: The keys with which other tools take packages from elsewhere.
OTHER_SOURCES = {"pdm": ("source", "resolution"), "pixi": ("dependencies", "pypi-dependencies")}


def wanted(header: Header, python: str | None) -> list[tuple[Requirement, str]]:
    """Each requirement, with where it stands. For nodes of a known Python, markers are decided here.

    amldask is left out, since it travels with the job's code, and an index's may be a stranger's.
    """
    found = []
    for text, origin in header.dependencies or ():
        requirement = _parsed(text, origin)
        if python and not image.applies(str(requirement), python):
            continue
        if python:
            requirement.marker = None
        if requirement.name != "amldask":
            found.append((requirement, origin))
            continue
        version = requirements.installed_version("amldask")
        if version and not requirement.specifier.contains(version, prereleases=True):
            raise AmlDaskError(f"{origin} asks for {requirement}, and this is {version}. Install that one.")
        found += [(need, origin) for need in _extras(requirement) if need.name != "amldask"]
    return found


def for_nodes(header: Header, python: str | None) -> list[tuple[Requirement, str]]:
    """As `wanted`, for an install far from here."""
    found = wanted(header, python)
    for requirement, origin in found:
        if requirement.url and not re.match(r"(?!(\w+\+)?file:)[\w+]+://", requirement.url):
            raise AmlDaskError(
                f"{origin}: nodes cannot install {excerpt(str(requirement))}, which is on this machine. Send "
                "your own modules with --code, or install it here and give `--environment here`."
            )
    return found


def refuse_other_sources(header: Header) -> None:
    """pip builds the image and reads no other tool's table, so it would install other packages than meant."""
    for tool, table in header.tools.items():
        for key in table if isinstance(table, dict) else ():
            if key in OTHER_SOURCES.get(tool, ()) or (tool == "uv" and not HARMLESS_TO_UV.fullmatch(key)):
                export = f"uv export --script {shlex.quote(str(header.path))} -o pylock.toml"
                fix = f"Run `{export}`" if tool == "uv" else "Export a standard lock file with that tool"
                raise AmlDaskError(
                    f"{header.where('tool', tool, key)}: the nodes' image is built with pip, which does not "
                    f"follow tool.{tool}.{key}. {fix}, and give --pip pylock.toml."
                )


def allows_this_python(header: Header) -> bool:
    from packaging.specifiers import SpecifierSet

    version = re.match(r"[\d.]*\d", platform.python_version())  # A release candidate counts as its release.
    return SpecifierSet(header.requires_python or "").contains(version[0] if version else "0")


def needs_later_python(header: Header) -> bool:
    """Whether it allows no release of this minor version, nor an earlier one."""
    from packaging.specifiers import SpecifierSet

    minors = range(sys.version_info[1] + 1)
    versions = (f"3.{minor}.{patch}" for minor in minors for patch in supported.PATCHES)
    return not any(SpecifierSet(header.requires_python or "").filter(versions))


def check_here(header: Header, why: str, task: str) -> None:
    """Raises unless this environment is what the header asks for. `why` says why it has to be."""
    lines = [str(need) for asked, _ in wanted(header, None) for need in (asked, *_extras(asked))]
    differences = [f"{line} (you have {have})" for line, have in unmet(lines).items()]
    if not allows_this_python(header):
        differences.insert(0, f"Python {header.requires_python} (you have {platform.python_version()})")
    if differences:
        raise AmlDaskError(
            f"The header of {header.path} asks for {', '.join(differences)}, and {why}. Nothing was started. "
            f"Install that, or have uv make such an environment:\n  {_uv_command(header, task)}"
        )


def as_installed(header: Header) -> list[str]:
    """The header's packages in the versions that are installed here, for nodes that are to match."""
    lines = []
    for requirement, _ in wanted(header, None):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        lines.append(str(requirement) if requirement.url else requirement.name + extras)
    return lines


def _parsed(text: str, origin: str) -> Requirement:
    from packaging.requirements import Requirement

    try:
        if re.search(r"[\x00-\x08\n-\x1f]", values.literal(text)):
            raise ValueError(text)
        requirement = Requirement(text)
        if requirement.marker:
            requirement.marker.evaluate()
        if requirements.FILE_NAME.fullmatch(text) or text.endswith((".txt", ".py")):
            raise ValueError(text)
    except (ValueError, KeyError, RecursionError):
        raise AmlDaskError(
            f"{origin}: {excerpt(text)} is no requirement. Give one such as scipy==1.14, or NAME @ URL."
        ) from None
    requirement.name = image.package_name(requirement.name)
    return requirement


def _extras(requirement: Requirement) -> Iterator[Requirement]:
    """What its extras add, as far as the package that is installed here can tell."""
    from packaging.requirements import Requirement

    if not requirement.extras or (requirement.marker and not requirement.marker.evaluate()):
        return
    with suppress(metadata.PackageNotFoundError, ValueError):
        for need in map(Requirement, metadata.requires(requirement.name) or []):
            marker = need.marker
            if not marker or marker.evaluate({"extra": ""}):
                continue
            if any(marker.evaluate({"extra": extra}) for extra in requirement.extras):
                need.marker = None
                yield need


def _uv_command(header: Header, task: str) -> str:
    python = ["--python", header.requires_python] if header.requires_python else []
    script = str(header.path)
    ours = requirements.as_obtained("amldask")
    options = ["--no-project", *python, "--with-requirements", script, "--with", ours]
    return shlex.join(["uv", "run", *options, "amldask", *task.split(), script])
