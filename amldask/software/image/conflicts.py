"""Finds requirements that cannot hold together, from the metadata of what is installed here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING

from amldask.errors import AmlDaskError
from amldask.software.image.image import package_name

if TYPE_CHECKING:
    from packaging.requirements import Requirement
    from packaging.specifiers import SpecifierSet

#: Dask's extras, by the package whose presence shows that they will be used. pip would not check them.
DASK_EXTRAS = {"numpy": "array", "pandas": "dataframe"}


def refuse_conflicts(lines: Iterable[str], ours: Collection[str]) -> None:
    """`lines` are pip's, and `ours` those among them that only repeat what is installed here."""
    from packaging.requirements import Requirement

    wanted: dict[str, Requirement] = {}
    for line in lines:
        with suppress(ValueError):  # An option, or a URL.
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate():
                wanted.setdefault(package_name(line), requirement).specifier &= requirement.specifier
    for name, requirement in wanted.items():
        implied = [extra for sign, extra in DASK_EXTRAS.items() if name == "dask" and sign in wanted]
        for need, extra in _needs(requirement, implied):
            other = wanted.get(package_name(need.name))
            if other is None or _possible(need.specifier & other.specifier):
                continue
            user = f"dask.{extra}" if extra else str(requirement)
            problem = f"The nodes would get {other}, but {user} needs {need.name}{need.specifier}."
            if str(other) in ours:
                raise AmlDaskError(
                    f"{problem} That version is the one installed here. Upgrade it, or better, work in an "
                    "environment of its own, as the README shows."
                    + (f" To do without {user}, pass --pip {other}." if extra else "")
                )
            if not extra:
                raise AmlDaskError(
                    f"{problem} Drop that requirement, or add a version of {name} that allows it."
                )


def refuse_contradictions(origins: Mapping[str, str]) -> None:
    """Raises if no version fits all lines on one package. `origins` says of each line who asks for it."""
    from packaging.requirements import Requirement

    earlier: dict[str, list[Requirement]] = {}
    asker = {}
    for line, origin in origins.items():
        if line.startswith("-") or (requirement := Requirement(line)).marker:
            continue
        asker[requirement] = origin
        for other in earlier.setdefault(package_name(line), []):
            if not _possible(requirement.specifier & other.specifier):
                raise AmlDaskError(
                    f"{asker[other]} asks for {other}, and {origin} for {requirement}. No version is both: "
                    "change one of them."
                )
        earlier[package_name(line)].append(requirement)


def _needs(requirement: Requirement, implied: list[str]) -> Iterator[tuple[Requirement, str]]:
    """What the package needs, if it is pinned to the version here. Each with the implied extra that asks."""
    from packaging.requirements import Requirement

    with suppress(metadata.PackageNotFoundError, ValueError):  # Old packages have malformed metadata.
        found = metadata.distribution(requirement.name)
        exact = any(each.operator == "==" and "*" not in each.version for each in requirement.specifier)
        if exact and requirement.specifier.contains(found.version, prereleases=True):
            for need in map(Requirement, found.requires or []):
                for extra in ("", *requirement.extras, *implied):
                    if need.marker is None or need.marker.evaluate({"extra": extra}):
                        yield need, "" if extra in requirement.extras else extra
                        break


def _possible(specifiers: SpecifierSet) -> bool:
    """If any version fits, then 0 does, or one that is named, or one just above that."""
    from packaging.version import Version

    named = [each.version.removesuffix(".*") for each in specifiers]
    with suppress(ValueError):
        above = [Version(each).base_version + ".0.0.0.1" for each in named]
        return any(specifiers.contains(each, prereleases=True) for each in ("0", *named, *above))
    return True
