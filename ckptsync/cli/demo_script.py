"""The demo: the real commands, as processes, in a temporary directory."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from ckptsync.errors import CkptsyncError

_TRAIN: Final = ("--steps", "60", "--save-every", "10")
_PATIENCE: Final = 120.0


def play() -> None:
    with tempfile.TemporaryDirectory(prefix="ckptsync-demo-") as directory:
        _Stage(Path(directory)).play()


class _Stage:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._heard: list[str] = []
        # The user's own settings are for the user's own run.
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("CKPTSYNC_")}

    def play(self) -> None:
        expected = self._output("ckptsync.toy", "reference", *_TRAIN, "--step-seconds", "0").splitlines()[-1]

        _say("1. A trainer runs, with ckptsync beside it. A folder stands in for s3://your-bucket/run.")
        with self._watching() as watcher, self._started("ckptsync.toy", "disk/run", *_TRAIN) as trainer:
            self._wait_for(" committed ", 2, watcher)
            _say("2. The machine dies: both get SIGKILL, and the disk is wiped.")
            for process in (trainer, watcher):
                process.kill()
        shutil.rmtree(self._directory / "disk")

        _say("3. On a new machine, ckptsync brings the run back.")
        self._perform("ckptsync", "resume", "disk/run", "./bucket")

        _say("4. The trainer starts again, unchanged, and finds its checkpoint.")
        with self._watching() as watcher:
            self._perform("ckptsync.toy", "disk/run", *_TRAIN, "--step-seconds", "0.05")
            watcher.terminate()
            _require_success(watcher)
        self._perform("ckptsync", "ls", "./bucket")

        log = (self._directory / "disk/run/train.log").read_text()
        if "resumed from step" not in log or log.splitlines()[-1] != expected:
            raise CkptsyncError("the demo failed: the resumed run did not end as an uninterrupted one does")
        _say("The final weights match those of an uninterrupted run, bit for bit.")
        print("For your own run: ckptsync run ./run s3://your-bucket/run -- python train.py")

    @contextmanager
    def _watching(self) -> Iterator[subprocess.Popen[bytes]]:
        self._heard.clear()
        with self._started("ckptsync", "watch", "disk/run", "./bucket", "--heartbeat", "0.5") as watcher:
            # On a busy machine the whole toy run could otherwise be over before the watcher had started.
            self._wait_for(" watching ", 1, watcher)
            yield watcher

    @contextmanager
    def _started(self, module: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        print(f"   $ {module if module == 'ckptsync' else f'python -m {module}'} {' '.join(arguments)}", flush=True)
        command = [sys.executable, "-P", "-m", module, *arguments]
        # Through a pipe, so that ckptsync draws no live view for SIGKILL to leave on the terminal.
        with subprocess.Popen(
            command, cwd=self._directory, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            echo = threading.Thread(target=self._echo, args=[process.stdout])
            echo.start()
            try:
                yield process
            finally:
                process.kill()
                echo.join()

    def _echo(self, output: Iterable[bytes]) -> None:
        for line in (each.decode(errors="replace") for each in output):
            with suppress(BrokenPipeError):  # Reading on keeps the command from blocking on a full pipe.
                print(f"     {line}", end="", flush=True)
            self._heard.append(line)

    def _perform(self, module: str, *arguments: str) -> None:
        with self._started(module, *arguments) as process:
            _require_success(process)

    def _output(self, module: str, *arguments: str) -> str:
        command = [sys.executable, "-P", "-m", module, *arguments]
        return subprocess.run(command, cwd=self._directory, env=self._env, capture_output=True, text=True).stdout

    def _wait_for(self, word: str, times: int, watcher: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while sum(word in line for line in self._heard) < times:
            if watcher.poll() is not None or time.monotonic() > deadline:
                raise CkptsyncError("the demo failed: the watcher did not get on; the lines above say why")
            time.sleep(0.02)


def _require_success(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        raise CkptsyncError(f"the demo failed: a command exited with {process.returncode}; the lines above say why")


def _say(line: str) -> None:
    print(f"\n{line}", flush=True)
