"""Reads a script's header: the `# /// script` block of PEP 723, with its Python, packages and settings."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError, excerpt
from amldask.settings import files
from amldask.settings.header_rules import JOB_KEYS

OPENING = "# /// script"
CLOSING = "# ///"
#: Also what was meant as an opening line, and that of the standard's draft.
LIKE_AN_OPENING = re.compile(r"(?i)#\s*/{3,}\s*(script|pyproject)\s*")
KEYS = ("requires-python", "dependencies", "tool")
MOST_CHARACTERS = 64 * 1024
MOST_ENTRIES = 500


@dataclass(frozen=True)
class Header:
    path: Path
    #: Its TOML, with every line at the number that it has in the script.
    text: str = ""
    requires_python: str | None = None
    #: None if it has no such key. Each is a requirement as written, and where it stands.
    dependencies: list[tuple[str, str]] | None = None
    #: The tables of other tools, and ours.
    tools: dict[str, Any] = field(default_factory=dict)

    @property
    def names_software(self) -> bool:
        return self.requires_python is not None or self.dependencies is not None

    def line(self, *keys: str) -> int:
        """The line of a key, given with the tables that it is in. TOML's reader does not keep that."""
        position = len(self.text) - len(self.text.lstrip("\n"))
        for key in keys:
            written = rf"""(?m)^(?:[^#\n]*?[\[{{.,])??[ \t]*["']?({re.escape(key)})["']?[ \t]*[=.\]]"""
            if found := re.compile(written).search(self.text, self.text.rfind("\n", 0, position) + 1):
                position = found.start(1)
        return self.text.count("\n", 0, position) + 1

    def where(self, *keys: str) -> str:
        """The place of a key, as the start of a message."""
        return f"{self.path}, line {self.line(*keys)}"

    def settings(self) -> files.Table:
        """`[tool.amldask]` as a settings file would be read: with lines, and with every scalar as text."""
        return self._as_read(self.tools.get("amldask", {}), ("tool", "amldask"))

    def _as_read(self, value: Any, keys: tuple[str, ...]) -> Any:
        if len(keys) > files.MAX_DEPTH:
            raise files.too_deep(str(self.path), self.line(*keys[:3]))
        if isinstance(value, list):
            return [self._as_read(item, (*keys, "-")) for item in value]
        if not isinstance(value, dict):
            return str(value).lower() if isinstance(value, bool) else str(value)
        if len(value) > MOST_ENTRIES:
            raise AmlDaskError(f"{self.where(*keys)}: more than {MOST_ENTRIES} keys. Give fewer.")
        table = files.Table()
        line = self.line(*keys[:3])
        for key, item in value.items():
            table[key] = self._as_read(item, (*keys, key))
            table.lines[key] = self.line(*keys, key) if len(keys) == 2 else line
        return table


def read_header(script: Path) -> Header:
    """An empty header if the script has none, or cannot be read: whoever runs it says that better."""
    try:
        data = script.read_bytes()
        source = decode_source(data) if b"///" in data else ""
    except OSError:
        return Header(script)
    except (SyntaxError, UnicodeDecodeError) as error:
        raise AmlDaskError(f"{script} is not valid Python: {error}. Save the file as UTF-8.") from None
    text = _block(script, source)
    document = files.parse_toml(text, str(script))
    located = Header(script, text)
    _refuse_misplaced(located, document)
    return Header(
        path=script,
        text=text,
        requires_python=_requires_python(located, document.get("requires-python")),
        dependencies=_dependencies(located, document.get("dependencies")),
        tools=document.get("tool", {}),
    )


def _block(script: Path, source: str) -> str:
    """The TOML of the script's one block. One that the standard would pass over is an error."""
    lines = [line.rstrip() for line in source.split("\n")]
    openings = list(_openings(source, lines))
    if not openings:
        return ""
    first = openings[0]
    if len(openings) > 1:
        raise AmlDaskError(
            f"{script}, line {openings[1]}: a second header, after that on line {first}. Join the two."
        )
    if lines[first - 1] != OPENING:
        raise AmlDaskError(f"{script}, line {first}: a header's first line is `{OPENING}`. Write it so.")
    content = []
    for line in lines[first:]:
        if line != "#" and not line.startswith("# "):
            break
        content.append(line)
    if CLOSING not in content:
        raise AmlDaskError(
            f"{script}, line {min(first + len(content) + 1, len(lines))}: the header of line {first} stops "
            "here, unclosed. Start each of its lines with `#` and a plain space, and end it with "
            f"`{CLOSING}`."
        )
    text = "\n".join(line[2:] for line in content[: content.index(CLOSING)])
    if len(text) > MOST_CHARACTERS:
        raise AmlDaskError(
            f"{script}, line {first}: the header is larger than {MOST_CHARACTERS // 1024} KiB. Shorten it."
        )
    return "\n" * first + text


def _openings(source: str, lines: list[str]) -> Iterator[int]:
    """The numbers of the lines that open a header. One inside a string belongs to some other script."""
    numbers = [number for number, line in enumerate(lines, 1) if LIKE_AN_OPENING.fullmatch(line)]
    reached = 0
    with suppress(tokenize.TokenError, SyntaxError):  # It may be written for a later Python.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if not numbers or token.start[0] > numbers[-1]:
                return
            reached = token.end[0]
            if token.type == tokenize.COMMENT and token.start[1] == 0 and reached in numbers:
                yield reached
    yield from (number for number in numbers if number > reached)


def _refuse_misplaced(header: Header, document: dict[str, Any]) -> None:
    """Other keys are passed over, as other tools do, unless they were plainly meant for one that counts."""
    for key, value in document.items():
        if key in KEYS:
            continue
        if key in JOB_KEYS or key == "amldask":
            fix = " Settings go under [tool.amldask]."
        elif key in ("python", "requires", "requirements") or (
            isinstance(value, dict) and not value.keys().isdisjoint(KEYS)
        ):
            fix = " Put requires-python and dependencies first, under no table."
        else:
            near = get_close_matches(key.lower(), KEYS, cutoff=0.75)
            fix = f" Did you mean {near[0]!r}?" if near else ""
        if fix:
            raise AmlDaskError(f"{header.where(key)}: a header has no key {excerpt(key)}.{fix}")
    tools = document.get("tool", {})
    if not isinstance(tools, dict) or not isinstance(tools.get("amldask", {}), dict):
        raise AmlDaskError(f"{header.where('tool', 'amldask')}: expected a table. Write [tool.amldask].")
    for name, table in tools.items():
        if name != "amldask" and get_close_matches(name.lower(), ["amldask"], cutoff=0.8):
            raise AmlDaskError(f"{header.where('tool', name)}: no tool is {name!r}. Write [tool.amldask].")
        for key in KEYS[:2]:
            if name in ("amldask", "uv") and isinstance(table, dict) and key in table:
                raise AmlDaskError(
                    f"{header.where('tool', name, key)}: {key} has fallen under [tool.{name}]. Move it above."
                )


def _requires_python(header: Header, value: Any) -> str | None:
    if value is None:
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    with suppress(InvalidSpecifier):
        if isinstance(value, str):
            return str(SpecifierSet(value)) or None
    raise AmlDaskError(
        f"{header.where('requires-python')}: requires-python cannot be {excerpt(value)}. Give a range in "
        'quotes, such as ">=3.12" or "==3.12.*".'
    )


def _dependencies(header: Header, value: Any) -> list[tuple[str, str]] | None:
    if value is None:
        return None
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise AmlDaskError(
            f"{header.where('dependencies')}: expected a list of requirements in quotes, such as "
            'dependencies = ["xarray", "zarr<3"].'
        )
    if len(value) > MOST_ENTRIES:
        raise AmlDaskError(
            f"{header.where('dependencies')}: more than {MOST_ENTRIES} dependencies. Give a lock file as "
            "--pip."
        )
    lines = header.text.split("\n")
    number = header.line("dependencies")
    found = []
    for item in value:
        start = re.split(r"""["'\\\n]""", item)[0]  # From a quote on, TOML may spell it otherwise.
        written = re.compile(rf"""[^#]*["']{re.escape(start)}["'\\]""")
        number = next((at for at in range(number, len(lines) + 1) if written.match(lines[at - 1])), number)
        found.append((item, f"{header.path}, line {number}"))
    return found
