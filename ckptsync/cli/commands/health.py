"""Commands for a run that has diverged."""

import json
from typing import Annotated

import typer

from ckptsync.cli.frame import command, print_path, shown_progress
from ckptsync.cli.options import MOVING, READING, WRITING, Dest, Json, Named, Step, Tagged
from ckptsync.errors import UsageError
from ckptsync.settings import Settings


@command(*MOVING, *READING)
def inspect(
    settings: Settings,
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    compare: Annotated[
        str | None,
        typer.Option(metavar="N|ID|PATH", help="An earlier step or checkpoint: show what has blown up since."),
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Just the files that match.")] = None,
    as_json: Json = False,
) -> None:
    """List a checkpoint's tensors, or compare two. By default the newest.

    It reads the files back from the destination, through the temporary directory.
    """
    from ckptsync.base.log import log
    from ckptsync.cli import listing, tensor_tables

    with shown_progress(settings) as progress, listing.destination(settings, progress) as stored:
        chosen = stored.get(step, name=checkpoint, tag=tag)
        parts = tensor_tables.save_of(stored, chosen)
        if checkpoint is None:
            chosen = tensor_tables.part_to_show(stored, [chosen, *parts], compare)
        if rest := [each.path for each in parts if each != chosen]:
            log.info("showing one part of a save; --checkpoint chooses another", checkpoint=chosen.path, others=rest)
        other = None if compare is None else tensor_tables.counterpart(stored, chosen, compare)
        found = chosen.inspect(only or ())
        if only and not found.tensors and not found.unread:
            raise UsageError(f"--only {', '.join(only)} matches no file of {chosen.path!r} that has tensors")
        changes = found.compare(other.inspect(only or ())) if other else None
    if as_json:
        document = {"checkpoint": listing.as_json(chosen, settings.location)} | tensor_tables.as_json(found, changes)
        print(json.dumps(document | ({"compared_with": listing.as_json(other, settings.location)} if other else {})))
        return
    tensor_tables.print_tensors(found) if changes is None else tensor_tables.print_changes(changes)
    for file, why in found.unread.items():
        log.warning("a file could not be scanned", file=file, cause=why)
    if not found.tensors:
        log.warning("found no tensors", checkpoint=chosen.path)


@command(*WRITING)
def mark(
    settings: Settings,
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    bad: Annotated[bool, typer.Option("--bad", help="It is unhealthy, whatever the scan found.")] = False,
    good: Annotated[bool, typer.Option("--good", help="It is healthy, whatever the scan found.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Go by the scan again.")] = False,
) -> None:
    """Overrule the verdict on a checkpoint's health. Prints each checkpoint that it marks."""
    from ckptsync.cli.listing import destination

    if step is None and checkpoint is None and tag is None:
        raise UsageError("say which checkpoint to mark, with --step, --checkpoint or --tag")
    if bad + good + clear != 1:
        raise UsageError("give one of --bad, --good and --clear")
    with destination(settings) as stored:
        marked = stored.mark("bad" if bad else "good" if good else None, step, name=checkpoint, tag=tag)
    for each in marked:
        print_path(each.path)
