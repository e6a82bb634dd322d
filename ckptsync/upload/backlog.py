"""The finished saves that are not yet committed, and which of them goes next. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ckptsync.detect.model import Save, TrainerPointer
from ckptsync.disk.scan import Node, Scan
from ckptsync.format.pointer import Entry, Order
from ckptsync.format.run import Run
from ckptsync.points.move import Version
from ckptsync.upload.pins import Pin


@dataclass(eq=False)
class Waiting:
    save: Save
    nodes: Mapping[str, Node]
    signature: str
    order: Order
    seen_at: float
    scan: Scan
    """The last that found it finished."""
    pointers: dict[str, TrainerPointer] = field(default_factory=dict)
    """As they were when they named it. On a slow link they have moved on by the time it commits."""
    behind: Entry | None = None
    """A checkpoint of a higher step that the run already had."""
    company: frozenset[Version] = frozenset()
    """All the checkpoints of its save, itself among them."""
    is_held: bool = False
    """The trainer has not finished the rest of its save."""
    pin: Pin | None = None
    is_pinning: bool = False
    is_confirmed: bool = False
    """Looked at a second time, and so free to go."""
    is_on_disk: bool = True
    is_awaited: bool = False
    """A drain, a flush or a sync does not end without it."""
    trouble: str | None = None
    retry_at: float = 0.0
    needs_scan_after: float = 0.0

    def __post_init__(self) -> None:
        self.size = sum(node.size for node in self.nodes.values())

    @property
    def rank(self) -> tuple[Order, int]:
        return self.order, self.save.step or 0

    @property
    def version(self) -> Version:
        return self.save.path, self.save.finished_ns

    def is_unchanged_in(self, scan: Scan) -> bool:
        return all(
            (found := scan.nodes.get(path)) is not None and (node.kind != "file" or found.stamp == node.stamp)
            for path, node in self.nodes.items()
        )


class Backlog:
    def __init__(self) -> None:
        self._waiting: dict[str, Waiting] = {}
        self._served: dict[str, int] = {}
        self._turns = 0
        self._begun: Version | None = None
        self._has_served_history = False
        self.in_flight: Waiting | None = None

    def __iter__(self) -> Iterator[Waiting]:
        """Skipping one save can remove another, so what has gone meanwhile is left out."""
        return filter(self.holds, list(self._waiting.values()))

    def __len__(self) -> int:
        return len(self._waiting)

    def get(self, signature: str) -> Waiting | None:
        return self._waiting.get(signature)

    def holds(self, waiting: Waiting) -> bool:
        return self._waiting.get(waiting.signature) is waiting

    def add(self, waiting: Waiting) -> None:
        self._waiting[waiting.signature] = waiting

    def remove(self, waiting: Waiting) -> None:
        del self._waiting[waiting.signature]

    def start(self, waiting: Waiting, run: Run) -> None:
        if waiting.company and is_ahead(waiting, run):
            self._begun = waiting.version
        self.in_flight, self._has_served_history = waiting, not is_ahead(waiting, run)
        self._turns += 1
        self._served[waiting.save.series] = self._turns

    def is_promised(self, waiting: Waiting) -> bool:
        """Another checkpoint of its save has gone first. Were a newer one to overtake it, no save would be whole."""
        return self._begun in waiting.company and self._begun != waiting.version

    def reset_turns(self) -> None:
        """Let the newest of all go next, whichever series last had the link."""
        self._served.clear()
        self._begun = None

    def newest_of(self, series: str) -> Waiting | None:
        return max((each for each in self if each.save.series == series), key=lambda each: each.rank, default=None)

    def _last_before_the_trouble(self, run: Run) -> list[Waiting]:
        """Perhaps the last good save. On a slow link it would wait for ever behind new saves of NaN."""
        found: list[Waiting] = []
        for head in (head for head in run.newest_by_series.values() if head.health_state == "unhealthy"):
            saves = [entry for entry in run.live if entry.series == head.series and entry.role != "archive"]
            since = max((entry.rank for entry in saves if entry.health_state != "unhealthy"), default=((-1, 0), 0))
            until = min((entry.rank for entry in saves if entry.rank > since), default=since)
            between = (each for each in self if each.save.series == head.series and since < each.rank < until)
            found += sorted(between, key=lambda each: each.rank)[-1:]
        return found

    def pressing(self, run: Run) -> set[Waiting]:
        """The saves that a restore would bring back, as against those that only fill in the history."""
        newest_by_series: dict[tuple[str, bool], Waiting] = {}
        for waiting in sorted(self, key=lambda each: each.rank):
            if is_ahead(waiting, run):
                newest_by_series.pop((waiting.save.series, True), None)
                newest_by_series[waiting.save.series, waiting.is_held] = waiting
        needed = {path for entry in run.newest_by_series.values() for path in entry.needs}
        for newest in newest_by_series.values():
            needed.update(
                newest.save.needs, newest.save.links, *(pointer.names for pointer in newest.pointers.values())
            )
        return {
            *newest_by_series.values(),
            *filter(self.is_promised, self),
            *self._last_before_the_trouble(run),
            *(each for each in self if each.save.path in needed and each.save.path not in run.newest_by_name),
        }

    def by_priority(self, run: Run) -> list[Waiting]:
        """Each series' newest first, the series taking turns so that none starves; then the rest, newest first."""
        pressing = self.pressing(run)
        ordered = sorted(self, key=lambda each: (each.save.role == "resume", not each.is_held, each.rank), reverse=True)

        rescued = self._last_before_the_trouble(run)

        def group(each: Waiting) -> tuple[bool, bool, bool, bool, int]:
            turn = self._served.get(each.save.series, 0) if each in pressing else 0
            # A flush may wait for a long backlog, and `latest` must not stand still until that is stored.
            is_due = each.is_awaited or (each in pressing and self._has_served_history and self.in_flight is None)
            return not is_due, not self.is_promised(each), each not in rescued, each not in pressing, turn

        ordered.sort(key=group)
        # What a save links to goes before it, or `latest` would name something that is not whole.
        unstored = {each.save.path: each for each in reversed(ordered) if each.save.path not in run.newest_by_name}
        chain = ordered[:1]
        for each in chain:
            chain += [found for path in each.save.links if (found := unstored.pop(path, None)) and not found.trouble]
        return list(dict.fromkeys([*reversed(chain), *ordered]))


def is_ahead(waiting: Waiting, run: Run) -> bool:
    """Whether it is newer than all that its series has committed."""
    newest = run.newest_by_series.get(waiting.save.series)
    return waiting.save.role != "archive" and (newest is None or waiting.rank >= newest.rank)


def copied_from(run: Run, waiting: Waiting) -> Entry | None:
    """A checkpoint of another series, and of an older save than the latest, whose bytes this may have."""
    save = waiting.save
    alike = (each for each in reversed(run.live) if (each.step, each.size) == (save.step, waiting.size))
    original = next((each for each in alike if each.series != save.series), None)
    is_old = original and run.latest and original.rank < run.latest.rank and original not in run.whole_save(run.latest)
    return original if is_old else None
