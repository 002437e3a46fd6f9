"""Which files of a folder on the import path go into a copy: its modules, and the data that they use.

The folder may be a whole project or a home, with data and results that no module needs.
"""

from __future__ import annotations

import csv
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from amldask.software import project_files

#: What shows a folder to be the top of a project.
TOP = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
#: The most that travels of one file or folder of data that lies outside any package.
MAX_LOOSE_BYTES = 20 * 2**20
MODULE = re.compile(r"\.(py|so(\.\d+)*)$")
#: A quoted name, or one part of a quoted path.
QUOTED = re.compile(rb"""['"/]([^'"/\s]+)(?=['"/])""")


class Importable(project_files.Walk):
    def __init__(self, folder: Path, on_python_path: bool, hooked: Collection[str]) -> None:
        """`hooked` has the folders that import hooks take for packages."""
        super().__init__(folder)
        home = Path(os.path.realpath(os.path.expanduser("~")))
        self._is_home = home.is_relative_to(folder.resolve())
        self._is_top = self._is_home or any((folder / name).exists() for name in TOP)
        #: Whether the folder is there only to be imported from, so that all of it travels.
        self._is_source = not self._is_top and (folder.name == "src" or not on_python_path)
        self._hooked = hooked
        self._packages: dict[Path, bool] = {}
        self._namespaces: dict[Path, bool] = {}
        #: What the user is told: data that git ignores and that travels, and what stays behind.
        self.added: list[Path] = []
        self.credentials: list[Path] = []
        self.too_large: list[Path] = []

    def chosen(self) -> list[Path]:
        installed = dict.fromkeys(self._installed())
        chosen = list(installed)
        loose: dict[Path, list[Path]] = defaultdict(list)
        for path in self.files():
            if path in installed:
                continue
            inside = path.relative_to(self.folder)
            if project_files.holds_credentials(inside):
                if self._in_package(path.parent):
                    self.credentials.append(path)
            elif self._is_source or MODULE.search(path.name) or self._in_package(path.parent):
                chosen.append(path)
            elif not self._is_home:
                loose[self.folder / inside.parts[0]].append(path)
        chosen += self._used(loose, chosen)
        leading = {folder for path in chosen for folder in (path, *path.parents)} if self.added else set()
        self.added = [path for path in self.added if path in leading]
        return chosen

    def skips(self, path: Path) -> bool:
        if super().skips(path):
            return True
        if self._in_package(path.parent):
            return False
        if path.name.startswith("."):
            return True
        if not os.path.isdir(path):
            return False
        return not os.access(path, os.R_OK | os.X_OK) or (self._is_home and not path.name.isidentifier())

    def needs(self, path: Path) -> bool:
        """Packages travel whole. An ignored .py file that nothing imports may be private settings."""
        if path.suffix == ".py":
            return False
        is_data = self._in_package(path.parent) or (not self._is_top and self._in_namespace(path.parent))
        if is_data and not MODULE.search(path.name):
            self.added.append(path)
        return is_data or bool(MODULE.search(path.name)) or self._in_package(path)

    def _in_package(self, folder: Path) -> bool:
        if folder not in self._packages:
            found = str(folder) in self._hooked
            if folder != self.folder:
                found = found or self._in_package(folder.parent) or os.path.isfile(folder / "__init__.py")
            self._packages[folder] = found
        return self._packages[folder]

    def _in_namespace(self, folder: Path) -> bool:
        """Whether it is, or lies in, a folder of modules that needs no __init__.py to be imported."""
        if folder == self.folder:
            return self._is_source
        if folder not in self._namespaces:
            has_modules = folder.name.isidentifier() and any(map(MODULE.search, os.listdir(folder)))
            self._namespaces[folder] = has_modules or self._in_namespace(folder.parent)
        return self._namespaces[folder]

    def _used(self, loose: dict[Path, list[Path]], modules: list[Path]) -> Iterator[Path]:
        """Of the data outside packages, what lies beside modules or is named by one that uses __file__."""
        named = _named_by(modules) if loose else set()
        for entry, paths in loose.items():
            beside = not self._is_top and paths == [entry]
            if not beside and entry.name not in named:
                paths = [path for path in paths if self._in_namespace(path.parent)]
            if sum(path.stat().st_size for path in paths) > MAX_LOOSE_BYTES:
                self.too_large.append(entry)
            else:
                yield from paths

    def _installed(self) -> Iterator[Path]:
        """Packages' metadata, and the files that `pip install --target` has put here."""
        paths = [*self.folder.glob("*.egg-info/*"), *self.folder.glob("*.dist-info/*")]
        for record in self.folder.glob("*.dist-info/RECORD"):
            rows = csv.reader(os.fsdecode(record.read_bytes()).splitlines())
            names = [row[0] for row in rows if row and not row[0].startswith(("..", "/"))]
            paths += [self.folder / name for name in names if "__pycache__" not in name]
        left_out = (".env", *project_files.CREDENTIALS)
        return (path for path in sorted(paths) if path.is_file() and path.name not in left_out)


def _named_by(modules: list[Path]) -> set[str]:
    names: set[bytes] = set()
    for path in modules:
        with suppress(OSError):
            text = path.read_bytes() if path.suffix == ".py" else b""
            if b"__file__" in text:
                names.update(QUOTED.findall(text))
    return set(map(os.fsdecode, names))
