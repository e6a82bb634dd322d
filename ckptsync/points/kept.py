"""The older checkpoints that a trainer has shown that it wants back, such as the best few."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Final

from ckptsync.detect.model import Save, TrainerPointer
from ckptsync.detect.names import base
from ckptsync.detect.numbers import guessed_step
from ckptsync.detect.runs import run_of
from ckptsync.format.pointer import Entry, Pruned
from ckptsync.format.run import Run
from ckptsync.points.burst import Burst

MOST_KEPT: Final = 20
_MOST_BESTS: Final = 10
_MOST_NAMED: Final = 4
_MILESTONES: Final = 4
_MUCH_SMALLER: Final = 1.5
_LEFT_BY_EARLIER_JOBS: Final = 1
_WORD: Final = re.compile(r"[^\s\"',:/\[\]{}]+")


class Kept:
    def __init__(self) -> None:
        self._standing: dict[str, Save] = {}
        self._deleted: dict[str, int] = {}
        """By series, the highest number that the trainer has deleted."""
        self._carried: set[str] | None = None

    def saw(self, saves: Iterable[Save], run: Run) -> None:
        standing = {save.path: save for save in saves if _number(save) is not None and save.role == "resume"}
        gone: list[tuple[str, Save | Entry | Pruned]] = [
            (save.series, save) for path, save in self._standing.items() if path not in standing
        ]
        if self._carried is None:
            self._carried = set(run.latest.point.kept if run.latest and run.latest.point else ())
            gone += _deleted_unseen(standing.values(), run)
        for series, save in gone:
            self._deleted[series] = max(self._deleted.get(series, -1), _number(save) or 0)
        self._standing = {path: save for path, save in standing.items() if save.state == "finished"}
        self._carried &= standing.keys()

    def beside(self, burst: Burst, run: Run, sizes: Mapping[str, int]) -> tuple[str, ...]:
        """`sizes` are those of the checkpoints on disk."""
        lead, own = burst.lead, {move.path for move in burst.saves}
        by_series = defaultdict(list)
        for save in self._standing.values():
            if save.finished_ns <= max(move.mtime_ns for move in burst.saves) and run_of(save.path) == run_of(
                lead.path
            ):
                by_series[save.series].append(save)
        kept = _named(burst.state.values(), [save for saves in by_series.values() for save in saves], own)
        for series, saves in by_series.items():
            saves.sort(key=lambda save: _number(save) or 0)
            older = [save for save in saves if self._is_outlived(save)]
            # Weights beside a checkpoint that is written over are there to be compared or averaged.
            is_collection = lead.number is None and sizes.get(saves[-1].path, lead.size) * _MUCH_SMALLER < lead.size
            is_chosen = series in self._deleted or older or _has_holes(saves, run)
            if is_collection and (is_chosen or _may_all_be_chosen(series, run)):
                kept += [save.path for save in saves[-MOST_KEPT:]]
            elif len(older) <= MOST_KEPT and not _are_milestones(older):
                kept += _without_leftovers([save.path for save in older], run)
        return tuple(sorted(set(kept) - own))

    def _is_outlived(self, save: Save) -> bool:
        return (_number(save) or 0) < self._deleted.get(save.series, -1) or save.path in (self._carried or ())


def _number(save: Save | Entry | Pruned) -> int | None:
    """A name with none is used again, and is gone for a moment at each save."""
    return None if guessed_step(base(save.path)) is None else save.step


def _deleted_unseen(standing: Collection[Save], run: Run) -> list[tuple[str, Entry | Pruned]]:
    """What this writer epoch has stored was on this disk. What an earlier one stored may never have come back."""
    here, epoch = {save.path for save in standing}, run.pointer.epoch
    absent = (entry for entry in run.live if entry.order[0] == epoch and entry.path not in here)
    return [(entry.series, entry) for entry in absent if _number(entry) is not None and entry.role == "resume"]


def _has_holes(saves: Sequence[Save], run: Run) -> bool:
    """For a series that was there before anything was stored: 1, 3 and 6, or 4, 5 and 6."""
    if any(entry.order[0] < run.pointer.epoch for entry in run.entries):
        return False
    numbers = [guessed_step(base(save.path)) or 0 for save in saves]
    strides = {later - number for number, later in pairwise(numbers)}
    return len(strides) > 1 or any(numbers[0] > stride for stride in strides)


def _may_all_be_chosen(series: str, run: Run) -> bool:
    """A trainer that keeps its best ten deletes nothing until the eleventh."""
    return sum(entry.series == series for entry in run.live) <= _MOST_BESTS


def _are_milestones(saves: Sequence[Save]) -> bool:
    """Every thousandth step is kept for people. No trainer reads them, and there are ever more."""
    numbers = [_number(save) or 0 for save in saves]
    return len(saves) >= _MILESTONES and len({later - number for number, later in pairwise(numbers[1:])}) == 1


def _without_leftovers(paths: list[str], run: Run) -> list[str]:
    """Many trainers forget, when they start again, to delete the checkpoint that they resumed from."""

    def ended_its_job(path: str) -> bool:
        entry = run.newest_by_name.get(path)
        following = entry and run.successor_of(entry)
        return bool(entry and following and following[0] > entry.order[0])

    leftovers = list(filter(ended_its_job, paths))[:-_LEFT_BY_EARLIER_JOBS]
    return [path for path in paths if path not in leftovers]


def _named(files: Iterable[TrainerPointer], saves: Sequence[Save], own: Collection[str]) -> list[str]:
    """An index that lists every checkpoint wants none of them."""
    named = []
    for file in files if saves else ():
        words = set(_WORD.findall(file.text))
        is_number = len(words) == 1
        found = [
            save.path
            for save in saves
            if save.path not in own and (base(save.path) in words or (is_number and str(_number(save)) in words))
        ]
        named += found if len(found) <= _MOST_NAMED and len(found) < len(saves) - len(own) + is_number else []
    return named
