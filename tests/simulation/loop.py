"""Virtual time, and one event loop for each simulated process, so that each can be frozen or killed on its own."""

import asyncio
import itertools
from collections import deque
from functools import partial
from heapq import heappop, heappush

# Wall-clock floats are coarser than this clock's, and a wait that rounds to nothing would never end.
_SHORTEST_WAIT = 1e-6
_STEPS_IN_ONE_INSTANT = 500_000


class Violation(AssertionError):
    """A promise was broken. The message begins with which."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Call(list):
    """A loop, a callback and its arguments. A list, because a seed makes thousands, and a list is made in C."""

    __slots__ = ()

    def cancel(self):
        self[1] = None


class Clock:
    def __init__(self):
        self.now = 0.0
        self.ready = deque()
        self.timers = []
        self.numbers = itertools.count()
        self.failure = None

    def fail(self, error):
        """Ends the run after this instant. Raised instead, the error would pass through the code under test."""
        self.failure = self.failure or error

    def run_until(self, is_done):
        """It ends only between two instants."""
        ready, timers, running, steps = self.ready, self.timers, None, 0
        try:
            while True:
                if ready:
                    call = ready.popleft()
                elif self.failure or is_done():
                    return
                else:
                    when, _, call = heappop(timers)
                    if call[1] and when > self.now:
                        self.now, steps = when, 0
                loop, callback, args = call
                if callback is None:
                    continue
                if loop.frozen is not None:
                    loop.frozen.append(call)
                    continue
                if loop is not running:
                    asyncio._set_running_loop(running := loop)
                callback(*args)
                if (steps := steps + 1) > _STEPS_IN_ONE_INSTANT:
                    raise Violation(f"liveness: {loop.name} spins without ever waiting")
        finally:
            asyncio._set_running_loop(None)


class Loop(asyncio.AbstractEventLoop):
    """It keeps no context variables apart, since only the Python API sets one."""

    def __init__(self, clock, name):
        self.name = name
        self.frozen = None
        """While it is frozen, the calls that have come due."""
        self.create_future = partial(asyncio.Future, loop=self)
        self._clock = clock
        self._tasks = []
        self._is_dead = False

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *args, context=None):
        self._clock.ready.append(call := Call((self, callback, args)))
        return call

    def call_later(self, delay, callback, *args, context=None):
        clock, call = self._clock, Call((self, callback, args))
        heappush(clock.timers, (clock.now + delay + _SHORTEST_WAIT, next(clock.numbers), call))
        return call

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self._clock.now, callback, *args)

    def create_task(self, coro, **options):
        if len(self._tasks) % 64 == 63:
            self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Only the garbage collector gets here, at no fixed time, to say that nobody looked at a task's outcome."""

    def freeze(self):
        if self.frozen is None and not self._is_dead:
            self.frozen = []

    def thaw(self):
        self._clock.ready.extend(self.frozen or ())
        self.frozen = None

    def kill(self):
        """Python has to unwind the tasks, so the caller first cuts them off from the disk and the store."""
        self._is_dead = True
        self.thaw()
        for task in self._tasks:
            task.cancel()
        self._tasks = []
