"""One file's upload in parts, begun before the file is finished. It never makes an object: only a commit does."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from ckptsync.base.tasks import each
from ckptsync.disk.scan import Stamp
from ckptsync.format.blocks import Block, block_size_for, cut
from ckptsync.format.labels import Label
from ckptsync.history import pending_work
from ckptsync.history.repository import Repository
from ckptsync.stores.base import MIN_PART_SIZE, Expect, StoreError
from ckptsync.transfer import jobs
from ckptsync.transfer.jobs import Source, SourceChanged
from ckptsync.transfer.journal import Journal
from ckptsync.transfer.mover import Upload
from ckptsync.upload.early.guess import Growing
from ckptsync.upload.early.records import new_record
from ckptsync.upload.reuse import Bases
from ckptsync.workspace.workspace import Workspace


class Stream:
    def __init__(
        self, repo: Repository, workspace: Workspace, bases: Bases, save_id: str, key: str, file: Growing, written: int
    ) -> None:
        self._repo = repo
        self._root = workspace.root
        self._client = repo.client
        self.save_id = save_id
        self.key = key
        self.block_size = file.block_size
        self._pending = new_record(repo.history, key)
        self._upload: str | None = None
        # Another node than 0 tells its files apart by their mtimes, and this one has yet to get its last.
        self._mark = -int(repo.runtime.token()[:15], 16) if workspace.group.rank else None
        label = Label("checkpoint", save=save_id, node=workspace.group.rank, mtime_ns=self._mark).metadata()
        self._plan = Upload(self._source(file.path, written), key, Expect.ABSENT, label)
        self._opening = asyncio.create_task(self._open(file, bases))
        self._sending: dict[int, asyncio.Task[None]] = {}
        self._written = 0
        self._is_refused = self._is_handed_over = False
        self.sent: dict[int, tuple[str, str]] = {}
        """Each part's hash and receipt, by its number."""

    def _source(self, path: str, written: int) -> Source:
        tap = jobs.prepare_to_scan if self._repo.scans else None
        stamp = Stamp(written - written % self.block_size, 0)
        return Source(f"{self._root}/{path}", stamp, may_grow=True, algorithm=self._repo.algorithm, tap=tap)

    async def _open(self, file: Growing, bases: Bases) -> None:
        with suppress(StoreError, SourceChanged, OSError):
            basis = await bases.find(file.series, file.save, file.final, self._plan.source, self.block_size)
            self._plan = replace(self._plan, basis=basis)
        with suppress(StoreError):  # The commit will meet the same refusal, and report it.
            await pending_work.write(self._client, self._pending)
            self._upload = await self._repo.mover.begin(self._plan)

    def feed(self, path: str, written: int, room: int) -> None:
        """Begin to send up to `room` more of the whole blocks among the file's first `written` bytes."""
        if written < self._written:
            self.sent.clear()  # The trainer has begun the file again.
        self._written = written
        if self._upload is None or self._is_refused or self._is_handed_over:
            return
        source = self._source(path, written)
        numbers = (n for n in range(1, written // self.block_size + 1) if n not in self.sent and n not in self._sending)
        for _, number in zip(range(room), numbers, strict=False):
            block = Block(number, (number - 1) * self.block_size, self.block_size)
            self._sending[number] = asyncio.create_task(self._send(source, block, self._upload))

    @property
    def in_flight(self) -> int:
        return len(self._sending)

    async def _send(self, source: Source, block: Block, upload: str) -> None:
        try:
            self.sent[block.number] = await self._repo.mover.send_block(
                replace(self._plan, source=source), upload, block
            )
        except SourceChanged:
            pass
        except (StoreError, OSError):
            self._is_refused = True
        finally:
            del self._sending[block.number]

    async def hand_over(self, source: Source, journal: Journal) -> bool:
        """Give the commit the parts that the finished file still matches. False if this upload is of no use to it."""
        self._is_handed_over = True  # Even if this is cut short: a new part would replace one that the journal has.
        await asyncio.wait([self._opening])
        size, upload = source.stamp.size, self._upload
        if upload is None or self._is_refused or size <= MIN_PART_SIZE or block_size_for(size) != self.block_size:
            return False
        if self._mark is not None:
            journal.marked(self.key, self._mark)
        journal.began(self.key, upload)

        async def keep_if_unchanged(block: Block) -> None:
            # Not while a part is on its way, or it could land on top of the right one.
            if sending := self._sending.get(block.number):
                await asyncio.wait([sending])
            sent = self.sent.get(block.number)
            if sent and await self._repo.mover.hash_at_once(source, block) == sent[0]:
                journal.sent(self.key, upload, block.number, *sent)

        await each(cut(size), keep_if_unchanged, self._repo.link.slots)
        return True

    def cancel(self) -> None:
        for task in (self._opening, *self._sending.values()):
            task.cancel()

    async def discard(self) -> None:
        await asyncio.wait([self._opening])
        self.cancel()
        await asyncio.gather(*self._sending.values(), return_exceptions=True)
        await self._repo.runtime.outwait_cancelled()
        await self._client.discard(self.key)
        await self.close()

    async def close(self) -> None:
        """Once its parts are gone, or a commit's own record covers them."""
        await pending_work.close(self._client, self._pending)
