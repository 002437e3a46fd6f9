"""Compares what this node would import with what the caller would, as the copy's manifest has it.

The archive's hash covers the bytes that were unpacked. So each file is only looked at for its size,
and those read again are the user's own and the first file of each top-level module.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from typing import Iterable, Iterator  # noqa: UP035

from . import survey
from .messages import LINK, MANIFEST, Location, Manifest
from .prepare import Stop, log

#: So many differences are named, and so many digits of a file's hash are kept.
SHOWN = 5
HASH_DIGITS = 24
#: In place of the size of a file that `relocate` has rewritten.
REWRITTEN = -1
SHADOWED = (
    "Take the other copy off the nodes' PYTHONPATH, which the image, --env or a prologue sets, or install it "
    "where you work."
)
MISSING = (
    "If .amlignore or .gitignore lists it, take it off that list. If a .pth file or an import hook finds it "
    "through a variable of your shell, install it or put its folder on PYTHONPATH."
)
CHANGED = "Let any install finish, and start the pool again. If the disk is full, choose a larger VM size."


def file_hash(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for piece in iter(lambda: file.read(2**18), b""):
            digest.update(piece)
    return digest.hexdigest()


def digest_of(identities: Iterable[tuple[str, str]]) -> str:
    """The same for the same paths with the same content, in any order."""
    lines = sorted(f"{path}\0{identity}\0" for path, identity in identities)
    return hashlib.sha256("".join(lines).encode(errors="backslashreplace")).hexdigest()


def read(folder: str) -> Manifest:
    with open(folder + MANIFEST, "rb") as file:
        manifest: Manifest = json.load(file)
    return manifest


def write(top: str, manifest: Manifest, rewritten: list[str]) -> None:
    for path in set(rewritten).intersection(manifest["files"]):
        manifest["files"][path] = (manifest["files"][path][0], REWRITTEN)
    with open(f"{top}{MANIFEST}.new", "w") as file:
        file.write(json.dumps(manifest))
    os.replace(file.name, top + MANIFEST)


def merged(before: Manifest, layer: Manifest, removed: list[str]) -> Manifest:
    """The manifest of the whole copy once the layer is applied."""
    gone = set(removed)
    kept = {path: entry for path, entry in before["files"].items() if path not in gone}
    return {**layer, "files": {**kept, **layer["files"]}}


def check(top: str, with_files: bool) -> list[str]:
    """Returns the import path of a new process here. Raises Stop with the differences, if there are any."""
    began = time.monotonic()
    manifest = read(top)
    try:
        found = survey.ask(sys.executable, dict(os.environ), list(manifest["modules"]))
    except OSError as error:
        raise Stop(
            f"The copy of your environment does not start on this node: {error}. {SHADOWED}", 1
        ) from None
    differences = list(_module_differences(top, manifest, found["modules"]))
    if with_files:
        differences += [(problem, CHANGED) for problem in _file_differences(top, manifest)]
    if differences:
        lines = [f"  {problem}" for problem, _ in differences[:SHOWN]]
        if len(differences) > SHOWN:
            lines.append(f"  and {len(differences) - SHOWN} more")
        lines += dict.fromkeys(remedy for _, remedy in differences[:SHOWN])
        raise Stop("\n".join(["The node would not import what you do:", *lines]), 1)
    log(f"the copy matches its manifest ({time.monotonic() - began:.2f} s)")
    return found["path"]


def _module_differences(
    top: str, manifest: Manifest, found: dict[str, Location]
) -> Iterator[tuple[str, str]]:
    """Each with its remedy. A module that only the node has is none, since the user may have mounted it."""
    real_top = os.path.realpath(top)
    for name, wanted in manifest["modules"].items():
        here = found.get(name)
        yours = wanted["file"] or wanted["folders"][0]
        if here is None:
            if name not in manifest["left_out"]:
                yield f"{name} is {yours} for you, and is missing on the node", MISSING
            continue
        other = _other_source(top, wanted, here)
        if other and os.path.realpath(other).startswith(real_top + os.sep):
            shown = os.path.realpath(other)[len(real_top) :]
            yield f"{name} is {yours} for you, and {shown} on the node", MISSING
        elif other:
            yield f"{name} is {yours} for you, and {other} on the node", SHADOWED


def _other_source(top: str, wanted: Location, here: Location) -> str | None:
    """What the node would import in place of the copy of `wanted`, or of a part of it."""
    if wanted["file"] or here["file"]:
        source = here["file"] or here["folders"][0]
        same = wanted["file"] and os.path.realpath(source) == os.path.realpath(top + wanted["file"])
        return None if same else source
    waiting = [os.path.realpath(top + folder) for folder in wanted["folders"]]
    for folder in here["folders"]:
        if os.path.realpath(folder) in waiting:
            waiting.remove(os.path.realpath(folder))
            continue
        for ours in waiting:
            clash = _clash(folder, ours)
            if clash:
                return clash
    return here["folders"][0] if any(map(os.path.isdir, waiting)) else None


def _clash(first: str, second: str) -> str | None:
    """What in the first folder of a namespace package hides something in the second."""
    if not (os.path.isdir(first) and os.path.isdir(second)):
        return None
    hidden = {name.partition(".")[0] for name in os.listdir(second)} - {"", "__pycache__"}
    for name in sorted(os.listdir(first)):
        path = os.path.join(first, name)
        if name.partition(".")[0] not in hidden:
            continue
        if name.endswith((".py", ".so")) or os.path.isfile(os.path.join(path, "__init__.py")):
            return path
        deeper = _clash(path, os.path.join(second, name))
        if deeper:
            return deeper
    return None


def _file_differences(top: str, manifest: Manifest) -> Iterator[str]:
    files = manifest["files"]
    if digest_of((path, entry[0]) for path, entry in files.items()) != manifest["digest"]:
        yield "the archive and what `amldask sync` sent do not add up to your files"
    first_files = {location["file"] for location in manifest["modules"].values()}
    projects = tuple(folder + os.sep for folder in manifest["projects"])
    for path, (identity, size) in files.items():
        try:
            if identity.startswith(LINK):
                same = LINK + os.readlink(top + path) == identity
            elif size == REWRITTEN:
                same = os.path.isfile(top + path)
            elif path in first_files or (path.startswith(projects) and path.endswith(".py")):
                same = file_hash(top + path)[:HASH_DIGITS] == identity[:HASH_DIGITS]
            else:
                same = os.stat(top + path).st_size == size
        except OSError:
            yield f"{path} is missing on the node"
            continue
        if not same:
            yield f"{path} has other content on the node"
