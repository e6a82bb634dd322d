"""Reads a checkpoint where it lies in the bucket, with no download."""

import hashlib
from functools import partial
from typing import Final

from ckptsync.base.tasks import each
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.blocks import Block
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry
from ckptsync.history.pointer_store import Ledger
from ckptsync.history.polling import readings
from ckptsync.stores.base import Garbled, NotFound, Store
from ckptsync.transfer.client import Remote

_INTERVAL: Final = 1.0


def plain_key(entry: Entry) -> str:
    return "" if entry.path == "." else keys.plain(entry.path)


async def read_block(remote: Remote, save_id: str, member: Member, block: Block) -> bytes:
    def fetch(key: str, store: Store) -> bytes:
        data = store.get(key, block.offset, block.length)[0]
        if hashlib.sha256(data).hexdigest() != member.sha256[block.number - 1]:
            raise Garbled(f"block {block.number} does not match its hash")
        return data

    places, cause = member.places(save_id), "it is missing"
    # The first is tried once more at the end: a writer may move the object between our two looks.
    for key in (*places, places[0]):
        try:
            return await remote.request("get", partial(fetch, key))
        except NotFound:
            continue
        except Damaged as error:
            cause = str(error)
    raise Damaged(f"{remote.location.url(places[0])}: {cause}")


async def locate(ledger: Ledger, entry: Entry, timeout: float) -> str:
    """A key at which the checkpoint lies whole. Just after its commit the plain names may still show the last save."""
    remote, files = ledger.remote, [member for member in (await ledger.manifest(entry)).view() if member.kind == "file"]

    async def is_published(member: Member) -> bool:
        found = await remote.stat(member.plain_key)
        return found is not None and ((label := Label.of(found.metadata)).save == entry.id or label.kind == "foreign")

    async for run in readings(ledger, _INTERVAL, timeout):
        if run is None or entry.id not in run.by_id:
            raise Damaged(f"{entry.path!r} is no longer listed")
        # The home first, since no later save of the name will ever replace that.
        at_home = {item.key for item in await remote.list(keys.homes(entry.id))}
        if all(keys.home(entry.id, 0, member.plain_key) in at_home for member in files):
            return keys.home(entry.id, 0, plain_key(entry))
        late = [member for member in files if not member.took_plain_name]
        if run.owners[entry.path].id == entry.id and all(await each(late, is_published)):
            return plain_key(entry)
    raise CkptsyncError(
        f"{entry.path!r} is safe, but its files do not yet lie under one URL, which takes a running watcher; "
        "`download` and `open` work all the same"
    )
