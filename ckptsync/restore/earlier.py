"""Fills a staged file with the blocks that it shares with an earlier save on this disk, so that they are not fetched.

Only a guess: the fetch that follows keeps a block by its hash alone.
"""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Final

from ckptsync.base.paths import without_digits
from ckptsync.base.tasks import each
from ckptsync.disk.scan import Node
from ckptsync.format.blocks import Block
from ckptsync.format.manifest import Member
from ckptsync.restore.target import Target
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.mover import Mover
from ckptsync.transfer.reuse import sample
from ckptsync.transfer.runtime import Runtime

_MOST_TRIED: Final = 2
_SAMPLES_IN_ALL: Final = 64


class EarlierSaves:
    def __init__(self, runtime: Runtime, mover: Mover, target: Target, save: str, missing: Sequence[Member]) -> None:
        self._runtime = runtime
        self._mover = mover
        self._target = target
        self._save = save
        self._least_samples = _SAMPLES_IN_ALL // max(1, sum(map(_is_large, missing)))
        self._alike = cache(self._newest_alike)
        self._names = cache(target.names_found)

    async def copy_blocks(self, member: Member, staged: str) -> None:
        if not _is_large(member):
            return
        for path, node in await self._runtime.offload(partial(self._candidates, member)):
            source = Source(path, node.stamp, may_grow=True, algorithm=member.algorithm)
            blocks = [block for block in member.blocks if block.offset + block.length <= node.size]
            with suppress(SourceChanged, OSError):
                if blocks and await self._shares_any(source, blocks, member):
                    copy = partial(self._mover.copy_block, source, member.hashes, staged)
                    await each(blocks, copy, self._mover.width)
                    return

    async def _shares_any(self, source: Source, blocks: Sequence[Block], member: Member) -> bool:
        """By a sample, or one that shares nothing would be read whole, from a disk that may be the slower."""
        sampled = sample(blocks, self._least_samples)
        hashes = await self._mover.hashes(source, sampled)
        return any(member.hashes[block.number - 1] == found for block, found in zip(sampled, hashes, strict=True))

    def _candidates(self, member: Member) -> list[tuple[str, Node]]:
        found = chain.from_iterable(map(self._target.found, (member.path, *self._renumbered(member.path))))
        files = [(place, node) for place, node in found if node.kind == "file"]
        # The newest may be a save that was cut short, and would give only its first blocks.
        return sorted(files, key=lambda file: file[1].size < member.size)[:_MOST_TRIED]

    def _renumbered(self, path: str) -> Iterator[str]:
        """The same path in another save: with other digits in one name, which is not a name inside the checkpoint."""
        names = path.split("/")
        outer = self._save.count("/") + 1 if path.startswith(f"{self._save}/") else len(names)
        for depth in reversed(range(outer)):
            for other in self._alike("/".join(names[: depth + 1])):
                yield "/".join([other, *names[depth + 1 :]])

    def _newest_alike(self, path: str) -> list[str]:
        directory, name = posixpath.split(path)
        pattern, times = without_digits(name), {}
        for other in sorted(self._names(directory) - {name}) if pattern != name else ():
            if without_digits(other) == pattern:
                for _, node in self._target.found(sibling := posixpath.join(directory, other)):
                    times[sibling] = node.mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)[:_MOST_TRIED]


def _is_large(member: Member) -> bool:
    return member.size >= MIN_PART_SIZE // 8
