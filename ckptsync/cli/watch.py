from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, conclude
from ckptsync.cli.options import RESUME, RETENTION, SYNCING, WRITER, Flag, OptionalDest, RunDir

if TYPE_CHECKING:
    from ckptsync.settings import Settings

_FENCE = Flag("fence-file", "FILE", "If the run is another writer's, create this file, and exit 4 only at SIGTERM.")


@command(RESUME, *SYNCING, *RETENTION, *WRITER, _FENCE, drains=True)
def watch(settings: "Settings", run_dir: RunDir, dest: OptionalDest = None) -> None:
    """Sync a run directory until SIGTERM or SIGINT, then drain."""
    from ckptsync.cli.fence import staying_if_fenced
    from ckptsync.cli.writer import live
    from ckptsync.daemon import watcher
    from ckptsync.history.heartbeat import Verdict
    from ckptsync.sync.writer import Life

    async def task(life: Life) -> Verdict:
        if settings.resume:
            await life.resume_unless_running()
        return await watcher.watch(life)

    conclude(settings, live(run_dir, settings, lambda life: staying_if_fenced(life, task(life)), for_ever=True))
