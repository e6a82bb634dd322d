"""Wakes the scanner when the kernel reports a change. Nothing depends on an event arriving."""

import os
from collections.abc import Callable
from typing import Final

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ckptsync.base.log import log

# No modify events: with them the kernel reports every write, and a busy trainer costs us a core.
_WANTED: Final[list[type[events.FileSystemEvent]]] = [
    events.FileCreatedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class Events(events.FileSystemEventHandler):
    wanted = _WANTED

    def __init__(
        self, root: str, wake: Callable[[], None], takes_closed: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`takes_closed` is offered the path of each file that is closed, in place of a `wake`."""
        self._root = root
        self._wake = wake
        self._takes_closed = takes_closed
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None

    @property
    def is_watching(self) -> bool:
        return self._watched is not None

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        is_closed = isinstance(event, events.FileClosedEvent)
        if not (is_closed and self._takes_closed(os.fsdecode(event.src_path).removeprefix(f"{self._root}/"))):
            self._wake()

    def keep_watching(self) -> None:
        """Call often. A watch dies without a word when its root is deleted, and follows a root that is renamed."""
        try:
            found = os.stat(self._root)
            identity = (found.st_dev, found.st_ino)
        except OSError:
            identity = None
        if identity == self._watched and not self._has_died():
            return
        self.close()
        self._watched = identity
        if identity is not None:
            self._start()
        self._wake()

    def _has_died(self) -> bool:
        return self._observer is not None and not all(
            thread.is_alive() for thread in (self._observer, *self._observer.emitters)
        )

    def _start(self) -> None:
        observer = Observer()
        try:
            observer.schedule(self, self._root, recursive=True, event_filter=self.wanted)
            observer.start()
        except OSError as error:
            log.warning("no file events; changes are found by the periodic scan alone", cause=str(error))
        else:
            self._observer = observer

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()
            self._observer = None
