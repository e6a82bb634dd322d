"""Gives each new save its place in the run, and says so if its step has gone backwards."""

from collections.abc import Mapping
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now
from ckptsync.detect.model import Save
from ckptsync.disk.scan import Scan
from ckptsync.format.pointer import Order, reach_of
from ckptsync.history.ordering import Placed, Setback, after, higher_than, is_saved_again, place, place_found, placed
from ckptsync.history.pointer_store import History
from ckptsync.upload.backlog import Backlog, Waiting
from ckptsync.workspace.workspace import Workspace

_CLOCK_STEPPED_BACK_NS: Final = 60 * 10**9
_MOMENT: Final = 0.1


class Placer:
    def __init__(
        self, history: History, workspace: Workspace, backlog: Backlog, inherited: Mapping[str, Order]
    ) -> None:
        self._history = history
        self._workspace = workspace
        self._backlog = backlog
        self._inherited = inherited
        self._found: Mapping[str, Order] | None = None
        """The places of the saves that were there before we were, by their signatures."""
        self._uncommitted: dict[tuple[str, int | None], Order] = {}
        self._began: dict[str, float] = {}
        self._seen_after: dict[tuple[str, int], list[Order]] = {}
        """By a save's path and mtime, the last place that had been given when it was first seen so."""
        self._looked_at = float("-inf")
        self._warned_of: set[str] = set()

    def saw(self, scan: Scan, new: Mapping[str, Save], unfinished: Mapping[str, Save]) -> None:
        """`new` are the finished saves that are not committed, by their signatures."""
        run = self._history.run
        if self._found is None:
            # After `--take-over` the run goes on from this directory as it is, however far the stored one had got.
            is_taken_over = run.latest and run.latest.order[0] < run.pointer.epoch and run.latest.path not in scan.nodes
            self._found = place_found(new, run.pointer.epoch, None if is_taken_over else run, self._workspace.settle)
        here = (*unfinished, *(save.path for save in new.values()))
        self._began = {path: self._began.get(path, scan.at) for path in here}
        given = sorted([*(each.order for each in self._backlog), *([run.latest.order] if run.latest else [])])
        before, self._seen_after = self._seen_after, {}
        # By the steady clock, so that it holds whatever the other has done meanwhile.
        last_scan_ns = (scan.at - (steady_now() - self._looked_at) - _MOMENT) * 1e9
        self._looked_at = steady_now()
        for save in (*unfinished.values(), *new.values()):
            # Not so an old save that has only come to be needed again, or that `cp -p` or `mv` has brought.
            has_changed = any(scan.nodes[path].changed_at == scan.at for path in save.files)
            has_changed = has_changed and save.finished_ns >= last_scan_ns
            state = save.path, save.finished_ns
            self._seen_after[state] = before.get(state, given[-1:] if has_changed else [])
        self._uncommitted = {
            (path, step): order
            for (path, step), order in self._uncommitted.items()
            # A name may be listed for an earlier save, as after a rollback.
            if path in scan.nodes and (path not in run.newest_by_name or run.newest_by_name[path].order < order)
        }

    def has_placed(self, save: Save) -> bool:
        return (save.path, save.step) in self._uncommitted

    def order_of(self, save: Save, signature: str, scan: Scan) -> Order:
        if signature in self._inherited:
            order = self._inherited[signature]
        elif self._found and signature in self._found:
            order = self._despite_the_clock(self._found[signature], save, scan, trusts_time=save.step is None)
        else:
            # One that is touched while it waits must not overtake the later ones.
            order = self._uncommitted.get((save.path, save.step)) or self._order_of_seen(save, scan)
        # What is on disk under a name came after what was there before, whatever its mtime says.
        order = max([order, *(after(each.order) for each in self._backlog if each.save.path == save.path)])
        if save.step is not None:
            self._uncommitted[save.path, save.step] = order
        return order

    def _order_of_seen(self, save: Save, scan: Scan) -> Order:
        run, reach = self._history.run, reach_of(save.path, save.step)
        queued = self._queued_in(save.series)
        others = placed(run.live, save.series)
        others += [Placed(each.order, found) for each in queued if (found := reach_of(each.save.path, each.save.step))]
        trusts_time = is_saved_again(save, run) or not self._is_copied(save, scan, queued)
        order = place((run.pointer.epoch, save.finished_ns), reach, others, trusts_time=trusts_time)
        # What was seen to happen later is later, whatever the clock has done in between.
        if trusts_time:
            order = max([order, *map(after, self._seen_after[save.path, save.finished_ns])])
        return self._despite_the_clock(order, save, scan, trusts_time=trusts_time)

    def _queued_in(self, series: str) -> list[Waiting]:
        return [each for each in self._backlog if each.save.series == series and each.save.role != "archive"]

    def _despite_the_clock(self, order: Order, save: Save, scan: Scan, *, trusts_time: bool) -> Order:
        run, reach = self._history.run, reach_of(save.path, save.step)
        earlier = [run.newest_by_name[save.path].order] if save.path in run.newest_by_name else []
        # Where one has been moved past a clock that was set back, those that were written after it must follow.
        earlier += [each.order for each in self._backlog if reach is None and each.save.finished_ns < save.finished_ns]
        # Or `latest` would stand still until a clock that was set back had caught up.
        if run.latest and run.latest.order[1] > scan.at * 1e9 + _CLOCK_STEPPED_BACK_NS and trusts_time:
            earlier += [run.latest.order, *(each.order for each in self._backlog)]
        elif reach is None and (newest := run.newest_by_series.get(save.series)) and newest.order[1] > scan.at * 1e9:
            earlier += [newest.order, *(each.order for each in self._queued_in(save.series))]
        return max([order, *map(after, earlier)])

    def _is_copied(self, save: Save, scan: Scan, queued: list[Waiting]) -> bool:
        """Whether it came hard on the heels of a higher step, with no time for a trainer to start again in between."""
        mtimes = (scan.nodes[path].mtime_ns / 1e9 for path in save.files if scan.nodes[path].kind == "file")
        began = min([self._began.get(save.path, scan.at), *mtimes])
        newest = self._history.run.newest_by_series.get(save.series)
        ended = [each.save.finished_ns for each in queued if each.is_on_disk]
        ended += [newest.finished_ns] if newest and newest.path in scan.nodes else []
        return any(abs(began - finished_ns / 1e9) < self._workspace.settle for finished_ns in ended)

    def check_step(self, waiting: Waiting, *, has_waited: bool) -> None:
        """One that `has_waited` under other mtimes has been touched, so its time says nothing."""
        save = waiting.save
        if self._workspace.group.rank or waiting.signature in self._inherited:
            return
        if (higher := higher_than(self._history.run, save)) is None:
            return
        # An older save that is only now being sent is no news.
        is_fresh = not has_waited and save.finished_ns > higher.committed_at * 1e9
        if waiting.rank > higher.rank or is_fresh:
            waiting.behind = higher
            if higher.id not in self._warned_of:
                self._warned_of.add(higher.id)
                log.warning(str(Setback(save.path, save.step or 0, higher)), step=save.step, highest_step=higher.step)
