"""Copies a stored object: on the server if it will, and otherwise by reading the bytes and sending them back."""

from functools import partial

from ckptsync.base.tasks import each
from ckptsync.format.blocks import Block, cut
from ckptsync.stores.base import Condition, Conflict, KeyRefused, Metadata, NotFound, Stat, StoreError, UploadGone
from ckptsync.transfer import jobs
from ckptsync.transfer.client import GaveUp, StoreClient


async def copy(
    client: StoreClient, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata
) -> None:
    """As `Store.copy`. After a failure, the caller discards what is left at `target`."""
    for is_last in (False, True):
        try:
            return await client.copy(source, seen, target, condition, metadata)
        except (Conflict, NotFound, KeyRefused, GaveUp):
            raise
        except StoreError as error:
            if is_last:
                client.could_not_copy(error)
            else:
                await client.stat(source)  # Waits out expired credentials, which are no reason to move a terabyte.
    return await _send_back(client, source, seen, target, condition, metadata)


async def _send_back(
    client: StoreClient, source: str, seen: Stat, target: str, condition: Condition, metadata: Metadata
) -> None:
    blocks = cut(seen.size)
    if len(blocks) == 1:
        async with client.link.slot("loose", 3 * seen.size):
            await client.work("put", partial(jobs.put_stored, source, seen, target, condition, metadata))
        return
    upload = await client.request("begin", lambda store: store.begin(target, metadata))

    async def send(block: Block) -> str:
        # In the lane that gives way to checkpoints. Each block comes down twice, and goes up once.
        async with client.link.slot("loose", 3 * block.length):
            return await client.work("put_part", partial(jobs.put_stored_part, source, seen, block, target, upload))

    try:
        receipts = await each(blocks, send, client.link.slots)
        await client.request("complete", lambda store: store.complete(target, upload, receipts, condition, metadata))
    except UploadGone as error:
        raise Conflict(str(error)) from error  # It may have been completed, so the caller must look again.
