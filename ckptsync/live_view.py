"""On a terminal, a few lines below the log that show the transfer and the lag."""

import time

import humanize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ckptsync.paths import shown
from ckptsync.progress import Progress, Transfer


def live_view(progress: Progress) -> Live:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    return Live(console=console, get_renderable=lambda: _render(progress), transient=True, redirect_stdout=False)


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
        lines.append(_standing(progress, time.time()))
    return Group(*lines)


def _bar(transfer: Transfer) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_row(
        _line(f"{transfer.verb} {shown(transfer.path)}"),
        ProgressBar(max(transfer.size, 1), transfer.done, width=24),
        _line(f"{_size(transfer.done)} of {_size(transfer.size)}"),
    )
    return row


def _standing(progress: Progress, now: float) -> Text:
    latest = "no checkpoint yet"
    if progress.latest and progress.last_commit_at:
        latest = f"latest {shown(progress.latest)}, {humanize.naturaltime(max(0, now - progress.last_commit_at))}"
    if progress.unsafe_since is None:
        return _line(f"all safe | {latest}", "green")
    waiting = f"{progress.pending_files} files, {_size(progress.lag_bytes)}"
    return _line(f"lag {progress.lag(now):.0f} s ({waiting}) | {latest}", "yellow")


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _size(size: int) -> str:
    return humanize.naturalsize(size, binary=True)
