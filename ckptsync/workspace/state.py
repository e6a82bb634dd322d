"""What ckptsync keeps on this machine, beside the run directory. Only the epoch record is more than a cache."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import filelock
import platformdirs
from pydantic import Field

from ckptsync.base.log import log
from ckptsync.disk.files import Disk
from ckptsync.disk.full import is_full
from ckptsync.errors import CkptsyncError, Damaged, NotOurs, UsageError
from ckptsync.format import keys
from ckptsync.format.documents import Document, Id, Model
from ckptsync.format.pointer import Order
from ckptsync.stores.spec import Location

Kept = TypeVar("Kept", bound=Document)


class Intent(Model):
    """A resume that has chosen and not yet finished. Its retry must choose the same."""

    from_epoch: int
    rollback_to: Id | None


class EpochRecord(Document):
    member: Id
    """This directory is the current epoch's exactly when the pointer lists this id."""
    run: Id | None = None
    """Set once an epoch has listed the member."""
    resuming: Intent | None = None
    inherited: dict[str, Order] = Field(default_factory=dict)
    """Saves that were here, uncommitted, before this epoch. They keep their place, and so displace nothing newer."""
    borrowed: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The size and mtime of each file that the resume brought here from another node."""


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _labelled(run_dir: Path) -> str:
    return f"{run_dir.name[:48]}-{_hashed(str(run_dir))}"


def run_directory(given: str | os.PathLike[str]) -> Path:
    """It need not exist yet."""
    if not os.fspath(given).strip() or "://" in os.fspath(given):
        raise UsageError("RUN_DIR must be a local directory, and comes before the destination")
    run_dir = Path(os.path.realpath(os.path.expanduser(given)))
    if os.path.lexists(run_dir) and not run_dir.is_dir():
        raise UsageError(f"{run_dir} is not a directory; give the directory that the trainer writes into")
    return run_dir


def default_destination(run_dir: Path) -> Location:
    return Location.parse(str(platformdirs.user_data_path("ckptsync") / _labelled(run_dir)))


def require_apart(run_dir: Path, location: Location) -> None:
    place = Path(location.bucket)
    if location.scheme == "file" and (place.is_relative_to(run_dir) or run_dir.is_relative_to(place)):
        raise UsageError(
            f"the destination {place} and the run directory {run_dir} lie one inside the other, "
            "so ckptsync would copy its own copies; give a destination elsewhere"
        )
    # A resume would take that pointer for a trainer's, and move it aside.
    if os.path.isfile(run_dir / keys.POINTER):
        raise UsageError(
            f"{run_dir} holds {keys.POINTER}, so it is a destination, not a run directory: are the arguments swapped? "
            f"To get its files, run `ckptsync restore {run_dir} DIR`"
        )


def state_root(run_dir: Path, state_dir: Path | None) -> str:
    """Never inside the run directory, where it would break a trainer that lists that."""
    if state_dir is not None:
        root = state_dir.expanduser().resolve() / _labelled(run_dir)
    else:
        root = run_dir.parent / f".{run_dir.name[:60]}.ckptsync"
        if not os.access(next(place for place in (root, *root.parents) if os.path.exists(place)), os.W_OK):
            root = platformdirs.user_state_path("ckptsync") / _labelled(run_dir)
    if root.is_relative_to(run_dir):
        raise UsageError(f"the state directory {root} is inside the run directory; give a --state-dir outside it")
    return str(root)


@contextmanager
def locked(root: str, run_dir: Path) -> Iterator[str]:
    """Keeps a second ckptsync on this machine off the run directory. Gives the directory that holds the lock."""
    place, spare = root, spare_root(root)
    try:
        if spare and is_locked(spare):
            raise filelock.Timeout(spare)
        try:
            lock = _acquired(root)
        except OSError as error:
            if not is_full(error) or (spare := spare_root(root, create=True)) is None:
                raise
            place, lock = spare, _acquired(spare)
            log.warning("the disk is full, so the lock is kept in memory", state=root, lock=place)
    except filelock.Timeout:
        raise NotOurs(
            f"another ckptsync is already at work on {run_dir}; "
            f"to wait until it has made everything safe, run `ckptsync flush {run_dir}`"
        ) from None
    except OSError as error:
        raise CkptsyncError(f"cannot keep state in {root}: {error.strerror}; give a writable --state-dir") from error
    try:
        yield place
    finally:
        lock.release()


def _acquired(directory: str) -> filelock.BaseFileLock:
    os.makedirs(directory, exist_ok=True)
    lock = filelock.FileLock(f"{directory}/lock", timeout=0.3, thread_local=False)  # `is_locked` holds it for a moment.
    lock.acquire()
    return lock


def spare_root(root: str, *, create: bool = False) -> str | None:
    """Where the lock and flush requests go if the disk has no room even for `root`."""
    home = f"/dev/shm/ckptsync-{os.getuid()}"
    with suppress(OSError):
        if create:
            os.makedirs(home, 0o700, exist_ok=True)
        # Another user who had made it could answer a flush.
        if os.lstat(home).st_uid == os.getuid():
            # Containers that share their memory may have different disks under one path.
            device = next(place for place in Path(root).parents if place.exists()).stat().st_dev
            return f"{home}/{device}{root}"
    return None


def node_root(root: str, rank: int) -> str:
    """On a shared filesystem all nodes have one `root`."""
    return f"{root}/node-{rank}" if rank else root


def is_locked(root: str) -> bool:
    if not os.path.isfile(f"{root}/lock"):
        return False
    try:
        with filelock.FileLock(f"{root}/lock", blocking=False):
            return False
    except filelock.Timeout:
        return True


@dataclass
class State:
    disk: Disk
    root: str
    """For the run directory."""
    own: str
    """For the run directory and one destination."""
    lock_dir: str
    """Where `flush` finds this process."""
    has_joined: bool = False
    """Whether this process joined the epoch, and so has been there for all of it."""
    _unwritten: EpochRecord | None = None

    @classmethod
    def of(cls, disk: Disk, root: str, location: Location, lock_dir: str | None = None) -> Self:
        return cls(disk, root, f"{root}/{_hashed(location.url())}", lock_dir or root)

    @property
    def pins(self) -> str:
        return f"{self.root}/pins"

    @property
    def aside(self) -> str:
        return f"{self.root}/moved-aside"

    @property
    def staging(self) -> str:
        return f"{self.root}/staging"

    @property
    def attempts(self) -> str:
        return f"{self.own}/attempts"

    def record(self) -> EpochRecord | None:
        """A record that cannot be read vouches for nothing, which is the safe way to be wrong."""
        return self._unwritten or self.load("epoch", EpochRecord)

    def keep_record(self, record: EpochRecord) -> None:
        self.disk.write(f"{self.own}/epoch.json", record.encode())
        self._unwritten = None

    def keep_record_if_room(self, record: EpochRecord) -> bool:
        """A full disk must not stop the uploads that would make it safe to empty. False if only memory holds it."""
        try:
            if record != self.load("epoch", EpochRecord):
                self.keep_record(record)
        except OSError as error:
            if not is_full(error):
                raise
            if self._unwritten is None:
                log.warning(
                    "the disk is full; checkpoints are stored all the same, but until the epoch record can be "
                    "written, a later start may not know this directory and ask for --take-over",
                    state=self.own,
                )
            self._unwritten = record
            return False
        self._unwritten = None
        return True

    def load(self, name: str, kind: type[Kept]) -> Kept | None:
        path = f"{self.own}/{name}.json"
        with suppress(Damaged):
            return kind.decode(self.disk.read(path) or b"", path)
        return None

    def cache(self, name: str, document: Document) -> None:
        with suppress(OSError):  # A full disk must not stop the uploads.
            if self._unwritten:
                self.keep_record(self._unwritten)
            self.disk.write(f"{self.own}/{name}.json", document.encode())
