from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command, complete, print_path, shown_progress
from ckptsync.cli.options import MOVING, READING, STATE, Dest, Named, Step
from ckptsync.errors import NoCheckpoint

if TYPE_CHECKING:
    from ckptsync.config import Settings


@command(*STATE, *MOVING, *READING)
def restore(
    settings: "Settings",
    dest: Dest,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="Where to put the run's files.")],
    step: Step = None,
    checkpoint: Named = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint.")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Just the files that match.")] = None,
    missing_ok: Annotated[bool, typer.Option("--missing-ok", help="Exit 0 if there is no such checkpoint.")] = False,
) -> None:
    """Download the newest checkpoint, or another, with the loose files. Prints its local path."""
    from ckptsync.protocol.choose import Ask
    from ckptsync.reading import reader
    from ckptsync.state import run_directory

    place = run_directory(directory)
    try:
        with shown_progress(settings) as progress, reader(settings, progress) as source:
            entry = complete(source.restore(place, Ask(step, checkpoint), everything=everything, only=only or ()))
        if entry is None:
            raise NoCheckpoint(f"{settings.location} has no checkpoint yet; --missing-ok accepts that")
    except NoCheckpoint:
        if not missing_ok:
            raise
    else:
        print_path(place / entry.path)
