from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command
from ckptsync.cli.options import READING, WRITING, Dest, Named, Step
from ckptsync.errors import UsageError

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command(*READING, *WRITING)
def ack(
    settings: "Settings",
    consumer: Annotated[str, typer.Option(metavar="NAME", help="The evaluator that is done with it.")],
    dest: Dest = None,
    step: Step = None,
    checkpoint: Named = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A result, for --best.")] = None,
) -> None:
    """Mark a checkpoint as done for an evaluator."""
    from ckptsync.cli.listing import destination

    if step is None and checkpoint is None:
        raise UsageError("say which checkpoint is done, with --step or --checkpoint")
    metrics = dict(map(_parsed, metric or ()))
    with destination(settings) as stored:
        stored.ack(consumer, step, name=checkpoint, metrics=metrics)


def _parsed(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name.strip():
            return name.strip(), float(value)
    except ValueError:
        pass
    raise UsageError(f"--metric takes NAME=NUMBER, such as accuracy=0.93, not {text!r}")
