"""One run directory as this node sees it: scans it, and finds its saves and which of them are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ckptsync.detect import Detector
from ckptsync.detect.model import Rules, Save, Survey
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.scan import Scan
from ckptsync.disk.scanner import Scanner
from ckptsync.history.repository import Repository
from ckptsync.settings import DetectionSettings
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


class Workspace:
    def __init__(self, repo: Repository, root: str, state: State, settings: DetectionSettings, group: Group) -> None:
        self._repo = repo
        self._settings = settings
        self.world = repo.world
        self.root = root
        self.state = state
        self.settle = settings.settle
        self.group = group
        self.borrowed: Borrowed = {}
        self.offered: Mapping[str, bool] = {}
        """On a node other than 0: the saves that node 0 offers, and whether its marker vouches for each."""
        self.comparer = Comparer(self.world, root, state, repo.mover, settings.settle)
        self.catalog = Catalog(repo.ledger, state, group, self.comparer)
        self.excludes = compile_excludes(settings.exclude)
        self.scanner = Scanner(self.world.disk, root, self.excludes)
        self._detector = self._new_detector()
        self._first_sync: bool | None = None
        self._first_found_ns: int | None = None

    def _new_detector(self) -> Detector:
        return Detector(
            Rules(self.settle, self._settings.marker, self._settings.checkpoint_glob),
            lambda path: self.world.disk.open(f"{self.root}/{path}"),
        )

    def as_node_0(self) -> "Workspace":
        """For a node that shares node 0's directory."""
        return Workspace(self._repo, self.root, self.state, self._settings, replace(self.group, rank=0))

    def regroup(self, sharing: tuple[int, ...]) -> None:
        """Take up which nodes share node 0's directory, and forget what was judged on another belief."""
        if sharing != self.group.sharing:
            self.group = replace(self.group, sharing=sharing)
            self.catalog = Catalog(self._repo.ledger, self.state, self.group, self.comparer)
            self._detector = self._new_detector()

    def borrow(self, borrowed: Borrowed) -> None:
        if borrowed != self.borrowed:
            self.borrowed = borrowed
            self._detector = self._new_detector()

    async def look(self, *, recognise: bool = False, trainer: Trainer = "unknown") -> Look:
        """Scan the directory and judge what is in it."""
        run = self._repo.ledger.found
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
