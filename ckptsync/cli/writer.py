"""What `watch`, `sync` and `resume` share: a writer on this machine, which a signal stops."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ckptsync.base import signals
from ckptsync.cli.frame import shown_progress
from ckptsync.daemon.notices import End, telling
from ckptsync.daemon.watcher import attached
from ckptsync.settings import Settings
from ckptsync.sync.writer import Writer
from ckptsync.workspace.state import run_directory

T = TypeVar("T")


def live(
    run_dir: str,
    settings: Settings,
    task: Callable[[Writer], Awaitable[T]],
    *,
    for_ever: bool = False,
    end: Callable[[T], End | None] = lambda _: None,
) -> T:
    """`end` says what `--notify` is to tell of the outcome."""

    async def main() -> T:
        loop = asyncio.get_running_loop()
        with shown_progress(settings) as progress:
            async with attached(run_directory(run_dir), settings, progress, for_ever=for_ever) as parts:
                writer = Writer(*parts)

                def on_signal(number: int) -> None:
                    if number in signals.STOPPING:
                        loop.call_soon_threadsafe(writer.stop)

                signals.handle(on_signal)
                try:
                    return await telling(writer.repo, writer.settings, task(writer), end)
                finally:
                    signals.ignore()

    return asyncio.run(main())
