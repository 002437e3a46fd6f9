"""Keeps the classes of a script or a notebook as they are when one of their objects comes back from a node.

cloudpickle sends such a class by value, and on its return replaces the methods of the original with copies.
Those have the globals as they were then, so a later assignment would be ignored here and on the nodes.
"""

from __future__ import annotations

import weakref

from amldask import client_internals


def keep_own_classes() -> None:
    received: weakref.WeakSet[type] = weakref.WeakSet()
    sent: weakref.WeakSet[type] = weakref.WeakSet()

    def note_sent(kind: type) -> None:
        if kind not in received:
            sent.add(kind)

    def is_foreign(kind: type) -> bool:
        if kind in sent:
            return False
        received.add(kind)
        return True

    client_internals.watch_classes(note_sent, is_foreign)
