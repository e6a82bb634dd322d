from typing import TYPE_CHECKING

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, Dest, Json

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING)
def ls(settings: "Settings", dest: Dest = None, as_json: Json = False) -> None:
    """List the committed checkpoints, oldest first."""
    import json

    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found = stored.checkpoints()
        if not found:  # A misspelt destination looks just like an empty one.
            log.warning(f"{settings.location} has no checkpoint yet")
        if as_json:
            print(json.dumps([listing.as_json(each, settings.location) for each in found]))
        else:
            listing.print_table(found, stored.latest(missing_ok=True))
