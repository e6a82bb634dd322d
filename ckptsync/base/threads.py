"""Runs blocking calls for the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """Daemon threads, as many as are busy. The standard executor joins its threads at exit, so one hung request
    would hold the process past its drain timeout."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._started = 0
        self._busy = 0

    async def run(self, call: Callable[[], T]) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, partial(copy_context().run, call)))
        self._busy += 1
        if self._busy > self._started:
            self._started += 1
            threading.Thread(target=self._serve, daemon=True).start()
        return await future

    def _serve(self) -> None:
        while (order := self._calls.get()) is not None:
            self._carry_out(*order)
            del order

    def _carry_out(self, future: "asyncio.Future[Any]", call: Callable[[], Any]) -> None:
        try:
            settle = partial(future.set_result, None if future.cancelled() else call())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        with suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._answer, future, settle)

    def _answer(self, future: "asyncio.Future[Any]", settle: Callable[[], None]) -> None:
        self._busy -= 1
        if not future.cancelled():
            settle()

    def close(self) -> None:
        for _ in range(self._started):
            self._calls.put(None)
