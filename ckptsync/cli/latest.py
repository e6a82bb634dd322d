from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, complete, print_path
from ckptsync.cli.options import READING, Dest, Json

if TYPE_CHECKING:
    from ckptsync.config import Settings


@command(*READING)
def latest(settings: "Settings", dest: Dest = None, as_json: Json = False) -> None:
    """Print the path of the newest checkpoint."""
    import json

    from ckptsync.cli import listing
    from ckptsync.protocol.choose import Ask, find
    from ckptsync.reading import reader

    with reader(settings) as source:
        entry = find(complete(source.ledger.refresh()), Ask(), settings.location)
    if as_json:
        print(json.dumps(listing.as_json(entry, settings.location)))
    else:
        print_path(entry.path)
