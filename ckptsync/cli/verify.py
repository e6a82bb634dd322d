from typing import TYPE_CHECKING, Annotated, Final

import typer

from ckptsync.cli.frame import command, complete, shown_progress
from ckptsync.cli.options import MOVING, READING, Dest, Json, Named, Step
from ckptsync.errors import Damaged, UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings

_FLAWS_SHOWN: Final = 10


@command(*MOVING, *READING)
def verify(
    settings: "Settings",
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint.")] = False,
    as_json: Json = False,
) -> None:
    """Read the newest checkpoint back, or others, and check every hash. Exits 6 on damage."""
    import json

    from ckptsync.base.paths import shown
    from ckptsync.cli import listing
    from ckptsync.daemon.reader import Reader, reader
    from ckptsync.format.pointer import Entry
    from ckptsync.history.choose import Ask, before, find
    from ckptsync.restore.download import newest_good
    from ckptsync.restore.verify import flaws_of

    ask = Ask(step, checkpoint)
    if everything and ask:
        raise UsageError("--all reads every checkpoint; give it without --step and --checkpoint")
    read: list[tuple[Entry, list[str]]] = []

    async def read_back(source: Reader) -> str:
        """Gives the way on, if there is damage."""
        while not read:
            run = await source.ledger.refresh()
            chosen = find(run, ask, settings.location)
            assert run is not None
            for entry in run.oldest_first[::-1] if everything else [chosen]:
                if (flaws := await flaws_of(source.ledger, source.mover, entry)) is None:
                    continue
                read.append((entry, flaws))
                if not as_json:
                    print(f"{'DAMAGED' if flaws else 'ok':8}{shown(entry.path)}  {entry.id}", flush=True)
                    more = [f"and {len(flaws) - _FLAWS_SHOWN} more"] if len(flaws) > _FLAWS_SHOWN else []
                    for flaw in (*flaws[:_FLAWS_SHOWN], *more):
                        print(f"{'':8}{shown(flaw)}", flush=True)
        if not everything:
            return await newest_good(source.ledger, source.mover, before(source.ledger.run, chosen)) if flaws else ""
        whole = {entry.id for entry, flaws in read if not flaws}
        good = next((entry for entry in (chosen, *before(source.ledger.run, chosen)) if entry.id in whole), None)
        return f"the newest good one is {good.path!r} ({good.id})" if good else "none is left to resume from"

    with shown_progress(settings) as progress, reader(settings, progress) as source:
        way_on = complete(read_back(source))
    if as_json:
        print(json.dumps([listing.as_json(entry, settings.location) | {"damage": flaws} for entry, flaws in read]))
    if damaged := [entry for entry, flaws in read if flaws]:
        which = f"{len(damaged)} checkpoints are" if damaged[1:] else f"the checkpoint {damaged[0].path!r} is"
        raise Damaged(f"{which} damaged; {way_on}")
