"""Reads the text, YAML, JSON and TOML files that people write, however their editor saved them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from amldask.errors import AmlDaskError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
#: Counted after aliases are expanded.
MAX_VALUES, MAX_CHARACTERS = 20_000, 4 * MAX_BYTES

#: One that is never closed matches too, or the search would start again at each quote inside it.
JSON_STRING = r'"(?:[^"\\\n]|\\.)*"?'
SPECIAL_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000]"
#: Text from a web page has these where YAML needs spaces, and YAML takes them for part of a key.
FALSE_SPACE = re.compile(rf"(?m)^ *(?:(?:-|[\w-]+:) *)?{SPECIAL_SPACE}(?![^\S\n]*(?:#|$))")


class Table(dict[str, Any]):
    """A YAML mapping that remembers the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class Items(list[Any]):
    """A YAML list that remembers the line of each item."""

    lines: list[int]


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The file's text with plain newlines and no byte-order mark."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise AmlDaskError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise AmlDaskError(f"{path} is larger than {limit // 1024:,} KiB. Check that it is the right file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise AmlDaskError(f"{path}, line {line}: not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, source: str) -> Any:
    """Tables, lists, strings and None. Scalars stay text, so `30:10`, `off` and `3.10` mean what they say."""
    if found := FALSE_SPACE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise AmlDaskError(f"{source}, line {line}: a no-break or other special space. Type a plain one.")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            line = getattr(event.start_mark, "line", 0) + 1
            if depth > MAX_DEPTH:
                raise too_deep(source, line)
            if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
                raise AmlDaskError(f"{source}, line {line}: YAML takes ! for a tag. Put the value in quotes.")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Use spaces, not tabs." if "\\t" in str(error.problem) else "Check its indentation and quotes."
        raise AmlDaskError(f"{source}, line {line}: not valid YAML ({error.problem}). {fix}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise AmlDaskError(f"{source}, line {line}: a control character. Remove it.") from None
    return None if root is None else _Expander(source).expand(root, 0)


def too_deep(source: str, line: int) -> AmlDaskError:
    return AmlDaskError(f"{source}, line {line}: nested more than {MAX_DEPTH} levels deep. Flatten it.")


class _Expander:
    def __init__(self, source: str) -> None:
        self.source = source
        self.values = self.characters = 0

    def expand(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise AmlDaskError(
                f"{self.source} expands to more than {MAX_VALUES:,} values or {MAX_CHARACTERS // 2**20} MiB. "
                "Use fewer aliases."
            )
        if depth > MAX_DEPTH:
            raise too_deep(self.source, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            items = Items(self.expand(item, depth + 1) for item in node.value)
            items.lines = [item.start_mark.line + 1 for item in node.value]
            return items
        table, merged = Table(), []
        for key, item in node.value:
            line, value = key.start_mark.line + 1, self.expand(item, depth + 1)
            if key.tag.endswith(":merge"):
                merged += [(line, base) for base in (value if isinstance(value, list) else [value])]
            elif not isinstance(key, yaml.ScalarNode):
                raise AmlDaskError(f"{self.source}, line {line}: a key must be a word. Put text in quotes.")
            elif key.value in table:
                raise repeated(self.source, key.value, line, table.lines[key.value])
            else:
                table[key.value], table.lines[key.value] = value, line
        for line, base in merged:
            if not isinstance(base, Table):
                raise AmlDaskError(f"{self.source}, line {line}: << merges mappings only.")
            for name in [name for name in base if name not in table]:
                table[name], table.lines[name] = base[name], base.lines[name]
        return table


def repeated(source: str, key: str, line: int, first: int) -> AmlDaskError:
    return AmlDaskError(f"{source}, line {line}: {key!r} repeats the key on line {first}. Keep one of them.")


def read_json(path: Path, same: Callable[[str], str] = str) -> dict[str, Any]:
    """A JSON object, comments and trailing commas allowed. `same` tells which keys count as one."""
    text = read_text(path)
    for noise in (r"//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*[}\]])"):
        text = re.sub(
            f"({JSON_STRING})|{noise}",
            lambda found: found[1] or "\n" * found[0].count("\n"),
            text,
            flags=re.S,
        )
    depth = 0
    for found in re.finditer(JSON_STRING + r"|([\[{])|([\]}])", text):
        depth += bool(found[1]) - bool(found[2])
        if depth > MAX_DEPTH:
            raise too_deep(str(path), text.count("\n", 0, found.start()) + 1)

    def table(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, str] = {}
        for key, _ in items:
            if same(key) in seen:
                first, last = text.find(f'"{seen[same(key)]}"'), text.rfind(f'"{key}"')
                raise repeated(str(path), key, text.count("\n", 0, last) + 1, text.count("\n", 0, first) + 1)
            seen[same(key)] = key
        return dict(items)

    try:
        document = json.loads(text, object_pairs_hook=table)
    except json.JSONDecodeError as error:
        raise AmlDaskError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it."
        ) from None
    except ValueError:
        raise AmlDaskError(f"{path}: a number has too many digits. Put it in quotes.") from None
    if not isinstance(document, dict):
        raise AmlDaskError(f"{path}, line 1: expected an object in braces. Correct it.")
    return document


def parse_toml(text: str, source: str) -> dict[str, Any]:
    """A TOML document. Decimal numbers stay text, so that `3.10` means what it says."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text, parse_float=str)
    except RecursionError:
        raise AmlDaskError(f"{source}: its TOML is nested too deeply. Flatten it.") from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        if re.search(SPECIAL_SPACE, text.split("\n")[line - 1]):
            problem += ", and a no-break or other special space"
        raise AmlDaskError(
            f"{source}, line {line}: not valid TOML ({problem}). Check its commas and brackets, and that "
            "text is in straight quotes."
        ) from None


def upward(*names: str) -> Iterator[Path]:
    """The files of these names in the current folder and those above it, nearest first."""
    folder = Path.cwd()
    places = (place / name for place in (folder, *folder.parents) for name in names)
    return filter(_is_file, places)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
