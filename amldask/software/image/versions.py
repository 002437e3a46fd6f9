"""The Python and the packages that are installed here, which nodes are to match."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from amldask.software.image import image, requirements

PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"


def installed_versions() -> dict[str, str]:
    """Of the packages that nodes should match, those that this Python has."""
    found = {name: requirements.installed_version(name) for name in image.PINNED}
    return {name: version for name, version in found.items() if version}


def other_dask(running: Mapping[str, str]) -> str | None:
    """Says so if a scheduler with these versions could not work with a copy of this environment."""
    for name in image.DASK:
        if running.get(name) != (installed := requirements.installed_version(name)):
            return (
                f"You have {name} {installed}, but the scheduler runs {running.get(name)}, and workers must "
                "match it."
            )
    return None
