"""Serves one mount over the kernel's FUSE protocol (linux/fuse.h): `mount_server.py DEVICE PLAN`.

DEVICE is an open /dev/fuse, and PLAN is JSON. It ends when its input closes, or after a line of input, which
gives the seconds that an unmount waits for unsent changes.
"""

import errno
import json
import os
import select
import stat
import struct
import sys
import time
from contextlib import suppress

if __name__ == "__main__":  # Run as a file, since importing the package takes far longer than serving.
    sys.path.append(os.path.dirname(__file__))
    from mount_view import View, failure
else:
    from tests.standin.mount_view import View, failure

OPERATIONS = {
    1: "lookup",
    3: "getattr",
    4: "setattr",
    5: "readlink",
    6: "symlink",
    9: "mkdir",
    10: "unlink",
    11: "unlink",
    12: "rename",
    14: "open",
    15: "read",
    16: "write",
    17: "statfs",
    18: "release",
    20: "flush",
    25: "flush",
    26: "init",
    27: "opendir",
    28: "readdir",
    29: "releasedir",
    35: "create",
}
#: FORGET, INTERRUPT and BATCH_FORGET.
UNANSWERED = (2, 36, 42)
HEADER = struct.Struct("<IIQQ16x")
MAX_WRITE = 128 * 1024
BIG_WRITES, AUTO_INVAL_DATA = 1 << 5, 1 << 12
KEEP_CACHE = 2
SET_MODE, SET_SIZE, SET_MTIME = 1, 8, 32


class Inode:
    def __init__(self, number, path, kind):
        self.number = number
        #: None once it is deleted.
        self.path = path
        self.kind = kind
        #: One descriptor serves all the handles that are open.
        self.descriptor = None
        self.handles = 0
        self.changed = False


def names_in(data):
    return [os.fsdecode(name) for name in data.split(b"\0")]


def timeout(seconds):
    return int(seconds), int(seconds % 1 * 1e9)


def packed(inode, found):
    times = [divmod(ns, 10**9) for ns in (found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns)]
    seconds, nanoseconds = zip(*times, strict=True)
    sizes = struct.pack("<3Q3q3I", inode.number, found.st_size, found.st_blocks, *seconds, *nanoseconds)
    return sizes + struct.pack("<7I", found.st_mode, 1, 0, 0, 0, MAX_WRITE, 0)


class FileSystem:
    """Each `do_` method takes an inode and the request's body, and returns the reply's."""

    def __init__(self, view, refuses_renames):
        self.view = view
        self.refuses_renames = refuses_renames
        self.inodes = [None, Inode(1, "", stat.S_IFDIR)]
        self.by_path = {}
        self.listings = {}

    def answer(self, request):
        _, operation, unique, number = HEADER.unpack_from(request)
        if operation in UNANSWERED:
            return None
        error = 0
        try:
            if operation not in OPERATIONS:
                raise failure(errno.ENOSYS)
            handler = getattr(self, f"do_{OPERATIONS[operation]}")
            body = handler(self.inodes[number], request[HEADER.size :]) or b""
        except OSError as refusal:
            error = refusal.errno or errno.EIO
            body = b""
        return struct.pack("<IiQ", 16 + len(body), -error, unique) + body

    def do_init(self, inode, data):
        _, _, readahead, offered = struct.unpack_from("<4I", data)
        flags = offered & (BIG_WRITES | AUTO_INVAL_DATA)
        return struct.pack("<4I2H2I36x", 7, 26, readahead, flags, 0, 0, MAX_WRITE, 1)

    def do_statfs(self, inode, data):
        disk = os.statvfs(self.view.staging)
        counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
        return struct.pack("<5Q3I28x", *counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def do_lookup(self, folder, data):
        return self._entry(self._path(folder, names_in(data)[0]))

    def do_getattr(self, inode, data):
        if inode.path is None and inode.handles:
            found, seconds = os.fstat(inode.descriptor), 0
        else:
            found, seconds = self.view.attributes(self._path(inode))
        return struct.pack("<QI4x", *timeout(seconds)) + packed(inode, found)

    def do_setattr(self, inode, data):
        wanted, size, seconds, nanoseconds, mode = struct.unpack_from("<I12xQ16xq12xI4xI", data)
        if inode.kind == stat.S_IFREG and wanted & (SET_MODE | SET_SIZE | SET_MTIME):
            self._open(inode, writable=True)
            try:
                if wanted & SET_MODE:
                    os.fchmod(inode.descriptor, stat.S_IMODE(mode))
                if wanted & SET_SIZE:
                    os.ftruncate(inode.descriptor, size)
                if wanted & SET_MTIME:
                    os.utime(inode.descriptor, ns=(seconds * 10**9 + nanoseconds,) * 2)
                inode.changed = True
            finally:
                self.do_release(inode, b"")
        return self.do_getattr(inode, b"")

    def do_readlink(self, inode, data):
        return os.fsencode(os.readlink(self.view.place(self._path(inode))))

    def do_symlink(self, folder, data):
        name, target, *_ = names_in(data)
        path = self._path(folder, name)
        os.symlink(target, self.view.add(path))
        self.view.send(path)
        return self._entry(path)

    def do_mkdir(self, folder, data):
        path = self._path(folder, names_in(data[8:])[0])
        os.mkdir(self.view.add(path))
        self.view.send(path)
        return self._entry(path)

    def do_unlink(self, folder, data):
        path = self._path(folder, names_in(data)[0])
        self.view.remove(path)
        self._forget(path)

    def do_rename(self, folder, data):
        if self.refuses_renames:
            raise failure(errno.ENOSYS)
        (number,) = struct.unpack_from("<Q", data)
        old_name, new_name, *_ = names_in(data[8:])
        old = self._path(folder, old_name)
        new = self._path(self.inodes[number], new_name)
        self.view.rename(old, new)
        self._forget(new)
        for path in [path for path in self.by_path if f"{path}/".startswith(f"{old}/")]:
            moved = self.by_path.pop(path)
            moved.path = new + path.removeprefix(old)
            self.by_path[moved.path] = moved

    def do_create(self, folder, data):
        (mode,) = struct.unpack_from("<4xI", data)
        path = self._path(folder, names_in(data[16:])[0])
        os.close(os.open(self.view.add(path), os.O_CREAT, stat.S_IMODE(mode)))
        self._forget(path)
        entry = self._entry(path)
        self.by_path[path].changed = True
        return entry + self._open(self.by_path[path], writable=True)

    def do_open(self, inode, data):
        (flags,) = struct.unpack_from("<I", data)
        return self._open(inode, writable=flags & os.O_ACCMODE != os.O_RDONLY)

    def do_read(self, inode, data):
        offset, size = struct.unpack_from("<8xQI", data)
        return os.pread(inode.descriptor, size, offset)

    def do_write(self, inode, data):
        (offset,) = struct.unpack_from("<8xQ", data)
        inode.changed = True
        return struct.pack("<I4x", os.pwrite(inode.descriptor, data[40:], offset))

    def do_flush(self, inode, data):
        if inode.changed and inode.path is not None:
            self.view.send(inode.path)
        inode.changed = False

    def do_release(self, inode, data):
        inode.handles -= 1
        if not inode.handles:
            self.do_flush(inode, data)
            os.close(inode.descriptor)
            inode.descriptor = None
            self.view.close(inode.path)

    def do_opendir(self, folder, data):
        handle = max(self.listings, default=0) + 1
        self.listings[handle] = [".", "..", *self.view.names(self._path(folder))]
        return struct.pack("<Q8x", handle)

    def do_readdir(self, folder, data):
        handle, offset, size = struct.unpack_from("<QQI", data)
        reply = b""
        for following, name in enumerate(map(os.fsencode, self.listings[handle][offset:]), offset + 1):
            entry = struct.pack("<QQII", 2**32 - 1, following, len(name), 0) + name + bytes(-len(name) % 8)
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return reply

    def do_releasedir(self, folder, data):
        del self.listings[struct.unpack_from("<Q", data)[0]]

    def _path(self, inode, *names):
        if inode.path is None:
            raise failure(errno.ENOENT)
        return os.path.join(inode.path, *names)

    def _entry(self, path):
        found, seconds = self.view.attributes(path)
        kind = stat.S_IFMT(found.st_mode)
        if path not in self.by_path or self.by_path[path].kind != kind:
            self._forget(path)
            self.by_path[path] = Inode(len(self.inodes), path, kind)
            self.inodes.append(self.by_path[path])
        inode = self.by_path[path]
        whole, part = timeout(seconds)
        return struct.pack("<4Q2I", inode.number, 0, whole, whole, part, part) + packed(inode, found)

    def _forget(self, path):
        if path in self.by_path:
            self.by_path.pop(path).path = None

    def _open(self, inode, writable):
        if inode.path is not None or not inode.handles:
            path = self._path(inode)
            if writable:
                self.view.fetch(path)
                self.view.writing.add(path)
            descriptor = os.open(
                self.view.place(path), os.O_RDWR if path in self.view.writing else os.O_RDONLY
            )
            if inode.handles:
                os.close(inode.descriptor)
            inode.descriptor = descriptor
        inode.handles += 1
        return struct.pack("<QI4x", 0, KEEP_CACHE if self.view.cache_seconds else 0)


def serve(device, files):
    view = files.view
    watched = [sys.stdin, device]
    os.set_blocking(device, False)
    while True:
        view.deliver()
        patience = max(view.unsent[0][0] - time.monotonic(), 0) if view.unsent else None
        ready, _, _ = select.select(watched, [], [], patience)
        if sys.stdin in ready:
            view.deliver(ahead=float(sys.stdin.readline() or 0))
            return
        try:
            request = os.read(device, MAX_WRITE + 4096)
        except BlockingIOError:
            continue
        except PermissionError:  # The node has not mounted it yet.
            time.sleep(0.01)
            continue
        except OSError:  # The node has ended.
            watched = [sys.stdin]
            continue
        if reply := files.answer(request):
            with suppress(OSError):  # The process that asked was killed.
                os.write(device, reply)


if __name__ == "__main__":
    plan = json.loads(sys.argv[2])
    refuses_renames = plan.pop("refuses_renames")
    # `select` takes only low numbers.
    device = os.dup(int(sys.argv[1]))
    serve(device, FileSystem(View(**plan), refuses_renames))
