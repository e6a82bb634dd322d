"""One run directory as this node sees it: scans it, and finds its saves and which of them are stored."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import BinaryIO, Literal

from ckptsync.detect import Detector
from ckptsync.detect.model import Detected, Rules, Save
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.glance import ClosedLogs
from ckptsync.disk.scan import Scan
from ckptsync.disk.scanner import Scanner
from ckptsync.history.repository import Repository
from ckptsync.settings import DetectionSettings
from ckptsync.workspace.borrowed import Borrowed, TouchCheck, without
from ckptsync.workspace.group import Group
from ckptsync.workspace.index import LocalIndex
from ckptsync.workspace.same_bytes import Comparer
from ckptsync.workspace.state import State

Trainer = Literal["unknown", "stopped", "succeeded"]


@dataclass(frozen=True)
class ScanResult:
    scan: Scan
    detected: Detected
    whole: Scan
    """With the files that are borrowed from other nodes."""
    pruned: tuple[Save, ...] = ()
    """Still on disk, though retention has dropped them. They are not in `detected`."""


def rules_of(settings: DetectionSettings) -> Rules:
    return Rules(settings.settle, settings.marker, settings.checkpoint_glob, settings.layout)


class Workspace:
    def __init__(self, repo: Repository, root: str, state: State, settings: DetectionSettings, group: Group) -> None:
        self._repo = repo
        self._settings = settings
        self.runtime = repo.runtime
        self.root = root
        self.state = state
        self.settle = settings.settle
        self.group = group
        self.borrowed: Borrowed = {}
        self._touches = TouchCheck(state, repo.mover)
        self.offered: Mapping[str, bool] = {}
        """On a node other than 0: the saves that node 0 offers, and whether its marker vouches for each."""
        self.comparer = Comparer(self.runtime, root, state, repo.mover, settings.settle)
        self.index = LocalIndex(repo.history, state, group, self.comparer)
        self.excludes = compile_excludes(settings.exclude)
        self.scanner = Scanner(self.runtime.disk, root, self.excludes)
        self.closed_logs = ClosedLogs()
        self._shown: tuple[Scan, Borrowed, Scan] | None = None
        self.companions: frozenset[str] = frozenset()
        """The series of large files that have been seen to move with each save."""
        self.passed: frozenset[tuple[str, int]] = frozenset()
        """The saves that need not settle, since the trainer has written what always follows them."""
        self._detector = self._new_detector()
        self._first_sync: bool | None = None
        self._first_found_ns: int | None = None

    def _new_detector(self) -> Detector:
        return Detector(rules_of(self._settings), self.open)

    @property
    def logs(self) -> Collection[str]:
        return self._detector.logs

    def open(self, path: str) -> AbstractContextManager[BinaryIO]:
        return self.runtime.disk.open(f"{self.root}/{path}")

    def as_node_0(self) -> "Workspace":
        """For a node that shares node 0's directory."""
        return Workspace(self._repo, self.root, self.state, self._settings, replace(self.group, rank=0))

    def regroup(self, sharing: tuple[int, ...]) -> None:
        """Take up which nodes share node 0's directory, and forget what was decided on another belief."""
        if sharing != self.group.sharing:
            self.group = replace(self.group, sharing=sharing)
            self.index = LocalIndex(self._repo.history, self.state, self.group, self.comparer)
            self._detector = self._new_detector()

    def borrow(self, borrowed: Borrowed) -> None:
        if borrowed != self.borrowed:
            self.borrowed = borrowed
            self._touches = TouchCheck(self.state, self._repo.mover)
            self._detector = self._new_detector()

    async def scan(
        self, *, recognise: bool = False, trainer: Trainer = "unknown", only: Collection[str] | None = None
    ) -> ScanResult:
        """Scan the directory and detect what is in it. `only` are logs, if nothing else has changed."""
        run = self._repo.history.found
        if self._first_sync is None:
            self._first_sync = run is None or run.latest is None
        now = self.runtime.now()
        whole = await self.runtime.offload(lambda: self.scanner.scan(now, only))
        self.borrowed = await self._touches.restamped(whole, self.borrowed)
        scan = self._without_borrowed(whole)
        if self._first_sync and self._first_found_ns is None:
            self._first_found_ns = self.index.first_found_ns(scan)
        if rewritten := await self.index.recognise(scan, is_first_scan=recognise):
            whole = self.scanner.redate(rewritten, now)
            scan = self._without_borrowed(whole)
        context = replace(
            await self.index.context(scan),
            first_sync=self._first_sync,
            first_found_ns=self._first_found_ns,
            trainer=trainer,
            companions=self.companions,
            passed=self.passed,
            share=self.group.share,
            offered=self.offered,
        )
        found = await self.runtime.offload(lambda: self._detector.detect(scan, context))
        detected, pruned = self.index.sift(found, scan, self.offered)
        return ScanResult(scan, detected, whole, pruned)

    def _without_borrowed(self, whole: Scan) -> Scan:
        before, borrowed, shown = self._shown or (None, None, whole)
        changed = whole.changed_since(before)
        if (
            changed is not None
            and shown is not before
            and borrowed is self.borrowed
            and self.borrowed.keys().isdisjoint(changed)
        ):
            scan = shown.amended({path: whole.nodes[path] for path in changed}, whole.at)
        else:
            scan = without(whole, self.borrowed)
        self._shown = whole, self.borrowed, scan
        return scan
