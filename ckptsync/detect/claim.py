"""What a layout says about a save. The completeness check does the rest, in the same way for all of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckptsync.detect.model import Role, TrainerPointer

PathTest = Callable[[str], bool]


def never(path: str) -> bool:
    return False


def always(path: str) -> bool:
    return True


@dataclass(frozen=True)
class Signal:
    """A trainer's word that a save is whole: a marker, or a pointer."""

    name: str
    mtime_ns: int
    covers: PathTest = always
    """The files that the trainer writes before it. If one of them is newer, the signal is an earlier save's."""
    conclusive: bool = True
    """If not, other ranks may still add files: the save must match the last one, or settle."""


@dataclass(frozen=True)
class Claim:
    layout: str
    lacks: str = ""
    """Why it is not finished, if the layout can tell."""
    signal: Signal | None = None
    markers: tuple[str, ...] = ()
    listed: Collection[str] = ()
    """Files that belong to it whatever their name or age."""
    sized: Collection[str] = ()
    """Raw data whose size the layout has checked. A structure check could mistake its first bytes for a format."""
    obsolete: Collection[str] = ()
    """What an earlier save into this directory left, and the layout's list no longer names. These are not stored."""
    accounts_for: PathTest = never
    """Given a name in an earlier save: whether the layout's own list makes it needless to ask for that one."""
    expects: Mapping[str, int | None] | None = None
    vouches: bool = False
    """As in `Save`. On a follower: node 0's signal speaks for the files here."""
    alone: bool = False
    """Its name is not that of one file among several."""
    is_temporary: bool = False
    is_part: bool = False
    """It has no weights. That is no flaw if another series has them."""
    companions: tuple[str, ...] = ()
    unproven: str = ""
    """Why it is not finished, unless another save of its series shows what a whole one looks like."""
    step: int | None = None
    role: Role | None = None
    strips_old: bool = False
    """The trainer later replaces old checkpoints with smaller ones."""
    needs: tuple[str, ...] = ()
    """Paths as the trainer wrote them."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    pointers: tuple[TrainerPointer, ...] = ()
    """Those that the trainer writes for it. The completeness check fills in `mtime_ns` and `names`."""


@dataclass(frozen=True)
class Candidate:
    """Files that are, or are becoming, one checkpoint."""

    path: str
    series: str
    files: tuple[str, ...]
    """Files and symlinks."""
    claim: Claim
    directories: tuple[str, ...] = ()
    """Empty for files side by side. The run directory is the empty path."""
    parts: tuple[Claim, ...] = ()
    """Of directories in it that have a layout of their own."""
    temporaries: tuple[str, ...] = ()

    @cached_property
    def claims(self) -> tuple[Claim, ...]:
        return (*self.parts, self.claim)


def pointer_file(path: str, text: str) -> TrainerPointer:
    return TrainerPointer(path, "file", text, 0o644, 0, ())


def pointer_link(path: str, target: str) -> TrainerPointer:
    return TrainerPointer(path, "symlink", target, 0o777, 0, ())


def some(names: Collection[str]) -> str:
    """A few of the names, for a message."""
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
