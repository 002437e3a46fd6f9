"""What a task graph's keys say."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any


def computes(graph: Mapping[Any, Any], key: Any) -> bool:
    """False where the graph only refers to a future."""
    return key in graph and key not in getattr(graph[key], "dependencies", (key,))


def is_chosen(key: Any) -> bool:
    """Whether the user named it. Dask's own keys have a token, which differs when the task does."""
    return not _has_token(str(key[0] if isinstance(key, tuple) and key else key))


@lru_cache(1024)
def _has_token(name: str) -> bool:
    return bool(re.search(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name))
