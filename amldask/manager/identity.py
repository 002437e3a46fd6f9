"""Digests by which a checkpoint knows its items again, and one of format 1 its function, in any process.

Files hold these digests, so they never change.
"""

from __future__ import annotations

import copyreg
import hashlib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from amldask.errors import AmlDaskError


def of_function(func: Any) -> tuple[str, bytes]:
    """For format 1: its name, and a digest of that and its source. A partial's arguments count too."""
    if isinstance(func, partial):
        name, inner = of_function(func.func)
        return name, _checked((inner, func.args, func.keywords), f"the arguments of {name}")
    named = func if hasattr(func, "__name__") else type(func)
    name = getattr(named, "__qualname__", named.__name__)
    with suppress(OSError, TypeError):
        if named.__name__ != "<lambda>":  # Its source is its whole line, which may hold the items too.
            return name, digest((name, inspect.getsource(named)))
    code = getattr(func, "__code__", None) or getattr(type(func).__call__, "__code__", None)
    return name, digest((name, code, getattr(func, "__defaults__", None)))


def of_items(items: Iterable[Any]) -> list[bytes]:
    """Equal items are told apart by their order, since each may be a run of its own."""
    seen, digests = Counter[bytes](), []
    for index, item in enumerate(items):
        seen[value := _checked(item, f"item {index}")] += 1
        digests.append(digest((value, seen[value])))
    return digests


def _checked(value: Any, what: str) -> bytes:
    try:
        return digest(value)
    except Exception as error:
        raise AmlDaskError(
            f"A checkpoint knows {what} by value, which cannot be read: {error}. Use values that pickle."
        ) from error


def digest(value: Any, within: tuple[int, ...] = ()) -> bytes:
    """A pickle would not do: it varies with which objects are shared, and with the order of a set."""
    kind, inner = type(value), partial(digest, within=(*within, id(value)))
    if id(value) in within:
        content = b"%d" % within.index(id(value))
    elif kind in (bytes, bytearray):
        content = value
    elif kind is int:
        content = hex(value).encode()
    elif value is None or kind in (bool, float, complex, str):
        content = ascii(value).encode()
    elif kind in (list, tuple):
        content = b"".join(map(inner, value))
    elif kind in (set, frozenset, dict):
        content = b"".join(sorted(map(inner, value.items() if kind is dict else value)))
    else:
        content = inner(_parts(value))
    return hashlib.sha256(kind.__name__.encode() + b":" + content).digest()


def _parts(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):  # As an item, a closure is known by what it holds too.
        return (
            value.__qualname__,
            value.__code__,
            value.__defaults__,
            [c.cell_contents for c in value.__closure__ or ()],
        )
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | ModuleType):
        return getattr(value, "__qualname__", value.__name__)
    if isinstance(value, set | frozenset):
        return set(value), getattr(value, "__dict__", None)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    maker = getattr(reduced[0], "__qualname__", "")
    return [maker, *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]
