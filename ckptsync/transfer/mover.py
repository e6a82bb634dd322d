"""The one path by which a file is hashed, sent or fetched: cut into blocks, which the workers take in parallel."""

import asyncio
import errno
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, TypeVar

from ckptsync.base.digests import Algorithm, algorithm_of, named
from ckptsync.base.tasks import each
from ckptsync.disk.scan import Stamp
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format.blocks import Block, block_size_for, cut
from ckptsync.stores.base import (
    DIGESTS,
    CannotCopy,
    Condition,
    Conflict,
    Expect,
    Metadata,
    NotFound,
    Span,
    Stat,
    StoreError,
    UploadGone,
)
from ckptsync.transfer import jobs
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.journal import Journal, Parts
from ckptsync.transfer.link import Lane, Link
from ckptsync.transfer.reuse import Basis

T = TypeVar("T")

_FRESH_STARTS: Final = 5
_MOST_BLOCKS_IN_A_REQUEST: Final = 8


@dataclass(frozen=True)
class Upload:
    source: Source
    key: str
    condition: Condition
    metadata: Metadata
    """Must name the bytes: an object found at the key with this metadata is taken for this upload's own."""
    hashes: Sequence[str] | None = None
    """Where known beforehand, the bytes are sent only if they still match."""
    basis: Basis | None = None
    path: str | None = None
    """In the run directory, for a file that other nodes may help to send."""

    @property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.hashes[0]) if self.hashes else self.source.algorithm

    def made(self, found: Stat | None) -> bool:
        return (
            found is not None
            and found.size == self.source.stamp.size
            and all(found.metadata.get(name) == value for name, value in self.metadata.items())
        )

    def may_replace(self, found: Stat | None) -> bool:
        return self.condition in (Expect.ANYTHING, found.version if found else Expect.ABSENT)

    def expected(self, block: Block) -> str | None:
        return self.hashes[block.number - 1] if self.hashes else None


class Mover:
    def __init__(self, client: StoreClient, link: Link, lane: Lane) -> None:
        self._client = client
        self._link = link
        self._lane = lane
        self._blocks_due = 0
        """Of all the files that are being fetched, those that no request has yet been made for."""

    @property
    def width(self) -> int:
        return self._link.slots

    @property
    def files_at_once(self) -> int:
        return self.width

    async def hashes(self, source: Source, blocks: Sequence[Block] | None = None) -> list[str]:
        return await each(blocks or cut(source.stamp.size), partial(self._hash, source), self.width)

    async def matches(self, source: Source, block_size: int, hashes: Sequence[str]) -> bool:
        """Whether a local file has these hashes. Stops at the first block that does not."""
        source = replace(source, algorithm=algorithm_of(hashes[0]))

        async def check(block: Block) -> None:
            if await self._hash(source, block) != hashes[block.number - 1]:
                raise SourceChanged

        try:
            await each(cut(source.stamp.size, block_size), check, self.width)
        except (SourceChanged, OSError):
            return False
        return True

    async def _hash(self, source: Source, block: Block) -> str:
        async with self._link.slot(self._lane):
            return await self.hash_at_once(source, block)

    async def hash_at_once(self, source: Source, block: Block) -> str:
        """With no wait for a turn on the link."""
        return await self._read(None, block, jobs.hash_block, source, block)

    async def _read(self, op: str | None, block: Block, job: Callable[..., T], source: Source, *rest: object) -> T:
        """Has a worker run `job(source, *rest)`, which hashes `block`."""
        scan, source = source.scan, replace(source, scan=None)
        if scan is None or not (spans := scan.spans_in(block)):
            return await self._client.work(op, partial(job, source, *rest))
        result, tallies = await self._client.work(op, partial(jobs.scanning, job, source, rest, block, spans))
        scan.record(block, tallies)
        return result

    async def send(self, upload: Upload, journal: Journal) -> list[str]:
        """Store a file and give its blocks' hashes. Raises `Conflict` only if another's object is in the way."""
        if len(cut(upload.source.stamp.size)) > 1:
            if upload.basis and not await self._client.runtime.request(lambda store: store.copies_parts):
                if journal.parts(upload.key) is None and await self._copy_whole(upload, upload.basis):
                    return list(upload.basis.hashes)
                upload = replace(upload, basis=None)
            return await self._send_in_parts(upload, journal)
        whole = Block(1, 0, upload.source.stamp.size)
        rest = upload.expected(whole), upload.key, upload.condition, upload.metadata
        try:
            async with self._link.slot(self._lane, whole.length):
                digest = await self._read("put", whole, jobs.put_whole, upload.source, *rest)
        except Conflict:
            found = await self._client.stat(upload.key)
            if found is None or not upload.made(found):
                raise
            [digest] = await self._hashes_of_stored(upload, found)
        self._count(whole.length, sent=True)
        return [digest]

    async def recall(self, upload: Upload, found: Stat, journal: Journal) -> list[str]:
        """The hashes of a file that an earlier try stored."""
        self._count(found.size, sent=False)
        if len(cut(found.size)) == 1:
            return await self._hashes_of_stored(upload, found)
        return await self._conclude(upload, journal.parts(upload.key))

    async def _hashes_of_stored(self, upload: Upload, found: Stat) -> list[str]:
        """Of a file of one block, whose object says them unless `--hash` has changed since."""
        digits = found.metadata.get(DIGESTS[upload.algorithm])
        return [named(upload.algorithm, digits)] if digits else await self.hashes(upload.source)

    async def begin(self, upload: Upload) -> str:
        is_copying = upload.basis is not None
        return await self._client.request(
            "begin", lambda store: store.begin(upload.key, upload.metadata, copying=is_copying)
        )

    async def send_block(self, upload: Upload, begun: str, block: Block) -> tuple[str, str]:
        """Make the block a part of the upload, by a copy on the server if it can. Gives its hash and its receipt."""
        copied = await self._copy_block(upload, begun, block, upload.expected(block))
        return copied or await self.put_block(upload.source, block, upload.expected(block), upload.key, begun)

    async def put_block(
        self, source: Source, block: Block, expected: str | None, key: str, begun: str
    ) -> tuple[str, str]:
        async with self._link.slot(self._lane, block.length):
            stored = await self._read("put_part", block, jobs.put_part, source, block, expected, key, begun)
        self._count(block.length, sent=True)
        return stored

    async def _copy_block(self, upload: Upload, begun: str, block: Block, digest: str | None) -> tuple[str, str] | None:
        """The block's hash and receipt; or None, if it has to be sent."""
        if (basis := upload.basis) is None or basis.hash_of(block) is None:
            return None
        digest = digest or await self._hash(upload.source, block)
        if digest != basis.hash_of(block):
            return None
        span = Span(basis.key, basis.seen, block.offset, block.length, digest)
        try:
            async with self._link.slot(self._lane):
                receipt = await self._client.once(
                    "copy_part", lambda store: store.copy_part(upload.key, begun, block.number, span)
                )
        except StoreError as error:
            self._could_not_copy(basis, error)
            return None
        self._count(block.length, sent=False)
        return digest, receipt

    async def _copy_whole(self, upload: Upload, basis: Basis) -> bool:
        size = upload.source.stamp.size
        if size != basis.seen.size or not await self.matches(upload.source, block_size_for(size), basis.hashes):
            return False
        try:
            await self._client.once(
                "copy", lambda store: store.copy(basis.key, basis.seen, upload.key, upload.condition, upload.metadata)
            )
        except StoreError as error:
            self._could_not_copy(basis, error)
            return False
        self._count(size, sent=False)
        return True

    def _could_not_copy(self, basis: Basis, error: StoreError) -> None:
        if not isinstance(error, CannotCopy):
            self._client.could_not_copy(error)
        basis.failures += 1

    async def _send_in_parts(self, upload: Upload, journal: Journal) -> list[str]:
        parts = journal.parts(upload.key)
        for start in range(_FRESH_STARTS):
            if parts is None:
                parts = journal.began(upload.key, await self.begin(upload))
            try:
                # In the end alone, in case it is another node's parts that the store keeps refusing.
                await self._finish(upload if start < 2 else replace(upload, path=None), parts, journal)
            except (Conflict, UploadGone) as error:
                found = await self._client.stat(upload.key)
                # After a lost reply, the resent `complete` fails though the object is there.
                if upload.made(found):
                    return await self._conclude(upload, parts)
                if isinstance(error, Conflict) or not upload.may_replace(found):
                    await self._client.discard(upload.key)
                    raise Conflict(f"another writer has stored {self._client.location.url(upload.key)}") from error
                # No `discard` yet: two nodes that send one key would go on aborting each other's uploads.
                parts = None
            else:
                return await self._conclude(upload, parts)
        await self._client.discard(upload.key)
        raise StoreError(f"something keeps aborting the upload of {upload.key!r}; check the bucket's lifecycle rules")

    async def _conclude(self, upload: Upload, parts: Parts | None) -> list[str]:
        # A `begin` whose reply was lost has left an upload open that we never heard of.
        await self._client.discard(upload.key)
        blocks = cut(upload.source.stamp.size)
        # Parts from before a restart may have another algorithm's hashes.
        if parts is None or sum(algorithm_of(each) == upload.algorithm for each, _ in parts.sent.values()) < len(
            blocks
        ):
            return await self.hashes(upload.source)
        return [parts.sent[block.number][0] for block in blocks]

    async def _finish(self, upload: Upload, parts: Parts, journal: Journal) -> None:
        blocks = cut(upload.source.stamp.size)
        self._count(sum(block.length for block in blocks if block.number in parts.sent), sent=False)
        await self._send_parts(
            upload, parts.upload, [each for each in blocks if each.number not in parts.sent], journal
        )
        receipts = [parts.sent[block.number][1] for block in blocks]
        await self._client.request(
            "complete",
            lambda store: store.complete(upload.key, parts.upload, receipts, upload.condition, upload.metadata),
        )

    async def _send_parts(self, upload: Upload, begun: str, blocks: Sequence[Block], journal: Journal) -> None:
        async def send_part(block: Block) -> None:
            journal.sent(upload.key, begun, block.number, *await self.send_block(upload, begun, block))

        await each(blocks, send_part, lambda: self.width)

    async def fetch(
        self, keys: Sequence[str], blocks: Sequence[Block], hashes: Sequence[str] | None, path: str | None
    ) -> list[str]:
        """Read a file into `path`, taking each block from the first key at which it has the right hash.

        Blocks that an earlier try left in `path` are kept. Raises `Damaged` if no key has a block.
        """
        try:
            return await self._fetch_blocks(list(keys), blocks, hashes, path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise CkptsyncError(
                f"the disk filled up while {path!r} was being written ({error.strerror}); "
                "make room and run this again: it carries on where it stopped"
            ) from error

    async def _fetch_blocks(
        self, places: list[str], blocks: Sequence[Block], hashes: Sequence[str] | None, path: str | None
    ) -> list[str]:
        left = self._client.runtime.disk.node(path) if path and hashes else None

        found: dict[Block, str] = {}

        async def keep(block: Block) -> None:
            async with self._link.slot(self._lane):
                if path and hashes and await self._holds(path, block, hashes[block.number - 1]):
                    found[block] = hashes[block.number - 1]
                    self._advance(block.length)

        await each((block for block in blocks if left and block.offset + block.length <= left.size), keep, self.width)
        due, queueing = deque(block for block in blocks if block not in found), asyncio.Lock()

        async def fetch_some(_: int) -> None:
            if len(due) > 1 and self._blocks_in_a_request > 1:
                got = await self._fetch_in_one_request(places[0], due, queueing, hashes, path)
            else:
                got = dict.fromkeys(self._take(due, 1))
            for block, digest in got.items():
                expected = hashes[block.number - 1] if hashes else None
                found[block] = digest or await self.fetch_block(places, block, expected, path)

        self._blocks_due += len(due)
        try:
            await each(range(len(due)), fetch_some, lambda: self.width)
        finally:
            self._blocks_due -= len(due)
        return [found[block] for block in blocks]

    @property
    def _blocks_in_a_request(self) -> int:
        """Fewer towards the end, so that no connection is left with a long request while the others are idle."""
        return 1 if self._link.is_limited else min(_MOST_BLOCKS_IN_A_REQUEST, self._blocks_due // (2 * self.width))

    def _take(self, due: deque[Block], most: int) -> list[Block]:
        taken = [due.popleft()] if due else []
        while due and len(taken) < most and due[0].number == taken[-1].number + 1:
            taken.append(due.popleft())
        self._blocks_due -= len(taken)
        return taken

    async def _fetch_in_one_request(
        self, key: str, due: deque[Block], queueing: asyncio.Lock, hashes: Sequence[str] | None, path: str | None
    ) -> dict[Block, str | None]:
        """One attempt at the next few. A block with no hash is still to be fetched, with all the retries."""
        got: dict[Block, str | None] = {}
        with suppress(StoreError):
            async with AsyncExitStack() as held:
                # So the files take turns. Linux lets one thread at a time write to a file, and the others spin.
                async with queueing:
                    turn = await held.enter_async_context(self._link.slot(self._lane))
                if not (blocks := self._take(due, self._blocks_in_a_request)):
                    return {}
                got, turn.size = dict.fromkeys(blocks), sum(block.length for block in blocks)
                job = partial(jobs.fetch_blocks, key, blocks, algorithm_of(hashes[0] if hashes else ""), path)
                for block, digest in zip(blocks, await self._client.work_once("get", job), strict=True):
                    if not hashes or digest == hashes[block.number - 1]:
                        got[block] = digest
                        self._advance(block.length)
        return got

    async def copy_block(self, source: Source, hashes: Sequence[str], path: str, block: Block) -> None:
        """From a local file, if it has the block."""
        async with self._link.slot(self._lane):
            await self._client.work(None, partial(jobs.copy_block, source, block, hashes[block.number - 1], path))

    async def _holds(self, path: str, block: Block, expected: str) -> bool:
        source = Source(path, Stamp(block.offset + block.length, 0), may_grow=True, algorithm=algorithm_of(expected))
        with suppress(SourceChanged):
            return await self.hash_at_once(source, block) == expected
        return False

    async def fetch_block(self, places: list[str], block: Block, expected: str | None, path: str | None) -> str:
        """Moves the key that had it to the front of `places`."""
        cause = "it is missing"
        # The first key is tried once more at the end: a writer may move the object between our two looks.
        for key in (*places, places[0]):
            try:
                async with self._link.slot(self._lane, block.length):
                    digest = await self._client.work("get", partial(jobs.fetch_block, key, block, expected, path))
            except NotFound:
                continue
            except Damaged:
                cause = f"block {block.number} does not match its hash"
                continue
            places.sort(key=lambda place: place != key)
            self._advance(block.length)
            return digest
        raise Damaged(f"{self._client.location.url(places[0])}: {cause}")

    def _count(self, size: int, *, sent: bool) -> None:
        if sent:
            self._client.progress.uploaded_bytes += size
        else:
            self._client.progress.reused_bytes += size
        self._advance(size)

    def _advance(self, size: int) -> None:
        if self._lane == "checkpoint" and (transfer := self._client.progress.transfer):
            transfer.done = min(transfer.size, transfer.done + size)
