"""One start of the user's command, and of all that it starts in turn. `keeper.py` is the other end."""

import asyncio
import errno
import os
import shutil
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.base.tasks import wait_at_most
from ckptsync.base.threads import Threads
from ckptsync.errors import CkptsyncError
from ckptsync.job import keeper

# The keeper's command line must not name ckptsync, in a path either. `pkill -f ckptsync` would signal both of us, which
# would pass for a signal to everyone, and the command would never get it.
_BOOTSTRAP: Final = "import os, runpy; runpy.run_path(os.environ.pop('CKPTSYNC_KEEPER'), run_name='__main__')"
# For helpers that end by themselves once the command has, such as a `tee`.
_TIME_TO_FOLLOW: Final = 2.0
_TIME_TO_DIE: Final = 30.0


class CannotRun(CkptsyncError):
    exit_code = 126


class NoSuchCommand(CannotRun):
    exit_code = 127


def require_runnable(program: str, run_dir: Path) -> None:
    """Before the resume, so that a typo does not take the run over from a job that is training."""
    may_be_restored = "/" in program and Path(os.path.realpath(program)).is_relative_to(run_dir)
    if not may_be_restored and not shutil.which(program):
        raise _refusal(program, errno.EACCES if "/" in program and os.path.exists(program) else errno.ENOENT)


def _refusal(program: str, number: int) -> CannotRun:
    if number != errno.ENOENT:
        return CannotRun(f"cannot run {shown(program)}: {os.strerror(number)}; give a program, or a script with #!")
    if shutil.which(program):
        return NoSuchCommand(f"cannot run {shown(program)}: the interpreter that its first line names is not there")
    way_on = "; give its words apart, or use sh -c" if " " in program else ""
    return NoSuchCommand(f"cannot run {shown(program)!r}: there is no such command{way_on}")


class Command:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str], open_files: int) -> None:
        """Starts it. `open_files` is the soft limit that it gets."""
        self._program = argv[0]
        self._is_signalled = False
        self._threads = Threads()
        self._channel, theirs = socket.socketpair()
        python = os.path.realpath(sys.executable)
        with theirs:
            theirs.set_inheritable(True)
            self._keeper = os.posix_spawn(
                python,
                [python, "-I", "-S", "-c", _BOOTSTRAP, str(theirs.fileno()), str(open_files), *argv],
                {**env, "CKPTSYNC_KEEPER": keeper.__file__},
                setsigmask=signal.valid_signals(),
            )
        self._exited = asyncio.ensure_future(self._threads.run(self._read_report))
        self._all_gone = asyncio.ensure_future(self._threads.run(lambda: os.waitpid(self._keeper, 0)))

    def relay(self, number: int) -> None:
        """Pass on a signal that we got, unless the command got it too."""
        self._is_signalled = True
        self._order(f"relay {number}")

    async def exited(self) -> int:
        """Its exit code; 128 + N if signal N killed it."""
        return await asyncio.shield(self._exited)

    async def stop(self, grace: float) -> None:
        self._terminate()
        await self._kill_after(grace)

    async def clear_up(self, grace: float) -> None:
        """After it has exited, end what it left behind. That may be the trainer itself, still saving."""
        succeeded = await self.exited() == 0
        await wait_at_most(_TIME_TO_FOLLOW, asyncio.shield(self._all_gone))
        if self._all_gone.done():
            return
        if succeeded and not self._is_signalled:
            log.warning("the command left processes running; what they do from now on is not waited for")
            self._order("leave")
            await self._all_gone
            return
        log.info("waiting for the processes that the command left behind", grace=grace)
        if not self._is_signalled:
            self._terminate()
        await self._kill_after(grace)

    def close(self) -> None:
        """Kills whatever is left."""
        self._end_orders()
        self._channel.close()
        self._threads.close()

    def _terminate(self) -> None:
        self._is_signalled = True
        self._order(f"send {signal.SIGTERM}")

    async def _kill_after(self, grace: float) -> None:
        await wait_at_most(grace, asyncio.shield(self._all_gone))
        if self._all_gone.done():
            return
        log.warning("killing what is left of the command, as its grace is over", grace=grace)
        await self.kill()

    async def kill(self) -> None:
        """SIGKILL to it and to all that it has started. Returns once they are gone."""
        self._end_orders()
        await wait_at_most(_TIME_TO_DIE, asyncio.shield(self._all_gone))
        if not self._all_gone.done():
            raise CkptsyncError("a process of the command outlives SIGKILL: it is stuck in a driver or a filesystem")

    def _order(self, line: str) -> None:
        with suppress(OSError):  # Nothing is left to signal.
            self._channel.send(f"{line}\n".encode(), socket.MSG_DONTWAIT)

    def _end_orders(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def _read_report(self) -> int:
        report = b""
        with suppress(OSError):
            report = self._channel.recv(64)
        match report.split():
            case [b"exited", code]:
                return int(code)
            case [b"failed", number]:
                raise _refusal(self._program, int(number))
        log.error("the process that kept the command was killed, and the command with it")
        return 128 + signal.SIGKILL
