"""The names that releases have had all stay. `SURFACE` prints those of a checkout."""

import json
import subprocess
import sys

from tests.support import (
    ROOT,
    write,
)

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


def test_every_released_task_flag_setting_and_argument_stays():
    released = (ROOT / "tests/samples/released-names.txt").read_text().splitlines()
    now = json.loads(subprocess.check_output([sys.executable, write("surface.py", SURFACE)]))
    assert set(released) - set(now) == set()
