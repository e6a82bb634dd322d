"""A filesystem in memory, with hard links, times and a capacity; and a process's way to it, which a kill cuts."""

import errno
import itertools
import os
from asyncio import CancelledError
from contextlib import contextmanager, nullcontext

from ckptsync.disk.scan import Node, Stamp

RUN = "/scratch/run"
_TICK_NS = 4_000_000
_AMPLE = 1 << 30


def _error(number, path):
    return OSError(number, os.strerror(number), path)


def _parent(path):
    return path.rpartition("/")[0]


class Inode:
    __slots__ = ("data", "is_weightless", "kind", "mode", "mtime_ns", "names", "node", "number", "target")

    def __init__(self, number, kind, target=None):
        self.number, self.kind, self.target = number, kind, target
        self.data, self.names = b"", set()
        self.mtime_ns, self.is_weightless = 0, False
        self.mode = {"file": 0o644, "dir": 0o755, "symlink": 0o777}[kind]


class Volume:
    """Paths are absolute, and never lead through a symlink."""

    def __init__(self, now, *, links=True, reflinks=False, staleness=0.0, hides_state=False):
        """Without `links`, the run directory is a mount of its own. The last two are for a `RemoteDisk`."""
        self.staleness, self.hides_state = staleness, hides_state
        self.now, self.links, self.reflinks = now, links, reflinks
        self.on_change = self.on_read = lambda: None
        """Called when the run directory has changed; and before a read, so that a trainer can get in between two."""
        self.capacity = None
        self._numbers = itertools.count(1)
        self.wipe()

    def wipe(self):
        self.inodes = {"": Inode(0, "dir")}
        self._touch("", self.inodes[""])
        self.make_dirs(RUN)

    def files(self, directory=RUN):
        """The bytes of each file below a directory, by its relative path."""
        skip = len(directory) + 1
        found = ((path, self.inodes[path]) for path in self._tree(directory)) if directory in self.inodes else ()
        return {path[skip:]: inode.data for path, inode in found if inode.kind == "file"}

    def used_bytes(self):
        """A deleted file counts while a link or a descriptor keeps it. A reflink shares its original's bytes."""
        return sum(
            {id(inode.data): len(inode.data) for inode in self.inodes.values() if not inode.is_weightless}.values()
        )

    def free_bytes(self):
        return _AMPLE if self.capacity is None else max(0, self.capacity - self.used_bytes())

    def require_room(self, path, size=1):
        if size > 0 and size > self.free_bytes():
            raise _error(errno.ENOSPC, path)

    def touch(self, path):
        self._touch(path, self.get(path))

    def get(self, path):
        if path not in self.inodes:
            raise _error(errno.ENOENT, path)
        return self.inodes[path]

    def make_dirs(self, path):
        if path not in self.inodes:
            self.make_dirs(_parent(path))
            self.create(path, "dir")
        elif self.inodes[path].kind != "dir":
            raise _error(errno.EEXIST, path)

    def create(self, path, kind="file", target=None):
        self.require_room(path, kind == "dir")
        inode = Inode(next(self._numbers), kind, target)
        self.attach(path, inode)
        self._touch(path, inode)
        return inode

    def store(self, path, data, *, is_reflink=False):
        """In place: every link to the file sees it."""
        inode = self.inodes.get(path) or self.create(path)
        if inode.kind != "file":
            raise _error(errno.EISDIR, path)
        self.require_room(path, 0 if inode.is_weightless or is_reflink else len(data) - len(inode.data))
        inode.data = data
        self._touch(path, inode)

    def append(self, path, data):
        self.store(path, (self.inodes[path].data if path in self.inodes else b"") + data)

    def set_attributes(self, path, mode, mtime_ns):
        inode = self.get(path)
        inode.mode = inode.mode if inode.kind == "symlink" else mode
        self._touch(path, inode, mtime_ns)

    def attach(self, path, inode):
        directory, _, name = path.rpartition("/")
        parent = self.get(directory)
        if parent.kind != "dir":
            raise _error(errno.ENOTDIR, path)
        if name in parent.names:
            raise _error(errno.EEXIST, path)
        parent.names.add(name)
        self.inodes[path] = inode
        self._move_ctime(inode)
        self._touch(directory, parent)

    def remove(self, path):
        if path in self.inodes:
            for inner in self._tree(path):
                self._move_ctime(self.inodes.pop(inner))
            self._strike_off(path)

    def _strike_off(self, path):
        directory, _, name = path.rpartition("/")
        self.inodes[directory].names.remove(name)
        self._touch(directory, self.inodes[directory])

    def rename(self, source, path):
        inode, old = self.get(source), self.inodes.get(path)
        if old and (old.names or (old.kind == "dir") != (inode.kind == "dir")):
            raise _error(errno.ENOTEMPTY, path)
        self.remove(path)
        self.attach(path, inode)
        self.inodes |= {path + inner[len(source) :]: self.inodes.pop(inner) for inner in self._tree(source)}
        self._strike_off(source)

    def _tree(self, path):
        found = [path]
        for inner in found:
            found.extend(f"{inner}/{name}" for name in sorted(self.inodes[inner].names))
        return found

    def _touch(self, path, inode, mtime_ns=None):
        inode.mtime_ns = self._tick() if mtime_ns is None else mtime_ns
        self._move_ctime(inode)
        if path.startswith(RUN):
            self.on_change()

    def _tick(self):
        return int(self.now() * 1e9) // _TICK_NS * _TICK_NS + 1

    def _move_ctime(self, inode):
        changed_at, ctime_ns = max(self.now(), inode.mtime_ns / 1e9), self._tick() if inode.kind == "file" else 0
        inode.node = Node(inode.kind, len(inode.data), inode.mtime_ns, inode.mode, changed_at, inode.target, ctime_ns)


class _File:
    def __init__(self, volume, inode):
        self.inode, self._volume, self._position = inode, volume, 0

    def read(self, size=-1):
        self._volume.on_read()
        chunk = self.inode.data[self._position : None if size < 0 else self._position + size]
        self._position += len(chunk)
        return chunk

    def seek(self, offset, whence=os.SEEK_SET):
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}
        self._position = offset + starts.get(whence, len(self.inode.data))  # The first hole, too, is at the end.
        return self._position

    def tell(self):
        return self._position


class Disk:
    """Stands in for `ckptsync.disk.Disk`. Not its subclass, so that a method added there cannot reach a real disk."""

    shield = None

    def __init__(self, volume, before_write):
        self.is_cut = False
        self._volume = volume
        self._before_write = before_write

    def _reading(self):
        if self.is_cut:
            raise CancelledError
        self._volume.on_read()
        return self._volume

    def _writing(self, *paths, parents=False):
        if not self.is_cut:
            self._before_write(paths)
        if self.is_cut:
            raise CancelledError
        if parents:
            self._volume.make_dirs(_parent(paths[0]))
        return self._volume

    def node(self, path):
        inode = self._reading().inodes.get(path.rstrip("/"))
        return inode and inode.node

    def names(self, directory):
        inode = self._reading().inodes.get(directory.rstrip("/"))
        return sorted(inode.names) if inode else []

    def inode(self, path):
        return self._reading().get(path).number

    def real_path(self, path):
        return path

    def free_bytes(self, path):
        return self._volume.free_bytes()

    def open(self, path):
        inode = self._reading().get(path)
        if inode.kind != "file":
            raise _error(errno.EISDIR, path)
        return nullcontext(_File(self._volume, inode))

    def stamp(self, file):
        self._reading()
        return Stamp(len(file.inode.data), file.inode.mtime_ns)

    def read(self, path):
        inode = self._reading().inodes.get(path)
        return inode and inode.data

    def write(self, path, data):
        volume = self._keeping_books(path)
        volume.remove(path)
        volume.create(path).is_weightless = True
        volume.store(path, data)

    def append(self, path, data):
        volume = self._keeping_books(path)
        (volume.inodes.get(path) or volume.create(path)).is_weightless = True
        volume.append(path, data)

    def _keeping_books(self, path):
        """A record needs some room, and takes none: it is not shrunk as saves are, and would outweigh them."""
        volume = self._writing(path, parents=True)
        volume.require_room(path)
        return volume

    def write_at(self, path, offset, data):
        volume = self._writing(path)
        old = volume.inodes[path].data if path in volume.inodes else b""
        volume.store(path, old[:offset].ljust(offset, b"\0") + data + old[offset + len(data) :])

    @contextmanager
    def writing_at(self, path, offset):
        chunks = []
        try:
            yield chunks.append
        finally:
            self.write_at(path, offset, b"".join(chunks))

    def drop_cached(self, path, offset, length):
        self._reading().get(path)

    def sync(self, path):
        self._reading().get(path.rstrip("/"))

    def set_attributes(self, path, kind, mode, mtime_ns):
        self._writing(path).set_attributes(path, mode, mtime_ns)

    def make_dirs(self, path):
        if path not in self._reading().inodes or self._volume.inodes[path].kind != "dir":
            self._writing(path).make_dirs(path)

    def symlink(self, target, path):
        self._writing(path).create(path, "symlink", target)

    def link(self, source, path):
        inode = self._reading().get(source)
        if not self.same_mount(source, path):
            raise _error(errno.EXDEV, path)
        self._writing(path, parents=True).attach(path, inode)

    def clone(self, file, path):
        if not self._volume.reflinks:
            raise _error(errno.ENOTSUP, path)
        self._writing(path, parents=True).store(path, file.inode.data, is_reflink=True)

    def copy(self, file, path):
        data = file.read(len(file.inode.data) // 2) + file.read()
        volume = self._writing(path, parents=True)
        volume.require_room(path, len(data))
        volume.store(path, data)

    def hold(self, path):
        inodes = self._reading().inodes
        descriptor = f"/proc/fd/{next(self._volume._numbers)}"
        inodes[descriptor] = self._volume.get(path)
        return descriptor, lambda: inodes.pop(descriptor)

    def rename(self, source, path):
        if not self.same_mount(source, path):
            raise _error(errno.EXDEV, path)
        self.move(source, path)

    def move(self, source, path):
        self._writing(path, source, parents=True).rename(source, path)

    def remove(self, path):
        self._writing(path).remove(path)

    def remove_if_empty(self, directory):
        if not self.names(directory):
            self.remove(directory)

    def same_mount(self, first, second):
        return self._volume.links or first.startswith(RUN) == second.startswith(RUN)
