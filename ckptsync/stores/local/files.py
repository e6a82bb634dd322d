"""The file operations of the local store. All are relative to an open directory, and none follows a symlink."""

import errno
import fcntl
import io
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from ckptsync.base.digests import Algorithm, Digest, Hasher
from ckptsync.stores.base import BadChecksum, Body, StoreError, Transient, new_checksum

_CHUNK = 1 << 20
_NO_LOCKS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)


@dataclass(frozen=True)
class Staged:
    """An open file that is yet to be renamed into place."""

    directory: int
    name: str
    fd: int


@contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def opened(directory: int, name: str, flags: int) -> Iterator[int]:
    # Without O_NONBLOCK, opening a named pipe would hang.
    with _closing(os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=directory)) as fd:
        yield fd


@contextmanager
def root_directory(path: Path, create: bool) -> Iterator[int]:
    if create and not path.exists():
        with root_directory(path.parent, create=True) as parent:
            _make_directory(parent, path.name)
    with _closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        yield fd


@contextmanager
def directory_at(start: int, segments: Iterable[str], create: bool = False) -> Iterator[int]:
    fd = os.dup(start)
    try:
        for segment in segments:
            if create:
                _make_directory(fd, segment)
            parent, fd = fd, os.open(segment, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(parent)
        yield fd
    finally:
        os.close(fd)


def _make_directory(parent: int, name: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
        sync_directory(parent)


def sync_directory(directory: int) -> None:
    try:
        os.fsync(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # SMB and some FUSE mounts have no such call.
            raise


def unlink(directory: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory)


def is_still_named(directory: int, name: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(name, dir_fd=directory))
    except FileNotFoundError:
        return False


def read_at(fd: int, offset: int, length: int) -> bytes:
    """Fewer bytes only where the file ends."""
    chunks = []
    while length > 0 and (chunk := os.pread(fd, length, offset)):
        chunks.append(chunk)
        offset, length = offset + len(chunk), length - len(chunk)
    return b"".join(chunks)


def write_at(fd: int, offset: int, data: bytes) -> None:
    view, done = memoryview(data), 0
    while done < len(view):
        done += os.pwrite(fd, view[done:], offset + done)


class _Range(io.RawIOBase):
    def __init__(self, fd: int, offset: int, length: int) -> None:
        self._fd, self._offset, self._end = fd, offset, offset + length

    def read(self, size: int = _CHUNK, /) -> bytes:
        chunk = read_at(self._fd, self._offset, min(size, self._end - self._offset))
        self._offset += len(chunk)
        return chunk


def body_at(fd: int, offset: int, length: int, algorithm: Algorithm) -> tuple[Body, Digest]:
    """Some of a file's bytes, for `write_body`, and their hash."""
    checksum, hasher, stream = new_checksum("crc32c"), Hasher(algorithm), _Range(fd, offset, length)
    while chunk := stream.read():
        checksum.update(chunk)
        hasher.update(chunk)
    return Body(lambda: cast(BinaryIO, _Range(fd, offset, length)), length, checksum.digest()), hasher.digest()


def write_body(fd: int, offset: int, body: Body) -> None:
    checksum, done = new_checksum("crc32c"), 0
    for chunk in _chunks(body):
        if done + len(chunk) > body.size:  # The excess would land in the next part.
            raise BadChecksum("there were more bytes to store than were announced")
        checksum.update(chunk)
        write_at(fd, offset + done, chunk)
        done += len(chunk)
    if (done, checksum.digest()) != (body.size, body.checksum):
        raise BadChecksum("the bytes to store did not match their checksum")


def _chunks(body: Body) -> Iterator[bytes]:
    try:
        with body.open() as stream:
            while chunk := stream.read(_CHUNK):
                yield chunk
    except OSError as error:  # Left as it is, it would be blamed on the destination.
        raise Transient(f"the bytes to store could not be read: {error}") from error


def copy_range(source: int, source_offset: int, target: int, target_offset: int, size: int) -> None:
    done = 0
    # A reflink or a server-side copy, where there is one. A real fault comes up again in the plain loop.
    with suppress(OSError, AttributeError):
        while done < size and (
            copied := os.copy_file_range(source, target, size - done, source_offset + done, target_offset + done)
        ):
            done += copied
    while done < size:
        chunk = read_at(source, source_offset + done, min(_CHUNK, size - done))
        if not chunk:
            raise Transient("a file in the destination shrank while it was being copied")
        write_at(target, target_offset + done, chunk)
        done += len(chunk)


@dataclass(frozen=True)
class Locker:
    """Takes `flock` locks, which end when the descriptor is closed or its process dies."""

    timeout: float
    required: bool

    def lock(self, fd: int, mode: int = fcntl.LOCK_EX) -> None:
        # Polled, as a holder that is frozen would block a plain call for ever.
        deadline, pause = time.monotonic() + self.timeout, 0.001
        while True:
            try:
                return fcntl.flock(fd, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise Transient(f"another writer has held a lock for over {self.timeout:g} s") from None
                time.sleep(pause)
                pause = min(2 * pause, 0.02)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if not self.required:
                    return None
                raise StoreError(
                    "the destination's filesystem has no file locks, so two writers cannot be kept apart: mount it "
                    "with locks, or pass --single-writer if only one ckptsync will ever write there at a time"
                ) from None


@contextmanager
def temporary_file(directory: int, locker: Locker) -> Iterator[Staged]:
    """Locked while in use, which is how `remove_abandoned` tells it from a dead process's."""
    while True:
        name = uuid.uuid4().hex
        with opened(directory, name, os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
            try:
                locker.lock(fd)
                if is_still_named(directory, name, fd):  # Else it was taken for abandoned before it was locked.
                    yield Staged(directory, name, fd)
                    return
            finally:
                unlink(directory, name)


def remove_abandoned(directory: int) -> None:
    for name in os.listdir(directory):
        with suppress(OSError), opened(directory, name, os.O_RDWR) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(name, dir_fd=directory)
