"""What is around every command: its settings, its log, its signals, and how an error becomes an exit code."""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Final, TypeVar

import typer

from ckptsync.base import signals
from ckptsync.base.paths import shown
from ckptsync.disk.full import is_full, no_room
from ckptsync.errors import CkptsyncError, NotSafe, cause_of
from ckptsync.settings import ABOUT, GROUPS, Settings, takes_several

if TYPE_CHECKING:
    from ckptsync.base.progress import Progress
    from ckptsync.format.verdict import Verdict

T = TypeVar("T")

_CONFIG_HELP: Final = "A TOML file of settings. Each is also a variable, CKPTSYNC_<NAME>."


def command(
    *names: str, drains: bool = False, moves: bool = False, **helps: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds flags for these settings to a command whose first parameter is its `Settings`. A `dest` is among those too.

    `helps` are for settings that mean something else here. A command that `drains` finds its signals still held, and
    must call `signals.handle` itself. One that `moves` bytes and ends is worth starting the workers for at once.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        wanted = {*names, *helps, "log_format"}
        added = [
            _flag(name, heading, helps.get(name)) for heading in GROUPS for name in GROUPS[heading] if name in wanted
        ]
        added.append(_parameter("config", str, metavar="FILE", help=_CONFIG_HELP))

        def run(**arguments: Any) -> None:
            _fill_closed_streams()
            if not drains:
                signals.handle(_exit_if_stopping)
            given = {parameter.name: arguments.pop(parameter.name) for parameter in added}
            _run(_with_workers(body) if moves else body, given | {"dest": arguments.get("dest")}, arguments)

        own = list(inspect.signature(body).parameters.values())[1:]
        run.__dict__["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        run.__doc__ = body.__doc__
        return run

    return decorate


def _with_workers(body: Callable[..., None]) -> Callable[..., None]:
    def run(settings: Settings, **arguments: Any) -> None:
        from ckptsync.daemon.machine import workers_forked

        with workers_forked(settings):
            body(settings, **arguments)

    return run


def _fill_closed_streams() -> None:
    """After `2>&-` the next file opened would get that descriptor, and a worker's complaints would be written to it."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))


def _exit_if_stopping(number: int) -> None:
    if number in signals.STOPPING:
        raise SystemExit(128 + number)


@cache
def _flag(name: str, heading: str, meaning: str | None) -> inspect.Parameter:
    about = ABOUT[name]
    kind = bool if about.takes is None else list[str] if takes_several(name) else str
    remark = " Repeatable." if takes_several(name) else f" Default: {about.default}." if about.default else ""
    panel = None if about.is_common or meaning else heading
    return _parameter(name, kind, metavar=about.takes, help=meaning or about.meaning + remark, rich_help_panel=panel)


def _parameter(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(f"--{name.replace('_', '-')}", show_default=False, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _run(body: Callable[..., None], flags: dict[str, Any], arguments: dict[str, Any]) -> None:
    # structlog would load rich for a renderer that is not used, which takes a fifth of the start-up.
    with _hidden("rich"):
        from ckptsync.base import log_output
    from ckptsync.daemon.report import report_failure
    from ckptsync.settings.loading import checked, load_settings

    def unchecked(name: str) -> Any:
        return flags.get(name) or os.environ.get(f"CKPTSYNC_{name.upper()}") or None

    # An error in the settings must itself reach the verdict file, and a collector that takes only JSON.
    settings = checked(verdict_file=unchecked("verdict_file"))
    log_output.configure(unchecked("log_format") or "text")
    try:
        settings = load_settings(flags)
        log_output.configure(settings.log_format)
        body(settings, **arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except (CkptsyncError, OSError) as error:
        report_failure(settings, str(error) if isinstance(error, CkptsyncError) else _described(error))
        raise typer.Exit(error.exit_code if isinstance(error, CkptsyncError) else 1) from None
    finally:
        signals.ignore()


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """From a library that uses it only if it is installed."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if modules[module] is None:
            del modules[module]


def _described(error: OSError) -> str:
    if is_full(error):
        return no_room(error, "what this command writes: its directory, its state or its output")
    return f"{error.filename}: {cause_of(error)}" if error.filename else cause_of(error)


def conclude(settings: "Settings", verdict: "Verdict") -> None:
    from ckptsync.daemon.report import report

    report(settings, verdict)
    if not verdict.safe:
        raise typer.Exit(NotSafe.exit_code)


@contextmanager
def shown_progress(settings: "Settings", *, live: bool = True) -> Iterator["Progress"]:
    from ckptsync.base.progress import Progress

    progress = Progress()
    # A script's `ckptsync watch &` has no stdin, and shares the terminal with a trainer's own progress bar.
    if live and os.isatty(0) and os.isatty(2) and settings.log_format == "text":
        from ckptsync.cli.live_view import live_view

        with live_view(progress):
            yield progress
    else:
        yield progress


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Run work that has nothing to drain. A signal cancels it, so that it lets go of what it holds."""
    import asyncio

    received: list[int] = []

    async def main() -> T:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()

        def cancel(number: int) -> None:
            if number in signals.STOPPING and not received:
                received.append(number)
                loop.call_soon_threadsafe(task.cancel)

        signals.handle(cancel)
        try:
            return await task
        finally:
            signals.handle(_exit_if_stopping)

    try:
        return asyncio.run(main())
    finally:
        # Also if it came too late to cancel anything, or a command with more to do would carry on.
        if received:
            raise SystemExit(128 + received[0])


def print_path(path: str | os.PathLike[str]) -> None:
    """For `$(...)`, so its bytes are exactly the name's. A terminal gets no escape code out of a bucket."""
    name = os.fspath(path)
    sys.stdout.buffer.write(os.fsencode(shown(name) if sys.stdout.isatty() else name) + b"\n")
    sys.stdout.flush()
