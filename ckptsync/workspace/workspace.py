"""One run directory joined to one destination: the parts that watching and resuming both need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ckptsync.detect import Detector
from ckptsync.detect.model import Save, Survey
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.scan import Scan
from ckptsync.disk.scanner import Scanner
from ckptsync.history.heartbeat import Heart
from ckptsync.history.pointer_store import Ledger
from ckptsync.settings import Settings
from ckptsync.transfer.client import Remote
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover
from ckptsync.upload.reuse import Bases
from ckptsync.workspace.borrowed import Borrowed, without
from ckptsync.workspace.group import Group
from ckptsync.workspace.index import Catalog
from ckptsync.workspace.same_bytes import Comparer
from ckptsync.workspace.state import State

Trainer = Literal["unknown", "stopped", "succeeded"]


@dataclass(frozen=True)
class Look:
    scan: Scan
    survey: Survey
    whole: Scan
    """With the files that are borrowed from other nodes."""
    pruned: tuple[Save, ...] = ()
    """Still on disk, though retention has dropped them. They are not in the survey."""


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
        self.group = Group(settings.node_rank or 0, settings.nodes or 1, settings.writers == "all")
        self.borrowed: Borrowed = {}
        self.offered: Mapping[str, bool] = {}
        """On a node other than 0: the saves that node 0 offers, and whether its marker vouches for each."""
        self.link = Link(settings.connections, settings.bwlimit)
        self.mover = Mover(remote, self.link, "checkpoint")
        self.comparer = Comparer(self.world, root, state, self.mover, settings.settle)
        self.catalog = Catalog(self.ledger, state, self.group, self.comparer)
        self.bases = Bases(self.ledger, self.mover, self.group.rank, is_on=not settings.no_reuse)
        self.excludes = compile_excludes(settings.exclude)
        self.scanner = Scanner(self.world.disk, root, self.excludes)
        self._detector = self._new_detector()
        self._first_sync: bool | None = None
        self._first_found_ns: int | None = None

    def _new_detector(self) -> Detector:
        return Detector(self.settings.rules, lambda path: self.world.disk.open(f"{self.root}/{path}"))

    def regroup(self, sharing: tuple[int, ...]) -> None:
        """Take up which nodes share node 0's directory, and forget what was judged on another belief."""
        if sharing != self.group.sharing:
            self.group = replace(self.group, sharing=sharing)
            self.catalog = Catalog(self.ledger, self.state, self.group, self.comparer)
            self._detector = self._new_detector()

    def borrow(self, borrowed: Borrowed) -> None:
        if borrowed != self.borrowed:
            self.borrowed = borrowed
            self._detector = self._new_detector()

    async def look(self, *, recognise: bool = False, trainer: Trainer = "unknown") -> Look:
        """Scan the directory and judge what is in it."""
        run = self.ledger.found
        if self._first_sync is None:
            self._first_sync = run is None or run.latest is None
        now = self.world.now()
        whole = await self.world.offload(lambda: self.scanner.scan(now))
        scan = without(whole, self.borrowed)
        if self._first_sync and self._first_found_ns is None:
            self._first_found_ns = self.catalog.first_found_ns(scan)
        if rewritten := await self.catalog.recognise(scan, is_first_look=recognise):
            whole = self.scanner.redate(rewritten, now)
            scan = without(whole, self.borrowed)
        context = replace(
            await self.catalog.context(scan),
            first_sync=self._first_sync,
            first_found_ns=self._first_found_ns,
            trainer=trainer,
            share=self.group.share,
            offered=self.offered,
        )
        found = await self.world.offload(lambda: self._detector.survey(scan, context))
        survey, pruned = self.catalog.sift(found, scan, self.offered)
        return Look(scan, survey, whole, pruned)
