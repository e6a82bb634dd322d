"""The arguments that commands share, and the sets of settings that they take."""

from typing import Annotated, Final

import typer

from ckptsync.errors import UsageError
from ckptsync.settings import (
    DetectionSettings,
    NodeSettings,
    RetentionSettings,
    StoreSettings,
    SyncSettings,
    TransferSettings,
    names_in,
)
from ckptsync.settings.values import Duration

_FORMS: Final = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, or a directory."

RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="The directory that the trainer writes into.")]
Dest = Annotated[str | None, typer.Argument(metavar="DEST", help=_FORMS)]
OptionalDest = Annotated[
    str | None, typer.Argument(metavar="DEST", help=f"{_FORMS} By default, a folder on this machine.")
]
Step = Annotated[int | None, typer.Option(metavar="N", min=0, help="The checkpoint of this step.")]
Named = Annotated[str | None, typer.Option(metavar="ID|PATH", help="The checkpoint of this id or path.")]
Tagged = Annotated[str | None, typer.Option("--tag", metavar="NAME", help="The checkpoint that has this tag.")]
BestBy = Annotated[
    str | None, typer.Option("--best", metavar="METRIC:min|max", help="The checkpoint that is best by this metric.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")]


def duration(flag: str, text: str | None) -> float | None:
    """For a flag that is not a setting."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return None if text is None else float(TypeAdapter(Duration).validate_python(text))
    except ValidationError:
        raise UsageError(f"{flag}: it takes a duration such as 30, 30s or 5m") from None


READING: Final = (
    "endpoint_url",
    "profile",
    "ca_bundle",
    "request_timeout",
    "retry_for",
    "addressing_style",
    "no_sign_request",
    "requester_pays",
    "billing_project",
)
WRITING: Final = (*names_in(StoreSettings), "no_reuse", "hash")
MOVING: Final = ("workers", "connections", "bwlimit")
WRITER: Final = (*names_in(DetectionSettings, NodeSettings), *MOVING, *WRITING, "state_dir", "verdict_file")
"""For every command that joins a run directory to a destination."""
SYNCING: Final = (
    *WRITER,
    *names_in(SyncSettings, RetentionSettings, TransferSettings),
    "metrics",
    "notify",
    "notify_after",
)
