"""The start of a script under `run`. Each client that it makes for the session sends its modules."""

from __future__ import annotations

from typing import Any

from amldask.node import script


def main() -> None:
    script.main(_adopt)


def _adopt(client: Any) -> None:
    from amldask.session.client import adopt  # Only now, since the script may set what Dask reads.

    adopt(client)
