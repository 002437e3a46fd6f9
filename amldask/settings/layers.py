"""Merges the places where a setting may stand, and says where a bad one came from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from amldask.errors import AmlDaskError, excerpt, suggestion
from amldask.settings import files, header_rules, values
from amldask.settings.header import read_header
from amldask.settings.model import Ceilings, PoolSettings, Settings, SettingsOrigin

PREFIX = "AMLDASK_"
NOT_SETTINGS = re.compile(r"AMLDASK_(HOME|CONFIG|NODE_.+)")
#: Keys whose entries add up over the layers, where any other is replaced.
ADDITIVE = ("env", "tags", "mounts", "outputs", "pip")
STRUCTURED = (*ADDITIVE, "limits", "prologue", "resources")
#: A prologue that starts so is a shell test or group, not a YAML list.
SHELL_BRACKETS = ("[ ", "[[", "{")


class Entry(NamedTuple):
    value: Any
    #: Where it stands, as the start of a message.
    origin: str


Layer = dict[str, Entry]


def load_settings(**given: Any) -> Settings:
    """Settings for the chosen pool. Highest first: `given`, environment, the pool's section, the file."""
    return read_settings(config_file(), given)


def read_settings(path: Path | None, given: Mapping[str, Any], script: Path | None = None) -> Settings:
    """As `load_settings`, from this file. A script's header stands between the variables and the file."""
    top, sections = _file_layers(path)
    here = Path.cwd()
    base = path.parent if path else here
    flags, variables = {key: Entry(value, flag(key)) for key, value in given.items()}, _environment_layer()
    checked_flags, checked_top = _checked(flags, here), _checked(top, base)
    explicit = [_checked(variables, here), checked_flags]
    pools = {name: _checked(layer, base) for name, layer in sections.items()}
    header = _header_layer(script) if script else {}
    own = _checked(header, script.resolve().parent) if script else {}
    pool = _merged(checked_top, own, *explicit).get("pool", Settings.model_fields["pool"].default).lower()
    file = [checked_top, pools.get(pool, {})]
    if script:
        outranked = _merged(*explicit).keys() - set(ADDITIVE)
        own = {key: value for key, value in own.items() if key not in outranked}
        origins = {key: entry.origin for key, entry in header.items()}
        own = header_rules.permitted(own, _merged(*file), origins, script)
        file.append(_take_compute(own))
        explicit.insert(0, own)
    layers = (top, sections.get(pool, {}), header, variables, flags)
    entries = (pair for layer in layers for pair in layer.items())
    sources = {key: entry.origin for key, entry in entries if entry.value is not None}
    origin = SettingsOrigin(path, _merged(*file), _merged(*explicit), sources)
    return Settings.model_construct(**_merged(*file, *explicit)).with_origin(origin)


def _header_layer(script: Path) -> Layer:
    layer = _layer(read_header(script).settings(), script, str(script))
    for key, entry in layer.items():
        if key not in header_rules.JOB_KEYS and key in (*Settings.model_fields, "pools"):
            header_rules.refuse_key(key, entry.origin)
    _refuse_unknown(layer, header_rules.JOB_KEYS)
    return layer


def _take_compute(header: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the header's choice of compute. A pool alone replaces the file's serverless."""
    chosen = {key: header.pop(key) for key in header_rules.COMPUTE_KEYS if key in header}
    return {"vm_size": None, "spot": False} | chosen if "pool" in chosen else chosen


def pool_sections(path: Path | None) -> list[str]:
    """The names under the file's `pools`."""
    return list(_file_layers(path)[1])


def read_ceilings(path: Path | None, given: Ceilings | None = None) -> Ceilings:
    """Those that the file and the variables set now. No mistake in another key gets in the way."""
    top = _layer(files.read_yaml(path), path, f"{path}, line 1") if path and path.exists() else {}
    layers = [
        {"limits": _ceilings(top["limits"], path)} if path and "limits" in top else {},
        _environment_layer(),
    ]
    found = [_checked({"limits": layer["limits"]}, Path()) for layer in layers if "limits" in layer]
    return _merged({"limits": given or Ceilings()}, *found)["limits"]


def _ceilings(entry: Entry, path: Path) -> Entry:
    inner = _layer(entry.value, path, entry.origin)
    _refuse_unknown(inner, Ceilings.model_fields)
    return Entry({key: each.value for key, each in inner.items()}, entry.origin)


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Lowest first."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "nodes" in layer:  # A fixed size from a higher layer replaces a range from a lower one.
            merged.pop("min_nodes", None), merged.pop("max_nodes", None)
        elif "max_nodes" in layer:
            merged.pop("nodes", None), merged.pop("at_least", None)
        for key, value in layer.items():
            merged[key] = _combined(key, merged[key], value) if key in merged else value
    return merged


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def config_file() -> Path | None:
    named = os.environ.get(PREFIX + "CONFIG")
    return _located(named, Path.cwd()) if named else next(files.upward("amldask.yaml", "amldask.yml"), None)


def _located(path: str | Path, base: Path) -> Path:
    return base / os.path.expanduser(path)


def _combined(key: str, lower: Any, higher: Any) -> Any:
    if key == "limits":  # Ceilings only ever come down.
        both = {name: (getattr(lower, name), getattr(higher, name)) for name in Ceilings.model_fields}
        lowest: dict[str, Any] = {name: min(filter(None, pair), default=None) for name, pair in both.items()}
        return Ceilings.model_construct(**lowest)
    if key in ADDITIVE:
        return (*(x for x in lower if x not in higher), *higher) if key == "pip" else lower | higher
    return higher


def _checked(layer: Layer, base: Path) -> dict[str, Any]:
    """The layer's parsed values, with paths taken from `base`."""
    _refuse_unknown(layer, Settings.model_fields)
    layer = {key: entry for key, entry in layer.items() if entry.value is not None}
    try:
        parsed = Settings.model_validate({key: entry.value for key, entry in layer.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ")
        reason = re.sub(r"^Input should be a valid boolean.*", "give true or false", reason)
        reason = re.sub(r"^Input should be a valid dict.*", "give nodes and lifetime as a mapping", reason)
        reason = re.sub(r"^Extra inputs.*", "its keys are nodes and lifetime", reason)
        reason = reason.replace("Input should be", "it must be")
        shown = f" {excerpt(problem['input'])}" if Settings.model_fields[key].repr else ""
        raise AmlDaskError(f"{layer[key].origin}: cannot use the value{shown}: {reason}.") from None
    _refuse_bare_lifetime(layer)
    found = {key: getattr(parsed, key) for key in layer}
    for key in found.keys() & {"code", "templates_dir", "keep_directory"}:
        found[key] = _located(found[key], base)
    if (found.get("environment") or "").lower() == "here":
        found["environment"] = "here"
    if is_conda_file(found.get("environment")):
        found["environment"] = str(_located(found["environment"], base))
    if "pip" in found:
        found["pip"] = tuple(
            str(_located(re.sub(r"^-r\s+", "", item), base)) if is_requirements_file(item) else item
            for item in found["pip"]
        )
    return found


def _refuse_bare_lifetime(layer: Layer) -> None:
    for key in layer.keys() & {"lifetime", "limits"}:
        value, origin = layer[key]
        if values.is_bare_and_short(number := value.get("lifetime") if isinstance(value, Mapping) else value):
            raise AmlDaskError(
                f"{origin}: a lifetime of {number} has no unit. Give {number}h, {number}m or {number}s."
            )


def is_conda_file(environment: str | None) -> bool:
    return environment is not None and environment.lower().endswith((".yml", ".yaml"))


def is_requirements_file(item: str) -> bool:
    return is_pylock(item) or (item.lower().endswith((".txt", ".in")) and "://" not in item)


def is_pylock(item: str) -> bool:
    """Whether it names a standard lock file: pylock.toml or pylock.NAME.toml."""
    return "://" not in item and bool(re.fullmatch(r"(?i)pylock(\..+)?\.toml", Path(item).name))


def _refuse_unknown(layer: Layer, known: Iterable[str]) -> None:
    for key, entry in layer.items():
        if key not in known:
            hint = suggestion(key, known) or f" Choose from: {', '.join(sorted(known))}."
            if key in Settings.model_fields:
                hint = " It belongs at the top level."
            raise AmlDaskError(f"{entry.origin}: {key!r} is not a setting here.{hint}")


def _environment_layer() -> Layer:
    layer = {}
    for name, text in os.environ.items():
        if name.startswith(PREFIX) and text and not NOT_SETTINGS.fullmatch(name):
            key = name.removeprefix(PREFIX).lower()
            structured = key in STRUCTURED and text.startswith(("[", "{"))
            structured = structured and not (key == "prologue" and text.startswith(SHELL_BRACKETS))
            layer[key] = Entry(files.parse_yaml(text, name) if structured else text, name)
    return layer


def _file_layers(path: Path | None) -> tuple[Layer, dict[str, Layer]]:
    """The file's top level, and its section for each pool."""
    if path is None:
        return {}, {}
    top = _layer(files.read_yaml(path), path, f"{path}, line 1")
    if limits := top.get("limits"):
        top["limits"] = _ceilings(limits, path)
    pools = top.pop("pools", Entry(None, ""))
    _refuse_unknown(top, [*Settings.model_fields, "pools"])
    sections = {}
    for name, entry in _layer(pools.value, path, pools.origin, spelling=str.lower).items():
        if name in PoolSettings.model_fields and not isinstance(entry.value, Mapping | None):
            raise AmlDaskError(f"{entry.origin}: settings go under a pool's name. Indent it below one.")
        sections[name] = _layer(entry.value, path, entry.origin)
        _refuse_unknown(sections[name], PoolSettings.model_fields)
    return top, sections


def _key_spelling(key: str) -> str:
    """`idle-timeout`, `IDLE_TIMEOUT` and `idleTimeout` are all `idle_timeout`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip()).lower()


def _layer(table: Any, path: Path, origin: str, spelling: Any = _key_spelling) -> Layer:
    if table is None:
        return {}
    if not isinstance(table, files.Table):
        raise AmlDaskError(f"{origin}: expected lines of `key: value`, with a space after each colon.")
    layer: Layer = {}
    lines: dict[str, int] = {}
    for written, value in table.items():
        key, line = spelling(written), table.lines[written]
        if key in lines:
            raise files.repeated(str(path), written, line, lines[key])
        lines[key] = line
        layer[key] = Entry(value, f"{path}, line {line}, {written}")
    return layer
