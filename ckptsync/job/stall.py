"""Notices a trainer that has hung, by its writing nothing."""

import asyncio
from typing import Final

from ckptsync.disk.scanner import Scanner
from ckptsync.transfer.client import Remote

_LOOKS: Final = 8


async def until_stalled(remote: Remote, root: str, timeout: float) -> None:
    """Counts looks, not seconds: a job that was suspended for an hour has not hung."""
    # Not the watcher's scanner: an excluded log and a temporary directory are signs of life too.
    scanner = Scanner(remote.world.disk, root, lambda path: False)

    def look() -> object:
        return {path: node.stamp for path, node in scanner.scan(remote.world.now()).nodes.items()}

    last, unchanged = await remote.world.offload(look), 0
    while unchanged < _LOOKS:
        await asyncio.sleep(timeout / _LOOKS)
        found = await remote.world.offload(look)
        last, unchanged = found, unchanged + 1 if found == last else 0
