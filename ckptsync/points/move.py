"""One checkpoint, or one file beside the checkpoints, being written once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Final

from ckptsync.detect import names
from ckptsync.detect.model import Save, TrainerPointer
from ckptsync.detect.names import base, stem_words
from ckptsync.detect.numbers import guessed_step
from ckptsync.detect.runs import number_in, role_in_run
from ckptsync.detect.shape import is_by_product

Version = tuple[str, int]
"""A checkpoint's path and `finished_ns`, which tell one save of a name from the next."""

_SAME_SIZE: Final = 0.02
_MOST_LOOKED_AT: Final = 64


@dataclass(eq=False)
class Move:
    path: str
    start: float
    end: float
    """Both by the steady clock."""
    mtime_ns: int
    scan: int
    """The number of the scan that first saw it; 0 if it was there already."""
    size: int = 0
    is_whole: bool = True
    save: Save | None = None
    file: TrainerPointer | None = None
    """What a small file held."""
    is_large: bool = False
    is_new: bool = False
    """A file that had not been there before."""
    is_past: bool = False
    """The save that it came with is over, so whatever is written to it next is another save's."""
    is_rewrite: bool = False
    """A small file that got the bytes which it had."""
    is_released: bool = False
    """A checkpoint that was part of a restore point before we looked."""
    was_cut_short: bool = False
    """An earlier process saw the trainer die just after it."""
    is_guess: bool = False
    is_marked: bool = False
    """As it was judged when it was new: a trainer pointer soon moves on."""
    has_state: bool | None = None
    """Whether a checkpoint holds an optimizer's state; None if nobody has looked."""
    replaces: Version | None = None
    """What counted as finished, and has since gone on growing."""

    @cached_property
    def role(self) -> str:
        return role_in_run(self.path)

    @cached_property
    def number(self) -> int | None:
        """The one in its name that may be a step."""
        return guessed_step(base(self.path)) if self.save else number_in(self.path)

    @property
    def roles_within(self) -> set[str]:
        """A file may have moved on its own before it was known for a part of this checkpoint."""
        return {role_in_run(path) for path in (self.save.files if self.save else ())[:_MOST_LOOKED_AT]} - {self.role}

    @property
    def version(self) -> Version:
        return self.path, self.mtime_ns

    @property
    def place(self) -> tuple[float, int]:
        return self.end, self.mtime_ns

    @property
    def is_part(self) -> bool:
        """Of no use without the weights, which lie elsewhere."""
        return self.save is None or self.save.is_part

    @property
    def is_export(self) -> bool:
        """It looks like a final model. If it comes with every save, it is the weights of each."""
        return self.save is not None and self.save.role == "export"

    @property
    def is_called_latest(self) -> bool:
        return bool(stem_words(base(self.path)) & names.LATEST_WORDS)

    @property
    def is_called_a_part(self) -> bool:
        said = names.PART_WORDS - {"model", "weights"} | {"rank", "node", "shard", "reward", "value"}
        return any(names.words(name) & said for name in self.path.split("/"))

    @property
    def is_result(self) -> bool:
        """A score or a note of the best so far. A save is whole without it."""
        return self.save is None and (
            is_by_product(self.role) or names.is_result(self.path) or names.is_export(base(self.path))
        )

    def is_twin_of(self, other: "Move") -> bool:
        """Whether they carry one step."""
        if self.number is not None and self.number == other.number:
            return True
        return bool(self.save and other.save) and self.step is not None and self.step == other.step

    def looks_like(self, other: "Move") -> bool:
        """Whether it may be a copy of the other, or the next save in another slot."""
        if not (self.save and other.save and self.is_whole and other.is_whole):
            return False
        is_as_large = abs(self.size - other.size) <= _SAME_SIZE * self.size
        return is_as_large and len(self.save.files) == len(other.save.files)

    @property
    def step(self) -> int | None:
        return self.save.step if self.save else None
