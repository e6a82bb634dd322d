"""A cheap look at a large run directory, which tells whether a walk is likely to find anything new but logs."""

import asyncio
import heapq
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Final

from ckptsync.disk.files import Disk
from ckptsync.disk.scan import Node, Scan

MOST_FILES: Final = 1000


class ClosedLogs:
    """The file events that ask only for a glance."""

    def __init__(self) -> None:
        self.logs: Container[str] = ()
        """Every other event asks for a walk."""
        self.paths: set[str] = set()
        self.event = asyncio.Event()

    def add(self, path: str) -> None:
        self.paths.add(path)
        self.event.set()

    def take(self) -> set[str]:
        paths, self.paths = self.paths, set()
        self.event.clear()
        return paths


class Glance:
    """Every directory, whose mtime shows new names, and the files and the logs that changed last."""

    def __init__(self, disk: Disk, scan: Scan, loose: Collection[str], logs: Collection[str]) -> None:
        """It serves for `scan`, and for those that amend it."""
        self._disk = disk
        self._logs = logs
        nodes, loose = scan.nodes, set(loose)
        self._paths = {*_newest(nodes, (path for path, node in nodes.items() if node.kind == "file"))}
        self._paths.update(_newest(nodes, logs), (path for path, node in nodes.items() if node.kind == "dir"))
        self._of_saves = [path for path in nodes if path not in loose and path not in self._paths]
        self._of_saves += _newest(scan.excluded, scan.excluded)
        self._names = {path for path in (*nodes, *scan.excluded) if "/" not in path}

    def changed_logs(self, scan: Scan, closed: Iterable[str] = ()) -> list[str] | None:
        """None if anything else has changed. `closed` are logs to look at from now on."""
        self._paths.update(path for path in closed if path in self._logs)
        try:
            if set(self._disk.names(scan.root)) != self._names:
                return None
            changed = [path for path in sorted(self._paths) if self._differs(scan, path)]
            # A trainer that logs is at work, and may be saving over an old name where no event tells of it.
            if changed and any(self._differs(scan, path) for path in self._of_saves):
                return None
        except OSError:
            return None
        return changed if all(path in self._logs for path in changed) else None

    def _differs(self, scan: Scan, path: str) -> bool:
        now, before = self._disk.node(f"{scan.root}/{path}"), scan.nodes.get(path) or scan.excluded[path]
        return now is None or (now.stamp, now.ctime_ns) != (before.stamp_on_disk, before.ctime_ns)


def _newest(nodes: Mapping[str, Node], paths: Iterable[str]) -> list[str]:
    return heapq.nlargest(MOST_FILES, paths, key=lambda path: (nodes[path].changed_at, path))
