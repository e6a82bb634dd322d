"""The list of commands. Each is the function of that name, in the module of that name."""

import importlib
from typing import Annotated, Final

import typer

COMMANDS: Final = (
    "demo",
    "watch",
    "run",
    "sync",
    "flush",
    "resume",
    "restore",
    "latest",
    "ls",
    "status",
    "plan",
    "verify",
    "doctor",
    "repair",
    "prune",
    "follow",
    "ack",
    "wait",
    "finish",
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for name in COMMANDS:
    app.command(name)(getattr(importlib.import_module(f"ckptsync.cli.{name}"), name))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ckptsync {version('ckptsync')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Keeps a training run's checkpoints safe in S3, GCS, Azure or a directory. Try `ckptsync demo`."""
