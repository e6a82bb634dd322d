"""The flags that are settings, in the groups in which commands take them. `config.py` parses their text."""

from typing import Annotated, Final, NamedTuple

import typer

from ckptsync.errors import UsageError

_FORMS: Final = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, or a directory."

RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="The directory that the trainer writes into.")]
Dest = Annotated[str | None, typer.Argument(metavar="DEST", help=_FORMS)]
OptionalDest = Annotated[
    str | None, typer.Argument(metavar="DEST", help=f"{_FORMS} By default, a folder on this machine.")
]
Step = Annotated[int | None, typer.Option(metavar="N", min=0, help="The checkpoint of this step.")]
Named = Annotated[str | None, typer.Option(metavar="ID|PATH", help="The checkpoint of this id or path.")]
BestBy = Annotated[
    str | None, typer.Option("--best", metavar="METRIC:min|max", help="The checkpoint that is best by this metric.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")]


def duration(flag: str, text: str | None) -> float | None:
    """For a flag that is not a setting."""
    from pydantic import TypeAdapter, ValidationError

    from ckptsync.base.units import Duration

    try:
        return None if text is None else float(TypeAdapter(Duration).validate_python(text))
    except ValidationError:
        raise UsageError(f"{flag}: it takes a duration such as 30, 30s or 5m") from None


class Flag(NamedTuple):
    name: str
    takes: str | None
    """None for a switch."""
    help: str
    repeats: bool = False


GENERAL: Final = (
    Flag("log-format", "text|json", "The form of the log on stderr."),
    Flag("config", "FILE", "A TOML file of settings. Each is also a variable, CKPTSYNC_<NAME>."),
)
STATE: Final = (Flag("state-dir", "DIR", "Where to keep state; by default beside the run directory."),)
READING: Final = (
    Flag("endpoint-url", "URL", "The store's address, if it is not the cloud's own."),
    Flag("ca-bundle", "FILE", "Certificates to trust in place of the usual ones."),
    Flag("request-timeout", "DURATION", "The silence after which a request is sent again (30s)."),
    Flag("retry-for", "DURATION", "How long a request may keep failing (30s). `watch` and `run` never give up."),
)
MOVING: Final = (
    Flag("workers", "N", "Processes that hash and move bytes (2, or 1 on one CPU)."),
    Flag("connections", "N", "Requests in flight at once (16)."),
    Flag("bwlimit", "SIZE", "Bytes a second, such as 50M."),
)
WRITING: Final = (
    Flag("storage-class", "CLASS", "The storage class of the run's files."),
    Flag("kms-key", "KEY", "A customer-managed encryption key."),
    Flag("no-reuse", None, "Send every byte, and never have the store copy those that it already holds."),
    Flag("single-writer", None, "Accept a store that has no conditional writes."),
)
DETECTING: Final = (
    Flag("marker", "NAME", "A directory is a finished checkpoint once it holds this file.", repeats=True),
    Flag("checkpoint-glob", "GLOB", "Take what matches for checkpoints.", repeats=True),
    Flag("exclude", "GLOB", "Never sync what matches; gitignore rules.", repeats=True),
    Flag("settle", "DURATION", "The quiet after which a save of unknown layout counts as finished (10s)."),
)
RESUME: Final = Flag("resume", None, "First do as `resume` does. No trainer may be running yet.")
SYNCING: Final = (
    Flag("take-over", "EPOCH", "End that writer epoch, which `status` shows, and go on from this directory as it is."),
    Flag("drain-timeout", "DURATION", "The time for the last uploads after a signal, or after `run`'s command (60s)."),
    Flag("poll", "DURATION", "The longest time between two scans (5s)."),
    Flag("loose-interval", "DURATION", "The shortest time between two uploads of a growing file (5s)."),
    Flag("nice", "N", "The niceness of a watcher's workers until the drain (10)."),
    Flag("pin-budget", "SIZE", "The most disk to hold for checkpoints that wait (half of what is free)."),
    Flag("metrics", "HOST:PORT", "Serve /metrics, /healthz and /readyz."),
)
RETENTION: Final = (
    Flag("keep-last", "N", "Keep the newest N of each series."),
    Flag("keep-every", "STEPS", "Keep those whose step is a multiple of this."),
    Flag("keep-best", "METRIC:min|max[:N]", "Keep the best N (1) by this metric.", repeats=True),
    Flag("wait-for", "CONSUMER", "Keep each until this evaluator has acknowledged it.", repeats=True),
)
GROUP: Final = (
    Flag("nodes", "N", "How many nodes, each with its own disk, make up the run; by default from the launcher."),
    Flag("node-rank", "K", "Which of them this is, from 0."),
    Flag("writers", "all|0", "Whether every node saves a part of each checkpoint, or node 0 saves it all."),
    Flag("own-files", None, "Resume with just this node's files of a checkpoint, and its marker."),
    Flag("join-timeout", "DURATION", "How long to wait for the other nodes to start (10m)."),
    Flag("node-timeout", "DURATION", "The silence after which a node counts as missing (60s)."),
)
WRITER: Final = (
    *DETECTING,
    *GROUP,
    *STATE,
    *MOVING,
    *READING,
    *WRITING,
    Flag("heartbeat", "DURATION", "The time between two signs of life (3s)."),
    Flag("verdict-file", "FILE", "Also write the last lines there, such as /dev/termination-log."),
)
"""For every command that joins a run directory to a destination."""
