"""Joins the bundles that a session has been sent into one tree, and compares trees."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator

from amldask.model.protocol import Bundle
from amldask.node.code import Difference, Tree, top_name

#: For each top-level name, the digests of its files by their paths from the import folder.
Modules = dict[str, dict[str, str]]


def identity(bundle: Bundle) -> str:
    """A bundle replaces the earlier one that has the same."""
    return bundle["module"] or bundle["folder"]


def joined(sent: Iterable[Bundle], loaded: Iterable[Bundle] = (), version: int = 0) -> Tree:
    """Later bundles replace earlier ones. What connected clients have loaded stands above them all."""
    tree = Tree(version=version, files={}, contents={}, ignored=[], folders=[], modules={})
    for bundle in sent:
        for path in [path for path in tree["files"] if replaces(bundle, path)]:
            del tree["files"][path]
        _add(tree, bundle, bundle["files"])
    for bundle in loaded:
        _add(tree, bundle, bundle["loaded"])
    used = set(tree["files"].values())
    tree["contents"] = {digest: content for digest, content in tree["contents"].items() if digest in used}
    tree["folders"] = list(dict.fromkeys(reversed(tree["folders"])))
    present = modules(tree)
    tree["modules"] = {name: root for name, root in tree["modules"].items() if name in present}
    return tree


def modules(tree: Tree) -> Modules:
    found: Modules = {}
    for root in set(tree["modules"].values()):
        inside = os.path.join(root, "")
        for path, digest in tree["files"].items():
            relative = path.removeprefix(inside)
            if relative != path and tree["modules"].get(top_name(relative)) == root:
                found.setdefault(top_name(relative), {})[relative] = digest
    return found


def difference(old: Tree, new: Tree) -> Difference:
    before, after = modules(old), modules(new)
    moved = {name for name in before if old["modules"][name] != new["modules"].get(name)}
    altered = moved | {name for name in before if before[name] != after.get(name)}
    in_modules = {os.path.join(old["modules"][name], path) for name in before for path in before[name]}
    changed = [path for path, digest in old["files"].items() if new["files"].get(path) != digest]
    return Difference(
        altered=sorted(altered),
        added={name: files for name, files in after.items() if name not in before},
        files=[path for path in changed if path not in in_modules],
    )


def is_same(old: Tree, new: Tree) -> bool:
    return old["files"] == new["files"] and old["modules"] == new["modules"]


def disagree(loaded: Bundle, other: Bundle) -> bool:
    """Whether a client that has `loaded` could not work with the `other` version of that module."""
    if loaded["root"] != other["root"]:
        return loaded["files"] != other["files"]
    return any(other["files"].get(path) != loaded["files"][path] for path in loaded["loaded"])


def replaces(bundle: Bundle, path: str) -> bool:
    inside = (bundle["folder"] or bundle["root"]).rstrip("/") + "/"
    if not path.startswith(inside):
        return False
    return bool(bundle["folder"]) or top_name(path.removeprefix(inside)) == bundle["module"]


def _add(tree: Tree, bundle: Bundle, paths: Iterable[str]) -> None:
    tree["files"] |= {os.path.join(bundle["root"], path): bundle["files"][path] for path in paths}
    tree["contents"] |= bundle["contents"]
    tree["ignored"] += [os.path.join(bundle["root"], path) for path in bundle["ignored"]]
    tree["modules"] |= dict(_provided(bundle))
    if bundle["folder"] and any(path.startswith("src/") for path in bundle["files"]):
        tree["folders"].append(os.path.join(bundle["root"], "src"))
    tree["folders"].append(bundle["root"])


def _provided(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """Each top-level name, with its import folder. A `--code` folder hides none of Python's own modules."""
    if bundle["module"]:
        yield bundle["module"], bundle["root"]
        return
    sources = [path for path in bundle["files"] if path.endswith((".py", ".so"))]
    in_src = [path.removeprefix("src/") for path in sources if path.startswith("src/")]
    for root, paths in ((os.path.join(bundle["root"], "src"), in_src), (bundle["root"], sources)):
        names = set(map(top_name, paths)) - sys.stdlib_module_names
        yield from ((name, root) for name in sorted(names) if name.isidentifier())
