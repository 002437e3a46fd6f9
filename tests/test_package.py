"""The package's shape: which way imports point, what is public, and what a quick command may load."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter

import pytest

import amldask
from amldask.cli.tasks import namespace
from tests.support import ROOT

PACKAGE = ROOT / "amldask"
#: Each may import only those that come after it.
LAYERS = [
    "__main__",
    "cli",
    "discovery",
    "cluster",
    "manager",
    "accounts",
    "standalone",
    "session",
    "serving",
    "checks",
    "deploy",
    "software",
    "scheduler",
    "control",
    "jobs",
    "backends",
    "store",
    "model",
    "settings",
    "client_internals",
    "concurrency",
    "assets",
    "errors",
    "node",
]
#: Nodes have Dask and what it depends on, and nothing else. dask-cuda is used only where it is found.
ON_NODES = {
    "dask",
    "distributed",
    "cloudpickle",
    "packaging",
    "psutil",
    "dask_cuda",
    *sys.stdlib_module_names,
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    wrong = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = (
            "__main__" if path.stem == "__main__" else path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        )
        for name in imports(path):
            top, _, rest = name.partition(".")
            if top == "amldask":
                allowed = rest.partition(".")[0] in LAYERS[LAYERS.index(layer) :]
            else:
                allowed = top != "tests" and (layer != "node" or top in ON_NODES)
            wrong += [] if allowed else [f"{path.relative_to(ROOT)} imports {name}"]
    assert wrong == []


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(path, modules):
    """Those of `modules` that a file imports, anywhere in it. A package counts if a name is taken from it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            source = ".".join(filter(None, [*package, node.module]))
            for alias in node.names:
                if f"{source}.{alias.name}" in modules:
                    yield f"{source}.{alias.name}"
                elif source in modules:
                    yield source


def test_no_imports_form_a_circle():
    modules = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set(imported_modules(path, modules)) for name, path in modules.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_two_classes_share_a_name():
    """A standalone job's AMLCluster has that name so that scripts run there unchanged."""
    bodies = [ast.parse(path.read_text()).body for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert {name: count for name, count in names.items() if count > 1} == {"AMLCluster": 2}


def test_no_three_files_share_a_name():
    names = Counter(path.name for path in PACKAGE.rglob("*.py"))
    assert [name for name, count in names.items() if count > 2] == ["__init__.py"]


def test_the_public_names():
    assert dir(amldask) == [
        "AMLCluster",
        "AmlDaskError",
        "DaskManager",
        "connect",
        "data_path",
        "shared_path",
    ]
    assert all(getattr(amldask, name).__doc__ for name in dir(amldask))


def test_every_flag_has_help():
    assert [
        (name, each.name)
        for name, task in namespace.tasks.items()
        for each in task.get_arguments()
        if not each.help
    ] == []


@pytest.mark.parametrize(
    "command, unwanted",
    [
        ("--list", ("azure", "dask", "distributed", "rich")),
        ("--help deploy-network", ("azure", "dask", "distributed", "rich")),
        ("scheduler-up status down", ("azure",)),
    ],
)
def test_quick_and_local_commands_load_no_sdk(cli, command, unwanted):
    done = cli("-X", "importtime", "-m", "amldask", *command.split(), program="python")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "invoke" in loaded and not loaded & set(unwanted)


def test_bash_completes_tasks_and_flags(cli):
    script = cli("--print-completion-script", "bash").stdout
    complete = (
        'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _complete_amldask "$1" "${@: -1}"; echo "${COMPREPLY[@]}"'
    )
    program = f'PATH="{sys.prefix}/bin:$PATH"\n{script}\n{complete}'

    def offered(*words):
        return subprocess.check_output(["bash", "-c", program, "bash", "amldask", *words], text=True).split()

    assert offered("poo") == ["pool-up"]
    assert sorted(offered("pool-up", "--no-")) == ["--no-repeat-run", "--no-replace", "--no-tls", "--no-wait"]
