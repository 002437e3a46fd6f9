"""Links each root of a copy at its own path or, where the image has that path, rewrites what names it."""

from __future__ import annotations

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Iterator  # noqa: UP035

#: Lists, as JSON, the paths at which the caller's project is mounted. No root is linked in or above them.
RESERVED = "AMLDASK_NODE_RESERVED"
#: The longest first line of a script that every Linux reads whole, and the largest script that is rewritten.
LONGEST_SHEBANG = 127
LARGEST_SCRIPT = 2**20
#: A shell runs this line. Python takes it for a comment, so a docstring or `from __future__` stays first.
EXEC_LINE = b'\f# 2>/dev/null; exec %s "$0" "$@"\n'


def place(top: str, path: str) -> str:
    """Where a path of the user's machine is on this node."""
    return path if os.path.realpath(path) == os.path.realpath(top + path) else top + path


def link_roots(top: str, roots: list[str], unpacked: str) -> None:
    """`unpacked` holds the files that have just come, among which a root may be a zip file."""
    reserved = [place + os.sep for place in json.loads(os.environ.get(RESERVED, "[]"))]
    for root in roots:
        with suppress(OSError):
            if not os.path.isfile(unpacked + root):
                os.makedirs(top + root, exist_ok=True)
            if any(
                (root + os.sep).startswith(place) or place.startswith(root + os.sep) for place in reserved
            ):
                continue
            os.makedirs(os.path.dirname(root), exist_ok=True)
            os.symlink(top + root, root)


def relocate(top: str, roots: list[str], unpacked: str, home: str) -> list[str]:
    """Rewrites the files under `unpacked` that lead Python or a script to a root. Returns their paths."""
    changed = {}
    for root in roots:
        config = Path(unpacked + root, "pyvenv.cfg")
        if config.is_file():
            rest = re.sub(rb"(?m)^home\s*=.*\n?", b"", config.read_bytes())
            changed[config] = b"home = %s\n%s" % (os.fsencode(home), rest)
    moved = _moved(top, roots)
    if moved:
        named = re.compile(rb"(?<![\w./-])(?=(?:%s)(?![\w.-]))" % os.fsencode(moved))
        for file in _naming_files(unpacked):
            text = file.read_bytes()
            if named.search(text):
                changed[file] = _rewritten(text, named, os.fsencode(top))
    for file, text in changed.items():
        file.write_bytes(text)
    return [str(file)[len(unpacked) :] for file in changed]


def relocated_value(top: str, roots: list[str], value: str) -> str:
    """A variable's value, with each path that the copy holds leading to its place on this node."""

    def placed(found: re.Match[str]) -> str:
        return place(top, found[0]) if os.path.lexists(top + found[0]) else found[0]

    moved = _moved(top, roots)
    return re.sub(rf"(?:{moved})[^\s:;,'\"]*", placed, value) if moved else value


def _moved(top: str, roots: list[str]) -> str:
    """A pattern for the roots that are not at their own paths."""
    return "|".join(re.escape(root) for root in roots if place(top, root) != root)


def _naming_files(unpacked: str) -> Iterator[Path]:
    """Scripts, .pth files, and the modules that those import, such as the finders of editable packages."""
    for folder, folders, names in os.walk(unpacked):
        if folder.endswith("-packages"):
            folders.clear()
            files = [Path(folder, name) for name in names if not os.path.islink(os.path.join(folder, name))]
            lines = b"\n".join(file.read_bytes() for file in files if file.suffix == ".pth")
            words = set(
                map(os.fsdecode, re.findall(rb"\w+", b" ".join(re.findall(rb"(?m)^import.*", lines))))
            )
            for file in files:
                is_hook = file.suffix == ".py" and (file.stem in words or file.match("_*editable*"))
                if is_hook or file.suffix in (".pth", ".egg-link"):
                    yield file
        elif os.path.basename(folder) in ("bin", "sbin", "libexec"):
            yield from filter(_is_script, (Path(folder, name) for name in names))


def _is_script(file: Path) -> bool:
    if file.is_symlink() or file.stat().st_size > LARGEST_SCRIPT:
        return False
    with open(file, "rb") as opened:
        start = opened.read(4096)
    return start.startswith(b"#!") and b"\0" not in start


def _rewritten(text: bytes, named: re.Pattern[bytes], top: bytes) -> bytes:
    """With `top` before each path that `named` finds, in a form that Linux can still start."""
    # pip and uv start a script with this line where the interpreter's path is too long for the first.
    text = re.sub(rb"(?m)^('''exec' )(/\S+)", rb'\1"\2"', text, count=1)
    shebang = re.match(rb"#![ \t]*(/\S+)[ \t]*(.*)\n", text)
    if not shebang or not named.match(shebang[1]):
        return named.sub(lambda _: top, text)
    program = top + shebang[1]
    options = shebang[2].strip()
    body = named.sub(lambda _: top, text[shebang.end() :])
    line = (b"#!%s %s" % (program, options)).strip()
    if len(line) <= LONGEST_SHEBANG and not re.search(rb"\s", program):
        return b"%s\n%s" % (line, body)
    name = os.path.basename(program)
    if not name.startswith((b"python", b"pypy")):  # The copy's programs are first on PATH.
        return b"#!/usr/bin/env -S %s %s\n%s" % (name, options, body)
    command = os.fsencode(shlex.join(os.fsdecode(word) for word in (program, options) if word))
    encoding = re.match(rb"(?:#.*coding[:=].*\n)?", body)  # Python looks for it only in the first two lines.
    split = encoding.end() if encoding else 0
    return b"#!/bin/sh\n" + body[:split] + EXEC_LINE % command + body[split:]
