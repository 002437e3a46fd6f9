"""Which files of a project travel: those that git tracks or does not ignore, and modules that they import."""

from __future__ import annotations

import ast
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from amldask.errors import AmlDaskError
from amldask.node.messages import PACKAGE_ZIP
from amldask.settings.files import read_text
from amldask.software.tracked import Tracked
from amldask.store.files import home

NEVER = (
    ".git",
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    "__pycache__",
    "*.pyc",
    ".ipynb_checkpoints",
    ".*_cache",
    "environment-*.tar.zst",
    ".amldask-probe-*",
    "amldask-results",
    "amldask-private.zip",
)
#: The file that marks a folder as a download's. It holds the job's name.
RESULTS = ".amldask-job"
#: What shows a folder to be an environment, the code of a rendered job, or a job's results.
GENERATED = ("pyvenv.cfg", "conda-meta", PACKAGE_ZIP, RESULTS)
#: These stay out of whatever is stored in the workspace, where others can read it.
CREDENTIALS = (
    ".netrc",
    "_netrc",
    ".pypirc",
    "pip.conf",
    "uv.toml",
    ".condarc",
    "condarc",
    ".git-credentials",
)
CREDENTIAL_FOLDERS = (".azure", ".aws", ".ssh", ".gnupg")
#: So do these in a project. Installed packages have harmless files of such names, such as cacert.pem.
KEY_FILES = ("*.pem", "*.key", "*.pfx", "*.p12", "id_rsa*", "id_ed25519*", "id_ecdsa*", "credentials")
SECRET_FILES = ("credentials*.json", "secrets.*")
NEVER_NAME = re.compile("|".join(map(fnmatch.translate, NEVER)))
CREDENTIAL_NAME = re.compile(
    "|".join(map(fnmatch.translate, (*CREDENTIALS, *KEY_FILES, *SECRET_FILES))), re.I
)
IMPORT_LINE = re.compile(r"(?m)^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import\b|import[ \t]+([\w., \t]+))")


class IgnoreFile(NamedTuple):
    """An ignore file."""

    path: Path
    patterns: Any


def files(folder: Path) -> Iterator[Path]:
    """Each file that travels. An .amlignore is always obeyed, even for a file that git tracks."""
    return Walk(folder).files()


class Walk:
    """One pass over a project's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: The modules and packages that git ignores and that nothing has imported so far.
        self.ignored: dict[Path, list[IgnoreFile]] = {}
        self._tracked = Tracked()
        #: amldask's own folder, whose records hold the user's variables.
        self._state = home()

    def files(self) -> Iterator[Path]:
        """With the ignored modules that the others import, such as a generated _version.py."""
        seen: set[Path] = set()
        found = self._walk(self.folder, _rules_above(self.folder))
        while True:
            sources = []
            for path in found:
                if path not in seen:
                    seen.add(path)
                    sources.append(path)
                    yield path
            needed = self._imported_by(sources)
            if not needed:
                return
            found = (file for path in needed for file in self._take(path, _obeyed(self.ignored.pop(path))))

    def skips(self, path: Path) -> bool:
        """Whether it stays behind whatever the ignore files say."""
        return bool(NEVER_NAME.match(path.name)) or path == self._state

    def needs(self, path: Path) -> bool:
        """Whether it travels although git ignores it and does not track it."""
        return False

    def _imported_by(self, paths: list[Path]) -> list[Path]:
        """The ignored modules that these import. Parsing is slow, so a file must first hold such a name."""
        if not self.ignored:
            return []
        names = {path.name.partition(".")[0] for path in self.ignored}
        mention = re.compile("|".join(map(re.escape, names)).encode(errors="replace"))
        words: set[str] = set()
        for path in paths:
            with suppress(OSError):
                if path.suffix == ".py" and mention.search(path.read_bytes()):
                    words.update(word for name in imported(path) for word in name.split("."))
        return [path for path in self.ignored if path.name.partition(".")[0] in words]

    def _take(self, path: Path, rules: list[IgnoreFile], above: tuple[Path, ...] = ()) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / sign).exists() for sign in GENERATED):
            yield from self._walk(path, rules, above)

    def _walk(
        self, folder: Path, rules: list[IgnoreFile], above: tuple[Path, ...] = (), in_ignored: bool = False
    ) -> Iterator[Path]:
        real = folder.resolve()
        if real in above:  # A link that leads back up.
            return
        above = (*above, real)
        rules = rules + _rules_in(folder)
        for path in sorted(folder.iterdir()):
            if self.skips(path):
                continue
            if not in_ignored and not _ignoring(path, rules):
                yield from self._take(path, rules, above)
            elif _ignoring(path, _obeyed(rules)):
                continue
            elif self._tracked.has(path) or self.needs(path):
                yield from self._take(path, _obeyed(rules), above)
            else:
                if _is_module(path):
                    self.ignored[path] = rules
                if path.is_dir() and self._tracked.has_below(path):
                    yield from self._walk(path, rules, above, in_ignored=True)


def holds_credentials(path: Path) -> bool:
    return bool(CREDENTIAL_NAME.match(path.name)) or not set(CREDENTIAL_FOLDERS).isdisjoint(path.parts)


def imported(module: Path | bytes) -> set[str]:
    """The dotted names that a module imports. Relative ones start with a dot."""
    try:
        source = module if isinstance(module, bytes) else module.read_bytes()
        tree = ast.parse(source)
    except SyntaxError:  # It may be written for a later Python, which a script's header gives the nodes.
        lines = IMPORT_LINE.findall(source.decode(errors="replace"))
        return {name.split()[0] for line in lines for name in "".join(line).split(",") if name.strip()}
    except (ValueError, OSError):
        return set()  # Python says so better, if the file is ever imported.
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [str(first.value) for first in node.args[:1] if isinstance(first, ast.Constant)]
    return set(names)


def uses_shared_path(paths: Iterable[Path]) -> bool:
    """Whether a module among these takes it from amldask. A variable of that name does not count."""
    for path in paths:
        source = path.read_bytes() if path.suffix == ".py" else b""
        if b"shared_path" not in source:
            continue
        if b"amldask.shared_path(" in source or "amldask.shared_path" in imported(source):
            return True
    return False


def _rules_in(folder: Path) -> list[IgnoreFile]:
    """As in Azure ML, an .amlignore replaces the .gitignore beside it."""
    path = next((folder / name for name in (".amlignore", ".gitignore") if (folder / name).is_file()), None)
    if path is None:
        return []
    from pathspec import GitIgnoreSpec

    try:
        return [IgnoreFile(path, GitIgnoreSpec.from_lines(read_text(path).split("\n")))]
    except ValueError as error:
        raise AmlDaskError(f"{path}: {error}. Correct that line.") from None


def _rules_above(folder: Path) -> list[IgnoreFile]:
    """Those of the repository that the folder is part of, except any that would ignore it whole."""
    top = next((place for place in (folder, *folder.parents) if (place / ".git").exists()), folder)
    top = top.parent if top == folder and (folder / "__init__.py").exists() else top
    places = [place for place in reversed(folder.parents) if place.is_relative_to(top)]
    return [rule for place in places for rule in _rules_in(place) if not _ignoring(folder, [rule])]


def _ignoring(path: Path, rules: list[IgnoreFile]) -> IgnoreFile | None:
    ending = "/" * path.is_dir()
    for rule in reversed(rules):
        verdict = rule.patterns.check_file(path.relative_to(rule.path.parent).as_posix() + ending).include
        if verdict is not None:
            return rule if verdict else None
    return None


def _obeyed(rules: list[IgnoreFile]) -> list[IgnoreFile]:
    return [rule for rule in rules if rule.path.name == ".amlignore"]


def _is_module(path: Path) -> bool:
    return (path.suffix in (".py", ".so") and path.is_file()) or os.path.isfile(path / "__init__.py")
