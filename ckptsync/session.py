"""One run directory joined to one destination: the parts that watching and resuming both need."""

from dataclasses import dataclass, replace
from typing import Literal

from ckptsync.config import Settings
from ckptsync.detect import Detector
from ckptsync.detect.model import Survey
from ckptsync.protocol.catalog import Catalog
from ckptsync.protocol.heartbeat import Heart
from ckptsync.protocol.ledger import Ledger
from ckptsync.state import State
from ckptsync.stores.remote import Remote
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover
from ckptsync.watch.excludes import compile_excludes
from ckptsync.watch.scan import Scan
from ckptsync.watch.scanner import Scanner

Trainer = Literal["unknown", "stopped", "succeeded"]


@dataclass(frozen=True)
class Look:
    scan: Scan
    survey: Survey


class Session:
    def __init__(self, remote: Remote, root: str, state: State, settings: Settings) -> None:
        self.remote = remote
        self.world = remote.world
        self.progress = remote.progress
        self.root = root
        self.state = state
        self.settings = settings
        self.ledger = Ledger(remote)
        self.heart = Heart(self.ledger, settings.heartbeat)
        self.catalog = Catalog(self.ledger, state)
        self.link = Link(settings.connections, settings.bwlimit)
        self.mover = Mover(remote, self.link, "checkpoint")
        self.scanner = Scanner(self.world.disk, root, compile_excludes(settings.exclude))
        self._detector = Detector(settings.rules, lambda path: self.world.disk.open(f"{root}/{path}"))
        self._first_sync: bool | None = None

    async def look(self, *, recognise: bool = False, trainer: Trainer = "unknown") -> Look:
        """Scan the directory and judge what is in it."""
        run = self.ledger.found
        if self._first_sync is None:
            self._first_sync = run is None or run.latest is None
        now = self.world.now()
        scan = await self.world.offload(lambda: self.scanner.scan(now))
        if recognise and run is not None:
            await self.catalog.recognise(scan, self.mover)
        context = replace(await self.catalog.context(scan), first_sync=self._first_sync, trainer=trainer)
        return Look(scan, await self.world.offload(lambda: self._detector.survey(scan, context)))
