"""Runs the real `ckptsync`, as a process.

def test_it(cli, bucket, tmp_path):
    ckptsync = cli.on(bucket)
    watcher = ckptsync.watch(tmp_path / "run")
    ...
    watcher.wait_for("committed", checkpoint="step_1.pt")
    watcher.stop()
    assert ckptsync.restored() == tree(tmp_path / "run")

Commands and their workers are forked from an interpreter that has done its imports. They are started afresh under a
prefix, with options for `Popen`, with a variable that is read during the start, and in a test marked `unforked`.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fork_server import Forked, ForkServer, serving
from tests.support.servers import Bucket, wait_until

PATIENCE = 120.0
QUICK_TIMINGS = {"CKPTSYNC_SETTLE": "1", "CKPTSYNC_HEARTBEAT": "0.3", "CKPTSYNC_LOOSE_INTERVAL": "0.2"}
_CKPTSYNC = [sys.executable, "-m", "ckptsync"]


class Process:
    def __init__(
        self, command: Sequence[Any], env: Mapping[str, str], files: Path, forks: ForkServer | None, **popen: Any
    ) -> None:
        words = list(map(str, command))
        self._out, self._err = files.with_suffix(".out"), files.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err, open(os.devnull, "rb") as null:
            if forks and not popen and words[:3] == _CKPTSYNC and forks.can_stand_in(env):
                self.popen = Forked(
                    forks, words[2], words[3:], env, {0: null.fileno(), 1: out.fileno(), 2: err.fileno()}
                )
            else:
                popen = {"stdin": subprocess.DEVNULL, "process_group": 0} | popen
                self.popen = subprocess.Popen(words, env=env, stdout=out, stderr=err, **popen)
        self.pid = self.popen.pid

    @property
    def stdout(self) -> str:
        return os.fsdecode(self._out.read_bytes())

    @property
    def stderr(self) -> str:
        return self._err.read_text(errors="replace")

    def events(self, event: str = "", **fields: Any) -> list[dict]:
        """The JSON log lines whose event holds `event`, and that have these fields."""
        lines = (json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if event in line["event"] and fields.items() <= line.items()]

    def wait_for(self, event: str, **fields: Any) -> dict:
        self.wait_until(lambda: self.events(event, **fields), f"the log line {event!r} {fields}")
        return self.events(event, **fields)[0]

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Fails at once if the process ends first."""
        try:
            wait_until(lambda: self.popen.poll() is not None or condition(), what, PATIENCE)
        except TimeoutError as error:
            pytest.fail(f"{error}:\n{self.stderr}")
        assert self.popen.returncode is None or condition(), f"it ended while we waited for {what}:\n{self.stderr}"

    def wait(self, code: int | None = 0) -> Self:
        """`code` is the exit code that it must have; None takes any."""
        try:
            found = self.popen.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            pytest.fail(f"it did not exit:\n{self.stderr}")
        assert code in (None, found), f"it exited with {found}, not {code}:\n{self.stderr}"
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def stop(self, code: int | None = 0) -> Self:
        self.signal(signal.SIGTERM)
        return self.wait(code)

    def kill(self) -> None:
        """SIGKILL to it and to its process group."""
        if self.popen.returncode is None:  # Once it is reaped, its id may be another process's.
            os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()

    def children(self) -> list[int]:
        assert not isinstance(self.popen, Forked), "its workers are not its children: mark the test `unforked`"
        tasks = Path(f"/proc/{self.pid}/task").glob("*/children")
        return [int(pid) for task in tasks for pid in task.read_text().split()]

    def get(self, route: str) -> tuple[int, str]:
        """Needs `--metrics 127.0.0.1:0`."""
        try:
            url = f"http://127.0.0.1:{self.wait_for('serving metrics')['port']}{route}"
            with urllib.request.urlopen(url, timeout=PATIENCE) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name: str, **labels: str) -> float | None:
        """The sum of the samples of `ckptsync_<name>` that have these labels."""
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics")[1]) for each in family.samples
        )
        values = [s.value for s in samples if s.name == f"ckptsync_{name}" and labels.items() <= s.labels.items()]
        return sum(values) if values else None


@dataclass(frozen=True)
class Cli:
    scratch: Path
    dest: str = ""
    env: Mapping[str, str] = field(default_factory=lambda: {"CKPTSYNC_LOG_FORMAT": "json", **QUICK_TIMINGS})
    prefix: Sequence[str] = ()
    """A command to run it under."""
    started: list[Process] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    forks: ForkServer | None = None

    def on(self, bucket: Bucket) -> Self:
        return replace(self, dest=bucket.url, env={**self.env, **bucket.env})

    def with_env(self, **variables: str) -> Self:
        return replace(self, env={**self.env, **variables})

    def under(self, *prefix: str) -> Self:
        return replace(self, prefix=prefix)

    def unforked(self) -> Self:
        return replace(self, forks=None)

    def spawn(self, *command: Any, **popen: Any) -> Process:
        """Any program, in the same environment. It is killed when the test ends."""
        files = self.scratch / f"process-{next(self.numbers)}"
        self.started.append(Process([*self.prefix, *command], {**os.environ, **self.env}, files, self.forks, **popen))
        return self.started[-1]

    def start(self, *arguments: Any, **popen: Any) -> Process:
        return self.spawn(*_CKPTSYNC, *arguments, **popen)

    def run(self, *arguments: Any, code: int | None = 0, **popen: Any) -> Process:
        return self.start(*arguments, **popen).wait(code)

    def watch(self, run_dir: Path, *options: Any) -> Process:
        """Returns once it is the writer and has scanned the directory."""
        watcher = self.start("watch", run_dir, self.dest, *options)
        watcher.wait_for("watching")
        return watcher

    def sync(self, run_dir: Path, *options: Any, code: int | None = 0) -> Process:
        return self.run("sync", run_dir, self.dest, *options, code=code)

    def resume(self, run_dir: Path, *options: Any, code: int | None = 0) -> Process:
        return self.run("resume", run_dir, self.dest, *options, code=code)

    def restore(self, *options: Any, code: int | None = 0) -> Path:
        """Into a new directory."""
        directory = self.scratch / f"restored-{next(self.numbers)}"
        self.run("restore", self.dest, directory, *options, code=code)
        return directory

    def restored(self, *options: Any, code: int | None = 0) -> dict[str, Any]:
        return tree(self.restore(*options, code=code))

    def json(self, command: str, *options: Any) -> Any:
        return json.loads(self.run(command, self.dest, "--json", *options).stdout)

    def listed(self) -> list[str]:
        return [entry["path"] for entry in self.json("ls")]


def tree(root: Path, without: str | None = None) -> dict[str, Any]:
    """Each file's bytes, each link's target as text, and None for an empty directory."""
    found = {}
    tops = [path for path in root.glob("*") if path.name != without]
    for path in sorted([*tops, *(path for top in tops if not top.is_symlink() for path in top.rglob("*"))]):
        if path.is_symlink():
            found[str(path.relative_to(root))] = os.readlink(path)
        elif path.is_file() or not any(path.iterdir()):
            found[str(path.relative_to(root))] = path.read_bytes() if path.is_file() else None
    return found


@pytest.fixture(scope="session")
def fork_server() -> Iterator[ForkServer]:
    # Not under pytest's directory, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as directory, serving(Path(directory, "socket")) as server:
        yield server


@pytest.fixture
def cli(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, fork_server: ForkServer
) -> Iterator[Cli]:
    is_forked = not (request.node.get_closest_marker("unforked") or request.config.getoption("--unforked"))
    runner = Cli(tmp_path_factory.mktemp("cli"), forks=fork_server if is_forked else None)
    yield runner
    for process in runner.started:
        process.kill()
