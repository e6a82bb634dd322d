"""Ways to run coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


class Pulse:
    """Wakes every task that waits for something to change."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def fire(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


async def wait_at_most(seconds: float | None, call: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await call


async def together(*calls: Awaitable[Any]) -> list[Any]:
    """Await all. The first failure cancels the rest and is raised as itself, not in a group."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def race(*calls: Awaitable[Any]) -> Any:
    """The outcome of whichever ends first, the earliest listed on a tie. The rest are cancelled."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: "Sequence[asyncio.Future[Any]]") -> None:
    for task in tasks:
        if task.done() and not task.cancelled():
            task.exception()  # Or asyncio would log that nobody had looked at it.
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*running, return_exceptions=True)


async def each(
    items: Iterable[Item], call: Callable[[Item], Awaitable[T]], width: int | Callable[[], int] = 16
) -> list[T]:
    """`call` on each item, `width` at a time, so that a million items are not a million tasks. Keeps the order.

    A `width` that is a function may grow meanwhile.
    """
    queue = list(items)
    if len(queue) <= 1:
        return [await call(item) for item in queue]
    results: dict[int, T] = {}
    turns = iter(enumerate(queue))
    lanes = 0

    async def widen(going_on: int) -> None:
        nonlocal lanes
        more = min(width() if callable(width) else width, len(queue)) - lanes
        lanes += more
        await together(*(lane() for _ in range(more + going_on)))

    async def lane() -> None:
        for index, item in turns:
            results[index] = await call(item)
            if callable(width) and lanes < min(width(), len(queue)):
                return await widen(going_on=1)
        return None

    await widen(going_on=0)
    return [results[index] for index in range(len(queue))]


async def each_despite(
    failure: type[Exception],
    items: Iterable[Item],
    call: Callable[[Item], Awaitable[T]],
    width: int = 16,
    *,
    but: type[Exception] | tuple[()] = (),
) -> list[T]:
    """Like `each`, but a `failure` cancels nothing. The first is raised once every item has had its turn."""
    failures: list[Exception] = []

    async def attempt(item: Item) -> list[T]:
        try:
            return [await call(item)]
        except but:
            raise
        except failure as error:
            failures.append(error)
            return []

    results = await each(items, attempt, width)
    if failures:
        raise failures[0]
    return [result for (result,) in results]


def steady_now() -> float:
    """For pauses. By the wall clock, one would last as much longer as that clock is set back."""
    return asyncio.get_running_loop().time()
