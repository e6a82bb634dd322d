"""Tells a trainer that deletes its own loose files from a wipe of the run directory, and records the former."""

import asyncio
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from ckptsync.base import paths
from ckptsync.disk.scan import Node, Scan
from ckptsync.history import deleted_files
from ckptsync.history.pointer_store import History
from ckptsync.workspace.group import Group

_MOST_WITNESSES: Final = 1000
# `rm -r` takes time, and a scan in the middle of it still finds files.
_LONGEST_WIPE: Final = 60.0

Witness = tuple[int, int, int]


class Deletions:
    def __init__(self, history: History, group: Group, witnesses: Mapping[str, Witness]) -> None:
        self._history = history
        self._group = group
        self.witnesses = witnesses
        """Some files of the last scan. While one of them is still there, unchanged, the directory was not wiped."""
        self._present: Collection[str] = ()
        self._recent: dict[str, float] = {}
        self._unrecorded: dict[str, bool] = {}
        """Whether each is to be added to the record, or taken out of it."""
        self._recorded: dict[str, None] | None = None
        self._turn = asyncio.Lock()

    @property
    def is_recorded(self) -> bool:
        return not self._unrecorded

    def saw(self, scan: Scan, loose: Collection[str], missing: Iterable[str]) -> None:
        """`missing` were loose files, and no longer are."""
        # `rm -r run/*` spares names that begin with a dot.
        files = (path for path, node in scan.nodes.items() if node.kind == "file" and not path.startswith("."))
        before, self._present = self.witnesses, scan.nodes
        self.witnesses = {
            path: _witness(scan.nodes[path], path in loose) for path in itertools.islice(files, _MOST_WITNESSES)
        }
        self._recent = {path: at for path, at in self._recent.items() if scan.at - at < _LONGEST_WIPE}
        if any(before.get(path) == witness for path, witness in self.witnesses.items()):
            for path in sorted(path for path in missing if _is_gone(scan, path)):
                self._recent[path], self._unrecorded[path] = scan.at, True
        else:
            self._unrecorded |= dict.fromkeys(self._recent, False)
            self._recent = {}

    async def take_back(self, path: str) -> None:
        """Before a file is stored: a crash just after that must not leave it recorded as deleted."""
        if self._recorded is None or path in self._recorded or path in self._unrecorded:
            await self.record()

    async def record(self) -> None:
        client, rank = self._history.client, self._group.rank
        async with self._turn:
            if self._recorded is None:
                self._recorded = dict.fromkeys(await deleted_files.read(client, rank))
            news = dict(self._unrecorded)
            gone = dict.fromkeys(self._recorded, True) | news
            wanted = [path for path, is_gone in gone.items() if is_gone and path not in self._present]
            if wanted != list(self._recorded):
                await self._history.refresh()  # The record may be our successor's by now.
                self._recorded = dict.fromkeys(await deleted_files.write(client, rank, wanted))
            self._unrecorded = {path: now for path, now in self._unrecorded.items() if news.get(path) != now}


def _witness(node: Node, is_loose: bool) -> Witness:
    """The ctime gives away a config that `cp -p` put into a new directory. A checkpoint's moves with each pin."""
    return node.size, node.mtime_ns, node.ctime_ns if is_loose else 0


def _is_gone(scan: Scan, path: str) -> bool:
    hidden = (place in scan.excluded or place in scan.unreadable for place in (path, *paths.parents(path), "."))
    return path not in scan.nodes and not any(hidden)
