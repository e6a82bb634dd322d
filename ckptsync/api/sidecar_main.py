"""The process that a `Sidecar` starts. It stops when it is told to, or when its parent is gone; never on a signal."""

import asyncio
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Final

from ckptsync.base import log_output, signals
from ckptsync.base.log import log
from ckptsync.base.progress import Progress
from ckptsync.base.tasks import race
from ckptsync.daemon import watcher
from ckptsync.daemon.notices import end_of_syncing, telling
from ckptsync.daemon.report import report
from ckptsync.detect.model import Ending
from ckptsync.errors import CkptsyncError
from ckptsync.format.verdict import Verdict
from ckptsync.history.choose import Ask
from ckptsync.settings import Settings
from ckptsync.sync.writer import Writer

_TICK: Final = 0.1


async def _serve(parent: Connection, parent_id: int, run_dir: Path, settings: Settings) -> Verdict:
    async with watcher.attached(run_dir, settings, Progress(), for_ever=False) as parts:
        writer = Writer(*parts)

        async def obey() -> None:
            # The pipe alone would not tell: the parent's forked children hold it open.
            while not parent.poll() and os.getppid() == parent_id:
                await asyncio.sleep(_TICK)
            succeeded = False
            with suppress(EOFError, OSError):
                succeeded = parent.poll() and parent.recv()
            writer.stop(Ending(is_success=True) if succeeded else None)
            await asyncio.Future()

        async def work() -> Verdict:
            point = await writer.resume(Ask()) if settings.resume else None
            watching = asyncio.ensure_future(watcher.watch(writer))
            await race(writer.is_writer.wait(), asyncio.shield(watching))
            if writer.is_writer.is_set():
                # Only now: a wrong address should fail the start, and not leave a notebook hanging.
                writer.repo.client.patience = None
                _send(parent, (point.path, point.step) if point else (None, None))
            return await watching

        verdict: Verdict = await telling(writer.repo, writer.settings, race(work(), obey()), end_of_syncing)
        return verdict


def _send(parent: Connection, message: object) -> None:
    with suppress(OSError):  # The parent is gone, and the drain goes on.
        parent.send(message)


def main(parent: Connection, parent_id: int) -> None:
    # A scheduler signals every process of a job, and the parent's last save comes after that.
    signals.ignore()
    run_dir, settings = parent.recv()
    log_output.configure(settings.log_format)
    try:
        verdict = asyncio.run(_serve(parent, parent_id, run_dir, settings))
    except (CkptsyncError, OSError) as error:
        log.error(str(error))
        _send(parent, error)
    else:
        report(settings, verdict)
        _send(parent, verdict)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), int(sys.argv[2]))
