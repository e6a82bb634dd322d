"""The tools, each with its default settings, behind one interface."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from bench.meter import Cost, measure
from bench.rig import REPO, Rig, wait_until

MARKER = "DONE"
_PEERS_HOME = REPO / ".tools/peers"

WhenSafe = Callable[[str, float], float]
"""Given a save and the moment of its last byte, waits for and gives the moment at which it was safe."""


def install(peers: Collection[str]) -> None:
    if all((_PEERS_HOME / "bin" / name).exists() for name in peers):
        return
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise SystemExit("installing the peers takes micromamba, mamba or conda; --peers alone leaves them out")
    packages = ["s5cmd", "rclone", "awscli"]
    subprocess.run([conda, "create", "-q", "-y", "-p", _PEERS_HOME, "-c", "conda-forge", *packages], check=True)


class Tool(ABC):
    name: str

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    @property
    def env(self) -> dict[str, str]:
        return self.rig.env

    @abstractmethod
    def sync_command(self, run: Path, dest: str) -> list[object]: ...

    @abstractmethod
    def restore_command(self, dest: str, directory: Path) -> list[object]: ...

    @abstractmethod
    def watching(self, run: Path, dest: str) -> AbstractContextManager[WhenSafe]:
        """Ends with SIGKILL, so that a restore afterwards sees only what was safe in time."""

    def sync(self, run: Path, dest: str) -> Cost:
        return measure(self.rig, self.sync_command(run, dest), self.env)

    def restore(self, dest: str, original: Path) -> Cost:
        """Fails unless it brings back every byte of `original`."""
        with self.rig.directory() as directory:
            cost = measure(self.rig, self.restore_command(dest, directory), self.env)
            ended = time.monotonic()
            os.sync()
            cost = replace(cost, write_back=time.monotonic() - ended)
            if subprocess.run(["diff", "--recursive", "--brief", original, directory], stdout=sys.stderr).returncode:
                raise RuntimeError(f"what {self.name} restored is not what was saved")
            return cost


class Ckptsync(Tool):
    name = "ckptsync"
    _PROGRAM = (sys.executable, "-m", "ckptsync")

    @property
    def env(self) -> dict[str, str]:
        return {**self.rig.env, "CKPTSYNC_MARKER": MARKER, "CKPTSYNC_LOG_FORMAT": "json"}

    def sync_command(self, run: Path, dest: str) -> list[object]:
        return [*self._PROGRAM, "sync", run, f"s3://{dest}"]

    def restore_command(self, dest: str, directory: Path) -> list[object]:
        return [*self._PROGRAM, "restore", f"s3://{dest}", directory, "--all", "--missing-ok"]

    def resume_command(self, dest: str, directory: Path) -> list[object]:
        return [*self._PROGRAM, "resume", directory, f"s3://{dest}"]

    def flush(self, run: Path) -> None:
        measure(self.rig, [*self._PROGRAM, "flush", run], self.env)

    @contextmanager
    def watching(self, run: Path, dest: str) -> Iterator[WhenSafe]:
        command = [*self._PROGRAM, "watch", str(run), f"s3://{dest}"]
        process = subprocess.Popen(command, env=self.env, stderr=subprocess.PIPE)
        self.pid = process.pid
        heard: dict[tuple[str, str | None], float] = {}

        def listen() -> None:
            for line in (json.loads(text) for text in process.stderr or () if text.startswith(b"{")):
                heard[line["event"], line.get("checkpoint")] = time.monotonic()

        def when(event: str, save: str | None = None) -> float:
            wait_until(lambda: (event, save) in heard or process.poll() is not None, f"ckptsync to log {event!r}")
            if (event, save) not in heard:
                raise RuntimeError(f"ckptsync exited with {process.returncode}, having logged {list(heard)}")
            return heard[event, save]

        threading.Thread(target=listen, daemon=True).start()
        try:
            when("watching")
            yield lambda save, _: when("committed", save)
        finally:
            process.kill()
            process.wait()


class Peer(Tool):
    @property
    def program(self) -> Path:
        return _PEERS_HOME / "bin" / self.name

    @contextmanager
    def watching(self, run: Path, dest: str) -> Iterator[WhenSafe]:
        """Its sync command in a loop with no pause. A save is safe at the end of the first pass begun after it."""
        passes: list[tuple[float, float]] = []
        stopped = threading.Event()

        def loop() -> None:
            while not stopped.is_set():
                began, command = time.monotonic(), list(map(str, self.sync_command(run, dest)))
                with subprocess.Popen(
                    command, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
                ) as one:
                    while one.poll() is None:
                        if stopped.wait(0.005):
                            one.kill()
                if one.returncode == 0:
                    passes.append((began, time.monotonic()))

        def when(save: str, written_at: float) -> float:
            wait_until(lambda: passes and passes[-1][0] >= written_at, f"{self.name} to store {save}")
            return next(end for began, end in passes if began >= written_at)

        looping = threading.Thread(target=loop)
        looping.start()
        try:
            yield when
        finally:
            stopped.set()
            looping.join()


class S5cmd(Peer):
    name = "s5cmd"

    def sync_command(self, run: Path, dest: str) -> list[object]:
        return [self.program, "--endpoint-url", self.rig.endpoint, "sync", f"{run}/", f"s3://{dest}/"]

    def restore_command(self, dest: str, directory: Path) -> list[object]:
        return [self.program, "--endpoint-url", self.rig.endpoint, "cp", f"s3://{dest}/*", f"{directory}/"]


class Rclone(Peer):
    name = "rclone"

    @property
    def env(self) -> dict[str, str]:
        client = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": self.rig.endpoint}
        # Its S3 client refuses AWS_CA_BUNDLE.
        env = {name: value for name, value in self.rig.env.items() if name != "AWS_CA_BUNDLE"}
        return env | {f"RCLONE_CONFIG_STORE_{k}": v for k, v in client.items()} | {"RCLONE_CA_CERT": self.rig.ca_bundle}

    def sync_command(self, run: Path, dest: str) -> list[object]:
        # Without these two it asks for every object's mtime, one request each, on every pass.
        return [self.program, "copy", "--update", "--use-server-modtime", run, f"store:{dest}"]

    def restore_command(self, dest: str, directory: Path) -> list[object]:
        return [self.program, "copy", f"store:{dest}", directory]


class Aws(Peer):
    name = "aws"

    def sync_command(self, run: Path, dest: str) -> list[object]:
        return [self.program, "s3", "sync", "--only-show-errors", run, f"s3://{dest}"]

    def restore_command(self, dest: str, directory: Path) -> list[object]:
        return [self.program, "s3", "sync", "--only-show-errors", f"s3://{dest}", directory]


PEERS = {peer.name: peer for peer in (S5cmd, Rclone, Aws)}
