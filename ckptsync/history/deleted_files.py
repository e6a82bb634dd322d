"""One node's record of the loose files that the trainer deleted. Their objects stay; only `resume` passes them over."""

import itertools
import json
from collections.abc import Sequence
from typing import Final

from ckptsync.base.log import log
from ckptsync.errors import Damaged
from ckptsync.format import keys
from ckptsync.format.documents import Document
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient

_MOST_BYTES: Final = 4 << 20


class _Record(Document):
    paths: tuple[str, ...] = ()
    """Oldest first."""


async def read(client: StoreClient, rank: int) -> tuple[str, ...]:
    try:
        record = await client.load(_Record, keys.deleted(rank))
    except Damaged as error:
        log.warning("passing over a damaged record of deleted files", cause=str(error))
        return ()
    return record.paths if record else ()


async def write(client: StoreClient, rank: int, paths: Sequence[str]) -> tuple[str, ...]:
    """Gives those that it had room for, which are the newest."""
    sizes = itertools.accumulate(len(json.dumps(path)) + 1 for path in reversed(paths))
    record = _Record(paths=tuple(paths[sum(size > _MOST_BYTES for size in sizes) :]))
    await client.write(keys.deleted(rank), record.encode(), Expect.ANYTHING)
    return record.paths
