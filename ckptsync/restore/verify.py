"""Reads a checkpoint back and checks every hash, keeping nothing."""

from collections.abc import Callable
from typing import NoReturn

from ckptsync.base.progress import Transfer
from ckptsync.base.tasks import each
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry, StoredTrainerPointer
from ckptsync.history.choose import links_of
from ckptsync.history.pointer_store import History
from ckptsync.transfer.mover import Mover


def _stop(error: Damaged) -> NoReturn:
    raise error


async def verify(history: History, mover: Mover, entry: Entry, found: Callable[[Damaged], None] = _stop) -> None:
    """Raises `Damaged` at the first flaw, unless `found` is given: then that hears of each."""
    client = history.client

    async def read_back(member: Member) -> None:
        try:
            await mover.fetch(member.places(entry.id), member.blocks, member.hashes, None)
        except Damaged as error:
            found(error)

    try:
        manifest = await history.manifest(entry)
    except Damaged as error:
        return found(error)
    client.progress.transfer = Transfer("verifying", entry.path, manifest.size)
    try:
        await each((member for member in manifest.files if member.kind == "file"), read_back, mover.width)
    finally:
        client.progress.transfer = None
    run = history.run
    for path in await links_of(client, run, entry):
        if path not in run.newest_by_name:
            found(Damaged(f"{entry.path!r} links to {path!r}, which is not stored"))
    for ref in dict.fromkeys((*entry.pointers, *(entry.point.files if entry.point else ()))):
        key = keys.trainer_pointer(entry.id, ref.sha256)
        try:
            if await client.load(StoredTrainerPointer, key, ref.sha256) is None:
                raise Damaged(f"{client.location.url(key)} is missing")
        except Damaged as error:
            found(error)
    return None


async def flaws_of(history: History, mover: Mover, entry: Entry) -> list[str] | None:
    """None if retention took the checkpoint while it was being read, which is no damage."""
    errors: list[Damaged] = []
    await verify(history, mover, entry, errors.append)
    if errors and not ((run := await history.refresh()) and entry.id in run.by_id):
        return None
    return sorted(map(str, errors))
