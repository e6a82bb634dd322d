"""Moves one object from one destination to another: on the server if it can, and otherwise through memory."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format.blocks import Block, digest_of
from ckptsync.stores.base import (
    DIGEST,
    MIN_PART_SIZE,
    Body,
    Condition,
    Conflict,
    KeyRefused,
    Metadata,
    NotFound,
    Stat,
    Store,
    StoreError,
    UploadGone,
)
from ckptsync.transfer.client import GaveUp, StoreClient
from ckptsync.transfer.journal import Journal

_FRESH_STARTS: Final = 3


@dataclass(frozen=True)
class Cargo:
    """An object to make at the target."""

    key: str
    condition: Condition
    metadata: Metadata
    """Must name the bytes: an object or an upload at the key with this metadata is taken for this one."""
    blocks: Sequence[Block]
    read: Callable[[Block], Awaitable[bytes]]
    hashes: Sequence[str] | None = None
    """Of the blocks, if `read` checks them."""
    digest: str | None = None
    """Of the whole, if it does not."""
    original: tuple[str, Stat] | None = None
    """The source's object, if its label shows that it is the right one."""

    @property
    def size(self) -> int:
        return sum(block.length for block in self.blocks)

    def is_at(self, found: Stat | None) -> bool:
        return found is not None and found.size == self.size and self.metadata.items() <= found.metadata.items()


class Relay:
    def __init__(self, source: StoreClient, target: StoreClient, journal: Journal, *, on_server: bool) -> None:
        self._source = source
        self._target = target
        self._journal = journal
        self._on_server = on_server
        self.streamed = 0
        self.copied_on_server = 0

    async def carry(self, cargo: Cargo) -> None:
        """Raises `Conflict` if another object is in the way, and `Damaged` if the source's bytes are wrong."""
        try:
            # A small object is as quickly read as copied, and is then verified too.
            if cargo.size <= MIN_PART_SIZE:
                await self._put(cargo)
            elif not await self._copy(cargo):
                await self._send_in_parts(cargo)
        except (Conflict, UploadGone):
            if not cargo.is_at(await self._target.stat(cargo.key)):  # The rival may be our own, resent, request.
                raise

    async def _copy(self, cargo: Cargo) -> bool:
        if not (self._on_server and cargo.original):
            return False
        (key, seen), origin = cargo.original, self._source.location
        try:
            async with self._target.link.slot("checkpoint"):
                await self._target.request(
                    "copy",
                    lambda store: store.copy(key, seen, cargo.key, cargo.condition, cargo.metadata, origin),
                    essential=False,
                )
        except (GaveUp, KeyRefused):
            raise
        except (Conflict, NotFound):  # The source's writer has moved it, or ours is there already.
            return cargo.is_at(await self._target.stat(cargo.key))
        except StoreError as error:
            self._target.could_not_copy(error)
            self._on_server = False
            return False
        self.copied_on_server += cargo.size
        self._advance(cargo.size)
        return True

    async def _put(self, cargo: Cargo) -> None:
        async with self._target.link.slot("checkpoint", cargo.size):
            data = await cargo.read(cargo.blocks[0])
            self._require_whole(cargo, [await self._hash(data)])
            await self._target.write(cargo.key, data, cargo.condition, cargo.metadata)
        self.streamed += len(data)
        self._advance(len(data))

    async def _send_in_parts(self, cargo: Cargo) -> None:
        for _ in range(_FRESH_STARTS):
            with suppress(UploadGone):
                return await self._finish_upload(cargo)
            if cargo.is_at(await self._target.stat(cargo.key)):
                return None
            self._journal.began(_name_of(cargo), await self._begin(cargo))
        raise StoreError(f"something keeps aborting the upload of {cargo.key!r}; check the bucket's lifecycle rules")

    async def _begin(self, cargo: Cargo) -> str:
        return await self._target.request("begin", lambda store: store.begin(cargo.key, cargo.metadata))

    async def _finish_upload(self, cargo: Cargo) -> None:
        target, name = self._target, _name_of(cargo)
        parts = self._journal.parts(name) or self._journal.began(name, await self._begin(cargo))

        def put_part(number: int, data: bytes, store: Store) -> str:
            return store.put_part(cargo.key, parts.upload, number, Body.of(data, store.checksum_kind))

        async def send(block: Block) -> tuple[str, str]:
            if block.number not in parts.sent:
                async with target.link.slot("checkpoint", block.length):
                    data = await cargo.read(block)
                    sha256 = cargo.hashes[block.number - 1] if cargo.hashes else await self._hash(data)
                    receipt = await target.request("put_part", partial(put_part, block.number, data))
                self._journal.sent(name, parts.upload, block.number, sha256, receipt)
                self.streamed += block.length
            self._advance(block.length)
            return parts.sent[block.number]

        # The largest files have blocks of up to a gibibyte, and each is held whole.
        width = max(1, target.link.slots * MIN_PART_SIZE // cargo.blocks[0].length)
        hashes, receipts = zip(*await each(cargo.blocks, send, width), strict=True)
        try:
            self._require_whole(cargo, hashes)
        except Damaged:
            self._journal.began(name, await self._begin(cargo))  # Or the next try would take the wrong parts again.
            raise
        await target.request(
            "complete",
            lambda store: store.complete(cargo.key, parts.upload, receipts, cargo.condition, cargo.metadata),
        )

    def _require_whole(self, cargo: Cargo, hashes: Sequence[str]) -> None:
        if cargo.digest not in (None, digest_of(hashes)):
            raise Damaged(f"{self._source.location.url(cargo.key)} does not match its hash")

    async def _hash(self, data: bytes) -> str:
        return await self._target.runtime.offload(lambda: hashlib.sha256(data).hexdigest())

    def _advance(self, size: int) -> None:
        if transfer := self._target.progress.transfer:
            transfer.done = min(transfer.size, transfer.done + size)


def _name_of(cargo: Cargo) -> str:
    """In the journal. An upload's metadata is fixed at its start, so other bytes need another upload."""
    labels = sorted(item for item in cargo.metadata.items() if item[0] != DIGEST)
    return hashlib.sha256(repr((cargo.key, labels, cargo.hashes, cargo.digest)).encode()).hexdigest()
