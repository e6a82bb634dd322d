"""Virtual time, and one event loop for each simulated process, so that each can be frozen or killed on its own."""

import asyncio
import heapq
import itertools
from collections import deque
from contextvars import copy_context

# Wall-clock floats are coarser than this clock's, and a wait that rounds to nothing would never end.
_SHORTEST_WAIT = 1e-6
_STEPS_IN_ONE_INSTANT = 500_000


class Violation(AssertionError):
    """A promise was broken. The message begins with which."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Call:
    __slots__ = ("args", "callback", "context", "loop")

    def __init__(self, loop, callback, args, context):
        self.loop, self.callback, self.args, self.context = loop, callback, args, context

    def cancel(self):
        self.callback = None


class Clock:
    def __init__(self):
        self.now = 0.0
        self.ready = deque()
        self.failure = None
        self._timers = []
        self._numbers = itertools.count()

    def at(self, when, call):
        heapq.heappush(self._timers, (when, next(self._numbers), call))
        return call

    def fail(self, error):
        """Ends the run after this step. Raised instead, the error would pass through the code under test."""
        self.failure = self.failure or error

    def run_until(self, is_done):
        while True:
            self.run_ready()
            if self.failure:
                raise self.failure
            if is_done():
                return
            when, _, call = heapq.heappop(self._timers)
            if call.callback:
                self.now = max(self.now, when)
                self.ready.append(call)

    def run_ready(self):
        ready, running, steps = self.ready, None, 0
        try:
            while ready:
                call = ready.popleft()
                loop = call.loop
                if call.callback is None:
                    continue
                if loop.frozen is not None:
                    loop.frozen.append(call)
                    continue
                if loop is not running:
                    asyncio._set_running_loop(running := loop)
                call.context.run(call.callback, *call.args)
                if (steps := steps + 1) > _STEPS_IN_ONE_INSTANT:
                    raise Violation(f"liveness: {loop.name} spins without ever waiting")
        finally:
            asyncio._set_running_loop(None)


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, clock, name):
        self.name = name
        self.frozen = None
        """While it is frozen, the calls that have come due."""
        self._clock = clock
        self._context = copy_context()
        self._tasks = {}
        self._is_dead = False

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *args, context=None):
        call = Call(self, callback, args, self._context if context is None else context)
        self._clock.ready.append(call)
        return call

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._clock.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        call = Call(self, callback, args, self._context if context is None else context)
        return self._clock.at(when + _SHORTEST_WAIT, call)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        task = asyncio.Task(coro, loop=self, name=name, context=context)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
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
        for task in list(self._tasks):
            task.cancel()
