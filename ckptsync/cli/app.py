"""The list of commands, and their help, in groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Final

import typer
from typer.core import TyperCommand, TyperGroup

from ckptsync.cli.commands import evaluating, health, managing, plan, reading, rehearse, training, upkeep

COMMANDS: Final = {
    "Beside a trainer": {name: getattr(training, name) for name in ("run", "watch", "sync", "resume", "flush")},
    "Reading a run": {name: getattr(reading, name) for name in ("status", "ls", "latest", "restore", "verify")},
    "Managing runs": {name: getattr(managing, name) for name in ("runs", "du", "tag", "cp", "rm")}
    | {"prune": upkeep.prune, "repair": upkeep.repair},
    "After a divergence": {"inspect": health.inspect, "mark": health.mark},
    "Trying it out": {"demo": upkeep.demo, "rehearse": rehearse.rehearse, "plan": plan.plan, "doctor": upkeep.doctor},
    "Evaluators": {name: getattr(evaluating, name) for name in ("follow", "ack", "wait", "finish")},
}


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)


class _Command(TyperCommand):
    """typer groups its help only through rich, which takes longer to load than all else."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list, Arguments=[], Options=[])
        for param in self.get_params(ctx):
            heading = "Arguments" if param.param_type_name == "argument" else getattr(param, "rich_help_panel", None)
            sections[heading or "Options"] += filter(None, [param.get_help_record(ctx)])
        _write_sections(formatter, sections)


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        def rows(names: Iterable[str]) -> list[tuple[str, str]]:
            return [(name, self.commands[name].get_short_help_str(100)) for name in names]

        _write_sections(formatter, {heading: rows(names) for heading, names in COMMANDS.items()})


def application(only: str | None = None) -> typer.Typer:
    """With the name of a command, just that one: building all their flags takes a tenth of a second."""
    app = typer.Typer(
        cls=_Group,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    commands = {name: command for group in COMMANDS.values() for name, command in group.items()}
    for name in [only] if only in commands else commands:
        body = (lambda: None) if only in ("-h", "--help") else commands[name]  # The list of commands shows no flags.
        app.command(name, cls=_Command, help=commands[name].__doc__)(body)
    app.callback()(_root)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ckptsync {version('ckptsync')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Keeps a training run's checkpoints safe in S3, GCS, Azure or a directory. Try `ckptsync demo`.

    To drain is to finish the uploads before exit. Loose files are those that are in no checkpoint, such as logs.
    """
