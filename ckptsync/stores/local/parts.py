"""An upload in parts to the local store: a directory, in which each part is written once, at its final offset.

open          exists until the upload is completed or discarded; parts lock it shared, completion exclusively
data-<size>   the parts of that size, so all in one file but a shorter last one, which completion moves over
<number>      the part's receipt, there only while the part's bytes are whole and durable
"""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptsync.stores.base import Body, StoreError, UploadGone
from ckptsync.stores.local import files as files

_OPEN = "open"


def begin(uploads: int, name: str) -> None:
    with files.directory_at(uploads, [name], create=True) as upload, files.opened(upload, _OPEN, os.O_CREAT):
        files.sync_directory(upload)


def put_part(uploads: int, name: str, number: int, body: Body, locker: files.Locker) -> str:
    receipt = f"{body.size}-{body.checksum.hex()}"
    with (
        _locked(uploads, name, locker, fcntl.LOCK_SH) as upload,
        files.opened(upload, str(number), os.O_RDWR | os.O_CREAT) as receipt_file,
        files.opened(upload, f"data-{body.size}", os.O_RDWR | os.O_CREAT) as data,
    ):
        locker.lock(receipt_file)
        if os.fstat(receipt_file).st_size:  # An earlier sending must not vouch for bytes that this one spoils.
            os.ftruncate(receipt_file, 0)
            os.fsync(receipt_file)
        files.write_body(data, (number - 1) * body.size, body)
        os.fsync(data)
        files.write_at(receipt_file, 0, receipt.encode())
        os.fsync(receipt_file)
        files.sync_directory(upload)
    return receipt


@contextmanager
def joined(uploads: int, name: str, receipts: Sequence[str], locker: files.Locker) -> Iterator[files.Staged]:
    """The whole object. The upload is used up, whether or not the caller manages to install it."""
    with _locked(uploads, name, locker, fcntl.LOCK_EX) as upload:
        sizes = [_verified_size(upload, number, receipt) for number, receipt in enumerate(receipts, 1)]
        if not sizes or any(size != sizes[0] for size in sizes[:-1]):
            raise StoreError("an upload needs at least one part, and all but the last must be of one size")
        # From here on a late part would write into the published object, or into a new file full of holes.
        _close(upload)
        try:
            with files.opened(upload, f"data-{sizes[0]}", os.O_RDWR) as data:
                if sizes[-1] != sizes[0]:
                    before = len(sizes) - 1
                    with files.opened(upload, f"data-{sizes[-1]}", os.O_RDONLY) as last:
                        files.copy_range(last, before * sizes[-1], data, before * sizes[0], sizes[-1])
                os.ftruncate(data, sum(sizes))
                yield files.Staged(upload, f"data-{sizes[0]}", data)
        finally:
            shutil.rmtree(name, ignore_errors=True, dir_fd=uploads)


def size_of(uploads: int, name: str) -> int:
    """By the receipts, since the data files have holes."""
    size = 0
    with suppress(FileNotFoundError), files.directory_at(uploads, [name]) as upload:
        for number in filter(str.isdecimal, os.listdir(upload)):
            with suppress(ValueError), files.opened(upload, number, os.O_RDONLY) as receipt:
                size += int(files.read_at(receipt, 0, 64).partition(b"-")[0])
    return size


def discard(uploads: int, name: str) -> None:
    with suppress(FileNotFoundError):
        with files.directory_at(uploads, [name]) as upload:
            _close(upload)  # First, or a kill half way would leave receipts for bytes that are gone.
        shutil.rmtree(name, dir_fd=uploads)


def _close(upload: int) -> None:
    files.unlink(upload, _OPEN)
    files.sync_directory(upload)


@contextmanager
def _locked(uploads: int, name: str, locker: files.Locker, mode: int) -> Iterator[int]:
    gone = UploadGone("the upload, or a part of it, is no longer in the destination")
    try:
        with files.directory_at(uploads, [name]) as upload, files.opened(upload, _OPEN, os.O_RDWR) as marker:
            locker.lock(marker, mode)
            if not files.is_still_named(upload, _OPEN, marker):
                raise gone
            yield upload
    except FileNotFoundError:
        raise gone from None


def _verified_size(upload: int, number: int, receipt: str) -> int:
    with files.opened(upload, str(number), os.O_RDONLY) as receipt_file:
        if not receipt or files.read_at(receipt_file, 0, 64) != receipt.encode():
            raise UploadGone(f"part {number} is no longer the one that was sent")
    return int(receipt.partition("-")[0])
