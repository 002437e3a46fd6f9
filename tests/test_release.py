"""A session that the release started is watched, used, grown and ended, and its names all stay."""

import json
import os
import subprocess
import sys

import pytest

from tests.needs import need
from tests.support import (
    ROOT,
    write,
)

RELEASE = "cd06094"
SURFACE = """
    import inspect, json, amldask
    from amldask.cli.tasks import namespace
    from amldask.settings import Settings
    names = {f"setting {key}" for key in Settings.model_fields}
    for task, each in namespace.tasks.items():
        names |= {f"{task} --{flag.names[0]}" for flag in each.get_arguments()}
    for name in dir(amldask):
        found = getattr(amldask, name)
        members = {f"{name}.{k}": v for k, v in vars(found).items() if k == "__init__" or k[0] != "_"}
        for title, member in {name: found, **members}.items():
            names.add(title)
            parameters = inspect.signature(member).parameters if inspect.isfunction(member) else {}
            for place, each in enumerate(parameters.values()):
                names.add(f"{title}({each.name}={each.default}) {each.kind is each.KEYWORD_ONLY or place}")
    print(json.dumps(sorted(names)))
"""


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "amldask", "templates"], capture_output=True
    )
    need(archive.returncode == 0, f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def release(checkout):
    def python(*words):
        paths = os.pathsep.join([str(checkout), os.environ["PYTHONPATH"]])
        command = [sys.executable, *map(str, words)]
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)

    return python


def keys(value, path=""):
    if isinstance(value, dict):
        return {
            found for key, item in value.items() for found in {f"{path}.{key}", *keys(item, f"{path}.{key}")}
        }
    return {found for item in value for found in keys(item, path)} if isinstance(value, list) else set()


def test_every_released_task_flag_setting_and_argument_stays(release):
    script = write("surface.py", SURFACE)
    now = json.loads(subprocess.check_output([sys.executable, script]))
    assert set(json.loads(release(script))) - set(now) == set()
