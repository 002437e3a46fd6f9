"""Packs the user's modules for a scheduler, which hands them to its workers."""

from __future__ import annotations

import itertools
import sys
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from amldask.errors import AmlDaskError
from amldask.model.protocol import Bundle
from amldask.model.words import size
from amldask.node.code import digest, digest_of_file
from amldask.software import project_files
from amldask.software.code import own

#: Every worker gets its own copy through the scheduler.
MAX_BYTES = 20 * 2**20
MAX_FILES = 10_000
#: A package's files beyond MAX_BYTES are only named, by their digests, which take time to compute.
MAX_PACKAGE = 2 * 2**30
#: Seconds after a change in which another might leave the file's times as they are.
SETTLED = 2.0

#: By the name that each has among the imports.
Files = dict[str, Path]


class PackageWalk(project_files.Walk):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.left_out: list[Path] = []

    def needs(self, path: Path) -> bool:
        if path.suffix != ".py":
            self.left_out.append(path)
        return False


def pack_folder(folder: Path) -> Bundle:
    """Everything in it that is not ignored. A folder that is itself a package is importable by its name."""
    files = folder_files(folder)
    bundle = _pack(import_root(folder.resolve()), files, {})
    bundle["folder"] = str(folder.resolve())
    return bundle


def pack_module(root: Path, name: str, loaded: Mapping[str, bytes] | None = None) -> Bundle:
    """As it is on disk, but for the files in `loaded`, whose content is given."""
    walk = PackageWalk(root / name)
    found = _listed(root, module_files(root, name, walk), f"Your module {name}", MAX_PACKAGE)
    bundle = _pack(root, found, loaded or {})
    bundle["module"] = name
    bundle["ignored"] = [path.relative_to(root).as_posix() for path in walk.left_out[:MAX_FILES]]
    return bundle


def with_loaded(bundle: Bundle, loaded: Mapping[str, bytes]) -> Bundle:
    """The same bundle with these as its loaded files."""
    files, contents = dict(bundle["files"]), dict(bundle["contents"])
    for name, source in loaded.items():
        files[name] = digest(source, executable=files.get(name, "").endswith("x"))
        if files[name] not in contents:
            contents[files[name]] = zlib.compress(source)
    return {**bundle, "files": files, "contents": contents, "loaded": sorted(loaded)}


def folder_files(folder: Path) -> Files:
    if not folder.is_dir():
        raise AmlDaskError(f"--code: {folder} is not a folder. Give the folder that holds your modules.")
    folder = folder.resolve()
    if not (files := _listed(import_root(folder), project_files.files(folder), f"--code {folder}")):
        raise AmlDaskError(
            f"--code: {folder} is empty, or all of it is ignored. Check the path and .amlignore."
        )
    return files


def import_root(folder: Path) -> Path:
    return folder.parent if (folder / "__init__.py").exists() else folder


def check_script(script: Path) -> None:
    """A notebook's JSON may pass for Python that does nothing."""
    try:
        source = script.read_bytes()
        if script.suffix.lower() == ".ipynb" or (
            source.lstrip().startswith(b"{") and b'"nbformat"' in source
        ):
            raise AmlDaskError(
                f"{script} is a notebook, not a script. Convert it with `jupyter nbconvert --to script`, or "
                "use AMLCluster in it. Nothing was started."
            )
        compile(source, script, "exec", dont_inherit=True)
    except OSError as error:
        raise AmlDaskError(f"Cannot read the script {script}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise AmlDaskError(f"{script} is not valid Python: {error}. Nothing was started.") from None


def pack_imports(script: Path) -> list[Bundle]:
    """The modules and packages beside a script that it imports, directly or through each other."""
    path = script.resolve()
    return [pack_module(path.parent, name) for name, _ in _imports_beside(path)]


def imported_files(script: Path) -> Files:
    path = script.resolve()
    files = (file for _, found in _imports_beside(path) for file in found)
    return _listed(path.parent, files, f"What {script} imports")


def module_files(root: Path, name: str, walk: project_files.Walk | None = None) -> list[Path]:
    """Those of a top-level module, or of a package with its data."""
    package = root / name
    walk = walk or project_files.Walk(package)
    if (package / "__init__.py").is_file():  # In the order in which Python looks.
        return list(itertools.islice(walk.files(), MAX_FILES + 1))
    found = [*root.glob(f"{name}.*so"), *root.glob(f"{name}.py")]
    if not found and package.is_dir():  # It may be a data folder that has a module's name.
        found = [path for path in walk.files() if path.suffix == ".py"]
    return found


def _imports_beside(script: Path) -> Iterator[tuple[str, list[Path]]]:
    folder = script.parent
    seen = set(own.NEVER_OWN)
    if import_root(folder) != folder:
        seen |= sys.stdlib_module_names
    unread = [script]
    while unread:
        for name in sorted({name.partition(".")[0] for name in project_files.imported(unread.pop())} - seen):
            seen.add(name)
            found = module_files(folder, name) if name.isidentifier() else []
            if found:
                yield name, found
            unread += [path for path in found if path.suffix == ".py"]


def _listed(root: Path, paths: Iterable[Path], what: str, limit: int = MAX_BYTES) -> Files:
    sizes: dict[Path, int] = {}
    try:
        for path in itertools.islice(paths, MAX_FILES + 1):
            sizes[path] = path.stat().st_size
            str(path).encode()
    except OSError as error:
        raise AmlDaskError(f"{what}: cannot read {error.filename}. List it in .amlignore.") from None
    except UnicodeEncodeError:
        raise AmlDaskError(f"{what}: the name {path.name!r} is not UTF-8. Rename that file.") from None
    if len(sizes) > MAX_FILES or sum(sizes.values()) > limit:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise AmlDaskError(
            f"{what} is above the limit of {size(limit)} and {MAX_FILES:,} files. The largest: "
            + ", ".join(f"{path.relative_to(root)} ({size(sizes[path])})" for path in largest)
            + ". List what workers do not need in .gitignore (or in .amlignore, which replaces it), and "
            "reach data through mounts or abfs://."
        )
    return {path.relative_to(root).as_posix(): path for path in sizes}


def _pack(root: Path, files: Files, loaded: Mapping[str, bytes]) -> Bundle:
    bundle = Bundle(root=str(root), folder="", module="", files={}, loaded=[], ignored=[], contents={})
    try:
        sent = _within_limit(files)
        for name, path in files.items():
            found = path.stat()
            stamp = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            is_settled = time.time() - found.st_ctime > SETTLED
            read = _read_once if is_settled else _read
            bundle["files"][name], content = read(path, name in sent, stamp)
            if content:
                bundle["contents"][bundle["files"][name]] = content
    except OSError as error:
        raise AmlDaskError(f"Cannot read {error.filename}. List it in .amlignore.") from None
    return with_loaded(bundle, loaded)


def _read(path: Path, with_content: bool, stamp: tuple[int, ...]) -> tuple[str, bytes]:
    """Its digest and its compressed content. The stamp only keeps apart the versions of a file."""
    if not with_content:
        return digest_of_file(str(path)), b""
    content = path.read_bytes()
    return digest(content, executable=bool(path.stat().st_mode & 0o100)), zlib.compress(content)


#: A notebook with `%autoreload` packs its modules again after every cell.
_read_once = lru_cache(MAX_FILES)(_read)


def _within_limit(files: Files) -> Collection[str]:
    """Modules first, and then other files from the smallest up."""
    sizes = {name: path.stat().st_size for name, path in files.items()}
    in_order = sorted(files, key=lambda name: (not name.endswith(".py"), sizes[name]))
    totals = itertools.accumulate(sizes[name] for name in in_order)
    return {name for name, total in zip(in_order, totals, strict=True) if total <= MAX_BYTES}
