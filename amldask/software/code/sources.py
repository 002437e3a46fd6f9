"""Remembers the source from which each of the user's own modules was loaded, whatever its file says later.

It needs only the standard library, since `import amldask` starts it.
"""

from __future__ import annotations

import ast
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from amldask.software.code import own


class Sources:
    def __init__(self) -> None:
        #: By file. None where the file had changed before it was first seen.
        self._loaded: dict[str, bytes | None] = {}
        #: For each file, the time of change at which `%autoreload` last took it.
        self._autoreloaded: dict[str, float | None] = {}
        #: How often any file has been loaded, and how often one of each top-level name was loaded again.
        self.loads = 0
        self.reloads: Counter[str] = Counter()

    def watch(self) -> None:
        """From now on own modules are compiled from their source.

        Python would trust bytecode after an edit that keeps the file's size and second, and so run code that
        no file holds.
        """
        usual = SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            if not own.root_of(name, loader.path):
                return usual(loader, name)
            source = loader.get_data(loader.path)
            code = loader.source_to_code(source, loader.path)
            self._note(name, loader.path, source)
            return code

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        for module in list(sys.modules.values()):
            if own.import_root(module):
                self.of(module)

    def of(self, module: Any) -> bytes | None:
        """None if the module was loaded unseen and its file has changed since."""
        name, path = module.__spec__.name, module.__spec__.origin
        taken = _autoreloaded_at(name, path)
        if taken and self._autoreloaded.get(path) != taken:  # It may patch functions and load nothing.
            self._autoreloaded[path] = taken
            if self._loaded.get(path) != (source := _read(path)):
                self._note(name, path, source)
        if path not in self._loaded:
            source = _read(path)
            self._loaded[path] = source if source is not None and _agrees(module, source) else None
        return self._loaded[path]

    def _note(self, name: str, path: str, source: bytes | None) -> None:
        if path in self._loaded:
            self.reloads[name.partition(".")[0]] += 1
        self._loaded[path] = source
        self.loads += 1


SOURCES = Sources()


def autoreload_state() -> tuple[int, float] | None:
    """Changes with each cell and with each reload, in a notebook that has `%autoreload`."""
    reloader = _autoreloader()
    if reloader is None:
        return None
    return reloader.shell.execution_count, sum(list(reloader.modules_mtimes.values()))


def _autoreloader() -> Any:
    if "IPython.extensions.autoreload" not in sys.modules:
        return None
    shell = sys.modules["IPython"].get_ipython()
    magics = shell and shell.magics_manager.registry.get("AutoreloadMagics")
    return magics._reloader if magics else None


def _autoreloaded_at(name: str, path: str) -> float | None:
    """The file's time of change, if `%autoreload` has taken the file as it is now."""
    if reloader := _autoreloader():
        with suppress(OSError):
            changed = os.stat(path).st_mtime
            if reloader.modules_mtimes.get(name) == changed and reloader.failed.get(path) != changed:
                return changed
    return None


def _read(path: str) -> bytes | None:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _agrees(module: Any, source: bytes) -> bool:
    """Whether the module can have come from this source, going by its functions and its plain constants.

    It may lack some of them yet, since it may be the one that is importing amldask.
    """
    import psutil

    path = module.__spec__.origin
    is_plain = type(module.__spec__.loader) is SourceFileLoader
    if not is_plain or os.stat(path).st_ctime < psutil.Process().create_time():
        return True
    try:
        syntax = ast.parse(source, path)
    except (SyntaxError, ValueError):
        return False
    compiled = set(_nested(compile(syntax, path, "exec", dont_inherit=True)))
    loaded = [code for code in _functions(module) if code.co_filename == path]
    values = vars(module)
    return compiled.issuperset(loaded) and all(
        repr(values.get(name, value)) == repr(value) for name, value in _constants(syntax).items()
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(module: ModuleType) -> Iterator[CodeType]:
    values = list(vars(module).values())
    classes = [value for value in values if type(value) is type and value.__module__ == module.__name__]
    for value in values + [member for kind in classes for member in vars(kind).values()]:
        if type(value) is FunctionType:
            yield value.__code__


def _constants(syntax: ast.Module) -> dict[str, Any]:
    """The names that the module binds once, to a number or a text."""
    bound = Counter(
        node.id for node in ast.walk(syntax) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    found = {}
    for line in syntax.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and isinstance(line.value, ast.Constant):
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            if isinstance(target, ast.Name) and bound[target.id] == 1 and line.value.value is not None:
                found[target.id] = line.value.value
    return found
