"""A run as one reading of the pointer shows it, and the changes that an update can make to it. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ckptsync.base import paths
from ckptsync.detect.numbers import pattern, serial_number
from ckptsync.format.pointer import Entry, Order, Outcome, Pointer, PointerRef, Pruned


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

    def cutoff(self, base: Entry, others: Iterable[Order] = ()) -> Order | None:
        """Where the run moved on from `base`: the order of its successor in its series, among `others` too."""
        series = (entry.order for entry in self.entries if entry.series == base.series and entry.role != "archive")
        orders = (*series, *others, base.successor or base.order)
        return min((order for order in orders if order > base.order), default=None)

    def but(self, entries: Iterable[Entry] | None = None, **changes: object) -> "Run":
        return Run(self.pointer.but(**changes), self.entries if entries is None else tuple(entries))

    def ended(self) -> "Run":
        return self if self.has_ended else self.but(ended_in=self.pointer.epoch)

    def with_commit(self, entry: Entry, seconds: float = 0.0) -> "Run":
        """`seconds` is how long the commit took."""
        # An update whose reply was lost is tried again, and by then `prune` may have deleted the files.
        if self.has_listed(entry.id):
            return self
        latest = entry if displaces(entry, self.latest) else self.latest
        return self.but((*self.entries, entry), checkpoint=latest, commits=self.pointer.commits.plus(seconds))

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
        changed[base.id] = base.but(abandoned=False)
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
        if self.latest and self.latest.id in ids:
            best = max(
                run.entries, key=lambda each: (not each.abandoned, each.role == "resume", each.rank), default=None
            )
            run = run.but(checkpoint=best)
        return run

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
