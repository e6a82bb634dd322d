"""Shares the connections, and the bandwidth limit, between checkpoints and loose files so that neither starves."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from ckptsync.base.tasks import steady_now
from ckptsync.transfer.width import Width

Lane = Literal["checkpoint", "loose"]


@dataclass
class Turn:
    size: int
    """The bytes that it moves. For one that learns that only once it has its connection."""


class Link:
    def __init__(self, slots: int, bytes_per_second: int | None = None, most_slots: int = 0) -> None:
        """With no limit on the bytes, it takes up to `most_slots` connections if they turn out to help."""
        self._width = Width(slots, 0 if bytes_per_second else most_slots)
        self._rate = bytes_per_second
        self._busy: Counter[Lane] = Counter()
        self._queues: dict[Lane, deque[asyncio.Future[None]]] = {"checkpoint": deque(), "loose": deque()}
        self._last: Lane = "loose"
        self._turn = asyncio.Lock()

    @property
    def slots(self) -> int:
        return self._width.slots

    @property
    def is_limited(self) -> bool:
        return bool(self._rate)

    def share_for_guesses(self, size: int) -> int:
        """How many transfers of `size` keep the link busy. Under a limit, more would only hold up what comes next."""
        return min(self.slots, max(1, self._rate // size) + 1) if self._rate else self.slots

    @asynccontextmanager
    async def slot(self, lane: Lane, size: int = 0) -> AsyncIterator[Turn]:
        """A connection for sending or fetching `size` bytes."""
        granted = asyncio.get_running_loop().create_future()
        self._queues[lane].append(granted)
        self._grant()
        try:
            await granted
            if self._rate and size:
                async with self._turn:
                    await asyncio.sleep(size / self._rate)
            turn, is_full, began = Turn(size), self._busy.total() >= self.slots, steady_now()
            yield turn
            if is_full:
                self._width.note(turn.size, began, steady_now())
        finally:
            if not granted.cancelled():
                self._busy[lane] -= 1
                self._grant()

    def _grant(self) -> None:
        while self._busy.total() < self.slots and (lane := self._next_lane()):
            granted = self._queues[lane].popleft()
            if not granted.cancelled():
                self._busy[lane] += 1
                self._last = lane
                granted.set_result(None)

    def _next_lane(self) -> Lane | None:
        if not self._queues["loose"]:
            return "checkpoint" if self._queues["checkpoint"] else None
        if not self._queues["checkpoint"]:
            return "loose"
        # Loose files get an eighth of a busy link; with one connection the two kinds take turns.
        owed = self._busy["loose"] < max(1, self.slots // 8) and (self.slots > 1 or self._last != "loose")
        return "loose" if owed else "checkpoint"
