"""What a trainer that is gone has left on this disk: which saves are whole, and which files are of one that is not."""

import math
from dataclasses import dataclass, field
from typing import Final

from ckptsync.base import paths
from ckptsync.base.tasks import steady_now
from ckptsync.detect.model import Ending, Save
from ckptsync.detect.runs import run_of
from ckptsync.disk.excludes import final_name
from ckptsync.format.run import Run
from ckptsync.points.burst import Burst
from ckptsync.points.move import Move
from ckptsync.points.observer import Sight
from ckptsync.points.tracker import Tracker
from ckptsync.workspace.workspace import ScanResult, Workspace

_ONE_SAVE: Final = 1.0


@dataclass
class LeftOnDisk:
    lacking: dict[str, str] = field(default_factory=dict)
    """By path, the finished checkpoints whose saves are not whole, and why."""
    likely_whole: set[str] = field(default_factory=set)
    """Those of them that lack nothing that we know of, and have an optimizer."""
    leads: dict[str, Save] = field(default_factory=dict)
    """By the path of each checkpoint of a whole save, the one to give the trainer."""
    own_files: set[str] = field(default_factory=set)
    """The small files of whole saves."""
    later_files: set[str] = field(default_factory=set)
    """Those that were written for a save that is not whole."""


async def look_at(workspace: Workspace, run: Run | None, scanned: ScanResult) -> LeftOnDisk:
    """By the very rules that a watcher goes by."""
    left, scan, now = LeftOnDisk(), scanned.scan, steady_now()
    if workspace.group.rank:
        return left
    tracker = Tracker(workspace.open, workspace.settle, run)
    sight = Sight(scan, scanned.detected, now, lambda save: workspace.index.entry_of(save, scan))
    # What was left under a temporary name shows when the trainer died.
    temporaries = [node for path, node in scan.excluded.items() if final_name(paths.name(path)) is not None]
    mtimes = [node.mtime_ns for node in temporaries] + [
        save.finished_ns for save in scanned.detected.saves if save.is_temporary
    ]
    newest_ns = max((save.finished_ns for save in scanned.detected.saves), default=0)
    has_temporaries = bool(mtimes) and max(mtimes) >= newest_ns
    ending = Ending(died_at=now - (scan.at - max(mtimes) / 1e9) if has_temporaries else None)
    tracker.update(await workspace.runtime.offload(lambda: tracker.look(sight)), now, run, ending, ())
    last_whole = {run_of(burst.lead.path): burst for burst in tracker.bursts if not burst.lacks}
    for burst in tracker.bursts:
        whole = last_whole.get(run_of(burst.lead.path))
        # No trainer looks at what lies before a whole save.
        if burst.lacks and not (whole and whole.start > burst.start):
            left.lacking |= {move.path: burst.lacks for move in burst.saves if not move.is_released}
            left.later_files |= {move.path for move in burst.files}
            if all(move.is_whole and move.was_cut_short for move in burst.saves) and burst.lead.has_state:
                left.likely_whole |= {move.path for move in burst.saves}
        elif burst.lead.save and not burst.lacks:
            left.leads |= {move.path: burst.lead.save for move in burst.saves}
            left.own_files |= {move.path for move in burst.files if not _is_written_again(move, burst, run)}
    for burst in tracker.open:
        for move in (
            *tracker.files_after(burst),
            *(move for move in burst.files if _is_written_again(move, burst, run)),
        ):
            # One that only ever follows the checkpoints, and has changed alone, was edited by hand.
            leads = any(True in tracker.habits.order_of(move.role, save.role) for save in burst.saves)
            if leads or burst.lacks or has_temporaries or not move.is_whole:
                left.later_files.add(move.path)
    for burst in (burst for burst in tracker.open if burst.lacks):
        ends = (each.saves_end for each in tracker.bursts if not each.lacks and each.start < burst.start)
        since = max(ends, default=-math.inf)
        left.later_files |= {
            move.path
            for move in tracker.files
            if move.end > since and run_of(move.path) in ("", run_of(burst.lead.path))
        }
    left.later_files -= left.own_files
    return left


def _is_written_again(file: Move, burst: Burst, run: Run | None) -> bool:
    """Whether the stored point has this save's state of it, and the disk a later one."""
    lead = run.newest_by_name.get(burst.lead.path) if run and burst.is_released else None
    point = run and lead and run.whole_save(lead)[0].point
    first_ns = burst.began_ns - int((burst.saves[0].end - burst.start + _ONE_SAVE) * 1e9)
    return any(
        ref.path == file.path and first_ns <= ref.mtime_ns < file.mtime_ns for ref in (point.files if point else ())
    )
