"""Which checkpoints the retention rules keep. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Final, Self

from ckptsync.config import Best, Settings
from ckptsync.protocol.choose import best_first
from ckptsync.protocol.pointer import Entry
from ckptsync.protocol.run import Run

SAVES_KEPT_OF_A_NAME: Final = 3


@dataclass(frozen=True)
class Policy:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: tuple[Best, ...] = ()
    wait_for: tuple[str, ...] = ()
    saves_of_a_name: int | None = SAVES_KEPT_OF_A_NAME
    """For a series that no rule can judge. None keeps them all."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.keep_last, settings.keep_every, settings.keep_best, settings.wait_for)

    @property
    def has_rules(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def unknown_metrics(self, run: Run) -> list[str]:
        return [rule.metric for rule in self.keep_best if not any(rule.metric in each.metrics for each in run.entries)]

    def awaits(self, entry: Entry) -> bool:
        """An abandoned checkpoint is never delivered to an evaluator, so none is waited for."""
        return not entry.abandoned and any(entry.acks.get(name) not in ("done", "skipped") for name in self.wait_for)

    def expired(self, run: Run, protected: Collection[str]) -> list[Entry]:
        """Oldest first. `protected` are ids."""
        # The metric may be misspelt, and the best checkpoint would be gone before anyone noticed.
        if self.unknown_metrics(run):
            return []
        kept = {*protected, *(entry.id for entry in run.entries if self.awaits(entry))}
        for _, saves in groupby(sorted(run.oldest_first, key=lambda each: each.series), lambda each: each.series):
            kept.update(entry.id for entry in self._kept_of(list(saves)))
        # The save that a name stands for goes last, or the name would fall back to one that the trainer has replaced.
        kept |= {run.owners[entry.path].id for entry in run.entries if entry.id in kept}
        return [entry for entry in run.oldest_first if entry.id not in kept]

    def _kept_of(self, series: Sequence[Entry]) -> Iterator[Entry]:
        whole = [entry for entry in series if entry.role != "archive"] or series
        if not (chosen := self._by_rules([entry for entry in whole if not entry.abandoned])):
            yield from self._by_default(series)
            return
        # Twice, so that what a rollback left behind neither goes at once nor takes the place of a live save.
        for rule in (*chosen, *self._by_rules(whole)):
            yield from rule

    def _by_rules(self, saves: Sequence[Entry]) -> list[Collection[Entry]]:
        """What each rule keeps, of the rules that can judge these saves."""
        kept: list[Collection[Entry]] = []
        if self.keep_last:
            kept.append(saves[-self.keep_last :])
        by_step = {entry.step: entry for entry in saves if entry.step is not None}
        if self.keep_every and by_step:
            kept.append([entry for step, entry in by_step.items() if step % self.keep_every == 0])
        return kept + [scored[: rule.how_many] for rule in self.keep_best if (scored := best_first(saves, rule))]

    def _by_default(self, series: Sequence[Entry]) -> Iterator[Entry]:
        """A checkpoint with a name of its own is kept for ever; of a name that is overwritten, the newest few."""
        seen: dict[str, int] = {}
        for entry in reversed(series):
            seen[entry.path] = seen.get(entry.path, 0) + (not entry.abandoned)
            if entry.abandoned or self.saves_of_a_name is None or seen[entry.path] <= self.saves_of_a_name:
                yield entry
