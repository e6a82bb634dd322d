"""`follow --exec`: downloads a checkpoint, runs the user's command on it, and records how that went."""

import asyncio
import json
import os
import resource
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from ckptsync.api.checkpoint import Checkpoint
from ckptsync.base.log import log
from ckptsync.base.units import counted
from ckptsync.cli.frame import complete
from ckptsync.errors import Damaged, NoCheckpoint, UsageError
from ckptsync.job.command import Command

_PAUSE_AFTER_FAILURE: Final = 1.0
_TIME_TO_STOP: Final = 10.0
_LARGEST_METRICS_FILE: Final = 16 << 20


@dataclass
class Evaluation:
    script: str
    dest: str
    consumer: str | None
    only: Sequence[str]
    tries: int
    failed: list[str] = field(default_factory=list)

    def evaluate(self, checkpoint: Checkpoint) -> None:
        """A store or a disk that fails is raised: that is not the checkpoint's fault, so it is delivered again."""
        try:
            with tempfile.TemporaryDirectory(prefix="ckptsync-", ignore_cleanup_errors=True) as scratch:
                self._until_it_works(checkpoint, Path(scratch))
        except NoCheckpoint as error:
            log.warning("passing over a checkpoint", cause=str(error))
        except (Damaged, UsageError, _Failed) as error:
            log.error("marked as failed; going on to the next", checkpoint=checkpoint.path, cause=str(error))
            self.failed.append(checkpoint.path)
            if self.consumer:
                checkpoint.fail()

    def _until_it_works(self, checkpoint: Checkpoint, scratch: Path) -> None:
        metrics_file = scratch / "metrics.json"
        for tried in range(1, self.tries + 1):
            metrics_file.unlink(missing_ok=True)
            # Each time, which fetches only what the last try has changed.
            code = self._run(checkpoint, checkpoint.download(scratch / "run", self.only), metrics_file)
            if code == 0:
                break
            if tried == self.tries:
                raise _Failed(f"the command failed {counted(tried, 'time')}, last with exit code {code}")
            log.warning("the command failed; trying again", checkpoint=checkpoint.path, exit=code)
            time.sleep(min(tried, 10) * _PAUSE_AFTER_FAILURE)
        if self.consumer:
            checkpoint.ack(_metrics_in(metrics_file))
        log.info("evaluated", checkpoint=checkpoint.path, step=checkpoint.step)

    def _run(self, checkpoint: Checkpoint, path: Path, metrics_file: Path) -> int:
        # The name comes from the bucket, so it reaches the shell as a value and never as part of the command.
        variables = {
            "CKPTSYNC_DEST": self.dest,
            "CKPTSYNC_CHECKPOINT": str(path),
            "CKPTSYNC_CHECKPOINT_ID": checkpoint.id,
            "CKPTSYNC_STEP": "" if checkpoint.step is None else str(checkpoint.step),
            "CKPTSYNC_METRICS_FILE": str(metrics_file),
        }
        return complete(_to_its_end(["/bin/sh", "-c", self.script, "sh", str(path)], os.environ | variables))


async def _to_its_end(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """A signal arrives as a cancellation, and so never between the command's start and our hold on it."""
    with closing(Command(argv, env, resource.getrlimit(resource.RLIMIT_NOFILE)[0])) as command:
        try:
            await command.exited()
            await command.clear_up(_TIME_TO_STOP)
        except asyncio.CancelledError:
            await command.stop(_TIME_TO_STOP)
            raise
        return await command.exited()


class _Failed(Exception):
    """The command has had all its tries."""


def _metrics_in(file: Path) -> dict[str, float]:
    """What is not a number is passed over, since a harness writes its settings beside its results."""
    try:
        with file.open("rb") as stream:
            found = json.loads(stream.read(_LARGEST_METRICS_FILE))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise _Failed('CKPTSYNC_METRICS_FILE must hold a JSON object, such as {"accuracy": 0.93}')
    return {name: value for name, value in found.items() if isinstance(value, int | float)}
