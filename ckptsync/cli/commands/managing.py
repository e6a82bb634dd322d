"""Commands for whole runs: find them, see what one costs, keep a checkpoint, copy, delete."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command, print_path, shown_progress
from ckptsync.cli.options import READING, WRITING, BestBy, Dest, Json, Named, Step, Tagged
from ckptsync.errors import CkptsyncError, UsageError
from ckptsync.settings import Settings

if TYPE_CHECKING:
    from ckptsync.api.destination import Destination
    from ckptsync.manage.survey import RunSummary


@command("connections", *READING)
def runs(
    settings: Settings,
    dest: Annotated[str | None, typer.Argument(metavar="PREFIX", help="A bucket, a prefix or a directory.")] = None,
    depth: Annotated[int, typer.Option(metavar="N", min=0, max=64, help="How many folders deep to look.")] = 4,
    as_json: Json = False,
) -> None:
    """List the runs below a prefix."""
    import time

    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found, now = stored.runs(depth=depth), time.time()
    if not found:
        log.warning(f"there is no run at or below {settings.location}")
    if as_json:
        print(json.dumps([_run_as_json(run, now) for run in found]))
        return
    headings = ("RUN", "STEP", "AGE", "WRITER", "HEALTH", "CHECKPOINTS", "SIZE", "TAGS")
    listing.print_rows(headings, [_run_as_row(run, now) for run in found])
    for run in found:
        if run.problem:
            log.warning(run.problem, run=run.name)


def _run_as_json(run: "RunSummary", now: float) -> dict[str, object]:
    from ckptsync.cli.listing import iso

    at = run.committed_at.timestamp() if run.committed_at else None
    return asdict(run) | {"committed_at": at and iso(at), "age_seconds": at and max(0.0, now - at)}


def _run_as_row(run: "RunSummary", now: float) -> list[str]:
    import humanize

    from ckptsync.base.paths import shown
    from ckptsync.base.units import shown_size

    age = humanize.naturaldelta(max(0.0, now - run.committed_at.timestamp())) if run.committed_at else None
    writer = "ended" if run.ended else "SILENT" if run.writer == "silent" else run.writer
    health = "BROKEN" if run.problem else "UNHEALTHY" if run.health == "unhealthy" else run.health
    cells = shown(run.name), run.step, age, writer, health, run.checkpoints, shown_size(run.size), ",".join(run.tags)
    return ["-" if cell is None else str(cell) for cell in cells]


@command(*READING)
def du(settings: Settings, dest: Dest = None, as_json: Json = False) -> None:
    """Show a run's stored bytes, and what would free them."""
    from ckptsync.base.units import shown_size
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        usage = stored.usage()
    if as_json:
        print(json.dumps({"destination": str(settings.location), "size": usage.size} | asdict(usage)))
        return
    rows = [(kind, shown_size(each.size), str(each.objects), each.freed_by) for kind, each in usage.kinds.items()]
    total = "total", shown_size(usage.size), str(sum(each.objects for each in usage.kinds.values())), ""
    listing.print_rows(("KIND", "SIZE", "OBJECTS", "FREED BY"), [*rows, total])


@command(*WRITING)
def tag(
    settings: Settings,
    dest: Dest = None,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Leave it out to list the tags.")] = None,
    step: Step = None,
    checkpoint: Named = None,
    other: Tagged = None,
    best: BestBy = None,
    move: Annotated[bool, typer.Option("--move", help="Take the tag from the checkpoint that has it.")] = False,
    delete: Annotated[
        bool, typer.Option("--delete", help="Remove the tag. Its checkpoint may then be pruned.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Name a checkpoint, and keep it for ever.

    It tags the latest unless you choose another, and prints its path. It is safe beside a running watcher.
    """
    from ckptsync.base.paths import shown
    from ckptsync.cli import listing

    chooses = move or any(each is not None for each in (step, checkpoint, other, best))
    if name is None and (chooses or delete):
        raise UsageError("give the destination, and then the tag's name: tag s3://b/run paper --step 500")
    if delete and chooses:
        raise UsageError("--delete takes only the tag's name")
    with listing.destination(settings) as stored:
        if name is None:
            found = stored.tags()
        elif delete:
            found = {name: stored.untag(name)}
        else:
            found = {name: stored.tag(name, name=_chosen(stored, step, checkpoint, other, best), move=move)}
    if as_json:
        print(json.dumps({each: listing.as_json(save, settings.location) for each, save in found.items()}))
    elif name is None:
        rows = [(each, shown(save.path), "-" if save.step is None else str(save.step)) for each, save in found.items()]
        listing.print_rows(("TAG", "CHECKPOINT", "STEP"), rows)
    else:
        print_path(found[name].path)


def _chosen(stored: "Destination", step: int | None, name: str | None, tag: str | None, best: str | None) -> str:
    """Its id."""
    if best is not None and (step, name, tag) != (None, None, None):
        raise UsageError("--best chooses the checkpoint; give it without --step, --checkpoint and --tag")
    return (stored.get(step, name=name, tag=tag) if best is None else stored.best(best)).id


@command("connections", "bwlimit", *WRITING)
def cp(
    settings: Settings,
    dest: Annotated[str, typer.Argument(metavar="SRC", help="The run to copy.")],
    to: Annotated[str, typer.Argument(metavar="DST", help="An empty destination, or an earlier copy of SRC.")],
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    best: BestBy = None,
    to_endpoint_url: Annotated[
        str | None, typer.Option(metavar="URL", help="DST's store, if it is not SRC's; `default` for the cloud's own.")
    ] = None,
    to_profile: Annotated[str | None, typer.Option(metavar="NAME", help="DST's AWS profile, if not SRC's.")] = None,
    as_json: Json = False,
) -> None:
    """Copy a run, or fork a new one from a checkpoint.

    It is safe while SRC is being written. Run again, it sends only what is new, and deletes nothing.
    """
    from ckptsync.api.copying import source_settings, target_settings
    from ckptsync.base.log import log
    from ckptsync.cli import listing

    target = target_settings(settings, to, endpoint_url=to_endpoint_url, profile=to_profile)
    with shown_progress(settings) as progress, listing.destination(source_settings(settings), progress) as stored:
        is_fork = any(each is not None for each in (step, checkpoint, tag, best))
        chosen = _chosen(stored, step, checkpoint, tag, best) if best is not None else checkpoint
        done = stored.copy_to(listing.destination(target), step, name=chosen, tag=tag)
    if as_json:
        print(json.dumps(asdict(done)))
    log.info("forked" if is_fork else "copied", **asdict(done))


@command("connections", *WRITING)
def rm(
    settings: Settings,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The run. CKPTSYNC_DEST does not stand in for it.")],
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a run, or one save of it.

    It asks first. It refuses a tagged checkpoint, and a whole run that has one or is being written.
    """
    from ckptsync.cli import listing

    asks = not (yes or dry_run)
    with listing.destination(settings) as stored:
        if step is None and checkpoint is None and tag is None:
            said = _remove_run(stored, asks=asks, dry_run=dry_run, quiet=as_json)
        else:
            gone = stored.remove(step, name=checkpoint, tag=tag, whole_save=True, dry_run=asks or dry_run)
            if asks:
                _confirm(f"{', '.join(repr(each.path) for each in gone)} from {stored.url}", sum(e.size for e in gone))
                gone = stored._remove_these(gone)
            said = {"checkpoints": [listing.as_json(each, settings.location) for each in gone]}
            if not as_json:
                listing.print_table(gone)
    if as_json:
        print(json.dumps({"dry_run": dry_run} | said))


def _remove_run(stored: "Destination", *, asks: bool, dry_run: bool, quiet: bool) -> dict[str, object]:
    from ckptsync.base.log import log
    from ckptsync.base.units import counted

    done = stored.delete(dry_run=asks or dry_run)
    if asks:
        _confirm(f"the whole run {stored.url}, with its logs and {counted(done.checkpoints, 'checkpoint')}", done.size)
        done = stored.delete()
    for key in done.objects if dry_run and not quiet else ():
        print_path(key)
    if done.spared:
        log.warning("objects that ckptsync did not write stay", objects=len(done.spared), such_as=min(done.spared))
    said = "dry run; without it, this would be removed:" if dry_run else "removed"
    log.info(said, run=stored.url, checkpoints=done.checkpoints, objects=len(done.objects), bytes=done.size)
    return {"size": done.size, "objects": done.objects, "spared": done.spared}


def _confirm(what: str, size: int) -> None:
    from ckptsync.base.paths import shown
    from ckptsync.base.units import shown_size

    what = f"{shown(what)} ({shown_size(size)})"
    if not sys.stdin.isatty():
        raise UsageError(f"this would delete {what}, and there is no terminal to ask on; give --yes")
    print(f"Delete {what}? This cannot be undone. [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CkptsyncError("nothing was deleted")
