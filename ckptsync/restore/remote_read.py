"""Reads a checkpoint where it lies in the bucket, with no download."""

from functools import partial
from typing import Final

from ckptsync.base.digests import has_digest
from ckptsync.base.tasks import each
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import Block
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry
from ckptsync.history.pointer_store import History
from ckptsync.history.polling import readings
from ckptsync.stores.base import Garbled, NotFound, Store
from ckptsync.transfer.client import StoreClient

_INTERVAL: Final = 1.0


def mirrored_key(entry: Entry) -> str:
    return "" if entry.path == "." else keys.mirrored(entry.path)


async def read_block(client: StoreClient, save_id: str, member: Member, block: Block) -> bytes:
    def fetch(key: str, store: Store) -> bytes:
        data = store.get(key, block.offset, block.length)[0]
        if not has_digest(data, member.hashes[block.number - 1]):
            raise Garbled(f"block {block.number} does not match its hash")
        return data

    places, cause = member.places(save_id), "it is missing"
    # The first is tried once more at the end: a writer may move the object between our two looks.
    for key in (*places, places[0]):
        try:
            return await client.request("get", partial(fetch, key))
        except NotFound:
            continue
        except Damaged as error:
            cause = str(error)
    raise Damaged(f"{client.location.url(places[0])}: {cause}")


async def locate(history: History, entry: Entry, timeout: float) -> str:
    """A key at which the checkpoint lies whole. Just after a commit the mirrored keys may still show the last save."""
    client, files = (
        history.client,
        [member for member in (await history.manifest(entry)).view() if member.kind == "file"],
    )

    async def is_published(member: Member) -> bool:
        found = await client.stat(member.mirrored_key)
        return found is not None and ((label := Label.of(found.metadata)).save == entry.id or label.kind == "foreign")

    async for run in readings(history, _INTERVAL, timeout):
        if run is None or entry.id not in run.by_id:
            raise Damaged(f"{entry.path!r} is no longer listed")
        # The versioned key first, since no later save of the name will ever replace that.
        versioned = {item.key for item in await client.list(keys.versioned_prefix(entry.id))}
        if all(keys.versioned(entry.id, 0, member.mirrored_key) in versioned for member in files):
            return keys.versioned(entry.id, 0, mirrored_key(entry))
        late = [member for member in files if not member.took_mirrored_key]
        if run.newest_by_name[entry.path].id == entry.id and all(await each(late, is_published)):
            return mirrored_key(entry)
    raise CkptsyncError(
        f"{entry.path!r} is safe, but its files do not yet lie under one URL, which takes a running watcher; "
        "`download` and `open` work all the same"
    )
