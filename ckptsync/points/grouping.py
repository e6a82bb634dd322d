"""Which checkpoints make one save. The evidence is in their times, their steps and what moved together before."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from ckptsync.detect.names import base, parent
from ckptsync.detect.numbers import pattern
from ckptsync.points.burst import longest_pause
from ckptsync.points.habits import Habits
from ckptsync.points.move import Move

# A pause lies within a save if the one between two saves is this many times as long.
CONTRAST: Final = 2.0
_CONTRAST_FOR_LOOK_ALIKES: Final = 4.0
_AT_ONCE: Final = 0.5
_MOST_OPEN: Final = 8


def where_next_begins(so_far: Sequence[Move], move: Move, habits: Habits) -> int | None:
    """A series moves once in a save, so between two of its moves lies the gap between two saves: the longest pause."""
    assert move.save is not None
    series = [other.save.series if other.save else None for other in so_far]
    if move.save.series in series:
        first = series.index(move.save.series)
        return first + longest_pause([*so_far[first:], move])[0]
    return len(so_far) if so_far and _begins_the_next(so_far[-1], move, habits) else None


def _begins_the_next(last: Move, move: Move, habits: Habits) -> bool:
    always_leads = habits.order_of(move.role, last.role) == {True}
    is_apart = move.start - last.end > CONTRAST * habits.pause_with(move.role)
    return always_leads and is_apart and not move.is_twin_of(last)


def split(
    moves: Sequence[Move], habits: Habits, settle: float, gap: float | None, files: Sequence[Move]
) -> list[list[Move]]:
    """Of moves in which no series comes twice. `gap` is the pause that followed them, if the trainer has gone on."""
    groups: list[list[Move]] = []
    for move in moves:
        if groups and _goes_with(groups[-1], move, habits, settle, gap, files):
            groups[-1].append(move)
        else:
            groups.append([move])
    return groups


def _goes_with(
    group: Sequence[Move], move: Move, habits: Habits, settle: float, gap: float | None, files: Sequence[Move] = ()
) -> bool:
    last, pause = group[-1], move.start - max(other.end for other in group)
    if _begins_the_next(last, move, habits) or any(_are_two_runs(move, other) for other in group):
        return False
    if move.is_part or all(other.is_part for other in group) or any(map(move.is_twin_of, group)):
        return True
    is_habit = any(habits.order_of(move.role, other.role) for other in group)
    if move.looks_like(last) and not move.is_called_a_part:
        if None not in (move.step, last.step):
            return False
        return pause * _CONTRAST_FOR_LOOK_ALIKES < gap if gap is not None else is_habit or pause < _AT_ONCE
    if pause <= settle:
        return True
    if gap is None:
        return is_habit
    are_two_runs = pattern(base(move.path)) == pattern(base(last.path)) and not move.is_called_a_part
    between = sorted((file for file in files if last.end < file.end < move.start), key=lambda file: file.place)
    pause = min(pause, longest_pause([last, *between, move])[1])
    return pause * CONTRAST < gap and not are_two_runs and not habits.is_one_more_frequent(move.role, last.role)


def _are_two_runs(move: Move, other: Move) -> bool:
    """Two experiments may save in step. Each has its own optimizer; or one has, and the other is not yet whole."""
    states = {move.has_state, other.has_state}
    return True in states and False not in states and _is_rival(move, other, Habits())


def split_found(moves: Sequence[Move], habits: Habits, settle: float) -> list[list[Move]]:
    """Of what nobody saw being written, the newest last. A copy scrambles times, so the numbers count first."""
    clumps: dict[int | None, list[list[Move]]] = defaultdict(list)
    for move in sorted(moves, key=lambda move: move.place):
        same = clumps[move.number]
        fitting = (clump for clump in same[-_MOST_OPEN:] if move.number is not None and _may_join(clump, move, habits))
        if clump := next(fitting, None):
            clump.append(move)
        else:
            same.append([move])
    unnumbered = [clump[0] for clump in clumps.pop(None, [])]
    groups = sorted((clump for same in clumps.values() for clump in same), key=lambda clump: clump[-1].place)
    highest = {_series(move): move for clump in sorted(groups, key=_progress) for move in clump}
    furthest = [clump for clump in groups if any(highest[_series(move)] is move for move in clump)]
    groups = [clump for clump in groups if clump not in furthest[-1:]] + furthest[-1:]
    for move in unnumbered:
        near = [
            group
            for group in groups[-2:]
            if _may_join(group, move, habits)
            and _goes_with(*((group, move) if move.end >= group[0].end else ([move], group[0])), habits, settle, None)
        ]
        if near:
            nearest = min(near, key=lambda group: min(abs(other.end - move.end) for other in group))
            nearest[:] = sorted([*nearest, move], key=lambda each: each.place)
        else:
            groups.insert(sum(group[-1].place < move.place for group in groups), [move])
    return groups


def _may_join(group: Sequence[Move], move: Move, habits: Habits) -> bool:
    """With no times to go by, folders side by side hold two experiments, unless their names or a habit say not."""

    def is_related(other: Move) -> bool:
        here, there = (f"{parent(each.path)}/".lstrip("/") for each in (move, other))
        is_named = any(each.is_part or each.is_called_a_part for each in (move, other))
        is_habit = move.role != other.role and bool(habits.order_of(move.role, other.role))
        return here.startswith(there) or there.startswith(here) or is_named or is_habit

    return any(map(is_related, group)) and not any(_is_rival(move, other, habits) for other in group)


def _series(move: Move) -> str:
    return move.save.series if move.save else move.path


def _progress(clump: Sequence[Move]) -> tuple[int, int]:
    return clump[0].step or 0, clump[0].number or 0


def _is_rival(move: Move, other: Move, habits: Habits) -> bool:
    """`bert/checkpoint-100` and `gpt/checkpoint-100` are two runs at one step."""
    if _series(move) == _series(other):
        return True
    is_alike = pattern(base(move.path)) == pattern(base(other.path)) and not (move.is_part or other.is_part)
    is_habit = move.role != other.role and bool(habits.order_of(move.role, other.role))
    return is_alike and not (is_habit or move.is_called_a_part or other.is_called_a_part)
