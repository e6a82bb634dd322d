"""Checkpoints that retention has dropped while the trainer still has them. They are not to be sent again."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import replace

from ckptsync.base import paths
from ckptsync.detect.model import Detected, Save, TrainerPointer
from ckptsync.detect.names import is_essential
from ckptsync.disk.scan import Scan, Stamp
from ckptsync.format.run import Run

Copies = Callable[[str], Mapping[str, Stamp]]
"""Given a save's id: the sizes and mtimes that its files have here, if those are known."""


def is_pruned(run: Run | None, save: Save, scan: Scan, copies: Copies, offered: Container[str] | None) -> bool:
    """False of a new save under the same name. `offered` is None on node 0."""
    gone = run.pruned_names.get(save.path) if run else None
    if run is None or gone is None or save.path in (offered or ()):
        return False
    if stamps := copies(gone.id):
        here = [path for path in stamps if path in scan.nodes]
        return bool(here) and all(scan.nodes[path].stamp == stamps[path] for path in here)
    finished_ns = gone.finished_ns
    mtimes = {path: scan.nodes[path].mtime_ns for path in save.files if scan.nodes[path].kind == "file"}
    old = [path for path, mtime_ns in mtimes.items() if mtime_ns <= finished_ns]
    if len(old) == len(mtimes):
        # An earlier epoch's clock may have been ahead of ours, so that a new save looks older than it.
        is_comparable = gone.id.startswith(f"{run.pointer.epoch}-") or offered is not None
        return is_comparable or save.state == "unfinished" or finished_ns in mtimes.values()
    # With its manifest gone, a file that was added later passes for its own, and would make it the newest save.
    return finished_ns in mtimes.values() and any(is_essential(paths.name(path)) for path in old)


def linked_to(saves: Iterable[Save], pointers: Iterable[TrainerPointer]) -> set[str]:
    named = {pointer.names[0] for pointer in pointers if pointer.kind == "symlink" and pointer.names}
    return named | {path for save in saves for path in save.links}


class Sieve:
    def __init__(self) -> None:
        self._last: tuple[Detected, tuple[set[str], set[str]], Detected] | None = None

    def sift(
        self,
        run: Run | None,
        detected: Detected,
        scan: Scan,
        copies: Copies,
        offered: Container[str] | None,
        kept: Collection[str],
    ) -> tuple[Detected, tuple[Save, ...]]:
        """What was detected, without them and the loose files in their directories; and the saves taken out."""
        if run is None or not run.pruned_names:
            return detected, ()
        gone = {save.path: save for save in detected.saves if is_pruned(run, save, scan, copies, offered)}
        # What a link has since come to name is stored again, and so is what the trainer has turned out to keep.
        wanted = sorted(linked_to([save for save in detected.saves if save.path not in gone], detected.pointers))
        wanted += kept
        for path in wanted:
            if path in gone and gone[path].state != "unfinished":
                wanted += gone.pop(path).links
        # As in the sweep, a directory that holds a listed checkpoint keeps its loose files.
        swept = run.pruned_names.keys() - {parent for path in run.newest_by_name for parent in paths.parents(path)}
        # The very same answer shows those who get it that nothing but logs has changed.
        if self._last is None or self._last[0] is not detected or self._last[1] != (set(gone), swept):
            saves = tuple(save for save in detected.saves if save.path not in gone)
            loose = tuple(path for path in detected.loose if swept.isdisjoint((path, *paths.parents(path))))
            self._last = detected, (set(gone), swept), replace(detected, saves=saves, loose=loose)
        return self._last[2], tuple(gone.values())
