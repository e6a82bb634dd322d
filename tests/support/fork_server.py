"""Imports ckptsync and the SDKs once, which is most of what a command costs, and forks `python -m MODULE` on request.

What it forks is a real process, with the environment, directory, descriptors, signal mask and process group that it
would have been started with. It differs in that it is not the child of whoever asked for it, has the server's command
line and hash seed, and does not take its modules apart as it exits.
"""

import atexit
import fcntl
import gc
import importlib
import os
import pickle
import pkgutil
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

_IMPORTED_LATE = ("azure.identity", "durationpy", "humanize", "encodings.idna")
_READ_BY_THE_INTERPRETER = re.compile(r"(PYTHON|LC_|LD_|MALLOC_|OPENSSL_).*|LANG|TZ")
_LONGEST_MESSAGE = 1 << 20
_MOST_DESCRIPTORS = 16


@dataclass(frozen=True)
class ForkServer:
    address: str
    env: Mapping[str, str]
    read_by_imports: frozenset[str]

    def can_stand_in(self, env: Mapping[str, str]) -> bool:
        """A variable that was read before the fork would be ignored: Google's SDK reads its metadata address so."""
        changed = {name for name, _ in env.items() ^ self.env.items()}
        return changed.isdisjoint(self.read_by_imports) and not any(map(_READ_BY_THE_INTERPRETER.fullmatch, changed))


@contextmanager
def serving(address: Path) -> Iterator[ForkServer]:
    """The server ends when its input closes, as it does even if pytest is killed outright."""
    command, env = [sys.executable, "-m", __name__, address], dict(os.environ)
    env.pop("PYTEST_CURRENT_TEST", None)  # An import reads every variable there is, and this one is never the same.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], process_group=0, **pipes) as server:
        names = server.stdout.readline()
        assert names, "the fork server did not start"
        yield ForkServer(str(address), env, frozenset(names.decode().split()))


class Forked:
    """As much of `Popen` as the tests and the pool of workers use. It leads a process group, or a session."""

    def __init__(
        self,
        server: ForkServer,
        module: str,
        arguments: Sequence[str],
        env: Mapping[str, str],
        descriptors: Mapping[int, int],
        start_new_session: bool = False,
    ) -> None:
        """`descriptors` maps the numbers that it will have to ours."""
        request = {
            "argv": [module, *arguments],
            "env": dict(env),
            "cwd": os.getcwd(),
            "numbers": list(descriptors),
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            "start_new_session": start_new_session,
        }
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(server.address)
        socket.send_fds(self._connection, [pickle.dumps(request)], list(descriptors.values()))
        self.pid = int(self._connection.recv(32))
        self.returncode: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None:
            answer = select.poll()  # `select.select` refuses a descriptor above 1023.
            answer.register(self._connection, select.POLLIN)
            if answer.poll(None if timeout is None else timeout * 1000):
                self.returncode = int(self._connection.recv(32))
                self._connection.close()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


@contextmanager
def _s3_described() -> Iterator[None]:
    """A loader that is made meanwhile has read the SDK's description of S3, which every command on S3 would."""
    from botocore import loaders

    loader = loaders.create_loader()
    for kind in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model("s3", kind, api_version=None)
    for name in ("endpoints", "partitions", "sdk-default-configuration", "_retry"):
        loader.load_data(name)
    importlib.import_module("botocore.session")  # It keeps the real function, and so its own search path.
    with mock.patch.object(loaders, "create_loader", lambda: loader):
        yield


def _import_everything() -> frozenset[str]:
    """Gives the names of the variables that were read meanwhile."""
    names, read = set(), type(os.environ).__getitem__

    def noting(environ: Any, name: str) -> str:
        names.add(os.fsdecode(name))
        return read(environ, name)

    with mock.patch.object(type(os.environ), "__getitem__", noting), _s3_described():
        package = importlib.import_module("ckptsync")
        ours = [each.name for each in pkgutil.walk_packages(package.__path__, "ckptsync.")]
        for name in [*ours, *_IMPORTED_LATE]:
            if not name.endswith("__main__"):
                importlib.import_module(name)
    return frozenset(names)


def _accept_in_a_fork(listener: socket.socket) -> socket.socket:
    """Returns once for each request, in a new process."""
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection
        connection.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _report_the_end(pid: int, connection: socket.socket) -> None:
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with suppress(OSError):  # Whoever asked may have been killed.
        connection.send(b"%d" % (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status))
        connection.recv(1)  # Reaped any sooner, its id could be another process's while they still signal it.
    os.waitpid(pid, 0)


def _renumber(descriptors: Sequence[int], numbers: Sequence[int]) -> None:
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def _become_what_is_asked_for(connection: socket.socket) -> None:
    """Returns in a new process, whose parent stays behind to tell how it ended."""
    message, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
    request = pickle.loads(message)
    if pid := os.fork():
        for each in descriptors:  # Or the other end of a pipe would not see it close.
            os.close(each)
        _report_the_end(pid, connection)
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    if request["start_new_session"]:
        os.setsid()
    else:
        os.setpgid(0, 0)
    with connection:
        connection.send(b"%d" % os.getpid())
    _renumber(descriptors, request["numbers"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]


def _fork_the_workers_too(server: ForkServer) -> None:
    """They are known by how they are started. If that changes they are started afresh, which is only slower."""
    start_afresh = subprocess.Popen.__new__
    worker = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}

    def start(kind: type, args: Any, *more: Any, pass_fds: Sequence[int] = (), **options: Any) -> Any:
        is_worker = options == worker and not more and args[:3] == [sys.executable, "-P", "-m"]
        if not (is_worker and server.can_stand_in(os.environ)):
            return start_afresh(kind)
        with open(os.devnull, "r+b") as null:
            descriptors = {0: null.fileno(), 1: null.fileno(), 2: 2} | {each: each for each in pass_fds}
            return Forked(server, args[3], args[4:], os.environ, descriptors, start_new_session=True)

    subprocess.Popen.__new__ = start


def _exit_early(codes: Sequence[object]) -> None:
    """After the threads and the other exit handlers. Freeing the modules would copy every page: twice the cost."""
    if codes and isinstance(codes[0], int):
        with suppress(OSError, ValueError):  # The interpreter is left to report it.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])


def _main(address: str) -> None:
    atexit.register(_exit_early, codes := [])
    gc.disable()
    server = ForkServer(address, dict(os.environ), _import_everything())
    _fork_the_workers_too(server)
    warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning, "runpy")
    gc.freeze()  # Or each fork's first search for garbage would copy every page.
    gc.enable()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    print(*server.read_by_imports, flush=True)
    _become_what_is_asked_for(_accept_in_a_fork(listener))
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        codes.append(ending.code)
        raise


if __name__ == "__main__":
    _main(sys.argv[1])
