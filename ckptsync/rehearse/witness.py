"""What the command reads and writes in the run directory, as the kernel reports it."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from watchdog import events

from ckptsync.base.tasks import Pulse
from ckptsync.disk.events import Events
from ckptsync.rehearse import counters
from ckptsync.rehearse.counters import Counters, Move, kind_of


class Witness(Events):
    """Hands each file's events to `hear`, on the event loop, with the file's relative path."""

    wanted = [  # noqa: RUF012
        *Events.wanted,
        events.FileModifiedEvent,
        events.FileOpenedEvent,
        events.FileClosedNoWriteEvent,
    ]

    def __init__(self, root: str, hear: Callable[[str, str], None]) -> None:
        super().__init__(root, lambda: None)
        self.has_missed_some = False
        self._hear = hear
        self._loop = asyncio.get_running_loop()
        self.keep_watching()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent):
            self.has_missed_some = True
        elif not event.is_directory and event.event_type != events.EVENT_TYPE_DELETED:
            path = os.path.relpath(os.fsdecode(event.dest_path or event.src_path), self._root)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hear, event.event_type, path)

    async def keep_listening(self) -> NoReturn:
        """A trainer may delete its run directory, and make it again."""
        while True:
            await asyncio.sleep(0.1)
            self.keep_watching()


def is_write(event: str) -> bool:
    return event not in (events.EVENT_TYPE_OPENED, events.EVENT_TYPE_CLOSED_NO_WRITE)


class Restart:
    """What a restarted command did with the checkpoint that came back, and what its next save says."""

    def __init__(self, root: str, files: dict[str, tuple[str, int]], numbered: set[str]) -> None:
        """`files` are the checkpoint's, each with its save and its size. `numbered` are the saves that have a step."""
        self.files = files
        self.changed = Pulse()
        self.moves: dict[tuple[str, str], Move] = {}
        """By kind of file and counter, the first that differed: a later save may have caught up from step 0."""
        self._root = root
        self._name_at = {kind_of(path): save.count("/") for path, (save, _) in files.items() if save in numbered}
        self._before = {kind_of(path): self._counters(path) for path in files}
        self._main_kind = kind_of(max(files, key=lambda path: files[path][1]))
        self._is_loading = True
        self._open: set[str] = set()
        self._closed: set[str] = set()
        self._written: set[str] = set()

    @property
    def read(self) -> set[str]:
        """A file that is mapped into memory is opened, and may never be closed."""
        return self._closed | self._open

    @property
    def has_heard_writes(self) -> bool:
        return bool(self._written)

    def hear(self, event: str, path: str) -> None:
        if not is_write(event):
            # Once a file changes, or the next save is under way, the reader may be ckptsync itself.
            if self._is_loading and path not in self._written:
                (self._open if event == events.EVENT_TYPE_OPENED else self._closed).add(path)
            return
        self._written.add(path)
        if event in (events.EVENT_TYPE_MODIFIED, events.EVENT_TYPE_CLOSED):
            self._open.discard(path)  # It was opened to be written.
        if (kind := kind_of(path)) not in self._before:
            return
        if kind == self._main_kind:
            self._is_loading = False
        if event != events.EVENT_TYPE_MODIFIED:
            for move in counters.moves(self._before[kind], self._counters(path)):
                self.moves.setdefault((kind, move.key), move)
        self.changed.fire()

    def stop_counting_reads(self) -> None:
        self._is_loading = False

    def _counters(self, path: str) -> Counters:
        depth = self._name_at.get(kind_of(path))
        named = {} if depth is None else counters.in_name(path.split("/")[depth])
        return {**named, **counters.in_file(f"{self._root}/{path}")}
