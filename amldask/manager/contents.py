"""Takes an object apart into the values that can decide a result, and that a later process has too."""

from __future__ import annotations

import copyreg
import hashlib
import io
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinMethodType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

from amldask.manager import origin

#: Objects from these packages serve the running process, and their state is another in each one.
SERVICES = (
    "_thread",
    "amldask",
    "asyncio",
    "concurrent",
    "distributed",
    "IPython",
    "ipykernel",
    "logging",
    "loguru",
    "multiprocessing",
    "queue",
    "socket",
    "subprocess",
    "tempfile",
    "threading",
    "tqdm",
)
PICKLING = {"__getstate__", "__reduce__", "__reduce_ex__"}
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def split(value: Any) -> tuple[Any, dict[str, Any]]:
    """What the object holds apart from its attributes, and those. What cannot be read gives nothing."""
    kind = type(value)
    if kind in (io.StringIO, io.BytesIO) and not value.closed:
        return value.getvalue(), {}
    if issubclass(kind, io.IOBase) and not origin.is_own_class(kind):
        return _file_read(value), {}
    if _is_instance(value, "distributed.client", "Future"):
        return value.key, {}
    if _is_service(kind):
        names = _attributes(value) if origin.is_own_class(kind) else {}
        return None, {name: held for name, held in names.items() if not name.startswith("_")}
    if issubclass(kind, set | frozenset):
        return set(value), _attributes(value)
    known = _known(value)
    return _as_pickled(value) if known is None else (known, {})


def _known(value: Any) -> Any:
    """The contents of objects that do not pickle, or not in the same way each time. None for others."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        name = getattr(value, "__name__", "")
        homes = (
            getattr(value, "__module__", None),
            *(base.__module__ for base in type(value.__self__).__mro__),
        )
        for home in homes:
            if origin.is_installed_as(value, home, name):  # As `random.choice`, whose state is the process's.
                return home, name
        return getattr(value, "__func__", name), value.__self__
    if issubclass(kind, staticmethod | classmethod):
        return (value.__func__,)
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    if issubclass(kind, Enum):
        attributes = {name: held for name, held in vars(value).items() if not name.startswith("_")}
        return value.name, value.value, attributes
    if kind is MappingProxyType:
        return dict(value)
    if kind in VIEWS:
        return list(value)
    if kind is memoryview:
        return value.format, value.shape, value.tobytes()
    if kind is struct.Struct:
        return value.format
    if kind is weakref.ref:
        return (value(),)
    if _is_instance(value, "numba.core.dispatcher", "Dispatcher"):  # It pickles with a random id.
        return value.py_func, value.targetoptions
    if _is_instance(value, "pandas", "DataFrame") and not origin.is_own_class(kind):
        columns = [column.array for _, column in value.items()]  # Its blocks merge as it is used.
        return value.columns, value.index, columns, value.attrs
    if kind.__module__ == "numpy" and kind.__name__ in ("ndarray", "memmap"):
        return value.dtype, value.shape, _elements(value)
    return None


def _elements(array: Any) -> Any:
    """Only plain numbers are read as bytes: objects are addresses, and records have unset padding."""
    if array.dtype.kind not in "biufcmMSU":
        return array.tolist()
    if array.dtype.char in "gG":
        return array.astype(str).tolist()
    return hashlib.sha256(sys.modules["numpy"].ravel(array).view("u1")).digest() if array.nbytes else b""


def _as_pickled(value: Any) -> tuple[Any, dict[str, Any]]:
    """What a worker would get. So a class leaves out a cache as it does for pickle, by `__getstate__`."""
    kind = type(value)
    reducer = copyreg.dispatch_table.get(kind)
    try:
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except MemoryError:
        raise
    except Exception:
        return None, _attributes(value) if origin.is_own_class(kind) else _wrapped(value)
    if isinstance(reduced, str):  # Pickled by name, as the wrapper of `lru_cache` is.
        return reduced, _attributes(value) if origin.is_own_class(kind) else _wrapped(value)
    padded: list[Any] = [*reduced, None]  # The state is optional.
    maker, arguments, state, *others = padded
    members = [list(other) if isinstance(other, Iterator) else other for other in others]
    members = [member for member in members if member is not None]
    attributes = {} if _chooses_its_state(kind) else dict(getattr(value, "__dict__", {}))
    if _is_of_slots(state):
        state = (state[0] or {}) | state[1]
    if type(state) is dict and all(type(name) is str for name in state):
        return (maker, arguments, None, members), attributes | state
    return (maker, arguments, state, members), attributes


def _chooses_its_state(kind: type) -> bool:
    """Not so for an own subclass that leaves it to its base, since many bases leave out its attributes."""
    own = [base for base in kind.__mro__ if origin.is_own_class(base)]
    return not own or any(vars(base).keys() & PICKLING for base in own)


def _is_of_slots(state: Any) -> bool:
    """Whether it has the form that pickle gives to an object with slots."""
    return type(state) is tuple and list(map(type, state)) in ([dict, dict], [type(None), dict])


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _wrapped(value: Any) -> dict[str, Any]:
    with suppress(Exception):
        return {"__wrapped__": value.__wrapped__}
    return {}


def _file_read(file: Any) -> str | None:
    """The name of a file that is open only for reading. What is written to decides no result."""
    with suppress(Exception):
        if file.mode in ("r", "rb", "rt") and isinstance(file.name, str):
            return file.name
    return None


def _is_service(kind: type) -> bool:
    if (kind.__module__, kind.__name__) == ("os", "_Environ"):
        return True
    return any(str(base.__module__).partition(".")[0] in SERVICES for base in kind.__mro__)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is an instance of its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)
