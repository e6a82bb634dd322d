from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, RETENTION, WRITING, Dest, Json, Named, Step

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*RETENTION, *READING, *WRITING)
def prune(
    settings: "Settings",
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would go, and why each other stays.")
    ] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Disregard the watcher's own --wait-for.")] = False,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Also delete all under _epochs/: unfinished saves and replaced logs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove the checkpoints that no rule keeps, and list them. It is safe beside a running watcher.

    With --step or --checkpoint it removes just what they name, whatever would keep it.
    """
    import json

    from ckptsync.base.log import log
    from ckptsync.base.paths import shown
    from ckptsync.cli import listing
    from ckptsync.retention.policy import Policy, Reasons

    policy, is_named = Policy.of(settings), step is not None or checkpoint is not None
    with listing.destination(settings) as stored:
        if is_named:
            gone, reasons = stored.remove(step, name=checkpoint, dry_run=dry_run), Reasons()
        else:
            gone, reasons = stored._prune(policy, wait=not no_wait, dry_run=dry_run)
        kept = [each for each in stored.checkpoints() if each.id in reasons]
        cleared = stored.clear_leftovers(dry_run=dry_run) if leftovers else {}
    if as_json:
        checkpoints = [listing.as_json(each, settings.location) for each in gone]
        staying = [listing.as_json(each, settings.location) | {"reasons": reasons[each.id]} for each in kept]
        print(json.dumps({"dry_run": dry_run, "checkpoints": checkpoints, "kept": staying, "leftovers": cleared}))
    else:
        listing.print_table(gone)
        print("".join(f"{shown(key)}\n" for key in cleared), end="")
        # In the log, since a script reads stdout as the list of what goes.
        for each in kept if dry_run else ():
            log.info(f"keeps {shown(each.path)}: {'; '.join(reasons[each.id])}", step=each.step, id=each.id)
    if not policy.has_rules and not leftovers and not is_named:
        log.warning("every checkpoint is kept; give --keep-last, --keep-every or --keep-best")
    size = sum(each.size for each in gone) + sum(cleared.values())
    said = "this is a dry run; it would have removed" if dry_run else "removed"
    log.info(said, checkpoints=len(gone), leftovers=len(cleared) if leftovers else None, bytes=size)
