"""Settings that a session keeps, and what may change them: what a caller gives, and edits to the file."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from amldask.errors import never_show
from amldask.settings.layers import ADDITIVE
from amldask.settings.model import SIZE_KEYS, Settings
from amldask.settings.sensitive import is_secret


class Document(BaseModel):
    """What is stored, or sent to another process. Keys that a later release added are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class Stored(Document):
    #: Defaults too, so that a default never changes a value.
    values: dict[str, Any] = {}
    #: Where each value that is no default was given.
    sources: dict[str, str] = {}
    #: What each amldask.yaml said of these keys when a command last read it.
    files: dict[str, dict[str, Any]] = {}
    created: float = Field(default_factory=time.time)

    def model_post_init(self, context: Any) -> None:
        for name, value in (self.values.get("env") or {}).items():
            if is_secret(name, value):
                never_show(name, value)

    def over(self, settings: Settings) -> Settings:
        """The settings, with these values in place of theirs."""
        values = {key: value for key, value in self.values.items() if key in Settings.model_fields}
        parsed = Settings.model_validate(values)
        result = settings.model_copy(update={key: getattr(parsed, key) for key in values})
        result.model_fields_set.difference_update(values.keys() - self.sources.keys())
        return result

    def differences(self, other: Stored) -> list[str]:
        """The keys for which the other has another value."""

        def same(key: str, value: Any) -> bool:
            theirs = other.values.get(key, value)
            return sorted(value) == sorted(theirs) if key == "pip" else value == theirs

        return [key for key, value in self.values.items() if not same(key, value)]

    def resized(self, nodes: int) -> Stored:
        size = {"nodes": nodes, "at_least": None, "min_nodes": None, "max_nodes": None}
        sources = {key: source for key, source in self.sources.items() if key not in size}
        return self.model_copy(update={"values": self.values | size, "sources": sources})


def remember(settings: Settings, keys: Collection[str], before: Stored | None = None) -> Stored:
    """These keys' values: the caller's where nothing was stored, else those of `before` as now changed."""
    origin = settings.origin
    file, given = (
        _plain({k: v for k, v in each.items() if k in keys}) for each in (origin.file, origin.given)
    )
    fresh = Stored(
        values=_plain({key: getattr(settings, key) for key in keys}),
        sources={key: origin.sources.get(key, "an argument") for key in keys if settings.given(key)},
        files={str(origin.path): file} if origin.path else {},
    )
    if before is None:
        return fresh
    seen = before.files.get(str(origin.path))
    if seen is None:  # Another folder's file is no edit, but a first file that was written since is.
        seen = {} if origin.path and not before.files and _written(origin.path) > before.created else file
    edited = {key: value for key, value in file.items() if key not in seen or seen[key] != value}
    values, changed = fresh.values | before.values, {*edited, *given}
    for layer, was in ((edited, seen), (given, {})):
        for key, value in layer.items():
            values[key] = _edited(values[key], was.get(key), value) if key in ADDITIVE else value
    ranged = changed & {"min_nodes", "max_nodes"} and not before.values.get("max_nodes")
    if "nodes" in changed or ranged or before.values.get("nodes") == 0:
        changed |= set(SIZE_KEYS)  # A size replaces a range, a range a size, and anything a size of none.
        values |= {key: fresh.values[key] for key in SIZE_KEYS}
    kept = before.values.keys() - changed
    sources = {key: source for key, source in fresh.sources.items() if key not in kept}
    sources |= {key: source for key, source in before.sources.items() if key in kept}
    return Stored(values=values, sources=sources, files=before.files | fresh.files, created=before.created)


def _edited(value: Any, old: Any, new: Any) -> Any:
    """Takes out the entries that one layer has dropped, and puts in those that it has added or changed."""
    if isinstance(value, dict):
        old = old or {}
        staying = {key: item for key, item in value.items() if key in new or key not in old}
        return staying | {key: item for key, item in new.items() if old.get(key) != item}
    return [item for item in value if item not in (*new, *(old or ()))] + new


def _written(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0.0


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(to_jsonable_python(values))
