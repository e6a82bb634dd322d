"""A record is written before work that a crash could leave half done, and deleted after it.

The next writer, on any machine, finds what to finish or clear by listing the records and nothing else.
"""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.documents import CheckpointPath, Count, Document, Id, Model, RelativePath
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Manifest
from ckptsync.history import tails
from ckptsync.stores.base import MIN_PART_SIZE, Condition, Conflict, Expect, Metadata, Stat
from ckptsync.transfer import copying
from ckptsync.transfer.client import StoreClient


class PendingSave(Model):
    """A save on its way in or out. If the pointer lists it, it is to be published; if not, to be deleted."""

    path: CheckpointPath
    series: str
    step: Count | None
    plain_keys: tuple[RelativePath, ...]
    """The mirrored keys that may be its own, markers first."""


class PendingWork(Document):
    size_limit = Manifest.size_limit

    id: Id
    """The save's, if it has one."""
    save: PendingSave | None = None
    uploads: tuple[RelativePath, ...] = ()
    """Keys that may have an unfinished upload. Stores do not list those reliably, except by the exact key."""
    publish: tuple[CheckpointPath, ...] = ()


async def write(client: StoreClient, pending: PendingWork) -> None:
    await client.write(keys.PENDING_WORK + pending.id, pending.encode(), Expect.ANYTHING)


async def close(client: StoreClient, pending: PendingWork) -> None:
    await client.tidy(keys.PENDING_WORK + pending.id)


async def read_all(client: StoreClient) -> list[PendingWork]:
    return await _read_each(client, [item.key for item in await client.list(keys.PENDING_WORK)])


async def read_other_nodes(client: StoreClient) -> list[PendingWork]:
    """Those of their parts of a save, which are kept with their answers to node 0."""
    return await _read_each(
        client, [item.key for item in await client.list(keys.ANSWERS) if item.key.endswith(".note")]
    )


async def _read_each(client: StoreClient, records: list[str]) -> list[PendingWork]:
    async def read(key: str) -> PendingWork | None:
        try:
            return await client.load(PendingWork, key)
        except Damaged as error:
            log.warning("passing over a damaged record of pending work", cause=str(error))
            return None

    return [pending for pending in await each(records, read) if pending]


@asynccontextmanager
async def covering(client: StoreClient, key: str, size: int) -> AsyncIterator[None]:
    """Around one write of `size` bytes to `key`, so that no abandoned part of it is billed for ever."""
    if size <= MIN_PART_SIZE:
        yield
        return
    pending = PendingWork(id=client.runtime.token(), uploads=(key,))
    await write(client, pending)
    try:
        yield
    except Exception:
        await client.runtime.outwait_cancelled()
        await client.discard(key)
        await close(client, pending)
        raise
    await client.discard(key)
    await close(client, pending)


async def copy(
    client: StoreClient, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata
) -> None:
    async with covering(client, target, seen.size):
        await copying.copy(client, source, seen, target, condition, metadata)


async def keep_aside(client: StoreClient, key: str, seen: Stat) -> str:
    """Before an object is replaced whose bytes would be lost. Gives the key of the copy, which has its tail too."""
    stored = await tails.look_up(client, key, seen)
    if stored is None or stored.plain != seen:
        raise Conflict(f"{key!r} changed while it was being copied")
    if stored.tail:
        try:
            stored = await tails.read_tail(client, stored)
            aside = await _place_aside(client, key, Stat(stored.size, seen.version, stored.label.metadata()))
            async with covering(client, aside, stored.size):
                await tails.join(client, stored, aside, Expect.ANYTHING)
            return aside
        except Damaged as error:
            log.error("a stored file is damaged, and is kept without its end", key=key, cause=str(error))
    aside = await _place_aside(client, key, seen)
    await copy(client, key, seen, aside, Expect.ANYTHING, seen.metadata)
    if Label.of(seen.metadata).kind == "foreign":
        log.warning("moved aside an object that is not this run's", key=key, to=aside)
    return aside


async def _place_aside(client: StoreClient, key: str, seen: Stat) -> str:
    aside = keys.left_by(Label.of(seen.metadata).epoch, key)
    if (found := await client.stat(aside)) and (found.size, found.metadata) != (seen.size, seen.metadata):
        # An earlier copy stays. The name comes from the object, so that a second try makes no third copy.
        aside += f".{hashlib.sha256(seen.version.encode()).hexdigest()[:8]}"
    return aside
