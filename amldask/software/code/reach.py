"""Finds the values and tasks that may call the user's own code, by the names in their pickles."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import cloudpickle

from amldask.model.graphs import computes

#: Results of these types hold no object of the user's whose methods a task could call.
PLAIN_TYPES = re.compile(
    r"(numpy|pandas|pyarrow|xarray|scipy)\.|(builtins\.)?(int|float|bool|str|bytes|NoneType)$"
)


class Reach:
    def __init__(self, names: Collection[str]) -> None:
        """`names` are top-level modules. A pickle has each short text after an opcode and its length."""
        choices = b"|".join(re.escape(name.encode()) for name in sorted(names)) or b"(?!)"
        self._named = re.compile(rb"\x8c.(?:" + choices + rb")[.\x94]", re.DOTALL)

    def of_value(self, value: Any) -> bool:
        """A function that is pickled by value names its globals and its imports too."""
        buffers: list[pickle.PickleBuffer] = []  # So that no array is copied.
        try:
            return bool(self._named.search(cloudpickle.dumps(value, 5, buffer_callback=buffers.append)))
        except Exception:
            return True

    def among(
        self, keys: Iterable[Any], graph: Mapping[Any, Any], type_of: Callable[[Any], str]
    ) -> list[Any]:
        """The tasks that reach that code themselves or through their inputs.

        `type_of` names the type of a held result, for an input that the graph does not compute.
        """
        known: dict[Any, bool] = {}
        keys = list(keys)
        pending = list(keys)
        while pending:
            key = pending[-1]
            if key in known:
                pending.pop()
            elif not computes(graph, key):
                known[key] = not PLAIN_TYPES.match(type_of(key))
            elif unknown := [other for other in graph[key].dependencies if other not in known]:
                pending += unknown
            else:
                inputs = (known[other] for other in graph[key].dependencies)
                known[key] = any(inputs) or self.of_value(graph[key])
        return [key for key in keys if computes(graph, key) and known[key]]
