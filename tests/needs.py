"""Tests that need root or an outside program: a skip on a laptop, a failure under CI=true."""

import os
import shutil
import sys
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("TEST_TOOLS", Path(__file__).parent.parent / ".tools"))


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need_program(name):
    """The path of a program in the virtual environment, among CI's tools or on PATH."""
    places = [Path(sys.executable).parent, *sorted(TOOLS.glob("*/bin")), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(map(str, places)))
    need(found, f"{name} is not installed; .ci/run shows how to get it")
    return found
