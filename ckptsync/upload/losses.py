"""Saves that were skipped, and why."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from ckptsync.base.progress import SkipReason
from ckptsync.upload.backlog import Waiting

EXPLANATIONS: Final[dict[SkipReason, str]] = {
    "deleted": "it was deleted before it could be stored",
    "overwritten": "it was overwritten before it could be stored",
    "pin_budget": "it was deleted, and holding on to it would have taken more disk than the pin budget",
    "never_finished": "it was deleted before it counted as finished",
    "missing_node": "another node did not store its part",
}


class Loss(NamedTuple):
    waiting: Waiting
    cause: str


class Losses:
    """The newest of each series."""

    def __init__(self) -> None:
        self._by_series: dict[str, Loss] = {}

    def __iter__(self) -> Iterator[Loss]:
        return iter(self._by_series.values())

    def of(self, series: str) -> Loss | None:
        return self._by_series.get(series)

    def add(self, loss: Loss) -> None:
        series = loss.waiting.save.series
        if (known := self.of(series)) is None or known.waiting.rank < loss.waiting.rank:
            self._by_series[series] = loss

    def forget(self, path: str) -> None:
        self._by_series = {series: loss for series, loss in self._by_series.items() if loss.waiting.save.path != path}
