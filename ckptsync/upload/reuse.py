"""Finds, for a file of a new save, the file of the previous checkpoint that it may share blocks with."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Final

from ckptsync.base.paths import without_digits
from ckptsync.errors import Damaged
from ckptsync.format.blocks import Block, block_size_for, cut
from ckptsync.format.labels import Label
from ckptsync.format.manifest import Member
from ckptsync.format.pointer import Entry
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import MIN_PART_SIZE
from ckptsync.transfer.jobs import Source
from ckptsync.transfer.mover import Mover
from ckptsync.transfer.reuse import Basis, sample

_SAVES_REMEMBERED: Final = 4


class _LargeFiles:
    """One node's files of one save, those of more than a block, by whatever may be the same in the next save."""

    def __init__(self, save_path: str, members: Iterable[Member], before: "_LargeFiles | None") -> None:
        large = [member for member in members if member.size > MIN_PART_SIZE]
        self.pattern = without_digits(save_path)
        self._by_name = {member.path.removeprefix(save_path): member for member in large}
        self._by_pattern = {without_digits(member.path): member for member in large}
        self._by_size = {member.size: member for member in large}
        self.paths_that_shared: set[str] = set()
        """Those that had a block of the save before. The next save will probably have some of theirs."""
        for member in large:
            old = before.like(save_path, member.path, member.size) if before else None
            if old and any(map(str.__eq__, old.hashes[1:-1], member.hashes[1:])):
                self.paths_that_shared.add(member.path)

    def like(self, save_path: str, path: str, size: int) -> Member | None:
        named = self._by_name.get(path.removeprefix(save_path)) or self._by_pattern.get(without_digits(path))
        return named or self._by_size.get(size)


class Bases:
    def __init__(self, history: History, mover: Mover, rank: int, *, is_on: bool) -> None:
        self._is_on = is_on
        self._history = history
        self._mover = mover
        self._rank = rank
        self._saves: dict[str, _LargeFiles] = {}
        self._turn = asyncio.Lock()

    def remember(self, save_id: str, save_path: str, members: Iterable[Member]) -> None:
        own = (member for member in members if member.node == self._rank)
        self._saves.pop(save_id, None)
        earlier = list(reversed(self._saves.values()))
        before = max(earlier, key=lambda each: each.pattern == without_digits(save_path), default=None)
        self._saves[save_id] = _LargeFiles(save_path, own, before)
        if len(self._saves) > _SAVES_REMEMBERED:
            del self._saves[next(iter(self._saves))]

    async def find(self, series: str, save_path: str, path: str, source: Source, block_size: int = 0) -> Basis | None:
        """None unless a sample of the blocks match: an upload that may copy costs more for each block that it sends.

        `block_size` is for a file that has yet to reach its size.
        """
        run, size = self._history.run, source.stamp.size
        entry = run.newest_by_series.get(series) or run.latest
        if not self._is_on or entry is None or size <= MIN_PART_SIZE:
            return None
        files = await self._files_of(entry)
        old = files.like(save_path, path, size) if files else None
        if (
            files is None
            or old is None
            or (old.block_size, old.algorithm) != ((block_size or block_size_for(size)), source.algorithm)
        ):
            return None
        blocks = sample(cut(size, old.block_size)[: len(old.hashes)])
        if old.path not in files.paths_that_shared and not await self._shares_any(source, blocks, old):
            return None
        for key in old.places(entry.id):
            seen = await self._history.client.stat(key)
            label = Label.of(seen.metadata if seen else {})
            # A mirrored key passes from save to save, and only the label says whose bytes it has now.
            if seen and (label.kind, label.save, label.node, seen.size) == ("checkpoint", entry.id, old.node, old.size):
                return Basis(key, seen, old.hashes)
        return None

    async def _shares_any(self, source: Source, blocks: Sequence[Block], old: Member) -> bool:
        hashes = await self._mover.hashes(source, blocks)
        return any(old.hashes[block.number - 1] == found for block, found in zip(blocks, hashes, strict=True))

    async def _files_of(self, entry: Entry) -> _LargeFiles | None:
        async with self._turn:
            # Were all nodes to read the manifest, the bytes would grow with their square.
            if entry.id not in self._saves and self._rank == 0:
                with suppress(Damaged):
                    self.remember(entry.id, entry.path, (await self._history.manifest(entry)).files)
            return self._saves.get(entry.id)
