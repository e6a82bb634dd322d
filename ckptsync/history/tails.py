"""A loose file as the bucket has it: its plain object, and perhaps a tail, with what the file has gained since.

Each writing of a plain object names a new key for its tail, and the tail names the hash of the bytes that it extends.
So no request, however late, can give a tail to other bytes, or delete a later object's.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import Block, cut, digest_of
from ckptsync.format.labels import Label
from ckptsync.stores.base import (
    MIN_PART_SIZE,
    Body,
    Condition,
    Conflict,
    KeyRefused,
    NotFound,
    Stat,
    Store,
    UploadGone,
)
from ckptsync.transfer.client import READS_BEFORE_DAMAGED, StoreClient

LONGEST_TAIL: Final = 8 << 20


@dataclass(frozen=True)
class StoredFile:
    key: str
    plain: Stat
    tail: Stat | None = None
    ending: bytes = b""
    """The tail's bytes, once they are read."""

    @property
    def tail_key(self) -> str | None:
        token = Label.of(self.plain.metadata).tail
        return token and keys.tail(token, self.key)

    @property
    def size(self) -> int:
        return self.plain.size + (self.tail.size if self.tail else 0)

    @property
    def label(self) -> Label:
        """That of one object with all of its bytes."""
        if self.tail is None:
            return replace(Label.of(self.plain.metadata), tail=None)
        own = Label.of(self.tail.metadata)
        return replace(own, kind="loose", sha256=own.whole, whole=None, extends=None)

    def split(self, block: Block) -> tuple[Block, bytes]:
        """What the plain object has of a block of the whole file, and the rest of that block."""
        start, end = (max(0, at - self.plain.size) for at in (block.offset, block.offset + block.length))
        return block._replace(length=block.length - (end - start)), self.ending[start:end]

    def with_tail(self, tail: Stat | None) -> "StoredFile":
        own, base = Label.of(tail.metadata if tail else {}), Label.of(self.plain.metadata)
        is_its_own = tail and own.kind == "tail" and own.whole and own.extends and own.extends == base.sha256
        return StoredFile(self.key, self.plain, tail if is_its_own else None)


async def look_up(client: StoreClient, key: str, plain: Stat | None = None) -> StoredFile | None:
    """`plain` spares a request, if it has just been seen."""
    plain = plain or await client.stat(key)
    while plain:
        stored = StoredFile(key, plain)
        if stored.tail_key is None:
            return stored
        try:
            if tail := await client.stat(stored.tail_key):
                return stored.with_tail(tail)
        except KeyRefused:
            return stored
        # Between our two looks, a writer may have rewritten the object and deleted its tail.
        if (plain := await client.stat(key)) == stored.plain:
            return stored
    return None


async def read_tail(client: StoreClient, stored: StoredFile) -> StoredFile:
    """The tail may be longer by now. Raises `NotFound` if it is gone, and `Damaged`."""
    if stored.tail is None or stored.tail_key is None:
        return stored
    fetched = await client.read(stored.tail_key, LONGEST_TAIL)
    if fetched is None or (stored := stored.with_tail(fetched.stat)).tail is None:
        raise NotFound(f"{client.location.url(stored.key)} was replaced while it was being read")
    return replace(stored, ending=fetched.data)


async def join(client: StoreClient, stored: StoredFile, target: str, condition: Condition) -> None:
    """Write it as one object. Its tail has been read. After a failure, the caller discards what is left at `target`."""
    for _ in range(READS_BEFORE_DAMAGED):
        try:
            if await _join(client, stored, target, condition):
                return
        except UploadGone as error:
            raise Conflict(str(error)) from error  # It may have been completed, so the caller must look again.
    raise Damaged(f"{client.location.url(stored.key)} does not match its hash")


async def _join(client: StoreClient, stored: StoredFile, target: str, condition: Condition) -> bool:
    """False if the bytes that were read have another hash."""
    label, metadata = stored.label, stored.label.metadata()
    if stored.size <= MIN_PART_SIZE:
        async with client.link.slot("loose", 2 * stored.size):
            data, sha256 = await client.request("get", partial(_read, stored, Block(1, 0, stored.size)))
            if sha256 == label.sha256:
                await client.write(target, data, condition, metadata)
        return sha256 == label.sha256
    upload = await client.request("begin", lambda store: store.begin(target, metadata))

    async def send(block: Block) -> tuple[str, str]:
        async with client.link.slot("loose", 2 * block.length):
            data, sha256 = await client.request("get", partial(_read, stored, block))
            return sha256, await client.request(
                "put_part",
                lambda store: store.put_part(target, upload, block.number, Body.of(data, store.checksum_kind)),
            )

    hashes, receipts = zip(*await each(cut(stored.size), send, 2), strict=True)  # Each block is held whole.
    if digest_of(hashes) == label.sha256:
        await client.request("complete", lambda store: store.complete(target, upload, receipts, condition, metadata))
    return digest_of(hashes) == label.sha256


def _read(stored: StoredFile, block: Block, store: Store) -> tuple[bytes, str]:
    front, data = stored.split(block)
    if front.length:
        start, found = store.get(stored.key, front.offset, front.length)
        if found.version != stored.plain.version:
            raise Conflict(f"{stored.key!r} changed while it was being copied")
        data = start + data
    return data, hashlib.sha256(data).hexdigest()
