"""A checkpoint knows its function by all that decides the results, and by nothing else."""

import importlib
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from amldask import AmlDaskError, DaskManager
from tests.support import write

#: Each program defines `func`, and maybe `items` and `using`. `@@` is 2 in one run and 10 in the next.
#: What follows `---` is the module `mylib`. The key is what the refusal says.
CHANGES = {
    "self.gain differs": """
        class Gain:
            def __init__(self, gain): self.gain = gain
            def __call__(self, x): return x * self.gain
        func = Gain(@@)""",
    "self.factor differs": """
        import threading
        class Gain:
            __slots__ = ("factor", "lock")
            def apply(self, x): return x * self.factor
        gain = Gain(); gain.factor = @@; gain.lock = threading.Lock()
        func = gain.apply""",
    "the closure variable gain differs": "func = (lambda gain: lambda x: x * gain)(@@)",
    "the global RATE differs": "RATE = @@\ndef func(x): return [x * RATE for _ in 'a'][0]",
    "the default of gain differs": "def func(x, gain=@@): return x * gain",
    "the default of by differs": "def func(x, *, by=@@): return x * by",
    "the argument exp differs": "import functools\nfunc = functools.partial(pow, exp=@@)",
    "self differs": "func = {1: @@, 2: 0}.get",
    "func has changed": "def func(x): return (lambda: dict(a@@=x))()",
    "cached has changed": """
        import functools
        @functools.lru_cache
        def cached(x): return x * @@
        func = cached""",
    "the closure variable by differs": """
        import functools
        def scaled(by):
            return lambda inner: functools.wraps(inner)(lambda x: inner(x) * by)
        @scaled(@@)
        def func(x): return x""",
    "_ has changed": """
        import functools
        @functools.singledispatch
        def func(x): return 0
        @func.register(int)
        def _(x): return x * @@""",
    "managed has changed": """
        import contextlib
        @contextlib.contextmanager
        def managed(): yield @@
        def func(x):
            with managed() as gain: return x * gain""",
    "Base.gain has changed": """
        class Base:
            @property
            def gain(self): return @@
        class Gain(Base):
            def __call__(self, x): return x * self.gain
        func = Gain()""",
    "Gain.by differs": """
        class Gain:
            by = @@
            @classmethod
            def apply(cls, x): return x * cls.by
        func = Gain.apply""",
    "Point.size has changed": """
        import dataclasses
        @dataclasses.dataclass
        class Point:
            x: int
            def size(self): return self.x * @@
        items = [{"at": Point(1)}]
        def func(item): return item["at"].size()""",
    "a keyword default of": "items = [lambda *, by=@@: by]\ndef func(item): return item()",
    "Model.run has changed": """
        class Model:
            @staticmethod
            def run(x): return x * @@
        MODELS = {"a": [Model()]}
        def func(x): return MODELS["a"][0].run(x)""",
    "Level.": """
        import enum
        class Level(enum.Enum):
            HIGH = @@
        def func(x): return x * Level.HIGH.value""",
    "the global ARRAY differs": """
        import numpy as np
        ARRAY = np.zeros((3000, 2)); ARRAY[1500, 1] = @@
        def func(x): return x * ARRAY.sum()""",
    "the global FRAME differs": """
        import pandas as pd
        FRAME = pd.DataFrame({"a": [1.0], "b": ["@@"]})
        def func(x): return x * int(FRAME.b[0])""",
    "the global TALLY differs": """
        import collections
        class Tally(collections.Counter): pass
        TALLY = Tally(); TALLY.gain = @@
        def func(x): return x * TALLY.gain""",
    "the global ORDER differs": """
        ORDER = dict(sorted({5: 0, 1: 0}.items(), reverse=@@ > 2))
        def func(x): return list(ORDER)""",
    "the global CHAIN differs": """
        CHAIN = [@@]
        for _ in range(5000): CHAIN = [CHAIN]
        def func(x): return len(CHAIN)""",
    "the global BY_NAME differs": "BY_NAME = @@\ndef func(x): return globals()['BY_' + 'NAME'.upper()]",
    "the global EVALUATED differs": "EVALUATED = @@\ndef func(x): return eval('x * EVALUATED')",
    "mylib.helper has changed": """
        import mylib
        def func(x): return mylib.helper(x)
        ---
        def helper(x): return x * @@""",
    "mylib.CONSTANT differs": "import mylib\ndef func(x): return x * mylib.CONSTANT\n---\nCONSTANT = @@",
    "mylib.inner has changed": """
        def func(x):
            from mylib import outer
            return outer(x)
        ---
        def inner(x): return x * @@
        def outer(x): return inner(x)""",
    "mylib.LATE differs": """
        def func(x):
            import mylib as lib
            return (lambda: lib.LATE)()
        ---
        LATE = @@""",
    "mylib.ANY differs": "import mylib\ndef func(x): return getattr(mylib, 'any'.upper())\n---\nANY = @@",
    "mylib.NAMED differs": """
        import importlib
        def func(x): return importlib.import_module("mylib").NAMED
        ---
        NAMED = @@""",
    "the module mylib has changed": """
        def func(x):
            if x > 5: import mylib
            return x
        ---
        import only_on_workers
        GAIN = @@""",
    "in the loader load, load has changed": """
        def load(): return @@
        using = [load]
        def func(x, gain): return x * gain""",
    "in the loader load, the global SOURCE differs": """
        SOURCE = @@
        def load():
            global SOURCE
            value, SOURCE = SOURCE, None
            return value
        using = [load]
        def func(x, gain): return x * gain""",
    "the order of the loaders": """
        using = [lambda: 1, lambda: 5][:: 1 if @@ == 2 else -1]
        def func(x, a, b): return a - b""",
}


@pytest.fixture(autouse=True)
def importable_folder(private_machine, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("mylib", None)


def defined(program):
    """The names of a program that is run as a notebook's cell is, with `mylib` not yet imported."""
    script, _, library = textwrap.dedent(program).partition("---\n")
    write("mylib.py", library)
    sys.modules.pop("mylib", None)
    importlib.invalidate_caches()
    names = {"__name__": "__main__", "items": [1, 2], "using": []}
    exec(script, names)
    return names


def mapped(names, **options):
    with DaskManager() as manager:
        for loader in names["using"]:
            manager.register(loader)
        return manager.map(names["func"], names["items"], using=names["using"], checkpoint="file", **options)


@pytest.mark.parametrize("difference", CHANGES)
def test_a_change_is_refused_by_name_and_the_same_program_resumes(difference):
    program = CHANGES[difference]
    results = mapped(defined(program.replace("@@", "2")))
    stored = Path("file").read_bytes()
    assert None not in results

    with pytest.raises(AmlDaskError, match="checkpoint_version=.*another path, or delete it") as refusal:
        mapped(defined(program.replace("@@", "10")))

    assert difference in str(refusal.value)
    assert mapped(defined(program.replace("@@", "2"))) == results
    assert Path("file").read_bytes() == stored


def test_it_goes_by_the_loaded_code_and_not_by_the_file():
    program = "from mylib import func\n---\ndef func(x): return x * 2"
    names = defined(program)
    write("mylib.py", "def func(x): return x * 10")
    assert mapped(names) == [2, 4]
    with pytest.raises(AmlDaskError, match="mylib.func has changed"):
        mapped(defined(program.replace("2", "10")))
    assert mapped(defined(program)) == [2, 4]


STABLE = """
    import abc, collections, dataclasses, enum, functools, logging, os, queue, re, sqlite3, sys, threading
    import typing
    from os import environ
    from random import choice
    import numpy as np, pandas as pd, pydantic
    from numpy.random import rand
    from distributed import Client
    from amldask import DaskManager
    import project.tools
    #EDIT
    class Colour(enum.Flag):
        RED = 1
        BLUE = 2
    class Options(pydantic.BaseModel):
        names: set[str] = {"a", "b", "c"}
    class Pair(typing.NamedTuple):
        left: int = 1
    @dataclasses.dataclass(frozen=True)
    class Point(abc.ABC):
        x: int
        tags: frozenset = dataclasses.field(default_factory=lambda: frozenset("abcd"))
        @functools.cached_property
        def double(self): return self.x * 2
    class Node:
        def __init__(self, name): self.name, self.near = name, set()
    NODES = [Node(name) for name in range(30)]
    for node in NODES: node.near.update(NODES)
    client = Client(n_workers=0, dashboard_address=None, host="127.0.0.1", scheduler_port=0)
    manager = DaskManager()
    SERVICES = [logging.getLogger(str(os.getpid())), threading.Lock(), threading.Event(), queue.Queue(),
                client, manager, open(f"{os.getpid()}.log", "w"), sys.stdout, sqlite3.connect(":memory:"),
                environ, choice, rand, np, (x for x in "a"), object()]
    VALUES = [{"x", "y", "z"}, Colour.RED | Colour.BLUE, Options(), Pair(), re.compile("a"), NODES, np.sin,
              {lambda: 1, lambda: 2}, np.array(["a", {"b", "c"}], object), np.random.default_rng(1),
              pd.DataFrame({"a": ["t", None], "b": pd.Categorical(["u", "v"]), "c": pd.Timestamp(0)})]
    CACHE = {}
    def load(): return CACHE.setdefault("data", 3)
    def func(point, data):
        #EDIT
        from project.late import offset
        try:
            SERVICES, VALUES
        except NameError:
            #EDIT
            pass
        class Local: pass
        print(point.x)
        CACHE[point.x] = point.x in {"p", "q", "r"}
        return project.tools.scale(point.double) + data + offset()
    manager.register(load)
    print(manager.map(func, [Point(x) for x in range(int(sys.argv[1]))], using=[load], checkpoint="file"))
    os._exit(sys.stdout.flush() or 0)
"""


def test_a_later_process_resumes_whatever_its_seed_its_comments_and_its_other_functions(monkeypatch):
    def run(seed, count, edit, unrelated):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        write("project/tools.py", f"{unrelated}\ndef scale(x):\n    {edit}\n    return x * 10")
        write(
            "project/late.py",
            f"{unrelated}\ndef offset():\n    from . import tools\n    return tools.scale(0)",
        )
        script = write("sweep.py", unrelated + textwrap.dedent(STABLE).replace("#EDIT", edit))
        done = subprocess.run([sys.executable, "-B", script, count], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    assert run("1", "2", "", "") == ["0", "1", "[3, 23]"]
    assert run("2", "3", "# A comment.\n\n", "def other(): return 1\n") == ["2", "[3, 23, 43]"]


def test_what_a_map_changes_in_its_own_state_does_not_stop_this_process_from_resuming():
    names = defined("""
        CACHE, DATA, RATE = {}, {}, 2
        class Model:
            def __init__(self, calls=0): self.calls = calls
            def run(self, x, data):
                self.calls += 1
                return CACHE.setdefault(x, x * RATE)
        def load(): return DATA.setdefault("data", [1])
        model = Model()
        func, using = model.run, [load]""")
    assert mapped(names) == [2, 4]
    assert mapped(names | {"items": [1, 2, 3]}) == mapped(names | {"items": [1, 2, 3]}) == [2, 4, 6]
    assert names["model"].calls == 3

    with pytest.raises(AmlDaskError, match="changed: self.calls differs. It"):
        mapped(names | {"func": names["Model"](calls=3).run})
    names["CACHE"][4] = 0
    with pytest.raises(AmlDaskError, match="changed: the global CACHE differs. It"):
        mapped(names)
    del names["CACHE"][4]
    names["DATA"]["data"] = [2]
    with pytest.raises(AmlDaskError, match="in the loader load, the global DATA differs"):
        mapped(names)


def test_the_classes_of_items_that_came_later_are_known_too():
    program = """
        class Late:
            def __mul__(self, other): return @@
        def func(x): return x * 2"""
    names = defined(program.replace("@@", "2"))
    assert mapped(names) == [2, 4]
    assert mapped(names | {"items": [names["Late"]()]}) == [2]
    names = defined(program.replace("@@", "10"))
    assert mapped(names) == [2, 4]
    with pytest.raises(AmlDaskError, match="Late.__mul__ has changed"):
        mapped(names | {"items": [names["Late"]()]})


def test_a_named_version_keeps_finished_items_through_a_fix():
    faulty = defined("def func(x): return 2 // (2 - x)")
    fixed = defined("def func(x): return -1")
    assert mapped(faulty) == [2, None]
    assert mapped(fixed, checkpoint_version="a") == mapped(faulty, checkpoint_version="a") == [2, -1]
    for version, message in (
        (None, "names none.*checkpoint_version='a'"),
        ("b", "version 'a' of func, but this map names 'b'"),
        (1, "takes a string"),
    ):
        with pytest.raises(AmlDaskError, match=message):
            mapped(faulty, checkpoint_version=version)
    with pytest.raises(AmlDaskError, match="needs a checkpoint"):
        DaskManager().map(abs, [1], checkpoint_version="a")
