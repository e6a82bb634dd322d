"""One stored file as a seekable stream. It is fetched, and checked against its hashes, a block at a time."""

import errno
import io
import os
from collections.abc import Callable, Sequence
from typing import Any, Final

from ckptsync.format.blocks import Block
from ckptsync.format.manifest import Member

_MOST_BYTES_AT_ONCE: Final = 64 << 20
# A format's index and its data are read in turn, and the index may straddle two blocks.
_BLOCKS_KEPT: Final = 3


class BufferedRemoteFile(io.BufferedReader):
    def __init__(self, member: Member, fetch: Callable[[Sequence[Block]], list[bytes]]) -> None:
        super().__init__(RemoteFile(member, fetch))
        self.size = member.size
        """fsspec's helpers look for it."""


class RemoteFile(io.RawIOBase):
    def __init__(self, member: Member, fetch: Callable[[Sequence[Block]], list[bytes]]) -> None:
        self.name = member.path
        self._size = member.size
        self._block_size = member.block_size
        self._blocks = member.blocks
        self._fetch = fetch
        self._position = 0
        self._kept: dict[Block, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        end = min(self._size, start + len(view), start + _MOST_BYTES_AT_ONCE)
        if end <= start:
            return 0
        blocks = self._blocks[start // self._block_size : (end - 1) // self._block_size + 1]
        if missing := [block for block in blocks if block not in self._kept]:
            self._kept.update(zip(missing, self._fetch(missing), strict=True))
        for block in blocks:
            data = self._kept[block] = self._kept.pop(block)
            piece = memoryview(data)[self._position - block.offset : end - block.offset]
            view[self._position - start :][: len(piece)] = piece
            self._position += len(piece)
        self._kept = dict(list(self._kept.items())[-_BLOCKS_KEPT:])
        return end - start

    def readall(self) -> bytes:
        data = bytearray(max(0, self._size - self._position))
        rest = memoryview(data)
        while rest:
            rest = rest[self.readinto(rest) :]
        return bytes(data)

    def close(self) -> None:
        self._kept = {}
        super().close()
