"""PID 1's duty. The keeper reaps the command's orphans; those of a shell opened in the container come to us."""

import asyncio
import os
from contextlib import suppress
from typing import Final

from ckptsync.job.keeper import children

_TICK: Final = 2.0


async def reap_as_init() -> None:
    """Whoever started a child of ours is waiting for it, so one that lies dead for a whole tick is nobody's.

    A plain `wait` would take the exit status of a worker, or of an SDK's credential helper.
    """
    dead: set[int] = set()
    while os.getpid() == 1:
        await asyncio.sleep(_TICK)
        before, dead = dead, {pid for pid, has_exited in children().items() if has_exited}
        for pid in before & dead:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
