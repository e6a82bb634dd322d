"""A run as one reading of the pointer shows it, and the changes that an update can make to it. No I/O."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from ckptsync.base import paths
from ckptsync.detect.names import parent
from ckptsync.detect.numbers import pattern, serial_number
from ckptsync.detect.runs import lineage_of, role_in_run, run_of
from ckptsync.format.health import Health, Mark
from ckptsync.format.pointer import Entry, Habit, Order, Outcome, Point, Pointer, PointerRef, Pruned

_ONE_BURST_NS: Final = 10 * 10**9


@dataclass(frozen=True)
class Run:
    pointer: Pointer
    entries: tuple[Entry, ...]
    """The whole history, pages included, in the order of commit."""

    @property
    def latest(self) -> Entry | None:
        return self.pointer.checkpoint

    @cached_property
    def by_id(self) -> dict[str, Entry]:
        return {entry.id: entry for entry in self.entries}

    @cached_property
    def oldest_first(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.rank)

    @cached_property
    def live(self) -> list[Entry]:
        return [entry for entry in self.oldest_first if not entry.abandoned]

    @cached_property
    def settled(self) -> "Run":
        """As a resume sees it: what is held counts as abandoned."""
        return self.abandoning([entry.id for entry in self.live if entry.held])

    @cached_property
    def state_roles(self) -> frozenset[str]:
        """Of the small files that are known to change with the saves."""
        habits = self.pointer.habits
        times = Counter(role for habit in habits for role in habit.files)
        return frozenset(role for role in times if times[role] > 1 or any(role in habit.sure for habit in habits))

    def whole_save(self, entry: Entry) -> list[Entry]:
        """The checkpoints that were saved with it and are still listed, the lead first."""
        lead = self.by_id.get(entry.lead or "", entry)
        return [lead, *(self.by_id[each] for each in (lead.point.parts if lead.point else ()) if each in self.by_id)]

    def unhealthy_part(self, entry: Entry) -> Entry | None:
        """Of its save. Sound weights beside an optimizer of NaN are no point to resume from."""
        return next((each for each in (entry, *self.whole_save(entry)) if each.health_state == "unhealthy"), None)

    def roles_missing_from(self, entry: Entry) -> list[str]:
        """What comes with every save, and was written over before anyone knew that it belonged to this one."""
        lead, *_ = own = self.whole_save(entry)
        alike = [habit for habit in self.pointer.habits if role_in_run(lead.path) in habit.roles]
        if lead.point is None or len(alike) < 2 or lead == self.latest:
            return []
        here = {role_in_run(each.path) for each in own} | {
            role_in_run(ref.path) for ref in (*lead.point.files, *lead.pointers)
        }
        usual = set.intersection(*(set(habit.roles) - set(habit.optional) for habit in alike[-2:]))
        return sorted(usual - here)

    def is_whole_save_listed(self, entry: Entry) -> bool:
        lead, *parts = self.whole_save(entry)
        return not lead.lead and not entry.held and len(parts) == len(lead.point.parts if lead.point else ())

    @cached_property
    def saves_of(self) -> dict[str, list[Entry]]:
        """The saves of each name, oldest first."""
        saves: dict[str, list[Entry]] = {}
        for entry in self.oldest_first:
            saves.setdefault(entry.path, []).append(entry)
        return saves

    @cached_property
    def newest_by_name(self) -> dict[str, Entry]:
        """The save that each name stands for: its newest, and an abandoned one only for want of another."""
        return {entry.path: entry for entry in (*self.oldest_first, *self.live)}

    @cached_property
    def newest_by_series(self) -> dict[str, Entry]:
        """The newest save of each series."""
        return newest_of_each_series(self.live)

    @cached_property
    def pruned(self) -> dict[str, Pruned]:
        """By id."""
        return {gone.id: gone for gone in self.pointer.pruned}

    @cached_property
    def pruned_names(self) -> dict[str, Pruned]:
        """The last save of each name that has none left."""
        return {gone.path: gone for gone in self.pointer.pruned if gone.path not in self.newest_by_name}

    @cached_property
    def tagged(self) -> dict[str, Entry]:
        return {tag: entry for entry in self.entries for tag in entry.tags}

    @property
    def half_done(self) -> str | None:
        """For people: why it is of no use as it is."""
        what = {"cp": "a copy to it", "rm": "its deletion"}.get(command := self.pointer.busy_with or "")
        return what and f"{what} is under way or was cut short, and the same `ckptsync {command}` finishes that"

    @property
    def has_ended(self) -> bool:
        return self.pointer.ended_in == self.pointer.epoch

    def has_listed(self, save_id: str) -> bool:
        return save_id in self.by_id or save_id in self.pruned

    def is_reused(self, path: str) -> bool:
        return path in self.newest_by_name or path in self.pruned_names

    def is_retired(self, path: str, series: str, step: int | None) -> bool:
        if _retired_key(series) not in self.pointer.retired:
            return False
        highest, number = self.pointer.retired[_retired_key(series)], _number_of(path, step)
        return highest is None or number is None or number <= highest or path in self.pruned_names

    def is_fresh_name(self, path: str, series: str, step: int | None) -> bool:
        """Whether its files may take their mirrored keys. A delete sent for a name once listed may yet land."""
        return path not in self.newest_by_name and not self.is_retired(path, series, step)

    def successor_of(self, base: Entry) -> Order | None:
        """The order of the next save of its series."""
        orders = self._orders_by_series.get(base.series, [])
        following = orders[bisect_right(orders, base.order) :][:1]
        return min((order for order in (*following, base.successor or base.order) if order > base.order), default=None)

    @cached_property
    def _orders_by_series(self) -> dict[str, list[Order]]:
        orders: dict[str, list[Order]] = {}
        for entry in (entry for entry in self.oldest_first if entry.role != "archive"):
            orders.setdefault(entry.series, []).append(entry.order)
        return orders

    def cutoff(self, base: Entry, others: Iterable[Order] = ()) -> Order | None:
        """Where the run moved on from the save of `base`: where the next began, among `others` too."""
        own = self.whole_save(base)
        end = max(entry.order for entry in own)
        cutoff = min(
            (each for each in (*filter(None, map(self.successor_of, own)), *others) if each > end), default=None
        )
        first = bisect_right(self.oldest_first, end, key=lambda entry: entry.order)
        last = bisect_left(self.oldest_first, cutoff, key=lambda entry: entry.order) if cutoff else None
        later = [entry for entry in self.oldest_first[first:last] if entry.role != "archive"]
        cutoff = next((entry.order for entry in later if _is_of_a_later_save(entry, own)), cutoff)
        # A best model with no step may be written just before the checkpoint that it belongs to.
        exports = (entry.order for entry in later if entry.role == "export" and entry.step is None)
        early = (each for each in exports if cutoff and each < cutoff and _is_just_before(each, cutoff, end))
        return min(early, default=cutoff)

    def but(self, entries: Iterable[Entry] | None = None, **changes: object) -> "Run":
        return Run(self.pointer.but(**changes), self.entries if entries is None else tuple(entries))

    def ended(self) -> "Run":
        return self if self.has_ended else self.but(ended_in=self.pointer.epoch)

    def with_commit(self, entry: Entry, seconds: float = 0.0) -> "Run":
        """`seconds` is how long the commit took."""
        # An update whose reply was lost is tried again, and by then `prune` may have deleted the files.
        if self.has_listed(entry.id):
            return self
        entry = entry.but(continues=self._series_continued_by(entry))
        latest = entry if displaces(entry, self.latest) and not entry.held else self.latest
        return self.but((*self.entries, entry), checkpoint=latest, commits=self.pointer.commits.plus(seconds))

    def _series_continued_by(self, entry: Entry) -> str | None:
        """The run resumed from the folder of an earlier launch, and this one's first save goes on from that step."""
        if head := self.newest_by_series.get(entry.series):
            return head.continues
        base = self.by_id.get(self.pointer.base or "")
        for head in self.newest_by_series.values() if base and entry.role == "resume" else ():
            is_resumed = base and run_of(head.path) == run_of(base.path) and head.order[0] < entry.order[0]
            is_further = entry.reach and head.reach and entry.reach > head.reach
            if is_resumed and is_further and lineage_of(head.series) == lineage_of(entry.series):
                return head.continues or head.series
        return None

    def with_point(self, lead_id: str, point: Point, mended: Collection[str], habits: tuple[Habit, ...]) -> "Run":
        """Makes one save of its checkpoints, and one that a resume may choose. `mended` were parts of it."""
        if any(each not in self.by_id or self.by_id[each].abandoned for each in (lead_id, *point.parts)):
            return self
        changed = {entry.id: entry.but(lead=None) for entry in self.whole_save(self.by_id[lead_id])[1:]}
        changed |= {each: self.by_id[each].but(abandoned=True, held=True) for each in mended if each in self.by_id}
        changed |= {each: self.by_id[each].but(point=None, lead=lead_id, held=False) for each in point.parts}
        changed[lead_id] = lead = self.by_id[lead_id].but(point=point, lead=None, held=False, cut_short=False)
        is_latest = self.latest is not None and self.latest.id in (*point.parts, *mended)
        # A copy scrambles the order of two series, but within one the steps have decided.
        own = [changed[each] for each in (lead_id, *point.parts)]
        rivals = {entry.series: entry for entry in (self.whole_save(self.latest) if self.latest else ())}
        pairs = [(entry, rivals[entry.series]) for entry in own if entry.series in rivals and entry.reach]
        pairs = [(entry, rival) for entry, rival in pairs if rival.id != entry.id]
        is_later = displaces(*pairs[0]) if pairs else any(displaces(entry, self.latest) for entry in own)
        is_latest = is_latest or is_later
        if all(self.by_id[each] == entry for each, entry in changed.items()) and (not is_latest or self.latest == lead):
            return self
        # Where every save is one checkpoint alone, there is nothing to remember.
        habits = habits if any(len(habit.roles) > 1 for habit in habits) else ()
        return self.but(checkpoint=lead if is_latest else self.latest, habits=habits)._replacing(changed)

    def holding(self, ids: Collection[str], *, cut_short: bool) -> "Run":
        """For checkpoints that have turned out to be a part of a save that was never finished."""
        held = {each: self.by_id[each].but(held=True, cut_short=cut_short) for each in ids if each in self.by_id}
        if all(self.by_id[each] == entry for each, entry in held.items()):
            return self
        run = self._replacing(held)
        return run._choosing_latest() if run.latest and run.latest.held else run

    def abandoning(self, ids: Collection[str]) -> "Run":
        return self._replacing({each: self.by_id[each].but(abandoned=True) for each in ids}) if ids else self

    def _choosing_latest(self) -> "Run":
        def fitness(each: Entry) -> tuple[object, ...]:
            return not each.abandoned, each.role == "resume", not each.lead, each.rank

        return self.but(checkpoint=max((each for each in self.entries if not each.held), key=fitness, default=None))

    def with_restore(self, seconds: float) -> "Run":
        if self.pointer.restored_in == self.pointer.epoch:
            return self
        return self.but(restores=self.pointer.restores.plus(seconds), restored_in=self.pointer.epoch)

    def with_acks(self, ids: Iterable[str], consumer: str, outcome: Outcome, metrics: Mapping[str, float]) -> "Run":
        changed = {}
        for entry in (self.by_id[save_id] for save_id in ids if save_id in self.by_id):
            said = "done" if entry.acks.get(consumer) == "done" else outcome
            acked = entry.but(acks={**entry.acks, consumer: said}, metrics={**entry.metrics, **metrics})
            if acked != entry:
                changed[entry.id] = acked
        return self._replacing(changed) if changed else self

    def with_health(self, verdicts: Mapping[str, Health]) -> "Run":
        """By id."""
        due = (entry for entry in map(self.by_id.get, verdicts) if entry and entry.health != verdicts[entry.id])
        changed = {entry.id: entry.but(health=verdicts[entry.id]) for entry in due}
        return self._replacing(changed) if changed else self

    def with_marks(self, ids: Iterable[str], said: Mark | None) -> "Run":
        due = (entry for entry in map(self.by_id.get, ids) if entry and entry.marked != said)
        changed = {entry.id: entry.but(marked=said) for entry in due}
        return self._replacing(changed) if changed else self

    def with_tag(self, tag: str, save_id: str | None) -> "Run":
        """On that checkpoint and on no other."""
        holders = (entry for entry in self.entries if tag in entry.tags or entry.id == save_id)
        tags = {each.id: {*each.tags} - {tag} | ({tag} if each.id == save_id else set()) for each in holders}
        return self._replacing({each: self.by_id[each].but(tags=tuple(sorted(tags[each]))) for each in tags})

    def with_pointer(self, save_id: str, ref: PointerRef) -> "Run":
        entry = self.by_id.get(save_id)
        if entry is None or ref in entry.pointers:
            return self
        refs = (*(other for other in entry.pointers if other.path != ref.path), ref)
        return self._replacing({entry.id: entry.but(pointers=refs)})

    def rolled_back(self, base: Entry, cutoff: Order | None, damaged: Collection[str] = ()) -> "Run":
        """With `damaged` nobody asked for it, so the higher steps of an earlier try stay."""

        def is_left_behind(entry: Entry) -> bool:
            is_later = (cutoff is not None and entry.order >= cutoff) or entry.behind == base.id
            return entry.id in damaged or is_later or (not damaged and _outruns(entry, base))

        changed = {entry.id: entry.but(abandoned=True) for entry in self.live if is_left_behind(entry)}
        own = (entry for entry in self.whole_save(base) if entry.id not in damaged)
        changed |= {entry.id: entry.but(abandoned=False, held=False, cut_short=False) for entry in (*own, base)}
        pruned = tuple(
            gone.but(abandoned=True) if gone.finished_ns > base.finished_ns else gone for gone in self.pointer.pruned
        )
        return self.but(checkpoint=base, pruned=pruned)._replacing(changed)

    def retiring(self, path: str, series: str, step: int | None) -> "Run":
        highest, number = self.pointer.retired.get(_retired_key(series), 0), _number_of(path, step)
        highest = None if highest is None or number is None else max(highest, number)
        return self.but(retired={**self.pointer.retired, _retired_key(series): highest})

    def without(self, dropped: Collection[Entry]) -> "Run":
        ids = {entry.id for entry in dropped}
        pruned = [Pruned.of(entry) for entry in self.oldest_first if entry.id in ids]
        run = self.but((entry for entry in self.entries if entry.id not in ids), pruned=(*self.pointer.pruned, *pruned))
        for entry in dropped:
            run = run.retiring(entry.path, entry.series, entry.step)
        return run._replacing(self._predecessors_of(ids))

    def losing(self, lost: Collection[Entry]) -> "Run":
        """For checkpoints whose objects somebody else has deleted. Those that are still on disk are stored again."""
        ids = {entry.id for entry in lost}
        run = self.but(entry for entry in self.entries if entry.id not in ids)
        return run._choosing_latest() if self.latest and self.latest.id in ids else run

    def _predecessors_of(self, ids: Collection[str]) -> dict[str, Entry]:
        """Each save that stays while its successor goes, with a note of where that was."""
        noted, before = {}, dict[str, Entry]()
        for entry in (entry for entry in self.oldest_first if entry.role != "archive"):
            last, before[entry.series] = before.get(entry.series), entry
            if last and entry.id in ids and last.id not in ids:
                noted[last.id] = last.but(successor=min(entry.order, last.successor or entry.order))
        return noted

    def _replacing(self, changed: dict[str, Entry]) -> "Run":
        latest = self.latest and changed.get(self.latest.id, self.latest)
        return self.but((changed.get(entry.id, entry) for entry in self.entries), checkpoint=latest)


def _is_of_a_later_save(entry: Entry, own: Collection[Entry]) -> bool:
    """Of one that follows the checkpoints `own`. Format 1 does not say what was saved together, so its steps do."""
    if all(run_of(entry.path) != run_of(each.path) for each in own):
        return False
    if entry.point or entry.lead or entry.held:
        return any(each.point or each.lead for each in own)
    steps = [each.step for each in own if each.step is not None and parent(each.path) == parent(entry.path)]
    return entry.step is not None and bool(steps) and entry.step > max(steps)


def _is_just_before(order: Order, following: Order, before: Order) -> bool:
    return order[0] == following[0] and following[1] - order[1] < min(order[1] - before[1], _ONE_BURST_NS)


def _outruns(entry: Entry, base: Entry) -> bool:
    """A save may be younger than a higher step of another try, which a trainer would find first."""
    if not (base.abandoned or base.behind) or entry.series != base.series:
        return False
    return entry.reach is not None and base.reach is not None and entry.reach > base.reach


def _retired_key(series: str) -> str:
    """With every number taken out, as format 1 had it."""
    directory, slash, name = series.rpartition("/")
    return directory + slash + pattern(name)


def _number_of(path: str, step: int | None) -> int | None:
    """By the name where it can be: `slot-0` comes back with ever higher steps, and is no fresher for that."""
    name = paths.name(path)
    if not any(map(str.isdigit, name)):
        return None
    return step if (number := serial_number(name)) is None else number


def newest_of_each_series(oldest_first: Iterable[Entry]) -> dict[str, Entry]:
    return {entry.series: entry for entry in oldest_first if entry.role != "archive"}


def displaces(entry: Entry, latest: Entry | None) -> bool:
    if latest is None:
        return True
    # A trainer resumes from its own checkpoints, however recent an export is.
    if (entry.role == "resume") != (latest.role == "resume"):
        return entry.role == "resume"
    return entry.rank >= latest.rank
