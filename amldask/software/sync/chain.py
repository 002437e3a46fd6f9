"""What `sync` has added to a pool's environment. Commands stage it; the scheduler commits and serves it."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.node.messages import Layer
from amldask.store import files


class Chain:
    """A folder with the layers' archives, and a list of them that is written last."""

    def __init__(self, session: str, pool: str, archive: str) -> None:
        self.folder = (
            folder(session) / files.file_name(pool.lower()) / files.file_name(archive[:16] or "local")
        )

    def reset(self, contents: dict[str, Any]) -> None:
        """The pool's other chains stay, since a failed command gives the pool its earlier archive back."""
        shutil.rmtree(self.folder, ignore_errors=True)
        files.write_atomically(self.folder / "contents-0.json", json.dumps(contents))

    def layers(self) -> list[Layer]:
        with suppress(FileNotFoundError):
            return list(json.loads((self.folder / "layers.json").read_text()))
        return []

    def contents(self) -> dict[str, Any] | None:
        """What the nodes have once they have applied every layer."""
        with suppress(FileNotFoundError):
            return dict(json.loads((self.folder / f"contents-{len(self.layers())}.json").read_text()))
        return None

    def file(self, index: int) -> Path:
        return self.folder / f"{int(index)}.tar.zst"

    def stage(self, contents: dict[str, Any]) -> None:
        """What the nodes will have after the next layer. It counts only once that is committed."""
        files.write_atomically(self.folder / f"contents-{len(self.layers()) + 1}.json", json.dumps(contents))

    def commit(self, layer: Layer) -> None:
        earlier = self.layers()
        files.write_atomically(self.folder / "layers.json", json.dumps([*earlier, layer]))
        (self.folder / f"contents-{len(earlier)}.json").unlink(missing_ok=True)


def clear(session: str) -> None:
    """For when its scheduler starts or ends, since no node outlasts that."""
    shutil.rmtree(folder(session), ignore_errors=True)


def folder(session: str) -> Path:
    return files.session_folder(session) / "layers"
