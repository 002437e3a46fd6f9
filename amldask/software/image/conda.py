"""Reads a conda file, and the pip lines in it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError, excerpt, suggestion
from amldask.settings import files
from amldask.software.image.locks import refuse_other_lock
from amldask.software.image.requirements import conda_pip_lines

CONDA_KEYS = ("name", "channels", "dependencies", "variables", "prefix")


def read_conda_file(path: Path) -> dict[str, Any]:
    refuse_other_lock(str(path))
    table = files.read_yaml(path)
    if not isinstance(table, files.Table):
        raise AmlDaskError(f"{path}, line 1: expected a conda file with `dependencies:`.")
    document: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for written, value in table.items():
        key, line = written.strip().lower(), table.lines[written]
        if key not in CONDA_KEYS:
            raise AmlDaskError(
                f"{path}, line {line}: conda has no key {written!r}.{suggestion(key, CONDA_KEYS)}"
            )
        if key in lines:
            raise files.repeated(str(path), written, line, lines[key])
        document[key], lines[key] = value, line
    where = f"{path}, line {lines.get('dependencies', 1)}"
    if not isinstance(document.get("dependencies"), list):
        raise AmlDaskError(f"{where}: expected `dependencies:` with a list of packages.")
    listed = zip(document["dependencies"], document["dependencies"].lines, strict=True)
    document["dependencies"] = [_dependency(item, f"{path}, line {n}", path) for item, n in listed if item]
    for key, kind, form in (("channels", list, "a list"), ("variables", dict, "lines of `NAME: value`")):
        if not isinstance(document.get(key) or kind(), kind):
            raise AmlDaskError(f"{path}, line {lines[key]}: expected `{key}:` with {form} below it.")
    plain = {key: document[key] for key in CONDA_KEYS[:-1] if document.get(key)}
    return dict(json.loads(json.dumps(plain)))  # Plain dictionaries, in one order whatever the file's.


def _dependency(item: Any, where: str, path: Path) -> Any:
    if isinstance(item, str):
        if item.lower().startswith(("pip -", "pip:")) or " - " in item:
            raise AmlDaskError(
                f"{where}: {excerpt(item)} is not one package. Check the indentation and colons."
            )
        return item
    pip = {key.lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    if list(pip) != ["pip"] or not isinstance(pip["pip"], files.Items):
        raise AmlDaskError(f"{where}: a dependency is a package, or `pip:` with a list of packages.")
    numbered = []
    for number, line in zip(pip["pip"].lines, pip["pip"], strict=True):
        if line and not isinstance(line, str):
            raise AmlDaskError(
                f"{path}, line {number}: an item under `pip:` is one requirement. Check the indentation and "
                "colons."
            )
        if line:
            numbered.append((number, line))
    return {"pip": conda_pip_lines(path, numbered)}
