"""Makes Dask's keys depend on the user's code, so that work after an edit is never taken for earlier work.

Dask knows an imported function by its name alone. A function may call any other, so one digest of all the
loaded code goes into the token of whatever may reach some of it.
"""

from __future__ import annotations

import hashlib
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from amldask import client_internals
from amldask.software.code.loaded import SCANNER
from amldask.software.code.reach import Reach


class Keys(threading.local):
    #: Whether this thread is in `submit` or `map`, whose arguments may be futures of the user's objects.
    submitting = False


KEYS = Keys()


class Synced:
    """What `sync` has changed on the nodes while this process was connected."""

    digest = ""
    names: frozenset[str] = frozenset()

    @classmethod
    def add(cls, digest: str, names: list[str]) -> None:
        cls.digest = hashlib.sha256((cls.digest + digest).encode()).hexdigest()
        cls.names |= set(names)


def reach() -> Reach:
    loaded = SCANNER.current()
    return _reach(Synced.names.union(loaded.bundles))


def follow_code() -> None:
    """Adds the code's digest to the tokens of the functions, classes and instances that may reach it."""
    client_internals.wrap_pickle_tokens(_with_digest)


def _with_digest(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    by_name = lru_cache(1000)(usual)  # Dask pickles and unpickles it twice for every call.

    def normalize(value: Any) -> Any:
        token = by_name(value) if _is_known_by_name(value) else usual(value)
        digest = SCANNER.current().digest + Synced.digest
        return (token, digest) if digest and (KEYS.submitting or _may_be_own(value)) else token

    return normalize


def _is_known_by_name(value: Any) -> bool:
    if type(value) is not FunctionType or value.__module__ == "__main__":
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _may_be_own(value: Any) -> bool:
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return True
    if isinstance(value, type) and value.__module__.startswith("xarray."):
        return True  # Its `map_blocks` makes keys from the data alone, without the function.
    return reach().of_value(value)


@lru_cache(1)
def _reach(names: frozenset[str]) -> Reach:
    return Reach(names)
