"""What follows a commit, off its path: publishing, retention, and clearing up after uploads that never committed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Container
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, each, steady_now, wait_at_most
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
from ckptsync.stores.base import Conflict, NotFound, StoreError
from ckptsync.transfer.client import GaveUp, chore
from ckptsync.upload.early.records import is_another_nodes
from ckptsync.upload.unfinished import Unfinished
from ckptsync.workspace.workspace import Workspace

_PAUSE_AFTER_CONFLICT: Final = 0.2
_CONFLICTS_BORNE: Final = 20
_FIRST_PAUSE_AFTER_FAILURE: Final = 15.0
_LONGEST_PAUSE_AFTER_FAILURE: Final = 600.0
_STALE_MIRROR: Final = "checkpoints are safe, but their mirrored keys are out of date"


class Cleanup:
    """A chore that fails is reported and tried again later. It holds up neither the other chores nor a verdict."""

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
        self._asked = self._served = 0
        self._failed: set[str] = set()
        """Until `_retry_at`, a save's chore that is named here is left out, or it would slow every round."""
        self._retry_at, self._pause = 0.0, _FIRST_PAUSE_AFTER_FAILURE
        self._conflicts: Counter[str] = Counter()

    @property
    def is_idle(self) -> bool:
        return self._settled is self._history.run and self._served == self._asked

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
            elif not is_another_nodes(self._history, pending):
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
        self._ask()

    def republish(self, entry: Entry) -> None:
        """For one that lacks a mirrored key."""
        self._incomplete.add(entry.id)
        self._ask()

    async def abandon(self, doomed: Collection[PendingWork]) -> None:
        await pruning.retire(self._history, doomed)
        self._to_purge.extend(doomed)
        self._ask()

    def _ask(self) -> None:
        self._asked += 1
        self._changed.fire()

    async def keep_cleaning(self) -> NoReturn:
        while True:
            pause = self._retry_at - steady_now() if self._failed else None
            await wait_at_most(pause, self._changed.until(lambda: not self.is_idle))
            if not self._failed:
                self._pause = _FIRST_PAUSE_AFTER_FAILURE
            elif steady_now() >= self._retry_at:
                self._failed.clear()
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_AFTER_FAILURE)
            self._asked += 1
            try:
                await self._round()
            except (Conflict, NotFound):
                await asyncio.sleep(_PAUSE_AFTER_CONFLICT)
                await self._history.refresh()
            self._changed.fire()

    async def _round(self) -> None:
        run, closing, asked = self._history.run, list(self._to_close), self._asked
        with chore():
            for pending in [pending for pending in self._to_purge if pending.id not in self._failed]:
                await self._client.runtime.outwait_cancelled()
                purging = pruning.purge(self._client, pending)
                if await self._try(pending.id, purging, "what an abandoned upload left is not yet deleted"):
                    self._to_purge.remove(pending)
            unpublished = await self._publish(run)
            if await self._try("pointers", self._publisher.trainer_pointers(run, unpublished), _STALE_MIRROR):
                for pending in closing:
                    if unpublished.isdisjoint([*pending.publish, *([pending.save.path] if pending.save else [])]):
                        await self._close(pending)
        # Once even for a single node, since a group may have had the run before it.
        if self._workspace.group.others or not self._has_swept:
            await clear_answers(self._history, self._under_way)
            self._has_swept = True
        await self._try("pruning", self._pruner.apply(run), "pruned checkpoints are not yet deleted")
        self._settled, self._served = run, asked

    async def _publish(self, run: Run) -> set[str]:
        """Gives the names whose mirrored keys stay out of date."""
        incomplete = set(self._incomplete)
        outdated = [
            entry
            for entry in run.newest_by_name.values()
            if self._published.get(entry.path) != entry.id or entry.id in incomplete
        ]
        failed: dict[str, str] = {}
        for entry in sorted(outdated, key=lambda entry: entry.rank, reverse=True):
            if entry.id not in self._failed and await self._try(
                entry.id, self._publish_one(run, entry, entry.id in incomplete), _STALE_MIRROR
            ):
                self._published[entry.path] = entry.id
            else:
                failed[entry.path] = entry.id
        self._incomplete -= incomplete.difference(failed.values())
        return set(failed)

    async def _publish_one(self, run: Run, entry: Entry, every_file: bool) -> None:
        try:
            await self._publisher.checkpoint(run, entry, every_file=every_file)
        except Damaged as error:
            if await self._history.still_lists(entry):
                log.error("a stored checkpoint is damaged", checkpoint=entry.path, cause=str(error))

    async def _try(self, name: str, work: Awaitable[None], harm: str) -> bool:
        """Raises `Conflict` or `NotFound`, for a round on a newer pointer, unless that has stopped helping."""
        try:
            await work
        except GaveUp:
            raise
        except StoreError as error:
            if isinstance(error, Conflict | NotFound):
                self._conflicts[name] += 1
                if self._conflicts[name] < _CONFLICTS_BORNE:
                    raise
            log.error(f"{harm}; this will be tried again", cause=str(error))
            if not self._failed:
                self._retry_at = steady_now() + self._pause
            self._failed.add(name)
            return False
        del self._conflicts[name]
        return True

    async def _close(self, pending: PendingWork) -> None:
        if pending.save:
            await self._unfinished.clear(pending.save.path)
        await pending_work.close(self._client, pending)
        self._to_close.remove(pending)
