"""Says whose results a checkpoint holds, and decides whether a map may take them as its own."""

from __future__ import annotations

import json
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.manager import fingerprint
from amldask.manager.fingerprint import Fingerprint

#: How many differences a refusal names.
NAMED = 5
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
WAYS_OUT = "To start afresh, give another path, or delete it."


@dataclass(frozen=True)
class Binding:
    """As a checkpoint stores it. With a `version` it has no parts."""

    name: str
    version: str | None = None
    #: Parts are digests of bytecode, which each release of Python compiles in its own way.
    python: str = PYTHON
    function: dict[str, str] = field(default_factory=dict)
    loaders: list[dict[str, str]] = field(default_factory=list)
    #: Of the own code that items have reached. It grows as maps bring items of other classes.
    items: dict[str, str] = field(default_factory=dict)

    def dump(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def load(cls, content: bytes) -> Binding:
        stored = json.loads(content)
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})


class Loader:
    """A loader as it was just before it ran, since that decided its value and running may change it."""

    def __init__(self, loader: Callable[[], Any]) -> None:
        self.loader = loader
        self._found: Fingerprint | AmlDaskError
        try:
            self._found = fingerprint.of_function(loader)
        except AmlDaskError as error:  # It matters only to a map with a checkpoint.
            self._found = error

    @property
    def found(self) -> Fingerprint:
        if isinstance(self._found, AmlDaskError):
            raise self._found
        return self._found


@dataclass
class _Changes:
    """What running a map did to its own parts, such as filling a cache."""

    #: By name: the digest that the map left, or None for a part that is gone, and what gives its holder.
    function: dict[str, tuple[str | None, Callable[[], Any]]] = field(default_factory=dict)
    items: dict[str, tuple[str | None, Callable[[], Any]]] = field(default_factory=dict)
    #: By position, the parts of the value of each loader that is no longer as it was registered.
    values: dict[int, dict[str, str]] = field(default_factory=dict)


#: For each checkpoint that this process has used: its binding then, and what the last map changed.
_left: dict[Path, tuple[Binding, _Changes]] = {}


class Claim:
    """One map's function, loaders and items, which ask for a checkpoint's results."""

    def __init__(
        self, func: Any, loaders: Sequence[tuple[Loader, Any]], items: Sequence[Any], version: Any
    ) -> None:
        if version is not None and not (isinstance(version, str) and version):
            raise AmlDaskError(f'checkpoint_version takes a string such as "1", not {version!r:.80}.')
        self.func = func
        self._loaders = loaders
        self._items = items
        self.binding = Binding(fingerprint.name_of(func), version)
        if version is None:
            self._of_function = fingerprint.of_function(func)
            self._of_items = fingerprint.of_items(items)
            self.binding = replace(
                self.binding,
                function=self._of_function.parts,
                loaders=[loader.found.parts for loader, _ in loaders],
                items=self._of_items.parts,
            )

    def accept(self, path: Path, stored: Binding) -> Binding:
        """The binding that the checkpoint is to have from now on. Raises if its results are another's."""
        version = self.binding.version
        if stored.version is None and version is not None:
            return self.binding
        if stored.version != version:
            given = "none" if version is None else repr(version)
            raise AmlDaskError(
                f"{path} is the checkpoint of version {stored.version!r} of {stored.name}, but this map "
                f"names {given}. It is left as it is. If its results still hold, pass "
                f"checkpoint_version={stored.version!r}. {WAYS_OUT}"
            )
        if version is None and (differences := self._differences(path, stored)):
            if len(differences) > NAMED:
                differences[NAMED:] = [f"and {len(differences) - NAMED} more"]
            raise self.refusal(path, stored.name, f": {'; '.join(differences)}")
        return replace(stored, items=self.binding.items | stored.items)

    def refusal(self, path: Path, owner: str, details: str = "") -> AmlDaskError:
        name = self.binding.name
        whose = f"{name} as it was before it changed" if owner == name else f"{owner}, not {name}"
        return AmlDaskError(
            f"{path} is the checkpoint of {whose}{details}. It is left as it is. If its results still hold, "
            f'pass checkpoint_version="1" to keep them. {WAYS_OUT}'
        )

    def note_changes(self, path: Path, stored: Binding, ran_here: bool) -> None:
        """Remembers what the map did to its own parts, so that this process can resume it.

        No other process and no other file learns of it: there the same state may be the user's choice.
        """
        if stored.version is not None:
            return
        changes = _Changes()
        with suppress(AmlDaskError):  # Then the next map is refused, and says why.
            function = fingerprint.of_function(self.func) if ran_here else self._of_function
            items = fingerprint.of_items(self._items) if ran_here else self._of_items
            changes.function = _changed(stored.function, function)
            changes.items = _changed(stored.items, items)
            for index, (loader, value) in enumerate(self._loaders):
                if fingerprint.of_function(loader.loader).parts != stored.loaders[index]:
                    changes.values[index] = fingerprint.of_value(value).parts
        _left[path.resolve()] = (stored, changes)

    def _differences(self, path: Path, stored: Binding) -> list[str]:
        if stored.python != PYTHON:
            return [f"it was made with Python {stored.python}, and this is {PYTHON}"]
        then, changes = _left.get(path.resolve(), (None, _Changes()))
        if then != stored:
            changes = _Changes()
        names = _unexplained(stored.function, self._of_function, changes.function)
        found = _described(names, stored.function, self._of_function)
        names = _unexplained(stored.items, self._of_items, changes.items)
        common = [name for name in names if name in stored.items and name in self._of_items.parts]
        found += _described(common, stored.items, self._of_items)
        return list(dict.fromkeys(found + self._loader_differences(stored, changes)))

    def _loader_differences(self, stored: Binding, changes: _Changes) -> list[str]:
        loaders = self.binding.loaders
        if len(loaders) != len(stored.loaders):
            return [f"the number of loaders in `using` was {len(stored.loaders)}, and is {len(loaders)}"]
        if loaders != stored.loaders and all(parts in loaders for parts in stored.loaders):
            return ["the order of the loaders in `using` differs"]
        found = []
        for index, (loader, value) in enumerate(self._loaders):
            names = _unexplained(stored.loaders[index], loader.found, {})
            if (
                names
                and index in changes.values
                and changes.values[index] == fingerprint.of_value(value).parts
            ):
                continue
            for difference in _described(names, stored.loaders[index], loader.found):
                found.append(f"in the loader {fingerprint.name_of(loader.loader)}, {difference}")
        return found


def _changed(stored: dict[str, str], now: Fingerprint) -> dict[str, tuple[str | None, Callable[[], Any]]]:
    names = _unexplained(stored, now, {})
    return {name: (now.parts.get(name), _reference(now.holders.get(name))) for name in names}


def _reference(holder: Any) -> Callable[[], Any]:
    """A weak one where Python allows it, so that a large object can be freed."""
    try:
        return weakref.ref(holder)
    except TypeError:
        return lambda: holder


def _unexplained(
    stored: dict[str, str], now: Fingerprint, left: dict[str, tuple[str | None, Callable[[], Any]]]
) -> list[str]:
    """The names of the parts that are neither as stored nor as the last map left them."""
    names = []
    for name in stored | now.parts:
        digest = now.parts.get(name)
        is_as_left = name in left and left[name][0] == digest and left[name][1]() is now.holders.get(name)
        if digest != stored.get(name) and not is_as_left:
            names.append(name)
    return names


def _described(names: list[str], stored: dict[str, str], now: Fingerprint) -> list[str]:
    """Changed parts come first, since those that came or went mostly follow from them."""
    changed = [name for name in names if name in stored and name in now.parts]
    return [
        *(f"{name} has changed" for name in changed if name in now.code),
        *(f"{name} differs" for name in changed if name not in now.code),
        *(f"{name} is new" for name in names if name not in stored),
        *(f"{name} is no longer used" for name in names if name not in now.parts),
    ]
