from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command, print_path
from ckptsync.cli.options import MOVING, READING, WRITING, Dest, duration
from ckptsync.cli.wait import POLL
from ckptsync.errors import CkptsyncError, UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(POLL, *MOVING, *READING, *WRITING)
def follow(
    settings: "Settings",
    dest: Dest = None,
    consumer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Leave out what this evaluator has acknowledged.")
    ] = None,
    newest: Annotated[bool, typer.Option("--newest", help="Skip a backlog: only the newest of each series.")] = False,
    script: Annotated[
        str | None,
        typer.Option(
            "--exec",
            metavar="CMD",
            help="Download each and run this in a shell, with its path in CKPTSYNC_CHECKPOINT. Exit 0 acknowledges it.",
        ),
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Download just the files that match.")] = None,
    tries: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of CMD before it is marked failed.")] = 3,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Also those marked failed before.")] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Exit 3 after this long with nothing new.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print each checkpoint as it commits. Earlier ones come first, and it exits once the run has ended."""
    import json

    from ckptsync.cli import listing
    from ckptsync.cli.evaluation import Evaluation

    if script is not None and not script.strip():
        raise UsageError("--exec is empty, and would acknowledge every checkpoint unseen; give a command")
    if only and script is None:
        raise UsageError("--only says what --exec downloads; give --exec too")
    evaluation = Evaluation(script, str(settings.location), consumer, only or (), tries) if script else None
    with listing.destination(settings) as stored:
        patience = duration("--timeout", timeout)
        for found in stored.follow(consumer, newest=newest, retry_failed=retry_failed, timeout=patience):
            if as_json:
                print(json.dumps(listing.as_json(found, settings.location)), flush=True)
            else:
                print_path(found.path)
            if evaluation:
                evaluation.evaluate(found)
    if evaluation and (failed := evaluation.failed):
        names = ", ".join(map(repr, failed[:10])) + (f" and {len(failed) - 10} more" if failed[10:] else "")
        raise CkptsyncError(f"the run has ended, and {names} could not be evaluated; --retry-failed tries again")
