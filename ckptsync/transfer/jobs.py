"""What a worker does: hash, send or fetch one block. Memory is a few chunks a job, whatever the block's size."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Final, TypeVar, cast

from ckptsync.base.digests import Algorithm, Hasher, algorithm_of, digits_of
from ckptsync.disk.files import GONE, Disk
from ckptsync.disk.scan import Stamp
from ckptsync.format.blocks import Block
from ckptsync.health.file_scan import FileScan
from ckptsync.health.tensors import FLOATS, Span, Tally
from ckptsync.stores.base import (
    DIGESTS,
    MIN_PART_SIZE,
    Body,
    Condition,
    Conflict,
    Garbled,
    Metadata,
    Stat,
    Store,
    new_checksum,
)

T = TypeVar("T")

_CHUNK: Final = 1 << 20


class SourceChanged(Exception):
    """The file is gone, or is no longer the one that was checked."""


@dataclass(frozen=True)
class Source:
    path: str
    stamp: Stamp
    may_grow: bool = False
    """Only its first `stamp.size` bytes are wanted, and the caller compares their hashes."""
    algorithm: Algorithm = "sha256"
    scan: FileScan | None = field(default=None, compare=False)
    """In the parent: each block is scanned for it, by whichever job reads that block first."""
    tap: Callable[[bytes], None] | None = field(default=None, compare=False)
    """In a worker: takes each chunk as it is hashed."""


class _Window(io.RawIOBase):
    """One block of an open file, as a stream of its own."""

    def __init__(self, file: BinaryIO, block: Block) -> None:
        self._file = file
        self._block = block
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._block.length)[whence]
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self._block.length - self._position)
        wanted = left if size is None or size < 0 else min(size, left)
        self._file.seek(self._block.offset + self._position)
        chunk = self._file.read(wanted)
        # A short body would leave the server waiting for the rest until it times out.
        if len(chunk) < wanted:
            raise SourceChanged
        self._position += wanted
        return chunk

    def readinto(self, buffer: Any, /) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


class _StoredFile:
    """One version of an object, as much of a file as `_Window` needs."""

    def __init__(self, store: Store, key: str, seen: Stat, end: int) -> None:
        self._store, self._key, self._seen, self._end = store, key, seen, end
        self._position = self._held_at = 0
        self._held = b""

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        if size and not self._held_at <= self._position <= self._held_at + len(self._held) - size:
            length = max(size, min(MIN_PART_SIZE, self._end - self._position))
            data, found = self._store.get(self._key, self._position, length)
            if found.version != self._seen.version:
                raise Conflict(f"{self._key!r} changed while it was being copied")
            self._held, self._held_at = data, self._position
        start = self._position - self._held_at
        return self._held[start : start + size]


@contextmanager
def opened(disk: Disk, source: Source) -> Iterator[BinaryIO]:
    """The source's file, with proof that it was unchanged before and after the reading."""
    try:
        with disk.open(source.path) as file:
            _check(disk, file, source)
            yield file
            _check(disk, file, source)
    except (*GONE, IsADirectoryError) as error:
        raise SourceChanged from error


def _check(disk: Disk, file: BinaryIO, source: Source) -> None:
    if not source.may_grow and disk.stamp(file) != source.stamp:
        raise SourceChanged


def _feed(file: BinaryIO, block: Block, *takers: Callable[[bytes], object] | None) -> None:
    window = _Window(file, block)
    while chunk := window.read(_CHUNK):
        for take in filter(None, takers):
            take(chunk)


@contextmanager
def _body(store: Store, disk: Disk, source: Source, block: Block, expected: str | None) -> Iterator[tuple[Body, str]]:
    """One reading feeds our hash and the server's checksum, so bytes that the server accepts match the hash."""
    with opened(disk, source) as file:
        checksum = new_checksum(store.checksum_kind)
        hasher = Hasher(algorithm_of(expected) if expected else source.algorithm)
        _feed(file, block, hasher.update, checksum.update, source.tap)
        _check(disk, file, source)
        if expected not in (None, digest := hasher.digest()):
            raise SourceChanged
        yield Body(lambda: cast(BinaryIO, _Window(file, block)), block.length, checksum.digest()), digest


def hash_of(source: Source, block: Block, disk: Disk) -> str:
    hasher = Hasher(source.algorithm)
    with opened(disk, source) as file:
        _feed(file, block, hasher.update, source.tap)
    return hasher.digest()


def prepare_to_scan(chunk: bytes) -> None:
    """A tap for a file that is still being written. Importing NumPy only once it is finished would delay its commit."""
    import ckptsync.health.scan  # noqa: F401


def scanning(
    job: Callable[..., T],
    source: Source,
    rest: Sequence[object],
    block: Block,
    spans: Sequence[Span],
    store: Store,
    disk: Disk,
) -> tuple[T, list[Tally]]:
    """Runs `job(source, *rest)`, which hashes `block`, and scans the same bytes while they are in the CPU's cache."""
    from ckptsync.health.scan import WIDEST, Scanner  # NumPy would double the start of a worker that never scans.

    before = b""
    if any(span.offset < block.offset and (block.offset - span.offset) % FLOATS[span.dtype].width for span in spans):
        with opened(disk, source) as file:
            before = _Window(file, Block(0, block.offset - WIDEST, WIDEST)).read()
    scanner = Scanner(spans, block.offset, before)
    return job(replace(source, tap=scanner.update), *rest, store, disk), scanner.tallies


def hash_block(source: Source, block: Block, store: Store, disk: Disk) -> str:
    return hash_of(source, block, disk)


def put_whole(
    source: Source, expected: str | None, key: str, condition: Condition, metadata: Metadata, store: Store, disk: Disk
) -> str:
    with _body(store, disk, source, Block(1, 0, source.stamp.size), expected) as (body, digest):
        store.put(key, body, condition, {**metadata, DIGESTS[algorithm_of(digest)]: digits_of(digest)})
    return digest


def put_part(
    source: Source, block: Block, expected: str | None, key: str, upload: str, store: Store, disk: Disk
) -> tuple[str, str]:
    """Gives the block's hash and the store's receipt."""
    with _body(store, disk, source, block, expected) as (body, digest):
        receipt = store.put_part(key, upload, block.number, body)
    return digest, receipt


def _stored_body(store: Store, key: str, seen: Stat, block: Block) -> Body:
    """One reading gives the checksum and another the bytes, so the server refuses a bit that flipped in either."""

    def stored() -> BinaryIO:
        return cast(BinaryIO, _StoredFile(store, key, seen, block.offset + block.length))

    checksum = new_checksum(store.checksum_kind)
    _feed(stored(), block, checksum.update)
    return Body(lambda: cast(BinaryIO, _Window(stored(), block)), block.length, checksum.digest())


def put_stored(
    source: str, seen: Stat, key: str, condition: Condition, metadata: Metadata, store: Store, disk: Disk
) -> None:
    store.put(key, _stored_body(store, source, seen, Block(1, 0, seen.size)), condition, metadata)


def put_stored_part(source: str, seen: Stat, block: Block, key: str, upload: str, store: Store, disk: Disk) -> str:
    return store.put_part(key, upload, block.number, _stored_body(store, source, seen, block))


def fetch_block(key: str, block: Block, expected: str | None, path: str | None, store: Store, disk: Disk) -> str:
    [digest] = fetch_blocks(key, [block], algorithm_of(expected or ""), path, store, disk)
    if expected not in (None, digest):
        raise Garbled(f"block {block.number} of {key!r} does not match its hash")
    return digest


def fetch_blocks(
    key: str, blocks: Sequence[Block], algorithm: Algorithm, path: str | None, store: Store, disk: Disk
) -> list[str]:
    """Read blocks that follow each other into their places in the file `path`, or only to hash them."""
    digests = []
    with closing(store.stream(key, blocks[0].offset, sum(block.length for block in blocks) or 1)) as chunks:
        held = memoryview(next(chunks, b""))  # First, so that a missing object makes no file.
        for block in blocks:
            hasher, left = Hasher(algorithm), block.length or 1  # An object that should be empty may not be.
            with disk.writing_at(path, block.offset) if path else nullcontext(len) as write:
                while left and (held := held or memoryview(next(chunks, b""))):
                    piece, held = held[:left], held[left:]
                    hasher.update(piece)
                    write(piece[: block.length])
                    left -= len(piece)
            digests.append(hasher.digest())
    return digests


def copy_block(source: Source, block: Block, expected: str, path: str, store: Store, disk: Disk) -> None:
    """From one local file to the same place in another, if it has that hash."""
    if hash_of(source, block, disk) == expected:
        with opened(disk, source) as file, disk.writing_at(path, block.offset) as write:
            _feed(file, block, write)
