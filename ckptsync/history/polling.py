"""Reads the pointer again and again, for those who wait on it; and sets the pace at which idle nodes poll."""

import asyncio
from collections.abc import AsyncIterator
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.settings import NodeSettings
from ckptsync.stores.base import StoreError, Transient

_FIRST_PAUSE: Final = 0.05
_IDLE_POLLS_A_SECOND: Final = 8
_LATE_BEATS: Final = 2


def idle_pause(nodes: int, settings: NodeSettings) -> float:
    """Between an idle node's readings of the one object in which node 0 speaks to it, a new one at each heartbeat.

    The group shares a budget. Past the size at which a node would be slow to hear of a call, only a far larger one.
    """
    longest = min(3 * settings.heartbeat, settings.node_timeout / 3)
    return max(min(1.0, settings.heartbeat), min(nodes / _IDLE_POLLS_A_SECOND, longest), nodes / 200)


def rely_on_node_0(history: History, nodes: int, settings: NodeSettings, *, is_at_work: bool) -> None:
    """To be called with each new word from node 0. It is not `is_at_work` once it drains or has stopped.

    Node 0 polls for fences and restart requests, and stops at either. So while it works, no other node need poll.
    """
    until = steady_now() + idle_pause(nodes, settings) + _LATE_BEATS * settings.heartbeat
    history.covered_until = until if is_at_work else float("-inf")


async def readings(history: History, interval: float, timeout: float | None) -> AsyncIterator[Run | None]:
    """Ends after `timeout`, and only on a reading that worked: an outage must not pass for "nothing came"."""
    deadline = float("inf") if timeout is None else steady_now() + timeout
    pause, has_read = _FIRST_PAUSE, history.found is not None
    while True:
        is_last = steady_now() >= deadline
        try:
            run = await history.refresh()
        except StoreError as error:
            # A store that has never answered is more likely a wrong address than an outage.
            if not has_read or not isinstance(error.__cause__, Transient) or steady_now() >= deadline:
                raise
            log.warning("the store cannot be read; still waiting", cause=str(error.__cause__))
        else:
            has_read = True
            yield run
            if is_last:
                return
        await asyncio.sleep(max(0.0, min(pause, interval, deadline - steady_now())))
        pause = min(2 * pause, interval)
