"""Marks a run as ended, from outside its writer."""

from typing import Final, Literal

from ckptsync.base.log import log
from ckptsync.errors import NoCheckpoint, NotOurs, NotSafe
from ckptsync.format.run import Run
from ckptsync.history.heartbeat import Heartbeat, knock, last_of
from ckptsync.history.pointer_store import History
from ckptsync.history.polling import readings

WriterState = Literal["running", "stopped", "silent"]

_INTERVAL: Final = 0.5
# The first new beat may have been put together before we began.
_FRESH_BEATS: Final = 2


def writer_state(beat: Heartbeat | None, now: float) -> WriterState:
    if beat and beat.verdict:
        return "stopped"
    return "running" if beat and not beat.is_overdue(now) else "silent"


async def finish(history: History, timeout: float | None) -> None:
    """Only once a live writer has committed what it has, or followers would end before the last checkpoint."""
    where, run = history.client.location, await history.refresh()
    if run is None:
        raise NoCheckpoint(f"nothing has been synced to {where} yet")
    epoch = run.pointer.epoch

    def end(run: Run) -> Run:
        if run.pointer.epoch != epoch:
            raise NotOurs(f"the run in {where} has been resumed meanwhile, so it is not marked as ended")
        return run.ended()

    if not run.has_ended:
        await _outwait_writer(history, timeout)
        await history.update(end)


async def _outwait_writer(history: History, timeout: float | None) -> None:
    runtime = history.client.runtime
    last, heard_at, fresh = None, runtime.now(), -1
    async for _ in readings(history, _INTERVAL, timeout):
        beat = await last_of(history.client, history.run.pointer)
        if beat is None or beat.verdict or beat.is_stale(runtime.now()):
            if beat and beat.verdict and not beat.verdict.safe:
                log.warning("the writer stopped with something not safe; `ckptsync status` names it")
            return
        if beat != last:
            if fresh < 0:
                log.info("waiting for the writer to commit what it has", host=beat.host)
            await knock(history, beat)
            last, heard_at, fresh = beat, runtime.now(), fresh + 1
        # By our own clock alone, since the writer's may differ.
        is_dead = beat.but(rest=0).is_overdue(beat.at + runtime.now() - heard_at)
        if is_dead or (fresh >= _FRESH_BEATS and not beat.coming):
            return
    raise NotSafe(f"the writer was still at work after {timeout:g} s, so the run is not marked as ended")
