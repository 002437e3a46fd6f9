"""The code folder of a standalone job: the script, the user's modules, and amldask itself."""

from __future__ import annotations

import shutil
import sys
import zipfile
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path, PurePosixPath

import amldask.node
from amldask.errors import AmlDaskError
from amldask.node.messages import PACKAGE_ZIP, Script
from amldask.settings.header import read_header
from amldask.software import project_files
from amldask.software.code import bundling
from amldask.software.image import declared, requirements
from amldask.software.image.image import package_name
from amldask.software.image.versions import PYTHON

OURS = PurePosixPath(PACKAGE_ZIP).parent
#: Nothing is left to ignore. Without this file the SDK would obey a .gitignore, and drop generated modules.
IGNORE = ".amlignore"


class CodeSnapshot:
    """Raises for a script or a folder that cannot travel. It writes nothing until `save`."""

    def __init__(self, script: Path, arguments: Sequence[str], folder: Path | None) -> None:
        self.header = read_header(script)
        #: Why this Python cannot compile a script that is written for a later one.
        self.doubt = ""
        try:
            bundling.check_script(script)
        except AmlDaskError as error:
            if not (isinstance(error.__context__, SyntaxError) and declared.needs_later_python(self.header)):
                raise
            self.doubt = (
                f"Python {PYTHON} cannot read {script}, so the nodes will judge it: {error.__context__}."
            )
        path = script.resolve()
        self.files = bundling.folder_files(folder) if folder else {}
        root = bundling.import_root(folder.resolve()) if folder else path.parent
        # A script from outside --code keeps its own modules apart from those.
        inside = path.is_relative_to(folder.resolve() if folder else root)
        home = PurePosixPath(path.parent.relative_to(root).as_posix()) if inside else OURS / "script"
        self.files |= {str(home / name): each for name, each in bundling.imported_files(script).items()}
        self.left_out = sorted(name for name in self.files if project_files.holds_credentials(Path(name)))
        for name in (*self.left_out, IGNORE):
            self.files.pop(name, None)
        self.files[str(home / path.name)] = path
        folders = [".", "src"] if folder else []
        self.script = Script(path=str(home / path.name), arguments=list(arguments), folders=folders)

    @cached_property
    def _modules(self) -> list[Path]:
        return [path for name, path in self.files.items() if name.endswith(".py")]

    def mentions(self, word: str) -> bool:
        return any(word.encode() in path.read_bytes() for path in self._modules)

    def lacking(self, wanted: Sequence[str]) -> list[str]:
        """The packages here that the script imports, and that would not come with those wanted."""
        names = {name.partition(".")[0] for name in project_files.imported(self.files[self.script["path"]])}
        names -= {*sys.stdlib_module_names, "amldask", *map(package_name, wanted)}
        names -= {part.removesuffix(".py") for name in self.files for part in name.split("/")}
        if not names:
            return []
        given, owners = (
            requirements.with_dependencies(map(package_name, wanted)),
            metadata.packages_distributions(),
        )
        found = ([package_name(each) for each in owners.get(name, ())] for name in names)
        return sorted(each[0] for each in found if each and given.isdisjoint(each))

    def save(self, folder: Path) -> None:
        """It replaces a folder that it made before, and no other. The same files give the same bytes."""
        if folder.exists() and not (folder / PACKAGE_ZIP).exists() and any(folder.iterdir()):
            raise AmlDaskError(f"{folder} exists, and is not a rendered job's code. Choose another --output.")
        earlier = folder.resolve()
        if (source := self.files[self.script["path"]]).is_relative_to(earlier):
            raise AmlDaskError(
                f"{source} lies in the folder that this would replace. Choose another --output."
            )
        try:
            shutil.rmtree(folder, ignore_errors=True)
            (folder / OURS).mkdir(parents=True)
            _zip_package(folder / PACKAGE_ZIP)
            (folder / IGNORE).write_bytes(b"# amldask has left out what the project ignores.\n")
            for name, path in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, folder / name)
        except OSError as error:
            raise AmlDaskError(f"Cannot copy the job's code to {folder}: {error}. Check the paths.") from None


def _zip_package(target: Path) -> None:
    """One file, since the SDK makes a request for each."""
    package = Path(amldask.node.__file__).parent.parent
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted(package.rglob("*.py")):
            name = "amldask/" + path.relative_to(package).as_posix()
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
