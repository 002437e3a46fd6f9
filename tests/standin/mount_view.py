"""What one mount shows of a folder: the storage as it was cached, under the node's own changes.

A file is written on the node's disk, and sent whole when it is closed. Paths are relative to the folder.
"""

import errno
import heapq
import itertools
import os
import shutil
import stat
import time
from contextlib import suppress

LARGE = 4 * 2**20


def failure(number):
    return OSError(number, os.strerror(number))


class View:
    def __init__(self, source, staging, cache_seconds, write_delay, large_write_delay, caches_missing):
        self.source = source
        self.staging = staging
        self.cache_seconds = cache_seconds
        self.write_delay = write_delay
        self.large_write_delay = large_write_delay
        self.caches_missing = caches_missing
        #: By path, the node's own version on its disk, or None for what it has deleted.
        self.own = {}
        #: Paths that are open for writing, whose own version stays even when storage has it too.
        self.writing = set()
        #: By path, its attributes and when they expire.
        self.cached = {}
        self.missing = set()
        #: A heap of (time, number, path, version), and the time and number of each path's last entry.
        self.unsent = []
        self.last = {}
        self._numbers = itertools.count()

    def place(self, path):
        """Where the version that the node sees is."""
        place = self.own.get(path, os.path.join(self.source, path))
        if place is None or path in self.missing:
            raise failure(errno.ENOENT)
        return place

    def attributes(self, path):
        """Its attributes, and for how many seconds more they hold."""
        now = time.monotonic()
        found, expiry = self.cached.get(path, (None, now))
        if path in self.own or expiry <= now:
            try:
                found = os.lstat(self.place(path))
            except FileNotFoundError:
                if self.caches_missing:
                    self.missing.add(path)
                raise
            expiry = now + self.cache_seconds
            self.cached[path] = found, expiry
        return found, expiry - now

    def names(self, folder):
        names = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            names.update(os.listdir(os.path.join(self.source, folder)))
        names.update(os.path.basename(path) for path in self.own if path and os.path.dirname(path) == folder)
        return sorted(name for name in names if not self._hidden(os.path.join(folder, name)))

    def add(self, path):
        """A place on the node's disk at which to make this new file, folder or link."""
        self._discard(self.own.get(path))
        self.missing.discard(path)
        self.own[path] = self._new_place()
        return self.own[path]

    def fetch(self, path):
        """The node's own version, which is copied from storage if there is none."""
        place = self.place(path)
        if path not in self.own:
            self.own[path] = self._copy(place)
        return self.own[path]

    def remove(self, path):
        found, _ = self.attributes(path)
        if stat.S_ISDIR(found.st_mode) and self.names(path):
            raise failure(errno.ENOTEMPTY)
        self._discard(self.own.get(path))
        self._delete(path, found)

    def rename(self, old, new):
        found, _ = self.attributes(old)
        is_folder = stat.S_ISDIR(found.st_mode)
        if is_folder and self.names(new):
            raise failure(errno.ENOTEMPTY)
        os.rename(self.fetch(old), self.add(new))
        if old in self.writing:
            self.writing.remove(old)
            self.writing.add(new)
        self.send(new)
        if is_folder:
            for name in self.names(old):
                self.rename(os.path.join(old, name), os.path.join(new, name))
        self._delete(old, found)

    def send(self, path):
        """Starts the node's version of this path on its way to storage."""
        found, _ = self.attributes(path)
        self._queue(path, self._copy(self.own[path]), found)

    def close(self, path):
        """Notes that nothing has the file open for writing any more."""
        self.writing.discard(path)
        self._drop_if_sent(path)

    def deliver(self, ahead=0):
        """Makes in storage the changes that are due, or will be in `ahead` seconds."""
        while self.unsent and self.unsent[0][0] <= time.monotonic() + ahead:
            due, number, path, version = heapq.heappop(self.unsent)
            with suppress(OSError):  # The writer was told long ago that all went well.
                self._store(os.path.join(self.source, path), version)
            if self.last[path] == (due, number):
                del self.last[path]
                self._drop_if_sent(path)

    def _hidden(self, path):
        return path in self.missing or (path in self.own and self.own[path] is None)

    def _delete(self, path, found):
        self.own[path] = None
        self.cached.pop(path, None)
        self.writing.discard(path)
        self._queue(path, None, found)

    def _queue(self, path, version, found):
        """A change overtakes none to the same path or a folder above it, nor a deletion one below it."""
        delay = self.write_delay
        if found.st_size > LARGE:
            delay = max(delay, self.large_write_delay)
        parts = path.split("/")
        earlier = ["/".join(parts[: length + 1]) for length in range(len(parts))]
        if version is None and stat.S_ISDIR(found.st_mode):
            earlier += [other for other in self.last if other.startswith(path + "/")]
        due = max(
            [time.monotonic() + delay, *(self.last[other][0] for other in earlier if other in self.last)]
        )
        self.last[path] = due, next(self._numbers)
        heapq.heappush(self.unsent, (*self.last[path], path, version))
        self.deliver()

    def _store(self, target, version):
        if version is None:
            self._discard(target)
        elif is_folder(version):
            os.makedirs(target, exist_ok=True)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                os.replace(version, target)
            except OSError:  # The storage is on another disk.
                shutil.copy2(version, target, follow_symlinks=False)
        self._discard(version)

    def _drop_if_sent(self, path):
        if path not in self.last and path not in self.writing:
            self._discard(self.own.pop(path, None))

    def _new_place(self):
        return os.path.join(self.staging, str(next(self._numbers)))

    def _copy(self, place):
        copy = self._new_place()
        if is_folder(place):
            os.mkdir(copy)
        else:
            shutil.copy2(place, copy, follow_symlinks=False)
        return copy

    def _discard(self, place):
        """Deletes one file or one empty folder, and never more."""
        if place and os.path.lexists(place):
            (os.rmdir if is_folder(place) else os.unlink)(place)


def is_folder(place):
    return stat.S_ISDIR(os.lstat(place).st_mode)
