from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command, print_path, shown_progress
from ckptsync.cli.options import MOVING, READING, STATE, BestBy, Dest, Named, Step
from ckptsync.errors import NoCheckpoint, UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*STATE, *MOVING, *READING)
def restore(
    settings: "Settings",
    dest: Dest,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="Where to put the run's files.")],
    step: Step = None,
    checkpoint: Named = None,
    best: BestBy = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint and loose file.")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Just the files that match.")] = None,
    missing_ok: Annotated[bool, typer.Option("--missing-ok", help="Exit 0 if there is no such checkpoint.")] = False,
) -> None:
    """Download the newest checkpoint, or another, with the loose files.

    Prints its local path. A file in a checkpoint's way is moved aside; a loose file that differs is left as it is.
    """
    from ckptsync.cli.listing import destination
    from ckptsync.workspace.state import run_directory

    if "://" in directory:
        raise UsageError("DIR must be a local directory, and comes after the destination: restore s3://b/p ./copy")
    place, is_named = run_directory(directory), step is not None or checkpoint is not None
    if best is not None and is_named:
        raise UsageError("--best chooses the checkpoint; give it without --step and --checkpoint")
    try:
        with shown_progress(settings) as progress, destination(settings, progress) as stored:
            chosen = stored.best(best) if best is not None else stored.get(step, name=checkpoint) if is_named else None
            path = stored.restore(place, chosen, everything=everything, only=only or ())
        if path is None:
            raise NoCheckpoint(f"{settings.location} has no checkpoint yet; --missing-ok accepts that")
    except NoCheckpoint:
        if not missing_ok:
            raise
    else:
        if not only or path.exists():  # --only may have matched just loose files.
            print_path(path)
