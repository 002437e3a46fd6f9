"""Turns --pip values and requirements files into lines that an image build, far from here, can install.

pip's own parser reads the files, and `packaging` the requirements.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from amldask.errors import AmlDaskError, excerpt
from amldask.node.prepare import unmet
from amldask.settings import files, values
from amldask.settings.layers import is_pylock, is_requirements_file
from amldask.software.image import locks
from amldask.software.image.image import PINNED, package_name

if TYPE_CHECKING:
    from packaging.requirements import Requirement

MAX_INCLUDES = 20
#: pip would take these for files, or an index for the names of strangers' packages.
FILE_NAME = re.compile(r"(?i)[./~].*|[^@:]*\.(whl|tar\.gz|zip|yml|toml|lock|cfg)|pipfile|setup\.py")
USE_HERE = "With `environment: here`, nodes run a copy of your environment, whatever it was installed from."


class PipLine(NamedTuple):
    #: Where it stands, as the start of a message.
    origin: str
    #: A requirement, or one of pip's options.
    text: str
    constraint: bool = False
    #: Whether it is from a lock file, and so stands as it is.
    locked: bool = False


def installed_version(name: str) -> str | None:
    """Without a local label such as +cpu, which no index serves."""
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def requirement_lines(items: Iterable[str], python: str | None = None) -> list[str]:
    """pip's lines for these --pip values. A later value replaces what an earlier one said of a package.

    `python` is the nodes' minor version, if not ours. It decides what a lock file gives them.
    """
    chosen: dict[str, list[str]] = {}
    constraints: list[PipLine] = []
    for item in items:
        lines = _lines(item, python)
        constraints += [line for line in lines if line.constraint]
        grouped: dict[str, list[str]] = {}
        for text in (_portable(line) for line in lines if not line.constraint):
            grouped.setdefault(text if text.startswith("-") else package_name(text), []).append(text)
        chosen |= {name: list(dict.fromkeys(texts)) for name, texts in grouped.items()}
    for text in _binding(constraints, chosen):
        chosen[package_name(text)] = list(dict.fromkeys([*chosen.get(package_name(text), []), text]))
    return [line for lines in chosen.values() for line in (lines if lines[1:] else [_pinned(lines[0])])]


def not_installed(items: Iterable[str]) -> list[str]:
    """Of the named requirements among these --pip values, those that this environment does not meet."""
    from packaging.requirements import Requirement

    wanted = []
    for line in (line for item in items for line in _lines(item)):
        with suppress(ValueError):
            if not line.constraint and not FILE_NAME.fullmatch(line.text):
                wanted.append(str(Requirement(line.text)))
    return list(unmet(wanted))


def conda_pip_lines(path: Path, numbered: Iterable[tuple[int, str]]) -> list[str]:
    """The `pip:` section of a conda file, with what it includes."""
    parsed = (_parse(f"{path}, line {number}", text, path.parent, False, []) for number, text in numbered)
    lines = [line for each in parsed for line in each]
    wanted = [_portable(line) for line in lines if not line.constraint]
    return wanted + _binding([line for line in lines if line.constraint], map(package_name, wanted))


def _lines(item: str, python: str | None = None) -> list[PipLine]:
    if is_pylock(item):
        minor = python or "{}.{}".format(*sys.version_info)
        return [PipLine(item, text, locked=True) for text in locks.pip_lines(Path(item), minor)]
    locks.refuse_other_lock(item)
    if is_requirements_file(item):
        return list(_read(Path(item), False, []))
    return list(_parse("--pip", item.strip(), Path(), False, []))


def _read(path: Path, constraint: bool, read: list[Path]) -> Iterator[PipLine]:
    """Not with pip's whole reader, which would put the values of variables, such as tokens, in the job."""
    from pip._internal.req.req_file import ignore_comments, join_lines

    read.append(path)
    if len(read) > MAX_INCLUDES:
        raise AmlDaskError(f"{read[0]} includes more than {MAX_INCLUDES} files, or itself. Flatten it.")
    whole = re.sub(r"[^\S\n]+", " ", files.read_text(path))  # pip's time is quadratic in a run of spaces.
    for number, text in ignore_comments(join_lines(enumerate(whole.split("\n"), 1))):
        yield from _parse(f"{path}, line {number}", text, path.parent, constraint, read)


def _parse(origin: str, text: str, folder: Path, constraint: bool, read: list[Path]) -> Iterator[PipLine]:
    try:
        values.literal(text)
    except ValueError as error:
        raise AmlDaskError(f"{origin}: cannot use {excerpt(text)}: {error}.") from None
    if not re.search(r"(^|\s)-", text):  # pip takes a while to import.
        yield PipLine(origin, text, constraint)
        return
    if re.fullmatch(r"--(only|no)-binary[= ]+\S+", text):  # pip's parser keeps these only in a finder.
        yield PipLine(origin, re.sub("[= ]+", " ", text))
        return
    from pip._internal.req.req_file import OptionParsingError, get_line_parser

    try:
        requirement, options = get_line_parser(None)(re.sub(r"\s", " ", text))
    except (OptionParsingError, ValueError, AttributeError):  # The last is from --no-binary with no finder.
        raise _uninstallable(PipLine(origin, text), "Correct its options.") from None
    for paths, binds in ((options.requirements, constraint), (options.constraints, True)):
        for name in paths or ():
            if "://" in name:
                raise _uninstallable(PipLine(origin, text), "Download that file, and name the copy.")
            if is_pylock(name):
                raise _uninstallable(PipLine(origin, text), "Give a lock file to --pip itself.")
            locks.refuse_other_lock(str(folder / name))
            yield from _read(folder / name, binds, read)
    if requirement or options.editables:  # Hashes go: pip would then want them for our pins too.
        target = options.editables[0] if options.editables else requirement.strip()
        is_folder = options.editables and not re.match(r"[./~]|[\w+]+://", target)
        yield PipLine(origin, f"./{target}" if is_folder else target, constraint)
    else:
        yield from (PipLine(origin, option) for option in _options(options, text))


def _options(options: Any, text: str) -> Iterator[str]:
    short = text.startswith(("-i", "-f"))  # As written, since another spelling would build a new image.
    if options.index_url and re.search(r"(^|\s)(-i|--(index|pypi)-url)", text):
        yield f"{'-i' if short else '--index-url'} {options.index_url}"
    yield from (f"--extra-index-url {url}" for url in options.extra_index_urls or ())
    yield from (f"{'-f' if short else '--find-links'} {url}" for url in options.find_links or ())
    yield from (f"--trusted-host {host}" for host in options.trusted_hosts or ())
    yield from (word for word in text.split() if word in ("--pre", "--no-index", "--prefer-binary"))


def _portable(line: PipLine) -> str:
    """The line as NAME==VERSION or NAME @ URL, in one spelling."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    text = line.text
    if text.startswith("-") or line.locked:
        return text
    if FILE_NAME.fullmatch(text) or (
        "." in text and text.endswith((".yaml", ".json")) and Path(text).is_file()
    ):
        raise _uninstallable(
            line,
            "It names a file or folder. For your own modules use --code, and for a conda file --environment; "
            "export a pyproject.toml as requirements.txt, and name a standard lock file pylock.toml.",
        )
    try:
        wanted = Requirement(_named(text) if re.match(r"[\w+]+://", text) else text)
    except ValueError:
        raise _uninstallable(line, "Give a requirement such as scipy==1.14, or NAME @ URL.") from None
    wanted.name = canonicalize_name(wanted.name)
    version, source = installed_version(wanted.name), _source(wanted.name)
    on_disk = source.get("url", "").startswith("file:")
    if (wanted.url or "").startswith(("file:", "git+file:")):  # As `pip freeze` writes conda's packages.
        if not version or on_disk:
            raise _uninstallable(line, "That path is on another machine than the image's build.")
        wanted.url, wanted.specifier = None, wanted.specifier & f"=={version}"
    elif source and not wanted.url and wanted.specifier.contains(version or "0", prereleases=True):
        if on_disk and ("dir_info" in source or "vcs_info" in source):
            raise _uninstallable(
                line,
                "Yours was installed from a folder, and an index's package of that name may be a stranger's.",
            )
        if "vcs_info" in source:
            wanted.url = _url_of(source)
            wanted.specifier = type(wanted.specifier)()
    return str(wanted)


def as_obtained(name: str) -> str:
    """A requirement that installs the package again from where it came."""
    if source := _source(name):
        return f"{name} @ {_url_of(source)}"
    version = installed_version(name)
    return f"{name}=={version}" if version else name


def _url_of(source: dict[str, Any]) -> str:
    part = f"#subdirectory={source['subdirectory']}" if source.get("subdirectory") else ""
    if vcs := source.get("vcs_info"):
        return f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}{part}"
    return f"{source['url']}{part}"


def _named(url: str) -> str:
    """A wheel's URL holds the package's name, and any other must give it as #egg=NAME."""
    from packaging.utils import parse_wheel_filename

    parts = urlsplit(url.partition(";")[0].strip())
    egg = parse_qs(parts.fragment).get("egg")
    return f"{egg[0] if egg else parse_wheel_filename(unquote(parts.path.rpartition('/')[2]))[0]} @ {url}"


def _source(name: str) -> dict[str, Any]:
    """Where the package here came from, unless from an index. Conda's only seem to come from a folder."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        found = metadata.distribution(name)
        if (found.read_text("INSTALLER") or "").strip() != "conda":
            return dict(json.loads(found.read_text("direct_url.json") or "{}"))
    return {}


def _pinned(line: str) -> str:
    """A bare name gets the version that is installed here."""
    from packaging.requirements import Requirement

    if line.startswith("-"):
        return line
    wanted = Requirement(line)
    if not wanted.specifier and not wanted.url and (version := installed_version(wanted.name)):
        wanted.specifier &= f"=={version}"
    return str(wanted)


def _binding(constraints: list[PipLine], names: Iterable[str]) -> list[str]:
    """Those on packages that the nodes will get, as far as the packages installed here can tell."""
    reached = with_dependencies([*names, *filter(installed_version, PINNED)] if constraints else [])
    return [_portable(line) for line in constraints if package_name(line.text) in reached]


def with_dependencies(names: Iterable[str]) -> set[str]:
    reached, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in reached and not name.startswith("-"):
            reached.add(name)
            pending += [package_name(need.name) for need in _needs(name)]
    return reached


def _needs(name: str) -> list[Requirement]:
    from packaging.requirements import Requirement

    with suppress(metadata.PackageNotFoundError, ValueError):
        needs = map(Requirement, metadata.requires(name) or [])
        return [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return []


def _uninstallable(line: PipLine, fix: str) -> AmlDaskError:
    return AmlDaskError(f"{line.origin}: nodes cannot install {excerpt(line.text)}. {fix} {USE_HERE}")
