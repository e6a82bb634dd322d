"""How a file is cut into blocks. A block is one hash, one part of an upload and one range of a download."""

import hashlib
from collections.abc import Sequence
from typing import Final, NamedTuple

from ckptsync.stores.base import MAX_PARTS, MIN_PART_SIZE

MAX_FILE_SIZE: Final = 5 << 40


class Block(NamedTuple):
    number: int
    """From 1."""
    offset: int
    length: int


def block_size_for(size: int) -> int:
    block_size = MIN_PART_SIZE
    while block_size * MAX_PARTS < size:
        block_size *= 2
    return block_size


def cut(size: int, block_size: int | None = None) -> list[Block]:
    """An empty file is one empty block."""
    step = block_size or block_size_for(size)
    return [Block(n, offset, min(step, size - offset)) for n, offset in enumerate(range(0, size or 1, step), 1)]


def digest_of(hashes: Sequence[str]) -> str:
    """One hash for a whole file. For a file of one block it is the file's plain SHA-256."""
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
