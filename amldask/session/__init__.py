"""The user's operations. Tasks and AMLCluster are two thin faces of these."""

from collections.abc import Callable

#: Tells the user something that is not a result.
Say = Callable[[str], None]

LOCAL_NOTICE = "Local backend: pools are processes on this machine, not Azure nodes."
