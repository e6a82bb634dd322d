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
from ckptsync.history.pending_work import PendingWork
from ckptsync.history.pointer_store import History
from ckptsync.history.publish import Publisher
from ckptsync.nodes.leftovers import clear_answers
from ckptsync.retention import pruning
from ckptsync.retention.policy import Policy
from ckptsync.stores.base import Conflict, Denied, NotFound
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.workspace import Workspace

_PAUSE_AFTER_CONFLICT: Final = 0.2


class Cleanup:
    def __init__(
        self,
        history: History,
        workspace: Workspace,
        policy: Policy,
        unfinished: Unfinished,
        changed: Pulse,
        under_way: Callable[[], Container[str]],
    ) -> None:
        """`under_way` gives the ids of the uploads that may yet commit."""
        self._unfinished = unfinished
        self._under_way = under_way
        self._history = history
        self._workspace = workspace
        self._history = history
        self._client = history.client
        self._changed = changed
        self._publisher = Publisher(history)
        self._pruner = pruning.Pruner(history, policy, workspace.index)
        self._published: dict[str, str] = {}
        self._to_close: list[PendingWork] = []
        self._to_purge: list[PendingWork] = []
        self._incomplete: set[str] = set()
        self._settled: Run | None = None
        self._has_swept = False

    @property
    def is_idle(self) -> bool:
        return self._settled is self._history.run and not (self._to_close or self._to_purge or self._incomplete)

    async def take_stock(self, resumable: Collection[str]) -> list[PendingWork]:
        """Read what earlier writers left undone. Gives the records of the uploads that are ours to carry on."""
        found = await pending_work.read_all(self._client)
        run = self._history.run
        unsure = {entry.path for entry in run.newest_by_series.values()}
        ours: list[PendingWork] = []
        doomed: list[PendingWork] = []
        for pending in found:
            unsure.update(pending.publish)
            if pending.id in run.by_id or pending.publish:
                unsure.update([pending.save.path] if pending.save else [])
                self._to_close.append(pending)
            else:
                (ours if pending.id in resumable else doomed).append(pending)
        self._published = {path: entry.id for path, entry in run.newest_by_name.items() if path not in unsure}
        # If we are fenced already, the list may hold our successor's records.
        await self._history.refresh()
        await self.abandon([pending for pending in doomed if pending.save])
        for pending in doomed:
            # Now, because later one of our own uploads may be open at the same key.
            await each(pending.uploads, self._client.discard)
            if not pending.save:
                await pending_work.close(self._client, pending)
        return ours

    def committed(self, pending: PendingWork) -> None:
        self._to_close.append(pending)
        self._changed.fire()

    def republish(self, entry: Entry) -> None:
        """For one that lacks a mirrored key."""
        self._incomplete.add(entry.id)
        self._changed.fire()

    async def abandon(self, doomed: Collection[PendingWork]) -> None:
        await pruning.retire(self._history, doomed)
        self._to_purge.extend(doomed)
        self._changed.fire()

    async def keep_cleaning(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: not self.is_idle)
            try:
                await self._round()
            except (Conflict, NotFound):
                await asyncio.sleep(_PAUSE_AFTER_CONFLICT)
                await self._history.refresh()
            self._changed.fire()

    async def _round(self) -> None:
        run, closing, incomplete = self._history.run, list(self._to_close), set(self._incomplete)
        while self._to_purge:
            await self._client.runtime.outwait_cancelled()
            await pruning.purge(self._client, self._to_purge[0])
            self._to_purge.pop(0)
        newest_by_name = run.newest_by_name.values()
        outdated = [
            entry for entry in newest_by_name if self._published.get(entry.path) != entry.id or entry.id in incomplete
        ]
        try:
            for entry in sorted(outdated, key=lambda entry: entry.rank, reverse=True):
                try:
                    await self._publisher.checkpoint(run, entry, every_file=entry.id in incomplete)
                except Damaged as error:
                    if await self._history.still_lists(entry):
                        log.error("a stored checkpoint is damaged", checkpoint=entry.path, cause=str(error))
                self._published[entry.path] = entry.id
            await self._publisher.trainer_pointers(run)
        except Denied as error:
            log.error("checkpoints are safe, but their mirrored keys are out of date", cause=str(error))
            del self._to_close[: len(closing)]
        else:
            for pending in closing:
                await self._close(pending)
        # Once even for a single node, since a group may have had the run before it.
        if self._workspace.group.others or not self._has_swept:
            await clear_answers(self._history, self._under_way)
            self._has_swept = True
        await self._pruner.apply(run)
        self._incomplete -= incomplete
        self._settled = run

    async def _close(self, pending: PendingWork) -> None:
        if pending.save:
            await self._unfinished.clear(pending.save.path)
        await pending_work.close(self._client, pending)
        self._to_close.remove(pending)
