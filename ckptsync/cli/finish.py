from typing import TYPE_CHECKING

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, WRITING, Dest, Timeout, duration

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING, *WRITING)
def finish(settings: "Settings", dest: Dest = None, timeout: Timeout = None) -> None:
    """Mark the run as ended, so that followers return. It first waits for a running watcher to catch up."""
    from ckptsync.cli.listing import destination

    with destination(settings) as stored:
        stored.finish(timeout=duration("--timeout", timeout))
