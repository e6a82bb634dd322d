"""Every operation on the local disk, in one class that a simulation can stand in for. Paths are absolute."""

import errno
import fcntl
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from ckptsync.disk.scan import Kind, Node, Stamp

GONE: Final = (FileNotFoundError, NotADirectoryError)
_FICLONE: Final = 0x40049409
# Some filesystems hold times that 64 bits of nanoseconds, and so a manifest, do not. This is the year 2255.
_FURTHEST_NS: Final = 9 * 10**18
_KINDS: Final[dict[int, Kind]] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink"}


@dataclass(frozen=True)
class Shield:
    """Files under `root` are opened through a hard link in `links`.

    NFS and FUSE turn the deletion of an open name into a rename, and the trainer's `rmtree` then fails.
    """

    root: str
    links: str


@dataclass(frozen=True)
class Disk:
    shield: Shield | None = None

    def node(self, path: str) -> Node | None:
        """None for what is absent, and for sockets, pipes and devices. `changed_at` is the file's own word."""
        try:
            found = os.lstat(path)
            kind = _KINDS.get(stat.S_IFMT(found.st_mode))
            target = os.readlink(path) if kind == "symlink" else None
        except GONE:
            return None
        if kind is None:
            return None
        size = found.st_size if kind == "file" else 0
        # Behind a shield each of our own reads moves the ctime.
        ctime_ns = found.st_ctime_ns if kind == "file" and self.shield is None else 0
        changed_at = max(found.st_mtime, found.st_ctime)
        return Node(kind, size, _mtime_ns(found), found.st_mode & 0o777, changed_at, target, ctime_ns)

    def names(self, directory: str) -> list[str]:
        try:
            return sorted(os.listdir(directory))
        except GONE:
            return []

    def inode(self, path: str) -> int:
        return os.stat(path).st_ino

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def free_bytes(self, path: str) -> int:
        nearest = next(place for place in (Path(path), *Path(path).parents) if place.exists())
        return shutil.disk_usage(nearest).free

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        with self._shielded(path) as name, open(name, "rb") as file:
            yield file

    @contextmanager
    def _shielded(self, path: str) -> Iterator[str]:
        if self.shield is None or not path.startswith(f"{self.shield.root}/"):
            yield path
            return
        link = f"{self.shield.links}/{uuid.uuid4().hex}"
        try:
            self.link(path, link)
        except OSError:
            link = path
        try:
            yield link
        finally:
            if link != path:
                self.remove(link)

    def stamp(self, file: BinaryIO) -> Stamp:
        found = os.fstat(file.fileno())
        return Stamp(found.st_size, _mtime_ns(found))

    def read(self, path: str) -> bytes | None:
        try:
            return Path(path).read_bytes()
        except GONE:
            return None

    def write(self, path: str, data: bytes) -> None:
        """The file appears whole or not at all, and outlives a power cut."""
        draft = f"{path}.draft"
        self.make_dirs(os.path.dirname(path))
        Path(draft).write_bytes(data)
        self.sync(draft)
        self.rename(draft, path)
        self.sync(os.path.dirname(path))

    def append(self, path: str, data: bytes) -> None:
        self.make_dirs(os.path.dirname(path))
        with open(path, "ab") as file:
            file.write(data)

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        with self.writing_at(path, offset) as write:
            write(data)

    @contextmanager
    def writing_at(self, path: str, offset: int) -> Iterator[Callable[[bytes | memoryview], object]]:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.seek(offset)
            yield file.write
            file.flush()
            # On pages this fresh it only starts the write-back. Left dirty, they count against a container's limit.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), offset, file.tell() - offset, os.POSIX_FADV_DONTNEED)

    def drop_cached(self, path: str, offset: int, length: int) -> None:
        """So that the next reading of these bytes sees what another host has written."""
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

    def sync(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def set_attributes(self, path: str, kind: Kind, mode: int, mtime_ns: int) -> None:
        if kind != "symlink":
            os.chmod(path, mode)
        os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)

    def make_dirs(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def symlink(self, target: str, path: str) -> None:
        os.symlink(target, path)

    def link(self, source: str, path: str) -> None:
        self.make_dirs(os.path.dirname(path))
        os.link(source, path)

    def clone(self, file: BinaryIO, path: str) -> None:
        """A reflink, or `OSError` where the filesystem has none."""
        self.make_dirs(os.path.dirname(path))
        try:
            with open(path, "wb") as clone:
                fcntl.ioctl(clone.fileno(), _FICLONE, file.fileno())
        except OSError:
            self.remove(path)
            raise

    def copy(self, file: BinaryIO, path: str) -> None:
        self.make_dirs(os.path.dirname(path))
        try:
            with open(path, "wb") as copy:
                shutil.copyfileobj(file, copy, 1 << 20)
        except OSError:
            self.remove(path)
            raise

    def hold(self, path: str) -> tuple[str, Callable[[], None]]:
        """Keep the file open. Gives a path by which a worker reaches it after its deletion, and the way to let go."""
        if self.shield is not None or not os.path.isdir("/proc/self/fd"):
            raise OSError(errno.ENOTSUP, "an open file cannot serve as a pin here")
        descriptor = os.open(path, os.O_RDONLY)
        # Not `getpid`: inside a PID namespace, `/proc` may go by the numbers of the one outside.
        return f"{os.path.realpath('/proc/self')}/fd/{descriptor}", lambda: os.close(descriptor)

    def rename(self, source: str, path: str) -> None:
        self.make_dirs(os.path.dirname(path))
        os.replace(source, path)

    def move(self, source: str, path: str) -> None:
        """Like `rename`, but also to another mount."""
        self.make_dirs(os.path.dirname(path))
        if not _is_directory(source):
            shutil.move(source, path)
            return
        try:
            os.rename(source, path)
        except OSError:
            _move_by_copying(source, path)

    def remove(self, path: str) -> None:
        """Remove a file or a tree of our own, if it is there."""
        with suppress(*GONE):
            if not _is_directory(path):
                os.unlink(path)
                return
            for inner, is_directory in reversed(_tree(path)):
                with suppress(OSError):
                    (os.rmdir if is_directory else os.unlink)(inner)

    def remove_if_empty(self, directory: str) -> None:
        with suppress(OSError):
            os.rmdir(directory)

    def same_mount(self, first: str, second: str) -> bool:
        """Whether a rename can go between them. Two bind mounts of one filesystem share `st_dev`, and yet cannot."""
        return _mount_of(first)[0] == _mount_of(second)[0]


def _mtime_ns(found: os.stat_result) -> int:
    return max(-_FURTHEST_NS, min(found.st_mtime_ns, _FURTHEST_NS))


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(top: str) -> list[tuple[str, bool]]:
    """Each path, outer ones first, and whether it is a directory. `shutil` recurses, and fails on a deep tree."""
    found = [(top, True)]
    for path, is_directory in found:
        if is_directory:
            with suppress(OSError), os.scandir(path) as entries:
                found += [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]
    return found


def _move_by_copying(source: str, path: str) -> None:
    """Removes only what it has copied, so a directory that could not be listed stays, and is an error."""
    tree = [(inner, path + inner.removeprefix(source), is_directory) for inner, is_directory in _tree(source)]
    for inner, copy, is_directory in tree:
        if is_directory:
            os.mkdir(copy)
        else:
            shutil.copy2(inner, copy, follow_symlinks=False)
    for inner, copy, is_directory in reversed(tree):
        if is_directory:
            shutil.copystat(inner, copy)
    for inner, _, is_directory in reversed(tree):
        (os.rmdir if is_directory else os.unlink)(inner)


def hides_open_deletes(path: str) -> bool:
    """Whether `path` is on a filesystem that needs a `Shield`."""
    return _mount_of(path)[1].startswith(("nfs", "fuse"))


def _mount_of(path: str) -> tuple[str, str]:
    """The mount point and the type of the filesystem that holds `path`, which need not exist yet."""
    place = Path(path).resolve()
    try:
        table = Path("/proc/self/mounts").read_bytes()
    except OSError:
        return str(next(parent for parent in (place, *place.parents) if parent.is_mount())), ""
    types = {}
    for line in table.splitlines():
        _, point, kind, *_ = line.split(b" ")
        types[os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point))] = kind.decode()
    nearest = next((str(parent) for parent in (place, *place.parents) if str(parent) in types), "/")
    return nearest, types.get(nearest, "")
