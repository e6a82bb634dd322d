"""What follows a commit, off its path: publishing, retention, and clearing up after uploads that never committed."""

import asyncio
from collections.abc import Callable, Collection, Container
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, each
from ckptsync.errors import Damaged
from ckptsync.format.pointer import Entry
from ckptsync.format.run import Run
from ckptsync.history import pending_work
from ckptsync.history.pending_work import Note
from ckptsync.history.pointer_store import Ledger
from ckptsync.history.publish import Publisher
from ckptsync.nodes.leftovers import clear_answers
from ckptsync.retention import pruning
from ckptsync.retention.policy import Policy
from ckptsync.stores.base import Conflict, Denied, NotFound
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.workspace import Workspace

_PAUSE_AFTER_CONFLICT: Final = 0.2


class Housekeeper:
    def __init__(
        self,
        ledger: Ledger,
        workspace: Workspace,
        policy: Policy,
        unfinished: Unfinished,
        changed: Pulse,
        under_way: Callable[[], Container[str]],
    ) -> None:
        """`under_way` gives the ids of the uploads that may yet commit."""
        self._unfinished = unfinished
        self._under_way = under_way
        self._ledger = ledger
        self._workspace = workspace
        self._ledger = ledger
        self._remote = ledger.remote
        self._changed = changed
        self._publisher = Publisher(ledger)
        self._keeper = pruning.Keeper(ledger, policy, workspace.catalog)
        self._published: dict[str, str] = {}
        self._to_close: list[Note] = []
        self._to_purge: list[Note] = []
        self._incomplete: set[str] = set()
        self._settled: Run | None = None
        self._has_swept = False

    @property
    def is_idle(self) -> bool:
        return self._settled is self._ledger.run and not (self._to_close or self._to_purge or self._incomplete)

    async def take_stock(self, resumable: Collection[str]) -> list[Note]:
        """Read what earlier writers left undone. Gives the notes of the uploads that are ours to carry on."""
        found = await pending_work.read_all(self._remote)
        run = self._ledger.run
        unsure = {entry.path for entry in run.heads.values()}
        ours: list[Note] = []
        doomed: list[Note] = []
        for note in found:
            unsure.update(note.publish)
            if note.id in run.by_id or note.publish:
                unsure.update([note.save.path] if note.save else [])
                self._to_close.append(note)
            else:
                (ours if note.id in resumable else doomed).append(note)
        self._published = {path: entry.id for path, entry in run.owners.items() if path not in unsure}
        # If we are fenced already, the list may hold our successor's notes.
        await self._ledger.refresh()
        await self.abandon([note for note in doomed if note.save])
        for note in doomed:
            # Now, because later one of our own uploads may be open at the same key.
            await each(note.uploads, self._remote.discard)
            if not note.save:
                await pending_work.close(self._remote, note)
        return ours

    def committed(self, note: Note) -> None:
        self._to_close.append(note)
        self._changed.fire()

    def republish(self, entry: Entry) -> None:
        """For one that lacks a plain name."""
        self._incomplete.add(entry.id)
        self._changed.fire()

    async def abandon(self, doomed: Collection[Note]) -> None:
        await pruning.retire(self._ledger, doomed)
        self._to_purge.extend(doomed)
        self._changed.fire()

    async def keep_house(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: not self.is_idle)
            try:
                await self._round()
            except (Conflict, NotFound):
                await asyncio.sleep(_PAUSE_AFTER_CONFLICT)
                await self._ledger.refresh()
            self._changed.fire()

    async def _round(self) -> None:
        run, closing, incomplete = self._ledger.run, list(self._to_close), set(self._incomplete)
        while self._to_purge:
            await self._remote.world.outwait_cancelled()
            await pruning.purge(self._remote, self._to_purge[0])
            self._to_purge.pop(0)
        owners = run.owners.values()
        outdated = [entry for entry in owners if self._published.get(entry.path) != entry.id or entry.id in incomplete]
        try:
            for entry in sorted(outdated, key=lambda entry: entry.rank, reverse=True):
                try:
                    await self._publisher.checkpoint(run, entry, every_file=entry.id in incomplete)
                except Damaged as error:
                    if await self._ledger.still_lists(entry):
                        log.error("a stored checkpoint is damaged", checkpoint=entry.path, cause=str(error))
                self._published[entry.path] = entry.id
            await self._publisher.trainer_pointers(run)
        except Denied as error:
            log.error("checkpoints are safe, but their plain names are out of date", cause=str(error))
            del self._to_close[: len(closing)]
        else:
            for note in closing:
                await self._close(note)
        # Once even for a single node, since a group may have had the run before it.
        if self._workspace.group.others or not self._has_swept:
            await clear_answers(self._ledger, self._under_way)
            self._has_swept = True
        await self._keeper.apply(run)
        self._incomplete -= incomplete
        self._settled = run

    async def _close(self, note: Note) -> None:
        if note.save:
            await self._unfinished.clear(note.save.path)
        await pending_work.close(self._remote, note)
        self._to_close.remove(note)
