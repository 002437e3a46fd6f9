"""What the programs import. `python harness.py alone|session PROGRAM` runs one.

Each answer is a line on stdout. At each step the program waits for a line on stdin, so that the test can
disturb the session meanwhile.
"""

import importlib
import json
import os
import runpy
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path

ALONE = sys.argv[1:2] == ["alone"]
MARK = "parity: "
#: The test adds this to the program's files while it runs.
UNLOADED_EDIT = "\nraise RuntimeError('This edit was never loaded.')\n"


class Done:
    """A future whose value is there already."""

    def __init__(self, function, *arguments, **keywords):
        self.value = self.error = None
        try:
            self.value = function(*values(arguments), **values(keywords))
        except Exception as error:
            self.error = error

    def result(self):
        if self.error:
            raise self.error
        return self.value

    def exception(self):
        return self.error


def values(thing):
    if isinstance(thing, Done):
        return thing.result()
    if type(thing) in (list, tuple):
        return type(thing)(map(values, thing))
    return {key: values(value) for key, value in thing.items()} if type(thing) is dict else thing


class OneProcess:
    """What a client's calls mean, with no cluster and no keys. Collections compute in this process."""

    def submit(self, function, *arguments, pure=True, **keywords):
        return Done(function, *arguments, **keywords)

    def map(self, function, *lists, pure=True):
        return [Done(function, *arguments) for arguments in zip(*lists, strict=True)]

    def scatter(self, data):
        return [Done(lambda item=item: item) for item in data] if type(data) is list else Done(lambda: data)

    def gather(self, futures):
        return values(futures)

    def run(self, function, *arguments):
        return {"this process": function(*arguments)}

    def publish_dataset(self, **datasets):
        self.datasets = datasets

    def get_dataset(self, name):
        return self.datasets[name]


def connect():
    if ALONE:
        return OneProcess()
    import amldask

    return amldask.connect()


def manager(client):
    from amldask import DaskManager

    return DaskManager(None if ALONE else client)


def joblib_backend():
    import joblib

    return nullcontext() if ALONE else joblib.parallel_config("dask", n_jobs=-1)


def wait(futures):
    if not ALONE:
        from distributed import wait

        wait(futures)


def save(path, text):
    """As an editor would."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))
    importlib.invalidate_caches()


def reload(module, usual=importlib.reload):
    """The test's edit is taken back first, since the program does not mean to load it."""
    Path(module.__file__).write_text(Path(module.__file__).read_text().replace(UNLOADED_EDIT, ""))
    return usual(module)


def tell(kind, value):
    print(MARK + json.dumps([kind, value], default=lambda number: number.item()), flush=True)


def answer(value):
    tell("answer", value)


def step():
    """Tells the test which of the program's own files are loaded, for it to edit."""
    if not ALONE:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        tell("step", sorted(file for file in files if file and file.startswith(os.getcwd() + os.sep)))
        sys.stdin.readline()


if __name__ == "__main__":
    sys.dont_write_bytecode = ALONE  # Python would miss an edit of the same size within the same second.
    sys.path.insert(0, os.getcwd())
    importlib.reload = reload
    if not ALONE:
        import amldask  # noqa: F401  As at the top of a notebook.
    try:
        runpy.run_path(sys.argv[2], run_name="__main__")
    except Exception as error:
        tell("error", f"{type(error).__name__}: {error}")
        raise
