"""Decides which version of each of the user's modules the nodes are to run. It changes nothing itself."""

from __future__ import annotations

from dataclasses import dataclass, field

from amldask.errors import AmlDaskError
from amldask.model.protocol import Bundle, CodeRequest
from amldask.node.code import Tree
from amldask.software.code import tree


@dataclass(frozen=True)
class Versions:
    #: The latest bundle of each folder and module, oldest first.
    sent: dict[str, Bundle] = field(default_factory=dict)
    #: For each connected process, the modules that it has loaded, by name.
    loaded: dict[str, dict[str, Bundle]] = field(default_factory=dict)

    def tree(self, version: int) -> Tree:
        loaded = (bundle for modules in self.loaded.values() for bundle in modules.values())
        return tree.joined(self.sent.values(), loaded, version)

    def after(self, request: CodeRequest, process: str | None) -> Versions:
        """Raises where the request needs another version of a module that another process has loaded."""
        bundles = {tree.identity(bundle): bundle for bundle in request.get("bundles", ())}
        installed = request.get("installed", ())
        if not request.get("sync"):
            self._check(bundles, installed, process)
        replaced = {*bundles, *installed}
        sent = {name: bundle for name, bundle in self.sent.items() if name not in replaced} | bundles
        if process is None:
            return Versions(sent, self.loaded)
        known = self.loaded.get(process, {}) | bundles
        own = {name: known[name] for name in request["loaded"] if name in known}
        return Versions(sent, self.loaded | {process: own})

    def without(self, process: str) -> Versions:
        return Versions(
            self.sent, {name: modules for name, modules in self.loaded.items() if name != process}
        )

    def held_back(self) -> dict[str, str]:
        """The modules of which a newer version was sent than a process has loaded, each with that process."""
        latest = tree.modules(tree.joined(self.sent.values()))
        return {
            name: process
            for process, modules in self.loaded.items()
            for name, bundle in modules.items()
            if any(latest.get(name, {}).get(path) != bundle["files"][path] for path in bundle["loaded"])
        }

    def _check(
        self, bundles: dict[str, Bundle], installed: list[str] | tuple[()], process: str | None
    ) -> None:
        for other, modules in self.loaded.items():
            for name, theirs in modules.items() if other != process else ():
                if name in installed or (name in bundles and tree.disagree(theirs, bundles[name])):
                    raise AmlDaskError(
                        f"Another client, {other}, has loaded a different version of {name}, and a session's "
                        "nodes run one version at a time. Close that client, or give this work a session of "
                        "its own with --session or AMLCluster()."
                    )
