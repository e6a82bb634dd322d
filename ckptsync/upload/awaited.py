"""Which saves a flush, a sync or a drain waits for, and which of those it will never get. No I/O."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from ckptsync.detect.model import Save
from ckptsync.disk.scan import Scan
from ckptsync.history.pointer_store import History
from ckptsync.upload.backlog import Backlog, Waiting, is_ahead
from ckptsync.upload.losses import Loss, Losses


class Awaited:
    def __init__(self, history: History, backlog: Backlog) -> None:
        self._history = history
        self._backlog = backlog
        self._askers = 0
        self._owed: dict[str, set[str]] = {}
        """The series whose next save is awaited, each with the paths that were under way when somebody asked."""
        self.losses = Losses()
        self._unsettled: dict[str, Save] = {}
        """By path. They lacked only their settle time when somebody asked, and nothing has come of them."""

    @contextmanager
    def asking(self) -> Iterator[None]:
        """What the last to ask has left awaited would go on taking the link, and would fail the next flush."""
        self.keep_asking()
        try:
            yield
        finally:
            self._askers -= 1
            if not self._askers:
                self._owed, self.losses, self._unsettled = {}, Losses(), {}
                for waiting in self._backlog:
                    waiting.is_awaited = False

    def keep_asking(self) -> None:
        self._askers += 1

    def add(self, under_way: Collection[Save], losses: Iterable[Loss]) -> None:
        """The whole backlog, and these."""
        for waiting in self._backlog:
            waiting.is_awaited, waiting.retry_at, waiting.trouble = True, 0.0, None
        self._owe(under_way)
        latest = self._history.run.latest
        # One that was skipped a moment before the call is no safer than one that is skipped a moment after.
        for loss in losses:
            if latest is None or loss.waiting.rank > latest.rank:
                self.losses.add(loss)

    def stop_expecting(self) -> None:
        self._owed.clear()

    @property
    def is_caught_up(self) -> bool:
        return not any(waiting.is_awaited and not waiting.trouble for waiting in self._backlog)

    def is_owed(self, save: Save) -> bool:
        return save.series in self._owed

    def follow_renames(self, scan: Scan, appeared: Collection[Save]) -> None:
        """An owed save that goes as others appear may be one of those, in another series."""
        gone = {path for paths in self._owed.values() for path in paths if path not in scan.nodes}
        if gone and appeared:
            self._owed = {series: paths - gone for series, paths in self._owed.items()}
            self._unsettled = {path: save for path, save in self._unsettled.items() if path not in gone}
            self._owe(appeared)

    def saw(self, scan: Scan, arrived: Iterable[Waiting], unfinished: Mapping[str, Save], busy: set[str]) -> None:
        """`arrived` have just joined the backlog. `busy` are the paths of the `unfinished` that may end soon."""
        served = set()
        for waiting in arrived:
            if self._is_named(waiting.save) or (self.is_owed(waiting.save) and is_ahead(waiting, self._history.run)):
                waiting.is_awaited = True
                served.add(waiting.save.series)
        self._owe([save for save in unfinished.values() if save.path in self._owed.get(save.series, ())])
        self._unsettled = {
            path: save
            for path, save in self._unsettled.items()
            if (path in unfinished or path not in scan.nodes) and (save.series not in served or path in busy)
        }
        for series in served:
            # What has come may be the older of two, as after a touch or a copy.
            if rest := self._owed.pop(series, set()) & busy:
                self._owed[series] = rest
            if loss := self.losses.of(series):
                self._await_successor(loss.waiting)

    def skipped(self, loss: Loss) -> None:
        if loss.waiting.is_awaited:
            self.losses.add(loss)
            self._await_successor(loss.waiting)

    def replaced(self, waiting: Waiting) -> None:
        """Its name has other files now. They may only have been touched, and then no newer save stands in for it."""
        if not waiting.is_awaited:
            return
        if namesakes := [each for each in self._backlog if each.save.path == waiting.save.path]:
            max(namesakes, key=lambda each: each.rank).is_awaited = True
        else:
            self._owe([waiting.save])

    def never_finished(self) -> list[str]:
        """The paths of the unsettled saves that are newer than the latest."""
        latest = self._history.run.latest
        return [path for path, save in self._unsettled.items() if not latest or save.finished_ns > latest.finished_ns]

    def _is_named(self, save: Save) -> bool:
        return save.path in self._owed.get(save.series, ()) or save.path in self._unsettled

    def _owe(self, saves: Iterable[Save]) -> None:
        for save in saves:
            self._owed.setdefault(save.series, set()).add(save.path)
            if save.state == "settling":
                self._unsettled[save.path] = save

    def _await_successor(self, lost: Waiting) -> None:
        if is_ahead(lost, self._history.run):
            successor = self._backlog.newest_of(lost.save.series)
            if successor and successor.rank >= lost.rank:
                successor.is_awaited = True
            else:
                self._owe([lost.save])
