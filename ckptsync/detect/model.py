"""What detection takes and gives. All paths are relative to the run directory."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from ckptsync.base.layout import Layout
from ckptsync.disk.scan import Stamp

Opener = Callable[[str], AbstractContextManager[BinaryIO]]
"""Opens a file of the run directory for reading, or raises `OSError`. Detection has no other way to the disk."""

Role = Literal["resume", "export", "archive"]
"""What a save may do to `latest`. `export`, a best or final model, moves it only where no other kind exists.
`archive`, an old checkpoint that the trainer rewrote, only enters the history."""

State = Literal["finished", "settling", "unfinished", "unreadable"]
"""`settling` becomes `finished` if nothing changes. `unreadable` has a file that we are not allowed to read."""

Share = Literal["whole", "node_0", "follower"]
"""How much of each save is on this disk. The `lead` node has the marker, and may lack files that it lists.
A `follower` has only its own ranks' files, which are checked as those of an unknown layout are."""


@dataclass(frozen=True)
class Rules:
    settle: float = 10.0
    markers: tuple[str, ...] = ()
    checkpoint_globs: tuple[str, ...] = ()
    layouts: tuple[Layout, ...] = ()


@dataclass(frozen=True)
class Ending:
    """How the trainer stopped, where that is known. Times are by the steady clock."""

    is_success: bool = False
    """It exited 0 by itself."""
    died_at: float | None = None
    """When it failed or was killed."""
    signalled_at: float | None = None
    """When it was told to stop, unless it was then killed outright."""


@dataclass(frozen=True)
class TrainerPointer:
    """A small file or a symlink, outside any checkpoint, that tells the trainer where to resume."""

    path: str
    kind: Literal["file", "symlink"]
    text: str
    """The file's content as UTF-8, or the link's target."""
    mode: int
    mtime_ns: int
    names: tuple[str, ...]
    """The `Save.path` that it points at, then any others without which the trainer would refuse it."""


@dataclass(frozen=True)
class Save:
    """One checkpoint as it stands on disk."""

    path: str
    """Its directory or its file; of files side by side, the main one; `.` if it is the run directory itself."""
    series: str
    step: int | None
    layout: str
    state: State
    reason: str
    """For people: the evidence that it is finished, or what it still lacks."""
    files: tuple[str, ...]
    """Its files, symlinks and directories (`path` too, unless `.`), sorted. Each is among the scan's nodes."""
    finished_ns: int
    """The newest mtime among its files."""
    markers: tuple[str, ...] = ()
    """Those of `files` that tell a reader that the rest is whole, in the order in which to write them."""
    role: Role = "resume"
    pointers: tuple[TrainerPointer, ...] = ()
    """Those that point at it now. If its trainer cannot resume without one and none does, the one it would write."""
    needs: tuple[str, ...] = ()
    """Other checkpoints that its own state names, such as the best so far."""
    links: tuple[str, ...] = ()
    """Other checkpoints that its symlinks lead into."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    expects: Mapping[str, int | None] | None = None
    """The layout's list of every rank's files, here or not, each with its size if stated; None if it has none."""
    vouches: bool = False
    """Its marker or pointer is written only once every rank has finished."""
    is_marked: bool = False
    """A marker or a pointer of the trainer's says that it is whole."""
    is_guess: bool = False
    """Nothing but time says that it is finished: no marker does, and no earlier save is like it."""
    is_part: bool = False
    """Training state whose weights lie elsewhere."""
    is_temporary: bool = False
    """It is on its way to another name."""
    companions: tuple[str, ...] = ()
    """The patterns of what a declared layout says is saved with it."""
    mends: bool = False
    """It counted as finished, and has since been given more files."""
    lacks_only_state: bool = False
    """It has whole weights, and not the optimizer that the last save had. So has a final model."""


@dataclass(frozen=True)
class Known:
    """A committed save, from its manifest."""

    path: str
    series: str
    step: int | None
    layout: str
    role: Role
    finished_ns: int
    files: Mapping[str, Stamp]
    """Its files and symlinks, without directories. A symlink's stamp is not to be compared."""


@dataclass(frozen=True)
class Context:
    """What is known beside the scan."""

    committed: Mapping[str, Known] = field(default_factory=dict)
    """By path, the newest commit of each name that is on disk or is its series' newest."""
    series: Mapping[str, Known] = field(default_factory=dict)
    """The newest commit of each series, from any epoch."""
    first_sync: bool = False
    """The destination had no checkpoint at start, so what the first scan found may have been copied, in any order."""
    first_found_ns: int | None = None
    """The newest mtime at that first scan, which an earlier process may have made. A later file is the trainer's."""
    trainer: Literal["unknown", "stopped", "succeeded"] = "unknown"
    """`stopped`: nothing is writing, so there is no need to wait for quiet. `succeeded`: and it exited 0."""
    pointers: frozenset[str] = frozenset()
    """The paths of committed trainer pointers. Torn, one of these may no longer show that it is one."""
    companions: frozenset[str] = frozenset()
    """The series of large files that have moved with each save, whatever their names say."""
    passed: frozenset[tuple[str, int]] = frozenset()
    """The path and `finished_ns` of saves after which the trainer has written what always follows them."""
    share: Share = "whole"
    offered: Mapping[str, bool] = field(default_factory=dict)
    """For a follower: the path of each save that node 0 has offered, and its `Save.vouches`."""


@dataclass(frozen=True)
class Detected:
    saves: tuple[Save, ...]
    """Oldest first. A committed save whose files are unchanged is `finished`, with just its manifest's files."""
    pointers: tuple[TrainerPointer, ...]
    """Every trainer pointer on disk. One that is torn, or names nothing there, has empty `names`. None is loose."""
    loose: tuple[str, ...]
    """Every other file, symlink and empty directory."""
    recheck_at: float | None = None
    """When a verdict may change though the disk does not."""
    remains: tuple[Save, ...] = ()
    """What is left of finished saves that are being deleted: some files gone, none changed. Not saves, nor loose.
    Their state is `unfinished`, since a trainer must not find them."""
