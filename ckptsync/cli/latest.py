from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, print_path
from ckptsync.cli.options import READING, BestBy, Dest, Json

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING)
def latest(settings: "Settings", dest: Dest = None, best: BestBy = None, as_json: Json = False) -> None:
    """Print the path of the newest checkpoint, or of the best."""
    import json

    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found = stored.latest() if best is None else stored.best(best)
    if as_json:
        print(json.dumps(listing.as_json(found, settings.location)))
    else:
        print_path(found.path)
