"""The user's own code as this process has it: the modules that it has loaded, and those that they import."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.model.protocol import Bundle
from amldask.software import project_files
from amldask.software.code import bundling, own
from amldask.software.code.sources import SOURCES, autoreload_state


@dataclass(frozen=True)
class LoadedCode:
    #: By top-level name. A bundle stays the same object until its module changes.
    bundles: dict[str, Bundle] = field(default_factory=dict)
    #: Of their content, and so the same in another process and folder. Empty if there are none.
    digest: str = ""
    #: Why it cannot be sent.
    problem: str = ""


class Scanner:
    """A module's other files are read when it is first seen and after a reload, not when they are edited."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._latest = LoadedCode()
        self._state: Any = None
        #: For each name: its bundle, and how often it had been reloaded when its files were read.
        self._packed: dict[str, tuple[Bundle, int]] = {}

    def current(self) -> LoadedCode:
        """It is the same object until something changes, and then costs no look at any module or file."""
        state = len(sys.modules), SOURCES.loads, autoreload_state()
        if state != self._state:
            with self._lock:
                found = self._scan(notebook=state[2] is not None)
                if found != self._latest:
                    self._latest = found
                self._state = state
        return self._latest

    def read_again(self) -> None:
        """Has the next scan take the files that are not loaded as they then are on disk."""
        with self._lock:
            self._state = None
            self._packed = {name: (bundle, -1) for name, (bundle, _) in self._packed.items()}

    def _scan(self, notebook: bool) -> LoadedCode:
        """Under `%autoreload` every edit is meant to count, also in a module that only tasks import."""
        try:
            bundles = {}
            for name, (root, sources) in _loaded_sources().items():
                bundles[name] = self._bundle(name, root, sources, notebook)
            unread = [*_script(), *(text for bundle in bundles.values() for text in _modules_in(bundle))]
            while unread:
                for name in _imported_by(unread.pop()) - bundles.keys():
                    if name not in sys.modules and (folder := own_root(name)):
                        bundles[name] = self._bundle(name, folder, {}, notebook)
                        unread += _modules_in(bundles[name])
        except AmlDaskError as error:
            return LoadedCode(problem=str(error))
        files = {name: bundle["files"] for name, bundle in bundles.items()}
        digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
        return LoadedCode(bundles, digest if bundles else "")

    def _bundle(self, name: str, root: str, sources: dict[str, bytes], read_again: bool) -> Bundle:
        before, reloads = self._packed.get(name, (None, 0))
        if before and before["root"] == root and reloads == SOURCES.reloads[name] and not read_again:
            bundle = bundling.with_loaded(before, sources)
        else:
            bundle = bundling.pack_module(Path(root), name, sources)
        if before is not None and bundle == before:
            bundle = before
        self._packed[name] = bundle, SOURCES.reloads[name]
        return bundle


SCANNER = Scanner()


def own_root(name: str) -> str | None:
    """The folder from which this process would import a top-level module, if that is the user's own."""
    with suppress(ImportError, ValueError):
        if (spec := find_spec(name)) and spec.has_location and spec.origin:
            return own.root_of(name, spec.origin)
        for folder in (spec and spec.submodule_search_locations) or ():  # A namespace package.
            root = own.root_of(name, os.path.join(folder, "__init__.py"))
            if root and bundling.module_files(Path(root), name):
                return root
    return None


def installed_among(names: Collection[str]) -> list[str]:
    """Those that this process would import from an installed package or from Python itself."""
    found = []
    for name in names:
        with suppress(ImportError, ValueError):
            if (spec := find_spec(name)) and spec.origin and not own.root_of(name, spec.origin):
                found.append(name)
    return found


def _loaded_sources() -> dict[str, tuple[str, dict[str, bytes]]]:
    """For each top-level name, its import folder and the sources of its loaded modules."""
    found: dict[str, tuple[str, dict[str, bytes]]] = {}
    for module in list(sys.modules.values()):
        if not (root := own.import_root(module)):
            continue
        spec: Any = module.__spec__
        name = spec.name.partition(".")[0]
        first_root, sources = found.setdefault(name, (root, {}))
        if root != first_root or not spec.origin.endswith(".py"):
            continue
        if (source := SOURCES.of(module)) is None:
            raise AmlDaskError(
                f"{spec.origin} has changed since this process imported it, before it imported amldask, so "
                f"the nodes cannot be given the version that runs here. Call importlib.reload({spec.name}), "
                "or start Python again."
            )
        is_package = os.path.basename(spec.origin) == "__init__.py"
        sources[spec.name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = source
    return found


def _script() -> list[Path | bytes]:
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return [Path(path)] if path else []


def _modules_in(bundle: Bundle) -> list[bytes]:
    """Their sources, compressed."""
    digests = (digest for path, digest in bundle["files"].items() if path.endswith(".py"))
    return [bundle["contents"][digest] for digest in digests if digest in bundle["contents"]]


@lru_cache(bundling.MAX_FILES)
def _imported_by(module: Path | bytes) -> frozenset[str]:
    """Top-level names."""
    imports = project_files.imported(zlib.decompress(module) if isinstance(module, bytes) else module)
    names = (name.partition(".")[0] for name in imports)
    return frozenset(name for name in names if name.isidentifier())
