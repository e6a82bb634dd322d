"""Runs the asynchronous parts on a thread of their own, so that a caller may have an event loop, or none."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Final, TypeVar

from ckptsync.base.log import is_guest, log, to_host
from ckptsync.base.progress import Progress
from ckptsync.daemon.reader import Reader, reader
from ckptsync.errors import UsageError
from ckptsync.format.run import Run
from ckptsync.history.heartbeat import last_of
from ckptsync.settings import Settings

T = TypeVar("T")
Work = Callable[[Reader], Awaitable[T]]

_TIME_TO_LET_GO: Final = 5.0


class _Thread:
    def __init__(self, settings: Settings, progress: Progress | None) -> None:
        self._pid = os.getpid()
        self._stack = ExitStack()
        self.reader = self._stack.enter_context(reader(settings, progress))
        self.loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="ckptsync", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner, self._stack:
            runner.run(self._stopping.wait())

    def is_alive(self) -> bool:
        """Not in a forked child, nor once the interpreter has begun to exit."""
        return self._thread.is_alive()

    def stop(self) -> None:
        # In a forked child the workers are still the parent's.
        if self._pid == os.getpid():
            self.loop.call_soon_threadsafe(self._stopping.set)
            if threading.current_thread() is not self._thread:  # The garbage collector runs on any thread.
                self._thread.join(_TIME_TO_LET_GO)


class Engine:
    """Starts when it is first used, and again after `close`, a fork or a pickling."""

    def __init__(self, settings: Settings, progress: Progress | None = None, *, is_guest: bool = True) -> None:
        self.settings = settings
        self.location = settings.location
        self._progress = progress
        self._is_guest = is_guest
        self.log = to_host if is_guest else log
        self._thread: _Thread | None = None
        self._stop: Callable[[], object] = lambda: None
        self._starting = threading.Lock()

    def __reduce__(self) -> tuple[type["Engine"], tuple[Settings]]:
        return Engine, (self.settings,)

    @property
    def last_read(self) -> Run | None:
        return self._thread.reader.history.found if self._thread else None

    def run(self, work: Work[T]) -> T:
        thread, has_ended = self._started(), threading.Event()

        async def call() -> T:
            is_guest.set(self._is_guest)
            try:
                return await work(thread.reader)
            finally:
                has_ended.set()

        future = asyncio.run_coroutine_threadsafe(call(), thread.loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C it must let go of its directory's lock before the caller can try again.
            if future.cancel():
                has_ended.wait(_TIME_TO_LET_GO)

    def amend(self, work: Work[T]) -> T:
        """For work that updates the pointer, beside a writer that may be doing the same."""

        async def checked(source: Reader) -> T:
            client = source.history.client
            run = await source.history.refresh()
            beat = await last_of(client, run.pointer) if run and self.settings.single_writer else None
            if beat and not beat.verdict and not beat.is_stale(client.runtime.now()):
                raise UsageError(
                    "with --single-writer nothing keeps this from undoing a commit of the running watcher; "
                    "try again once that has stopped"
                )
            if run:
                await client.retrying("probe", client.runtime.probe)
            return await work(source)

        return self.run(checked)

    def close(self) -> None:
        with self._starting:
            self._stop()
            self._thread = None

    def _started(self) -> _Thread:
        with self._starting:
            if self._thread is None or not self._thread.is_alive():
                self._thread = _Thread(self.settings, self._progress)
                self._stop = weakref.finalize(self, self._thread.stop)
            return self._thread
