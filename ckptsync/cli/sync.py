from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, conclude
from ckptsync.cli.options import RESUME, RETENTION, SYNCING, WRITER, OptionalDest, RunDir
from ckptsync.errors import UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(RESUME, *SYNCING, *RETENTION, *WRITER, drains=True)
def sync(settings: "Settings", run_dir: RunDir, dest: OptionalDest = None) -> None:
    """Sync a run directory once."""
    from ckptsync.cli.writer import live
    from ckptsync.history.choose import Ask
    from ckptsync.history.heartbeat import Verdict
    from ckptsync.sync.writer import Life
    from ckptsync.workspace.state import run_directory

    # To `watch` an absent directory is a trainer that has yet to start. Here it is a typo, which must not read as safe.
    if not settings.resume and not run_directory(run_dir).exists():
        raise UsageError(f"there is no directory {run_directory(run_dir)} to sync")

    async def task(life: Life) -> Verdict:
        if settings.resume:
            await life.resume(Ask())
        return await life.sync()

    conclude(settings, live(run_dir, settings, task))
