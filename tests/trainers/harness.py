"""Runs a real trainer as a process of its own, and stops it dead at a chosen point of a save."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import REPO, missing, wait_until
from tests.trainers.forked import Forked
from tests.trainers.installed import require, require_own_venv

HERE = Path(__file__).parent
HELD_STEP = 8
"""The scripts save at steps 3, 6, 9 and 12. A trainer that is to be frozen first waits before this step."""
PATIENCE_SECONDS = 240

# Only loopback, and a process table that ends with its first process, so that nothing of a cluster outlives a kill.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_ISOLATED = [*_UNSHARE, "sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"', "sh"]
_QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Freeze:
    """A point in the save of step 9: the `nth` return from a function named `call`, counted once a path exists."""

    call: str
    once: str = "*"
    is_empty: bool = False
    """Whether that path must also be an empty file."""
    nth: int = 1
    rank: int = 0
    others_reach: str = "*"
    """A path that the threads and ranks that are not frozen go on to write before the kill."""


@dataclass(frozen=True)
class Trainer:
    command: str
    """A script in `scripts/`, and its options."""
    needs: str
    """The modules that must be installed."""
    resume_point: str
    """A glob for the newest checkpoint that is whole at the freeze."""
    freeze: Freeze
    ends_like: str | None = None
    """Another trainer that ends on the same weights, and whose uninterrupted run serves for both."""
    calls_step_6: int = 6
    calls_step_12: int = 12
    """Some number their saves by epoch, or by how many came before."""
    is_on_torch: bool = True
    isolated: bool = False
    has_own_venv: bool = False
    """It is one of those that `scripts/install-more-trainers` installs."""
    temp_on_another_mount: bool = False


@dataclass(frozen=True)
class Outcome:
    resumed_from: int
    weights: str


class Training:
    def __init__(self, process: subprocess.Popen[bytes] | Forked, run_dir: Path, signals: Path) -> None:
        self._process, self._run_dir, self._signals = process, run_dir, signals

    def wait_until_held(self) -> None:
        self.wait_for((self._signals / "waiting").exists, f"the trainer to reach step {HELD_STEP}")

    def release(self) -> None:
        """To train to the end."""
        (self._signals / "spared").touch()
        (self._signals / "go").touch()

    def release_until_frozen(self, freeze: Freeze) -> None:
        (self._signals / "go").touch()
        self.wait_for((self._signals / "frozen").exists, "the trainer to freeze in its save")
        self.wait_for(lambda: any(self._run_dir.glob(freeze.others_reach)), freeze.others_reach)

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        wait_until(lambda: self._process.poll() is not None or condition(), what, PATIENCE_SECONDS)
        assert self._process.returncode is None, f"the trainer ended while we waited for {what}:\n{self.output}"

    def exit_code(self) -> int:
        return self._process.wait(PATIENCE_SECONDS)

    def outcome(self) -> Outcome:
        code = self.exit_code()
        report = re.search(r"^resumed from step (\d+)\nweights (\w+)$", self.output, re.MULTILINE)
        assert code == 0 and report, f"the trainer exited with {code}:\n{self.output}"
        return Outcome(int(report[1]), report[2])

    def kill(self) -> None:
        """SIGKILL to every rank."""
        if self._process.returncode is None:  # Once it is reaped, its id may be another process's.
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    @property
    def output(self) -> str:
        return (self._signals / "output").read_text(errors="replace")


@contextlib.contextmanager
def training(trainer: Trainer, run_dir: Path, *, held: bool = False, under: Sequence[str] = ()) -> Iterator[Training]:
    """Starts the trainer, and kills it on the way out. If `held`, it waits before step 8 and freezes when released.

    `under` is a command that the trainer's own is appended to.
    """
    python = require_own_venv() if trainer.has_own_venv else sys.executable
    require(*trainer.needs.split())
    script, *options = trainer.command.split()
    argv = [str(HERE / "scripts" / script), str(run_dir), *options]
    with _scratch(trainer, run_dir) as scratch:
        env = {"HOME": str(scratch), "TMPDIR": str(scratch), "TRAINER_REFUSED_HOSTS": str(scratch / "refused")}
        if held:
            paths = {name: str(scratch / name) for name in ("waiting", "go", "spared", "frozen")}
            paths["run_dir"] = str(run_dir)
            env["TRAINER_FREEZE"] = json.dumps(dataclasses.asdict(trainer.freeze) | paths | {"step": HELD_STEP})
        with (scratch / "output").open("wb") as output:
            if trainer.is_on_torch and not (trainer.isolated or trainer.has_own_venv or under):
                process = Forked(argv, _environment(), env, scratch / "output")
            else:
                command = [*(_isolation() if trainer.isolated else under), python, *argv]
                process = subprocess.Popen(
                    command, env=_environment() | env, cwd=scratch, stdout=output, stderr=output, process_group=0
                )
        # The pipe closes even when pytest is killed outright, which would leave a frozen trainer behind for ever.
        reaper = subprocess.Popen(["sh", "-c", f"read _; kill -9 -{process.pid}"], stdin=subprocess.PIPE)
        running = Training(process, run_dir, scratch)
        try:
            yield running
        finally:
            reaper.kill()
            reaper.communicate()
            running.kill()
        refused = scratch / "refused"
        assert not refused.exists(), f"the trainer tried to reach {refused.read_text()}"


def train(trainer: Trainer, run_dir: Path, under: Sequence[str] = ()) -> Outcome:
    with training(trainer, run_dir, under=under) as running:
        return running.outcome()


def _environment() -> dict[str, str]:
    # Nothing else is inherited: SLURM's or torchrun's variables would make a framework look for other nodes.
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    search = os.pathsep.join(map(str, (HERE / "offline", HERE / "scripts", REPO)))
    return inherited | _QUIET_AND_OFFLINE | {"PYTHONPATH": search}


@contextlib.contextmanager
def _scratch(trainer: Trainer, run_dir: Path) -> Iterator[Path]:
    """Not under pytest's directory, whose path is too long for the sockets that Ray puts here."""
    parent = Path("/dev/shm" if trainer.temp_on_another_mount else "/tmp")
    if trainer.temp_on_another_mount and (not parent.is_dir() or parent.stat().st_dev == run_dir.parent.stat().st_dev):
        missing("a second mount at /dev/shm")
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


def _isolation() -> list[str]:
    if not shutil.which("unshare") or subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        missing("a way to make a network namespace (unshare, ip, user namespaces)")
    return _ISOLATED
