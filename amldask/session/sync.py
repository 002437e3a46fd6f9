"""Brings a live session's packages and code up to what is on disk, with no node bought and no result lost."""

from __future__ import annotations

import os
import site
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.model.pool import Pool
from amldask.model.protocol import Bundle, CodeRequest, StagedLayer
from amldask.model.words import Say, count, size
from amldask.node.code import top_name
from amldask.node.messages import Layer
from amldask.session import start
from amldask.session.session import Session
from amldask.software import project_files
from amldask.software.code import bundling, own
from amldask.software.copy import archive, copying, here
from amldask.software.copy.python_path import python_path
from amldask.software.image.versions import other_dask
from amldask.software.sync import chain, sending
from amldask.software.sync.chain import Chain
from amldask.store import files

START_AGAIN = "Nothing was sent. End the session with `amldask down`, and start another."


def sync(session: Session, say: Say, folder: Path | None = None) -> list[str]:
    """Returns what changed: packages, as NAME==VERSION or, if removed, -NAME; folders; and modules."""
    with session.lock():
        session.reload()
        session.look()
        if not (session.record and _takes_code(session)):
            raise AmlDaskError(
                f"Session {session.name} has no scheduler of this release on this machine. Run `amldask "
                "sync` where the session was started, or start another."
            )
        if problem := other_dask(session.client.versions()[1]):
            raise AmlDaskError(f"{problem} {START_AGAIN}")
        folders = dict.fromkeys([*map(Path, session.record.code), *filter(None, [folder])])
        bundles = _modules(session) + [bundling.pack_folder(each) for each in folders]
        began, changes = time.time(), Changes(session, say)
        pools = [pool for pool in session.pools.values() if pool.wanted.spec and not pool.ended]
        copies = _copies(session)
        if live := [copies[pool.key] for pool in pools if pool.key in copies]:
            contents = archive.Contents()
            for copy in live:
                _check_alike(copy, contents)
            changes.add_layers(copies, contents)
        for pool in [pool for pool in pools if pool.key not in copies]:
            changes.add_uncopied(pool)
        reply = sending.send(session.client, {**changes.request, "bundles": bundles}, say)
        _stamp(session).parent.mkdir(exist_ok=True)
        files.write_atomically(_stamp(session), str(began))
        if folder:
            start.remember_code(session, folder)
    return sorted(changes.named.union(reply.get("changed", ())))


def follow_new_copy(session: Session, contents: archive.Contents, say: Say) -> None:
    """Before a pool gets a new copy, so that other nodes and the session's held keys follow."""
    if session.starting or not _takes_code(session):
        return
    changes = Changes(session, say)
    changes.add_layers(_copies(session), contents)
    if changes.request["layers"]:
        sending.send(session.client, {**changes.request, "bundles": _modules(session)}, say)


class Changes:
    """Between the caller's environment and that of the session's pools."""

    def __init__(self, session: Session, say: Say) -> None:
        self.session, self.say = session, say
        self.local = session.backend.workspace is None
        self.request = CodeRequest(sync=True, layers=[], packages=[], path_files=[])
        #: For the user.
        self.named: set[str] = set()

    def add_layers(self, copies: dict[str, dict[str, Any]], contents: archive.Contents) -> None:
        """One for each copy of this environment that differs. An ended pool's results may still be held."""
        now = contents.summary
        for key, before in copies.items():
            if _unlike(before, contents):
                continue
            pool = self.session.pools[key]
            chain = _chain(self.session, pool)
            new = [path for path, identity in now["files"].items() if before["files"].get(path) != identity]
            removed = [path for path in before["files"] if path not in now["files"]]
            if not (new or removed):
                continue
            self._describe(before["files"], now["files"], [*new, *removed], contents.environment)
            sha256, length = contents.pack_layer([] if self.local else new, chain.file(len(chain.layers())))
            layer = Layer(sha256=sha256, size=length, roots=contents.environment.roots, removed=removed)
            chain.stage(now)
            self.request["layers"].append(StagedLayer(pool=pool.name, archive=_archive(pool), layer=layer))
            if not self.local:
                copying.tell_exceptions(contents, self.say)
                self.say(f"Sending {count(len(new), 'file')} ({size(length)}); {len(removed):,} removed.")

    def add_uncopied(self, pool: Pool) -> None:
        """Local workers read the caller's own files, so only those that have imported one need anything."""
        if not self.local:
            return self.say(
                f"Warning: pool {pool.name} runs an image, so it gets only your own modules. For packages, "
                "start it with `environment: here`."
            )
        since = self.session.record.created if self.session.record else 0.0
        with suppress(OSError, ValueError):
            since = float(_stamp(self.session).read_text())
        for folder in [*here.projects(site.getsitepackages()), *filter(os.path.isdir, python_path())]:
            edited = [str(path) for path in project_files.files(Path(folder)) if path.stat().st_ctime > since]
            names = _top_names(edited, [folder])
            self.request["packages"] += names
            self.named.update([folder] if names else [])
        return None

    def _describe(
        self, before: dict[str, str], now: dict[str, str], paths: list[str], environment: here.Environment
    ) -> None:
        old, new = archive.packages(before), archive.packages(now)
        touched = {path.rpartition("/")[0] for path in paths}
        found = {f"{name}=={version}" for name, (version, folder) in new.items() if folder in touched}
        found |= {f"-{name}" for name in old.keys() - new.keys()}
        edited = [folder for folder in environment.projects if any(p.startswith(folder + "/") for p in paths)]
        self.named |= (found | set(edited)) or set(paths[:20])
        self.request["packages"] += _top_names(
            paths, [*environment.sites, *environment.projects, *environment.python_path]
        )
        self.request["path_files"] += [
            os.path.basename(path) for path in paths if path.endswith(".pth") and path in now
        ]


def _top_names(paths: list[str], folders: list[str]) -> list[str]:
    """The modules and packages to which these files belong. A project's may lie in its `src`."""
    roots = [os.path.join(folder, below, "") for folder in folders for below in ("", "src")]
    names = {top_name(path.removeprefix(root)) for path in paths for root in roots if path.startswith(root)}
    for path in filter(zipfile.is_zipfile, set(paths).intersection(folders)):
        with zipfile.ZipFile(path) as zipped:
            names.update(map(top_name, zipped.namelist()))
    return sorted(name for name in names if name.isidentifier() and name not in own.NEVER_OWN)


def _modules(session: Session) -> list[Bundle]:
    """Those that clients have sent, as they are on disk now. They would hide a newer copy on the nodes."""
    roots = {name: Path(root) for name, root in session.client.modules().items()}
    return [bundling.pack_module(root, name) for name, root in roots.items() if root.is_dir()]


def _unlike(before: dict[str, Any], contents: archive.Contents) -> str:
    """Why no layer could turn that copy into this environment. Empty if one can."""
    now = contents.summary
    for key, what in (("prefix", "environment"), ("python", "Python")):
        if before[key] != now[key]:
            return f"The nodes run a copy of the {what} {before[key]}, and yours is {now[key]}."
    for key, what in (("python_path", "PYTHONPATH"), ("variables", "variables that activation sets")):
        if before[key] != now[key]:
            return f"The nodes' copy has another value than yours for the {what}."
    python = os.path.realpath(contents.environment.python)
    if before["files"].get(python) != now["files"].get(python):
        return "Python itself has changed since the nodes got it."
    return ""


def _check_alike(before: dict[str, Any], contents: archive.Contents) -> None:
    if problem := _unlike(before, contents):
        raise AmlDaskError(f"{problem} {START_AGAIN}")


def _takes_code(session: Session) -> bool:
    return bool(session.process and session.hosts)


def _archive(pool: Pool) -> str:
    return str(((pool.wanted.spec or {}).get("archive") or {}).get("sha256", ""))


def _chain(session: Session, pool: Pool) -> Chain:
    return Chain(session.name, pool.name, _archive(pool))


def _copies(session: Session) -> dict[str, dict[str, Any]]:
    """For each pool that runs a copy of an environment, what its nodes have."""
    return {key: copy for key, pool in session.pools.items() if (copy := _chain(session, pool).contents())}


def _stamp(session: Session) -> Path:
    """It holds the time of the last sync."""
    return chain.folder(session.name) / "synced"
