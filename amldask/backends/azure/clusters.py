"""Lists a workspace's clusters, each with its size, price and quota."""

from __future__ import annotations

from functools import partial

from amldask.backends.azure.access import Access, explained
from amldask.backends.azure.compute import read_compute
from amldask.backends.base import Compute
from amldask.concurrency import in_parallel


def read_clusters(access: Access) -> list[Compute]:
    """One that cannot be read is left out."""
    with explained("list the workspace's clusters"):
        names = [cluster.name for cluster in access.ml.compute.list(compute_type="amlcompute")]
    return [
        found for found in in_parallel(partial(read_compute, access), names) if isinstance(found, Compute)
    ]
