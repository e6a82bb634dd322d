"""Signals are held from the first instant, and let in once there is something to answer them.

As PID 1 a process never gets a signal that it has no handler for, and elsewhere one would end it with no drain.
"""

import signal
from collections.abc import Callable
from typing import Final

STOPPING: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WARNING: Final = (signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler sends these ahead of the end. They are meant for the trainer."""


def hold() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, (*STOPPING, *WARNING))


def handle(on_signal: Callable[[int], None]) -> None:
    """`on_signal` is given each of `STOPPING` and `WARNING`, those that were held too."""
    for number in (*STOPPING, *WARNING):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda received, _: on_signal(received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOPPING, *WARNING))


def ignore() -> None:
    """For the last moments: Python puts the default handlers back as it exits, and a repeat would hide the code."""
    for number in (*STOPPING, *WARNING):
        signal.signal(number, signal.SIG_IGN)
