"""Evidence from a pointer that a trainer moves to each save once it is whole."""

from dataclasses import replace

from ckptsync.detect.claim import Claim, PathTest, Signal
from ckptsync.detect.names import base, join, parent
from ckptsync.detect.numbers import guessed_step
from ckptsync.detect.tree import Disk


def tracked(
    disk: Disk, claim: Claim, save: str, *, tracker: str, named: str | None, covers: PathTest, conclusive: bool
) -> Claim:
    """Adds to `claim` what follows from `tracker` naming `named`, a sibling of `save`."""
    if claim.lacks:
        return claim
    if named == base(save):
        signal = Signal(base(tracker), disk.nodes[tracker].mtime_ns, covers, conclusive)
        return replace(claim, signal=signal, vouches=conclusive)
    if not named:
        # It can be turned off, and some trainers remove or empty it for a moment at each save.
        return replace(claim, signal=None, unproven=f"{base(tracker)} does not name it")
    if _is_later(disk, named, save):
        # It has moved on, perhaps past a save that was killed: check this one as if there were no tracker.
        return replace(claim, signal=None)
    return replace(claim, lacks=f"{base(tracker)} does not name it")


def _is_later(disk: Disk, named: str, save: str) -> bool:
    theirs, ours = guessed_step(named), guessed_step(base(save))
    if theirs is not None and ours is not None:
        return theirs > ours
    return disk.newest(disk.below(join(parent(save), named))) > disk.newest(disk.below(save))
