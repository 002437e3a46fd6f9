"""Finds the files that a standalone job's script made or changed, and puts them where Azure ML keeps them.

Of a working folder Azure ML keeps only `outputs`, which it uploads once the node's command has ended.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from contextlib import suppress
from typing import Iterator  # noqa: UP035

from .messages import KEPT_FOLDER, KEPT_LIST, OUTPUTS

#: What Azure ML writes in a working folder, and Python's caches.
NOT_THE_SCRIPTS = re.compile(
    r"azureml-(logs|setup)|system_logs|logs/azureml|user_logs/(std_log|mpi_log)[^/]*|(.*/)?__pycache__"
)
#: What the name of a blob cannot have. Azure ML's own prefix takes part of the 1,024 characters.
UNFIT_NAME = re.compile(r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]|\.(/|$)|^.{701}")


class WorkingFolder:
    """Names are paths from its top."""

    def __init__(self, path: str, ignored: list[str]) -> None:
        """`ignored` are our own folders, and mounts, whose files are in storage already."""
        self.path = path
        self.outputs = os.path.join(path, OUTPUTS)
        self._ignored = tuple(os.path.join(os.path.realpath(folder), "") for folder in ignored if folder)
        self._before: dict[str, tuple[int, ...]] = {}
        #: The folder on the job's mount that `outputs` leads to. Empty if it is the node's own.
        self.shared = ""
        #: For each file that cannot be kept, why.
        self.problems: dict[str, str] = {}

    def share_outputs(self, target: str, fill: bool) -> None:
        """Makes `outputs` a link to `target`. With `fill`, that first becomes a copy of it."""
        if fill and os.path.exists(target):  # Azure ML has restarted the job.
            shutil.rmtree(target)
        os.makedirs(target, exist_ok=True)
        for name, _ in self._files(OUTPUTS) if fill else ():
            copy = target + name[len(OUTPUTS) :]
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copyfile(os.path.join(self.path, name), copy)
        shutil.rmtree(self.outputs)
        os.symlink(target, self.outputs)
        self.shared = target

    def remember(self) -> None:
        """Notes the files that are there before the script starts."""
        self._before = {name: _stamp(status) for name, status in self._files()}
        self.problems.clear()

    def changed(self) -> list[str]:
        return [name for name, status in self._files() if self._before.get(name) != _stamp(status)]

    def discard_outputs(self) -> None:
        """Azure ML would upload another node's copy over the first node's."""
        with suppress(OSError):
            os.remove(self.outputs)
        shutil.rmtree(self.outputs, ignore_errors=True)

    def keep(self) -> dict[str, int]:
        """Keeps all of `outputs` and whatever else changed. Returns the sizes of the files on the mount.

        Each file gets a second name and is not copied, so its size costs neither time nor disk.
        """
        sizes: dict[str, int] = {}
        mounted: dict[str, int] = {}
        gathered = os.path.join(self.path, f".{KEPT_FOLDER}-{os.urandom(4).hex()}")
        home = os.path.realpath(self.shared or self.path) + ("" if self.shared else os.sep + OUTPUTS)
        for name, status in list(self._files()):
            in_outputs = name.startswith(OUTPUTS + "/")
            if not in_outputs and self._before.get(name) == _stamp(status):
                continue
            real = os.path.realpath(os.path.join(self.path, name))
            is_in_place = in_outputs and real == home + name[len(OUTPUTS) :]
            try:
                _check_name(name)
                if not is_in_place:
                    _link_or_copy(real, os.path.join(gathered, name))
            except OSError as error:
                self.problems[name] = error.strerror or str(error)
                continue
            sizes[name] = status.st_size
            if is_in_place and self.shared:
                mounted[name] = status.st_size
        if not os.path.isdir(self.outputs) or os.path.islink(self.outputs):
            self.discard_outputs()
            os.mkdir(self.outputs)
        if os.path.isdir(gathered):
            shutil.move(gathered, os.path.join(self.outputs, KEPT_FOLDER))
        with open(os.path.join(self.outputs, KEPT_LIST), "w", encoding="utf-8") as file:
            json.dump({"format": 1, "files": sizes}, file)
        return mounted

    def _files(self, name: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
        """Follows links, since storage has none. What holds no data, such as a socket, is passed over."""
        path = os.path.join(self.path, name)
        real = os.path.join(os.path.realpath(path), "")
        leads_back = any(folder.startswith(real) for folder in above)
        if leads_back or real.startswith(self._ignored) or NOT_THE_SCRIPTS.fullmatch(name):
            return
        try:
            status = os.stat(path)
            inside = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else []
        except FileNotFoundError:
            return
        except OSError as error:
            self.problems[name] = error.strerror or str(error)
            return
        if stat.S_ISREG(status.st_mode):
            yield name, status
        for entry in inside:
            yield from self._files(os.path.join(name, entry), (*above, real))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """With the time of the last change, which no program can set back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_name(name: str) -> None:
    if UNFIT_NAME.search(name):
        raise OSError("storage takes no such name, so choose a plainer one")
    if name.split("/")[:2] in ([OUTPUTS, KEPT_FOLDER], [OUTPUTS, KEPT_LIST]):
        raise OSError("amldask needs that name, so choose another")


def _link_or_copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def edit_problem(folder: str) -> str:
    """Why a mount cannot stand for a disk, or nothing. Logs append, and HDF5 goes back to write a header."""
    path = os.path.join(folder, f".amldask-edit-{os.urandom(6).hex()}")
    try:
        for mode, data in (("wb", b"one"), ("ab", b"two"), ("r+b", b"six")):
            with open(path, mode) as file:
                file.write(data)
        with open(path, "rb") as written:
            is_right = written.read() == b"sixtwo"
        os.remove(path)
    except OSError as error:
        return f"a file cannot be changed in place ({error})"
    return "" if is_right else "a file that is changed in place comes out wrong"


def describe(problems: dict[str, str]) -> str:
    """Names the first few files, each with its reason."""
    listed = [f"{name[:200]!r} ({reason})" for name, reason in list(problems.items())[:5]]
    more = f" and {len(problems) - 5:,} more" if len(problems) > 5 else ""
    return f"These files could not be kept: {'; '.join(listed)}{more}."
