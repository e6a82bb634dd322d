from typing import TYPE_CHECKING

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, WRITING, Dest

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING, *WRITING)
def repair(settings: "Settings", dest: Dest = None) -> None:
    """Build a deleted or damaged pointer again from the manifests, and list the checkpoints. Deletes nothing."""
    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        if not stored.repair():
            log.info("the pointer is sound; `ckptsync verify` checks the files, and `ckptsync sync` mends them")
        listing.print_table(stored.checkpoints(), stored.latest(missing_ok=True))
