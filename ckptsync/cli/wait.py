from typing import TYPE_CHECKING, Annotated

import typer

from ckptsync.cli.frame import command, print_path
from ckptsync.cli.options import READING, Dest, Flag, Json, Timeout, duration

if TYPE_CHECKING:
    from ckptsync.settings import Settings


POLL = Flag("poll", "DURATION", "The longest time between two looks at the destination (1s).")


@command(POLL, *READING)
def wait(
    settings: "Settings",
    step: Annotated[int, typer.Option(metavar="N", min=0, help="The step to wait for.")],
    dest: Dest = None,
    consumer: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also until this evaluator has acknowledged it.")
    ] = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Wait until a step is committed, or acknowledged. Prints its path, unless it has since been pruned."""
    import json

    from ckptsync.cli import listing

    with listing.destination(settings) as stored:
        found = stored.wait(step, consumer or (), timeout=duration("--timeout", timeout))
    if as_json:
        print(json.dumps(found and listing.as_json(found, settings.location)))
    elif found:
        print_path(found.path)
