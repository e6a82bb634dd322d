"""Turns each scan into the backlog: admits finished saves, rations pins, and accounts for every loss."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Final

from ckptsync.base import paths
from ckptsync.base.log import log
from ckptsync.base.progress import SkipReason
from ckptsync.base.tasks import Pulse
from ckptsync.detect.model import Save, TrainerPointer
from ckptsync.disk.scan import Scan, has_moved
from ckptsync.errors import cause_of
from ckptsync.format.pointer import Entry, PointerRef
from ckptsync.format.run import Run
from ckptsync.history.ordering import lowest_first
from ckptsync.history.repository import Repository
from ckptsync.settings import SyncSettings
from ckptsync.transfer.jobs import Source
from ckptsync.upload.awaited import Awaited
from ckptsync.upload.backlog import Backlog, Waiting, is_ahead
from ckptsync.upload.footprint import Footprint
from ckptsync.upload.losses import EXPLANATIONS, Loss, Losses
from ckptsync.upload.pins import Pin, Pins
from ckptsync.upload.placing import Placer
from ckptsync.upload.timings import Timings
from ckptsync.workspace.index import signature
from ckptsync.workspace.state import EpochRecord
from ckptsync.workspace.workspace import ScanResult, Workspace

_PAUSE_AFTER_TROUBLE: Final = 10.0


class Admission:
    def __init__(
        self,
        repo: Repository,
        workspace: Workspace,
        settings: SyncSettings,
        record: EpochRecord,
        changed: Pulse,
        rescan: asyncio.Event,
    ) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._runtime = repo.runtime
        self._changed = changed
        self._rescan = rescan
        self._budget = self._measured = 0
        self.affordable: set[Waiting] = set()
        self.unpinning: list[Pin] = []
        self._committed: dict[str, str] = {}
        self._given_up: dict[str, Waiting] = {}
        self._scan: Scan | None = None
        self.whole_scan: Scan | None = None
        self.scans_begun = self.scans_done = 0
        self.pins = Pins(
            self._runtime.disk, workspace.root, workspace.state.pins, settings.pin_budget, workspace.comparer.own_links
        )
        self._footprint = Footprint()
        self.backlog = Backlog()
        self.awaited = Awaited(repo.history, self.backlog)
        self._placer = Placer(repo.history, workspace, self.backlog, record.inherited)
        self.timings = Timings()
        self.unfinished: dict[str, Save] = {}
        self.late_pointers: dict[tuple[str, str], TrainerPointer] = {}
        """By the id of the committed save that each has come to name, and its own path."""
        self.dropped: list[Waiting] = []
        """Gone from the backlog with no commit. What was stored of them is still to be cleared."""
        self._lost = Losses()
        self._skipped: list[Waiting] = []
        self._saves: tuple[Save, ...] = ()
        self._pointers: Collection[TrainerPointer] = ()

    async def update(self, scanned: ScanResult) -> None:
        measured = await self._runtime.offload(partial(self.pins.budget, self._returning(scanned)))
        # The scan and the free space are a moment apart, so it takes two readings to give a pin up.
        budget, self._measured = max(measured, self._measured), measured
        if measured < self._repo.progress.pinned_bytes <= budget:
            self._rescan.set()
        scan, on_disk, run = scanned.scan, set(), self._repo.history.run
        self._saves, self._pointers = scanned.detected.saves, scanned.detected.pointers
        unfinished = {save.path: save for save in scanned.detected.saves if save.state != "finished"}
        new = {}
        for save in (save for save in scanned.detected.saves if save.state == "finished"):
            # It may have been pruned in the moment since the scan.
            if self._workspace.index.is_pruned(save, scan, self._workspace.offered):
                continue
            if entry := self._workspace.index.entry_of(save, scan):
                self._record_late_pointers(save, entry)
                self._forget_skips_of(save.path)
            elif not self._is_done(save, name := signature(save, scan.nodes), run):
                new[name] = save
        self._placer.saw(scan, new, unfinished)
        waited = set(self.backlog)
        for name, save in lowest_first(new):
            waiting = self.backlog.get(name) or self._admit(save, scan, name)
            waiting.pointers |= {pointer.path: self._as_newest(pointer) for pointer in save.pointers}
            waiting.scan = scan
            on_disk.add(waiting)
        self._count_vanished(scanned, unfinished)
        arrived = on_disk - waited
        begun = (save for path, save in unfinished.items() if path not in self.unfinished)
        self.awaited.follow_renames(scan, [*begun, *(each.save for each in self.backlog if each in arrived)])
        self.timings.saw(scan, {path: last_change(save, scan) for path, save in unfinished.items()}, self.backlog)
        self._given_up = {path: waiting for path, waiting in self._given_up.items() if path in scan.nodes}
        self._scan, self.whole_scan, self._budget, self.unfinished = scan, scanned.whole, budget, unfinished
        busy = {path for path, save in unfinished.items() if self._is_under_way(save)}
        self.awaited.saw(scan, arrived, unfinished, busy)
        for waiting in self.backlog:
            # Or a clock that was set back would leave it waiting until the clock had caught up.
            waiting.needs_scan_after = min(waiting.needs_scan_after, self._runtime.now())
            waiting.retry_at = min(waiting.retry_at, self._runtime.now() + _PAUSE_AFTER_TROUBLE)
            waiting.is_on_disk = waiting in on_disk or waiting.is_unchanged_in(scan)
            if waiting.is_confirmed:
                waiting.scan = scan
            # Checked on a listing that was a moment out of date, and since then checked again.
            if waiting not in on_disk and waiting.is_on_disk and not waiting.is_confirmed and not waiting.is_pinning:
                self._remove(waiting)
                self.awaited.replaced(waiting)
        self.ration()

    def _returning(self, scanned: ScanResult) -> int:
        """Bytes that count as free. Or a copy would shrink the budget that allowed it, and be made again for ever."""
        # By this scan, not the last: a save that the trainer has just deleted is the one that its pin is for.
        held = sum(w.pin.copied if w.is_unchanged_in(scanned.scan) else w.size for w in self.backlog if w.pin)
        nodes, saves = scanned.scan.nodes, (*scanned.detected.saves, *scanned.detected.remains, *scanned.pruned)
        sizes = [sum(nodes[path].size for path in save.files) for save in saves]
        temporary = sum(node.size for node in scanned.scan.excluded.values())
        return held + self._footprint.passing(sum(sizes) + temporary, max([0, *sizes, *(w.size for w in self.backlog)]))

    def _is_done(self, save: Save, name: str, run: Run) -> bool:
        """Not if it has left the destination since: somebody deleted it, or a link has come to need it."""
        if self._workspace.group.rank == 0 and save.path not in self._given_up and save.path not in run.newest_by_name:
            self._committed.pop(save.path, None)
        return name == self._committed.get(save.path)

    def _forget_skips_of(self, path: str) -> None:
        """For a name whose files on disk are stored. What was skipped under it was an earlier state, or a touch."""
        if self._skipped:
            self._skipped = [each for each in self._skipped if each.save.path != path]
            self._lost.forget(path)
            self.awaited.losses.forget(path)

    def is_waiting(self, path: str) -> bool:
        return any(each.save.path == path for each in self.backlog)

    def may_yet_commit(self, name: str) -> bool:
        """By a save's signature."""
        assert self._scan is not None
        on_disk = (signature(save, self._scan.nodes) for save in self.unfinished.values())
        return self.backlog.get(name) is not None or name in on_disk

    def store_again(self, entry: Entry) -> bool:
        """For a commit that is damaged. False if its files have left this disk."""
        if self._scan is None or not self._workspace.index.is_unchanged(entry, self._scan):
            return False
        log.error("a stored checkpoint is damaged; storing it again", checkpoint=entry.path)
        self._workspace.index.forget(entry)
        self._committed.pop(entry.path, None)
        self._rescan.set()
        return True

    def record_again(self, entry: Entry, path: str) -> None:
        """For a trainer pointer whose stored state is gone."""
        for pointer in (pointer for save in self._saves if save.path == entry.path for pointer in save.pointers):
            if pointer.path == path:
                log.error("a trainer pointer was deleted from the destination; sending it again", path=path)
                self.late_pointers[entry.id, path] = pointer
                self._changed.fire()

    def skipped_since(self) -> float | None:
        """When the oldest save was finished that was skipped, and that no commit has made up for."""
        self._skipped = [each for each in self._skipped if is_ahead(each, self._repo.history.run)]
        return min((each.seen_at for each in self._skipped), default=None)

    def losses(self, *, everything: bool) -> list[Loss]:
        """The skipped saves that no commit has made up for: all, or those that somebody has asked about."""
        losses = self._lost if everything else self.awaited.losses
        return [loss for loss in losses if is_ahead(loss.waiting, self._repo.history.run)]

    async def fresh_scan(self) -> None:
        """Returns after a scan that began after the call."""
        begun = self.scans_begun
        self._rescan.set()
        await self._changed.until(lambda: self.scans_done > begun)

    def offered(self, offered: Mapping[str, bool]) -> None:
        if offered.items() - self._workspace.offered.items():
            self._rescan.set()
        self._workspace.offered = offered

    def sources(self, waiting: Waiting) -> Mapping[str, Source]:
        return waiting.pin.sources if waiting.pin else self.pins.unpinned(waiting.nodes)

    @property
    def scan(self) -> Scan | None:
        return self._scan

    def is_reused_name(self, path: str) -> bool:
        return not any(map(str.isdigit, paths.name(path))) or self.pins.was_overwritten(path)

    def is_reused(self, waiting: Waiting) -> bool:
        path = waiting.save.path
        if path in self._repo.history.run.newest_by_name or self.is_reused_name(path):
            return True
        return any(o.save.path == path for o in self.backlog if o is not waiting)

    def is_overwritten(self, waiting: Waiting) -> bool:
        assert self._scan is not None
        files = ((self._scan.nodes.get(path), node) for path, node in waiting.nodes.items() if node.kind == "file")
        return any(found and found.stamp != node.stamp for found, node in files)

    def give_up(self, waiting: Waiting, reason: SkipReason) -> None:
        """Skip a save, though it may still be on disk."""
        self._committed[waiting.save.path] = waiting.signature
        self._given_up[waiting.save.path] = waiting
        self.skip(waiting, reason)
        self.ration()

    def reconsider(self, wanted: Callable[[Save], bool]) -> None:
        for path in [path for path, waiting in self._given_up.items() if wanted(waiting.save)]:
            if self._committed.get(path) == self._given_up.pop(path).signature:
                del self._committed[path]

    def await_all(self, *, and_under_way: bool) -> None:
        self.awaited.add(self.unfinished.values() if and_under_way else (), self._lost)

    @property
    def is_expecting_any(self) -> bool:
        return any(map(self._is_under_way, self.unfinished.values()))

    def is_expecting(self) -> bool:
        """Whether a save that somebody waits for is still being written, or lacks only its settle time."""
        return any(self.awaited.is_owed(save) and self._is_under_way(save) for save in self.unfinished.values())

    def done(self, waiting: Waiting, *, committed: bool = True) -> None:
        """It is not `committed` if it turned out to be stored already."""
        self._committed[waiting.save.path] = waiting.signature
        self._remove(waiting, committed=committed)
        self._rescan.set()
        self.ration()

    def spoiled(self, waiting: Waiting) -> None:
        """Its files changed under the pin. The next scan tells whether it is lost or only needs a new pin."""
        self.unpin(waiting)
        waiting.is_confirmed, waiting.needs_scan_after = False, self._runtime.now()
        self._rescan.set()

    def troubled(self, waiting: Waiting, error: Exception) -> None:
        if waiting.trouble != cause_of(error):
            log.error("a checkpoint is NOT safe", checkpoint=waiting.save.path, cause=cause_of(error))
        waiting.trouble, waiting.retry_at = cause_of(error), self._runtime.now() + _PAUSE_AFTER_TROUBLE
        self._changed.fire()

    def _admit(self, save: Save, scan: Scan, name: str) -> Waiting:
        nodes = {path: scan.nodes[path] for path in save.files}
        has_waited = self._placer.has_placed(save)
        waiting = Waiting(save, nodes, name, self._placer.order_of(save, name, scan), scan.at, scan)
        self._placer.check_step(waiting, has_waited=has_waited)
        self.timings.admitted(waiting, self._repo.history.run, is_first_scan=self._scan is None)
        self.backlog.add(waiting)
        return waiting

    def _record_late_pointers(self, save: Save, entry: Entry) -> None:
        recorded = {ref.path: ref.mtime_ns for ref in entry.pointers}
        for pointer in save.pointers:
            if pointer.path not in recorded or pointer.mtime_ns > recorded[pointer.path]:
                self.late_pointers[entry.id, pointer.path] = self._as_newest(pointer)

    def _as_newest(self, pointer: TrainerPointer) -> TrainerPointer:
        """A restore takes the state with the last mtime. After a clock was set back, that would name an older save."""
        if pointer not in self._pointers:  # It is a state that the pointer once had.
            return pointer
        run = self._repo.history.run
        newest_by_series = (newest for newest in run.newest_by_series.values() if newest.order[0] == run.pointer.epoch)
        states: list[PointerRef | TrainerPointer] = [
            *(ref for newest in newest_by_series if newest.path not in pointer.names for ref in newest.pointers),
            *(
                state
                for each in self.backlog
                if each.save.path not in pointer.names
                for state in each.pointers.values()
            ),
        ]
        last_ns = max((state.mtime_ns for state in states if state.path == pointer.path), default=pointer.mtime_ns)
        return replace(pointer, mtime_ns=last_ns + 1) if last_ns > pointer.mtime_ns else pointer

    def _count_vanished(self, scanned: ScanResult, unfinished: dict[str, Save]) -> None:
        for path, save in self.unfinished.items():
            if save.state == "settling" and path != "." and path not in scanned.scan.nodes:
                assert self._scan is not None
                found = (scanned.scan.nodes[file] for each in scanned.detected.saves for file in each.files)
                if not has_moved(map(self._scan.nodes.__getitem__, save.files), found):
                    self._count_skip(path, "never_finished")
        for path, save in unfinished.items():
            before = self.unfinished.get(path)
            if save.state == "unreadable" and (before is None or before.state != "unreadable"):
                log.error("a checkpoint is NOT safe", checkpoint=path, cause=save.reason)

    def _is_under_way(self, save: Save) -> bool:
        assert self._scan is not None
        if save.state != "unfinished":
            return save.state == "settling"
        return self._scan.at - last_change(save, self._scan) < self._workspace.settle

    def ration(self) -> None:
        """Give the pin budget to the saves that go first. One with no pin lasts as long as the trainer leaves it."""
        left, in_flight = self._budget, self.backlog.in_flight
        self.affordable = set()
        for waiting in sorted(self.backlog.by_priority(self._repo.history.run), key=lambda each: each is not in_flight):
            # An upload that began with no pin never gets one, and must not keep the next save from having it.
            if waiting.size <= left and (waiting.pin or waiting is not in_flight):
                left -= waiting.size
                self.affordable.add(waiting)
            else:
                self.unpin(waiting)
            if not (waiting.is_on_disk or waiting.pin or waiting.is_pinning or waiting is in_flight):
                self.skip(waiting, self._why_gone(waiting))
        self._repo.progress.pinned_bytes = sum(waiting.size for waiting in self.backlog if waiting.pin)
        self._changed.fire()

    def _why_gone(self, waiting: Waiting) -> SkipReason:
        if self.is_overwritten(waiting):
            self.pins.saw_overwritten(waiting.save.path)
            return "overwritten"
        return "deleted" if waiting in self.affordable else "pin_budget"

    def skip(self, waiting: Waiting, reason: SkipReason) -> None:
        loss = Loss(waiting, EXPLANATIONS[reason])
        self._remove(waiting)
        self._count_skip(waiting.save.path, reason)
        self._skipped.append(waiting)
        self._lost.add(loss)
        self.awaited.skipped(loss)
        if reason == "overwritten":
            self.awaited.replaced(waiting)

    def _count_skip(self, path: str, reason: SkipReason) -> None:
        self._repo.progress.skipped[reason] += 1
        log.warning("skipped a checkpoint", checkpoint=path, reason=reason, cause=EXPLANATIONS[reason])

    def _remove(self, waiting: Waiting, *, committed: bool = False) -> None:
        self.backlog.remove(waiting)
        self.unpin(waiting)
        if not committed:
            self.dropped.append(waiting)

    def unpin(self, waiting: Waiting) -> None:
        if waiting.pin is not None:
            self.unpinning.append(waiting.pin)
            waiting.pin = None
            self._changed.fire()


def last_change(save: Save, scan: Scan) -> float:
    """When the trainer last touched it. A temporary file inside it counts."""
    inside = [node for path, node in scan.excluded.items() if path.startswith(f"{save.path}/")]
    return max((node.changed_at for node in (*inside, *(scan.nodes[path] for path in save.files))), default=0.0)
