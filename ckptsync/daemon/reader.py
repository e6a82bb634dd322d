"""Reading a destination from this machine. Nothing here writes to it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptsync.base.progress import Progress
from ckptsync.daemon.machine import MachineRuntime, connected
from ckptsync.disk.excludes import compile_patterns
from ckptsync.disk.files import Disk
from ckptsync.errors import UsageError
from ckptsync.format.pointer import Entry
from ckptsync.history.choose import Ask
from ckptsync.history.repository import Repository
from ckptsync.restore.checkpoints import Restorer
from ckptsync.restore.download import download
from ckptsync.restore.target import Target
from ckptsync.settings import Settings
from ckptsync.transfer.client import StoreClient
from ckptsync.workspace.state import State, locked, require_apart, state_root


class Reader(Repository):
    def __init__(self, client: StoreClient, settings: Settings) -> None:
        super().__init__(client, settings)
        self._state_dir = settings.state_dir

    async def restore(
        self, directory: Path, ask: Ask, *, everything: bool = False, only: Sequence[str] = ()
    ) -> Entry | None:
        """None if the run has no checkpoint. Its loose files are restored all the same."""
        wanted = compile_patterns("--only", only) if only else None
        with self._target(directory) as target:
            return await download(self.history, self.mover, target, ask, everything=everything, only=wanted)

    async def fetch(self, directory: Path, entry: Entry, only: Sequence[str] = ()) -> None:
        """One checkpoint's own files, and nothing else of the run."""
        wanted = compile_patterns("--only", only) if only else None
        with self._target(directory) as target:
            restorer = Restorer(self.history, self.mover, target, wanted)
            await restorer.checkpoint(entry)
            if not restorer.files:
                raise UsageError(f"{', '.join(only)} matches no file of {entry.path!r}")
            await restorer.finish([])

    @contextmanager
    def _target(self, directory: Path) -> Iterator[Target]:
        client = self.history.client
        require_apart(directory, client.location)
        root = state_root(directory, self._state_dir)
        disk = client.runtime.disk
        with locked(root, directory):
            if isinstance(client.runtime, MachineRuntime):
                client.runtime.warm()
            target = Target(str(directory), State.of(disk, root, client.location), f"restore-{time.time():.0f}")
            try:
                yield target
            finally:
                # A download leaves nothing beside its directory, unless it was cut short or moved something aside.
                disk.remove_if_empty(target.staging)
                if disk.names(root) == ["lock"]:
                    disk.remove(root)


@contextmanager
def reader(settings: Settings, progress: Progress | None = None) -> Iterator[Reader]:
    with connected(settings.location, settings, progress or Progress(), Disk()) as client:
        yield Reader(client, settings)
