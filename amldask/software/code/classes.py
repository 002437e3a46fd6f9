"""Keeps the classes of a script or a notebook as they are when one of their objects comes back from a node.

cloudpickle sends such a class by value, and on its return replaces the methods of the original with copies.
Those have the globals as they were then, so a later assignment would be ignored here and on the nodes.
"""

from __future__ import annotations

import importlib
import weakref
from functools import wraps
from typing import Any


def keep_own_classes() -> None:
    module: Any = importlib.import_module("cloudpickle.cloudpickle")
    track, set_state = module._get_or_create_tracker_id, module._class_setstate
    received: weakref.WeakSet[type] = weakref.WeakSet()
    sent: weakref.WeakSet[type] = weakref.WeakSet()

    @wraps(track)
    def note_sent(kind: type) -> Any:
        if kind not in received:
            sent.add(kind)
        return track(kind)

    @wraps(set_state)
    def fill_if_foreign(kind: type, state: Any) -> Any:
        if kind in sent:
            return kind
        received.add(kind)
        return set_state(kind, state)

    module._get_or_create_tracker_id = note_sent
    module._class_setstate = fill_if_foreign
