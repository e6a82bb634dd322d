"""The watcher beside a script or a notebook."""

import atexit
import ctypes
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from ckptsync.api.arguments import Place
from ckptsync.api.run_dir import RunDir, require_safe
from ckptsync.errors import CkptsyncError, NotSafe, UsageError


class _Process:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.connection: Connection
        self.connection, theirs = Pipe()
        with theirs:
            # A session of its own, so that Ctrl-C in a terminal or a notebook interrupts only the user's code.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "ckptsync.api.sidecar_main", str(theirs.fileno()), str(self.owner)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # It has ended, and `receive` will say why.
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise NotSafe(f"NOT safe: the watcher died (exit code {self._popen.wait()}); start it again") from None
        if isinstance(message, BaseException):
            raise message
        return message

    def close(self) -> None:
        """It drains, if it has not yet, and then ends."""
        self.send(False)
        self.connection.close()
        self._popen.wait()


def _set_exit_code(code: int) -> None:
    """Python ignores what an exit handler raises, and `os._exit` here would skip the other handlers and open files.

    So the C library is asked to call `_exit` once the interpreter has finished.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)


class Sidecar(RunDir):
    """Runs `ckptsync watch` for as long as a `with` block lasts, or from `start` to `stop`.

    `settings` are the command line's, such as `resume=True` and `keep_last=3`. It is a process of its own, which takes
    no time from the interpreter, logs to stderr, and still drains if the program is killed.
    """

    resume_from: Path | None = None
    """With `resume=True`, the checkpoint to load; None on a first start."""
    resume_step: int | None = None

    def __init__(self, path: Place, dest: Place | None = None, **settings: object) -> None:
        super().__init__(path, dest, **settings)
        self._process: _Process | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, failure: BaseException | None, *_: object) -> None:
        if kind is None:
            self._stop(succeeded=True)
        elif isinstance(failure, SystemExit) and failure.code in (None, 0):
            # Not `succeeded`: a signal's handler may have called `sys.exit` in the middle of a save.
            self.stop()
        else:
            self._stop_quietly()

    def start(self) -> Self:
        """Returns once it has resumed, if asked to, and is watching."""
        if self._process is not None:
            raise UsageError(f"this sidecar is already watching {self.path}")
        process = _Process()
        try:
            process.send((self.path, self._settings))
            name, self.resume_step = process.receive()
        except BaseException:
            process.close()
            raise
        self.resume_from = None if name is None else self.path / name
        self._process = process
        atexit.register(self._stop_at_exit)
        return self

    def stop(self) -> None:
        """Drain, for `drain_timeout` at most. Raises `NotSafe` if something finished is not stored."""
        self._stop(succeeded=False)

    def _stop_quietly(self) -> None:
        """The watcher has logged what is not safe, and the program's own exception must not be hidden."""
        with suppress(CkptsyncError, OSError):
            self.stop()

    def _stop_at_exit(self) -> None:
        try:
            self.stop()
        except (CkptsyncError, OSError) as error:
            # An uncaught exception has its own exit code, but a prompt only remembers the last one that it showed.
            if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
                _set_exit_code(NotSafe.exit_code)
            print(f"ckptsync: {error}", file=sys.stderr)

    def _stop(self, *, succeeded: bool) -> None:
        process, self._process = self._process, None
        if process is None or process.owner != os.getpid():
            return
        atexit.unregister(self._stop_at_exit)
        try:
            process.send(succeeded)
            require_safe(process.receive())
        finally:
            process.close()
