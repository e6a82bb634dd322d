"""Commands for those who evaluate checkpoints as they come."""

import json
from typing import Annotated

import typer

from ckptsync.cli.frame import command, print_path
from ckptsync.cli.options import MOVING, READING, WRITING, Dest, Json, Named, Step, Tagged, Timeout, duration
from ckptsync.errors import CkptsyncError, UsageError
from ckptsync.settings import Settings

_POLL = "The longest time between two reads of the destination. Default: 1s."


@command(*MOVING, *WRITING, poll=_POLL)
def follow(
    settings: Settings,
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


@command(*WRITING)
def ack(
    settings: Settings,
    consumer: Annotated[str, typer.Option(metavar="NAME", help="The evaluator that is done with it.")],
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    tag: Tagged = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A result, for --best.")] = None,
) -> None:
    """Mark a checkpoint as done for an evaluator."""
    from ckptsync.cli.listing import destination

    if step is None and checkpoint is None and tag is None:
        raise UsageError("say which checkpoint is done, with --step, --checkpoint or --tag")
    metrics = dict(map(_parsed, metric or ()))
    with destination(settings) as stored:
        stored.ack(consumer, step, name=checkpoint, tag=tag, metrics=metrics)


def _parsed(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name.strip():
            return name.strip(), float(value)
    except ValueError:
        pass
    raise UsageError(f"--metric takes NAME=NUMBER, such as accuracy=0.93, not {text!r}")


@command(*READING, poll=_POLL)
def wait(
    settings: Settings,
    dest: Dest = None,
    step: Annotated[int | None, typer.Option(metavar="N", min=0, help="The step to wait for.")] = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Or the tag to wait for.")] = None,
    consumer: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also until this evaluator has acknowledged it.")
    ] = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Wait until a step is committed, or acknowledged. Prints its path, unless it has since been pruned."""

    from ckptsync.cli import listing

    if (step is None) == (tag is None):
        raise UsageError("say what to wait for, with --step or --tag")
    with listing.destination(settings) as stored:
        found = stored.wait(step, consumer or (), tag=tag, timeout=duration("--timeout", timeout))
    if as_json:
        print(json.dumps(found and listing.as_json(found, settings.location)))
    elif found:
        print_path(found.path)


@command(*WRITING)
def finish(settings: Settings, dest: Dest = None, timeout: Timeout = None) -> None:
    """Mark the run as ended, so that followers return. It first waits for a running watcher to catch up."""
    from ckptsync.cli.listing import destination

    with destination(settings) as stored:
        stored.finish(timeout=duration("--timeout", timeout))
