"""Keeps each published dataset as soon as it is computed, and gives a new scheduler those of the last."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.protocol import Serialized
from distributed.scheduler import TaskState

from amldask.errors import AmlDaskError
from amldask.model.graphs import computes, is_chosen
from amldask.model.words import count, some
from amldask.scheduler import dask_internals
from amldask.scheduler.base import BaseScheduler
from amldask.scheduler.disk import File
from amldask.scheduler.keeper import RETRY, Keeper
from amldask.store import checked, datasets
from amldask.store.datasets import Dataset

#: Seconds for which `publish_dataset` waits for the results that exist to reach the disk.
PUBLISH_TIME = 2.0


class Datasets(SchedulerPlugin):
    name = "amldask-datasets"

    def __init__(self, scheduler: BaseScheduler, keeper: Keeper) -> None:
        self.scheduler = scheduler
        self.state = scheduler.session
        self.keeper = keeper
        self.session = self.state.record.session
        #: By name, as each is on the disk or is about to be.
        self.stored: dict[Any, Dataset] = {}
        #: The script of the `run` that is under way, and the names that an earlier run of it published.
        self.script: str | None = None
        self._replaceable: set[Any] = set()
        #: Why each dataset cannot be used, and why each would not outlast this scheduler.
        self._broken: dict[Any, str] = {}
        self._unkept: dict[Any, str] = {}
        #: Those of an earlier scheduler, and of these the ones whose files have yet to be read through.
        self._restored: set[Any] = set()
        self._unchecked: set[Any] = set()
        self._keys: set[Any] = set()
        self._unsaved: set[Any] = set()
        self._keeping: asyncio.Future[None] | None = None
        self._has_news = False
        self._retry_at = 0.0
        self._usual = dict(scheduler.handlers)
        scheduler.handlers.update(publish_put=self._put, publish_get=self._get, publish_delete=self._delete)
        scheduler.graph_checks.append(self._check_graph)
        scheduler.add_plugin(self)

    @property
    def has_earlier(self) -> bool:
        """Whether it has a dataset of an earlier scheduler's, other than from the script that ran last."""
        return bool(self._restored - self._replaceable)

    def notes(self) -> list[str]:
        """For `status`."""
        return [*self._broken.values(), *self._unkept.values()]

    # A new scheduler

    def restore(self) -> None:
        for dataset in datasets.read_all(self.session):
            self.stored[dataset.name] = dataset
            keys = dataset.keys if self._restore_results(dataset) else ()
            dask_internals.publish(
                self.scheduler, dataset.name, Serialized(dataset.header, dataset.frames), keys
            )
            self._keys.update(keys)
        self._restored = set(self.stored)
        self._unchecked = set(self.stored)

    def _restore_results(self, dataset: Dataset) -> bool:
        """All of them or none."""
        disk = self.keeper.disk
        if missing := set(dataset.keys) - dataset.files.keys():
            self._break(
                dataset.name,
                f"{count(len(missing), 'result')} of it had not been kept when its scheduler ended",
            )
            return False
        files = {}
        try:
            for key, name in dataset.files.items():
                kind = checked.read_about(disk.root / name)["type"]
                files[key] = File(name, (disk.root / name).stat().st_size, kind)
        except OSError:
            self._break(dataset.name, "a file of it is missing or damaged")
            return False
        if any(self.keeper.files.get(key, file).name != file.name for key, file in files.items()):
            self._break(dataset.name, "one of its results was replaced as its scheduler ended")
            return False
        for key in files.keys() - self.keeper.files.keys():
            self.keeper.files[key] = disk.add(files[key])
            task = dask_internals.add_result(self.scheduler, key, self.keeper.holder, files[key].nbytes)
            task.type = files[key].type
        return True

    def _break(self, name: Any, why: str) -> None:
        self._unkept.pop(name, None)
        self._broken.setdefault(name, _unusable(name, why))

    def _check_graph(self, graph: Any, wanted: Collection[Any], client: str) -> None:
        """Dask would answer with the stored result, and nothing says which code made it."""
        for name in self._restored - self._broken.keys():
            if same := [key for key in self.stored[name].keys if computes(graph, key) and is_chosen(key)]:
                raise AmlDaskError(
                    f"The key {some(same)} belongs to dataset {name!r}, which an earlier scheduler computed. "
                    f"Choose another key, or first call client.unpublish_dataset({name!r})."
                )

    # Runs

    def begin_run(self, script: str, is_resumed: bool) -> None:
        """A script that is run again may publish the same names as if they were new."""
        self.script = script
        earlier = self.stored.keys() if is_resumed else self._restored
        self._replaceable = {name for name in earlier if self.stored[name].script == script}

    def end_run(self) -> None:
        self.script = None

    # What clients ask

    async def _put(self, names: tuple[Any, ...], override: bool, **request: Any) -> None:
        published = dask_internals.published(self.scheduler)
        before = {name: published.get(name) for name in names}
        override = override or bool(self.script and self._replaceable >= published.keys() & set(names))
        try:
            await self._usual["publish_put"](names=names, override=override, **request)
        finally:
            changed = [name for name in names if published.get(name) is not before[name]]
            self._forget(changed)
            for name in changed:
                data = published[name]["data"]
                keys = tuple(published[name]["keys"])
                self.stored[name] = Dataset(name, keys, data.header, data.frames, self.script)
                self._unsaved.add(name)
                self._keys.update(keys)
            await self._save()
        await asyncio.wait([self._keep_soon()], timeout=PUBLISH_TIME)

    async def _get(self, names: tuple[Any, ...]) -> Any:
        for name in names:
            if name in self._unchecked:
                await self._read_through(name)
            if name in self._broken:
                raise AmlDaskError(self._broken[name])
            if name not in self.stored and datasets.path(self.session, name).exists():
                raise AmlDaskError(_unusable(name, "its description is damaged"))
        return self._usual["publish_get"](names=names)

    async def _read_through(self, name: Any) -> None:
        dataset = self.stored[name]

        def read() -> None:
            for file in dataset.files.values():
                checked.read(self.keeper.disk.root / file)

        try:
            await asyncio.to_thread(read)
        except OSError:
            if self.stored.get(name) is dataset:
                self._break(name, "a file of it is missing or damaged")
        self._unchecked.discard(name)

    async def _delete(self, names: tuple[Any, ...], **request: Any) -> None:
        await self._usual["publish_delete"](names=names, **request)
        self._forget(names)
        for name in names:
            await self.keeper.disk.after_deletions(partial(checked.remove, datasets.path(self.session, name)))

    def _forget(self, names: Collection[Any]) -> None:
        for name in names:
            for table in (self.stored, self._broken, self._unkept):
                table.pop(name, None)
        for among in (self._replaceable, self._restored, self._unchecked, self._unsaved):
            among.difference_update(names)
        self._keys = {key for dataset in self.stored.values() for key in dataset.keys}

    # Keeping

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if key not in self._keys:
            return
        if finish == "memory":
            self._keep_soon()
        elif finish == "forgotten":
            published = dask_internals.published(self.scheduler)
            for name in self.stored.keys() - self._broken.keys():
                if name in published and key in published[name]["keys"]:
                    self._break(name, "a result of it was lost, or its file is damaged")
                    self.keeper.loss = self._broken[name]

    def restart(self, scheduler: Any) -> None:
        """`client.restart()` has discarded every result."""
        self._forget(list(self.stored))
        dask_internals.published(self.scheduler).clear()
        self.keeper.disk.after_deletions(partial(datasets.remove_all, self.session))

    def check(self) -> None:
        """Room may have come free, or a file been lost."""
        if self.stored and self.state.now() >= self._retry_at:
            self._retry_at = self.state.now() + RETRY
            self._keep_soon()

    def _keep_soon(self) -> asyncio.Future[None]:
        self._has_news = True
        if self._keeping is None or self._keeping.done():
            self._keeping = self.scheduler.spawn_checking("keeping datasets", self._keep())
        return self._keeping

    async def finish(self, seconds: float) -> None:
        """Before the nodes end."""
        if self.stored:
            await asyncio.wait([self._keep_soon()], timeout=seconds)

    async def _keep(self) -> None:
        while self._has_news:
            self._has_news = False
            results = self._results(self._keys)
            self.keeper.hold_on_to(results)
            if self.keeper.sort(results)[0]:
                await self.keeper.keep(lambda: self._results(self._keys))
            for name in self.stored.keys() - self._broken.keys():
                self._note_files(self.stored[name])
            await self._save()
            if self._has_news:  # So that a large dataset is not looked through for each of its results.
                await asyncio.sleep(len(self._keys) / 20_000)

    def _results(self, keys: Collection[Any]) -> list[TaskState]:
        tasks = (self.scheduler.tasks.get(key) for key in keys)
        return [task for task in tasks if task and task.state == "memory"]

    def _note_files(self, dataset: Dataset) -> None:
        kept = self.keeper.files
        name = dataset.name
        told = self._unkept.pop(name, None)
        if all(key in kept for key in dataset.keys):
            files = {key: kept[key].name for key in dataset.keys}
            if files != dataset.files:
                self.stored[name] = replace(dataset, files=files)
                self._unsaved.add(name)
        elif why := self.keeper.unkept(self._results(dataset.keys), in_future=True):
            self._unkept[name] = f"Dataset {name!r} would not outlast the scheduler. Not kept: {why}."
            if not told:
                self.scheduler.warn(self._unkept[name])

    async def _save(self) -> None:
        disk = self.keeper.disk

        def write(dataset: Dataset) -> None:
            try:
                for file in dataset.files.values():
                    checked.flush(disk.root / file)
                datasets.write(self.session, dataset)
            except OSError:  # What is there may be an earlier dataset of this name.
                checked.remove(datasets.path(self.session, dataset.name))
                raise

        for name in list(self._unsaved):
            if name in self._unsaved:
                self._unsaved.remove(name)
                try:
                    await disk.after_deletions(partial(write, self.stored[name]))
                except OSError as error:
                    if name in self.stored:
                        self._unsaved.add(name)
                        self._unkept[name] = (
                            f"Dataset {name!r} would not outlast the scheduler: {error.strerror}."
                        )


def _unusable(name: Any, why: str) -> str:
    return (
        f"Dataset {name!r} cannot be used: {why}. Compute it again and publish it with override=True, or "
        f"call client.unpublish_dataset({name!r})."
    )
