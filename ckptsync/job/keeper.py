"""A small process between ckptsync and the command. It is run as a script, with the standard library alone.

The command stays in ckptsync's process group, so that a terminal and a scheduler treat it as if it had been started
directly. A signal may therefore have reached it already. The keeper is in that group too: what it got as well was
sent to everyone, and is not passed on a second time.

It also adopts whatever the command leaves behind, apart from ckptsync's workers, and kills it all if ckptsync dies.

    orders    relay N   ckptsync got this signal
              send N    ckptsync wants it sent
              leave     exit, and let what is left run on
              (end)     kill everything
    reports   failed ERRNO, or exited CODE; then the end, once nothing is left
"""

import ctypes
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Final

RELAYED: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A scheduler signals its processes one by one, so our copy can come after ckptsync's order; or well before it.
_LATEST_COPY: Final = 0.3
_EARLIEST_COPY: Final = 5.0
_PR_SET_PDEATHSIG: Final = 1
_PR_SET_CHILD_SUBREAPER: Final = 36


def children() -> dict[int, bool]:
    """Each child of this process, and whether it has exited. None is reaped."""
    found = {}
    with suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ChildProcessError):
                found[pid] = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    return found


def exit_code(status: int) -> int:
    """As a shell gives it."""
    code = os.waitstatus_to_exitcode(status)
    return 128 - code if code < 0 else code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become_the_command() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in RELAYED:
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # Under nohup.
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


class _Keeper:
    def __init__(self, channel: socket.socket, command: int) -> None:
        self._channel = channel
        self._command: int | None = command
        self._copies: defaultdict[int, list[float]] = defaultdict(list)
        self._last: tuple[int, bool] | None = None
        """The last signal, and whether everyone got it."""
        self._told: set[int] = set()

    def serve(self) -> None:
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in RELAYED:
            # This drops a copy that is pending: it may be from before there was a command to get one.
            signal.signal(number, signal.SIG_IGN)
            signal.signal(number, lambda number, _: self._copies[number].append(time.monotonic()))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*RELAYED, signal.SIGCHLD))
        orders = self._channel.makefile("rb", buffering=0)
        while self._reap():
            self._tell()
            ready = select.select([self._channel, woken], [], [])[0]
            if woken in ready:
                woken.recv(4096)
            if self._channel not in ready:
                continue
            order = b""
            with suppress(ConnectionError):
                order = orders.readline()
            match order.split():
                case [b"leave"]:
                    return
                case [verb, given]:
                    self._last, self._told = (int(given), verb == b"relay" and self._got_too(int(given))), set()
                case _:
                    self._kill_everything()
                    return

    def _got_too(self, number: int) -> bool:
        copies, asked = self._copies[number], time.monotonic()
        while copies and copies[0] < asked - _EARLIEST_COPY:
            copies.pop(0)
        while not copies and time.monotonic() < asked + _LATEST_COPY:
            time.sleep(0.01)
        return bool(copies and copies.pop(0))

    def _tell(self) -> None:
        """Once the command is gone, what it left stands in for it: a shell script dies, and its trainer lives on."""
        if self._last is None:
            return
        number, everyone_got_it = self._last
        for pid in ({self._command} if self._command else children().keys()) - self._told:
            self._told.add(pid)
            with suppress(PermissionError, ProcessLookupError):
                if not (everyone_got_it and os.getpgid(pid) == os.getpgrp()):
                    os.kill(pid, number)

    def _reap(self) -> bool:
        """Whether any process is left."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] == self._command:
                    self._command = None
                    with suppress(ConnectionError):
                        self._channel.sendall(b"exited %d\n" % exit_code(found[1]))
        except ChildProcessError:
            return False
        return True

    def _kill_everything(self) -> None:
        """A generation at a time, as each is adopted."""
        while self._reap():
            killed = False
            for pid in [self._command] if self._command else children():
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
                    killed = True
            if not killed:
                return
            time.sleep(0.02)


def _main(descriptor: str, open_files: str, *argv: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(open_files), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        # Descriptors that ckptsync was given are the command's: MPI's channel to srun is one.
        command = subprocess.Popen(argv, close_fds=False, preexec_fn=_become_the_command)
    except OSError as error:
        channel.sendall(b"failed %d\n" % (error.errno or 0))
        return
    _Keeper(channel, command.pid).serve()


if __name__ == "__main__":
    _main(*sys.argv[1:])
