"""Whether the trainer has finished a save as a whole, so that the directory after it is a point to resume from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final

from ckptsync.detect.claim import some
from ckptsync.detect.layouts.declared import Pattern
from ckptsync.detect.model import Ending
from ckptsync.detect.names import base, is_training_state, parent
from ckptsync.detect.numbers import guessed_step
from ckptsync.points.burst import Burst
from ckptsync.points.habits import Habits, Lacks
from ckptsync.points.move import Move

_CUT_SHORT: Final = "the trainer died just after it, and nothing shows that it was finished"
_MOMENT: Final = 0.25
# An mtime is a tick behind, and the trainer may hear of a signal before we do.
_SIGNAL_SLACK: Final = 0.02


@dataclass(frozen=True)
class Judge:
    habits: Habits
    settle: float
    now: float
    """By the steady clock, as the times of `ending` are."""
    ending: Ending | None
    excused: Collection[str]
    """Roles that the save before this one did without too."""
    never_whole: Collection[str] = ()
    """Roles that stay unfinished save after save. Waiting for one would hold `latest` for ever."""

    def decide(self, burst: Burst, later: Sequence[Move], *, is_last: bool) -> bool:
        """Sets its verdict. `later` is all that has moved since. False if we may have missed one of its members."""
        burst.lacks, burst.decided_at = "", None
        burst.is_short = burst.is_disproved = burst.is_cut_short = burst.lacks_only_state = False
        habits = self.habits.before(burst.began_ns)
        members, lead = burst.members, burst.lead
        roles, checkpoints = [move.role for move in members], [move.role for move in burst.saves]
        if habits.records:
            roles += {role for move in burst.saves for role in move.roles_within}
        if lead.save and lead.save.layout == "explicit" and lead.is_whole:
            return True
        if unfinished := [move for move in members if not move.is_whole and self._awaits(burst, move, habits)]:
            burst.lacks = f"{some([move.path for move in unfinished])} is not finished"
            is_first = not habits.records and any(move.replaces or self._has_twin(burst, move) for move in unfinished)
            burst.is_disproved = is_first and (any(m.replaces for m in unfinished) or self._is_at_rest(burst))
            is_only_settling = all(move.save and move.save.state == "settling" for move in unfinished)
            return is_only_settling and not self._unseen(burst, later, habits.lacks(roles, checkpoints), is_last)
        if burst.is_released:
            return True
        if any(move.was_cut_short for move in burst.saves):
            burst.lacks, burst.is_cut_short = _CUT_SHORT, True
            return False
        if lead.is_part:
            burst.lacks = "it has no weights"
            return False
        if declared := _lacking_companions(burst):
            burst.lacks = f"lacks {some(declared)}, which its layout declares"
            return False
        lacks = habits.lacks(roles, checkpoints)
        last_scan = max(move.scan for move in members)
        unseen = self._unseen(burst, later, lacks, is_last)
        if missed := unseen & habits.usual(roles, checkpoints) - set(lacks.likely if last_scan else ()):
            burst.lacks = f"{some(missed)} had been written again before it was seen"
            return False
        if self.ending and self.ending.is_success and is_last:
            return True
        self._compare(burst, lacks, is_last)
        if is_last and not burst.lacks and self._may_be_cut_short(burst, lacks, habits):
            burst.lacks = _CUT_SHORT
            burst.is_cut_short = burst.is_disproved = True
        return not unseen

    def _unseen(self, burst: Burst, later: Sequence[Move], lacks: Lacks, is_last: bool) -> set[str]:
        """What it lacks, and has been written since: that may have been for the second time."""
        due, last_scan = {*lacks.needed, *lacks.missing_before, *lacks.likely}, max(move.scan for move in burst.members)
        return {move.role for move in later if move.role in due and (move.scan <= last_scan or not is_last)}

    def _awaits(self, burst: Burst, move: Move, habits: Habits) -> bool:
        """Something new that stays torn must not hold good saves back."""
        if burst.is_optional(move) and move.save is None:
            return False
        if move.save and not any(other.is_whole and not (other.is_part or other.is_export) for other in burst.saves):
            return True
        if move.role in self.never_whole:
            return False
        is_habit = any(move.role in habit.roles and move.role not in habit.optional for habit in habits.records)
        is_nearly_done = move.save is not None and move.save.state == "settling" and not burst.lead.is_marked
        is_declared = any(pattern.matches(move.path) for pattern in _companions(burst))
        return is_habit or is_declared or is_nearly_done or bool(move.replaces) or self._has_twin(burst, move)

    def _has_twin(self, burst: Burst, move: Move) -> bool:
        return move.save is not None and any(move.is_twin_of(other) for other in burst.saves if other is not move)

    def _compare(self, burst: Burst, lacks: Lacks, is_last: bool) -> None:
        is_excused = all(role in self.excused for role in lacks.needed)
        if not (is_excused or (is_last and self._is_made_on_a_signal(burst))):
            burst.lacks = f"lacks {some(lacks.needed)}, which came with the last saves"
            burst.is_cut_short = bool(is_last and self.ending and self.ending.died_at is not None)
            lacks_state = any(is_training_state(role) and not role.endswith(".json") for role in lacks.needed)
            burst.lacks_only_state = lacks_state and not any(move.has_state for move in burst.saves)
            return
        doubts = [*lacks.needed, *lacks.missing_before]
        if not is_last or not (doubts or lacks.likely):
            return
        burst.is_short = True
        patience = sorted((self.settle, 2 * lacks.pause + _MOMENT))
        until = burst.end + patience[0 if burst.is_marked and not doubts else 1]
        if self.now < until and self.ending is None:
            burst.lacks, burst.decided_at = f"{some(doubts or lacks.likely)} may be still to come", until

    def _may_be_cut_short(self, burst: Burst, lacks: Lacks, habits: Habits) -> bool:
        died_at = self.ending and self.ending.died_at
        if not died_at or self._is_made_on_a_signal(burst):
            return False
        if lacks.needed or lacks.missing_before:
            return True
        if lacks.likely and not burst.is_marked and died_at < burst.end + 2 * lacks.pause + _MOMENT:
            return True
        if died_at >= burst.end + self.settle:
            return False
        is_vouched = any(burst.is_named_by(move) and move.end >= burst.saves_end for move in burst.files)
        is_guess = any(move.is_guess and not burst.has_gone_past(move, habits) for move in burst.saves)
        is_unmarked_and_short = not burst.lead.is_marked and any(not move.is_whole for move in burst.saves)
        return (is_guess and not is_vouched) or is_unmarked_and_short or self._has_only_begun_its_state(burst, habits)

    def _has_only_begun_its_state(self, burst: Burst, habits: Habits) -> bool:
        """For a first save of weights, beside which a folder of the same step has no checkpoint in it yet."""
        if habits.records or any(move.has_state for move in burst.saves):
            return False
        steps = {move.number for move in burst.saves} - {None}
        folders = (base(parent(move.path)) for move in burst.files if not move.is_result)
        return any(is_training_state(name) and guessed_step(name) in steps for name in folders)

    def _is_made_on_a_signal(self, burst: Burst) -> bool:
        """A trainer that goes on writing after a signal, and then ends by itself, has heard it and saved."""
        signalled_at = self.ending and self.ending.signalled_at
        return bool(signalled_at and burst.end > signalled_at - _SIGNAL_SLACK)

    def _is_at_rest(self, burst: Burst) -> bool:
        if self.ending is None and self.now < burst.end + self.settle:
            burst.decided_at = burst.end + self.settle
        return burst.decided_at is None


def _companions(burst: Burst) -> list[Pattern]:
    return [Pattern(text) for move in burst.saves if move.save for text in move.save.companions]


def _lacking_companions(burst: Burst) -> list[str]:
    paths = [move.path for move in burst.members]
    return [pattern.text for pattern in _companions(burst) if not any(map(pattern.matches, paths))]
