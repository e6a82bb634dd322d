"""When each waiting save was begun, and when its name was saved before it: what an offer's window is made from."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckptsync.disk.scan import Scan
from ckptsync.format.run import Run
from ckptsync.upload.backlog import Backlog, Waiting


class Timing(NamedTuple):
    began_ns: int | None
    """None for a save that was there before we were."""
    previous_ns: int | None


class Timings:
    def __init__(self) -> None:
        self._began_ns: dict[str, int] = {}
        self._last_of_name: dict[str, int] = {}
        self._timings: WeakKeyDictionary[Waiting, Timing] = WeakKeyDictionary()

    def of(self, waiting: Waiting) -> Timing:
        return self._timings[waiting]

    def admitted(self, waiting: Waiting, run: Run, *, is_first_scan: bool) -> None:
        path, finished_ns = waiting.save.path, waiting.save.finished_ns
        newest_of_name = run.newest_by_name.get(path)
        # An earlier epoch's clock may have been ahead, and would narrow the window until no part fits into it.
        committed_ns = (
            newest_of_name.finished_ns if newest_of_name and newest_of_name.order[0] == run.pointer.epoch else None
        )
        previous_ns = self._last_of_name.get(path, committed_ns)
        self._timings[waiting] = Timing(
            None if is_first_scan else min(self._began_ns.get(path, finished_ns), finished_ns),
            previous_ns if previous_ns is not None and previous_ns < finished_ns else None,
        )
        self._last_of_name[path] = finished_ns

    def saw(self, scan: Scan, unfinished: Mapping[str, float], backlog: Backlog) -> None:
        """`unfinished` gives each unfinished save's last change. Names that have left the disk are forgotten."""
        self._began_ns = {path: self._began_ns.get(path) or int(at * 1e9) for path, at in unfinished.items()}
        waiting = {each.save.path for each in backlog}
        self._last_of_name = {p: ns for p, ns in self._last_of_name.items() if p in scan.nodes or p in waiting}
