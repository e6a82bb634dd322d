"""Notices a trainer that has hung, by its writing nothing."""

import asyncio
from typing import Final

from ckptsync.disk.scanner import Scanner
from ckptsync.transfer.client import StoreClient

_LOOKS: Final = 8


async def until_stalled(client: StoreClient, root: str, timeout: float) -> None:
    """Counts looks, not seconds: a job that was suspended for an hour has not hung."""
    # Not the watcher's scanner: an excluded log and a temporary directory are signs of life too.
    scanner = Scanner(client.runtime.disk, root, lambda path: False)

    def scan() -> object:
        return {path: node.stamp for path, node in scanner.scan(client.runtime.now()).nodes.items()}

    last, unchanged = await client.runtime.offload(scan), 0
    while unchanged < _LOOKS:
        await asyncio.sleep(timeout / _LOOKS)
        found = await client.runtime.offload(scan)
        last, unchanged = found, unchanged + 1 if found == last else 0
