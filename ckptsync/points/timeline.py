"""The saves of one run, or of one trial among several, as they follow each other."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from ckptsync.detect.model import TrainerPointer
from ckptsync.detect.runs import role_in_run
from ckptsync.points import grouping
from ckptsync.points.burst import Burst, longest_pause
from ckptsync.points.habits import Habits
from ckptsync.points.move import Move

_MOST_OPEN: Final = 64
_MOST_FILE_MOVES: Final = 1024
# A status file may be written as a save begins and again as it ends.
_MOST_WRITES_A_SAVE: Final = 2


@dataclass
class Timeline:
    settle: float
    moves: list[Move] = field(default_factory=list)
    """The checkpoints since the last gap that is known to lie between two saves."""
    files: list[Move] = field(default_factory=list)
    """The other files since then, in order."""
    state: dict[str, TrainerPointer] = field(default_factory=dict)
    """The small files as they stood then."""
    chatter: set[str] = field(default_factory=set)
    """The roles of files that changed between the last two saves too."""
    _leading: list[Move] | None = None

    def add_file(self, move: Move) -> None:
        self.files.append(move)
        del self.files[:-_MOST_FILE_MOVES]

    def forget(self, paths: Collection[str]) -> None:
        """For files that have turned out to be those of a checkpoint."""
        self.files = [move for move in self.files if move.path not in paths]
        self.state = {path: file for path, file in self.state.items() if path not in paths}

    def add(self, move: Move, habits: Habits) -> list[Burst]:
        """Gives the saves that it shows to be over."""
        if self.moves and move.end < self.moves[-1].start and all(each.role != move.role for each in self.moves):
            self.moves = sorted([*self.moves, move], key=lambda each: each.start)  # It was recognised late.
            return []
        position = grouping.where_next_begins(self.moves, move, habits)
        if position is None and len(self.moves) >= _MOST_OPEN:
            position = longest_pause(self.moves)[0]
        self.moves.append(move)
        if position is None:
            return []
        gap = self.moves[position].start - max(each.end for each in self.moves[:position])
        busy = self._busy(self.files)
        files = [file for file in self.files if file.role not in busy]
        groups = grouping.split(self.moves[:position], habits, self.settle, gap, files)
        return self.close(groups, self.moves[position:], habits)

    def close(self, groups: Sequence[list[Move]], rest: list[Move], habits: Habits) -> list[Burst]:
        """`rest` are the moves of the save that follows."""
        bursts = [Burst(group, is_closed=True) for group in groups]
        self.files.sort(key=lambda move: move.place)
        following = Burst(rest[:1]) if rest else None
        self._share_out([*bursts, *filter(None, [following])], habits, is_last_open=following is None)
        cut = min([following.start, *(move.end for move in following.files)]) if following else math.inf
        passed = [move for move in self.files if move.end < cut]
        for move in passed:
            move.is_past = True
        given = {move for burst in bursts for move in burst.files}
        if any(move.scan for group in groups for move in group):
            between = (move for move in passed if move.end > bursts[0].start and move.scan and not move.is_rewrite)
            stray = {move.role for move in between if move not in given}
            self.chatter = self._busy(passed) | stray
        for burst in bursts:
            burst.files = [move for move in burst.files if move.role not in self.chatter]
        self._set_states(bursts, habits)
        self.state = {**bursts[-1].state, **self._newest_of(passed, bursts[-1].state)}
        self.moves, self.files = rest, self.files[len(passed) :]
        self._leading = following.files if following else None
        return bursts

    def open_bursts(self, habits: Habits, groups: Sequence[list[Move]] | None = None) -> list[Burst]:
        """Those that the trainer has not yet been seen to repeat."""
        bursts = [Burst(group) for group in groups or grouping.split(self.moves, habits, self.settle, None, ())]
        self.files.sort(key=lambda move: move.place)
        if bursts:
            self._share_out(bursts, habits, is_last_open=True)
            self._set_states(bursts, habits)
        return bursts

    def noisy(self) -> set[str]:
        return self.chatter | self._busy(self.files)

    def _busy(self, files: Sequence[Move]) -> set[str]:
        writes = Counter(move.path for move in files if not move.is_rewrite)
        limit = _MOST_WRITES_A_SAVE + (len(self.moves) > 1)
        return {move.role for move in files if writes[move.path] > limit}

    def _share_out(self, bursts: Sequence[Burst], habits: Habits, *, is_last_open: bool) -> None:
        """Gives each its files."""
        noisy = self._busy(self.files) | (self.chatter if is_last_open else set())
        files = [move for move in self.files if move.role not in noisy]
        early = [move for move in files if move.end < bursts[0].start]
        leading = self._first_leading(early, bursts, habits) if self._leading is None else self._leading
        bursts[0].files = [move for move in early if move in leading or move.scan > bursts[0].saves[0].scan]
        for burst, following in zip(bursts, [*bursts[1:], None], strict=True):
            until = following.start if following else math.inf
            rest = [move for move in files if burst.start <= move.end < until] if files else []
            burst.files += [move for move in rest if move.end <= burst.saves_end]
            after = [move for move in rest if move.end > burst.saves_end]
            if following:
                self._split_gap(burst, after, following, habits)
            elif is_last_open:
                self._trail(burst, after, habits)

    def _first_leading(self, early: Sequence[Move], bursts: Sequence[Burst], habits: Habits) -> list[Move]:
        """With no save before it, there is no gap to find."""
        early = [move for move in early if habits.order_of(move.role, bursts[0].saves[0].role) != {False}]
        first, newest = bursts[0], {move.path: move for move in early}.values()
        reach = max(self.settle, (bursts[-1].start - bursts[-2:][0].saves_end) / grouping.CONTRAST)
        known = (
            move
            for move in newest
            if any(True in habits.order_of(move.role, save.role) or move.is_twin_of(save) for save in first.saves)
            and (move.scan or not first.saves[0].scan)
        )
        return [*self._chain(reversed(early), first.start, reach), *known]

    def _split_gap(self, burst: Burst, files: list[Move], following: Burst, habits: Habits) -> None:
        if not files:
            return
        ended = max(burst.saves, key=lambda move: move.end)
        position, gap = longest_pause([ended, *files, following.saves[0]])
        trailing, leading = files[: position - 1], files[position - 1 :]
        # Where saves follow each other closely, what a file says or has always done counts for more than its time.
        unnamed = (move for move in leading if not following.is_named_by(move) or burst.is_named_by(move))
        late = [move for move in unnamed if self._is_late_file_of(burst, move, trailing, habits)]
        reach = max(self.settle, gap / grouping.CONTRAST)
        for move in (*self._chain(trailing, burst.saves_end, reach), *late):
            # A file that was only touched again would be expected twice of every later save.
            if not (move.is_rewrite and any(other.path == move.path for other in burst.files)):
                burst.files.append(move)
        following.files += reversed(
            self._chain((m for m in reversed(leading) if m not in late), following.start, reach)
        )

    def _is_late_file_of(self, burst: Burst, move: Move, trailing: Sequence[Move], habits: Habits) -> bool:
        is_first = all(other.path != move.path for other in (*burst.files, *trailing))
        return is_first and (burst.is_named_by(move) or habits.order_of(move.role, burst.saves[0].role) == {False})

    def _trail(self, burst: Burst, files: Sequence[Move], habits: Habits) -> None:
        """Of the files that followed the last checkpoint, takes those that do not begin the next save."""
        ended = burst.saves_end
        for move in files:
            orders = {order for save in burst.saves for order in habits.order_of(move.role, save.role)}
            same = [other for other in burst.files if other.role == move.role]
            expected = max((habit.roles.count(move.role) for habit in habits.records), default=0)
            is_again = any(other.path == move.path or other.number != move.number for other in same)
            is_anothers = move.number is not None and any(burst.is_named_by(other) for other in same)
            if is_again and not move.is_result and (len(same) >= expected or is_anothers):
                continue
            is_near = move.start - ended <= self.settle
            if False in orders or burst.is_named_by(move) or (is_near and not orders):
                burst.files.append(move)
                ended = max(ended, move.end)

    def _chain(self, files: Iterable[Move], anchor: float, reach: float | None = None) -> list[Move]:
        """As many as follow each other, outwards from `anchor`, with no pause longer than `reach`."""
        chain = []
        for move in files:
            if min(abs(move.start - anchor), abs(move.end - anchor)) > (reach or self.settle):
                break
            chain.append(move)
            anchor = move.end if move.end > anchor else move.start
        return chain

    def _set_states(self, bursts: Sequence[Burst], habits: Habits) -> None:
        state, noisy = self.state, self.noisy()
        known = {role for habit in habits.records for role in habit.files}
        for burst in bursts:
            carried = {path: file for path, file in state.items() if role_in_run(path) in known - noisy}
            own = {move.role for move in burst.files if move.file and move.number is not None}
            state = {path: file for path, file in carried.items() if role_in_run(path) not in own}
            state |= {move.path: move.file for move in burst.files if move.file and move.is_whole}
            burst.state = state = burst.still_current(state)

    def _newest_of(self, files: Sequence[Move], state: Mapping[str, TrainerPointer]) -> dict[str, TrainerPointer]:
        """Or the next save would bring back what somebody has since edited."""
        return {move.path: move.file for move in files if move.file and move.is_whole and move.path in state}
