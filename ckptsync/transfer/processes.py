"""How a worker starts: as a fresh interpreter, or forked at a command's start, which spares the imports."""

import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, Protocol

from ckptsync.transfer import worker


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def returncode(self) -> int | None: ...

    def kill(self) -> None: ...

    def wait(self) -> object: ...


@dataclass(frozen=True)
class Started:
    process: Process
    """It leads a session, and waits to be told of its store."""
    jobs: Connection
    asks: Connection


_forked: list[Started] = []


def start() -> Started:
    return _forked.pop() if _forked else _start(_afresh)


def fork_ahead(count: int) -> None:
    """Only for a command's own process, before it holds a lock or a connection. A child would share those."""
    with suppress(OSError):
        # A lock that another thread holds would stay locked in the child for ever.
        if len(os.listdir("/proc/self/task")) == 1:
            gc.freeze()  # Or a child's collection could close a descriptor whose number it has since given to a socket.
            _forked.extend(_start(_fork) for _ in range(count))


def end_unused() -> None:
    while _forked:
        (process := _forked.pop().process).kill()
        process.wait()


def _start(how: Callable[[list[int]], Process]) -> Started:
    (jobs, their_jobs), (asks, their_asks) = Pipe(), Pipe()
    # The child inherits the mask, so no signal can kill it in the moment before it has set itself to ignore them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, worker.IGNORED_SIGNALS)
    try:
        with their_jobs, their_asks:
            return Started(how([their_jobs.fileno(), their_asks.fileno()]), jobs, asks)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _afresh(descriptors: list[int]) -> Process:
    # `-P` keeps a `random.py` in the user's directory from standing in for the standard library's.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", worker.__name__, *map(str, descriptors)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


@dataclass
class _Forked:
    pid: int
    returncode: int | None = None

    def kill(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        if self.returncode is None:
            self.returncode = 0
            with suppress(ChildProcessError):  # Whoever started us ignores SIGCHLD, and so do we.
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _fork(descriptors: list[int]) -> Process:
    return _Forked(os.fork() or _become_a_worker(descriptors))


def _become_a_worker(descriptors: list[int]) -> NoReturn:
    try:
        os.setsid()
        for standard in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard)
        # With the parent's end of a socket open here, no worker would notice the parent's death.
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *descriptors}:
            with suppress(OSError):
                os.close(descriptor)
        worker.main(descriptors)
    finally:
        os._exit(1)
