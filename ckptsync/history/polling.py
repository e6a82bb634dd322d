"""Reads the pointer again and again, for those who wait on it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.tasks import steady_now
from ckptsync.format.run import Run
from ckptsync.history.pointer_store import History
from ckptsync.stores.base import StoreError, Transient

_FIRST_PAUSE: Final = 0.05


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
