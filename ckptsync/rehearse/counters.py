"""How far training had got, by the step and the epoch that a file's name or its bytes state."""

import os
from collections.abc import Iterable, Mapping
from typing import BinaryIO, Final, NamedTuple

from ckptsync.detect import formats
from ckptsync.detect.formats import pickle_file
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.pickle_facts import Entries, facts
from ckptsync.detect.formats.torch_pickle import STEP_KEYS
from ckptsync.detect.numbers import as_step, epoch_in, guessed_step, pattern, stated_step

Counters = Mapping[str, int]

_EPOCH_KEYS: Final = ("epoch", "current_epoch", "cur_epoch", "start_epoch", "epochs_run", "epoch_in_name")
_STEP_KEYS: Final = (*STEP_KEYS, "steps", "total_steps", "completed_steps", "cur_nimg", "step_in_name")
_KEYS: Final = (*_STEP_KEYS, *_EPOCH_KEYS)
_LONGEST_NUMBER: Final = 19


class Move(NamedTuple):
    """One counter, in the save that came back and in the next."""

    key: str
    before: int
    after: int

    @property
    def unit(self) -> str:
        return "epoch" if self.key in _EPOCH_KEYS else "step"


def kind_of(path: str) -> str:
    """What the same file of another save has in common with this one."""
    return "/".join(map(pattern, path.split("/")))


def in_name(name: str) -> Counters:
    step = stated_step(name)
    epoch = epoch_in(name)
    if step is None and epoch is None:
        step = guessed_step(name)
    return _counters([("step_in_name", step), ("epoch_in_name", epoch)])


def in_file(path: str) -> Counters:
    """Empty for a file that is torn, gone, or of a format that says nothing."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # A pipe must not hold us.
            return _read(file, os.fstat(file.fileno()).st_size, os.path.basename(path))
    except (OSError, formats.Malformed):
        return {}


def _read(file: BinaryIO, size: int, name: str) -> Counters:
    start = file.read(_LONGEST_NUMBER)
    if start.startswith(b"PK"):
        return _counters(formats.torch_zip.plain_values(file, size, _KEYS).items())
    if start.startswith(pickle_file.MAGICS):
        found = (fact for fact in facts(Opcodes(file, 0, size)) if isinstance(fact, Entries) and fact.top_level)
        return _counters(item for fact in found for item in fact.values.items())
    if start.lstrip().startswith(b"{") and isinstance(document := formats.json_file.load(file, size), dict):
        return _counters(document.items())
    if size < _LONGEST_NUMBER and start.strip().isdigit():
        return _counters([(name.partition(".")[0], int(start))])
    return {}


def _counters(values: Iterable[tuple[str, object]]) -> Counters:
    return {key: number for key, value in values if key in _KEYS and (number := as_step(value)) is not None}


def moves(before: Counters, after: Counters) -> list[Move]:
    """Those that differ."""
    shared = before.keys() & after.keys()
    return [Move(key, before[key], after[key]) for key in shared if before[key] != after[key]]


def most_telling(found: Iterable[Move]) -> Move | None:
    """One that fell, unless it is a step that begins again in each epoch; otherwise one that rose."""
    ranked = sorted(found, key=lambda move: _KEYS.index(move.key))
    if any(move.unit == "epoch" and move.after > move.before for move in ranked):
        ranked = [m for m in ranked if m.after > m.before or m.unit == "epoch" or m.key.startswith("global")]
    return next((move for move in ranked if move.after < move.before), ranked[0] if ranked else None)
