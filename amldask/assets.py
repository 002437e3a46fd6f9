"""Finds the folders that ship beside the code."""

from __future__ import annotations

from pathlib import Path
from typing import Literal


def asset_folder(name: Literal["bicep", "infra", "templates"]) -> Path:
    """The folder inside an installed package, or at the root of a checkout."""
    package = Path(__file__).parent
    installed = package / "_assets" / name
    return installed if installed.is_dir() else package.parent / name
