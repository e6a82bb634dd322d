"""The verdict of a rehearsal. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Final, Literal

from ckptsync.base.paths import shown
from ckptsync.rehearse.counters import Move

_EXIT_CODES: Final = {"PASSED": 0, "FAILED": 1, "CANNOT TELL": 3}
_MOST_NAMES: Final = 4
_LOAD_IT: Final = (
    "The trainer must load its checkpoint itself. CKPTSYNC_RESUME_FROM holds the path, "
    "and docs/recipes.md gives the line for each trainer."
)


@dataclass(frozen=True)
class Outcome:
    result: Literal["PASSED", "FAILED", "CANNOT TELL"]
    reason: str
    advice: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.result]


@dataclass(frozen=True)
class Evidence:
    """Of the second start."""

    checkpoint: str
    read: Collection[str] | None
    """The files of that checkpoint that the command opened; None if its reads could not be seen."""
    unread: Collection[str]
    others_read: Collection[str]
    """The other checkpoints that it opened."""
    move: Move | None
    has_saved: bool
    exit_code: int | None
    """None if it was still running."""


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - _MOST_NAMES} more" if len(ordered) > _MOST_NAMES else ""
    return ", ".join(map(shown, ordered[:_MOST_NAMES])) + rest


def judge(seen: Evidence) -> Outcome:
    """A pass takes both: that the checkpoint was read, and that the next save is further on."""
    name, move = shown(seen.checkpoint), seen.move
    if move and move.after < move.before:
        did = "" if seen.read is None else "read it, but " if seen.read else "never read it, and "
        reason = f"{name} came back at {move.unit} {move.before}; the command {did}next saved {move.unit} {move.after}"
        way_on = "Have the trainer restore its step counter and its optimizer too, not only the weights."
        return Outcome("FAILED", reason, (way_on if seen.read else _LOAD_IT,))
    if seen.exit_code:
        reason = f"the command exited with {seen.exit_code} once {name} had come back; its output is above"
        return Outcome("FAILED", reason, () if seen.read else (_LOAD_IT,))
    if seen.read is None:
        reason = "the kernel did not report what the command read"
        return Outcome("CANNOT TELL", reason, ("Run it on this machine, and see that inotify has watches to spare.",))
    if not seen.read and (seen.has_saved or seen.exit_code == 0):
        instead = f"; it read {listed(seen.others_read)}" if seen.others_read else ""
        outside = "It went on from a file that is no part of that checkpoint, and that a new machine may not have."
        reason = f"{name} came back, and the command never read it{instead}"
        return Outcome("FAILED", reason, (outside, _LOAD_IT) if move else (_LOAD_IT,))
    did = f"read {name}" if seen.read else f"has not read {name}"
    if not seen.has_saved:
        if seen.exit_code == 0:
            return Outcome(
                "CANNOT TELL", f"the command {did}, and ended without saving again", ("Let it train longer.",)
            )
        return Outcome(
            "CANNOT TELL", f"the command {did}, and did not save again in time", ("Give a longer --timeout.",)
        )
    unread = (f"It did not read {listed(seen.unread)}. See that training needs nothing there.",) if seen.unread else ()
    if move is None:
        way_on = "Put the step in the checkpoint's name, or save it in the checkpoint under the key `step`."
        return Outcome(
            "CANNOT TELL", f"the command {did}, but no step shows that it went on from there", (way_on, *unread)
        )
    reason = f"the command {did}, of {move.unit} {move.before}, and next saved {move.unit} {move.after}"
    return Outcome("PASSED", reason, unread)
