"""Where a rehearsal plays: the run directory, a folder that stands in for the bucket, and `ckptsync run` itself."""

import asyncio
import json
import os
import resource
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final

from ckptsync.base.log import log
from ckptsync.base.paths import shown
from ckptsync.base.tasks import race
from ckptsync.base.threads import Threads
from ckptsync.daemon import flush_requests
from ckptsync.errors import CkptsyncError, NotOurs, UsageError
from ckptsync.job.command import Command
from ckptsync.rehearse import gate
from ckptsync.rehearse.outcome import listed
from ckptsync.rehearse.wiping import born_ns, wipe
from ckptsync.settings import DetectionSettings, Settings, names_in
from ckptsync.workspace.state import is_locked, state_root

_TICK: Final = 0.02
# One node, whatever a scheduler's variables say; and no long wait for the heartbeat of the writer that we killed.
_OWN_SETTINGS: Final = {"nodes": 1, "node_rank": 0, "heartbeat": 0.3, "nice": 0}


@dataclass(frozen=True)
class Start:
    """`ckptsync run`, which has resumed and is watching. The trainer waits to be released."""

    command: Command
    resume_from: str | None
    """Within the run directory."""
    gate: Path

    def release(self) -> None:
        self.gate.unlink()


@dataclass(frozen=True)
class Stage:
    run_dir: Path
    scratch: Path
    since_ns: int

    @property
    def bucket(self) -> Path:
        return self.scratch / "bucket"

    @asynccontextmanager
    async def started(self, argv: Sequence[str]) -> AsyncIterator[Start]:
        """All of it gets SIGKILL on the way out, ckptsync first, as when a machine dies."""
        state, held = self.scratch / "state", self.scratch / "gate"
        options = ["--config", str(self.scratch / "settings.toml"), "--state-dir", str(state)]
        run = [sys.executable, "-P", "-m", "ckptsync", "run", str(self.run_dir), str(self.bucket), *options]
        # The user's own variables may name a real destination.
        env = {name: value for name, value in os.environ.items() if not name.upper().startswith("CKPTSYNC_")}
        line = [*run, "--", sys.executable, "-I", "-S", gate.__file__, str(held), *argv]

        async def ready() -> None:
            while not held.exists():
                await asyncio.sleep(_TICK)
            # Once it has answered, the watcher has read all that it will read of what came back.
            with closing(Threads()) as threads:
                await threads.run(lambda: flush_requests.ask(state_root(self.run_dir, state), self.run_dir, None))

        with closing(Command(line, env, resource.getrlimit(resource.RLIMIT_NOFILE)[0])) as command:
            try:
                if (code := await race(command.exited(), ready())) is not None:
                    raise CkptsyncError(
                        f"`ckptsync run` exited with {code} before the command; the lines above say why"
                    )
                path = os.fsdecode(held.read_bytes())
                yield Start(command, os.path.relpath(path, self.run_dir) if path else None, held)
            finally:
                await command.kill()

    def wipe(self) -> None:
        """As a new machine would be: with no run directory's files, and no state."""
        wipe(str(self.scratch / "state"), self.since_ns, spare_links=True)
        if left := wipe(str(self.run_dir), self.since_ns):
            log.warning("not wiped, since the rehearsal did not make them or may not delete them", files=listed(left))


@contextmanager
def staged(run_dir: Path, settings: Settings, *, keep: bool) -> Iterator[Stage]:
    """Leaves the run directory as it was, unless `keep`: the real run must not resume from a rehearsal's save."""
    state = Path(state_root(run_dir, settings.state_dir))
    is_new = not run_dir.exists()
    if not is_new and (there := set(os.listdir(run_dir)) - {"lost+found"}):
        raise UsageError(
            f"{shown(str(run_dir))} holds {listed(there)}, and a rehearsal wipes its directory; "
            "give it, and the command, a new or empty one"
        )
    if is_locked(str(state)):
        raise NotOurs(f"another ckptsync is at work on {shown(str(run_dir))}; rehearse in another directory")
    state.parent.mkdir(parents=True, exist_ok=True)
    # Where the state would be, which is as a rule on the disk that has room for checkpoints.
    scratch = Path(tempfile.mkdtemp(".ckptsync", ".rehearsal-", state.parent))
    stage = Stage(run_dir, scratch, born_ns(str(scratch)))
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        (scratch / "settings.toml").write_text(_settings_file(settings), errors="surrogateescape")
        yield stage
    finally:
        if left := wipe(str(scratch), stage.since_ns, spare_links=True):
            log.warning("left in place, since the rehearsal did not make them", files=listed(left))
        if not keep:
            stage.wipe()
        for directory in [scratch, *[run_dir] * (is_new and not keep)]:
            with suppress(OSError):
                directory.rmdir()


def _settings_file(settings: Settings) -> str:
    """Only how saves are found: the user's own file may name a real store, a port, or a job to requeue."""
    given = {name: value for name, value in asdict(settings).items() if name in settings.given}
    passed = {name: given[name] for name in (*names_in(DetectionSettings), "log_format") if name in given}
    return "".join(f"{name} = {_toml(value)}\n" for name, value in (passed | _OWN_SETTINGS).items())


def _toml(value: object) -> str:
    if keys := getattr(value, "_asdict", None):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in keys().items() if each) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
