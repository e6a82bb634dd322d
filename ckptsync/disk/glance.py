"""A cheap look at a large run directory, which tells whether a whole scan is likely to find anything new."""

import heapq
from typing import Final

from ckptsync.disk.files import Disk
from ckptsync.disk.scan import Node, Scan

MOST_FILES: Final = 1000


class Glance:
    """Every directory, whose mtime shows new names, and the files that changed last, which a log is among."""

    def __init__(self, disk: Disk, scan: Scan) -> None:
        self._disk = disk
        self._scan = scan
        files = (path for path, node in scan.nodes.items() if node.kind == "file")
        self._paths = heapq.nlargest(MOST_FILES, files, key=lambda path: scan.nodes[path].changed_at)
        self._paths += [path for path, node in scan.nodes.items() if node.kind == "dir"]
        self._names = {path for path in (*scan.nodes, *scan.excluded) if "/" not in path}

    def finds_a_change(self) -> bool:
        root, nodes = self._scan.root, self._scan.nodes
        try:
            if set(self._disk.names(root)) != self._names:
                return True
            return any(_differs(self._disk.node(f"{root}/{path}"), nodes[path]) for path in self._paths)
        except OSError:
            return True


def _differs(now: Node | None, before: Node) -> bool:
    return now is None or (now.stamp, now.ctime_ns) != (before.stamp_on_disk, before.ctime_ns)
