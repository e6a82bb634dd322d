"""The writer's sign of life, and its last word. It only spares a successor a guess: the pointer is what fences."""

import asyncio
import os
from collections.abc import Awaitable
from contextlib import suppress
from typing import Annotated, Final, NoReturn

from pydantic import Field

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now, together, wait_at_most
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.documents import Count, Document, Id, Seconds
from ckptsync.format.pointer import Pointer
from ckptsync.format.verdict import Verdict
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient

LONGEST_WAIT: Final = 120.0
_MISSED_BEATS: Final = 3
_SLOW_REQUEST: Final = 2.0
_TIME_TO_LAND: Final = 1.0
_TIME_FOR_LAST_WORD: Final = 2.0
_CLOCK_SKEW: Final = 60.0
_MOST_LISTED: Final = 50


class Heartbeat(Document):
    nonce: Id
    member: Id
    host: str
    pid: int
    interval: Annotated[float, Field(gt=0)]
    at: Seconds
    lag_seconds: float = 0
    lag_bytes: Count = 0
    pending_files: Count = 0
    coming: Count = 0
    """Checkpoints that are waiting to commit, or that lack only their settle time."""
    local_step: Count | None = None
    unfinished: dict[str, str] = Field(default_factory=dict)
    missing_nodes: tuple[Count, ...] = ()
    verdict: Verdict | None = None

    def is_overdue(self, now: float) -> bool:
        return now - self.at > _MISSED_BEATS * self.interval + _SLOW_REQUEST

    def lag_at_most(self, now: float) -> float:
        """Whatever was saved since a silent writer was last heard from may be lost too."""
        is_silent = self.verdict is None and self.is_overdue(now)
        return self.lag_seconds + (now - self.at if is_silent else 0.0)

    def is_stale(self, now: float) -> bool:
        """Overdue, whatever the two clocks may differ by."""
        return self.is_overdue(now - _CLOCK_SKEW)


async def last_of(client: StoreClient, pointer: Pointer) -> Heartbeat | None:
    """The last beat of the writer that the pointer names."""
    with suppress(Damaged):
        beat = await client.load(Heartbeat, keys.heartbeat(pointer.epoch))
        if beat and beat.nonce == pointer.nonce:
            return beat
    return None


class Heart:
    def __init__(self, history: History, interval: float) -> None:
        self._history = history
        self._client = history.client
        self._interval = interval

    async def keep_beating(self) -> NoReturn:
        """Ends only by finding that we are fenced."""
        while True:
            await self.beat()
            await asyncio.sleep(self._interval)
            await self._history.refresh()

    async def say_last_word(self, verdict: Verdict, *closing: Awaitable[object]) -> None:
        """A store that is down must not hold up the exit, nor hide its cause. `closing` shares the same time."""
        with suppress(CkptsyncError):
            await wait_at_most(_TIME_FOR_LAST_WORD, together(self.beat(verdict), *closing))

    async def beat(self, verdict: Verdict | None = None) -> None:
        pointer, progress, now = self._history.run.pointer, self._client.progress, self._client.runtime.now()
        if pointer.nonce != self._history.nonce:
            return
        beat = Heartbeat(
            nonce=pointer.nonce,
            member=pointer.members[0],
            host=self._client.runtime.host,
            pid=os.getpid(),
            interval=self._interval,
            at=now,
            lag_seconds=progress.lag(now),
            lag_bytes=progress.lag_bytes,
            pending_files=progress.pending_files,
            coming=progress.waiting_checkpoints + progress.settling_checkpoints,
            local_step=progress.local_step,
            unfinished=dict(list(progress.unfinished.items())[-_MOST_LISTED:]),
            missing_nodes=progress.missing_nodes,
            verdict=verdict,
        )
        # A request goes on though its caller is cancelled. Landing on the last word, it would make a stop a death.
        if (earlier := self._history.last_beat) and not earlier.done():
            with suppress(CkptsyncError):
                await wait_at_most(_TIME_TO_LAND, earlier)
        write = asyncio.ensure_future(self._client.write(keys.heartbeat(pointer.epoch), beat.encode(), Expect.ANYTHING))
        write.add_done_callback(lambda _: write.cancelled() or write.exception())  # Or asyncio may log a traceback.
        self._history.last_beat = write
        await (write if verdict else asyncio.shield(write))

    async def predecessor(self, member: str | None, wait: float) -> Heartbeat | None:
        """The beat of another writer that is still alive after `wait` seconds; None as soon as none is."""
        runtime = self._client.runtime
        began = changed = steady_now()
        last = None
        first = True
        while (run := await self._history.refresh()) is not None:
            beat = await last_of(self._client, run.pointer)
            if beat and (beat.verdict or beat.is_stale(runtime.now())):
                return None
            # We hold this directory's lock, so an earlier writer of it on this host is dead.
            if beat and (beat.member, beat.host) == (member, runtime.host):
                return None
            if first:
                log.info("waiting to see whether the last writer has stopped", host=beat.host if beat else None)
            elif beat != last:
                changed = steady_now()
                if beat and changed - began >= wait:
                    return beat
            last, first = beat, False
            interval = min(beat.interval if beat else self._interval, LONGEST_WAIT / _MISSED_BEATS)
            if steady_now() - changed >= _MISSED_BEATS * interval:
                return None
            await asyncio.sleep(min(interval / 2, 1.0))
        return None
