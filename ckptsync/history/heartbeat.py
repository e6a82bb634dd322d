"""The writer's sign of life, and its last word. It only spares a successor a guess: the pointer is what fences.

A watcher with nothing to lose rests: it beats seldom, and only looks at the pointer, which costs a twelfth of a write.
Its trainer may save at any moment, so a resting beat excuses nobody from waiting. Whoever must know whether it is alive
knocks, by a change to the pointer, and it answers within the three heartbeats that a dead writer is given.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Final, NoReturn

from pydantic import Field

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now, together, wait_at_most
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.documents import Count, Document, Id, Seconds
from ckptsync.format.pointer import Pointer
from ckptsync.format.run import Run
from ckptsync.format.verdict import Verdict
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import Expect
from ckptsync.transfer.client import StoreClient

LONGEST_WAIT: Final = 120.0
_MISSED_BEATS: Final = 3
_BEATS_A_REST: Final = 20
_TIME_TO_ANSWER: Final = 0.4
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
    rest: Seconds = 0
    """If the writer is idle: how long it will be until its next beat, unless somebody knocks."""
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
        return now - self.at > self.rest + _MISSED_BEATS * self.interval + _SLOW_REQUEST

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


async def knock(history: History, beat: Heartbeat) -> None:
    """Have the writer beat quickly, if it is resting. Any number of knocks after one beat are one update."""

    def knocking(run: Run) -> Run:
        return run if run.pointer.knock == beat.at or run.pointer.nonce != beat.nonce else run.but(knock=beat.at)

    if beat.rest:
        await history.update(knocking)


class Heart:
    def __init__(self, history: History, interval: float) -> None:
        self._history = history
        self._client = history.client
        self._interval = interval
        self._looked_at = 0.0
        self._outwaited: Heartbeat | None = None

    async def keep_beating(self) -> NoReturn:
        """Ends only by finding that we are fenced."""
        while True:
            await self.beat()
            await asyncio.sleep(self._interval)
            await self._history.refresh()

    async def keep_beating_or_resting(self) -> NoReturn:
        """Like `keep_beating`, for a writer whose `Progress` shows all that it has to lose."""
        knocked, awake_until, last_news = self._history.run.pointer.knock, 0.0, None

        def is_woken() -> bool:
            return self._history.run.pointer.knock != knocked or self._news() != last_news

        while True:
            if self._history.run.pointer.knock != knocked:
                knocked, awake_until = self._history.run.pointer.knock, steady_now() + LONGEST_WAIT + self._interval
            news = self._news()
            is_idle = news is not None and news == last_news and steady_now() >= awake_until
            last_news = news
            await self.beat(rest=_BEATS_A_REST * self._interval if is_idle else 0.0)
            if is_idle:
                await self._rest(is_woken)
            else:
                await asyncio.sleep(self._interval)
                self._looked_at = steady_now()
                await self._history.refresh()

    async def _rest(self, is_woken: Callable[[], bool]) -> None:
        ends_at = steady_now() + _BEATS_A_REST * self._interval
        between_looks = max(self._interval, _MISSED_BEATS * self._interval - _TIME_TO_ANSWER)
        while not is_woken() and (now := steady_now()) < ends_at:
            if (looks_at := self._looked_at + between_looks) > now:
                await asyncio.sleep(min(self._interval, looks_at - now, ends_at - now))
            else:
                self._looked_at = now
                await self._history.refresh()

    def _news(self) -> object | None:
        """What `status` should show without delay. None while there is something to lose."""
        progress = self._client.progress
        # A growing log that waits for its turn is no reason to wake.
        is_behind = progress.lag(self._client.runtime.now()) - progress.lag_by_choice > self._interval
        if not progress.ready or is_behind or progress.waiting_checkpoints or progress.settling_checkpoints:
            return None
        return progress.commits, progress.local_step, [*progress.unfinished], progress.missing_nodes

    async def say_last_word(self, verdict: Verdict, *closing: Awaitable[object]) -> None:
        """A store that is down must not hold up the exit, nor hide its cause. `closing` shares the same time."""
        with suppress(CkptsyncError):
            await wait_at_most(_TIME_FOR_LAST_WORD, together(self.beat(verdict), *closing))

    async def beat(self, verdict: Verdict | None = None, *, rest: float = 0.0) -> None:
        pointer, progress, now = self._history.run.pointer, self._client.progress, self._client.runtime.now()
        if pointer.nonce != self._history.nonce:
            return
        beat = Heartbeat(
            nonce=pointer.nonce,
            member=pointer.members[0],
            host=self._client.runtime.host,
            pid=os.getpid(),
            interval=self._interval,
            rest=rest,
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
            asked_at = steady_now()
            beat = await last_of(self._client, run.pointer)
            if beat and (beat.verdict or beat.is_stale(runtime.now()) or beat == self._outwaited):
                return None
            # We hold this directory's lock, so an earlier writer of it on this host is dead.
            if beat and (beat.member, beat.host) == (member, runtime.host):
                return None
            if beat and beat.rest and first:
                await knock(self._history, beat)
                if wait and await self._has_overslept(beat):
                    return None
                changed = steady_now()
            if first:
                log.info("waiting to see whether the last writer has stopped", host=beat.host if beat else None)
            elif beat != last:
                changed = steady_now()
                if beat and changed - began >= wait:
                    return beat
                if beat:
                    await knock(self._history, beat)
            last, first = beat, False
            interval = min(beat.interval if beat else self._interval, LONGEST_WAIT / _MISSED_BEATS)
            # Those who would refuse a live writer can afford to give a slow answer more time.
            patience = (_MISSED_BEATS + bool(beat and beat.rest and not wait)) * interval
            if asked_at - changed >= patience:
                self._outwaited = beat
                return None
            await asyncio.sleep(max(0.0, min(interval / 2, 1.0, changed + patience - steady_now())))
        return None

    async def _has_overslept(self, beat: Heartbeat) -> bool:
        """Just after a knock. The store's own clock needs no allowance for skew, which on top of a rest is long."""
        asked = await self._client.stat(keys.POINTER)
        said = await self._client.stat(keys.heartbeat(self._history.run.pointer.epoch))
        if not (asked and asked.written_at and said and said.written_at):
            return False
        return beat.is_overdue(beat.at + asked.written_at - said.written_at)
