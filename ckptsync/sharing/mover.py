"""Node 0's mover, on a filesystem that other nodes share. They carry bytes, and node 0 hashes every block itself.

So nothing rests on what another host sees of a file, and the health scan rides on node 0's hash as it always does.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

from ckptsync.base import paths
from ckptsync.base.tasks import race
from ckptsync.format.blocks import Block
from ckptsync.format.orders import LONGEST_BLOCK, Fetch, Send, Task
from ckptsync.history.repository import Repository
from ckptsync.sharing import loans
from ckptsync.sharing.crew import Crew, Work, is_worth_sharing
from ckptsync.stores.base import MAX_PARTS, MIN_PART_SIZE, UploadGone
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Mover, Upload
from ckptsync.workspace.workspace import Workspace

T = TypeVar("T")

_MOST_FILES_AT_ONCE: Final = 256


class SharingMover(Mover):
    def __init__(self, repo: Repository, workspace: Workspace) -> None:
        super().__init__(repo.client, repo.link, "checkpoint")
        self._runtime = repo.runtime
        self._root = workspace.root
        self._pins = f"{workspace.state.pins}/"
        self._nodes = len(workspace.group.sharing) + 1
        self._hashing = asyncio.Semaphore(repo.link.slots)
        self.crew = Crew(repo, workspace)

    @property
    def files_at_once(self) -> int:
        """Enough small shards to keep every node at work."""
        shared = min(_MOST_FILES_AT_ONCE, 2 * max(16, self.width) * self._nodes)
        return max(self.width, shared if self._is_large else 0)

    @property
    def _is_large(self) -> bool:
        transfer = self._client.progress.transfer
        return transfer is not None and is_worth_sharing(transfer.size)

    async def _send_parts(self, upload: Upload, begun: str, blocks: Sequence[Block], journal: Journal) -> None:
        if (path := upload.path) is None or not self._is_large or not paths.is_inside(begun):
            return await super()._send_parts(upload, begun, blocks, journal)
        pinned = upload.source.path.startswith(self._pins)
        pin = upload.source.path.removeprefix(self._pins) if pinned else None

        async def do(block: Block) -> None:
            journal.sent(upload.key, begun, block.number, *await self.send_block(upload, begun, block))

        async def task_for(block: Block) -> Task | None:
            async with self._hashing:
                digest = await self.hash_at_once(upload.source, block)
            if copied := await self._copy_block(upload, begun, block, digest):
                journal.sent(upload.key, begun, block.number, *copied)
                return None
            return Send(**block._asdict(), digest=digest, path=path, pin=pin, key=upload.key, upload=begun)

        async def accept(task: Task, receipt: str) -> bool:
            if receipt:
                journal.sent(upload.key, begun, task.number, task.digest, receipt)
                self._advance(task.length)
            return bool(receipt)

        spreading = self.crew.spread(blocks, Work(do, task_for, accept))
        if self._client.location.scheme != "file":
            return await spreading
        # A directory locks a part while it is written, so a node that is frozen there would hold the upload for ever.
        await race(spreading, self.crew.until_stuck(begun))
        if not await self.crew.has_let_go(begun):
            raise UploadGone(f"a node that does not answer may hold a part of {upload.key!r}")
        return None

    async def _fetch_blocks(
        self, places: list[str], blocks: Sequence[Block], hashes: Sequence[str] | None, path: str | None
    ) -> list[str]:
        # To lend a small file and read it back would cost node 0 about as much as to fetch it.
        if not (
            path and hashes and self._is_large and blocks[0].length >= MIN_PART_SIZE // 8 and _fits(blocks, places)
        ):
            return await super()._fetch_blocks(places, blocks, hashes, path)
        disk, root = self._runtime.disk, self._root
        loan = await self._runtime.offload(partial(loans.lend, disk, root, path, self._runtime.token()))
        spoiled = await self._fill(loan, places, blocks, hashes)
        is_ours = await self.crew.has_let_go(loan)
        await self._runtime.offload(partial(loans.give_back if is_ours else loans.copy_back, disk, root, loan, path))
        if again := spoiled if is_ours else blocks:
            with suppress(FileNotFoundError):  # There was no room for the copy.
                await self._runtime.offload(partial(self._drop_cached, path, again))
            await super()._fetch_blocks(places, again, hashes, path)
        return list(hashes)

    async def _fill(self, loan: str, places: list[str], blocks: Sequence[Block], hashes: Sequence[str]) -> list[Block]:
        """Gives the blocks that a helper was asked for and did not deliver. It may have spoilt them since."""
        path = loans.place_of(self._root, loan)
        left = self._runtime.disk.node(path)
        undelivered = Counter[Block]()

        async def is_there(block: Block, size: int) -> bool:
            if size < block.offset + block.length:
                return False
            async with self._hashing:
                found = await self._holds(path, block, hashes[block.number - 1])
            self._advance(block.length * found)
            return found

        async def do(block: Block) -> None:
            if not await is_there(block, left.size if left else 0):
                await self.fetch_block(places, block, hashes[block.number - 1], path)

        async def task_for(block: Block) -> Task | None:
            if await is_there(block, left.size if left else 0):
                return None
            undelivered[block] += 1
            return Fetch(**block._asdict(), digest=hashes[block.number - 1], keys=tuple(places), loan=loan)

        async def accept(task: Task, receipt: str) -> bool:
            await self._runtime.offload(partial(self._drop_cached, path, [task.block]))
            if is_right := await is_there(task.block, task.offset + task.length):
                undelivered[task.block] -= 1
            return is_right

        await self.crew.spread(blocks, Work(do, task_for, accept))
        return list(+undelivered)

    def _drop_cached(self, path: str, blocks: Sequence[Block]) -> None:
        """This host may have read ahead into a hole that another has filled since."""
        for block in blocks:
            self._runtime.disk.drop_cached(path, block.offset, block.length)


def _fits(blocks: Sequence[Block], keys: Sequence[str]) -> bool:
    """Whether an order can say it. A manifest may have been written by other means."""
    return len(blocks) <= MAX_PARTS and blocks[0].length <= LONGEST_BLOCK and all(map(paths.is_inside, keys))


async def with_helpers(repo: Repository, workspace: Workspace, work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work`. Meanwhile, on node 0, large checkpoints move with the help of the nodes that share its directory."""
    if workspace.group.rank or not workspace.group.sharing:
        return await work()
    plain = repo.mover
    repo.mover = mover = SharingMover(repo, workspace)
    try:
        result: T = await race(work(), mover.crew.keep_going())
    finally:
        repo.mover = plain
    return result
