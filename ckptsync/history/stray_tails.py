"""Tails that no writer is looking after: their writer was killed, their file is gone, or they arrived late."""

from collections.abc import Callable
from contextlib import suppress

from ckptsync.base.log import log
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.history import pending_work, tails
from ckptsync.history.pointer_store import History
from ckptsync.history.tails import StoredFile
from ckptsync.stores.base import Conflict, Listed, NotFound
from ckptsync.transfer.client import StoreClient


async def orphans(client: StoreClient) -> list[Listed]:
    """Those that extend nothing. A plain object is written before its tail, so they never will."""
    listed = await client.list(keys.TAILS)
    owners = await each(listed, lambda item: _owner(client, item.key))
    return [item for item, owner in zip(listed, owners, strict=True) if owner is None]


async def settle(history: History, is_ours: Callable[[str], bool], is_tended: Callable[[str], bool]) -> None:
    """Make each one part of its plain object, and delete it. The questions are about the plain object's key."""
    client = history.client

    async def settle_one(key: str) -> None:
        stored = await _owner(client, key)
        if stored and not is_tended(stored.key):
            with suppress(Conflict, NotFound):  # Somebody is replacing the object. What is left then is an orphan.
                await _make_whole(client, stored)
            stored = await _owner(client, key)
        if stored is None:
            await client.tidy(key)

    if listed := [item for item in await client.list(keys.TAILS) if is_ours(keys.extended_by(item.key))]:
        await history.refresh()  # If we are fenced already, they may be our successor's.
        await each((item.key for item in listed), settle_one, 4)


async def _make_whole(client: StoreClient, stored: StoredFile) -> None:
    try:
        stored = await tails.read_tail(client, stored)
        async with pending_work.covering(client, stored.key, stored.size):
            await tails.join(client, stored, stored.key, stored.plain.version)
    except Damaged as error:
        log.error("the end of a stored file is damaged, and is dropped", key=stored.key, cause=str(error))
        assert stored.tail_key is not None
        await client.tidy(stored.tail_key)


async def _owner(client: StoreClient, key: str) -> StoredFile | None:
    plain_key = keys.extended_by(key)
    stored = await tails.look_up(client, plain_key) if plain_key else None
    return stored if stored and stored.tail and stored.tail_key == key else None
