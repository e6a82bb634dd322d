"""A new save's place among those of its series, and whether its step has gone backwards. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Final, NamedTuple

from ckptsync.base import paths
from ckptsync.base.paths import shown
from ckptsync.detect.model import Save
from ckptsync.detect.numbers import epoch_in, guessed_step, pattern, stated_step
from ckptsync.format.pointer import Entry, Order, Reach, reach_of
from ckptsync.format.run import Run

_MOST_SLOTS: Final = 4


class Placed(NamedTuple):
    order: Order
    reach: Reach


def placed(entries: Iterable[Entry], series: str) -> list[Placed]:
    own = (entry for entry in entries if entry.series == series and entry.role != "archive")
    return [Placed(entry.order, entry.reach) for entry in own if entry.reach]


def place(by_time: Order, reach: Reach | None, others: Iterable[Placed], *, trusts_time: bool) -> Order:
    """Only a save that is known to have been made after a higher step comes after it."""
    ranked = sorted(others)
    if reach is None or not ranked:
        return by_time
    head = ranked[-1]
    if reach > head.reach:
        is_of_an_earlier_try = any(other.reach > reach and other.order > by_time for other in ranked)
        return by_time if is_of_an_earlier_try else max(by_time, after(head.order))
    if trusts_time or reach == head.reach:
        return by_time
    while ranked and ranked[-1].reach > reach:
        following = ranked.pop()
    order = min(by_time, (following.order[0], following.order[1] - 1))
    # Where there is no room between the two, equal orders are told apart by their steps.
    return max(order, ranked[-1].order) if ranked else order


def after(order: Order) -> Order:
    return order[0], order[1] + 1


def lowest_first(saves: Mapping[str, Save]) -> list[tuple[str, Save]]:
    return sorted(saves.items(), key=lambda pair: (reach_of(pair[1].path, pair[1].step) or (0, 0), pair[1].finished_ns))


def place_found(saves: Mapping[str, Save], epoch: int, run: Run | None, settle: float) -> dict[str, Order]:
    """For saves that nobody saw being written, by any names for them. A copy gives them mtimes in any order."""
    series: dict[str, list[Placed]] = {}
    orders: dict[str, Order] = {}
    newest: dict[str, str] = {}
    for name, save in lowest_first(saves):
        others = series.get(save.series) or series.setdefault(save.series, placed(run.live if run else (), save.series))
        reach, newest_of_name = reach_of(save.path, save.step), run.newest_by_name.get(save.path) if run else None
        order = place((epoch, save.finished_ns), reach, others, trusts_time=bool(run and is_saved_again(save, run)))
        orders[name] = max(order, after(newest_of_name.order)) if newest_of_name else order
        others += [Placed(orders[name], reach)] if reach else []
        newest |= {save.series: name} if reach and save.role == "resume" else {}
    # Nor do times within moments of each other tell the order of two series, such as `version_9/` and `version_10/`.
    ranked = sorted(newest.values(), key=lambda name: (saves[name].step, orders[name]))
    for lower, name in pairwise(ranked):
        if abs(orders[lower][1] - orders[name][1]) < settle * 1e9 and saves[name].step != saves[lower].step:
            orders[name] = max(orders[name], after(orders[lower]))
    return orders


def is_saved_again(save: Save, run: Run) -> bool:
    """New bytes under a stored name are a trainer's doing. A pruned name may have been copied back."""
    return save.path in run.newest_by_name or _is_slot(save, run)


def higher_than(run: Run, save: Save) -> Entry | None:
    """The furthest checkpoint that the trainer could have gone on from, if this save is short of it."""
    reach = reach_of(save.path, save.step)
    own = [entry for entry in run.live if entry.series == save.series and entry.role == "resume"]
    if reach is None or save.role != "resume" or _is_slot(save, run):
        return None
    rivals = [*own, *(run.by_id[entry.behind] for entry in own if entry.behind in run.by_id)]
    # A trainer that starts afresh may do so in a new folder, such as Lightning's `version_1`.
    if run.latest and run.latest.id == run.pointer.base and _family(run.latest.path) == _family(save.path):
        rivals.append(run.latest)
    live = (entry for entry in rivals if not entry.abandoned and (entry.reach or reach) > reach)
    return max(live, key=lambda entry: (entry.reach, entry.rank), default=None)


def _is_slot(save: Save, run: Run) -> bool:
    """The numbers of `ckpt_0.pt` and `ckpt_1.pt`, which are written in turn, are no steps."""
    name = paths.name(save.path)
    is_bare = stated_step(name) is None and epoch_in(name) is None and guessed_step(name) == save.step
    steps = (entry.step or 0 for entry in run.live if entry.series == save.series)
    return is_bare and run.is_reused(save.path) and max(steps, default=0) <= _MOST_SLOTS


def _family(path: str) -> list[str]:
    return [pattern(name) for name in path.split("/")]


@dataclass(frozen=True)
class Setback:
    """The step has gone backwards, and nobody has rolled the run back."""

    path: str
    step: int
    higher: Entry

    @classmethod
    def of(cls, run: Run) -> "Setback | None":
        last_committed = {entry.series: entry for entry in run.entries if not entry.abandoned}
        for entry in (*reversed(run.newest_by_series.values()), *last_committed.values()):
            higher = run.by_id.get(entry.behind or "")
            if higher and not higher.abandoned:
                return cls(entry.path, entry.step or 0, higher)
        return None

    @property
    def steps(self) -> int:
        return max(1, (self.higher.step or 0) - self.step)

    def __str__(self) -> str:
        higher = self.higher
        return (
            f"the step went backwards: {shown(self.path)} is step {self.step}, and the run had reached step "
            f"{higher.step} ({shown(higher.path)}), which is kept. The trainer probably did not load its checkpoint: "
            "check its resume flag. To go back, stop it and run "
            f"`ckptsync resume RUN_DIR DEST --checkpoint {higher.id}`. If this was meant, "
            f"`ckptsync prune DEST --checkpoint {higher.id}` removes the higher one"
        )
