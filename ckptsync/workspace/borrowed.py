"""A resume gives each node the other nodes' files too. Until they change, its scans do not show them.

Otherwise a stale shard from that resume would go into this node's part of every later save of the same name.
"""

from collections.abc import Mapping
from dataclasses import replace

from ckptsync.base import paths
from ckptsync.disk.scan import Scan

Borrowed = Mapping[str, tuple[int, int]]
"""Each file's size and mtime."""


def without(scan: Scan, borrowed: Borrowed) -> Scan:
    hidden = {path for path, stamp in borrowed.items() if path in scan.nodes and scan.nodes[path].stamp == stamp}
    if not hidden:
        return scan
    above_hidden = {parent for path in hidden for parent in paths.parents(path)}
    rest = [path for path in (*scan.nodes, *scan.excluded) if path not in hidden and path not in above_hidden]
    shown = {*rest, *(parent for path in rest for parent in paths.parents(path))}
    return replace(scan, nodes={path: node for path, node in scan.nodes.items() if path in shown})
