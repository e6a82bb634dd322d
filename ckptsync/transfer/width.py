"""Finds how many connections the link can use, by doubling them for as long as that moves more bytes."""

from typing import Final

from ckptsync.stores.base import MIN_PART_SIZE

_GAIN_WORTH_KEEPING: Final = 1.1
# Below this the link is slow, not the connections too few, and more of them would only bring timeouts nearer.
_LEAST_RATE_OF_A_CONNECTION: Final = 4 << 20
_SECONDS_BETWEEN_TRIALS: Final = 60.0


class Width:
    def __init__(self, first: int, most: int) -> None:
        self.slots = first
        self._most = most
        self._before: tuple[int, float] | None = None
        """During a trial, the slots before it and the rate that they gave."""
        self._since = float("-inf")
        self._count, self._bytes, self._seconds = 0, 0, 0.0

    def note(self, size: int, began: float, ended: float) -> None:
        """Of a transfer that began with every connection in use."""
        if size < MIN_PART_SIZE or began < self._since:
            return
        self._count, self._bytes, self._seconds = self._count + 1, self._bytes + size, self._seconds + ended - began
        if self._count >= 2 * self.slots and self._seconds:
            self._decide(self._bytes / self._seconds, ended)
            self._count, self._bytes, self._seconds = 0, 0, 0.0

    def _decide(self, rate_of_one: float, now: float) -> None:
        before, self._before, rate = self._before, None, rate_of_one * self.slots
        self._since = now + _SECONDS_BETWEEN_TRIALS
        if before and rate < _GAIN_WORTH_KEEPING * before[1]:
            self.slots = before[0]
        elif self.slots < self._most and rate_of_one >= _LEAST_RATE_OF_A_CONNECTION:
            self._before, self._since = (self.slots, rate), now
            self.slots = min(2 * self.slots, self._most)
