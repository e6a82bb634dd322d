"""Follows the scans of one run directory, and says of each save whether it is a point to resume from."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Final

from ckptsync.detect.model import Ending, Opener
from ckptsync.detect.names import is_training_state
from ckptsync.detect.numbers import series_of
from ckptsync.detect.runs import run_of
from ckptsync.format.run import Run
from ckptsync.points import grouping
from ckptsync.points.burst import Burst
from ckptsync.points.habits import Habits
from ckptsync.points.move import Move, Version
from ckptsync.points.observer import News, Observer, Sight
from ckptsync.points.timeline import Timeline
from ckptsync.points.verdict import Judge

_FOUND_LEARNT_FROM: Final = 3


class Tracker:
    def __init__(self, opener: Opener, settle: float, run: Run | None) -> None:
        self.habits = Habits(run.pointer.habits if run else ())
        self.closed: list[Burst] = []
        """Whoever has recorded one takes it out."""
        self.open: list[Burst] = []
        self.companions: set[str] = set()
        """The series of large files that move with each save, and so are to be stored as checkpoints are."""
        self.observer = Observer(opener)
        self._settle = settle
        self._timelines: dict[str, Timeline] = {}
        self._early_files = Timeline(settle)
        self._groups_found: dict[str, list[list[Move]]] = {}
        self._taught: dict[str, Habits] = {}
        """By run, what the saves that were found there say. It serves to judge the newest of them, and no other."""
        self._torn: dict[str, int] = {}
        """By role, in how many saves in a row the trainer went on and left it unfinished."""
        self._learnt: deque[int] = deque(maxlen=64)
        self._undecided: dict[Burst, list[Move]] = {}

    @property
    def bursts(self) -> list[Burst]:
        return [*self.closed, *self.open]

    def look(self, sight: Sight) -> News:
        """Blocks. No verdict holds until `update` has been given what it returns."""
        moves = {move for timeline in self._timelines.values() for move in timeline.moves}
        noisy = set.intersection(*(each.noisy() for each in self._timelines.values() or [self._early_files]))
        news = self.observer.look(sight, moves.__contains__, noisy)
        by_run = defaultdict(list)
        for move in sorted({*moves, *news.saves}, key=lambda move: move.place):
            by_run[run_of(move.path)].append(move)
        for recent in (found[-8:] for found in by_run.values()):
            is_in_doubt = recent[-1].is_guess or recent[-1].was_cut_short
            if is_in_doubt or self.habits.records or news.files or len({move.role for move in recent}) > 1:
                self.observer.look_for_state(recent)
        return news

    def update(self, news: News, now: float, run: Run | None, ending: Ending | None, earlier: Collection[str]) -> None:
        """`earlier` are the checkpoints on disk that were made before this writer epoch."""
        judge = Judge(self.habits, self._settle, now, ending, ())
        self._undo(news.undone)
        for timeline in (self._early_files, *self._timelines.values()) if news.saves else ():
            timeline.forget({path for move in news.saves if move.save for path in move.save.files})
        for move in news.files:
            move.is_whole &= bool(
                move.size or not move.file or move.file.text or not self.habits.is_never_empty(move.role)
            )
            self._add_file(move)
        if self.observer.scans == 1:
            self._take_stock(news.saves, judge, earlier)
        else:
            for move in sorted(news.saves, key=lambda move: (move.start, move.mtime_ns)):
                timeline = self._timeline(run_of(move.path))
                self._groups_found.pop(run_of(move.path), None)
                if not self._joins_a_closed_one(move, timeline):
                    self._close(timeline.add(move, self.habits), timeline, judge)
        judge = replace(judge, never_whole={role for role, count in self._torn.items() if count > 1})
        for burst, later in list(self._undecided.items()):
            self._decide_closed(burst, later, judge)
        self.open = []
        for name, timeline in self._timelines.items():
            timeline.chatter |= news.chatter
            self.habits = self.habits.without(timeline.noisy())
            self.open += self._decide_open(name, timeline, judge, run)

    def passed(self) -> frozenset[Version]:
        """The checkpoints that need not settle."""
        waiting = ((burst, move) for burst in self.open for move in burst.saves if not move.is_whole)
        return frozenset(
            move.version for burst, move in waiting if burst.has_gone_past(move, self.habits.before(burst.began_ns))
        )

    def is_undecided(self, burst: Burst) -> bool:
        return burst in self._undecided

    @property
    def files(self) -> Sequence[Move]:
        """The last that have moved, in any run."""
        return self._early_files.files

    def files_after(self, burst: Burst) -> list[Move]:
        """The small files that have changed since, and are no part of it."""
        files = self._timeline(run_of(burst.lead.path)).files
        return [move for move in files if move.end > burst.saves_end and move not in burst.files]

    def _timeline(self, name: str) -> Timeline:
        if name not in self._timelines:
            files = [move for move in self._early_files.files if _is_seen_from(name, move)]
            self._timelines[name] = Timeline(self._settle, files=files)
        return self._timelines[name]

    def _add_file(self, move: Move) -> None:
        self._early_files.add_file(move)
        for name, timeline in self._timelines.items():
            if _is_seen_from(name, move):
                timeline.add_file(move)

    def _undo(self, moves: Sequence[Move]) -> None:
        for timeline in self._timelines.values() if moves else ():
            timeline.moves = [move for move in timeline.moves if move not in moves]
        for name, groups in list(self._groups_found.items()):
            if any(move in group for group in groups for move in moves):
                del self._groups_found[name]

    def _take_stock(self, found: Sequence[Move], judge: Judge, earlier: Collection[str]) -> None:
        by_run = defaultdict(list)
        for move in found:
            by_run[run_of(move.path)].append(move)
        for name, moves in by_run.items():
            timeline, groups = self._timeline(name), grouping.split_found(moves, self.habits, self._settle)
            # A new launch's first files must not be taken for the end of the save that it resumed from.
            is_over = all(move.path in earlier for move in groups[-1])
            timeline.moves, older = ([], groups) if is_over else (groups[-1], groups[:-1])
            bursts = timeline.close(older, timeline.moves, self.habits) if older else []
            taught = self.habits
            for position, burst in enumerate(bursts):
                later = [move for following in bursts[position + 1 : position + 3] for move in following.members]
                later += [*timeline.moves, *timeline.files, *(bursts[-1].members if burst is not bursts[-1] else ())]
                replace(judge, habits=self.habits).decide(burst, later, is_last=False)
                if not self.habits.records and position >= len(bursts) - _FOUND_LEARNT_FROM:
                    taught = taught.plus(burst.habit().but(**_of_checkpoints(burst)))
            for burst in bursts[-1:] if is_over else ():
                burst.lacks = ""  # The resume has judged it.
                is_usual = any(habit.roles == burst.habit().roles for habit in self.habits.records)
                if is_usual and not (burst.is_released or burst.lead.was_cut_short):
                    self.habits = self.habits.plus(burst.habit())
            self.closed += [burst for burst in bursts if not burst.is_released]
            self._groups_found[name], self._taught[name] = [] if is_over else groups[-1:], taught

    def _joins_a_closed_one(self, move: Move, timeline: Timeline) -> bool:
        """A large file may be known for a companion only once the next save has begun."""
        if not (move.is_part and timeline.moves and move.scan < self.observer.scans - 1):
            return False
        for burst in self.closed:
            if any(file.version == move.version for file in burst.files):
                burst.saves.append(move)
                burst.files = [file for file in burst.files if file.version != move.version]
                self._undecided[burst] = []
                return True
        return False

    def _close(self, bursts: Sequence[Burst], timeline: Timeline, judge: Judge) -> None:
        for position, burst in enumerate(bursts):
            torn = {
                move.role
                for move in burst.members
                if not (move.is_whole or (move.save and move.save.state == "settling"))
            }
            self._torn = {
                role: count for role, count in self._torn.items() if role not in burst.habit().roles or role in torn
            }
            self._torn |= {role: self._torn.get(role, 0) + 1 for role in torn}
            later = [*(move for other in bursts[position + 1 :] for move in other.members), *timeline.moves]
            self._decide_closed(burst, later + timeline.files, judge)
            self.closed.append(burst)

    def _decide_closed(self, burst: Burst, later: list[Move], judge: Judge) -> None:
        """A checkpoint may count as finished only once the next has begun, or has ended."""
        self._undecided.pop(burst, None)
        is_certain = replace(judge, habits=self.habits).decide(burst, later, is_last=False)
        if is_certain and not burst.is_released and burst.began_ns not in self._learnt:
            self._learnt.append(burst.began_ns)
            self.habits = self.habits.plus(burst.habit())
        self._promote(burst, judge.now)
        if any(not move.is_whole and self.observer.saves.get(move.path) is move for move in burst.saves):
            self._undecided[burst] = later

    def _decide_open(self, name: str, timeline: Timeline, judge: Judge, run: Run | None) -> list[Burst]:
        found = self._groups_found.get(name)
        bursts = timeline.open_bursts(self.habits, found)
        judge = replace(judge, habits=self._taught[name] if found and not self.habits.records else self.habits)
        for burst in bursts:
            later = self.files_after(burst)
            excused = self._missing_twice(run, burst) if found and judge.ending is None else ()
            replace(judge, excused=excused).decide(burst, later, is_last=burst is bursts[-1])
            self._promote(burst, judge.now)
            if self.habits.before(burst.began_ns) == self.habits:
                self.habits = self.habits.sure_of(
                    {move.role for move in burst.files if move.scan and not move.is_result}
                )
        return bursts

    def _missing_twice(self, run: Run | None, burst: Burst) -> set[str]:
        """For a process that has not seen the trainer go on, such as a `sync` from cron."""
        if run is None or run.latest is None or burst.lead.save is None:
            return set()
        since = max(run.latest.order, (run.pointer.epoch, 0))
        held = [entry for entry in run.live if entry.held and entry.order > since]
        if not any(each.series == burst.lead.save.series and each.finished_ns != burst.lead.mtime_ns for each in held):
            return set()
        moves = (*self.observer.saves.values(), *self._early_files.files)
        moved = {move.role for move in moves if move.mtime_ns >= min(entry.finished_ns for entry in held)}
        return {role for habit in self.habits.records for role in habit.roles} - moved

    def _promote(self, burst: Burst, now: float) -> None:
        """A large file that moves with the saves is a part of each. One that never rests is a log."""
        habits = self.habits.before(burst.began_ns).records
        for move in (move for move in burst.files if move.is_large and not burst.is_optional(move)):
            if move.end - move.start > max(self._settle, 2 * (burst.saves_end - burst.start)):
                continue
            is_usual = any(move.role in habit.roles for habit in habits)
            if is_usual or is_training_state(move.path) or any(map(move.is_twin_of, burst.saves)):
                self.companions.add(series_of(move.path))
                burst.lacks = burst.lacks or f"{move.path} is not finished"
            elif move.is_new and move.scan and (burst.is_closed or now >= move.end + self._settle):
                self.companions.add(series_of(move.path))
            elif move.is_new and move.scan:
                burst.decided_at = min(move.end + self._settle, burst.decided_at or math.inf)


def _is_seen_from(run: str, move: Move) -> bool:
    """A file at the top of a sweep may belong to any trial's save."""
    own = run_of(move.path)
    return not own or f"{run}/".startswith(f"{own}/")


def _of_checkpoints(burst: Burst) -> Mapping[str, object]:
    """Of the files that are written in place, nothing is left to show whether they came with an earlier save."""
    return {"roles": tuple(move.role for move in burst.saves if move.number is not None), "files": ()}
