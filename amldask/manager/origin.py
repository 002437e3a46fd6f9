"""Says whether a loaded module, function or class is the user's own, which a checkpoint looks into."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

from amldask.software.code import own

SCRIPTS = ("__main__", "__mp_main__")
#: Flags of a type: it was made at run time, and it was made by an extension that forbids changes.
HEAP_TYPE = 1 << 9
IMMUTABLE_TYPE = 1 << 8


def is_own_module(module: ModuleType) -> bool:
    """The script and the notebook count, as does a module that was made by hand or loaded from a path."""
    return own.import_root(module) is not None or _is_own_namespace(vars(module))


def is_own_function(function: FunctionType) -> bool:
    """Goes by its globals, since a decorator copies `__module__` from the function that it wraps."""
    return _is_own_namespace(function.__globals__)


def is_own_class(kind: type) -> bool:
    """A class that no installed module has under its name was made for the user, so it counts too."""
    if not kind.__flags__ & HEAP_TYPE or kind.__flags__ & IMMUTABLE_TYPE:
        return False
    return not is_installed_as(kind, kind.__module__, kind.__qualname__)


def is_installed_as(value: Any, module_name: Any, name: str) -> bool:
    """Whether an installed module has this very value under this name, which then says all about it."""
    found: Any = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if found is None or is_own_module(found):
        return False
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def own_spec(name: str) -> ModuleSpec | None:
    """Finds one of the user's own modules without importing anything. None for any other name."""
    top, *rest = name.split(".")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        if spec is None or not spec.submodule_search_locations:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec if spec and _is_own_spec(spec, name) else None


def _is_own_namespace(names: Mapping[str, Any]) -> bool:
    name = names.get("__name__")
    if not isinstance(name, str) or name in SCRIPTS:
        return True
    spec = names.get("__spec__")
    if isinstance(spec, ModuleSpec):
        return _is_own_spec(spec, spec.name)
    # Without a spec it was made by hand, or it is a copy of a module's names, as cloudpickle makes.
    spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
    return _is_own_spec(spec, spec.name) if isinstance(spec, ModuleSpec) else True


def _is_own_spec(spec: ModuleSpec, name: str) -> bool:
    if not spec.has_location or spec.origin is None:
        folders = spec.submodule_search_locations or ()  # Of a package without `__init__.py`.
        is_by_hand = spec.loader is None and spec.origin is None and not folders
        return is_by_hand or any(own.root_of(name, os.path.join(path, "__init__.py")) for path in folders)
    folder, file = os.path.split(spec.origin)
    stem = file.partition(".")[0]
    name_by_path = os.path.basename(folder) if stem == "__init__" else stem
    is_renamed = name.rpartition(".")[2] != name_by_path
    return own.root_of(name_by_path if is_renamed else name, spec.origin) is not None
