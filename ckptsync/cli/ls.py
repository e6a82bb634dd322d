from typing import TYPE_CHECKING

from ckptsync.cli.frame import command, complete
from ckptsync.cli.options import READING, Dest, Json

if TYPE_CHECKING:
    from ckptsync.config import Settings


@command(*READING)
def ls(settings: "Settings", dest: Dest = None, as_json: Json = False) -> None:
    """List the committed checkpoints, oldest first."""
    import json

    import humanize

    from ckptsync.cli import listing
    from ckptsync.paths import shown
    from ckptsync.reading import reader

    with reader(settings) as source:
        run = complete(source.ledger.refresh())
    entries = run.oldest_first if run else []
    if as_json:
        print(json.dumps([listing.as_json(entry, settings.location) for entry in entries]))
        return
    width = max((len(shown(entry.path)) for entry in entries), default=0)
    for entry in entries:
        note = "latest" if run and entry == run.latest else "abandoned" if entry.abandoned else ""
        step, size = "-" if entry.step is None else entry.step, humanize.naturalsize(entry.size, binary=True)
        when = listing.iso(entry.committed_at)[:19]
        print(f"{shown(entry.path):{width}}  step {step:<8} {size:>10}  {when}Z  {entry.id}  {note}".rstrip())
