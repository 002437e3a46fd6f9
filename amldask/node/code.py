"""Makes the user's code importable. It travels by value, to the scheduler and to every worker.

Travelling by value copies this module's globals each time, so what must last is kept in `sys.meta_path`.
"""

from __future__ import annotations

import hashlib
import importlib
import itertools
import json
import os
import shutil
import site
import sys
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source
from typing import Any, TypedDict

from .messages import CALLERS_FOLDERS

#: The name of a session's tree, in its scheduler and its workers.
WORKER_CODE = "amldask-code"
#: Of the files and folders beside a module, so many are linked.
MAX_NEIGHBOURS = 1000


class Tree(TypedDict):
    """The user's code. Paths are those of the user's machine."""

    #: A process ignores a tree that is older than the one it has.
    version: int
    #: By path, what `digest` gives for the file.
    files: dict[str, str]
    #: By digest, compressed. A file that is too large to send has none, and is looked for on the node.
    contents: dict[str, bytes]
    #: Data in packages that git ignores. It is used where the node has it.
    ignored: list[str]
    #: For the import path.
    folders: list[str]
    #: By top-level name, the folder from which it is imported.
    modules: dict[str, str]


class Difference(TypedDict):
    """Between the code that a process may have imported and the code that it is to run."""

    #: Top-level names whose files have changed.
    altered: list[str]
    #: Those that are new to the tree, each with the digests of its files. A process may have its own.
    added: dict[str, dict[str, str]]
    #: Changed files that belong to no module, such as a table beside one.
    files: list[str]


def digest(content: bytes, executable: bool) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + ("x" if executable else "")


def digest_of_file(path: str) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(2**20):
            total.update(piece)
    return total.hexdigest()[:32] + ("x" if os.stat(path).st_mode & 0o100 else "")


def top_name(relative: str) -> str:
    """The module or package to which a path under an import folder belongs, or "" for a loose file."""
    first, slash, _ = relative.partition("/")
    if slash:
        return first
    return first.partition(".")[0] if first.endswith((".py", ".so")) else ""


class Installed:
    """One tree in this process: a folder that holds its files, and the finder of its modules."""

    def __init__(self, name: str, parent: str | None) -> None:
        self.amldask_name = name
        self.top = tempfile.mkdtemp(prefix=name + "-", dir=parent)
        self.tree = Tree(version=-1, files={}, contents={}, ignored=[], folders=[], modules={})
        #: The tree's files that this process has opened.
        self.opened: set[str] = set()
        self._watching = False

    def take(self, tree: Tree) -> None:
        if tree["version"] < self.tree["version"]:
            return
        for path, known in self.tree["files"].items():
            if tree["files"].get(path) != known:
                self._remove(self.top + path)
        linked = _shared_data_folders(tree)
        inside = tuple(os.path.join(folder, "") for folder in linked)
        for path, wanted in tree["files"].items():
            is_new = self.tree["files"].get(path) != wanted
            if is_new and wanted in tree["contents"] and not path.startswith(inside):
                self._write(self.top + path, tree["contents"][wanted], wanted.endswith("x"))
        for folder in linked:
            if not os.path.lexists(self.top + folder):
                os.makedirs(os.path.dirname(self.top + folder), exist_ok=True)
                os.symlink(folder, self.top + folder)
        self.tree = {**tree, "contents": {}}
        self._set_path(tree["folders"])
        self._watch_loose_files()
        importlib.invalidate_caches()

    def discard(self) -> None:
        self._set_path([])
        sys.meta_path.remove(self)
        shutil.rmtree(self.top, ignore_errors=True)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """The user's module comes before any other of its name, as it did in the user's process."""
        if name not in self.tree["modules"]:
            return None
        self._link_unsent_files(name)
        self._link_neighbours(name)
        spec = PathFinder.find_spec(name, [self.top + self.tree["modules"][name]])
        return spec if spec and spec.loader else None  # Python joins the parts of a namespace package itself.

    def _write(self, target: str, compressed: bytes, executable: bool) -> None:
        self._unlink_above(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=self.top)
        with open(descriptor, "wb") as file:
            file.write(zlib.decompress(compressed))
        os.chmod(draft, 0o700 if executable else 0o600)
        os.replace(draft, target)

    def _remove(self, target: str) -> None:
        """With its bytecode, and the folders that it leaves empty, which Python would take for packages."""
        self._unlink_above(target)
        for path in (cache_from_source(target), target):
            with suppress(OSError):
                os.remove(path)
            while (
                (path := os.path.dirname(path)) != self.top and os.path.isdir(path) and not os.listdir(path)
            ):
                os.rmdir(path)

    def _unlink_above(self, target: str) -> None:
        """Nothing may be written or removed through a link, which leads to the user's own files."""
        folder = self.top
        for part in target[len(self.top) :].split(os.sep)[1:-1]:
            folder = os.path.join(folder, part)
            if os.path.islink(folder):
                os.remove(folder)

    def _link_neighbours(self, name: str) -> None:
        """Where this process has the user's folders, a path made from `__file__` finds the data in them."""
        shared = _callers_folders()
        root = self.tree["modules"][name]
        inside = os.path.join(root, name, "")
        folders = {root, os.path.dirname(root)}  # The second is a project's top, above its `src`.
        folders.update(os.path.dirname(path) for path in self.tree["files"] if path.startswith(inside))
        for folder in [folder for folder in folders if os.path.join(folder, "").startswith(shared)]:
            with suppress(OSError):
                for entry in itertools.islice(os.scandir(folder), MAX_NEIGHBOURS):
                    is_code = entry.name.endswith((".py", ".so", "__pycache__"))
                    if not (is_code or os.path.lexists(self.top + entry.path) or _is_package(entry)):
                        os.symlink(entry.path, self.top + entry.path)

    def _set_path(self, folders: list[str]) -> None:
        """After the standard library and before installed packages. Processes that tasks start need it."""
        sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(self.top + os.sep)]
        installed = [index for index, entry in enumerate(sys.path) if str(entry).endswith("-packages")]
        place = min(installed, default=len(sys.path))
        sys.path[place:place] = [self.top + folder for folder in folders]

    def _link_unsent_files(self, name: str) -> None:
        """A local worker has them on its disk, and so has a node with a copy of the environment."""
        inside = os.path.join(self.tree["modules"][name], name)
        for path in (*self.tree["files"], *self.tree["ignored"]):
            if not path.startswith((inside + "/", inside + ".")) or os.path.lexists(self.top + path):
                continue
            wanted = self.tree["files"].get(path)
            places = filter(os.path.exists, (os.environ.get("AMLDASK_NODE_UNPACKED", "") + path, path))
            found = next((place for place in places if not wanted or digest_of_file(place) == wanted), None)
            if found:
                os.makedirs(os.path.dirname(self.top + path), exist_ok=True)
                os.symlink(found, self.top + path)
            elif wanted:
                raise ImportError(
                    f"Your package {name} is too large to be sent whole, and this node lacks {path}. If "
                    "tasks do not need that file, list it in .amlignore. If they do, install the package "
                    "with `pip install -e` and use `environment: here`, with `amldask sync` after a change."
                )

    def _watch_loose_files(self) -> None:
        """A module may have read a file beside it as it was imported, and then holds the old content."""
        packages = tuple(os.path.join(root, name, "") for name, root in self.tree["modules"].items())
        loose = (path for path in self.tree["files"] if not path.startswith(packages))
        if self._watching or all(path.endswith((".py", ".so")) for path in loose):
            return
        self._watching = True
        top, opened = self.top, self.opened

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and isinstance(arguments[0], str | os.PathLike):
                path = os.path.normpath(os.fsdecode(arguments[0]))
                if path.startswith(top):
                    opened.add(path.removeprefix(top))

        sys.addaudithook(note)


def _callers_folders() -> tuple[str, ...]:
    """Those that this process has at their own paths, each with a final slash."""
    return tuple(os.path.join(top, "") for top in json.loads(os.environ.get(CALLERS_FOLDERS, "[]")))


def _shared_data_folders(tree: Tree) -> set[str]:
    """The folders with no code, beside the modules, that this process has itself. A copy would go stale."""
    roots = [os.path.join(root, "") for root in tree["folders"]]
    with_data, with_code = set[str](), set[str]()
    for root in [root for root in roots if root.startswith(_callers_folders())]:
        for path in tree["files"]:
            name, slash, _ = path.removeprefix(root).partition(os.sep)
            if name and slash:
                (with_code if path.endswith((".py", ".so")) else with_data).add(root + name)
    return {folder for folder in with_data - with_code if os.path.isdir(folder)}


def _is_package(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and os.path.exists(os.path.join(entry.path, "__init__.py"))


def installed(name: str) -> Any:
    return next((finder for finder in sys.meta_path if getattr(finder, "amldask_name", "") == name), None)


def install(name: str, tree: Tree, parent: str | None) -> None:
    if not installed(name):
        sys.meta_path.insert(0, Installed(name, parent))
    installed(name).take(tree)


def in_use(name: str, difference: Difference) -> list[str]:
    """The modules and files of which this process has taken in a version that is now old."""
    present = installed(name)
    modules = [module for module in difference["altered"] if module in sys.modules]
    for module, files in difference["added"].items():
        if module in sys.modules and not _has_the_same(module, files):
            modules.append(module)
    opened = [path for path in difference["files"] if present and path in present.opened]
    return sorted(modules) + sorted(map(os.path.basename, opened))


def _has_the_same(module: str, files: dict[str, str]) -> bool:
    """Whether it was imported from files like these, which have not been touched since the process began."""
    import psutil

    spec = getattr(sys.modules[module], "__spec__", None)
    place: Any = spec and next(iter(spec.submodule_search_locations or [spec.origin]), None)
    began = psutil.Process().create_time()
    with suppress(OSError, TypeError):
        paths = {os.path.join(os.path.dirname(place), name): wanted for name, wanted in files.items()}
        untouched = all(os.stat(path).st_ctime < began for path in paths)
        return untouched and all(digest_of_file(path) == wanted for path, wanted in paths.items())
    return False


def worker_plugin(name: str, tree: Tree) -> Any:
    """Gives each later worker the tree as it registers."""
    from distributed.diagnostics.plugin import WorkerPlugin

    class WorkerCode(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            install(name, tree, worker.local_directory)

    return WorkerCode()


def offer(
    name: str, tree: Tree, difference: Difference, path_files: Sequence[str], dask_worker: Any
) -> list[str]:
    """A worker takes the tree unless it has old code in use, which is then returned."""
    old = in_use(name, difference)
    if not old:
        add_path_files(path_files)
        install(name, tree, dask_worker.local_directory)
    return old


def add_path_files(names: Sequence[str]) -> None:
    """Python reads .pth files only as it starts."""
    for folder in site.getsitepackages():
        for name in names:
            site.addpackage(folder, name, None)  # type: ignore[arg-type]


def replace_in_scheduler(name: str, tree: Tree, stale: bool) -> None:
    """A scheduler unpickles graphs, so it needs the modules too. It runs no task, and cannot restart."""
    present = installed(name)
    for module, loaded in list(sys.modules.items()) if present and stale else ():
        about = getattr(loaded, "__dict__", {})
        if present.top + os.sep in str(about.get("__file__") or about.get("__path__")):
            del sys.modules[module]
    if present and stale:
        present.opened.clear()
    install(name, tree, None)


def scheduler_plugin(name: str, tree: Tree, stale: bool) -> Any:
    """For a plain `dask scheduler`."""
    from distributed.diagnostics.plugin import SchedulerPlugin

    class SchedulerCode(SchedulerPlugin):
        def start(self, scheduler: Any) -> None:  # type: ignore[override]  # Dask takes either kind.
            scheduler.plugins.pop(name, None)
            replace_in_scheduler(name, tree, stale)

        async def close(self) -> None:
            installed(name).discard()

    plugin = SchedulerCode()
    plugin.name = name  # type: ignore[attr-defined]
    return plugin


def installed_tree(name: str) -> Tree | None:
    """Without its contents."""
    present = installed(name)
    return present.tree if present else None


def holds_tasks(dask_scheduler: Any) -> bool:
    return bool(dask_scheduler.tasks)
