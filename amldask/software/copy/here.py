"""Finds the files that make up the caller's Python environment, for `environment: here`."""

from __future__ import annotations

import json
import os
import platform
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from amldask.errors import AmlDaskError
from amldask.software import project_files
from amldask.software.copy.activation import Activation, activation
from amldask.software.copy.importable import Importable
from amldask.software.copy.python_path import INSTALLED, python_path, surveyed

INSTEAD = "Or leave out `environment: here`, and name your packages with --pip to have an image built."
SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
#: At the top of an environment: conda's other environments, cache and records, whose URLs may hold tokens;
#: the scripts in which people keep secret variables; and what no program reads as it runs.
LEFT_OUT = ("envs", "pkgs", "conda-bld", "conda-meta", "etc/conda", "share/man", "share/doc", "man")
SCRIPTS = ("bin/activate", "bin/postactivate")
NAMES_LEFT_OUT = {
    "__pycache__",
    ".git",
    ".env",
    *project_files.CREDENTIALS,
    *project_files.CREDENTIAL_FOLDERS,
}


def obstacle() -> str | None:
    """Why nodes could not run a copy of this environment, with the alternative."""
    if (system := (platform.system(), platform.machine())) != ("Linux", "x86_64"):
        return (
            "Nodes run Linux on x86_64, so they cannot run a copy of an environment for "
            f"{' on '.join(system)}. Work on a ComputeInstance. {INSTEAD}"
        )
    if os.path.realpath(sys.base_prefix) in SYSTEM_PREFIXES:
        return (
            f"This environment runs on the system's Python in {sys.base_prefix}, which needs the rest of "
            "this system and cannot be copied to nodes. Make one with conda, or with `uv venv "
            "--managed-python`. " + INSTEAD
        )
    return None


class Environment:
    """As it is on disk when this is made. Paths are as this Python has them, with links unresolved."""

    def __init__(self) -> None:
        if problem := obstacle():
            raise AmlDaskError(problem)
        self.prefix, self.base = sys.prefix, sys.base_prefix
        inside = os.path.dirname(sys.executable) == f"{self.prefix}/bin"
        self.python = sys.executable if inside else f"{self.prefix}/bin/python3"
        self.python_path = python_path()
        self.survey = surveyed(self.python, self.python_path)
        path = [_zip_file(entry) or entry for entry in self.survey["path"] if os.path.isabs(entry)]
        path = [os.path.normpath(entry) for entry in path if os.path.exists(entry)]
        #: The folders of installed packages, which travel whole.
        self.sites = [entry for entry in path if entry.endswith(INSTALLED) and os.path.isdir(entry)]
        #: The other environments whose packages and programs this one uses, as uv's overlays do.
        self.parents = self._parents()
        self._trees = self._whole_trees()
        self._unused = self._unused_paths()
        editable = projects([folder for folder in self.sites if folder not in self.python_path])
        sources = {entry for entry in (*path, *editable) if not self._in_tree(entry)}
        self._hooked = {entry for entry in self._hooked_paths(path) if not self._in_tree(entry)}
        sources |= {
            entry for entry in self._hooked if not _within_any(entry, (sources | self._hooked) - {entry})
        }
        #: The folders of the user's own code: editable projects, and those on PYTHONPATH.
        self.projects = sorted(filter(os.path.isdir, sources))
        self._lone_files = sorted(filter(os.path.isfile, sources | self._hooked))
        #: What `entries` has made of each project.
        self.walks: list[Importable] = []
        environments = {self.prefix, self.base, *self.parents}
        named = {*environments, *self._trees, *sources}
        # An environment keeps its own path even if it lies in a folder that the image has, such as a home.
        outermost = {entry for entry in named if not _within_any(entry, named - {entry})}
        self.roots = sorted(outermost | environments)
        self._real_roots = [(os.path.realpath(root), root) for root in sorted(environments)]

    @property
    def home(self) -> str:
        return f"{self.base}/bin"

    @property
    def variables(self) -> dict[str, str]:
        """The paths that lead Python to the copy. They go into the job, so activation's are not here."""
        found = {"VIRTUAL_ENV" if self.prefix != self.base else "CONDA_PREFIX": self.prefix}
        if not self._is_conda and sysconfig.get_config_var("Py_ENABLE_SHARED"):
            found["LD_LIBRARY_PATH"] = f"{self.base}/lib"  # The interpreter may name that folder's old path.
        if site.ENABLE_USER_SITE:
            found["PYTHONUSERBASE"] = site.getuserbase()
        return found

    @cached_property
    def activation(self) -> Activation:
        bases = [self.base] if self.base != self.prefix else []
        found = activation(self.prefix, [*bases, *self.parents])
        if not site.ENABLE_USER_SITE:
            found.variables["PYTHONNOUSERSITE"] = "1"
        return found

    @property
    def programs(self) -> list[str]:
        """The folders on the caller's PATH that the copy holds, besides the interpreter's own."""
        folders = dict.fromkeys(map(os.path.normpath, os.get_exec_path()))
        folders.pop(os.path.dirname(self.python), None)
        return [folder for folder in folders if self._in_tree(folder) and os.path.isdir(folder)]

    def may_leave_out(self, path: str) -> bool:
        """Whether, if the copy lacks this file, that is on purpose."""
        return _within_any(path, (*self._unused, *self.projects))

    @cached_property
    def _is_conda(self) -> bool:
        return os.path.isdir(f"{self.base}/conda-meta")

    def _parents(self) -> list[str]:
        found = []
        for folder in self.sites:
            top = os.path.normpath(f"{folder}/../../..")
            is_used = f"{top}/bin" in os.get_exec_path() and folder not in self.python_path
            if is_used and top != self.prefix and os.path.isfile(f"{top}/pyvenv.cfg"):
                found.append(top)
        return found

    def _whole_trees(self) -> list[str]:
        """The folders of which all is copied but what is unused."""
        environments = [self.prefix, *self.parents]
        library = sysconfig.get_path("stdlib")
        outside = [folder for folder in self.sites if not _within_any(folder, environments)]
        uses_base = f"{library}/site-packages" in outside
        left_out = [f"{top}/{name}" for top in (self.prefix, self.base) for name in LEFT_OUT]
        trees = [*environments, self.base if uses_base else library, *self.sites]
        kept: list[str] = []
        for tree in sorted(set(trees)):
            if not _within_any(tree, kept) or _within_any(tree, left_out):
                kept.append(tree)
        return kept

    def _unused_paths(self) -> set[str]:
        library = sysconfig.get_path("stdlib")
        unused = {f"{library}/{name}" for name in ("test", "idlelib", "ensurepip", "site-packages")}
        unused.add(sysconfig.get_config_var("LIBPL"))
        tops = (self.prefix, self.base, *self.parents)
        unused |= {f"{top}/{name}" for top in tops for name in (*LEFT_OUT, *SCRIPTS)}
        return unused.difference(self.sites)

    def _in_tree(self, path: str) -> bool:
        """Whether `_tree` comes to this path."""
        for tree in self._trees:
            skipped = [folder for folder in self._unused if _within(folder, tree)]
            if _within(path, tree) and not _within_any(path, skipped):
                return True
        return False

    def _hooked_paths(self, path: list[str]) -> Iterator[str]:
        """The packages and modules that import hooks find, in place of a search of the path."""
        found = list(self.survey["hooked"])
        for location in self.survey["modules"].values():
            places = location["folders"] or [location["file"] or ""]
            found += [place for place in places if os.path.dirname(place) not in path]
        for entry in filter(os.path.exists, found):
            yield os.path.normpath(entry.removesuffix("/__init__.py"))

    def entries(self) -> Iterator[tuple[str, str | None]]:
        """Each path, with its target if it is kept as a link. Bytecode is not among them."""
        if self.base not in self._trees:
            for path in self._interpreter():
                yield from self._entry(path, self._unused, ())
        for tree in self._trees:
            yield from self._tree(tree, self._unused, ())
        yield from ((path, None) for path in self._lone_files)
        self.walks = [
            Importable(Path(folder), folder in self.python_path, self._hooked) for folder in self.projects
        ]
        for walk in self.walks:
            yield from ((path, None) for path in map(str, walk.chosen()))

    def _interpreter(self) -> list[str]:
        """What a virtual environment needs of its base, besides the standard library."""
        base = Path(self.base)
        paths = [*base.glob("bin/python"), *base.glob("bin/python3"), *base.glob("bin/python3.*[0-9t]")]
        if not self._is_conda:
            return sorted(map(str, [*paths, *base.glob("lib/*.so*")]))
        records = {path.name.rsplit("-", 2)[0]: path for path in base.glob("conda-meta/*.json")}
        pending, names = ["python", "libstdcxx", "libstdcxx-ng"], set()
        while pending:
            if (name := pending.pop()) != "pip" and (record := records.pop(name, None)):
                package = json.loads(record.read_bytes())
                pending += [need.split()[0] for need in package.get("depends", [])]
                names.update(package.get("files", []))
        libraries = [
            name for name in names if ".so" in name and name.startswith("lib/") and "/python" not in name
        ]
        data = [name for name in names if name.startswith(("ssl/", "share/zoneinfo/"))]
        return sorted(map(str, [*paths, *(base / name for name in libraries + data)]))

    def _tree(
        self, folder: str, unused: set[str], above: tuple[str, ...]
    ) -> Iterator[tuple[str, str | None]]:
        with os.scandir(folder) as listing:
            found = sorted(listing, key=lambda each: each.name)
        for each in found:
            if each.name in NAMES_LEFT_OUT or each.path in unused:
                continue
            if each.is_symlink():
                yield from self._entry(each.path, unused, above)
            elif each.is_dir():
                yield from self._tree(each.path, unused, above)
            elif each.is_file():
                yield each.path, None

    def _entry(self, path: str, unused: set[str], above: tuple[str, ...]) -> Iterator[tuple[str, str | None]]:
        """A link within the copy stays one. One that leads out, as to uv's cache, becomes its target."""
        real = os.path.realpath(path)
        targets = [root + real[len(top) :] for top, root in self._real_roots if _within(real, top)]
        kept = targets and (os.path.isfile(real) or self._in_tree(targets[0]))
        if kept and os.path.islink(path) and os.path.exists(real):
            yield path, os.path.relpath(targets[0], os.path.dirname(path))
            if os.path.isfile(real):
                yield targets[0], None
        elif os.path.isfile(real):
            yield path, None
        elif os.path.isdir(real) and real not in above:
            yield from self._tree(path, unused, (*above, real))


def projects(sites: list[str]) -> list[str]:
    """The folders from which editable packages are imported, as the files on disk say now."""
    found: set[str] = set()
    for folder in map(Path, sites):
        for file in folder.glob("*.pth"):
            with suppress(OSError):
                lines = map(os.fsdecode, file.read_bytes().splitlines())
                paths = (os.path.normpath(folder / line.strip()) for line in lines if line.strip())
                found.update(path for path in paths if len(path) < 1000 and os.path.isdir(path))
    for file in (file for folder in sites for file in Path(folder).glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError, KeyError):
            source = json.loads(file.read_bytes())
            root = unquote(urlsplit(source["url"]).path).rstrip("/")
            on_path = any(_within(os.path.realpath(path), os.path.realpath(root)) for path in found)
            if source.get("dir_info", {}).get("editable") and not on_path and os.path.isdir(root):
                found.add(root)  # An import hook finds its modules.
    return sorted(path for path in found if not any(_within(path, each) for each in (sys.prefix, *sites)))


def _zip_file(entry: str) -> str | None:
    """The file that this entry of the import path is, or lies in."""
    return next((str(path) for path in (Path(entry), *Path(entry).parents) if os.path.isfile(path)), None)


def _within_any(path: str, folders: Iterable[str]) -> bool:
    return any(_within(path, folder) for folder in folders)


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")
