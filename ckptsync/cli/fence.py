"""`watch --fence-file`: a writer that has lost the run says so in a file, and stays until it is told to stop.

A pod's trainer can probe for the file. A sidecar that exited at once would be waiting for its restart when the pod
ends, and its exit code would be lost.
"""

from collections.abc import Awaitable

import typer

from ckptsync.base.log import log
from ckptsync.base.tasks import race
from ckptsync.daemon import flush_requests
from ckptsync.daemon.report import report_failure
from ckptsync.errors import NotOurs, cause_of
from ckptsync.format.verdict import Verdict
from ckptsync.sync.writer import Life


async def staying_if_fenced(life: Life, watching: Awaitable[Verdict]) -> Verdict:
    fence_file = life.settings.fence_file
    try:
        return await watching
    except NotOurs as error:
        if fence_file is None:
            raise
        try:
            fence_file.touch()
        except OSError as failure:
            log.error("cannot create the fence file", path=str(fence_file), cause=cause_of(failure))
            raise error from None
        report_failure(life.settings, str(error))
        cause = str(error)
    life.repo.progress.ready = False
    log.info("fenced; staying until SIGTERM", fence_file=str(fence_file))
    await race(life.stopping.wait(), flush_requests.keep_refusing(life.workspace.state.lock_dir, cause))
    raise typer.Exit(NotOurs.exit_code)
