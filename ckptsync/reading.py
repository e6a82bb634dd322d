"""Reading a destination from this machine. Nothing here writes to it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptsync.config import Settings
from ckptsync.disk import Disk
from ckptsync.errors import UsageError
from ckptsync.progress import Progress
from ckptsync.protocol.choose import Ask
from ckptsync.protocol.download import download
from ckptsync.protocol.ledger import Ledger
from ckptsync.protocol.pointer import Entry
from ckptsync.protocol.restore import Restorer
from ckptsync.protocol.target import Target
from ckptsync.runtime import RealWorld, connected
from ckptsync.state import State, locked, require_apart, state_root
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover
from ckptsync.watch.excludes import compile_patterns


@dataclass(frozen=True)
class Reader:
    settings: Settings
    ledger: Ledger
    mover: Mover

    async def restore(
        self, directory: Path, ask: Ask, *, everything: bool = False, only: Sequence[str] = ()
    ) -> Entry | None:
        """None if the run has no checkpoint. Its loose files are restored all the same."""
        wanted = compile_patterns("--only", only) if only else None
        with self._target(directory) as target:
            return await download(self.ledger, self.mover, target, ask, everything=everything, only=wanted)

    async def fetch(self, directory: Path, entry: Entry, only: Sequence[str] = ()) -> None:
        """One checkpoint's own files, and nothing else of the run."""
        wanted = compile_patterns("--only", only) if only else None
        with self._target(directory) as target:
            restorer = Restorer(self.ledger, self.mover, target, wanted)
            await restorer.checkpoint(entry)
            if not restorer.files:
                raise UsageError(f"{', '.join(only)} matches no file of {entry.path!r}")
            await restorer.finish([])

    @contextmanager
    def _target(self, directory: Path) -> Iterator[Target]:
        remote = self.ledger.remote
        require_apart(directory, remote.location)
        root = state_root(directory, self.settings.state_dir)
        disk = remote.world.disk
        with locked(root, directory):
            if isinstance(remote.world, RealWorld):
                remote.world.warm()
            target = Target(str(directory), State.of(disk, root, remote.location), f"restore-{time.time():.0f}")
            try:
                yield target
            finally:
                # A download leaves nothing beside its directory, unless it was cut short or moved something aside.
                disk.remove_if_empty(target.staging)
                if disk.names(root) == ["lock"]:
                    disk.remove(root)


@contextmanager
def reader(settings: Settings, progress: Progress | None = None) -> Iterator[Reader]:
    with connected(settings.location, settings, progress or Progress(), Disk()) as remote:
        yield Reader(
            settings, Ledger(remote), Mover(remote, Link(settings.connections, settings.bwlimit), "checkpoint")
        )
