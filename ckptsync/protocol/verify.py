"""Reads a checkpoint back and checks every hash, keeping nothing."""

from ckptsync.errors import Damaged
from ckptsync.progress import Transfer
from ckptsync.protocol import keys
from ckptsync.protocol.ledger import Ledger
from ckptsync.protocol.manifest import Member
from ckptsync.protocol.pointer import Entry, StoredTrainerPointer
from ckptsync.transfer.mover import Mover
from ckptsync.world import each


async def verify(ledger: Ledger, mover: Mover, entry: Entry) -> None:
    """Raises `Damaged`."""
    remote = ledger.remote

    async def read_back(member: Member) -> None:
        await mover.fetch(member.places(entry.id), member.blocks, member.sha256, None)

    manifest = await ledger.manifest(entry)
    remote.progress.transfer = Transfer("verifying", entry.path, manifest.size)
    try:
        await each((member for member in manifest.files if member.kind == "file"), read_back, mover.width)
    finally:
        remote.progress.transfer = None
    for ref in entry.pointers:
        key = keys.trainer_pointer(entry.id, ref.sha256)
        if await StoredTrainerPointer.load(remote, key, ref.sha256) is None:
            raise Damaged(f"{remote.location.url(key)} is missing")
