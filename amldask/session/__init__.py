"""The user's operations. Tasks and AMLCluster are two thin faces of these.

A standalone job imports this package with only Dask installed, so this file needs only the standard library.
"""

from collections.abc import Callable
from functools import cache

#: Tells `connect()` in a script which session is that of its `run`.
RUN_VARIABLE = "AMLDASK_NODE_RUN"
LOCAL_NOTICE = "Local backend: pools are processes on this machine, not Azure nodes."


def once_each(say: Callable[[str], None]) -> Callable[[str], None]:
    """For checks and polls that run again, and should not repeat themselves."""
    return cache(say)
