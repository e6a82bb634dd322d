"""Commands that read a destination."""

import json
from typing import Annotated, Final

import typer

from ckptsync.cli.frame import command, complete, print_path, shown_progress
from ckptsync.cli.options import MOVING, READING, BestBy, Dest, Json, Named, Step, Tagged, duration
from ckptsync.errors import Damaged, NoCheckpoint, NotSafe, UsageError
from ckptsync.settings import Settings

_HEALTHY: Final = "The newest checkpoint that is not unhealthy."


@command(*READING)
def status(
    settings: Settings,
    dest: Dest = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 5 if the writer is silent, or stopped with something not safe.")
    ] = False,
    max_age: Annotated[
        str | None, typer.Option(metavar="DURATION", help="As --check, and also if the latest checkpoint is older.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what is safe, how old it is, and who is writing."""

    from ckptsync.cli.status_report import Report
    from ckptsync.daemon.reader import reader
    from ckptsync.manage.check import problems

    limit = duration("--max-age", max_age)
    with reader(settings) as source:
        report = complete(Report.of(source.history))
    found = list(problems(report.run, report.beat, report.now, limit))
    print(json.dumps(report.as_json() | {"problems": found}) if as_json else "\n".join(report.lines()), flush=True)
    if found and (check or limit is not None):
        raise NotSafe(f"{settings.location}: {'; '.join(found)}")


@command(*READING)
def ls(settings: Settings, dest: Dest = None, as_json: Json = False) -> None:
    """List the committed checkpoints, oldest first."""

    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found = stored.checkpoints()
        if not found:  # A misspelt destination looks just like an empty one.
            log.warning(stored._why_empty())
        if as_json:
            print(json.dumps([listing.as_json(each, settings.location) for each in found]))
        else:
            listing.print_table(found, stored.latest(healthy=False, missing_ok=True) if found else None)


@command(*READING, healthy=_HEALTHY)
def latest(settings: Settings, dest: Dest = None, best: BestBy = None, as_json: Json = False) -> None:
    """Print the path of the newest checkpoint, or of the best."""

    from ckptsync.base.log import log
    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found = stored.latest() if best is None else stored.best(best)
    if found.health == "unhealthy":
        log.warning("it is unhealthy; --healthy gives the newest that is not", cause=found.health_reason)
    if as_json:
        print(json.dumps(listing.as_json(found, settings.location)))
    else:
        print_path(found.path)


@command("state_dir", *MOVING, *READING, moves=True, healthy=_HEALTHY)
def restore(
    settings: Settings,
    dest: Dest,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="Where to put the run's files.")],
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    best: BestBy = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint and loose file.")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Just the files that match.")] = None,
    folder: Annotated[
        bool, typer.Option("--folder", help="Print its folder, even if it is known by one file.")
    ] = False,
    missing_ok: Annotated[bool, typer.Option("--missing-ok", help="Exit 0 if there is no such checkpoint.")] = False,
) -> None:
    """Download a checkpoint, with the loose files. By default the newest.

    Prints its local path. A file in a checkpoint's way is moved aside; a loose file that differs is left as it is.
    """
    from ckptsync.cli.listing import destination
    from ckptsync.workspace.state import run_directory

    if "://" in directory:
        raise UsageError("DIR must be a local directory, and comes after the destination: restore s3://b/p ./copy")
    place, is_named = run_directory(directory), (step, checkpoint, tag) != (None, None, None)
    if best is not None and is_named:
        raise UsageError("--best chooses the checkpoint; give it without --step, --checkpoint and --tag")
    try:
        with shown_progress(settings) as progress, destination(settings, progress) as stored:
            chosen = (
                stored.best(best)
                if best is not None
                else stored.get(step, name=checkpoint, tag=tag)
                if is_named
                else None
            )
            path = stored.restore(place, chosen, everything=everything, only=only or ())
        if path is None:
            raise NoCheckpoint(f"{settings.location} has no checkpoint yet; --missing-ok accepts that")
    except NoCheckpoint:
        if not missing_ok:
            raise
    else:
        if not only or path.exists():  # --only may have matched just loose files.
            print_path(path.parent if folder and path.is_file() else path)


_FLAWS_SHOWN: Final = 10


@command(*MOVING, *READING, moves=True)
def verify(
    settings: Settings,
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint.")] = False,
    as_json: Json = False,
) -> None:
    """Read a checkpoint back, and check every hash. By default the newest. Exits 6 on damage."""

    from ckptsync.base.paths import shown
    from ckptsync.cli import listing
    from ckptsync.daemon.reader import Reader, reader
    from ckptsync.format.pointer import Entry
    from ckptsync.history.choose import Ask, before, find
    from ckptsync.restore.download import newest_good
    from ckptsync.restore.verify import flaws_of

    ask = Ask(step, checkpoint, tag=tag)
    if everything and ask:
        raise UsageError("--all reads every checkpoint; give it without --step, --checkpoint and --tag")
    read: list[tuple[Entry, list[str]]] = []

    async def read_back(source: Reader) -> str:
        """Gives the way on, if there is damage."""
        while not read:
            run = await source.history.refresh()
            chosen = find(run, ask, settings.location)
            assert run is not None
            entries = run.oldest_first[::-1] if everything else [chosen]
            # Each row is printed as it is read, which can take minutes.
            width = max(len("CHECKPOINT"), *(len(shown(entry.path)) for entry in entries))
            for entry in entries:
                if (flaws := await flaws_of(source.history, source.mover, entry)) is None:
                    continue
                read.append((entry, flaws))
                if not as_json:
                    print("" if read[1:] else f"RESULT  {'CHECKPOINT':{width}}  ID\n", end="")
                    print(f"{'DAMAGED' if flaws else 'ok':8}{shown(entry.path):{width}}  {entry.id}", flush=True)
                    more = [f"and {len(flaws) - _FLAWS_SHOWN} more"] if len(flaws) > _FLAWS_SHOWN else []
                    for flaw in (*flaws[:_FLAWS_SHOWN], *more):
                        print(f"{'':8}{shown(flaw)}", flush=True)
        if not everything:
            return await newest_good(source.history, source.mover, before(source.history.run, chosen)) if flaws else ""
        whole = {entry.id for entry, flaws in read if not flaws}
        good = next((entry for entry in (chosen, *before(source.history.run, chosen)) if entry.id in whole), None)
        return f"the newest good one is {good.path!r} ({good.id})" if good else "none is left to resume from"

    with shown_progress(settings) as progress, reader(settings, progress) as source:
        way_on = complete(read_back(source))
    if as_json:
        print(json.dumps([listing.as_json(entry, settings.location) | {"damage": flaws} for entry, flaws in read]))
    if damaged := [entry for entry, flaws in read if flaws]:
        which = f"{len(damaged)} checkpoints are" if damaged[1:] else f"the checkpoint {damaged[0].path!r} is"
        raise Damaged(f"{which} damaged; {way_on}")
