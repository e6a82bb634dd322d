"""Keeps the files of saves that look unfinished. If that was wrong, the bytes are still to be had."""

from contextlib import suppress

from pydantic import Field

from ckptsync.base.tasks import each
from ckptsync.format.documents import Document
from ckptsync.history.repository import Repository
from ckptsync.settings import TransferSettings
from ckptsync.stores.base import Conflict, KeyRefused, NotFound
from ckptsync.transfer.jobs import SourceChanged
from ckptsync.upload.loose_store import LooseStore
from ckptsync.workspace.workspace import ScanResult, Workspace


class _KeptFiles(Document):
    """The keys under `_epochs/` that hold each unfinished checkpoint's files."""

    epoch: int
    keys: dict[str, tuple[str, ...]] = Field(default_factory=dict)


class Unfinished:
    def __init__(self, repo: Repository, workspace: Workspace, settings: TransferSettings) -> None:
        self._repo = repo
        self._workspace = workspace
        self._settings = settings
        self._store = LooseStore(repo, workspace, settings)
        epoch = repo.history.run.pointer.epoch
        files = workspace.state.load("unfinished", _KeptFiles)
        self._files = files if files and files.epoch == epoch else _KeptFiles(epoch=epoch)
        self.kept: set[str] = set()
        """The saves of which every file was stored."""

    async def keep(self, scanned: ScanResult) -> None:
        nodes = scanned.scan.nodes

        async def store(path: str) -> bool:
            with suppress(SourceChanged, OSError, KeyRefused, Conflict, NotFound):
                await self._store.put(path, nodes[path], self._store.aside(path, nodes[path]))
                return True
            return False

        for save in reversed([save for save in scanned.detected.saves if save.state != "finished"]):
            files = [path for path in save.files if nodes[path].kind != "dir"]
            keys = {*self._files.keys.get(save.path, ()), *(self._store.aside(path, nodes[path]) for path in files)}
            self._record({**self._files.keys, save.path: tuple(sorted(keys))})
            if files and all(await each(files, store)):
                self.kept.add(save.path)
        # One that names no checkpoint is published nowhere, and may be no pointer at all.
        await each((pointer.path for pointer in scanned.detected.pointers if not pointer.names), store)

    async def clear(self, path: str) -> None:
        """For a save that has committed after all."""
        if path in self._files.keys:
            await each(self._files.keys[path], self._repo.client.tidy)
            self._record({other: keys for other, keys in self._files.keys.items() if other != path})

    def _record(self, keys: dict[str, tuple[str, ...]]) -> None:
        self._files = self._files.but(keys=keys)
        self._workspace.state.cache("unfinished", self._files)
