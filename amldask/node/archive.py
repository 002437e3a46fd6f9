"""Unpacks a copy of the user's environment, and the layers that `sync` adds to it.

Everything goes under one folder of ours. Each root of the copy is then linked at its own path. Where the
image has something there, the root stays where it is, and `relocate` rewrites the few files that name it.
"""

from __future__ import annotations

import ctypes
import glob
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Iterator  # noqa: UP035

from . import manifest
from .messages import MANIFEST, Archive, Layer, Manifest
from .prepare import Stop, log, make_scratch
from .relocate import link_roots, place, relocate, relocated_value

#: Holds the folder once the archive is unpacked.
VARIABLE = "AMLDASK_NODE_UNPACKED"
PIECE = 2**20


class Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


def pieces(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(PIECE), b"")


def decompress(path: str, target: IO[bytes]) -> None:
    """With the library that dpkg needs, since a stock image need have no zstd program or Python module."""
    zstd = ctypes.CDLL("libzstd.so.1")
    zstd.ZSTD_createDStream.restype, zstd.ZSTD_decompressStream.restype = ctypes.c_void_p, ctypes.c_ssize_t
    stream, room = ctypes.c_void_p(zstd.ZSTD_createDStream()), ctypes.create_string_buffer(PIECE)
    for piece in pieces(path):
        source, full = Buffer(ctypes.cast(piece, ctypes.c_void_p), len(piece), 0), False  # type: ignore[arg-type]
        while source.position < source.size or full:
            output = Buffer(ctypes.addressof(room), PIECE, 0)
            if zstd.ZSTD_decompressStream(stream, ctypes.byref(output), ctypes.byref(source)) < 0:
                raise OSError("it is not valid zstd")
            target.write(memoryview(room)[: output.position])
            full = output.position == PIECE
    zstd.ZSTD_freeDStream(stream)


def unpack(path: str, sha256: str, folder: str) -> None:
    digest = hashlib.sha256()
    for piece in pieces(path):
        digest.update(piece)
    if digest.hexdigest() != sha256:
        raise OSError(
            f"its hash is {digest.hexdigest()[:12]}, not {sha256[:12]}, so it is damaged or replaced"
        )
    command = ["tar", "--extract", "--no-same-owner", "--warning=no-timestamp", "--directory", folder]
    with tempfile.TemporaryFile() as said:
        tar = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=said)
        with suppress(BrokenPipeError), tar.stdin as pipe:  # type: ignore[union-attr]
            decompress(path, pipe)
        if tar.wait():
            said.seek(0)
            raise OSError(said.read(400).decode(errors="replace").strip())


def enter(archive: Archive, parent: str | None, given: list[str]) -> None:
    """Replaces this process with the same command in the copy's Python. `given` names the user's --env."""
    top = make_scratch(parent, "amldask-environment-")
    source = os.environ.get("AMLDASK_NODE_ARCHIVE", "")
    try:
        unpack(source, archive["sha256"], top)
        link_roots(top, archive["roots"], top)
        expected = manifest.read(top)
        rewritten = relocate(top, archive["roots"], top, place(top, archive["home"]))
        manifest.write(top, expected, rewritten)
        python = place(top, archive["python"])
        prefix = os.path.dirname(os.path.dirname(python))
        variables = _variables(top, archive, expected, given)
        os.environ.pop("PYTHONHOME", None)
        log(f"unpacked the environment {archive['sha256'][:12]} as {prefix}")
        with open("/proc/self/cmdline", "rb") as file:
            arguments = os.fsdecode(file.read()).split("\0")[1:-1]
        os.execve(python, [python, *arguments], {**os.environ, **variables})
    except OSError as error:
        shutil.rmtree(top, ignore_errors=True)
        raise Stop(
            f"Cannot use the environment's archive {os.path.basename(source)}: {error}. If the disk is full, "
            "choose a larger VM size; if the archive is damaged, delete it from the workspace's storage.",
            1,
        ) from None


def _variables(top: str, archive: Archive, expected: Manifest, given: list[str]) -> dict[str, str]:
    """What the copy's Python starts with."""
    variables = {name: place(top, path) for name, path in archive["variables"].items()}
    programs = [place(top, folder) for folder in expected["programs"]]
    searched = {
        "PATH": [os.path.dirname(place(top, archive["python"])), *programs],
        "PYTHONPATH": [place(top, entry) for entry in expected["python_path"]],
        "LD_LIBRARY_PATH": [variables.pop("LD_LIBRARY_PATH", "")],
    }
    for name, value in expected["variables"].items():
        variables[name] = relocated_value(top, archive["roots"], value)
    variables = {name: value for name, value in variables.items() if name not in given}
    for name, folders in searched.items():
        folders = [*folders, variables.get(name, ""), os.environ.get(name, "")]
        if any(folders):
            variables[name] = os.pathsep.join(filter(None, folders))
    return {**variables, VARIABLE: top}


def check(with_files: bool = True) -> None:
    """Stops the node unless a new process here would import what the caller would.

    Workers start with this process's import path, so it takes that process's, which a layer may have changed.
    """
    sys.path[:] = manifest.check(os.environ[VARIABLE], with_files)


def apply_layer(path: str, layer: Layer) -> None:
    """Each file is replaced by a rename, so a process that has the old one open or mapped is unharmed."""
    top = os.environ[VARIABLE]
    with tempfile.TemporaryDirectory(dir=top, prefix=".layer-") as staged:
        unpack(path, layer["sha256"], staged)
        link_roots(top, layer["roots"], staged)
        rewritten = relocate(top, layer["roots"], staged, f"{sys.base_prefix}/bin")
        before = manifest.read(top)
        added = manifest.read(staged)
        _remove_file(Path(staged + MANIFEST))
        for name in layer["removed"]:
            _remove(Path(top + name))
        for folder, folders, files in os.walk(staged):
            target = Path(top + folder[len(staged) :])
            target.mkdir(exist_ok=True)
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
            for name in files + links:
                os.replace(os.path.join(folder, name), target / name)
                _remove_bytecode(target / name)
        manifest.write(top, manifest.merged(before, added, layer["removed"]), rewritten)
    log(f"applied the layer {layer['sha256'][:12]}")


def _remove(file: Path) -> None:
    """With the folders that it leaves empty, which Python would take for packages."""
    _remove_file(file)
    _remove_bytecode(file)
    with suppress(OSError):
        (file.parent / "__pycache__").rmdir()
    with suppress(OSError):
        os.removedirs(file.parent)


def _remove_file(file: Path) -> None:
    with suppress(FileNotFoundError):
        file.unlink()


def _remove_bytecode(file: Path) -> None:
    """At every level of optimisation. Python would go on using it after an edit that kept size and time."""
    if file.suffix == ".py":
        for cached in (file.parent / "__pycache__").glob(f"{glob.escape(file.stem)}.*.pyc"):
            _remove_file(cached)
