"""The user's operations. Tasks and AMLCluster are two thin faces of these."""

from functools import cache

from amldask.model.words import Say

#: Tells `connect()` in a script which session is that of its `run`.
RUN_VARIABLE = "AMLDASK_NODE_RUN"
LOCAL_NOTICE = "Local backend: pools are processes on this machine, not Azure nodes."


def once_each(say: Say) -> Say:
    """For checks and polls that run again, and should not repeat themselves."""
    return cache(say)
