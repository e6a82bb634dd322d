"""On a terminal, a few lines below the log that show the transfer and the lag."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import humanize
from rich.console import Console, ConsoleRenderable, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ckptsync.base.paths import shown
from ckptsync.base.progress import Progress, Transfer
from ckptsync.base.units import counted, shown_size


class _View(Live):
    """Draws only while we have the terminal: after `&` or `bg` it would rub out the shell's prompt."""

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        return super().process_renderables(renderables) if _is_in_foreground() else renderables


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def live_view(progress: Progress) -> Iterator[None]:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    view = _View(console=console, get_renderable=lambda: _render(progress), transient=True, redirect_stdout=False)
    view.start()
    console.show_cursor()  # Or Ctrl-Z or SIGKILL would leave the shell without one.
    try:
        yield
    finally:
        with suppress(OSError):  # The terminal was closed.
            view.stop()


def _render(progress: Progress) -> RenderableType:
    lines: list[RenderableType] = []
    if transfer := progress.transfer:
        lines.append(_bar(transfer))
    if trouble := progress.store_trouble:
        lines.append(_line(f"store: {shown(trouble)}", "red"))
    lines += [
        _line(f"unfinished: {shown(path)} ({shown(why)})", "dim") for path, why in [*progress.unfinished.items()][-3:]
    ]
    if progress.ready:
        lines.append(_status(progress, time.time()))
    return Group(*lines)


def _bar(transfer: Transfer) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_row(
        _line(f"{transfer.verb} {shown(transfer.path)}"),
        ProgressBar(max(transfer.size, 1), transfer.done, width=24),
        _line(f"{shown_size(transfer.done)} of {shown_size(transfer.size)}"),
    )
    return row


def _status(progress: Progress, now: float) -> Text:
    latest = "no checkpoint yet"
    if progress.latest and progress.last_commit_at:
        latest = f"latest {shown(progress.latest)}, {humanize.naturaltime(max(0, now - progress.last_commit_at))}"
    if progress.unsafe_since is None:
        return _line(f"all safe | {latest}", "green")
    waiting = f"{counted(progress.pending_files, 'file')}, {shown_size(progress.lag_bytes)}"
    return _line(f"lag {progress.lag(now):.0f} s ({waiting}) | {latest}", "yellow")


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")
