"""The Pythons and the Dask that amldask's nodes work with, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from amldask.errors import AmlDaskError
from amldask.software.image import image

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
#: As in pyproject.toml.
OLDEST_DASK = "2026.1.1"
NEWEST_DASK = "2026.11.0"
#: Every patch release that a Python may have. The last stands for whichever is the newest.
PATCHES = (*range(40), 99)


class VersionDemand(NamedTuple):
    """What a header, a lock file, a conda file or --pip asks of a version."""

    #: Who asks for what, as part of a message.
    words: str
    admits: Callable[[str], bool]


def pip_demand(words: str, specifiers: str) -> VersionDemand:
    from packaging.specifiers import SpecifierSet

    wanted = SpecifierSet(specifiers)
    return VersionDemand(words, lambda version: wanted.contains(version, prereleases=True))


def conda_demand(words: str, line: str) -> VersionDemand:
    return VersionDemand(words, lambda version: image.admits(line, version, patches=False))


def pythons(demands: Sequence[VersionDemand], near: str) -> dict[str, str]:
    """Each minor version that meets the demands, nearest first, with conda's line for it."""
    found = {}
    for minor in sorted({*PYTHONS, near}, key=lambda minor: (_distance(minor, near), minor)):
        patches = [patch for patch in PATCHES if _meets(demands, f"{minor}.{patch}")]
        if PATCHES[-1] in patches:
            found[minor] = f"python={minor}"
        elif len(patches) == 1:
            found[minor] = f"python={minor}.{patches[0]}"
        elif patches:
            found[minor] = f"python>={minor}.{patches[0]},<={minor}.{patches[-1]}"
    if not found:
        raise AmlDaskError(
            f"{_listed(demands)}. Nodes can run Python {PYTHONS[0]} to {PYTHONS[-1]}, with Dask "
            f"{OLDEST_DASK} or later. Allow one such Python{' in all of them' if len(demands) > 1 else ''}."
        )
    return found


def dask_line(demands: Sequence[VersionDemand], capped: bool) -> str:
    """pip's line for a Dask that meets the demands. `capped` keeps to those tested, if one of them does."""
    releases = [
        (year, month, patch) for year in range(2026, 2036) for month in range(1, 13) for patch in range(6)
    ]
    fitting = [
        release
        for release in releases
        if release >= _numbers(OLDEST_DASK) and _meets(demands, ".".join(map(str, release)))
    ]
    if not fitting:
        raise AmlDaskError(
            f"{_listed(demands)}. Nodes need dask and distributed in one version, {OLDEST_DASK} or later, on "
            f"Python {PYTHONS[0]} to {PYTHONS[-1]}. Allow such a version, or name none."
        )
    if capped and fitting[0] <= _numbers(NEWEST_DASK):
        return f"distributed>={OLDEST_DASK},<={NEWEST_DASK}"
    return f"distributed>={OLDEST_DASK}"


def _meets(demands: Sequence[VersionDemand], version: str) -> bool:
    return all(demand.admits(version) for demand in demands)


def _listed(demands: Sequence[VersionDemand]) -> str:
    return "; ".join(demand.words for demand in demands)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _distance(minor: str, other: str) -> int:
    return abs(_numbers(minor)[1] - _numbers(other)[1])
