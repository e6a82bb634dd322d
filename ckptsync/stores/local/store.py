"""A directory as a store. An object is a plain file, renamed into place under its key's lock.

Its version and metadata are in a record under `SCRATCH`, filed by the file's size and mtime. The record is made
durable before the rename and describes both the old file and the new, so it is right wherever a writer is killed.
A file that no record describes is another tool's: an object with no metadata.
"""

import errno
import hashlib
import os
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from pydantic import TypeAdapter, ValidationError

from ckptsync.base.digests import algorithm_of
from ckptsync.stores.base import (
    SCRATCH,
    Body,
    ChecksumKind,
    Chunks,
    Condition,
    Conflict,
    Denied,
    Expect,
    KeyRefused,
    Listed,
    Metadata,
    NotFound,
    Span,
    Stat,
    StoreError,
    Transient,
    UploadGone,
    Version,
    streamed_by_get,
)
from ckptsync.stores.local import files as files
from ckptsync.stores.local import parts as parts
from ckptsync.stores.single_writer import holds
from ckptsync.stores.spec import Location, StoreSpec

_RECORD = TypeAdapter(dict[str, Stat])
_OWN_DIRECTORY = SCRATCH.partition("/")[0]
_LOCK_FILES = 64
_RACES_BORNE = 100
_COARSEST_MTIME_NS = 2 * 10**9
# A file or a symlink is in the way, or the filesystem cannot spell the name.
_IMPOSSIBLE_NAME = (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)


class LocalStore:
    def __init__(self, spec: StoreSpec) -> None:
        self._location = spec.location
        self._root_path = Path(spec.location.bucket)
        self._locker = files.Locker(spec.request_timeout, required=not spec.single_writer)
        self._swept = False

    @property
    def checksum_kind(self) -> ChecksumKind:
        return "crc32c"

    @property
    def copies_parts(self) -> bool:
        return True

    def stat(self, key: str) -> Stat | None:
        with suppress(NotFound), self._root(key) as root, _reading(root, key) as (_, found):
            return found
        return None

    def get(self, key: str, offset: int, length: int) -> tuple[bytes, Stat]:
        with self._root(key) as root, _reading(root, key) as (fd, found):
            data = files.read_at(fd, offset, min(length, found.size - offset))
            if len(data) < min(length, found.size - offset):
                raise Transient(f"{self._location.url(key)} shrank while it was being read")
            return data, found

    def stream(self, key: str, offset: int, length: int) -> Chunks:
        return streamed_by_get(self, key, offset, length)

    def put(self, key: str, body: Body, condition: Condition, metadata: Metadata) -> Version:
        with self._root(key, create=True) as root, self._temporary_file(root) as staged:
            files.write_body(staged.fd, 0, body)
            return self._install(root, staged, key, condition, metadata)

    def copy(
        self,
        source: str,
        seen: Stat,
        target: str,
        condition: Condition,
        metadata: Metadata,
        origin: Location | None = None,
    ) -> Version:
        holder = LocalStore(StoreSpec(origin)) if origin else self
        with (
            holder._root(source) as theirs,
            _reading(theirs, source) as (fd, found),
            self._root(target, create=True) as root,
            self._temporary_file(root) as staged,
        ):
            if found.version != seen.version:
                raise Conflict(f"{holder._location.url(source)} has changed")
            files.copy_range(fd, 0, staged.fd, 0, found.size)
            return self._install(root, staged, target, condition, metadata)

    def delete(self, key: str) -> None:
        with suppress(NotFound), self._root(key) as root, self._locked(root, key):
            *directories, name = key.split("/")
            with suppress(NotFound), _or_absent(key), files.directory_at(root, directories) as parent:
                if S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
                    os.unlink(name, dir_fd=parent)
                    files.sync_directory(parent)
            with _scratch(root, "records") as records:
                files.unlink(records, _digest(key))
            if _is_well_formed(key):
                _remove_empty_parents(root, directories)

    def list(self, prefix: str) -> Sequence[Listed]:
        with suppress(NotFound), self._root(prefix) as root, ExitStack() as stack:
            with _or_absent(f"{prefix}*"):
                directory = stack.enter_context(files.directory_at(root, prefix.split("/")[:-1]))
            return sorted(_walk(directory, prefix), key=lambda listed: listed.key)
        return []

    def folders(self, prefix: str) -> Sequence[str]:
        with suppress(NotFound), self._root(prefix) as root, ExitStack() as stack:
            with _or_absent(f"{prefix}*"):
                directory = stack.enter_context(files.directory_at(root, prefix.split("/")[:-1]))
            with os.scandir(directory) as found:
                return sorted(each.name for each in found if each.is_dir(follow_symlinks=False))
        return []

    def begin(self, key: str, metadata: Metadata, *, copying: bool = False) -> str:
        upload = uuid.uuid4().hex
        with self._root(key, create=True) as root, _scratch(root, "uploads") as uploads:
            parts.begin(uploads, _upload_name(key, upload))
        return upload

    def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        with self._root(key, create=True) as root, _scratch(root, "uploads") as uploads:
            return parts.put_part(uploads, _upload_name(key, upload), number, body, self._locker)

    def copy_part(self, key: str, upload: str, number: int, span: Span) -> str:
        with self._root(key) as root, _reading(root, span.key) as (fd, found):
            if found.version != span.seen.version:
                raise Conflict(f"{self._location.url(span.key)} has changed")
            body, digest = files.body_at(fd, span.offset, span.length, algorithm_of(span.digest))
            if digest != span.digest:
                raise Conflict(f"{self._location.url(span.key)} is damaged")
            return self.put_part(key, upload, number, body)

    def complete(
        self, key: str, upload: str, receipts: Sequence[str], condition: Condition, metadata: Metadata
    ) -> Version:
        with self._root(key, create=True) as root, _scratch(root, "uploads") as uploads:
            self._check(key, condition, _current(root, key)[1])  # Joining uses the upload up, so look first.
            with parts.joined(uploads, _upload_name(key, upload), receipts, self._locker) as staged:
                return self._install(root, staged, key, condition, metadata)

    def unfinished_bytes(self, key: str) -> int:
        with (
            suppress(NotFound),
            self._root(key) as root,
            _or_absent(key),
            files.directory_at(root, f"{SCRATCH}uploads".split("/")) as uploads,
        ):
            return sum(parts.size_of(uploads, name) for name in os.listdir(uploads) if name.startswith(_digest(key)))
        return 0

    def discard(self, key: str) -> None:
        with suppress(NotFound), self._root(key) as root:
            with _scratch(root, "uploads") as uploads:
                for name in os.listdir(uploads):
                    if name.startswith(_digest(key)):
                        parts.discard(uploads, name)
            with _scratch(root, "tmp") as directory:
                files.remove_abandoned(directory)

    def _install(self, root: int, staged: files.Staged, key: str, condition: Condition, metadata: Metadata) -> Version:
        # The kernel's own clock ticks too slowly to tell our write from another tool's edit just after it.
        _set_mtime(staged.fd, time.time_ns())
        with self._locked(root, key):
            old_identity, old = _current(root, key)
            self._check(key, condition, old)
            if _identity(staged.fd) == old_identity:
                _set_mtime(staged.fd, os.fstat(staged.fd).st_mtime_ns + _COARSEST_MTIME_NS)
            if _identity(staged.fd) == old_identity:
                raise Transient(f"{self._location.url(key)} was last written too recently for its filesystem's clock")
            new = Stat(os.fstat(staged.fd).st_size, uuid.uuid4().hex, dict(metadata))
            self._write_record(root, key, {_identity(staged.fd): new} | ({old_identity: old} if old else {}))
            try:
                self._rename(root, staged, key)
            except KeyRefused:
                with _scratch(root, "records") as records:
                    files.unlink(records, _digest(key))
                _remove_empty_parents(root, key.split("/")[:-1])
                raise
        return new.version

    def _check(self, key: str, condition: Condition, found: Stat | None) -> None:
        if not holds(condition, found):
            how = "exists already" if condition is Expect.ABSENT else "has changed"
            raise Conflict(f"{self._location.url(key)} {how}")

    def _write_record(self, root: int, key: str, record: dict[str, Stat]) -> None:
        with self._temporary_file(root) as staged, _scratch(root, "records") as records:
            files.write_at(staged.fd, 0, _RECORD.dump_json(record))
            os.fsync(staged.fd)
            os.rename(staged.name, _digest(key), src_dir_fd=staged.directory, dst_dir_fd=records)
            files.sync_directory(records)

    def _rename(self, root: int, staged: files.Staged, key: str) -> None:
        *directories, name = key.split("/")
        for _ in range(_RACES_BORNE):
            try:
                with files.directory_at(root, directories, create=True) as parent:
                    _make_way(parent, name)
                    os.rename(staged.name, name, src_dir_fd=staged.directory, dst_dir_fd=parent)
                    files.sync_directory(parent)
                    return
            except FileNotFoundError:
                continue  # A delete of another key has just removed the directory, which was empty.
            except OSError as error:
                if error.errno not in (*_IMPOSSIBLE_NAME, errno.ENOTEMPTY, errno.EEXIST):
                    raise
                raise KeyRefused(f"{self._location.url(key)} cannot be a file: {error.strerror}") from error
        raise Transient(f"the directory of {self._location.url(key)} keeps being removed")

    @contextmanager
    def _locked(self, root: int, key: str) -> Iterator[None]:
        # Keys share a fixed set of lock files, as one that is ever removed no longer excludes anybody.
        name = str(zlib.crc32(os.fsencode(key)) % _LOCK_FILES)
        with _scratch(root, "locks") as locks, files.opened(locks, name, os.O_RDWR | os.O_CREAT) as fd:
            self._locker.lock(fd)
            yield

    @contextmanager
    def _temporary_file(self, root: int) -> Iterator[files.Staged]:
        with _scratch(root, "tmp") as directory:
            if not self._swept:
                self._swept = True
                files.remove_abandoned(directory)
            with files.temporary_file(directory, self._locker) as staged:
                yield staged

    @contextmanager
    def _root(self, key: str, create: bool = False) -> Iterator[int]:
        """Every call runs inside this, which classifies its errors. Raises `NotFound` if there is no root yet."""
        try:
            with ExitStack() as stack:
                try:
                    root = stack.enter_context(files.root_directory(self._root_path, create))
                except FileNotFoundError:
                    if create:
                        raise
                    raise NotFound(f"{self._location} does not exist") from None
                yield root
        except OSError as error:
            raise self._classified(error, key) from error

    def _classified(self, error: OSError, key: str) -> StoreError:
        what = f"{self._location.url(key)}: {error.strerror}"
        match error.errno:
            case errno.ENOSPC | errno.EDQUOT:
                return StoreError(f"{what}: free some space there, or choose another destination")
            case errno.EACCES | errno.EPERM | errno.EROFS:
                return Denied(f"{what}: check the directory's owner and mode, and how it is mounted")
            case errno.ENOTDIR | errno.ELOOP:
                return StoreError(
                    f"{self._location}, or the {_OWN_DIRECTORY} in it, is not a plain directory "
                    f"({error.filename}: {error.strerror}): move that away, or choose another destination"
                )
            case errno.EXDEV | errno.EFBIG | errno.ENAMETOOLONG | errno.EINVAL | errno.ENOSYS | errno.EOPNOTSUPP:
                return StoreError(f"{what}: choose a destination on a single filesystem that can hold this file")
            case _:
                return Transient(what)


def _is_well_formed(key: str) -> bool:
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


def _digest(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()


def _upload_name(key: str, upload: str) -> str:
    if not upload.isalnum():
        raise UploadGone(f"{upload!r} is not an upload of this store")
    return f"{_digest(key)}-{upload}"


def _identity(fd: int) -> str:
    """Leaves out the inode, so that a destination moved with `cp -a` or `rsync -a` keeps its metadata."""
    status = os.fstat(fd)
    return f"{status.st_size}-{status.st_mtime_ns}"


def _set_mtime(fd: int, mtime_ns: int) -> None:
    with suppress(PermissionError):  # Only a file's owner may, and some mounts give every file to one user.
        os.utime(fd, ns=(mtime_ns, mtime_ns))
    os.fsync(fd)


@contextmanager
def _scratch(root: int, name: str) -> Iterator[int]:
    with files.directory_at(root, f"{SCRATCH}{name}".split("/"), create=True) as directory:
        yield directory


@contextmanager
def _or_absent(key: str) -> Iterator[None]:
    """Turns the errors which mean that there is no such file into `NotFound`."""
    if not _is_well_formed(key):
        raise NotFound(f"{key!r} is not a key")
    try:
        yield
    except OSError as error:
        # Were `.ckptsync` a symlink, "absent" would read as "no checkpoint".
        impossible = error.errno in _IMPOSSIBLE_NAME and error.filename != _OWN_DIRECTORY
        if error.errno != errno.ENOENT and not impossible:
            raise
        raise NotFound(f"{key} does not exist") from None


@contextmanager
def _reading(root: int, key: str) -> Iterator[tuple[int, Stat]]:
    """The open file and its `Stat`. Takes no lock, so that a read-only destination can be read."""
    *directories, name = key.split("/")
    for _ in range(_RACES_BORNE):
        with ExitStack() as stack:
            with _or_absent(key):
                parent = stack.enter_context(files.directory_at(root, directories))
                if not S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
                    raise NotFound(f"{key} is not a plain file")
                fd = stack.enter_context(files.opened(parent, name, os.O_RDONLY))
            status = os.fstat(fd)
            foreign = Stat(status.st_size, f"{status.st_ino}-{status.st_ctime_ns}-{_identity(fd)}")
            found = _read_record(root, key).get(_identity(fd), foreign)
            if files.is_still_named(parent, name, fd):  # Else the record may be of later files only.
                yield fd, found
                return
    raise Transient(f"{key} keeps being replaced")


def _current(root: int, key: str) -> tuple[str, Stat | None]:
    """What a write to `key` would replace: its identity and its `Stat`."""
    if not _is_well_formed(key):
        raise KeyRefused(f"{key!r} is not a key")
    with suppress(NotFound), _reading(root, key) as (fd, found):
        return _identity(fd), found
    return "", None


def _read_record(root: int, key: str) -> dict[str, Stat]:
    with (
        suppress(FileNotFoundError, ValidationError),
        files.directory_at(root, f"{SCRATCH}records".split("/")) as records,
        files.opened(records, _digest(key), os.O_RDONLY) as fd,
    ):
        return _RECORD.validate_json(files.read_at(fd, 0, 1 << 16))
    return {}


def _walk(directory: int, prefix: str) -> Iterator[Listed]:
    if prefix.startswith(SCRATCH):
        return
    for name in os.listdir(directory):
        with suppress(FileNotFoundError):  # Deleted since it was listed.
            status = os.lstat(name, dir_fd=directory)
            if S_ISREG(status.st_mode):
                yield Listed(prefix + name, status.st_size)
            elif S_ISDIR(status.st_mode):
                with files.directory_at(directory, [name]) as child:
                    yield from _walk(child, f"{prefix}{name}/")


def _make_way(parent: int, name: str) -> None:
    """Removes a tree of empty directories, which a killed writer can leave. Raises if it is anything but a file."""
    with suppress(FileNotFoundError):
        if not S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
            _remove_empty_tree(parent, name)


def _remove_empty_tree(parent: int, name: str) -> None:
    with files.directory_at(parent, [name]) as directory:
        for child in os.listdir(directory):
            if S_ISDIR(os.lstat(child, dir_fd=directory).st_mode):
                _remove_empty_tree(directory, child)
    os.rmdir(name, dir_fd=parent)


def _remove_empty_parents(root: int, directories: Sequence[str]) -> None:
    for depth in reversed(range(len(directories))):
        with suppress(OSError), files.directory_at(root, directories[:depth]) as parent:
            os.rmdir(directories[depth], dir_fd=parent)
