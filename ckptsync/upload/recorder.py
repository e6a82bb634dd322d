"""Records restore points. A checkpoint is held back from `latest` until all of its save is finished and stored."""

import asyncio
import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, NoReturn

from ckptsync.base.log import log
from ckptsync.base.tasks import Pulse, each, steady_now, together
from ckptsync.detect.model import Detected, Ending, Save, TrainerPointer
from ckptsync.detect.runs import run_of
from ckptsync.format import keys
from ckptsync.format.pointer import Entry, Point, PointerRef, StoredTrainerPointer
from ckptsync.format.run import Run
from ckptsync.history.point_notes import note_point
from ckptsync.history.pointer_store import History
from ckptsync.history.trainer_pointers import store_pointer
from ckptsync.points.burst import Burst
from ckptsync.points.habits import Habits
from ckptsync.points.kept import Kept
from ckptsync.points.move import Move, Version
from ckptsync.points.observer import MOST_STATE_FILES, Sight
from ckptsync.points.tracker import Tracker
from ckptsync.upload.backlog import Backlog
from ckptsync.workspace.index import signature
from ckptsync.workspace.workspace import ScanResult, Workspace

Change = Callable[[Run], Run]

_MOST_GONE: Final = 64


@dataclass(frozen=True)
class _Around:
    """What stood beside a save."""

    kept: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()


class Recorder:
    def __init__(
        self,
        history: History,
        workspace: Workspace,
        backlog: Backlog,
        inherited: Collection[str],
        changed: Pulse,
        rescan: asyncio.Event,
    ) -> None:
        self._history = history
        self._workspace = workspace
        self._backlog = backlog
        self._inherited = inherited
        self._changed = changed
        self._rescan = rescan
        self._tracker = Tracker(workspace.open, workspace.settle, history.run)
        self._kept = Kept()
        self._with_pruned: tuple[Detected, Detected] | None = None
        self._bursts: dict[Version, Burst] = {}
        self._around: dict[Version, _Around] = {}
        """By the lead of each save."""
        self._refs: dict[tuple[TrainerPointer, str], tuple[StoredTrainerPointer, PointerRef]] = {}
        self._told: set[tuple[tuple[str, ...], int]] = set()
        self._said: set[Version] = set()
        self._looking = asyncio.Lock()
        """While a thread reads the scan, the moves have changed and the verdicts have not."""
        self._checked: Run | None = None
        self.knows_ending = False
        """Whether we have been told how the trainer stopped."""

    @property
    def undecided_until(self) -> float | None:
        """By the steady clock."""
        return min((burst.decided_at for burst in self._tracker.open if burst.decided_at), default=None)

    @property
    def is_idle(self) -> bool:
        if self._checked is not self._history.run and self._next_due() is None and not self._has_news():
            self._checked = self._history.run
        return self._checked is self._history.run

    @property
    def is_expecting(self) -> bool:
        """Whether the rest of a save may be about to come."""
        since = steady_now() - self._workspace.settle
        lacking = (burst for burst in self.held() if not burst.is_cut_short)
        return any(burst.decided_at or burst.end > since for burst in lacking)

    def held(self) -> list[Burst]:
        """The newest saves that have finished checkpoints, and are no points to resume from."""
        newest = {run_of(burst.lead.path): burst for burst in self._tracker.open}.values()
        return [burst for burst in newest if burst.lacks and any(move.is_whole for move in burst.saves)]

    async def saw(self, scanned: ScanResult, at: float, ending: Ending | None) -> None:
        """`at` is when the scan began, by the steady clock."""
        workspace, tracker, scan = self._workspace, self._tracker, scanned.scan
        # One that retention has dropped may be stored again, and must not then pass for a new save.
        if self._with_pruned is None or self._with_pruned[0] is not scanned.detected:
            self._with_pruned = (
                scanned.detected,
                replace(scanned.detected, saves=(*scanned.pruned, *scanned.detected.saves)),
            )
        detected = self._with_pruned[1]
        sight = Sight(scan, detected, at, lambda save: workspace.index.entry_of(save, scan))
        async with self._looking:
            news = await workspace.runtime.offload(partial(tracker.look, sight))
        run, is_first = self._history.run, tracker.observer.scans == 1
        earlier = {save.path for save in detected.saves if is_first and self._is_earlier(save, sight)}
        tracker.update(news, at, run, ending, earlier)
        passed = tracker.passed()
        if not (tracker.companions <= workspace.companions and passed <= workspace.passed):
            self._rescan.set()
        workspace.companions, workspace.passed = workspace.companions | tracker.companions, passed
        self._kept.saw((*scanned.detected.saves, *scanned.pruned), run)
        self._look_around(scanned, run)
        whole = {run_of(burst.lead.path): burst for burst in tracker.bursts if burst.lead.version in self._around}
        kept = frozenset(path for burst in whole.values() for path in self._around[burst.lead.version].kept)
        if whole and kept != workspace.index.kept:
            workspace.index.kept = kept
            self._rescan.set()
        self._checked, self.knows_ending = None, ending is not None

    def is_newest(self, path: str) -> bool:
        """Whether nothing has been saved since, in its run."""
        newest = {run_of(burst.lead.path): burst for burst in self._tracker.open}.get(run_of(path))
        return newest is not None and any(move.path == path for move in newest.saves)

    def _is_earlier(self, save: Save, sight: Sight) -> bool:
        if entry := sight.entry_of(save):
            return entry.order[0] < self._history.run.pointer.epoch
        return signature(save, sight.scan.nodes) in self._inherited

    def _look_around(self, scanned: ScanResult, run: Run) -> None:
        tracker = self._tracker
        self._bursts = {move.version: burst for burst in tracker.bursts for move in burst.saves}
        self._around = {version: around for version, around in self._around.items() if version in self._bursts}
        sizes = {path: move.size for path, move in tracker.observer.saves.items()}
        here = {save.series for save in (*scanned.detected.saves, *scanned.detected.remains, *scanned.pruned)}
        gone = [head for head in run.newest_by_series.values() if head.role == "resume" and head.series not in here]
        for burst in tracker.bursts[-len(tracker.open) - 2 :]:
            lead, before = burst.lead, self._around.get(burst.lead.version)
            if burst.lacks or (before and burst.is_closed):
                continue
            kept = self._kept.beside(burst, run, sizes)
            if before is None:
                own = {move.save.series for move in burst.saves if move.save}
                near = (head.series for head in gone if run_of(head.path) == run_of(lead.path))
                before = _Around(gone=tuple(sorted(set(near) - own))[:_MOST_GONE])
            elif steady_now() > burst.end + self._workspace.settle:
                kept = tuple(sorted({*kept, *before.kept}))  # What goes now makes room for the next save.
            self._around[lead.version] = replace(before, kept=kept)

    def place(self) -> None:
        """After the backlog has taken in the same scan."""
        waited_for = set()
        for waiting in self._backlog:
            burst = self._bursts.get(waiting.version)
            waiting.company = frozenset(move.version for move in burst.saves) if burst else frozenset()
            waiting.is_held = bool(burst and burst.lacks)
            waited_for.add(burst)
        run = self._history.run
        self._tracker.closed = [
            burst
            for burst in self._tracker.closed
            if burst in waited_for or self._tracker.is_undecided(burst) or self._change_for(burst, run)
        ]
        for burst in self.held():
            is_lasting = burst.is_cut_short or steady_now() > burst.end + 2 * self._workspace.settle
            if is_lasting and burst.lead.version not in self._said:
                self._said.add(burst.lead.version)
                log.warning("a save is no point to resume from", checkpoint=burst.lead.path, cause=burst.lacks)

    def is_part_of_a_save(self, version: Version) -> bool:
        burst = self._bursts.get(version)
        return burst is not None and any(self._is_awaited(move) for move in burst.saves if move.version == version)

    def _is_awaited(self, move: Move) -> bool:
        """A final model that follows the last checkpoint closely must not hold that back, nor be held back with it."""
        return not move.is_export or any(move.role in habit.roles for habit in self._tracker.habits.records)

    async def with_commit(self, entry: Entry, commit: Change) -> Change:
        """`commit`, and with it the point, if that lacks nothing else: a lone checkpoint takes one update."""
        async with self._looking:
            burst = self._bursts.get((entry.path, entry.finished_ns))
        change = burst and await self._prepare(burst, self._history.run.with_commit(entry))
        return (lambda run: change(commit(run))) if change else commit

    async def store_again(self, lead: Entry, ref: PointerRef) -> bool:
        """For a state file that was deleted from the destination. False if the disk has moved on."""
        async with self._looking:
            files = self._tracker.observer.small_files
        if (file := files.get(ref.path)) is None:
            return False
        stored = StoredTrainerPointer.of(replace(file, names=file.names or (lead.path,), mtime_ns=ref.mtime_ns))
        if hashlib.sha256(stored.encode()).hexdigest() != ref.sha256:
            return False
        log.error("a state file was deleted from the destination; sending it again", path=ref.path)
        await store_pointer(self._history, lead.id, stored)
        return True

    async def keep_recording(self) -> NoReturn:
        """For what is finished, or comes to light, after the commits."""
        while True:
            await self._changed.until(lambda: not self.is_idle)
            async with self._looking:
                burst, before = self._next_due(), self._history.run.latest
            if burst and (change := await self._prepare(burst, self._history.run)):
                latest = (await self._history.update(change)).latest
                if latest and latest.id != (before and before.id):
                    log.info("moved latest", checkpoint=latest.path, step=latest.step)
            elif self._has_news():
                await self._history.update(self._with_habits)
            self._changed.fire()

    def _has_news(self) -> bool:
        """The next writer must know what to wait for, even if no save has got as far as a point."""
        return not self._tracker.habits.gist <= Habits(self._history.run.pointer.habits).gist | self._told

    def _with_habits(self, run: Run) -> Run:
        habits = self._tracker.habits
        self._told |= habits.gist
        return run if run.pointer.habits == habits.records else run.but(habits=habits.records)

    def _next_due(self) -> Burst | None:
        return next(
            (burst for burst in reversed(self._tracker.bursts) if self._change_for(burst, self._history.run)), None
        )

    async def _prepare(self, burst: Burst, run: Run) -> Change | None:
        if (change := self._change_for(burst, run)) is None or burst.lacks:
            return change
        lead = _entry_of(burst.lead, run)
        assert lead is not None
        stored = {ref.sha256 for ref in (*lead.pointers, *(lead.point.files if lead.point else ()))}
        files = [file for file, ref in self._files(burst) if ref.sha256 not in stored]
        client = self._history.client
        refs, _ = await together(
            each(files, lambda file: store_pointer(self._history, lead.id, file)),
            note_point(client, change(run), lead.id),
        )
        if lead.id in self._history.run.pruned:  # It was pruned meanwhile.
            await each((keys.point(lead.id), *(keys.trainer_pointer(lead.id, ref.sha256) for ref in refs)), client.tidy)
        return change

    def _change_for(self, burst: Burst, run: Run) -> Change | None:
        """None if the run has it as it should be, or not yet all of it."""
        if burst.lacks:
            versions = [version for move in burst.saves for version in (move.version, move.replaces) if version]
            stored = (entry for version in versions if (entry := _entry_at(version, run)))
            wrong = [entry for entry in stored if not entry.held or burst.is_cut_short > entry.cut_short]
            # With the save before it pruned, half a save is better than none.
            if not (burst.is_disproved and not burst.is_released and not run.pointer.pruned):
                wrong = [entry for entry in wrong if entry.held]
            if wrong:
                return lambda run: run.holding({entry.id for entry in wrong}, cut_short=burst.is_cut_short)
            return None
        entries = [
            _entry_of(move, run)
            for move in burst.saves
            if move.is_whole and (self._is_awaited(move) or _entry_of(move, run))
        ]
        lead = _entry_of(burst.lead, run)
        if lead is None or None in entries:
            return None
        around = self._around.get(burst.lead.version, _Around())
        parts = [entry for entry in entries if entry and entry is not lead]
        point = Point(
            parts=tuple(entry.id for entry in parts),
            kept=around.kept,
            gone=around.gone,
            files=tuple(ref for _, ref in self._files(burst)),
        )
        if burst.is_released and lead.point:
            point = lead.point.amended_by(point)
        mended = [entry.id for move in burst.saves if move.replaces and (entry := _entry_at(move.replaces, run))]
        if lead.point == point and not (lead.held or mended) and all(entry.lead == lead.id for entry in parts):
            return None
        habits = self._tracker.habits if burst.is_closed or burst.is_short else self._tracker.habits.plus(burst.habit())
        change = partial(Run.with_point, lead_id=lead.id, point=point, mended=mended, habits=habits.records)
        return None if change(run) is run else change

    def _files(self, burst: Burst) -> list[tuple[StoredTrainerPointer, PointerRef]]:
        newest = sorted(burst.state.values(), key=lambda file: (file.mtime_ns, file.path))[-MOST_STATE_FILES:]
        if len(self._refs) > 16 * MOST_STATE_FILES:
            self._refs.clear()
        for key in ((file, burst.lead.path) for file in newest):
            if key not in self._refs:
                stored = StoredTrainerPointer.of(replace(key[0], names=key[0].names or (key[1],)))
                sha256 = hashlib.sha256(stored.encode()).hexdigest()
                self._refs[key] = stored, PointerRef(path=stored.path, mtime_ns=stored.mtime_ns, sha256=sha256)
        return [self._refs[file, burst.lead.path] for file in newest]


def _entry_of(move: Move, run: Run) -> Entry | None:
    return _entry_at(move.version, run)


def _entry_at(version: Version, run: Run) -> Entry | None:
    saves = reversed(run.saves_of.get(version[0], ()))
    return next((entry for entry in saves if entry.finished_ns == version[1] and not entry.abandoned), None)
