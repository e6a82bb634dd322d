"""What the tests' object-store servers share: a port, a process, and the bucket that a test is given."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

import pytest

from ckptsync.stores.base import Store
from ckptsync.stores.spec import Location, StoreSpec

REPO = Path(__file__).parents[2]


def missing(what: str) -> NoReturn:
    """Skip for want of a program. CI fails instead, so that a green run there has left nothing out."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{what} is not installed", pytrace=False)
    pytest.skip(f"{what} is not installed")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def accepts(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], object], what: str, timeout: float = 60.0) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.02)


class ServerProcess:
    """A program that can be stopped and started again, and that dies with the test process, however that ends."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], log: Path, ready: Callable[[], object]):
        self._command, self._env, self._log, self._ready = command, env, log, ready
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Returns once `ready()` is true. Does nothing if it is running."""
        if self._running:
            return
        with self._log.open("ab") as log:
            server = subprocess.Popen(
                self._command, env={**os.environ, **self._env}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        # The pipe closes even when pytest is killed outright and no teardown runs.
        reaper = subprocess.Popen(
            ["sh", "-c", f"read _; kill -9 {server.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._running = [reaper, server]
        try:
            wait_until(lambda: server.poll() is not None or self._ready(), f"{self._command[0]} to start")
            if server.returncode is not None:
                raise RuntimeError(f"{self._command[0]} exited with {server.returncode}:\n{self._log.read_text()}")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        # The reaper goes first, so that it never signals a pid that has been reused.
        for process in self._running:
            process.kill()
            process.communicate()
        self._running = []


@dataclass(frozen=True)
class Bucket:
    """A fresh, empty destination."""

    url: str
    env: dict[str, str]
    """What a `ckptsync` subprocess needs, on top of the tests' own environment, to reach it."""
    endpoint: str
    """The server, as `http://127.0.0.1:PORT`; empty for a directory."""

    def via(self, endpoint: str) -> Self:
        """The same bucket, through a proxy."""
        assert self.endpoint, "a directory has no server to put a proxy before"
        env = {name: value.replace(self.endpoint, endpoint) for name, value in self.env.items()}
        return replace(self, env=env, endpoint=endpoint)

    def spec(self, **settings: Any) -> StoreSpec:
        """Also puts `env` into this process's environment, where the SDKs look, until the test ends."""
        os.environ.update(self.env)
        # Clients are built lazily: an endpoint left to the environment would follow the bucket opened last.
        settings.setdefault("endpoint_url", self.env.get("CKPTSYNC_ENDPOINT_URL", self.env.get("AWS_ENDPOINT_URL")))
        return StoreSpec(Location.parse(self.url), **settings)

    def open(self, **settings: Any) -> Store:
        """`settings` are fields of `StoreSpec`."""
        from ckptsync.stores import open_store

        return open_store(self.spec(**settings))
