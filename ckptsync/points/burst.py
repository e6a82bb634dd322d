"""One save as a whole: the checkpoints and files that the trainer wrote together."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final

from ckptsync.detect.model import TrainerPointer
from ckptsync.detect.names import base, is_essential, is_helper, is_training_state, words
from ckptsync.format.pointer import MOST_ROLES, Habit
from ckptsync.points.habits import Habits
from ckptsync.points.move import Move

_MUCH_LARGER: Final = 1.5
_DIGITS: Final = re.compile("[0-9]{1,18}")


@dataclass(eq=False)
class Burst:
    saves: list[Move]
    """Its checkpoints, in the order in which they were begun."""
    files: list[Move] = field(default_factory=list)
    state: Mapping[str, TrainerPointer] = field(default_factory=dict)
    """By path, the small files as they stood after it: its own, and those of earlier saves that it left alone."""
    lacks: str = ""
    """Why it is no point to resume from, for now or for good."""
    lacks_only_state: bool = False
    """It has weights, and so may be the final model."""
    is_short: bool = False
    """It lacks something that came before, and may be whole all the same. Nothing is learnt from it yet."""
    is_disproved: bool = False
    """It is known to be a part of a save, though it may have passed for whole."""
    is_cut_short: bool = False
    """The trainer died just after it, and nothing shows that it was done."""
    decided_at: float | None = None
    """When, by the steady clock, the verdict may change though the disk does not."""
    is_closed: bool = False
    """The trainer has gone on to the next."""

    @property
    def members(self) -> list[Move]:
        """A file counts once before the checkpoints and once after them, however often it is written or touched."""
        written = {move.path for move in self.files if not move.is_rewrite}
        files = (move for move in self.files if not (move.is_rewrite and move.path in written))
        start = self.start
        last = {(move.path, move.end < start): move for move in sorted(files, key=lambda move: move.place)}
        return sorted([*self.saves, *last.values()], key=lambda move: move.place)

    @property
    def start(self) -> float:
        return min(move.start for move in self.saves)

    @property
    def saves_end(self) -> float:
        return max(move.end for move in self.saves)

    @property
    def end(self) -> float:
        return max(move.end for move in (*self.saves, *self.files) if not move.is_result)

    @property
    def began_ns(self) -> int:
        return self.saves[0].mtime_ns

    @property
    def is_released(self) -> bool:
        return any(move.is_released for move in self.saves)

    @property
    def is_marked(self) -> bool:
        return all(move.is_marked for move in self.saves)

    @property
    def lead(self) -> Move:
        """The one to give a trainer: that with the optimizer, and else the largest."""
        largest = max(move.size for move in self.saves)

        def fitness(move: Move) -> tuple[object, ...]:
            is_large = move.size * _MUCH_LARGER >= largest
            return (
                not move.is_part,
                not move.is_export,
                bool(move.has_state),
                is_large,
                move.is_called_latest,
                move.place,
            )

        return max(self.saves, key=fitness)

    def is_named_by(self, move: Move) -> bool:
        """Whether a file has the step or the name of one of its checkpoints, in its own name or in its text."""
        if move.save or move.is_result:
            return False
        steps = {number for save in self.saves for number in (save.number, save.step)} - {None}
        if move.number in steps or move.file is None:
            return move.number in steps
        if any(save.path in move.file.names for save in self.saves):
            return True
        return bool(_DIGITS.fullmatch(text := move.file.text.strip())) and int(text) in steps

    def still_current(self, state: Mapping[str, TrainerPointer]) -> dict[str, TrainerPointer]:
        """Without a tracker that is written late, or left empty. It would come back naming the save before."""
        trackers = {pointer.path for move in self.saves if move.save for pointer in move.save.pointers}
        names = {move.path for move in self.saves}
        return {path: file for path, file in state.items() if path not in trackers or names.intersection(file.names)}

    def has_gone_past(self, move: Move, habits: Habits) -> bool:
        """Whether what has always followed it is written. A file that came last is a marker in all but name."""
        later = (other for other in self.members if other.mtime_ns >= move.mtime_ns and other.role != move.role)
        return any(habits.order_of(other.role, move.role) == {False} and not other.is_result for other in later)

    def habit(self) -> Habit:
        members = self.members[-MOST_ROLES:]
        essential = [move for move in members if not move.is_result]
        return Habit(
            began_ns=self.began_ns,
            roles=tuple(move.role for move in members),
            files=tuple(dict.fromkeys(move.role for move in members if move.file)),
            empty=tuple(dict.fromkeys(move.role for move in members if move.file and not move.size and move.is_whole)),
            sure=tuple(dict.fromkeys(move.role for move in members if self._surely_belongs(move))),
            optional=tuple(dict.fromkeys(move.role for move in members if self.is_optional(move))),
            pause=max([0.0, *(later.start - move.end for move, later in pairwise(essential))]),
        )

    def _surely_belongs(self, move: Move) -> bool:
        """Whether one save is enough to expect it of the next. A config or a periodic export may never come again."""
        if move.save is None:
            is_state = is_essential(base(move.path)) and (is_helper(move.path) or move.file is not None)
            return self.is_named_by(move) or (is_state and not move.is_result)
        others = [other for other in self.saves if other is not move]
        is_the_only_one = not move.is_export and all(other.is_export for other in others)
        if move.is_part or is_the_only_one or any(other.is_part for other in others):
            return True
        if move.is_export:
            return False
        is_telling = move.is_called_latest or move.is_called_a_part or not any(other.has_state for other in others)
        return is_telling and any(map(move.is_twin_of, others))

    def is_optional(self, move: Move) -> bool:
        is_copy = not move.is_called_latest and any(
            other.is_called_latest and move.looks_like(other) and not move.is_called_a_part for other in self.saves
        )
        # With a marker of its own, a checkpoint is whole whatever a trainer pointer says.
        is_redundant = self.is_marked and bool(move.file and move.file.names) and self._has_no_other_state()
        # Beside one that has its optimizer too, a new file for each step is likelier an evaluator's than the trainer's.
        is_state = is_essential(base(move.path)) or is_training_state(move.path) or "meta" in words(move.path)
        is_added = self.is_marked and bool(self.lead.has_state) and not move.save and move.number is not None
        return move.is_result or is_copy or is_redundant or (is_added and not is_state)

    def _has_no_other_state(self) -> bool:
        if len({move.path for move in self.files if move.file and move.file.names and not move.is_result}) > 1:
            return False  # Each rank has a pointer, and until the last has moved they name two saves.
        return len(self.saves) == 1 and all(
            move.is_result or (move.file and move.file.names) for move in self.members if not move.save
        )


def longest_pause(moves: Sequence[Move]) -> tuple[int, float]:
    """The position of the move that follows it, and its length."""
    ended, found = moves[0].end, []
    for position, move in enumerate(moves[1:], 1):
        found.append((move.start - ended, move.mtime_ns - moves[position - 1].mtime_ns, position))
        ended = max(ended, move.end)
    length, _, position = max(found)
    return position, length
