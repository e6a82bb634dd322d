"""An object already in the store, from which the server can copy the blocks that a new file shares with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ckptsync.format.blocks import Block
from ckptsync.stores.base import Stat

_FAILURES_BORNE: Final = 3
_MOST_SAMPLES: Final = 8
_BLOCKS_A_SAMPLE: Final = 8


@dataclass
class Basis:
    key: str
    seen: Stat
    """The version that is known to have `hashes`. A copy is made only on condition of it."""
    hashes: Sequence[str]
    """Of its blocks, which are of the new file's block size."""
    failures: int = 0

    def hash_of(self, block: Block) -> str | None:
        """None if it has no such block, or the store has turned out unable to copy."""
        is_usable = self.failures < _FAILURES_BORNE and block.number <= len(self.hashes)
        return self.hashes[block.number - 1] if is_usable else None


def sample(blocks: Sequence[Block], at_least: int = 1) -> list[Block]:
    """A few, evenly spread. Not the first, which holds a header, nor the last, which holds an index."""
    count = min(len(blocks), _MOST_SAMPLES, max(1, at_least, len(blocks) // _BLOCKS_A_SAMPLE))
    return [blocks[len(blocks) * (2 * n + 1) // (2 * count)] for n in range(count)]
