from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, RETENTION, WRITING, Dest, Json

if TYPE_CHECKING:
    from ckptsync.config import Settings


@command(*RETENTION, *READING, *WRITING)
def prune(
    settings: "Settings",
    dest: Dest = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Disregard the watcher's own --wait-for.")] = False,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Also delete all under _epochs/: unfinished saves and replaced logs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove the checkpoints that no rule keeps, and list them. It is safe beside a running watcher."""
    import json

    from ckptsync.cli import listing
    from ckptsync.logger import log
    from ckptsync.paths import shown
    from ckptsync.protocol.policy import Policy

    with listing.destination(settings) as stored:
        gone = stored.prune(wait=not no_wait, dry_run=dry_run)
        cleared = stored.clear_leftovers(dry_run=dry_run) if leftovers else {}
    if as_json:
        checkpoints = [listing.as_json(each, settings.location) for each in gone]
        print(json.dumps({"dry_run": dry_run, "checkpoints": checkpoints, "leftovers": cleared}))
    else:
        listing.print_table(gone)
        print("".join(f"{shown(key)}\n" for key in cleared), end="")
    if not Policy.of(settings).has_rules and not leftovers:
        log.warning("every checkpoint is kept; give --keep-last, --keep-every or --keep-best")
    size = sum(each.size for each in gone) + sum(cleared.values())
    said = "this is a dry run; it would have removed" if dry_run else "removed"
    log.info(said, checkpoints=len(gone), leftovers=len(cleared) if leftovers else None, bytes=size)
