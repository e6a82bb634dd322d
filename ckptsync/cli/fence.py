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
from ckptsync.sync.writer import Writer


async def staying_if_fenced(writer: Writer, watching: Awaitable[Verdict]) -> Verdict:
    fence_file = writer.settings.fence_file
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
        report_failure(writer.settings, str(error))
        cause = str(error)
    writer.repo.progress.ready = False
    log.info("fenced; staying until SIGTERM", fence_file=str(fence_file))
    await race(writer.stopping.wait(), flush_requests.keep_refusing(writer.workspace.state.lock_dir, cause))
    raise typer.Exit(NotOurs.exit_code)
